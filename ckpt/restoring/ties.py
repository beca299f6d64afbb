"""Leaves that share memory, where the checkpoint has a tensor for each."""

from __future__ import annotations

from collections.abc import Mapping

from ckpt.core.computing.engine import Block, measure
from ckpt.core.geometry import whole
from ckpt.core.source import Source
from ckpt.edits.crop import Windows
from ckpt.errors import InvalidArgumentError
from ckpt.restoring.match import Match
from ckpt.restoring.targets import bullets


def choose_among_tied(matches: list[Match]) -> tuple[list[Match], list[tuple[Match, Match]]]:
    """The matches to read, and each other tied leaf with the one that is read for it."""
    chosen = {match.target.identity: match for match in matches}
    if len(chosen) == len(matches):
        return matches, []
    pairs = ((match, chosen[match.target.identity]) for match in matches)
    return list(chosen.values()), [(match, last) for match, last in pairs if match is not last]


def refuse_unequal_ties(source: Source, pairs: list[tuple[Match, Match]]) -> None:
    """The values are compared, since many files hold a tied weight twice and lose nothing by it."""
    ties = source.ties() if pairs else {}  # a source may go through all its keys to tell
    if unequal := [
        f"{match.key!r} and {last.key!r}"
        for match, last in pairs
        if _differ(source, ties, match, last)
    ]:
        raise InvalidArgumentError(
            f"{source.name} has different values for leaves that share memory:{bullets(unequal)}\n"
            "Untie them, or name the one to drop in exclude=."
        )


def _differ(source: Source, ties: Mapping[str, str], match: Match, last: Match) -> bool:
    if match.key is None or last.key is None:
        return False
    if ties.get(match.key, match.key) == ties.get(last.key, last.key):
        return False
    shape = source.infos()[last.key].shape
    if source.infos()[match.key].shape != shape:
        return True
    boxes = {str(box): box or whole(shape) for box in last.boxes}  # a rank reads only its own
    sides = [
        Windows(source, {name: (key, box) for name, box in boxes.items()})
        for key in (match.key, last.key)
    ]
    equal = measure(sides, boxes, _equal, lambda names, blocks: [all(blocks)] * len(names))
    return not all(equal.values())


def _equal(block: Block) -> bool:
    x, y = block.values
    same = x == y
    return bool(same.all() or (same | ((x != x) & (y != y))).all())  # a NaN equals another
