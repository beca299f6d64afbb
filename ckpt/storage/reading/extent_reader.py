"""The one reader: a format lists its tensors' extents, and this does the rest."""

from __future__ import annotations

import math
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from itertools import compress

import numpy as np

from ckpt.core.dtypes import Array
from ckpt.core.geometry import (
    Box,
    Region,
    Shape,
    bounds_of,
    index_of,
    last_of,
    moved,
    overlap,
    region_of,
    runs,
    shape_of,
    whole,
    whole_region,
)
from ckpt.core.source import (
    CHUNK_BYTES,
    Advance,
    Chunk,
    Request,
    Source,
    SourceInfo,
    TensorInfo,
    require_readable,
    unobserved,
)
from ckpt.core.tiling import BoxIndex, cover_fault, is_grid
from ckpt.errors import DataLossError, PathNotFoundError, ResourceExhaustedError
from ckpt.storage.reading.checksums import MISMATCH
from ckpt.storage.reading.diagnose import Damage
from ckpt.storage.reading.extents import Columns, Extent, Streamed
from ckpt.storage.reading.fetch import Fetch
from ckpt.storage.reading.jobs import Job, RangesJob, StreamJob, WholeJob
from ckpt.storage.reading.mapping import first_mismatch, mapped
from ckpt.storage.reading.plan import c_strides, in_c_order, span, target_in
from ckpt.storage.reading.small_reads import SMALL_BYTES, chosen, columns_of, is_plain, load_small
from ckpt.storage.versioned_files import FileSet

#: Even planning a pass over more than this waits until the file is known to hold it.
_UNPLANNED_BYTES = 1 << 28
#: The decoded pieces that a pass holds: a whole row of tiles, so that none is fetched twice.
_KEPT_BYTES = 96 << 20
_MANY = 64
#: A smaller piece is checked again sooner than it is remembered.
_REMEMBERED_BYTES = 64 << 10


