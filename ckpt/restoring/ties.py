"""Leaves that share memory, where the checkpoint has a tensor for each."""

from __future__ import annotations

from collections.abc import Mapping

from ckpt.core.dtypes import Array
from ckpt.core.geometry import whole
from ckpt.core.keys import some
from ckpt.core.source import Source
from ckpt.edits.crop import Windows
from ckpt.edits.lockstep import in_step
from ckpt.restoring.match import Match


def choose_among_tied(matches: list[Match]) -> tuple[list[Match], list[tuple[Match, Match]]]:
    """The matches to read, and each other tied leaf with the one read: the last, as in PyTorch."""
    chosen = {match.target.identity: match for match in matches}
    if len(chosen) == len(matches):
        return matches, []
    pairs = ((match, chosen[match.target.identity]) for match in matches)
    return list(chosen.values()), [(match, last) for match, last in pairs if match is not last]


def tie_warnings(source: Source, pairs: list[tuple[Match, Match]]) -> list[str]:
    """The values are compared, since many files hold a tied weight twice and lose nothing by it."""
    ties = source.ties() if pairs else {}  # a source may go through all its keys to tell
    lost = [match.target.name for match, last in pairs if _differ(source, ties, match, last)]
    if not lost:
        return []
    return [
        f"{source.name}: the values saved for {some(lost)} are not restored, since each shares "
        "memory with a later leaf that was saved with other values; untie them, or exclude one"
    ]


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
    return not all(_equal(*pair) for _, pairs in in_step(sides, boxes) for pair in pairs)


def _equal(x: Array, y: Array) -> bool:
    same = x == y
    return bool(same.all() or (same | ((x != x) & (y != y))).all())  # a NaN equals another
