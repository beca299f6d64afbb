"""Carrying out a read plan, on as many threads as the storage rewards."""

from __future__ import annotations

import threading
from collections.abc import Sequence

import numpy as np

from ckpt.core.crc32c import crc32c
from ckpt.core.dtypes import Array
from ckpt.core.source import Advance
from ckpt.core.threads import for_each
from ckpt.errors import PathNotFoundError
from ckpt.storage.diagnose import Damage
from ckpt.storage.read_plan import Job, Step, plan
from ckpt.storage.versioned_files import FilePool


class Fetch:
    """One set of jobs being read."""

    def __init__(
        self,
        jobs: Sequence[Job],
        files: FilePool,
        damage: Damage,
        advance: Advance,
        *,
        checksums: bool,
        swapped: bool,
    ) -> None:
        self._jobs, self._files, self._damage, self._advance = jobs, files, damage, advance
        self._checksums, self._swapped = checksums, swapped
        self._store = files.anchor.fs.capabilities
        self._local = threading.local()
        self._sums: list[tuple[int, int, int, int]] = []

    def run(self, *, whole_pieces: bool) -> list[tuple[int, int, int, int]]:
        """Fill the targets. Returns the (job, offset, size, CRC) of each range read, in order."""
        reads = plan(self._jobs, self._store, whole_pieces=whole_pieces, swapped=self._swapped)
        worthwhile = not self._files.pinned or sum(job.piece.size for job in self._jobs) > 2 << 20
        threads = self._store.concurrency if self._store.thread_safe and worthwhile else 1
        for_each(self._batch, reads, threads)
        return sorted(self._sums)

    def _batch(self, steps: list[Step]) -> None:
        if len(steps) == 1 and not steps[0].copies:
            return self._stream(steps[0])
        start = steps[0].offset
        buffer = self._scratch(steps[-1].offset + steps[-1].size - start)
        self._read(steps, start, buffer)
        delivered = 0
        for step in steps:
            data = buffer[step.offset - start : step.offset - start + step.size]
            if self._checksums:
                self._sums.append((step.job, step.offset, step.size, crc32c(data)))
            if step.into is not None:
                step.into[:] = data
                delivered += step.size
            elif step.copies:
                values = np.frombuffer(data, step.copies[0][1].dtype).reshape(step.shape)
                if self._swapped:
                    _swap(values)
                for index, out in step.copies:
                    out[...] = values[index]
                    delivered += out.nbytes
        self._advance(delivered)
        return None

    def _stream(self, step: Step) -> None:
        """Read and checksum by turns, so that the bytes are still in the CPU's cache."""
        crc = 0
        for at in range(0, step.size, self._store.read_bytes):
            size = min(self._store.read_bytes, step.size - at)
            data = self._scratch(size) if step.into is None else step.into[at : at + size]
            self._read([step], step.offset + at, data)
            if self._checksums:
                crc = crc32c(data, crc)
        self._sums.append((step.job, step.offset, step.size, crc))
        if step.into is not None:
            self._advance(step.size)

    def _read(self, steps: list[Step], offset: int, buffer: memoryview) -> None:
        try:
            lease = self._files.lease(steps[0].file)
            count = lease.file.read_into(offset, buffer)
        except PathNotFoundError:
            count = 0
        if count < len(buffer):
            lost = next(step for step in steps if step.offset + step.size > offset + count)
            job = self._jobs[lost.job]
            raise self._damage.error(job.key, job.piece, "could not be read in full")

    def _scratch(self, size: int) -> memoryview:
        buffer: memoryview | None = getattr(self._local, "buffer", None)
        if buffer is None or len(buffer) < size:
            buffer = self._local.buffer = np.empty(size, np.uint8).data
        return buffer[:size]


def _swap(values: Array) -> None:
    width = values.itemsize // 2 if values.dtype.kind == "c" else values.itemsize
    values.reshape(-1).view(f"u{width}").byteswap(inplace=True)
