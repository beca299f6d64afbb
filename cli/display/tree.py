"""Names as an indented tree, whose rows each stand for all that is below them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TypeVar

from .ranking import Ranking

_Item = TypeVar("_Item")
_Rows = Iterator[tuple[str, list[_Item]]]

#: The most levels that a name is split into, since the walk recurses for each.
_MOST_LEVELS = 100


def tree_rows(
    named: Mapping[str, _Item], depth: int | None, ranking: Ranking[_Item]
) -> _Rows[_Item]:
    """Each row's label and items. The ranking applies among the children of each row."""
    separator = "." if sum("." in n for n in named) > 2 * sum("/" in n for n in named) else "/"

    def rows(branch: list[tuple[list[str], _Item]], indent: str, depth: int) -> _Rows[_Item]:
        """`branch` has each item with the parts of its name that are still to be shown."""
        # A name can be a tensor and a group at once, as with `w` and `w/Adam`.
        groups = defaultdict(list)
        for parts, item in branch:
            groups[parts[0], len(parts) > 1].append((parts[1:], item))
        items = {group: [item for _, item in members] for group, members in groups.items()}
        for group in ranking.first(items):
            (name, _), members = group, groups[group]
            if len(members) == 1:
                yield indent + separator.join([name, *members[0][0]]), items[group]
                continue
            while all(len(parts) > 1 and parts[0] == members[0][0][0] for parts, _ in members):
                name += separator + members[0][0][0]
                members = [(parts[1:], item) for parts, item in members]
            yield indent + name + separator, items[group]
            if depth > 1:
                yield from rows(members, indent + "  ", depth - 1)

    top = [(name.split(separator, _MOST_LEVELS), item) for name, item in named.items()]
    return rows(top, "", depth or _MOST_LEVELS + 1)
