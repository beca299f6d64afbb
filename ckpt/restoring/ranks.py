"""Restoring a value that differs by rank: each rank takes the one that was saved for it."""

from __future__ import annotations

from collections.abc import Iterator

from ckpt.core.group import Group
from ckpt.core.keys import some
from ckpt.core.tree.containers import Place
from ckpt.core.tree.nodes import Branch, Node, leaves_of
from ckpt.frameworks.objects.per_rank import (
    RankLevel,
    needs_level,
    refuse_one_rank_of_many,
    saved_ranks,
)
from ckpt.frameworks.state import jax_processes


class OwnRank:
    """A rank takes what the rank of its number saved. A value with no level is the first rank's."""

    def __init__(self, group: Group) -> None:
        self._group = group
        #: The keys that belong to other ranks, whether or not those still exist.
        self.others: set[str] = set()
        self._unsaved: list[str] = []
        self._orphaned: list[str] = []

    def choose(
        self, place: Place, saved: Node | None
    ) -> tuple[RankLevel | None, Branch | None] | None:
        """The level to go through, with this rank's part of what was saved.

        There is no level if the value is to stay as it is, and no choice if it needs none.
        """
        if saved is None:
            return (RankLevel(self._group.rank), None) if needs_level(place, self._group) else None
        ranks, name = saved_ranks(saved), "/".join(place.route) or "the state"
        if self._group.alone:
            refuse_one_rank_of_many(place, "restore", has_level=bool(ranks))
            self._group = jax_processes()  # each takes its own value, and needs no other for that
        if not ranks and not self._group.rank:
            return None
        if max(ranks, default=0) >= self._group.size:
            self._orphaned.append(name)
        level = RankLevel(self._group.rank)
        if not isinstance(saved, Branch) or not ranks or level.key not in saved.children:
            self._unsaved.append(name)
            self.others |= _keys(saved)
            return None, None
        own = Branch("dict", {level.key: saved.children[level.key]})
        self.others |= _keys(saved) - _keys(own)
        return level, own

    def warnings(self, where: str) -> Iterator[str]:
        if self._unsaved:
            yield (
                f"{where} has no {some(self._unsaved)} for rank {self._group.rank}, "
                "which keeps what it has"
            )
        if self._orphaned and not self._group.rank:
            yield (
                f"{where} has {some(self._orphaned)} for more ranks than the {self._group.size} "
                "that restore it together; theirs is left unread, and load_tree gives all"
            )


def _keys(node: Node) -> set[str]:
    return {leaf.key for _, leaf in leaves_of(Branch("list", {0: node})) if leaf.key is not None}
