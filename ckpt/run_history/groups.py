"""Many tensors as a few groups that people recognise. No I/O."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from ckpt.core.limits import MAX_NESTING

_SEPARATOR = re.compile(r"[/.]")


class Group(NamedTuple):
    label: str
    #: Positions in the list of names.
    members: list[int]


def grouped(names: Sequence[str], most: int) -> list[Group]:
    """At most so many groups, cut as deep in the names as fits. `names` are in natural order."""
    groups = [Group("*", list(range(len(names))))] if names else []
    for depth in range(1, MAX_NESTING):
        finer = _by_prefix(names, depth)
        if len(finer) > most:
            return groups if len(groups) > max(most / 3, 1) else _joined(finer, most)
        groups = finer
        if len(groups) == len(names):
            break
    return groups


def _by_prefix(names: Sequence[str], depth: int) -> list[Group]:
    members: dict[str, list[int]] = {}
    for position, name in enumerate(names):
        cut = next(itertools.islice(_SEPARATOR.finditer(name), depth - 1, None), None)
        members.setdefault(f"{name[: cut.end()]}*" if cut else name, []).append(position)
    return [Group(names[at[0]] if len(at) == 1 else label, at) for label, at in members.items()]


def _joined(groups: list[Group], most: int) -> list[Group]:
    """Neighbouring groups joined into fewer, as for a hundred layers side by side."""
    size = -(-len(groups) // most)
    parts = [groups[at : at + size] for at in range(0, len(groups), size)]
    return [
        Group(
            " to ".join(dict.fromkeys([part[0].label, part[-1].label])),
            [member for group in part for member in group.members],
        )
        for part in parts
    ]
