"""Giving a step and its base the same keys, whichever of the two comes first."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from ckpt.core.source import Source
from ckpt.edits.names.rekey import rekeyed
from ckpt.edits.names.rename import Rename, Renaming
from ckpt.edits.names.subtree import subtree_of
from ckpt.errors import Error, InvalidArgumentError, KeyNotFoundError


def lined_up(
    a: Source, b: Source, subtree: str | None, rename: Rename | None
) -> tuple[Source, Source]:
    """Each edit is made on one side at least. Of all ways, the one that pairs the most keys.

    A base often has keys that an edit would fit by chance, as `model.norm` does a subtree `model`.
    """

    def renamed(source: Source) -> Source:
        assert rename is not None
        renaming = Renaming(source, source.infos())
        renaming.edit(rename)
        return rekeyed(source, renaming.names)

    pairs = [(a, b)]
    if subtree is not None:
        pairs = _ways(pairs, lambda source: subtree_of(source, subtree)[0])
    if rename is not None:
        pairs = _ways(pairs, renamed)
    return max(pairs, key=lambda pair: len(pair[0].infos().keys() & pair[1].infos().keys()))


def _ways(
    pairs: list[tuple[Source, Source]], edit: Callable[[Source], Source]
) -> list[tuple[Source, Source]]:
    """Each pair with the edit on both sides, and on either. Raises if it fits none."""
    forms: dict[Source, list[Source]] = {}
    misses: list[Error] = []
    for source in dict.fromkeys(itertools.chain(*pairs)):
        try:
            forms[source] = [edit(source), source]
        except (InvalidArgumentError, KeyNotFoundError) as miss:
            forms[source] = [source]
            misses.append(miss)
    ways = [way for a, b in pairs for way in itertools.product(forms[a], forms[b]) if way != (a, b)]
    if not ways:
        raise misses[0]
    return ways
