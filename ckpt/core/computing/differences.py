"""How far apart the values of two tensors are."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ckpt.core.computing.casts import as_type, widened
from ckpt.core.computing.engine import Block, measure
from ckpt.core.computing.norms import joined, norms_of, reals
from ckpt.core.dtypes import Array, from_numpy
from ckpt.core.source import Advance, Source

#: A ratio in float32 has been rounded twice, and is still this close to the true one.
_NEARLY = 1 - 2.0**-21
_LARGEST = float(np.finfo(np.float32).max)


class Gaps(NamedTuple):
    """The figures of a `Difference`: for a tensor, or in arrays for the rows of a block.

    What is not a number has only the first.
    """

    unequal: Any
    max_abs: Any = None
    max_rel: Any = None
    norm_a: Any = None
    norm_b: Any = None
    distance: Any = None


def gaps_between(
    a: Source, b: Source, keys: Iterable[str], rtol: float, atol: float, advance: Advance
) -> dict[str, Gaps]:
    return measure([a, b], keys, partial(_of_block, rtol, atol), _of_tensors, advance)


def _of_block(rtol: float, atol: float, block: Block) -> Gaps:
    x, y = block.values
    if x.dtype.hasobject:
        return Gaps((x != y).sum(1))
    if _have_same_bits(x, y):
        none, norms = np.zeros(len(x)), _finite_norms(x)
        return Gaps(none.astype(int), none, none, norms, norms, none)
    can_screen = len(x) == 1 and all(map(_fits_float32, (x, y))) and not (rtol or atol)
    if can_screen and (gaps := _screened(x, y)):
        return gaps
    return _in_float64(x, y, rtol, atol)._replace(norm_a=_finite_norms(x), norm_b=_finite_norms(y))


def _of_tensors(keys: Sequence[str], blocks: list[Gaps]) -> Iterator[Gaps]:
    counts, max_abs, max_rel, *norms = map(list, zip(*blocks, strict=True))
    figures = [np.sum(counts, 0)]
    if blocks[0].max_abs is not None:
        largest, ratio = np.max(max_abs, 0), np.max(max_rel, 0)
        figures += largest, np.where((ratio == 0) & (largest > 0), np.inf, ratio)
        figures += map(joined, norms)
    return map(Gaps, *(each.tolist() for each in figures))


def _have_same_bits(x: Array, y: Array) -> bool:
    """Most blocks that differ do so early."""
    if x.dtype != y.dtype or x[0, :64].tobytes() != y[0, :64].tobytes():
        return False
    bits = f"u{min(x.itemsize, 8)}"
    return np.array_equal(np.ascontiguousarray(x).view(bits), np.ascontiguousarray(y).view(bits))


def _is_whole(rows: Array) -> bool:
    dtype = from_numpy(rows.dtype)
    return dtype is not None and dtype.kind not in ("float", "complex")


def _fits_float32(rows: Array) -> bool:
    return rows.itemsize <= 4 and not _is_whole(rows)


def _finite_norms(rows: Array) -> Array:
    norms = norms_of(rows := reals(rows))
    return norms if np.isfinite(norms).all() else norms_of(np.where(np.isfinite(rows), rows, 0))


def _screened(x: Array, y: Array) -> Gaps | None:
    """float32 is enough to count, and to find the few values that may give the maxima."""
    u, v = widened(x), widened(y)
    norm_a, norm_b = norms_of(u), norms_of(v)
    gap = np.subtract(u, v, out=None if u is x else u)
    if not 0 < (widest := np.abs(gap, out=gap).max()) < np.inf:
        return None
    count, distance, may_lead = np.count_nonzero(gap.view(np.uint32)), norms_of(gap), gap == widest
    ratio = np.abs(np.divide(gap, v, out=gap), out=gap)
    if not (steepest := ratio.max()) < np.inf:
        ratio[v == 0] = 0
        steepest = ratio.max()
    if steepest:
        may_lead |= ratio >= min(float(steepest), _LARGEST) * _NEARLY
    few = np.flatnonzero(may_lead)
    _, max_abs, max_rel, *_ = _in_float64(x.take(few, 1), y.take(few, 1), 0, 0)
    return Gaps([count], max_abs, max_rel, norm_a, norm_b, distance)


def _in_float64(x: Array, y: Array, rtol: float, atol: float) -> Gaps:
    """A NaN is infinitely far from all but another."""
    wide = np.complex128 if "c" in (x.dtype.kind, y.dtype.kind) else np.float64
    u, v = as_type(x, wide), as_type(y, wide)
    gap, size = np.abs(u - v), np.abs(v)
    if _is_whole(x) and _is_whole(y):
        if (huge := size >= 2.0**53).any():  # where float64 no longer tells integers apart
            gap[huge] = np.abs(x[huge].astype(object) - y[huge].astype(object))
    elif _is_whole(x) != _is_whole(y) and (huge := (size >= 2.0**53) & (gap == 0)).any():
        gap[huge] = [abs(int(a.real) - int(b.real)) for a, b in zip(x[huge], y[huge], strict=True)]
    if (odd := ~np.isfinite(gap)).any():
        same = (u[odd] == v[odd]) | (np.isnan(u[odd]) & np.isnan(v[odd]))
        gap[odd], size[odd] = np.where(same, 0, np.inf), 1
    counts = ((gap > atol + rtol * size) | np.isinf(gap)).sum(1)
    # Any change to a zero is infinitely large, which would hide all others.
    ratios = (gap / size).max(1, initial=0, where=size > 0)
    return Gaps(counts, gap.max(1, initial=0), ratios, distance=norms_of(gap))
