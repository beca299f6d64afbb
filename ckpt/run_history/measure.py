"""What is kept of a tensor after one pass: enough to tell how far it has moved by the next step.

Comparing two steps exactly would mean reading each twice, or holding one. A count sketch takes
their place: every value gets a random sign and is added to one of 256 sums. That is linear, so the
distance between two sketches estimates the distance between the tensors, however sparse the change.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import xxhash

from ckpt.core.computing.engine import Block, measure
from ckpt.core.computing.norms import joined, norms_of, reals, relative_change
from ckpt.core.dtypes import Array
from ckpt.core.geometry import Shape
from ckpt.core.source import Advance, Infos, Source

_SUMS = 256
#: So many values take their signs from one stretch of a table.
_RUN = 1 << 16
#: Under this norm, no sum of a run's values overflows a float32.
_ORDINARY = 1e30


class Measure(NamedTuple):
    shape: Shape
    norm: float
    nans: int
    infs: int
    sketch: Array
    digest: int

    def update_ratio(self, before: Measure | None) -> float:
        if before is None or (before.shape, len(before.sketch)) != (self.shape, len(self.sketch)):
            return math.nan
        if before.digest == self.digest:
            return 0.0
        distance = math.hypot(*(self.sketch - before.sketch).tolist())
        # A change too small for the sketch is still a change.
        return max(relative_change(distance, before.norm, self.norm), sys.float_info.min)


def measures_of(source: Source, keys: Iterable[str], advance: Advance) -> dict[str, Measure]:
    return measure([source], keys, _of_block, partial(_of_tensors, source.infos()), advance)


class _Figures(NamedTuple):
    """Of each row of a block."""

    norms: Array
    nans: Array
    infs: Array
    sketches: Array
    digests: list[bytes]


def _of_block(block: Block) -> _Figures:
    stored = np.ascontiguousarray(block.values[0])
    values, none = reals(stored), np.zeros(len(stored), int)
    norms, nans, infs = norms_of(values), none, none
    if not (norms < _ORDINARY).all():
        nans, infs = np.isnan(stored).sum(1), (np.isinf(stored) & ~np.isnan(stored)).sum(1)
        values = np.where(np.isfinite(values), values, 0)
        norms = norms_of(values)
        values = values if (norms < _ORDINARY).all() else values.astype(np.float64)
    sketches = _sketches(values, block.at * (2 if stored.dtype.kind == "c" else 1))
    digests = [xxhash.xxh3_128_digest(row.data) for row in stored.view(np.uint8)]
    return _Figures(norms, nans, infs, sketches, digests)


def _of_tensors(infos: Infos, keys: Sequence[str], blocks: list[_Figures]) -> Iterator[Measure]:
    norms, nans, infs, sketches, digests = map(list, zip(*blocks, strict=True))
    info = infos[keys[0]]
    return map(
        partial(Measure, info.shape),
        joined(norms).tolist(),
        np.sum(nans, 0).tolist(),
        np.sum(infs, 0).tolist(),
        np.sum(sketches, 0)[:, : 2 * info.size].copy(),
        (xxhash.xxh3_128_intdigest(b"".join(each)) for each in zip(*digests, strict=True)),
    )


def _sketches(rows: Array, first: int) -> Array:
    """A value's sign and sum depend on its place in the tensor, wherever the block begins.

    Each run gets other signs, or a change that is the same all over would add up.
    """
    sketches, stop = np.zeros((len(rows), _SUMS)), first + rows.shape[1]
    for run in range(first // _RUN, -(-stop // _RUN)):
        at = max(first, run * _RUN)
        values = rows[:, at - first : (run + 1) * _RUN - first]
        chance = xxhash.xxh3_64_intdigest(run.to_bytes(8, "little"))
        signs = _signs()[chance % _RUN + at % _RUN :][: values.shape[1]]
        count, left = divmod(len(signs), _SUMS)
        even, shape = len(signs) - left, (count, _SUMS)
        terms = values[:, :even].reshape(len(rows), *shape), signs[:even].reshape(shape)
        sums = np.einsum("rij,ij->rj", *terms)
        sums[:, :left] += values[:, even:] * signs[even:]
        sums = np.roll(sums, at, 1) if at % _SUMS else sums
        (np.add if chance >> 63 else np.subtract)(sketches, sums, out=sketches)
    return sketches


@cache
def _signs() -> Array:
    return np.random.default_rng(0).choice(np.array([-1, 1], np.float32), 3 * _RUN)
