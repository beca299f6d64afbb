"""`inspect`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from ckpt.api.opening import Readable, opened, reopenable, run_at
from ckpt.core.computing.statistics import Statistics, statistics_of
from ckpt.core.keys import natural_order, readable_names
from ckpt.core.progress import Progress, reporting
from ckpt.core.selection import Patterns
from ckpt.core.source import Source, TensorInfo
from ckpt.edits.names.real_names import real_names, select_in
from ckpt.edits.names.roles import roles_of
from ckpt.errors import DataLossError, PathNotFoundError, PermissionDeniedError
from ckpt.formats.bundle.incremental.sharing import bundle_under, dead_bytes
from ckpt.fs.resolving.resolve import StorageOptions
from ckpt.storage.reading.extent_reader import ExtentSource


@dataclass(frozen=True)
class TensorSummary:
    key: str
    #: The key without TF2's suffix, where that leaves no doubt which tensor is meant.
    name: str
    info: TensorInfo
    #: "weight", "optimizer", "moving average" or "bookkeeping": a counter or a setting.
    role: str
    #: The statistics, if they were asked for and the tensor holds numbers that ckpt can read.
    stats: Statistics | None = None
    #: The key of an earlier tensor whose stored bytes are also this one's.
    tied_to: str | None = None
    #: What its program called a TF2 variable, where that is not `name`.
    real_name: str | None = None


@dataclass(frozen=True)
class Summary:
    """What `inspect` found."""

    path: str
    format: str
    metadata: Mapping[str, str]
    #: In natural order: `layer_2` before `layer_10`.
    tensors: tuple[TensorSummary, ...]
    #: If the path is a training folder, all its steps, oldest first.
    steps: tuple[int, ...]
    #: The steps that do not lead to the latest, as after a rollback.
    abandoned: tuple[int, ...] = ()
    #: The damage that shows without reading any data: a file that is missing or cut short.
    faults: tuple[str, ...] = ()
    #: How much of all the tensors' data an incremental save took over from its base.
    shared_bytes: int = 0
    #: How much of the data that it took over belongs to no tensor.
    dead_bytes: int = 0

    @property
    def nbytes(self) -> int:
        return sum(tensor.info.nbytes for tensor in self.tensors)

    @property
    def nbytes_by_role(self) -> dict[str, int]:
        sizes = dict.fromkeys(["weight", "optimizer", "moving average", "bookkeeping"], 0)
        for tensor in self.tensors:
            sizes[tensor.role] += tensor.info.nbytes
        return sizes


def inspect(
    path: Readable,
    *,
    format: str | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
    stats: bool = False,
    dequantize: bool = False,
    constants: bool = False,
    parts: bool = False,
    progress: Progress = False,
    storage_options: StorageOptions = None,
) -> Summary:
    """Describe a checkpoint. Only `stats` reads the tensors' values: once, in bounded memory.

    `format`, `dequantize`, `constants` and `parts` are those of `open`.
    An object graph is read, for the real names of its variables.
    """
    path = reopenable(path)
    with opened(
        path,
        format=format,
        dequantize=dequantize,
        constants=constants,
        parts=parts,
        storage_options=storage_options,
    ) as source:
        infos = source.infos()
        keys = select_in(source, include, exclude)
        measured = _measured(source, set(keys), progress) if stats else {}
        faults, ties = tuple(_short_files(source)), source.ties()
        shared, dead = _shared_and_dead(source)
        real, roles = real_names(source), roles_of(source)
    names = readable_names(infos)
    tensors = [
        TensorSummary(
            key,
            names.get(key, key),
            infos[key],
            roles.heading(key),
            measured.get(key),
            ties.get(key),
            real.get(key),
        )
        for key in keys
    ]
    tensors.sort(key=lambda tensor: natural_order(tensor.name))
    run = run_at(path, source.name, storage_options)
    return Summary(
        source.name,
        source.about.format,
        dict(source.about.metadata),
        tuple(tensors),
        tuple(step for step, _ in run.steps),
        tuple(sorted(run.abandoned)),
        faults,
        shared,
        dead,
    )


def _shared_and_dead(source: Source) -> tuple[int, int]:
    bundle = bundle_under(source)
    if bundle is None or not (shared := bundle.index.header.shared_bytes):
        return 0, 0
    with suppress(DataLossError, PathNotFoundError, PermissionDeniedError):  # see `_short_files`
        return shared, dead_bytes(bundle)
    return shared, 0


def _short_files(source: Source) -> Iterator[str]:
    for each in source.inputs:
        yield from _short_files(each)
    if not isinstance(source, ExtentSource):
        return
    keys = [key for key, info in source.infos().items() if not info.unreadable]
    file, offset, size = source.columns(keys).rows.reshape(-1, 4)[:, :3].T
    # Of the plain pieces, which may be millions, only the last in each file matters.
    rows = np.lexsort((offset + size, file))
    rows = rows[size[rows] > 0]
    last = rows[np.diff(file[rows], append=-1) != 0]
    try:
        with suppress(PermissionDeniedError):  # a grant for the listing alone
            source.check_sizes(keys[row] for row in [*last, *np.flatnonzero(size < 0)])
    except DataLossError as fault:
        yield str(fault)


def _measured(source: Source, chosen: set[str], progress: Progress) -> dict[str, Statistics]:
    infos = source.infos()
    numeric = {key for key in chosen if infos[key].dtype.is_numeric and not infos[key].unreadable}
    keys = [key for key in source.order() if key in numeric]
    source.check(keys)
    with reporting(progress, "reading", sum(infos[key].nbytes for key in keys)) as advance:
        return statistics_of(source, keys, advance)
