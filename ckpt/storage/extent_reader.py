"""The reader for any format that stores tensors as plain C-order bytes."""

from __future__ import annotations

import weakref
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ckpt.core.crc32c import combine, crc32c, mask
from ckpt.core.dtypes import Array
from ckpt.core.geometry import bounds_of, index_of, overlap, region_of, runs, whole
from ckpt.core.source import CHUNK_BYTES, Advance, Chunk, Request, Source, TensorInfo, unobserved
from ckpt.core.tiling import BoxIndex, cover_fault
from ckpt.errors import DataLossError, PathNotFoundError
from ckpt.storage.diagnose import Damage
from ckpt.storage.fetch import Fetch
from ckpt.storage.read_plan import Job, Piece
from ckpt.storage.versioned_files import FilePool

MISMATCH = "does not match its checksum"
#: Even planning a pass over more than this waits until the file is known to hold it.
_UNPLANNED_BYTES = 1 << 28

#: For each piece being read: how many of its bytes have passed, and their CRC.
_Running = dict[Piece, tuple[int, int]]


class RawSource(Source):
    big_endian = False

    def __init__(self, files: FilePool, verify: bool = True) -> None:
        self.files, self.verify = files, verify
        self._tilings: dict[str, tuple[BoxIndex, str | None]] = {}
        this = weakref.proxy(self)  # without a cycle, dropping the source closes its files
        self.damage = Damage(files, lambda: this._contents(this.infos()))

    @abstractmethod
    def pieces(self, key: str) -> Sequence[Piece]:
        """One for each of the tensor's slices, or a single one if it is stored whole."""

    def close(self) -> None:
        self.files.close()

    def check(self, keys: Sequence[str]) -> None:
        # Little is at stake for small tensors, and a size may cost a request.
        if sum(self._info(key).nbytes for key in keys) > CHUNK_BYTES:
            self.check_sizes(keys)

    def check_sizes(self, keys: Iterable[str]) -> None:
        """Raise unless the files are there, and long enough for these tensors."""
        furthest: dict[int, tuple[int, str, Piece]] = {}
        for key, piece in self._contents(keys):
            if piece.size and piece.offset + piece.size > furthest.get(piece.file, (0,))[0]:
                furthest[piece.file] = piece.offset + piece.size, key, piece
        for number, (end, key, piece) in furthest.items():
            try:
                lease = self.files.lease(number)
                size = lease.file.stat().size
            except PathNotFoundError:
                size = 0
            if size < end:
                raise self.damage.error(key, piece, "lies past the end of the file")

    def load(self, keys: Sequence[str], advance: Advance = unobserved) -> list[Array]:
        self._check_covers(keys)
        return super().load(keys, advance)

    def fill(self, requests: Sequence[Request], advance: Advance = unobserved) -> None:
        self.fetch(self.jobs(requests), advance)

    def chunks(self, key: str, max_elements: int) -> Iterator[Chunk]:
        info = self._info(key)
        if not info.dtype.is_numeric:
            yield from super().chunks(key, max_elements)
            return
        self._check_covers([key])
        if info.nbytes > _UNPLANNED_BYTES:
            self.check_sizes([key])
        # C order over the tensor is C order within each slice, so one CRC a piece can run along.
        running: _Running = {}
        for box in runs(info.shape, max_elements):
            request = self.allocate(key, region_of(box))
            self.fetch(self.jobs([request]), running=running)
            yield box.start, request.out

    def map(self, key: str) -> Array | None:
        info = self._info(key)
        if info.slices or self.big_endian or not info.dtype.is_numeric or not info.size:
            return None
        (piece,) = self.pieces(key)
        try:
            memory = self.files.map(piece.file)
        except PathNotFoundError:
            memory = None
        if memory is None or len(memory) < piece.offset + piece.size:
            return None  # the ordinary read finds out what is wrong
        data = memory[piece.offset : piece.offset + piece.size]
        if self.verify and piece.crc is not None and mask(crc32c(data)) != piece.crc:
            raise self.damage.error(key, piece, MISMATCH)
        return np.frombuffer(data, info.dtype.dtype).reshape(info.shape)

    def jobs(self, requests: Iterable[Request]) -> list[Job]:
        """The requests by stored piece, so that none is read twice."""
        jobs: dict[tuple[str, int], Job] = {}
        for key, region, out in requests:
            if not out.size:
                continue
            info, pieces = self._info(key), self.pieces(key)
            if not info.slices:
                job = jobs.setdefault((key, 0), Job(key, pieces[0], info.shape, []))
                job.targets.append((region, out))
                continue
            index, faulty = self._tiling(key)
            near = index.near(region)
            if faulty and (fault := cover_fault([info.slices[n] for n in near], bounds_of(region))):
                raise self._badly_sliced(key, fault)
            for number in near:
                box = info.slices[number]
                if (shared := overlap(region, box)) is not None:
                    job = jobs.setdefault((key, number), Job(key, pieces[number], box.shape, []))
                    job.targets.append((shared[0], out[index_of(shared[1])]))
        return list(jobs.values())

    def fetch(
        self, jobs: Sequence[Job], advance: Advance = unobserved, running: _Running | None = None
    ) -> None:
        """Read and verify. With `running`, the jobs carry on a pass over their pieces."""
        checksums = self.verify and any(job.piece.crc is not None for job in jobs)
        whole_pieces = checksums and running is None
        if whole_pieces:
            self.check_sizes({job.key for job in jobs if job.piece.size > _UNPLANNED_BYTES})
        running = {} if running is None else running
        fetch = Fetch(
            jobs, self.files, self.damage, advance, checksums=checksums, swapped=self.big_endian
        )
        sums = fetch.run(whole_pieces=whole_pieces)
        for number, _, size, crc in sums if checksums else ():
            key, piece, _, _ = jobs[number]
            done, before = running.pop(piece, (0, 0))
            crc = combine(before, crc, size) if done else crc
            if done + size < piece.size:
                running[piece] = done + size, crc
            elif piece.crc not in (None, mask(crc)):
                raise self.damage.error(key, piece, MISMATCH)
        # Bytes that match the index's checksums are its own. Others need the index still in place.
        proven = whole_pieces and all(job.piece.crc is not None for job in jobs)
        if jobs and not proven:
            self.files.confirm_reads({job.piece.file for job in jobs})

    def _check_covers(self, keys: Iterable[str]) -> None:
        for key in keys:
            if self._info(key).slices and (fault := self._tiling(key)[1]):
                raise self._badly_sliced(key, fault)

    def _contents(self, keys: Iterable[str]) -> Iterator[tuple[str, Piece]]:
        return ((key, piece) for key in keys for piece in self.pieces(key))

    def _info(self, key: str) -> TensorInfo:
        info = self.info(key)
        assert info is not None
        return info

    def _tiling(self, key: str) -> tuple[BoxIndex, str | None]:
        if key not in self._tilings:
            info = self._info(key)
            self._tilings[key] = BoxIndex(info.slices), cover_fault(info.slices, whole(info.shape))
        return self._tilings[key]

    def _badly_sliced(self, key: str, fault: str) -> DataLossError:
        return DataLossError(
            f"{self.name}: cannot read {key!r} of shape {self._info(key).shape}: {fault}. "
            "If this is one worker's part, merge it with the others"
        )
