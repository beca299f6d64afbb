"""Choosing the slices that tensors are stored as. Only their descriptions change."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Mapping

from ckpt.core.geometry import partition
from ckpt.core.keys import some
from ckpt.core.limits import MAX_CUT_AXES, MAX_SLICES
from ckpt.core.source import Source, TensorInfo
from ckpt.edits.names.rules import Rules, matched, refusal
from ckpt.edits.view import Resliced
from ckpt.errors import InvalidArgumentError
from ckpt.tensorflow.dtype_codes import TENSORFLOW_JOINS

#: How many parts, or that and the axis. One part is a tensor stored whole.
Partitioning = int | tuple[int, int]


def unpartitioned(source: Source) -> Source:
    return Resliced(source, {key: () for key, info in source.infos().items() if info.slices})


def partitioned(
    source: Source, rules: Rules[Partitioning], new_names: Mapping[str, str] | None = None
) -> Source:
    """Scalars that a pattern matches among other tensors are left whole."""
    infos = source.infos()
    wanted: dict[str, tuple[int, int]] = {}
    for keys, setting in matched(source, rules, new_names):
        arrays = [key for key in keys if infos[key].shape]
        wanted |= dict.fromkeys(arrays or keys, _parts_and_axis(setting))
    slices, reasons = {}, {}
    for key, (parts, axis) in wanted.items():
        try:
            slices[key] = () if parts == 1 else partition(infos[key].shape, parts, axis)
        except InvalidArgumentError as error:
            reasons[key] = str(error)
    if reasons:
        raise refusal(source, "partition", reasons, "Narrow the pattern, or ask for fewer parts.")
    return Resliced(source, slices)


def unjoinable(before: Source, after: Source) -> str | None:
    """Names the tensors that TensorFlow could read whole before an edit, and cannot after it."""
    old = before.infos()
    keys = [key for key, info in after.infos().items() if _joins(old[key]) and not _joins(info)]
    if not keys:
        return None
    dtypes = ", ".join(sorted({after.infos()[key].dtype.name for key in keys}))
    return (
        f"TensorFlow cannot join slices of {dtypes}, so it will restore {some(keys)} only "
        "into variables that are partitioned in just the same way"
    )


def warn_of_unjoinable(before: Source, after: Source) -> None:
    """For slices that were asked for."""
    if limit := unjoinable(before, after):
        warnings.warn(limit, stacklevel=3)


def _joins(info: TensorInfo) -> bool:
    joinable = info.dtype in TENSORFLOW_JOINS and len(info.shape) <= MAX_CUT_AXES
    return joinable or len(info.slices) < 2


def _parts_and_axis(setting: Partitioning) -> tuple[int, int]:
    try:
        pair = setting if isinstance(setting, tuple | list) else (setting, 0)
        parts, axis = map(operator.index, pair)
        if 1 <= parts <= MAX_SLICES:
            return parts, axis
    except (TypeError, ValueError):
        pass
    raise InvalidArgumentError(
        f"{setting!r} is not a number of parts from 1 to {MAX_SLICES}, or a pair (parts, axis)"
    )
