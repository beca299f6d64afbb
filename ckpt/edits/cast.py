"""Changing the precision of floats."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckpt.core.dtypes import BY_NAME, Array, DType, as_dtype
from ckpt.core.source import Source
from ckpt.edits.elementwise import Elementwise
from ckpt.edits.lockstep import ChunksInStep
from ckpt.edits.names.optimizer_keys import bookkeeping
from ckpt.edits.names.rules import matched
from ckpt.edits.overflow import Loss, converted, largest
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
    """`dtype` is one for all floats, or rules. Other tensors, and settings, stay as they are.

    So do counters, such as Adam's `step`, unless a rule matches nothing else.
    """
    infos = source.infos()
    counters = bookkeeping([key for key, info in infos.items() if not info.shape], infos)
    if isinstance(dtype, Mapping | list):
        targets = {}
        for keys, spec in matched(source, dtype, new_names):
            weights = [key for key in keys if key not in counters]
            targets.update(dict.fromkeys(weights or keys, float_dtype(spec)))
    else:
        targets = dict.fromkeys([key for key in infos if key not in counters], float_dtype(dtype))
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

    def compute(self, key: str, chunks: ChunksInStep) -> Array:
        result, loss = converted(chunks[0], self.changed[key].dtype)
        if loss and key not in self._warned:
            self._overflowed(key, loss)
        return result

    def _overflowed(self, key: str, loss: Loss) -> None:
        target = self.changed[key].dtype
        problem = (
            f"{self.name}: overflow in {key!r}: {loss.before:g} becomes {loss.after:g} "
            f"in {target}, which ends at {largest(target):g}"
        )
        if not self.allow_overflow:
            raise OutOfRangeError(
                f"{problem}. Cast to a wider type such as bfloat16, keep this tensor with "
                "--cast KEY=float32, or accept it with --allow-overflow (allow_overflow=True)"
            )
        self._warned |= {key}
        warnings.warn(problem, RuntimeWarning, stacklevel=2)
