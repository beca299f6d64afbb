"""An HDF5 file as a `Source`."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from functools import partial

import h5py
import numpy as np

from ckpt.caching import cached_property
from ckpt.core.dtypes import Array
from ckpt.core.geometry import (
    Box,
    Region,
    Shape,
    index_of,
    moved,
    region_of,
    runs,
    shape_of,
    whole_region,
)
from ckpt.core.limits import MAX_FILL_CHUNKS, refuse_inflated
from ckpt.core.source import (
    Advance,
    Chunk,
    Request,
    Source,
    SourceInfo,
    cut,
    require_readable,
    unobserved,
)
from ckpt.core.tree.value import Tree
from ckpt.errors import DataLossError, Error, ResourceExhaustedError
from ckpt.formats.common.notes import believed_ties
from ckpt.formats.hdf5 import dtype_codes, fletcher32
from ckpt.formats.hdf5.attributes import Skeleton
from ckpt.formats.hdf5.listing import DANGLING, Dataset, chunk_offsets, list_file
from ckpt.formats.hdf5.names import RootNotes
from ckpt.formats.hdf5.session import Session, Window
from ckpt.formats.hdf5.trailer import Trailer, end_of
from ckpt.fs.trailing import check_trailing
from ckpt.storage.options import ReadOptions
from ckpt.storage.reading.checksums import Checksum
from ckpt.storage.reading.diagnose import ADVICE
from ckpt.storage.reading.extent_reader import ExtentSource
from ckpt.storage.reading.extents import Extent
from ckpt.storage.versioned_files import FileSet

_AFTER_EACH = Checksum(fletcher32.FLETCHER32)
_CHUNKS_PER_CALL = 256


class Hdf5Source(ExtentSource):
    """h5py lists the file, and decodes strings and what is compressed.

    Plain numbers are extents, since h5py would fetch them one at a time, under a lock that the
    whole process shares. Every read begins with `check`, which sorts the datasets into the two.
    """

    def __init__(self, window: Window, options: ReadOptions) -> None:
        self._window, self._salvage, verify = window, options.salvage, options.verify
        faults: list[Error] = []
        if options.salvage:
            try:
                Session(window).close()
            except DataLossError as fault:
                faults.append(DataLossError(str(fault)))
                window.hides_cut = True
        with self._session() as session, session.calling("its list of datasets"):
            attempt = partial(session.salvaging, faults) if options.salvage else nullcontext
            self._datasets, notes, simplified = list_file(session.file, window.name, attempt)
            self._trailer = Trailer.of(window, bool(notes or faults)) if verify else None
            end = end_of(window, session.file.userblock_size)
            with attempt("what follows its end"):
                simplified |= check_trailing(window.name, window.read, end, window.size)
        self._refuse_inflated(faults)
        if options.salvage:
            for key in [key for key, dataset in self._datasets.items() if dataset is DANGLING]:
                del self._datasets[key]
                faults.append(DataLossError(f"{window.name}: what the link {key!r} names is gone"))
            faults += [DataLossError(self._front_fault)] if self._front_fault else []
        elif self._trailer and self._trailer.fault:
            raise DataLossError(self._trailer.fault)
        manifest = notes or RootNotes()
        self._paths = {key: path for path, key in manifest.keys.items()}
        tree = Tree.from_json(manifest.structure)
        checksummed = verify and all(dataset.checksummed for dataset in self._datasets.values())
        about = SourceInfo(
            window.name, "hdf5", manifest.metadata, tree, checksummed, faults, simplified
        )
        infos = {key: dataset.info for key, dataset in self._datasets.items()}
        super().__init__(about, FileSet(window.snapshot), infos, verify=verify)
        #: The extents of each dataset that was checked: none if only h5py can read it.
        self._placed: dict[str, list[Extent]] = {}
        # The trailer outlives no edit by another tool.
        is_untouched = self._trailer is not None and not faults
        self._ties = believed_ties(self, manifest.ties, lambda _: is_untouched)

    def ties(self) -> Mapping[str, str]:
        return self._ties

    def path_of(self, key: str) -> str:
        return self._paths.get(key, key)

    def layer_names(self) -> Mapping[str, str]:
        """Keras 3 records each on the group `vars` that holds the layer's weights."""
        homes = {key: key.rpartition("/")[0] for key in self.infos() if "/vars/" in key}
        groups = self.skeleton().groups if homes else {}
        names = {key: groups.get(home, {}).get("name") for key, home in homes.items()}
        return {key: name for key, name in names.items() if isinstance(name, str)}

    def skeleton(self) -> Skeleton:
        """A salvage goes without the groups and attributes if they are damaged."""
        try:
            if self._front_fault:
                raise DataLossError(self._front_fault)
            with self._session() as session, session.calling("its attributes"):
                return Skeleton.of(session.file)
        except DataLossError as error:
            cause = str(error).removesuffix(ADVICE)
        if not self._salvage:
            raise DataLossError(f"{cause}; `ckpt convert --salvage` keeps the tensors alone")
        warnings.warn(f"only the tensors are salvaged: {cause}", RuntimeWarning, stacklevel=2)
        return Skeleton()

    def extents(self, key: str) -> Sequence[Extent]:
        return self._placed.get(key, ())

    def check(self, keys: Sequence[str]) -> None:
        require_readable(self, keys)
        new = {key: self._datasets[key] for key in keys if key not in self._placed}
        strings = [key for key, dataset in new.items() if not dataset.info.dtype.is_numeric]
        if strings and self._front_fault:
            raise DataLossError(f"cannot read {strings[0]!r}: {self._front_fault}")
        offsets = {key: dataset.offsets for key, dataset in new.items()}
        if indexed := [key for key, dataset in new.items() if dataset.chunk and not offsets[key]]:
            with self._session() as session:
                for key in indexed:
                    with session.calling(repr(key)):
                        offsets[key] = _read_offsets(session, new[key])
        for key, dataset in new.items():
            self._placed[key] = self._place(key, dataset, offsets[key] or {})

    def load(self, keys: Sequence[str], advance: Advance = unobserved) -> list[Array]:
        return Source.load(self, keys, advance)

    def fill(self, requests: Sequence[Request], advance: Advance = unobserved) -> None:
        self.check([request.key for request in requests])
        super().fill([request for request in requests if self._placed[request.key]], advance)
        if others := [each for each in requests if each.out.size and not self._placed[each.key]]:
            with self._session() as session:
                for request in others:
                    with session.calling(repr(request.key)):
                        handle = session.file[self._datasets[request.key].path]
                    advance(self._decode(session, handle, request))

    def chunks_of(self, key: str, box: Box, max_elements: int) -> Iterator[Chunk]:
        self.check([key])
        if self._placed[key]:
            yield from super().chunks_of(key, box, max_elements)
        elif self._datasets[key].packed:
            yield from cut(self.load([key])[0][index_of(region_of(box))], max_elements)
        else:
            yield from self._decoded_chunks(key, box, max_elements)

    def mapped(self, keys: Sequence[str]) -> list[Array | None]:
        self.check(keys)
        views = super().mapped(keys)
        return [view if view is not None and view.flags.aligned else None for view in views]

    def close(self) -> None:
        super().close()
        self._window.snapshot.close()

    @contextmanager
    def _session(self) -> Iterator[Session]:
        with self._window.snapshot.reading(), closing(Session(self._window)) as session:
            yield session

    @cached_property
    def _front_fault(self) -> str | None:
        with self._window.snapshot.reading():
            return self._trailer.front_fault(self._window) if self._trailer else None

    def _refuse_inflated(self, faults: Sequence[Error]) -> None:
        """What was never written reads as a fill value, and each such chunk still takes time."""
        name, size = self._window.name, self._window.size
        readable = [each for each in self._datasets.values() if not each.info.unreadable]
        try:
            refuse_inflated(name, sum(each.info.nbytes for each in readable), size)
            if (count := sum(each.chunk_count for each in readable)) > MAX_FILL_CHUNKS + size:
                raise ResourceExhaustedError(
                    f"{name}: it stores {size} bytes and declares {count} chunks, which is over "
                    f"the limit of {MAX_FILL_CHUNKS + size}"
                )
        except ResourceExhaustedError:
            if self._window.hides_cut:  # then the cut is the cause
                raise faults[0] from None
            raise

    def _place(self, key: str, dataset: Dataset, offsets: Mapping[Shape, int]) -> list[Extent]:
        extents = []
        if dataset.offset is not None:
            extents = [Extent(0, dataset.offset, dataset.info.nbytes)]
        elif dataset.chunk:
            size = math.prod(dataset.chunk) * dataset.stored.itemsize + fletcher32.SIZE
            checksum_at = self._trailer.checksum_at if self._trailer else lambda _: _AFTER_EACH
            extents = [
                Extent(0, offset, size, Box(start, dataset.chunk), checksum=checksum_at(offset))
                for start, offset in offsets.items()
            ]
        if (end := max((e.offset + e.size for e in extents), default=0)) > self._window.size:
            raise DataLossError(
                f"{self.name} is cut short or damaged: {key!r} ends at byte {end} of "
                f"{self._window.size}; copy or download it again"
            )
        start, big_endian = self._window.start, not dataset.stored.isnative
        return [e._replace(offset=start + e.offset, big_endian=big_endian) for e in extents]

    def _decoded_chunks(self, key: str, box: Box, max_elements: int) -> Iterator[Chunk]:
        """One handle serves the whole pass, since it holds the cache of decoded HDF5 chunks."""
        with self._session() as session:
            with session.calling(repr(key)):
                handle = session.file[self._datasets[key].path]
            for run in runs(box.shape, max_elements):
                request = self.allocate(key, region_of(moved(run, box.start)))
                with self._window.snapshot.reading():
                    self._decode(session, handle, request)
                yield run.start, request.out

    def _decode(self, session: Session, handle: h5py.Dataset, request: Request) -> int:
        """Fill a request through h5py, and give the count of its bytes."""
        key, region, raw = self._as_stored(request)
        with session.calling(repr(key)):
            chunk = handle.chunks
        # A filter holds a chunk's input and its output, which grows by doubling.
        with session.calling(repr(key), needs=4 * math.prod(chunk or ()) * raw.itemsize):
            for part, out in _few_chunks_each(region, raw, chunk):
                _read(handle, part, out)
        self._finish(request, raw)
        return raw.nbytes

    def _as_stored(self, request: Request) -> Request:
        """The same request in the dataset's own type. For numbers it shares `out`'s memory."""
        key, region, out = request
        dataset = self._datasets[key]
        if dataset.info.dtype.is_numeric:
            return Request(key, region, out.view(dataset.stored))
        region = whole_region(dataset.shape) if dataset.packed else region
        try:
            return Request(key, region, np.empty(shape_of(region), dataset.stored))
        except MemoryError:
            raise ResourceExhaustedError(
                f"{self.name}: no memory for {key!r}, of {dataset.info.nbytes} bytes"
            ) from None

    def _finish(self, request: Request, raw: Array) -> None:
        dataset = self._datasets[request.key]
        info = dataset.info
        if dataset.packed:
            try:
                values = dtype_codes.unpack(raw, info.dtype, info.shape)
            except ValueError as error:
                raise self._damaged(request.key, str(error)) from None
            request.out[...] = values[index_of(request.region)]
        elif not info.dtype.is_numeric:
            request.out[...] = raw.astype(object)
        elif not dataset.stored.isnative:
            raw.byteswap(inplace=True)

    def _damaged(self, key: str, cause: str) -> DataLossError:
        return DataLossError(f"{self.name}: {key!r} is damaged: {cause}; restore it from a copy")