class ExtentSource(Source):
    """Plans, merges, threads, verifies and maps reads, and notices a file that was replaced.

    The boxes of a tensor's extents must cover it once. One that is empty or unreadable needs none.
    A format with very many tensors may give no tables, and override `infos`, `info`, `extents`
    and `columns` in their place.
    """

    #: Ends the message for a bad checksum, in a format where damage is not the only cause.
    mismatch_hint = ""

    def __init__(
        self,
        about: SourceInfo,
        files: FileSet,
        infos: Mapping[str, TensorInfo] | None = None,
        extents: Mapping[str, Sequence[Extent]] | None = None,
        *,
        verify: bool = True,
    ) -> None:
        self.about, self.files, self.verify = about, files, verify
        self._infos, self._extents = infos or {}, extents or {}
        self._tilings: dict[str, _Tiling] = {}
        #: The pieces that have matched whole, so that each part or view does not cost them all.
        self._matched: set[Hashable] = set()
        self._joins_checked = False
        this = weakref.proxy(self)  # without a cycle, dropping the source closes its files
        self._damage = Damage(files, lambda: this._contents(this.infos()), self.mismatch_hint)

    def infos(self) -> Mapping[str, TensorInfo]:
        return self._infos

    def extents(self, key: str) -> Sequence[Extent]:
        return self._extents.get(key, ())

    def boxes(self, key: str) -> Sequence[Box]:
        """The boxes of `extents`, which a format may know at less cost."""
        everything = whole(self._readable(key).shape)
        return [extent.box or everything for extent in self.extents(key)]

    def columns(self, keys: Sequence[str]) -> Columns:
        """What `extents` says of these tensors, for reading many small ones in bulk."""
        infos = map(self.infos().__getitem__, keys)
        return columns_of(zip(infos, map(self.extents, keys), strict=True))

    def is_private(self) -> bool:
        return True

    def close(self) -> None:
        self.files.close()

    def check(self, keys: Sequence[str]) -> None:
        size = 0
        for key in keys:
            size += self._readable(key).nbytes
        # Little is at stake for small tensors, and a size may cost a request.
        if size > CHUNK_BYTES:
            self.check_sizes(self._furthest(keys))

    def check_sizes(self, keys: Iterable[str]) -> None:
        """Raise unless the files are there, and long enough for these tensors."""
        furthest: dict[int, tuple[int, str, Extent]] = {}
        for key, extent in self._contents(keys):
            if extent.size and extent.offset + extent.size > furthest.get(extent.file, (0,))[0]:
                furthest[extent.file] = extent.offset + extent.size, key, extent
        for number, (end, key, extent) in furthest.items():
            with suppress(PathNotFoundError):
                if end <= self.files.size(number):
                    continue
            with self._confirming([number]):
                raise self._damage.error(key, extent, "lies past the end of the file")

    def check_cover(self, key: str, region: Region) -> None:
        """Raise unless each element of the region is in exactly one piece."""
        info = self._readable(key)
        tiling = self._tiling(key, info)
        if tiling.fault is None or not all(region):
            return
        near = [tiling.boxes[number] for number in tiling.index.near(region)]
        if fault := cover_fault(near, bounds_of(region)):
            raise DataLossError(
                f"{self.name}: cannot read {key!r} of shape {info.shape}: {fault}. "
                "If this is one worker's part, merge it with the others"
            )

    def load(self, keys: Sequence[str], advance: Advance = unobserved) -> list[Array]:
        if (found := self._small(keys)) is None:
            return self._load_each(keys, advance)
        columns, small = found
        if small.all():
            return self._load_small(keys, columns, advance)
        others = iter(self._load_each(list(compress(keys, ~small)), advance))
        smalls = iter(
            self._load_small(list(compress(keys, small)), chosen(columns, small), advance)
        )
        return [next(smalls if is_small else others) for is_small in small.tolist()]

    def fill(self, requests: Sequence[Request], advance: Advance = unobserved) -> None:
        self._fill_each(self._fill_small(requests, advance), advance)

    def load_into(self, keys: Sequence[str], outs: Sequence[Array], advance: Advance) -> None:
        if (found := self._small(keys)) and found[1].all():
            self._load_small(keys, found[0], advance, outs)
        else:
            super().load_into(keys, outs, advance)

    def chunks(self, key: str, max_elements: int) -> Iterator[Chunk]:
        return self.chunks_of(key, whole(self._readable(key).shape), max_elements)

    def chunks_of(self, key: str, box: Box, max_elements: int) -> Iterator[Chunk]:
        """C order over the box is C order within each piece, so each is passed over once."""
        info = self._readable(key)
        self.check_cover(key, region_of(box))
        if info.nbytes > (_UNPLANNED_BYTES if info.dtype.is_numeric else CHUNK_BYTES):
            self.check_sizes([key])
        unfinished: dict[int, Job] = {}
        for run in runs(box.shape, max_elements):
            placed = moved(run, box.start)
            _, region, out = self.allocate(key, region_of(placed))
            jobs = []
            for number, extent, shape, inside, part in self._shares(key, info, region, out):
                if (job := unfinished.pop(number, None)) is None:
                    job = self._job(key, info, extent, shape, region_of(box), passing=True)
                job.targets = [target_in(extent, shape, inside, part)]
                ends = map(min, last_of(extent.box or whole(shape)), last_of(box))
                job.last = tuple(ends) <= last_of(placed) or not _lasts(job, unfinished)
                if not job.last:
                    unfinished[number] = job
                jobs.append(job)
            self._fetch(jobs, unobserved)
            yield run.start, out

    def checked_boxes(self, key: str) -> Sequence[Box]:
        info = self._readable(key)
        extents = self.extents(key)
        by_block = [bool(extent.checksum and extent.checksum.by_block) for extent in extents]
        if by_block and all(by_block):
            return []
        if info.slices and any(by_block):
            return [box for box, skip in zip(self.boxes(key), by_block, strict=True) if not skip]
        return info.slices or [whole(info.shape)]

    def mapped(self, keys: Sequence[str]) -> list[Array | None]:
        plain = [(at, found) for at, key in enumerate(keys) if (found := self._plain(key))]
        arrays: list[Array | None] = [None] * len(keys)
        pieces, extents, unproven = {}, dict[Hashable, Extent](), set()
        for number, array, piece in mapped(self.files, [found for _, found in plain]):
            at, (_, extent) = plain[number]
            arrays[at] = array
            if not (extent.checksum and self._must_verify(extent, partly=False)):
                unproven.add(extent.file)
            elif (name := _under(extent)) not in extents:
                pieces[at], extents[name] = (extent.checksum, piece), extent
        with self._confirming(unproven):
            if (bad := first_mismatch(pieces)) is not None:
                raise self._damage.error(keys[bad], self.extents(keys[bad])[0], MISMATCH)
        for extent in extents.values():
            self._remember(extent)
        return arrays

    def _plain(self, key: str) -> tuple[TensorInfo, Extent] | None:
        """The tensor and its one piece, if that has it just as an array's memory does."""
        info = self._readable(key)
        if info.slices or not info.size or len(extents := self.extents(key)) != 1:
            return None
        if not is_plain(info, extents[0]):
            return None
        self._check_fit(key, extents[0], info.shape, info.dtype.itemsize)
        return info, extents[0]

    def _small(self, keys: Sequence[str]) -> tuple[Columns, Array] | None:
        """The keys' columns and which of them are small, if reading those apart will pay."""
        if len(keys) < _MANY:
            return None
        columns = self.columns(keys)
        small = (columns.rows[:, 2] > 0) & (columns.rows[:, 2] <= SMALL_BYTES)
        # If fewer tensors are small, the large ones' reads take them in on the way.
        return (columns, small) if small.mean() >= 0.9 else None

    def _load_small(
        self,
        keys: Sequence[str],
        columns: Columns,
        advance: Advance,
        outs: Sequence[Array] | None = None,
    ) -> list[Array]:
        def blame(number: int, problem: str) -> DataLossError:
            return self._damage.error(keys[number], self.extents(keys[number])[0], problem)

        if not self.verify:
            columns = Columns(columns.rows)
        infos = list(map(self.infos().__getitem__, keys))
        self._check_joins()
        with self._confirming([] if columns.algorithm else set(columns.rows[:, 0].tolist())):
            return load_small(self.files, infos, columns, blame, advance, outs)

    def _fill_small(self, requests: Sequence[Request], advance: Advance) -> Sequence[Request]:
        """Serve the requests for whole small tensors in bulk, and return the rest."""
        keys = [request.key for request in requests]
        if (found := self._small(keys)) is None:
            return requests
        (columns, small), infos = found, self.infos()
        small &= [region == whole_region(infos[key].shape) for key, region, _ in requests]
        if outs := [request.out for request in compress(requests, small)]:
            self._load_small(list(compress(keys, small)), chosen(columns, small), advance, outs)
        return list(compress(requests, ~small))

    def _load_each(self, keys: Sequence[str], advance: Advance) -> list[Array]:
        for key in keys:
            if (info := self._readable(key)).slices:
                self.check_cover(key, whole_region(info.shape))
        self.check(keys)
        requests = [self.allocate(key) for key in keys]
        self._fill_each(requests, advance)
        return [request.out for request in requests]

    def _fill_each(self, requests: Sequence[Request], advance: Advance) -> None:
        """One job for each piece, so that none is read twice."""
        jobs: dict[Hashable, Job] = {}
        object_bytes = 0
        for key, region, out in requests:
            info = self._readable(key)
            if not info.dtype.is_numeric:
                object_bytes += info.nbytes * out.size // max(1, info.size)
            for number, extent, shape, inside, part in self._shares(key, info, region, out):
                name = (key, number) if extent.strides is None else (_under(extent), info.dtype)
                if (job := jobs.get(name)) is None:
                    job = jobs[name] = self._job(key, info, extent, shape, region, passing=False)
                job.targets.append(target_in(extent, shape, inside, part))
        self._fetch(list(jobs.values()), advance)
        if object_bytes:
            advance(object_bytes)

    def _shares(
        self, key: str, info: TensorInfo, region: Region, out: Array
    ) -> Iterator[tuple[int, Extent, Shape, Region, Array]]:
        """Each piece that a region touches: its number, extent, shape, and its part of both."""
        if not out.size:
            return
        extents = self.extents(key)
        if len(extents) == 1 and extents[0].box is None:
            self._check_fit(key, extents[0], info.shape, out.itemsize)
            yield 0, extents[0], info.shape, region, out
            return
        self.check_cover(key, region)
        tiling = self._tiling(key, info)
        for number in tiling.index.near(region):
            box = tiling.boxes[number]
            if (shared := overlap(region, box)) is not None:
                self._check_fit(key, extents[number], box.shape, out.itemsize)
                yield number, extents[number], box.shape, shared[0], out[index_of(shared[1])]

    def _job(
        self,
        key: str,
        info: TensorInfo,
        extent: Extent,
        shape: Shape,
        wanted: Region,
        *,
        passing: bool,
    ) -> Job:
        """`wanted` is the region of the tensor that the whole read or pass is for."""
        partly = bool(self._matched) and not _has_all_of(wanted, extent.box or whole(shape))
        verify = self._must_verify(extent, partly=partly)
        kind: type[Job] = RangesJob
        if isinstance(extent.codec, Streamed):
            assert extent.checksum is None
            kind = StreamJob
        elif extent.codec or (verify and extent.checksum and not extent.checksum.in_parts):
            kind = WholeJob
        elif passing and extent.strides and not in_c_order(shape, extent.strides):
            # Each chunk may need a little of every part of it.
            kind = WholeJob if extent.size <= min(_KEPT_BYTES, 2 * info.nbytes) else RangesJob
        return kind(key, extent, shape, info.dtype.dtype, verify)

    def _fetch(self, jobs: Sequence[Job], advance: Advance) -> None:
        if not jobs:
            return
        self._check_joins()
        large, unproven = set(), set()
        for job in jobs:
            # Planning or holding a whole piece costs as much as it claims to be long.
            if job.extent.size > _UNPLANNED_BYTES and _begins_whole(job):
                large.add(job.key)
            # Bytes that match the manifest's checksums are its own. A trailer is any version's.
            if not (job.last and job.checksum and job.checksum.values):
                unproven.add(job.extent.file)
        if large:
            self.check_sizes(large)
        try:
            with self._confirming(unproven) if unproven else nullcontext():
                Fetch(self.files, self._damage, advance).run(jobs)
        except MemoryError:
            raise ResourceExhaustedError(
                f"{self.name}: out of memory while reading {jobs[0].key!r}"
            ) from None
        for job in jobs:
            if job.checksum and job.last:
                self._remember(job.extent)

    @contextmanager
    def _confirming(self, numbers: Sequence[int] | set[int]) -> Iterator[None]:
        """What is read of these files is of this version, and damage is not a sign of another."""
        try:
            yield
        except DataLossError:
            self.files.confirm_reads(numbers)
            raise
        self.files.confirm_reads(numbers)

    def _must_verify(self, extent: Extent, *, partly: bool) -> bool:
        """A read of a whole piece is always verified, since that fetches nothing more."""
        costs_more = partly or extent.strides is not None
        return self.verify and not (costs_more and _under(extent) in self._matched)

    def _remember(self, extent: Extent) -> None:
        worth_it = extent.strides is not None or extent.size > _REMEMBERED_BYTES
        if worth_it and extent.checksum and len(extent.checksum.values) < 2:
            self._matched.add(_under(extent))

    def _check_joins(self) -> None:
        """A short part of a joined file would shift all that follows, which only its size shows."""
        if self.files.has_joins and not self._joins_checked:
            self.check_sizes(self.infos())
            self._joins_checked = True

    def _check_fit(self, key: str, extent: Extent, shape: Shape, itemsize: int) -> None:
        """Raise unless the piece has room for the elements that are said to be in it."""
        if extent.strides is None and (extent.codec or math.prod(shape) * itemsize == extent.size):
            fits = not extent.first
        else:
            strides = c_strides(shape) if extent.strides is None else extent.strides
            fits = len(strides) == len(shape) and min((extent.first, *strides)) >= 0
            needed = (extent.first + span(shape, strides)) * itemsize
            fits = fits and (extent.codec is not None or needed <= extent.size)
        if not fits or extent.offset < 0:
            raise self._damage.error(key, extent, f"cannot hold its shape {shape}")

    def _tiling(self, key: str, info: TensorInfo) -> _Tiling:
        if key not in self._tilings:
            self._tilings[key] = _Tiling(self.boxes(key), info.shape)
        return self._tilings[key]

    def _furthest(self, keys: Sequence[str]) -> Sequence[str]:
        """The keys whose ends need checking: each file's last tensor, and any without a row."""
        if len(keys) < _MANY:
            return keys
        files, offsets, sizes, _ = self.columns(keys).rows.T
        wanted = sizes < 0
        order = np.lexsort((np.where(sizes > 0, offsets + sizes, 0), files))
        wanted[order[np.append(np.diff(files[order]) != 0, True)]] = True
        return list(compress(keys, wanted))

    def _contents(self, keys: Iterable[str]) -> Iterator[tuple[str, Extent]]:
        return ((key, extent) for key in keys for extent in self.extents(key))

    def _readable(self, key: str) -> TensorInfo:
        info = self.info(key)
        assert info is not None
        if info.unreadable:
            require_readable(self, [key])
        return info


class _Tiling:
    def __init__(self, boxes: Sequence[Box], shape: Shape) -> None:
        self.boxes, self.index = boxes, BoxIndex(boxes)
        self.fault = None if is_grid(boxes, shape) else cover_fault(boxes, whole(shape))


def _under(view: Extent) -> Hashable:
    """What the views into one piece have in common."""
    return view._replace(box=None, strides=None, first=0)


def _has_all_of(region: Region, box: Box) -> bool:
    shared = overlap(region, box)
    return shared is not None and shape_of(shared[0]) == box.shape


def _lasts(job: Job, unfinished: Mapping[int, Job]) -> bool:
    """Whether a pass keeps the job for its next chunk, beside the `unfinished` jobs."""
    if isinstance(job, WholeJob):
        size = math.prod(job.shape) * job.dtype.itemsize
        return not unfinished or (len(unfinished) + 1) * size <= _KEPT_BYTES
    # A tally cannot go back, as the chunks of a view may.
    return isinstance(job, StreamJob) or job.extent.strides is None


def _begins_whole(job: Job) -> bool:
    if job.checksum and job.checksum.by_block and isinstance(job, RangesJob):
        return False
    return isinstance(job, WholeJob) or (job.tally is not None and not job.tally.position)
