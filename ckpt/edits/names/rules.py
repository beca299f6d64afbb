"""Rules that give some tensors a setting, such as `{"*/kernel": (1, 0)}`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, TypeVar

from ckpt.caching import cached_property
from ckpt.core.keys import OBJECT_GRAPH_KEY
from ckpt.core.selection import Pattern, Patterns, Selector, listed
from ckpt.core.source import Source
from ckpt.edits.names.real_names import real_names, selector_of
from ckpt.errors import InvalidArgumentError

_Setting = TypeVar("_Setting")

#: Patterns, as in `include`, with their settings. Where several fit a tensor, the last counts.
Rules = Mapping[Any, _Setting] | Iterable[tuple[Any, _Setting]]


def matched(
    source: Source, rules: Rules[_Setting], new_names: Mapping[str, str] | None = None
) -> list[tuple[list[str], _Setting]]:
    """Each rule's keys and setting.

    Where a rename follows, `new_names` has the keys that are kept. Rules act only on those, and
    a pattern that fits none of them is tried on the new names, and then on the real ones.
    """
    try:
        pairs: Any = rules.items() if isinstance(rules, Mapping) else rules
        rule_list = [(pattern, setting) for pattern, setting in pairs]
    except (TypeError, ValueError):
        raise InvalidArgumentError(
            f"{rules!r} does not map patterns to settings, as {{'*/kernel': ...}} does"
        ) from None
    matcher = _Matcher(source, new_names)
    return [(matcher.keys_for(pattern), setting) for pattern, setting in rule_list]


class _Matcher:
    def __init__(self, source: Source, new_names: Mapping[str, str] | None) -> None:
        self._source, self._new_names = source, new_names or {}
        self._kept = source.infos() if new_names is None else new_names
        self._stored = selector_of(source, real=False)

    def keys_for(self, pattern: Any) -> list[str]:
        if (patterns := asked_once(pattern)) is None:
            keys = list(self._source.infos())
        else:
            found = list(map(self._stored.included, patterns))
            keys = self._stored.in_order(set().union(*found)) if all(found) else []
        if not any(key in self._kept for key in keys):
            keys = [self._origins[name] for name in self._renamed.select(patterns)]
        return [key for key in keys if key in self._kept and key != OBJECT_GRAPH_KEY]

    @cached_property
    def _origins(self) -> dict[str, str]:
        origins = {key: key for key in self._source.infos()}
        return origins | {name: key for key, name in self._new_names.items()}

    @cached_property
    def _renamed(self) -> Selector:
        named = real_names(self._source)
        real = {name: named[key] for name, key in self._origins.items() if key in named}
        return Selector(self._origins, self._source.name, real.copy)


def asked_once(patterns: Patterns) -> list[Pattern] | None:
    """The patterns for an edit that selects more than once. A function keeps its first answers."""
    if patterns is None:
        return None
    return [cache(each) if callable(each) else each for each in listed(patterns)]


def refusal(source: Source, action: str, reasons: Mapping[str, str], advice: str) -> Exception:
    """One error for all the tensors that an edit cannot take."""
    lines = "".join(f"\n  {key!r}: {why}" for key, why in sorted(reasons.items()))
    return InvalidArgumentError(f"{source.name}: cannot {action}:{lines}\n{advice}")