def _read_offsets(session: Session, dataset: Dataset) -> dict[Shape, int] | None:
    assert dataset.chunk is not None
    handle = h5py.h5d.open(session.file.id, dataset.path)
    return chunk_offsets(handle, dataset.shape, dataset.chunk, dataset.stored.itemsize)


def _few_chunks_each(
    region: Region, out: Array, chunk: Shape | None
) -> Iterator[tuple[Region, Array]]:
    """Cut a read up, since HDF5 takes some kilobytes for each of its chunks that a call touches."""
    if not chunk or len(chunk) != out.ndim:
        yield region, out
        return
    tile = [max(1, size // abs(axis.step)) for size, axis in zip(chunk, region, strict=True)]
    grid = tuple(-(-size // step) for size, step in zip(out.shape, tile, strict=True))
    for run in runs(grid, _CHUNKS_PER_CALL):
        spans = zip(run.start, run.shape, tile, strict=True)
        index = tuple(slice(at * step, (at + count) * step) for at, count, step in spans)
        yield tuple(axis[part] for axis, part in zip(region, index, strict=True)), out[index]


def _read(dataset: h5py.Dataset, region: Region, out: Array) -> None:
    if not out.size:
        return
    index = index_of(region)
    if out.flags.c_contiguous and out.ndim and out.dtype.kind != "O":
        dataset.read_direct(out, index[:-1])
    else:
        out[...] = dataset[index]
