"""A tensor's statistics, in one pass and bounded memory."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ckpt.core.dtypes import Array
from ckpt.core.source import TensorInfo

_BINS = 8
_SAMPLE = 1 << 16
#: Outside this range a sum of float32 squares may have overflowed, or lost its terms.
_TRUSTED = 1e-24, 1e36
#: The exponent's bits, all set in a NaN or an infinity. NumPy's own test is slow on these types.
_EXPONENT_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80}


@dataclass(frozen=True)
class Statistics:
    """`min`, `max`, `mean` and `std` are over the finite values, and None if there are none.

    Complex numbers count by their magnitude.
    """

    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    zeros: int
    nans: int
    infs: int
    #: Counts in equal bins from `min` to `max`; for a large tensor, of a random sample.
    histogram: tuple[int, ...]
    #: The Euclidean norm of the finite values.
    norm: float = 0.0


def statistics_of(blocks: Iterable[Array], info: TensorInfo) -> Statistics:
    moments, samples = _Moments(), []
    low, high, zeros, nans, norm = math.inf, -math.inf, 0, 0, 0.0
    random = np.random.default_rng(0) if info.size > _SAMPLE else None
    with np.errstate(all="ignore"):
        for block in blocks:
            values = (np.abs(block) if info.dtype.kind == "complex" else block).astype(np.float64)
            zeros += int(np.count_nonzero(values == 0))
            if not (finite := np.isfinite(values)).all():
                nans += int(np.count_nonzero(np.isnan(values)))
                values = values[finite]
            if values.size:
                exact = block if block.dtype.kind in "iu" else values
                low, high = min(low, exact.min().item()), max(high, exact.max().item())
                moments.add(values)
                norm = math.hypot(norm, norm_of(values))
                share = -(-values.size * _SAMPLE // info.size)
                samples.append(values[random.integers(0, values.size, share)] if random else values)
    infs = info.size - moments.count - nans
    if not moments.count:
        return Statistics(None, None, None, None, zeros, nans, infs, ())
    std = math.sqrt(moments.squares / moments.count)
    histogram = _histogram(np.concatenate(samples), low, high)
    return Statistics(low, high, moments.mean, std, zeros, nans, infs, histogram, norm)


def reals(values: Array) -> Array:
    """Flat, contiguous numbers as floats that BLAS takes. A complex number gives two."""
    if values.dtype.kind == "c":
        return values.view(values.real.dtype)
    if values.dtype in (np.float32, np.float64):
        return values
    return values.astype(np.float32 if values.itemsize < 4 else np.float64)


def norm_of(values: Array) -> float:
    """The Euclidean norm of what `reals` gives. It is NaN or infinite if a value is."""
    with np.errstate(all="ignore"):
        squares = float(np.dot(values, values))
        if _TRUSTED[0] < squares < _TRUSTED[1]:
            return math.sqrt(squares)
        largest = float(np.abs(values).max(initial=0))
        if not 0 < largest < math.inf:
            return largest
        return largest * float(np.linalg.norm(values.astype(np.float64) / largest))


def relative_change(distance: float, norm_before: float, norm_after: float) -> float:
    """The distance over the earlier norm, or over the later one if the earlier is zero."""
    return distance / (norm_before or norm_after or 1)


def is_finite(array: Array) -> bool:
    """Whether no value is a NaN or an infinity."""
    exponent = _EXPONENT_BITS.get(array.dtype.name)
    if exponent is None:
        with np.errstate(all="ignore"):
            return bool(np.isfinite(array).all())
    return bool((array.view(np.uint16) & exponent).max(initial=0) != exponent)


class _Moments:
    """The mean and spread, joined block by block: one sum of squares would round them away."""

    count, mean, squares = 0, 0.0, 0.0

    def add(self, values: Array) -> None:
        mean, total = float(values.mean()), self.count + values.size
        shift = mean - self.mean
        self.squares += float(np.square(values - mean).sum())
        self.squares += shift * (shift * (self.count * values.size / total))
        self.mean += shift * (values.size / total)
        self.count = total


def _histogram(values: Array, low: float, high: float) -> tuple[int, ...]:
    span = high / 2 - low / 2  # halved, or it could overflow
    places = (values / 2 - low / 2) / span if span else np.zeros(values.size)
    bins = np.clip(places * _BINS, 0, _BINS - 1).astype(int)
    return tuple(np.bincount(bins, minlength=_BINS).tolist())
