"""Names as an indented tree, whose rows each stand for all that is below them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Generic, TypeVar

from .ranking import Ranking

_Item = TypeVar("_Item")

#: The most levels that a name is split into, since the walk recurses for each.
_MOST_LEVELS = 100


def tree_rows(
    named: Mapping[str, _Item], depth: int | None, ranking: Ranking[_Item]
) -> Iterator[tuple[str, list[_Item]]]:
    """Each row's label and items. The ranking applies among the children of each row."""
    separator = "." if sum("." in n for n in named) > 2 * sum("/" in n for n in named) else "/"
    branch = [(name.split(separator, _MOST_LEVELS), item) for name, item in named.items()]
    return _Walk(separator, ranking).rows(branch, "", depth or _MOST_LEVELS + 1)


class _Walk(Generic[_Item]):
    def __init__(self, separator: str, ranking: Ranking[_Item]) -> None:
        self._separator, self._ranking = separator, ranking

    def rows(
        self, branch: list[tuple[list[str], _Item]], indent: str, depth: int
    ) -> Iterator[tuple[str, list[_Item]]]:
        """`branch` has each item with the parts of its name that are still to be shown."""
        # A name can be a tensor and a group at once, as with `w` and `w/Adam`.
        groups = defaultdict(list)
        for parts, item in branch:
            groups[parts[0], len(parts) > 1].append((parts[1:], item))
        items = {group: [item for _, item in members] for group, members in groups.items()}
        for group in self._ranking.first(items):
            (name, _), members = group, groups[group]
            if len(members) == 1:
                yield indent + self._separator.join([name, *members[0][0]]), items[group]
                continue
            while all(len(parts) > 1 and parts[0] == members[0][0][0] for parts, _ in members):
                name += self._separator + members[0][0][0]
                members = [(parts[1:], item) for parts, item in members]
            yield indent + name + self._separator, items[group]
            if depth > 1:
                yield from self.rows(members, indent + "  ", depth - 1)
