"""Which of the values that ranks saved for themselves this rank restores."""

from __future__ import annotations

from collections.abc import Iterator

from ckpt.core.group import Group
from ckpt.core.keys import some
from ckpt.core.tree.containers import Place
from ckpt.core.tree.nodes import Branch, Node, leaves_of
from ckpt.frameworks.objects.per_rank import RankLevel, needs_level, saved_ranks


class OwnRank:
    """A rank takes what the rank of its number saved. A value with no level is the first rank's."""

    def __init__(self, group: Group) -> None:
        self._group, self._level = group, RankLevel(group.rank)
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
            return (self._level, None) if needs_level(place, self._group) else None
        ranks, name = saved_ranks(saved), "/".join(place.route) or "the state"
        if not ranks and not self._group.rank:
            return None
        if max(ranks, default=0) >= self._group.size:
            self._orphaned.append(name)
        key = self._level.key
        if not isinstance(saved, Branch) or not ranks or key not in saved.children:
            self._unsaved.append(name)
            self.others |= _keys(saved)
            return None, None
        own = Branch("dict", {key: saved.children[key]})
        self.others |= _keys(saved) - _keys(own)
        return self._level, own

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
