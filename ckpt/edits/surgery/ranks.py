"""One model from the checkpoints of its tensor-parallel ranks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from ckpt.core.composite import Composite, Home
from ckpt.core.dtypes import Array
from ckpt.core.geometry import Region
from ckpt.core.keys import OBJECT_GRAPH_KEY
from ckpt.core.source import Source
from ckpt.edits.names.roles import slots_of
from ckpt.edits.names.rules import Rules, matched, refusal
from ckpt.edits.surgery.derived import Derived, DerivedSource, Read, Stored
from ckpt.edits.surgery.operations import as_axis, check_alike, joined
from ckpt.edits.surgery.parts import parts_of
from ckpt.edits.surgery.shapes import boxes_along
from ckpt.errors import InvalidArgumentError

#: The axis; or that and how many tensors are fused along it; or None for the first rank's value.
Cut = int | tuple[int, int] | None


def joined_ranks(ranks: Sequence[Source], rules: Rules[Cut]) -> Source:
    first, infos = ranks[0], ranks[0].infos()
    cuts = {key: cut for keys, cut in matched(first, rules) for key in keys}
    following, _ = slots_of(first, cuts, infos.keys() - cuts.keys())
    cuts |= {slot: cuts[variable] for slot, variable in following.items()}
    cuts[OBJECT_GRAPH_KEY] = None
    made, reasons, ties = {}, {}, [rank.ties() for rank in ranks]
    firsts: dict[object, str] = {}
    names = {}
    for key in dict.fromkeys(key for rank in ranks for key in rank.infos()):
        if key in cuts and cuts[key] is None:
            continue
        if lacking := [rank.name for rank in ranks if key not in rank.infos()]:
            reasons[key] = f"{lacking[0]} does not have it"
            continue
        try:
            made[key] = _one_of([Stored(rank, key) for rank in ranks], cuts.get(key))
            alike = str(cuts.get(key)), *(each.get(key, key) for each in ties)
            names[key] = firsts.setdefault(alike, key)
        except (ValueError, TypeError) as error:
            reasons[key] = str(error)
    if reasons:
        raise refusal(first, "join the ranks", reasons, "Check the axes, or leave these out.")
    whole = DerivedSource(first.about, made)
    homes: dict[str, Home] = {
        key: (whole, names[key]) if key in made else (first, key) for key in infos
    }
    about = replace(first.about, checksummed=all(rank.about.checksummed for rank in ranks))
    return Composite(about, [*ranks, whole], homes)


def _one_of(parts: Sequence[Stored], cut: Cut) -> Derived:
    # A pattern may well match a layer's counter along with its weights.
    if cut is None or not parts[0].info.shape:
        check_alike(parts, lambda shape: shape)
        return _Replicated(parts)
    axis, fused = cut if isinstance(cut, tuple | list) else (cut, 1)
    axis = as_axis(axis, len(parts[0].info.shape))
    whole = joined(parts, axis)
    if fused == 1:
        return whole
    if fused < 1 or any(part.info.shape[axis] % fused for part in parts):
        raise ValueError(f"axis {axis} of {parts[0].info.shape} does not hold {fused} equal parts")
    boxes = [boxes_along(p.info.shape, axis, [p.info.shape[axis] // fused] * fused) for p in parts]
    in_turn = zip(*map(parts_of, parts, boxes), strict=True)
    return joined([piece for pieces in in_turn for piece in pieces], axis)


class _Replicated(Derived):
    """A tensor that all ranks should have alike. If they differ, it was cut, and reads raise."""

    def __init__(self, copies: Sequence[Stored]) -> None:
        super().__init__(copies, copies[0].info.shape)
        self._copies = copies

    def reads(self, region: Region, out: Array) -> Iterable[Read]:
        self._copies[0].fill(region, out)
        other = np.empty(out.shape, out.dtype)
        for copy in self._copies[1:]:
            copy.fill(region, other)
            self._compare(out, other, copy)
        return ()

    def arrays(self, max_elements: int) -> Iterator[Array]:
        share = max(1, max_elements // len(self._copies))
        for arrays in zip(*(copy.arrays(share) for copy in self._copies), strict=True):
            for other, copy in zip(arrays[1:], self._copies[1:], strict=True):
                self._compare(arrays[0], other, copy)
            yield arrays[0]

    def _compare(self, first: Array, other: Array, copy: Stored) -> None:
        is_numeric = self.info.dtype.is_numeric
        if first.tobytes() != other.tobytes() if is_numeric else (first != other).any():
            raise InvalidArgumentError(
                f"{copy.key!r} differs between {self._copies[0].source.name} and "
                f"{copy.source.name}. Give the axis that it is cut along, or None (--axis "
                "KEY=first) to keep the first rank's"
            )
