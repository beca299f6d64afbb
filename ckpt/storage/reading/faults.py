"""Reading a source to list all that is wrong with it, where any other read stops at the first."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ckpt.core.dtypes import Array
from ckpt.core.progress import counted
from ckpt.core.source import (
    CHUNK_BYTES,
    Advance,
    Source,
    TensorInfo,
    batches,
    require_readable,
    stream,
    unobserved,
)
from ckpt.errors import DataLossError, Error, UnimplementedError
from ckpt.storage.reading.diagnose import ADVICE

_UNREADABLE = (DataLossError, UnimplementedError)


@dataclass(frozen=True)
class Fault:
    """One thing wrong with a checkpoint."""

    #: The tensor, or None for damage to the listing itself.
    key: str | None
    message: str
    #: "damage"; "not finite" for an intact tensor that holds NaN or infinity; "unreadable" for
    #: one that ckpt cannot decode; "empty" for a weight that was saved without its values; or
    #: "graph" for what keeps a SavedModel's graph from loading it.
    kind: str = "damage"
    #: Equal in the faults that have one cause, so that a report can tell it once.
    _shared_cause: str | None = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        return self.message


def listing_faults(source: Source, *, only_losses: bool = False) -> list[Fault]:
    source.infos()  # a source may find these faults only as it lists its tensors
    return [
        as_damage(None, error)
        for error in source.about.faults
        if not (only_losses and isinstance(error, DataLossError) and error._loses_nothing)
    ]


def faults_in(
    source: Source, keys: Sequence[str], finite: bool = False, advance: Advance = unobserved
) -> list[Fault]:
    """Small tensors are read in batches. A batch that fails is read again, a tensor at a time."""
    faults: list[Fault] = []
    for batch in batches(source.infos(), keys, CHUNK_BYTES):
        try:
            faults += _read(source, batch, finite, advance)
        except _UNREADABLE as error:
            if len(batch) == 1:
                faults.append(_fault_of(source, batch[0], error))
            else:
                faults += (f for key in batch for f in faults_in(source, [key], finite, advance))
    return faults


def _fault_of(source: Source, key: str, error: Exception) -> Fault:
    if isinstance(error, DataLossError):
        return as_damage(key, error)
    return Fault(key, str(error), "unreadable", _shared_cause=source.infos()[key].unreadable)


def as_damage(key: str | None, error: Error) -> Fault:
    cause = error._shared_cause if isinstance(error, DataLossError) else None
    return Fault(key, str(error).removesuffix(ADVICE), _shared_cause=cause)


def _read(source: Source, keys: Sequence[str], finite: bool, advance: Advance) -> list[Fault]:
    require_readable(source, keys)
    source.check(keys)
    faults = []
    for key, info, chunks in stream(source, keys):
        arrays = (array for _, array in counted(chunks, advance))
        if not finite or info.dtype.kind not in ("float", "complex"):
            for _ in arrays:
                pass
        elif problem := _not_finite(arrays, info):
            message = f"{source.name}: {key!r} has {problem}"
            faults.append(Fault(key, message, "not finite", _shared_cause=problem))
    return faults


def _not_finite(arrays: Iterable[Array], info: TensorInfo) -> str | None:
    nans = others = seen = 0
    first = None
    for array in arrays:
        with np.errstate(invalid="ignore"):
            if not (good := np.isfinite(array)).all():
                first = seen + int(good.argmin()) if first is None else first
                nans += int(np.count_nonzero(np.isnan(array)))
                others += array.size - int(np.count_nonzero(good))
        seen += array.size
    if first is None:
        return None
    counts = {"NaN": nans, "infinite": others - nans}
    found = " and ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
    where = ", ".join(map(str, np.unravel_index(first, info.shape)))
    return f"{found} among {info.size:,} values" + (f", the first at [{where}]" if where else "")
