"""`--sort` and `--top`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import click

_Item = TypeVar("_Item")
_Row = TypeVar("_Row")
_Command = TypeVar("_Command", bound=Callable[..., Any])

#: How large some items are, taken together.
Score = Callable[[Sequence[_Item]], float]


@dataclass(frozen=True)
class Ranking(Generic[_Item]):
    #: None keeps the order of the names.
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


def ranking_options(scores: Sequence[str], default: str) -> Callable[[_Command], _Command]:
    """Gives `sort` and `top`."""
    sort = click.option("--sort", type=click.Choice(["name", *scores]), help="Largest first.")
    help = f"Only the first N; {default} unless --sort is given."
    top = click.option("--top", type=click.IntRange(1), metavar="N", help=help)
    return lambda command: sort(top(command))
