"""Converting values to another dtype, and the one rule for when that loses them."""

from __future__ import annotations

import sys
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ckpt.core.dtypes import BY_NAME, Array, DType, from_numpy

#: The root of a smaller square is nothing beside an optimizer's epsilon.
_NEGLIGIBLE_SQUARE = 1e-20
_COMMON = "float32", "float16", "bfloat16"
#: NumPy has cast fewer values before a quicker way is found.
_FEW = 1024


class Loss(NamedTuple):
    """The first value that a conversion lost."""

    before: Any
    after: Any


def converted(values: Array, dtype: DType) -> tuple[Array, Loss | None]:
    result = np.empty(values.shape, dtype.dtype)
    return result, convert(values, result, dtype)


def convert(values: Array, out: Array, dtype: DType) -> Loss | None:
    """A float may be rounded, even to zero, but not overflow. Any other value must be exact."""
    if _cast_quickly(values, out):
        return None
    with np.errstate(all="ignore"):
        before = widened(values)
        cast_into(before, out)
        # Scales of this type have no sign and no zero, and either would become NaN.
        if dtype.kind in ("float", "complex") and dtype.name != "float8_e8m0fnu":
            return _overflow(before, out, largest(dtype))
        after = widened(out)
        lost = (after.astype(before.dtype) != before) | ((after < 0) != (before < 0))
        return _first(lost, before, after)


def cast_into(values: Array, out: Array) -> None:
    """`out[...] = values`, to the bit, whatever that loses."""
    if _cast_quickly(values, out):
        return
    if values.itemsize == 1 and values.dtype.isbuiltin == 2 and out.dtype == np.float32:
        _table(values.dtype).take(values.view(np.uint8), out=out, mode="wrap")
    elif values.dtype == np.float64 and values.size >= _FEW and out.dtype.name in _COMMON[1:]:
        _round_once(values, out)
    else:
        np.copyto(out, widened(values) if out.itemsize > 4 else values, "unsafe")


def as_type(values: Array, dtype: Any) -> Array:
    """`astype`, without a copy if the values have that type."""
    if values.dtype == dtype:
        return values
    cast_into(values, out := np.empty(values.shape, dtype))
    return out


def widened(values: Array) -> Array:
    """Not every pair of narrow types converts directly, but float32 holds them all."""
    is_narrow = values.dtype.isbuiltin == 2 or values.dtype.type is np.float16
    return as_type(values, np.float32) if is_narrow else values


def is_finite(array: Array) -> bool:
    """Whether no value is a NaN or an infinity."""
    if (dtype := from_numpy(array.dtype)) and dtype.name in _COMMON and array.dtype.isnative:
        return _is_within(array, largest(dtype))
    with np.errstate(all="ignore"):
        return bool(np.isfinite(array).all())


def vanished_square(before: Array, after: Array, dtype: DType) -> float:
    """The largest value that became zero, if the values may be squares, as Adam's second moment."""
    if largest(dtype) > 1 / _NEGLIGIBLE_SQUARE or (before := widened(before)).min(initial=0) < 0:
        return 0
    lost = float(before[widened(after) == 0].max(initial=0))
    return lost if lost > _NEGLIGIBLE_SQUARE else 0


def _overflow(before: Array, after: Array, limit: float) -> Loss | None:
    if before.dtype.kind == "c":
        real = _overflow(before.real, after.real, limit)
        return real or _overflow(before.imag, after.imag, limit)
    if not before.size or -limit <= float(before.min()) <= float(before.max()) <= limit:
        return None
    outside = ~(np.abs(before.astype(np.float64)) <= limit)
    before, after = before[outside].astype(np.float64), after[outside].real.astype(np.float64)
    # Too large a value becomes infinity, NaN or the largest value, by the type. Rounding down
    # to the largest is no overflow, and moves a value by a seventh at most (in float4).
    return _first(~np.isclose(after, before, rtol=1 / 7, atol=0, equal_nan=True), before, after)


def _first(lost: Array, before: Array, after: Array) -> Loss | None:
    return Loss(before[lost][0], after[lost][0]) if lost.any() else None


def _cast_quickly(values: Array, out: Array) -> bool:
    """Do a cast between the common floats that loses nothing, or else leave it to NumPy.

    NumKong gives NumPy's bits for every number, but it turns some NaNs into zeros.
    """
    if values.size < _FEW or not (values.flags.c_contiguous and values.flags.aligned):
        return False
    if (pair := _common_pair(values.dtype, out.dtype)) is None or not out.flags.carray:
        return False
    before, after = pair
    if (before.name, after.name, sys.byteorder) == ("bfloat16", "float32", "little"):
        _widen_bfloat16(values.reshape(-1).view(np.uint16), out.reshape(-1).view(np.uint16))
        return True
    if not _is_within(values, min(largest(before), largest(after))):
        return False
    import numkong

    numkong.astype(values, after.name, out=out)  # type: ignore[arg-type]
    return True


@cache
def _common_pair(*dtypes: np.dtype[Any]) -> tuple[DType, ...] | None:
    found = [BY_NAME[each.name] for each in dtypes if each.name in _COMMON and each.isnative]
    return tuple(found) if len(set(found)) == 2 else None


def _widen_bfloat16(bits: Array, halves: Array) -> None:
    """Each value is the upper half of a float32.

    Stored as a uint32 from there, it also clears the lower half of the next. That takes one pass,
    where a shift takes two.
    """
    halves[0], halves[-1] = 0, bits[-1]
    halves[1:-1].view(np.uint32)[:] = bits[:-1]


def _round_once(values: Array, out: Array) -> None:
    """From float64 to 16 bits. Going by float32 errs only where that rounds onto a tie."""
    cast_into(rounded := values.astype(np.float32), out)
    doubtful = rounded.view(np.uint32) & 0xFFF == 0
    doubtful &= rounded != values
    out[doubtful] = values[doubtful]


def _is_within(values: Array, limit: float) -> bool:
    """Whether no value is a NaN or larger in size. NumPy compares narrow floats slowly.

    As integers, the bits of the floats of each sign are in the order of their sizes.
    """
    signed, unsigned, most_positive, most_negative = _bounds(values.dtype, limit)
    return bool(
        values.view(signed).max(initial=0) <= most_positive
        and values.view(unsigned).max(initial=0) <= most_negative
    )


@cache
def _bounds(dtype: np.dtype[Any], limit: float) -> tuple[str, str, int, int]:
    nearest = np.array(limit, dtype)
    bits = int(nearest.view(unsigned := f"u{dtype.itemsize}")) - (float(nearest) > limit)
    return f"i{dtype.itemsize}", unsigned, bits, bits + (1 << 8 * dtype.itemsize - 1)


@cache
def _table(dtype: np.dtype[Any]) -> Array:
    """A table converts the types of one byte four times as fast as NumPy does."""
    with np.errstate(all="ignore"):
        return np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)


@cache
def largest(dtype: DType) -> float:
    if dtype.dtype.isbuiltin == 1:
        return float(np.finfo(dtype.dtype).max)
    import ml_dtypes

    finfo: Any = ml_dtypes.finfo
    return float(finfo(dtype.dtype).max)
