"""`--sort` and `--top`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

_Item = TypeVar("_Item")
_Row = TypeVar("_Row")

#: How large some items are, taken together.
Score = Callable[[Sequence[_Item]], float]


@dataclass(frozen=True)
class Ranking(Generic[_Item]):
    #: What the rows are sorted by. None keeps the order of the names.
    score: Score[_Item] | None
    top: int | None

    def first(self, rows: Mapping[_Row, Sequence[_Item]]) -> list[_Row]:
        """The rows to show, the largest first."""
        order = list(rows)
        if score := self.score:
            order.sort(key=lambda row: score(rows[row]), reverse=True)
        return order[: self.top]

    def of(self, items: Sequence[_Item]) -> tuple[_Item, ...]:
        if not (self.score or self.top):
            return tuple(items)
        return tuple(items[at] for at in self.first({at: [item] for at, item in enumerate(items)}))
