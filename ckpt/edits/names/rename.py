"""Working out new names from what users give: mappings, functions and regular expressions."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence

from ckpt.core.keys import (
    ATTRIBUTES,
    OBJECT_GRAPH_KEY,
    OPTIMIZER_SLOT,
    VALUE_SUFFIX,
    aliases,
    missing_key,
    readable_name,
    shared_start,
    some,
)
from ckpt.core.source import Source
from ckpt.edits.names.optimizer_keys import followers
from ckpt.edits.names.real_names import real_aliases, warn_of_shared_names
from ckpt.errors import InvalidArgumentError

#: Exact names, a function of the stored name, or (regex, replacement) pairs applied in turn.
Rename = Mapping[str, str] | Callable[[str], str] | Sequence[tuple[str | re.Pattern[str], str]]


class Renaming:
    """The new name of each key that is kept, changed step by step.

    A TF2 key can be renamed by its stored or its readable name, and in a mapping by its real one.
    With `restorable` a new readable name gets the TF2 suffix again, without which TensorFlow
    restores nothing into objects.
    """

    def __init__(self, source: Source, kept: Collection[str], restorable: bool = True) -> None:
        self._source, self._restorable = source, restorable
        self.names = {key: key for key in kept}
        self._uses_real_names = False

    def edit(self, rename: Rename) -> None:
        """Apply a rename. Slots and moving averages that it leaves alone follow their variable."""
        before = dict(self.names)
        self.apply(rename)
        named = rename if isinstance(rename, Mapping) else ()
        for key, variable in followers(self._source.infos()).items():
            if variable not in before or key not in before or self.names[key] != before[key]:
                continue
            if key not in named and readable_name(key) not in named:
                self.names[key] = following_name(
                    before[key], before[variable], self.names[variable]
                )

    def apply(self, rename: Rename) -> None:
        if isinstance(rename, Mapping):
            self._map(rename)
        elif callable(rename):
            self.names |= {key: rename(name) for key, name in self._tensors().items()}
        elif isinstance(rename, list | tuple) and all(map(_is_pair, rename)):
            for pattern, replacement in rename:
                self._substitute(substitution(pattern, replacement), replacement)
        else:
            raise InvalidArgumentError(
                f"rename={rename!r} is not a mapping, a function or a list of (regex, replacement)"
            )
        for key, name in self.names.items():
            if not isinstance(name, str):
                raise InvalidArgumentError(f"the new name of {key!r} is {name!r}, not a string")

    def use_real_names(self) -> None:
        from ckpt.tensorflow.object_graph import variable_names

        if not variable_names(self._source):
            raise InvalidArgumentError(
                f"{self._source.name} has no object graph that names its variables; "
                "drop real_names= (--real-names)"
            )
        self._map({name: name for name in real_aliases(self._source)})
        self._uses_real_names = True
        warn_of_shared_names(self._source, self.names)

    def finish(self, rename: Rename | None, strip_suffixes: bool) -> None:
        """Rename and strip. Regexes act on stripped names, mappings and functions on stored."""
        are_regexes = isinstance(rename, list | tuple)
        if rename is not None and not are_regexes:
            self.edit(rename)
        if strip_suffixes:
            self.names = {key: readable_name(name) for key, name in self.names.items()}
        if rename is not None and are_regexes:
            self.edit(rename)

    def _tensors(self) -> dict[str, str]:
        return {key: name for key, name in self.names.items() if key != OBJECT_GRAPH_KEY}

    def _map(self, mapping: Mapping[str, str]) -> None:
        keys = self._source.infos()
        known = aliases(keys) | {key: key for key in keys}
        if any(old not in known for old in mapping):
            known |= real_aliases(self._source)
        if unknown := [str(old) for old in mapping if old not in known]:
            problem = f"{self._source.name}: cannot rename {some(unknown)}: no such tensor"
            raise missing_key(problem, unknown[0], keys)
        named: dict[str, str] = {}
        for old, new in mapping.items():
            key = known[old]
            if (other := named.setdefault(key, old)) != old:
                raise InvalidArgumentError(f"{other!r} and {old!r} are one tensor; rename it once")
            if key in self.names:
                self.names[key] = new if old == key else self._from_readable(key, new)

    def _substitute(self, pattern: re.Pattern[str], replacement: str) -> None:
        changed = {}
        for key, name in self._tensors().items():
            readable = readable_name(name)
            if pattern.search(name):
                changed[key] = pattern.sub(replacement, name)
            elif pattern.search(readable):
                changed[key] = self._from_readable(name, pattern.sub(replacement, readable))
        if not changed:
            problem = f"{self._source.name}: no name matches the regex {pattern.pattern!r}"
            if not self._uses_real_names and any(map(pattern.search, real_aliases(self._source))):
                problem += " (real names do: convert with --real-names or real_names=True)"
            raise missing_key(problem, pattern.pattern, list(self.names.values()))
        self.names |= changed

    def _from_readable(self, key: str, name: str) -> str:
        return key_like(key, name) if self._restorable else name


def key_like(key: str, name: str) -> str:
    """The key whose readable name is `name`, of the same kind as `key`."""
    if readable_name(key) == key:
        return name
    if not isinstance(name, str) or not name or readable_name(name) != name:
        return name
    if name == readable_name(key):
        return key
    marks = (key.find(OPTIMIZER_SLOT), key.rfind(ATTRIBUTES))
    for ending in [*(key[at:] for at in marks if at >= 0), VALUE_SUFFIX]:
        shown = readable_name("x" + ending)[1:]
        if name.endswith(shown):
            break
    return name.removesuffix(shown).replace(".", "..") + ending


def following_name(slot: str, variable: str, renamed: str) -> str:
    """A slot's name has its variable's at the start, or else behind some scopes.

    One in an averaged copy of a model ends as its variable's does, and keeps its name if more than
    that ending changes.
    """
    old, new = (key.removesuffix(VALUE_SUFFIX) for key in (variable, renamed))
    if found := re.search(rf"(?:^|(?<=/)){re.escape(old)}(?=/|_slot_)", slot):
        return slot[: found.start()] + new + slot[found.end() :]
    same = len(shared_start([variable, renamed]))
    ending = variable[same:]
    return slot.removesuffix(ending) + renamed[same:] if slot.endswith(ending) else slot


def substitution(pattern: str | re.Pattern[str], replacement: str) -> re.Pattern[str]:
    """The compiled pattern, once it and the replacement's group references are found valid."""
    try:
        compiled = re.compile(pattern)
        compiled.sub(replacement, "")
    except (re.error, IndexError, TypeError) as error:
        text = getattr(pattern, "pattern", pattern)
        raise InvalidArgumentError(
            f"cannot replace the regex {text!r} with {replacement!r}: {error}"
        ) from None
    return compiled


def _is_pair(rule: object) -> bool:
    return isinstance(rule, list | tuple) and len(rule) == 2
