"""Changing the precision of floats."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from ckpt.core.dtypes import BY_NAME, Array, DType, as_dtype
from ckpt.core.source import Source
from ckpt.edits.elementwise import Elementwise
from ckpt.edits.lockstep import Blocks
from ckpt.edits.rules import matched
from ckpt.errors import InvalidArgumentError, OutOfRangeError

_SHORT_NAMES = {
    **dict.fromkeys(["fp16", "f16", "half"], "float16"),
    **dict.fromkeys(["fp32", "f32", "float"], "float32"),
    **dict.fromkeys(["fp64", "f64", "double"], "float64"),
    "bf16": "bfloat16",
}


def float_dtype(spec: Any) -> DType:
    if isinstance(spec, str):
        spec = _SHORT_NAMES.get(spec.lower(), spec.lower())
    try:
        if (dtype := as_dtype(spec)).kind == "float":
            return dtype
    except InvalidArgumentError:
        pass
    floats = ", ".join(name for name, dtype in BY_NAME.items() if dtype.kind == "float")
    raise InvalidArgumentError(f"cannot cast to {spec!r}; choose a float type: {floats}")


def cast(
    source: Source,
    dtype: Any,
    allow_overflow: bool = False,
    new_names: Mapping[str, str] | None = None,
) -> Source:
    """`dtype` is one for all floats, or rules. Other tensors, and settings, stay as they are."""
    infos = source.infos()
    if isinstance(dtype, Mapping | list):
        targets = {}
        for keys, spec in matched(source, dtype, new_names):
            targets.update(dict.fromkeys(keys, float_dtype(spec)))
    else:
        targets = dict.fromkeys(infos, float_dtype(dtype))
    settings = source.about.tree.settings(source.name)
    changed = {
        key: replace(infos[key], dtype=target)
        for key, target in targets.items()
        if infos[key].dtype.kind == "float" and infos[key].dtype != target and key not in settings
    }
    view = _Cast([source], changed)
    view.allow_overflow = allow_overflow
    return view


class _Cast(Elementwise):
    allow_overflow = False
    _warned: frozenset[str] = frozenset()

    def compute(self, key: str, blocks: Blocks) -> Array:
        target = self.changed[key].dtype
        with np.errstate(all="ignore"):
            # Not every pair of narrow types converts directly, but float32 holds them all.
            values = blocks[0].astype(np.float32) if blocks[0].itemsize < 4 else blocks[0]
            result = values.astype(target.dtype)
            limit = _largest(target)
            if values.size and not -limit <= float(values.min()) <= float(values.max()) <= limit:
                self._check_overflow(key, values, result)
        return result

    def _check_overflow(self, key: str, values: Array, result: Array) -> None:
        target = self.changed[key].dtype
        outside = ~(np.abs(values) <= np.float64(_largest(target)))
        before, after = values[outside].astype(np.float64), result[outside].astype(np.float64)
        # By type, too large a value becomes infinity, NaN or the largest there is. Rounding down
        # to the largest is no overflow, and moves a value by a seventh at most (in float4).
        lost = ~np.isclose(after, before, rtol=1 / 7, atol=0, equal_nan=True)
        if not lost.any() or key in self._warned:
            return
        problem = (
            f"{self.name}: overflow in {key!r}: {before[lost][0]:g} becomes {after[lost][0]:g} "
            f"in {target}, which ends at {_largest(target):g}"
        )
        if not self.allow_overflow:
            raise OutOfRangeError(
                f"{problem}. Cast to a wider type such as bfloat16, keep this tensor with "
                "--cast KEY=float32, or accept it with --allow-overflow (allow_overflow=True)"
            )
        self._warned |= {key}
        warnings.warn(problem, RuntimeWarning, stacklevel=2)


@cache
def _largest(dtype: DType) -> float:
    if dtype.dtype.type in (np.float16, np.float32, np.float64):
        return float(np.finfo(dtype.dtype).max)
    import ml_dtypes

    finfo: Any = ml_dtypes.finfo
    return float(finfo(dtype.dtype).max)
