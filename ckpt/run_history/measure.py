"""What is kept of a tensor after one pass: enough to tell how far it has moved by the next step.

Comparing two steps exactly would mean reading each twice, or holding one. A count sketch takes
their place: every value gets a random sign and is added to one of 256 sums. That is linear, so the
distance between two sketches estimates the distance between the tensors, however sparse the change.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import numpy as np
import xxhash

from ckpt.core.dtypes import Array
from ckpt.core.geometry import Shape
from ckpt.core.source import Advance, Chunk, TensorInfo
from ckpt.core.statistics import norm_of, reals, relative_change

_SUMS = 256
#: Values are taken this many at a time, so that they stay in the cache between the passes.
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


def measure(chunks: Iterable[Chunk], info: TensorInfo, advance: Advance) -> Measure:
    digest, sketch = xxhash.xxh3_128(), np.zeros(_SUMS)
    norm, nans, infs, seen = 0.0, 0, 0, 0
    with np.errstate(all="ignore"):
        for _, chunk in chunks:
            flat = chunk.reshape(-1)
            for at in range(0, flat.size, _RUN):
                run = np.ascontiguousarray(flat[at : at + _RUN])
                digest.update(run.view(np.uint8).data)
                values = reals(run)
                if not (part := norm_of(values)) < _ORDINARY:
                    nans += int(np.count_nonzero(np.isnan(run)))
                    infs += int(np.count_nonzero(np.isinf(run) & ~np.isnan(run)))
                    values = np.where(np.isfinite(values), values, 0).astype(np.float64)
                    part = norm_of(values)
                norm = math.hypot(norm, part)
                _add(sketch, values, seen)
                seen += 1
            advance(chunk.nbytes)
    used = sketch[: 2 * info.size].copy()
    return Measure(info.shape, norm, nans, infs, used, digest.intdigest())


def _add(sketch: Array, values: Array, number: int) -> None:
    """Each run gets other signs, or a change that is the same all over would add up."""
    chance = xxhash.xxh3_64_intdigest(number.to_bytes(8, "little"))
    signs = _signs()[chance % _RUN :][: values.size]
    even = values.size - values.size % _SUMS
    sums = np.einsum("ij,ij->j", values[:even].reshape(-1, _SUMS), signs[:even].reshape(-1, _SUMS))
    sums[: values.size - even] += values[even:] * signs[even:]
    (np.add if chance >> 63 else np.subtract)(sketch, sums, out=sketch)


@cache
def _signs() -> Array:
    return np.random.default_rng(0).choice(np.array([-1, 1], np.float32), 3 * _RUN)
