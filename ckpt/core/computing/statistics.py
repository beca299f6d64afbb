"""A tensor's statistics, in one pass and bounded memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from ckpt.core.computing.casts import as_type, widened
from ckpt.core.computing.engine import Block, measure
from ckpt.core.computing.norms import are_trusted, joined, norms_of, sums_of
from ckpt.core.dtypes import Array
from ckpt.core.source import Advance, Source, TensorInfo

_BINS = 8
_SAMPLE = 1 << 16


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


class _Figures(NamedTuple):
    """Of each row of a block."""

    low: Array
    high: Array
    finite: Array
    zeros: Array
    nans: Array
    mean: Array
    std: Array
    norm: Array
    sample: Array


def statistics_of(source: Source, keys: Iterable[str], advance: Advance) -> dict[str, Statistics]:
    infos = source.infos()
    return measure([source], keys, partial(_of_block, infos), partial(_of_tensors, infos), advance)


def _of_block(infos: Mapping[str, TensorInfo], block: Block) -> _Figures:
    (stored,), size = block.values, infos[block.keys[0]].size
    rows = np.abs(stored) if stored.dtype.kind == "c" else widened(stored)
    rows = rows.astype(np.float32) if rows.dtype.kind == "b" or not size else rows
    low, high = (rows.min(1), rows.max(1)) if size else np.full((2, len(rows)), np.nan)
    counts = np.full(len(rows), rows.shape[1])
    zeros, nans, finite = _count(rows == 0), np.zeros_like(counts), None
    if not (np.isfinite(low) & np.isfinite(high)).all():
        finite = np.isfinite(rows)
        counts, nans = _count(finite), _count(np.isnan(rows))
        low = rows.min(1, initial=np.inf, where=finite)
        high = rows.max(1, initial=-np.inf, where=finite)
    values = rows if finite is None else np.where(finite, rows, 0)
    moments = None
    if size > _SAMPLE:
        # float32 holds the squares of narrow floats, and its roundings cancel over many sums.
        is_narrow = stored.itemsize < rows.itemsize
        moments = _moments(values if is_narrow else as_type(values, np.float64), counts)
        kept = rows[0] if finite is None else rows[finite]
        first = block.at * _SAMPLE // size
        chances = _chances()[first : first - (-len(kept) * _SAMPLE // size)]
        rows = kept.take((chances * len(kept)).astype(np.intp))[None]
    if moments is None:
        largest = np.abs(np.array([low, high], np.float64)).max(0)
        moments = _about_the_mean(as_type(values, np.float64), counts, finite, largest)
    return _Figures(low, high, counts, zeros, nans, *moments, rows)


def _moments(values: Array, counts: Array) -> tuple[Array, Array, Array] | None:
    """The mean, std and norm from one sum of squares, unless that has rounded them away."""
    mean, squares = sums_of(values) / counts.clip(1), sums_of(values, squared=True)
    spread = squares - counts * mean**2
    is_sound = (are_trusted(squares) & (spread >= squares / 2)).all()
    return (mean, np.sqrt(spread / counts), np.sqrt(squares)) if is_sound else None


def _about_the_mean(
    values: Array, counts: Array, finite: Array | None, largest: Array
) -> tuple[Array, Array, Array]:
    """`_moments` of any values, which are zero where they were not finite."""
    # A power of two keeps the sums in range, and changes no digit.
    scales = np.ldexp(0.5, np.frexp(np.where(counts > 0, largest, 1))[1])
    distances = values / scales[:, None]
    mean = distances.sum(1) / counts.clip(1)
    distances -= mean[:, None]
    distances = distances if finite is None else np.where(finite, distances, 0)
    std = np.sqrt(sums_of(distances, squared=True) / counts.clip(1))
    return mean * scales, std * scales, norms_of(values)


def _of_tensors(
    infos: Mapping[str, TensorInfo], keys: Sequence[str], blocks: list[_Figures]
) -> Iterator[Statistics]:
    """The blocks are joined about the mean: one sum of squares would round them away."""
    *columns, norms, samples = zip(*blocks, strict=True)
    lows, highs, counts, zeros, nans, means, stds = map(np.array, columns)
    low, high, count = lows.min(0), highs.max(0), counts.sum(0)
    mean, weights = (means * (counts / count)).sum(0), np.sqrt(counts / count)
    std = joined([*np.hypot(stds * weights, means * weights - mean * weights)])
    infs = infos[keys[0]].size - count - nans.sum(0)
    histograms = _histograms(np.concatenate(samples, 1), low, high)
    figures = low, high, mean, std, zeros.sum(0), nans.sum(0), infs, histograms, joined([*norms])
    for has_values, *row in zip(*(each.tolist() for each in (count, *figures)), strict=True):
        row[7] = tuple(row[7] if has_values else ())
        row[:4] = row[:4] if has_values else [None] * 4
        yield Statistics(*row)


def _count(flags: Array) -> Array:
    """NumPy counts far faster without an axis."""
    return np.array([np.count_nonzero(flags)]) if len(flags) == 1 else flags.sum(1)


def _histograms(rows: Array, low: Array, high: Array) -> Array:
    low, high = (each.astype(np.float64)[:, None] / 2 for each in (low, high))  # or it may overflow
    places = np.multiply(rows, 0.5, dtype=np.float64)
    places -= low
    places /= np.where(high > low, high - low, 1)
    places *= _BINS
    bins = np.minimum(places, _BINS - 1, out=places).astype(np.intp)
    bins += np.arange(0, len(rows) * _BINS, _BINS)[:, None]
    counted = bins.ravel() if (finite := np.isfinite(rows)).all() else bins[finite]
    return np.bincount(counted, minlength=len(rows) * _BINS).reshape(-1, _BINS)


@cache
def _chances() -> Array:
    return np.random.default_rng(0).random(_SAMPLE + 1)
