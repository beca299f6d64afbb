"""Sums and Euclidean norms of the rows of a block."""

from __future__ import annotations

import numpy as np

from ckpt.core.computing.casts import as_type
from ckpt.core.dtypes import Array

#: BLAS adds this many terms at a time, and float64 adds their sums. More would lose precision.
_TERMS = 256


def reals(rows: Array) -> Array:
    """Numbers as floats that BLAS takes. A complex number gives two."""
    if rows.dtype.kind == "c":
        return np.ascontiguousarray(rows).view(rows.real.dtype)
    if rows.dtype in (np.float32, np.float64):
        return rows
    return as_type(rows, np.float32 if rows.itemsize < 4 else np.float64)


def sums_of(rows: Array, *, squared: bool = False) -> Array:
    height, (count, left) = len(rows), divmod(rows.shape[1], _TERMS)
    terms, rest = rows[:, left:].reshape(height, count, 1, _TERMS), rows[:, :left]
    factors = terms.swapaxes(2, 3) if squared else np.ones((_TERMS, 1), rows.dtype)
    sums: Array = (terms @ factors).sum((1, 2, 3), np.float64)
    return sums + (np.square(rest) if squared else rest).sum(1, np.float64) if left else sums


def are_trusted(squares: Array) -> Array:
    """Outside this range a sum of float32 squares may have overflowed, or lost its terms."""
    return (squares > 1e-24) & (squares < 1e36)


def norms_of(rows: Array) -> Array:
    """Of what `reals` gives. A row's is NaN or infinite if one of its values is."""
    squares = sums_of(rows, squared=True)
    norms: Array = np.sqrt(squares)
    if not (trusted := are_trusted(squares)).all():
        norms[~trusted] = largest = np.abs(rows[~trusted]).max(1, initial=0)
        scalable = (largest > 0) & (largest < np.inf)
        again = np.flatnonzero(~trusted)[scalable]
        norms[again] *= np.sqrt(sums_of(rows[again] / norms[again, None], squared=True))
    return norms


def joined(norms: list[Array]) -> Array:
    """Each row's norm, from those of its blocks."""
    total: Array = np.hypot.reduce(norms)
    return total


def relative_change(distance: float, norm_before: float, norm_after: float) -> float:
    """The distance over the earlier norm, or over the later one if the earlier is zero."""
    return distance / (norm_before or norm_after or 1)
