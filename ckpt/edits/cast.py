"""Changing the precision of floats."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from typing import Any

from ckpt.core.computing.casts import convert, largest, vanished_square
from ckpt.core.computing.engine import Block, Kernel
from ckpt.core.dtypes import BY_NAME, Array, DType, as_dtype
from ckpt.core.geometry import Region
from ckpt.core.source import Source
from ckpt.core.tree.role import Role
from ckpt.edits.elementwise import Elementwise
from ckpt.edits.names.dependents import refuse_broken_ties, tied_to
from ckpt.edits.names.quantized_keys import quantized_weights
from ckpt.edits.names.roles import roles_of
from ckpt.edits.names.rules import matched
from ckpt.edits.view import unrounded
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
    """`dtype` is one for all floats, or rules. Other tensors and Python values stay as they are.

    So do counters, settings and the parts of a quantized weight, unless a rule matches only those.
    """
    infos, roles = source.infos(), roles_of(source)
    spared = roles.having(Role.COUNTER, Role.SETTING, Role.QUANTIZED)
    if isinstance(dtype, Mapping | list):
        targets, quantized = {}, quantized_weights(source)
        rules = dtype.items() if isinstance(dtype, Mapping) else dtype
        for (keys, spec), (pattern, _) in zip(
            matched(source, dtype, new_names), rules, strict=True
        ):
            weights = [key for key in keys if key not in spared]
            chosen = weights if weights or pattern == "*" else keys
            if codes := [key for key in chosen if key in quantized and key != pattern]:
                raise InvalidArgumentError(
                    f"{source.name}: {pattern!r} matches only quantized weights, such as "
                    f"{codes[0]!r}, which a cast leaves alone; add dequantize=True (--dequantize)"
                )
            targets.update(dict.fromkeys(chosen, float_dtype(spec)))
    else:
        targets = dict.fromkeys([key for key in infos if key not in spared], float_dtype(dtype))
    settings = source.about.tree.settings(source.name)
    changed = {
        key: replace(infos[key], dtype=target)
        for key, target in targets.items()
        if infos[key].dtype.kind == "float" and infos[key].dtype != target and key not in settings
    }
    if isinstance(dtype, Mapping | list):
        narrowed = {k for k in changed if changed[k].dtype.itemsize <= infos[k].dtype.itemsize}
        dropped = () if new_names is None else infos.keys() - new_names.keys()
        left = tied_to(source, {*targets, *spared, *dropped}, narrowed)
        refuse_broken_ties(source, left, "add a rule for each, which may give its present dtype")
    view = _Cast(unrounded(source, changed), changed)
    view.allow_overflow, view.moments = allow_overflow, roles.having(Role.OPTIMIZER_STATE)
    return view


def reached_by(source: Source, dtype: Any, new_names: Mapping[str, str]) -> set[str]:
    """The new names of the tensors that a cast speaks of, whether it changes them or not."""
    if not isinstance(dtype, Mapping | list):
        return set() if dtype is None else set(new_names.values())
    return {new_names[key] for keys, _ in matched(source, dtype, new_names) for key in keys}


def home_before_casts(source: Source, key: str) -> tuple[Source, str]:
    """`Source.home`, for which a cast is no change of the values."""
    home, key = source.home(key)
    while isinstance(home, _Cast):
        home, key = home.inner.home(key)
    return home, key


class _Cast(Elementwise):
    allow_overflow = False
    moments: Collection[str] = ()
    _warned: frozenset[str] = frozenset()

    def change_of(self, key: str) -> Hashable:
        return self.changed[key]

    def kernel(self, key: str, region: Region) -> Kernel:
        return self._cast

    def _cast(self, block: Block, out: Array) -> None:
        target = self.changed[block.keys[0]].dtype
        overflows = convert(block.values[0], out, target)
        for number, key in enumerate(block.keys):
            if overflows or key in self.moments:
                self._check(key, block.values[0][number], out[number], bool(overflows))

    def _check(self, key: str, before: Array, after: Array, may_overflow: bool) -> None:
        target = self.changed[key].dtype
        if may_overflow and (loss := convert(before, after, target)):
            self._out_of_range(
                key,
                f"overflow in {key!r}: {loss.before:g} becomes {loss.after:g} "
                f"in {target}, which ends at {largest(target):g}",
                "keep this tensor with --cast KEY=float32",
            )
        elif key in self.moments and (square := vanished_square(before, after, target)):
            self._out_of_range(
                key,
                f"underflow in {key!r}: {square:g} becomes 0 in {target}, "
                "and the optimizer would divide by it",
                "drop the optimizer with --strip-optimizer (strip_optimizer=True)",
            )

    def _out_of_range(self, key: str, problem: str, advice: str) -> None:
        if not self.allow_overflow:
            raise OutOfRangeError(
                f"{self.name}: {problem}. Cast to a wider type such as bfloat16, {advice}, "
                "or accept it with --allow-overflow (allow_overflow=True)"
            )
        if key not in self._warned:
            self._warned |= {key}
            warnings.warn(f"{self.name}: {problem}", RuntimeWarning, stacklevel=2)
