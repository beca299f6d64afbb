"""Choosing tensors by name: the one meaning of `include` and `exclude`."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Collection, Iterable, Mapping

from ckpt.core.keys import aliases, missing_key
from ckpt.errors import InvalidArgumentError, KeyNotFoundError

#: A glob (`*` crosses `/`), a compiled regex (searched for), or a predicate on the stored key.
Pattern = str | re.Pattern[str] | Callable[[str], object]
Patterns = Pattern | Iterable[Pattern] | None


def select(
    keys: Collection[str],
    include: Patterns,
    exclude: Patterns,
    where: str = "the checkpoint",
    real_names: Callable[[], Mapping[str, str]] = dict,
) -> list[str]:
    """The keys that pass, in their order. Each pattern of `include` has to match something.

    A pattern that fits no key is tried on the `real_names` of the keys.
    """
    if include is None and exclude is None:
        return list(keys)
    names = {key: key for key in keys} | aliases(keys)

    def matches(pattern: Pattern) -> set[str]:
        if (found := _matches(pattern, names)) or callable(pattern):
            return found
        real = real_names()
        fitting = _matches(pattern, {name: name for name in real.values()})
        return {key for key, name in real.items() if name in fitting}

    chosen = set(keys) if include is None else set()
    for pattern in listed(include):
        if not (matched := matches(pattern)):
            text = pattern.pattern if isinstance(pattern, re.Pattern) else str(pattern)
            known = dict.fromkeys([*keys, *real_names().values()])
            raise missing_key(f"{where}: no tensor matches {text!r}", text, known)
        chosen |= matched
    if include is not None and not chosen:
        raise KeyNotFoundError(f"{where}: an empty `include` matches no tensor; None means all")
    for pattern in listed(exclude):
        chosen -= matches(pattern)
    return [key for key in keys if key in chosen]


def listed(patterns: Patterns) -> list[Pattern]:
    if patterns is None:
        return []
    if isinstance(patterns, Iterable) and not isinstance(patterns, str | bytes):
        return list(patterns)
    return [patterns]


def reusable(patterns: Patterns) -> list[Pattern] | None:
    """The patterns as a list, since the first selection would use up a generator."""
    return None if patterns is None else listed(patterns)


def _matches(pattern: Pattern, names: Mapping[str, str]) -> set[str]:
    if isinstance(pattern, re.Pattern):
        return {names[name] for name in filter(pattern.search, names)}
    if isinstance(pattern, str):
        matched = {names[pattern]} if pattern in names else set()
        if any(wildcard in pattern for wildcard in "*?["):
            matched |= _matches(re.compile(r"\A" + fnmatch.translate(pattern)), names)
        return matched
    if callable(pattern):
        return set(filter(pattern, set(names.values())))
    raise InvalidArgumentError(f"{pattern!r} is not a glob, a compiled regex or a predicate")
