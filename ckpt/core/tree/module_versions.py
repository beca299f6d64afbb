"""PyTorch's `_metadata`: an attribute of a state dict that holds the version of each module.

A module that finds no version takes its state for an old one, and may migrate it a second time.
"""

from __future__ import annotations

import json
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

#: By a module's dotted name, such as {"": {"version": 1}, "layer1.bn": {"version": 2}}.
ModuleVersions = dict[str, Any]


def versions_of(container: object) -> ModuleVersions | None:
    """The module versions of a state dict, less any that are not plain data."""
    found = getattr(container, "_metadata", None) if isinstance(container, dict) else None
    if not isinstance(found, Mapping):
        return None
    named = {str(module): facts for module, facts in found.items()}
    if (versions := _copied(named)) is None:
        parts = filter(None, (_copied({module: facts}) for module, facts in named.items()))
        versions = {module: facts for part in parts for module, facts in part.items()}
    return versions or None


def _copied(versions: ModuleVersions) -> ModuleVersions | None:
    """None unless they are plain data."""
    with suppress(TypeError, ValueError, RecursionError):
        return dict(json.loads(json.dumps(versions, allow_nan=False)))
    return None


def with_versions(items: dict[Any, Any], versions: ModuleVersions | None) -> dict[Any, Any]:
    """An `OrderedDict` where there are versions, since a plain dict can have no attribute."""
    if not versions:
        return items
    state: Any = OrderedDict(items)
    state._metadata = OrderedDict(json.loads(json.dumps(versions)))
    return state  # type: ignore[no-any-return]


def following(
    versions: ModuleVersions, names: Collection[str], new_names: Mapping[str, str]
) -> ModuleVersions:
    """The versions for a state dict whose `names` were renamed, or dropped if not in `new_names`.

    Where a wrapper is taken away, as `_orig_mod.` is, the module inside it takes its place.
    """
    moves: dict[tuple[str, str], int] = {}
    for old, new in new_names.items():
        moves.update(_module_moves(old.split("."), new.split(".")))
    ranked = sorted(moves, key=moves.__getitem__)
    result = {new: versions[old] for old, new in ranked if old in versions}
    homes = dict(ranked)
    with_state = {module for name in names for module in modules_above(name)}
    for module in (each for each in versions if each not in with_state):
        owner = next((each for each in modules_above(module) if each in with_state), "")
        if owner in homes:  # a module without state, such as a ReLU, goes along with its owner
            own_name = module.removeprefix(owner).removeprefix(".")
            result.setdefault(".".join(filter(None, (homes[owner], own_name))), versions[module])
    return result


def _module_moves(old: list[str], new: list[str]) -> Iterator[tuple[tuple[str, str], int]]:
    """Which module became which, by one entry's names. A higher rank is better evidence."""
    shorter = min(len(old), len(new))
    for depth in range(shorter):
        if old[:depth] == new[:depth] or len(old) == len(new):
            yield (".".join(old[:depth]), ".".join(new[:depth])), 0
    for up in range(1, shorter + 1):
        yield (".".join(old[:-up]), ".".join(new[:-up])), 1
        if old[-up] != new[-up]:
            return


def modules_above(name: str) -> Iterator[str]:
    """The modules that hold a dotted name, the nearest first."""
    while name:
        name = name.rpartition(".")[0]
        yield name
