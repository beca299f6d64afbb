"""Carrying out jobs: their ranges merged, on as many threads as the storage rewards."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import partial

import numpy as np

from ckpt.core.parsing import malformed_as
from ckpt.core.source import Advance
from ckpt.errors import DataLossError
from ckpt.storage.reading.checksums import MISMATCH, Sum
from ckpt.storage.reading.diagnose import Damage
from ckpt.storage.reading.jobs import Job, RangesJob, Step, require_within
from ckpt.storage.reading.plan import Target, batches
from ckpt.storage.versioned_files import FileSet
from ckpt.threads import for_each

CUT_SHORT = "could not be read in full"
#: A local read of fewer bytes is over before a thread has started.
_THREADED_BYTES = 2 << 20


class Fetch:
    """One set of jobs being read. Strings and variants are not reported to `advance`."""

    def __init__(self, files: FileSet, damage: Damage, advance: Advance) -> None:
        self._files, self._damage, self._advance = files, damage, advance
        self._store = files.location.fs.capabilities
        self._local = threading.local()

    def run(self, jobs: Sequence[Job]) -> None:
        """Fill the targets, and verify each block that is complete."""
        steps: list[Step] = []
        unplanned: list[Job] = []
        size = 0
        for job in jobs:
            size += job.extent.size
            if own := job.steps(self._store):
                steps += own
            else:
                unplanned.append(job)
        threads = self._files.thread_count(size > _THREADED_BYTES)
        for_each(self._batch, self._merged(steps), threads)
        for_each(self._serve, unplanned, threads)
        for job in jobs:
            if job.tally and not job.tally.settle():
                raise self._damage.error(job.key, job.extent, MISMATCH)

    def _merged(self, steps: list[Step]) -> list[list[Step]]:
        if len(steps) < 2:
            return [steps] if steps else []
        ranges = np.array([(s.job.extent.file, _offset(s), s.size) for s in steps], np.int64)
        order = np.lexsort((ranges[:, 1], ranges[:, 0]))
        steps = [steps[number] for number in order.tolist()]
        return [steps[batch] for batch in batches(ranges[order], self._store)]

    def _batch(self, steps: list[Step]) -> None:
        if len(steps) == 1 and not steps[0].targets:
            return self._by_turns(steps[0])
        start = _offset(steps[0])
        buffer = self._scratch(max(_offset(step) + step.size for step in steps) - start)
        count = self._files.read_into(steps[0].job.extent.file, start, buffer)
        delivered = 0
        for step in steps:
            job, at = step.job, _offset(step) - start
            if at + step.size > count:
                raise self._damage.error(job.key, job.extent, CUT_SHORT)
            if isinstance(job, RangesJob):
                job.take(step, buffer[at : at + step.size])
            else:
                with malformed_as(partial(self._damaged, job)):
                    job.take(step, buffer[at : at + step.size])
            delivered += _numeric_bytes(step.targets) if step.into is None else step.size
        self._advance(delivered)
        return None

    def _by_turns(self, step: Step) -> None:
        """Read and checksum by turns, so that the bytes are still in the CPU's cache."""
        job, sums = step.job, list[Sum]()
        for at in range(0, step.size, self._store.read_bytes):
            size = min(self._store.read_bytes, step.size - at)
            data = self._scratch(size) if step.into is None else step.into[at : at + size]
            if self._files.read_into(job.extent.file, _offset(step) + at, data) < size:
                raise self._damage.error(job.key, job.extent, CUT_SHORT)
            if job.tally:
                job.tally.summed(sums, step.at + at, data)
        if job.tally:
            job.tally.sums.extend(sums)
        if step.into is not None:
            self._advance(step.size)

    def _serve(self, job: Job) -> None:
        with malformed_as(partial(self._damaged, job)):
            job.serve(_InFile(self._files, *job.extent[:3]))
        self._advance(_numeric_bytes(job.targets))

    def _damaged(self, job: Job, cause: ValueError) -> DataLossError:
        return self._damage.error(job.key, job.extent, f"is damaged: {cause}")

    def _scratch(self, size: int) -> memoryview:
        buffer: memoryview | None = getattr(self._local, "buffer", None)
        if buffer is None or len(buffer) < size:
            buffer = self._local.buffer = np.empty(size, np.uint8).data
        return buffer[:size]


class _InFile:
    """`StoredBytes` that are fetched as they are asked for."""

    def __init__(self, files: FileSet, number: int, offset: int, size: int) -> None:
        self._files, self._number, self._offset, self.size = files, number, offset, size

    def read(self, offset: int, size: int) -> bytes:
        require_within(self, offset, size)
        buffer = bytearray(size)
        self.read_into(offset, memoryview(buffer))
        return bytes(buffer)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        require_within(self, offset, len(buffer))
        if self._files.read_into(self._number, self._offset + offset, buffer) < len(buffer):
            raise ValueError(f"it {CUT_SHORT}")


def _offset(step: Step) -> int:
    return step.job.extent.offset + step.at


def _numeric_bytes(targets: Sequence[Target]) -> int:
    return sum(target.out.nbytes for target in targets if not target.out.dtype.hasobject)
