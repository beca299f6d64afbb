"""Choosing tensors by name: the one meaning of `include` and `exclude`."""

from __future__ import annotations

import fnmatch
import itertools
import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TypeGuard

from ckpt.caching import cached_property
from ckpt.core.keys import aliases, missing_key
from ckpt.errors import InvalidArgumentError, KeyNotFoundError

#: A glob (`*` crosses `/`), a compiled regex (searched for), or a predicate on the stored key.
Pattern = str | re.Pattern[str] | Callable[[str], object]
Patterns = Pattern | Iterable[Pattern] | None

_WILDCARD = re.compile(r"[*?\[]")
_FEW_GLOBS = 4


def select(
    keys: Collection[str],
    include: Patterns,
    exclude: Patterns,
    where: str = "the checkpoint",
    real_names: Callable[[], Mapping[str, str]] = dict,
) -> list[str]:
    """The keys that pass, in their order. Each pattern of `include` has to match something."""
    return Selector(keys, where, real_names).select(include, exclude)


class Selector:
    """Selects among the same keys many times. An exact name costs no pass over them.

    A pattern that fits no key is tried on the `real_names` of the keys.
    """

    def __init__(
        self,
        keys: Collection[str],
        where: str = "the checkpoint",
        real_names: Callable[[], Mapping[str, str]] = dict,
    ) -> None:
        self._keys = keys if isinstance(keys, Mapping) else dict.fromkeys(keys)
        self._where, self._real_names = where, real_names

    def select(self, include: Patterns, exclude: Patterns = None) -> list[str]:
        if include is None and exclude is None:
            return list(self._keys)
        chosen = set(self._keys) if include is None else set()
        for pattern in listed(include):
            if not (matched := self.included(pattern)):
                text = pattern.pattern if isinstance(pattern, re.Pattern) else str(pattern)
                known = dict.fromkeys([*self._keys, *self._real_names().values()])
                raise missing_key(f"{self._where}: no tensor matches {text!r}", text, known)
            chosen |= matched
        if include is not None and not chosen:
            raise KeyNotFoundError(
                f"{self._where}: an empty `include` matches no tensor; None means all"
            )
        for pattern in listed(exclude):
            chosen -= self.matches(pattern)
        return self.in_order(chosen)

    def in_order(self, keys: Collection[str]) -> list[str]:
        return sorted(keys, key=self._places.__getitem__) if len(keys) > 1 else list(keys)

    def included(self, pattern: Pattern) -> set[str]:
        """`matches`, for a pattern of `include`."""
        return self.matches(pattern)

    def matches(self, pattern: Pattern) -> set[str]:
        if _is_exact(pattern) and pattern in self._keys:
            return {pattern}
        if callable(pattern):
            return set(filter(pattern, self._keys))
        return self._names.keys_for(pattern) or self._real.keys_for(pattern)

    @cached_property
    def _places(self) -> dict[str, int]:
        return dict(zip(self._keys, itertools.count()))

    @cached_property
    def _names(self) -> _Names:
        return _Names({key: key for key in self._keys} | aliases(self._keys))

    @cached_property
    def _real(self) -> _Names:
        names, shared = dict[str, str](), defaultdict(list)
        for key, name in self._real_names().items():
            if key in self._keys and names.setdefault(name, key) != key:
                shared[name].append(key)
        return _Names(names, shared)


class Sieve:
    """The same patterns for many short lists of keys. An exact name costs only where it fits."""

    def __init__(self, patterns: Patterns) -> None:
        given = listed(patterns)
        self._exact = {each for each in given if _is_exact(each)}
        self._others = [each for each in given if not _is_exact(each)]

    def matches(self, keys: Collection[str]) -> set[str]:
        exact = self._exact.intersection([*keys, *aliases(keys)]) if self._exact else ()
        return set().union(*map(Selector(keys).matches, [*exact, *self._others]))


def _is_exact(pattern: object) -> TypeGuard[str]:
    return isinstance(pattern, str) and not _WILDCARD.search(pattern)


class _Names:
    """Names with the key that each stands for. `shared` has the further keys of some."""

    def __init__(
        self, keys: Mapping[str, str], shared: Mapping[str, list[str]] | None = None
    ) -> None:
        self._keys, self._shared, self._globs = keys, shared or {}, 0

    def keys_for(self, pattern: object) -> set[str]:
        if isinstance(pattern, re.Pattern):
            names = list(filter(pattern.search, self._keys))
        elif isinstance(pattern, str):
            names = [pattern] if pattern in self._keys else []
            # A tensor called "x[0]" is meant by that name, and "x0" is not.
            if (not names or "*" in pattern) and (wildcard := _WILDCARD.search(pattern)):
                fits = re.compile(fnmatch.translate(pattern)).match
                names += filter(fits, self._likely(pattern[: wildcard.start()]))
        else:
            raise InvalidArgumentError(
                f"{pattern!r} is not a glob, a compiled regex or a predicate"
            )
        further = (self._shared.get(name, ()) for name in names if self._shared)
        return set(map(self._keys.__getitem__, names)).union(*further)

    def _likely(self, start: str) -> Iterable[str]:
        """At least the names that start so. Sorting them pays only for many globs."""
        self._globs += 1
        if self._globs <= _FEW_GLOBS:
            return self._keys
        first = bisect_left(self._sorted, start)
        end = bisect_right(self._sorted, start, first, key=lambda name: name[: len(start)])
        return self._sorted[first:end]

    @cached_property
    def _sorted(self) -> list[str]:
        return sorted(self._keys)


def listed(patterns: Patterns) -> list[Pattern]:
    if patterns is None:
        return []
    if isinstance(patterns, Iterable) and not isinstance(patterns, str | bytes):
        return list(patterns)
    return [patterns]


def reusable(patterns: Patterns) -> list[Pattern] | None:
    """The patterns as a list, since the first selection would use up a generator."""
    return None if patterns is None else listed(patterns)
