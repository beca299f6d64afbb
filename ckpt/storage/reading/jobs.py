"""What is wanted of one piece, and the three ways to get it: in ranges, whole, or as a stream.

A job raises ValueError for damage. In a pass over a tensor, it is given new targets for each chunk.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ckpt.core.dtypes import Array, bytes_of
from ckpt.core.geometry import Shape
from ckpt.fs.contract import Capabilities
from ckpt.storage.reading.checksums import MISMATCH, TRAILER_BYTES, Tally
from ckpt.storage.reading.extents import Decoded, Elements, Extent, StoredBytes, Streamed
from ckpt.storage.reading.plan import Target, stretch_elements, stretches, without_holes

#: A thread's share of a large tensor. Threads that shared a huge page would wait for each other.
_SHARE_BYTES = 8 << 20
_STREAM_BYTES = 1 << 20


class Step(NamedTuple):
    """One byte range of a job's piece.

    It goes straight `into` an array's memory, or `targets` are copied from it. With neither it is
    read only for the checksum.
    """

    job: Job
    at: int
    size: int
    into: memoryview | None = None
    targets: Sequence[Target] = ()


class Job(ABC):
    #: The checksum's progress, where it is checked range by range.
    tally: Tally | None = None
    #: Whether nothing more will be wanted of the piece.
    last = True

    def __init__(self, key: str, extent: Extent, shape: Shape, dtype: np.dtype[Any], verify: bool):
        self.key, self.extent, self.shape, self.dtype = key, extent, shape, dtype
        self.checksum = extent.checksum if verify else None
        self.targets: list[Target] = []

    @abstractmethod
    def steps(self, store: Capabilities) -> list[Step]:
        """The ranges to fetch for `take`. With none, `serve` is called."""

    @abstractmethod
    def take(self, step: Step, data: memoryview) -> None: ...

    def serve(self, stored: StoredBytes) -> None:
        raise NotImplementedError


class RangesJob(Job):
    """Plain bytes: reads only those that are wanted, and the rest of their blocks."""

    def __init__(self, key: str, extent: Extent, shape: Shape, dtype: np.dtype[Any], verify: bool):
        super().__init__(key, extent, shape, dtype, verify)
        if self.checksum:
            self.tally = Tally(self.checksum, extent.size)

    def steps(self, store: Capabilities) -> list[Step]:
        if self.tally:
            return self._in_whole_blocks(self._reads(self.targets, store), self.tally, store)
        gap = store.gap_bytes // self.dtype.itemsize
        parts = (part for target in self.targets for part in without_holes(target, gap))
        return [step for part in parts for step in self._reads([part], store)]

    def take(self, step: Step, data: memoryview) -> None:
        if self.tally:
            self.tally.sums.extend(self.tally.summed([], step.at, data))
        if step.into is not None:
            step.into[:] = data
        for target in step.targets:
            _copy_bytes(data, step.at, target, self.extent.big_endian)

    def _reads(self, targets: Sequence[Target], store: Capabilities) -> list[Step]:
        itemsize = self.dtype.itemsize
        if len(targets) == 1 and targets[0].is_run and not self.extent.big_endian:
            start, memory = targets[0].first * itemsize, bytes_of(targets[0].out)
            if len(memory) <= _SHARE_BYTES:
                return [Step(self, start, len(memory), memory)]
            return [
                Step(self, start + at, size, memory[at : at + size])
                for at, size in _shares(0, len(memory), store)
            ]
        return [
            Step(self, first * itemsize, (stop - first) * itemsize, None, inside)
            for first, stop, inside in stretches(targets, stretch_elements(store, itemsize))
        ]

    def _in_whole_blocks(self, wanted: list[Step], tally: Tally, store: Capabilities) -> list[Step]:
        """Add the rest of each block. A step that is copied from anyway takes in a little more."""
        if len(wanted) == 1 and wanted[0].size == self.extent.size:
            return wanted
        steps: list[Step] = []
        position, little = tally.position, stretch_elements(store, 1)

        def pass_over(start: int, stop: int) -> None:
            last = steps[-1] if steps else None
            if last and last.targets and last.at + last.size == start and stop - start <= little:
                steps[-1] = last._replace(size=stop - last.at)
            else:
                steps.extend(Step(self, *share) for share in _shares(start, stop, store))

        for step in wanted:
            for start, stop in tally.between(position, step.at):
                if step.targets and stop == step.at and stop - start <= little:
                    step = step._replace(at=start, size=step.size + stop - start)
                else:
                    pass_over(start, stop)
            steps.append(step)
            position = step.at + step.size
        if self.last:
            pass_over(position, tally.end_of_block(position))
        return steps


class WholeJob(Job):
    """Holds the piece in memory to check or decode it, and keeps the result unless `last`."""

    _kept: Array | bytes | None = None

    def steps(self, store: Capabilities) -> list[Step]:
        return [Step(self, 0, self.extent.size, None, self.targets)] if self._kept is None else []

    def take(self, step: Step, data: memoryview) -> None:
        if self.checksum and not self.checksum.matches(data):
            raise ValueError(f"it {MISMATCH}")
        if self.extent.checksum and not self.extent.checksum.values:
            data = data[:-TRAILER_BYTES]
        if isinstance(codec := self.extent.codec, Decoded):
            self._kept = self._checked(codec.decode(bytes(data)))
        elif not self.last:
            self._kept = bytes(data)
        self._deliver(data if self._kept is None else self._kept)

    def serve(self, stored: StoredBytes) -> None:
        assert self._kept is not None
        self._deliver(self._kept)

    def _deliver(self, values: Array | bytes | memoryview) -> None:
        if self.last:
            self._kept = None
        count = len(values) // (1 if isinstance(values, np.ndarray) else self.dtype.itemsize)
        for target in self.targets:
            if target.stop > count:
                raise ValueError(f"it holds {count} elements, which is too few")
            if isinstance(values, np.ndarray):
                _copy_values(values, 0, target)
            else:
                _copy_bytes(values, 0, target, self.extent.big_endian)

    def _checked(self, decoded: Array | bytes) -> Array | bytes:
        if isinstance(decoded, np.ndarray):
            if not np.can_cast(decoded.dtype, self.dtype, "equiv"):
                raise ValueError(f"it decodes to {decoded.dtype}, not {self.dtype}")
            size, decoded = decoded.nbytes, np.ascontiguousarray(decoded).reshape(-1)
        elif self.dtype.hasobject:
            raise ValueError("it decodes to bytes, not to an array of strings")
        else:
            size = len(decoded)
        expected = math.prod(self.shape) * self.dtype.itemsize
        if self.extent.strides is None and size != expected:
            raise ValueError(f"it decodes to {size} bytes, not the {expected} of {self.shape}")
        return decoded


class StreamJob(Job):
    """Passes over the piece, and starts again only if elements are wanted that have gone by."""

    _elements: Elements | None = None
    _position = 0

    def steps(self, store: Capabilities) -> list[Step]:
        """A small piece is fetched with its neighbours."""
        at_once = self.last and self._elements is None and self.extent.size <= store.read_bytes
        return [Step(self, 0, self.extent.size, None, self.targets)] if at_once else []

    def take(self, step: Step, data: memoryview) -> None:
        self.serve(_Fetched(data))

    def serve(self, stored: StoredBytes) -> None:
        target = self.targets[0]
        if len(self.targets) == 1 and target.is_run:
            self._read(stored, target.first, target.out.reshape(-1))
        else:
            for first, stop, inside in stretches(
                self.targets, _STREAM_BYTES // self.dtype.itemsize
            ):
                values = np.empty(stop - first, self.dtype)
                self._read(stored, first, values)
                for part in inside:
                    _copy_values(values, first, part)
        if self.last and self._elements:
            self._elements.finish()
            self._elements = None

    def _read(self, stored: StoredBytes, first: int, out: Array) -> None:
        if self._elements is None or first < self._position:
            assert isinstance(self.extent.codec, Streamed)
            self._elements, self._position = self.extent.codec.begin(stored), 0
        if first > self._position:
            self._elements.skip(first - self._position)
        self._elements.read_into(out)
        self._position = first + len(out)


class _Fetched:
    """`StoredBytes` that are in memory already."""

    def __init__(self, data: memoryview) -> None:
        self._data, self.size = data, len(data)

    def read(self, offset: int, size: int) -> bytes:
        require_within(self, offset, size)
        return bytes(self._data[offset : offset + size])

    def read_into(self, offset: int, buffer: memoryview) -> None:
        require_within(self, offset, len(buffer))
        buffer[:] = self._data[offset : offset + len(buffer)]


def require_within(stored: StoredBytes, offset: int, size: int) -> None:
    if not 0 <= offset <= offset + size <= stored.size:
        raise ValueError("it ends too soon")


def _shares(start: int, stop: int, store: Capabilities) -> Iterator[tuple[int, int]]:
    share = max(_SHARE_BYTES, store.read_bytes)
    return ((at, min(share, stop - at)) for at in range(start, stop, share))


def _copy_bytes(data: bytes | memoryview, at: int, target: Target, big_endian: bool) -> None:
    """Fill a target from the plain bytes that lie from `at` on in its piece."""
    first, strides, out = target
    stored = out.dtype
    if big_endian:  # NumPy cannot swap every dtype, but it can swap the bits of any
        out = out if stored.kind == "c" else out.view(f"u{out.itemsize}")
        stored = out.dtype.newbyteorder(">")
    in_bytes = [stride * out.itemsize for stride in strides]
    out[...] = np.ndarray(out.shape, stored, data, first * out.itemsize - at, in_bytes)


def _copy_values(values: Array, at: int, target: Target) -> None:
    """Fill a target from the flat array of the elements that lie from `at` on in its piece."""
    first, strides, out = target
    if target.is_run:
        out.reshape(-1)[:] = values[first - at : first - at + out.size]
    elif values.dtype.hasobject:
        in_bytes = [stride * values.itemsize for stride in strides]
        out[...] = as_strided(values[first - at :], out.shape, in_bytes)
    else:
        _copy_bytes(bytes_of(values), at * out.itemsize, target, not values.dtype.isnative)
