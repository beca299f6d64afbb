"""The mean of several checkpoints."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ckpt.core.dtypes import Array
from ckpt.core.keys import ATTRIBUTES, OBJECT_GRAPH_KEY, VALUE_SUFFIX
from ckpt.core.source import Source, TensorInfo
from ckpt.edits.elementwise import Elementwise
from ckpt.edits.lockstep import ChunksInStep
from ckpt.errors import InvalidArgumentError

_WIDER = {"float64": np.longdouble, "complex64": np.complex128, "complex128": np.clongdouble}


def averaged(sources: Sequence[Source]) -> Source:
    """Floats are averaged and keep their dtype. All else comes from the last source."""
    newest = sources[-1]
    if lines := [line for source in sources[:-1] for line in _mismatches(source, newest)]:
        raise InvalidArgumentError(
            "\n  ".join([f"cannot average with {newest.name}:", *lines])
            + "\nLeave these out with --exclude or --strip-optimizer."
        )
    infos = newest.infos()
    return _Mean(sources, {key: info for key, info in infos.items() if _has_mean(key, info)})


def _has_mean(key: str, info: TensorInfo) -> bool:
    # TF2's other attributes are not weights: a hash table's rows are in a new order each time.
    is_variable = ATTRIBUTES not in key or key.endswith(VALUE_SUFFIX)
    return info.dtype.kind in ("float", "complex") and is_variable


def _mismatches(source: Source, newest: Source) -> list[str]:
    ours, theirs = source.infos(), newest.infos()
    lines = []
    for key in sorted((ours.keys() | theirs.keys()) - {OBJECT_GRAPH_KEY}):
        a, b = ours.get(key), theirs.get(key)
        if a is None or b is None:
            lines.append(f"{key!r} is missing from {source.name if a is None else newest.name}")
        elif a.dtype != b.dtype or (a.shape != b.shape and _has_mean(key, a)):
            lines.append(
                f"{key!r} is {b.dtype} {b.shape}, but {a.dtype} {a.shape} in {source.name}"
            )
    return lines


class _Mean(Elementwise):
    def compute(self, key: str, chunks: ChunksInStep) -> Array:
        dtype = self.changed[key].dtype
        wide = _WIDER.get(dtype.name, np.float64)
        with np.errstate(all="ignore"):
            total: Array = chunks[0].astype(wide)
            for chunk in chunks[1:]:
                total += chunk.astype(wide)
            reals = total.view(total.real.dtype)  # complex division would spread an infinity
            reals /= len(chunks)
            return total.astype(dtype.dtype)
