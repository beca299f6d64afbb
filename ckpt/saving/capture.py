"""Fixing a source's values as they are now, so that training can go on changing the originals."""

from __future__ import annotations

import mmap
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from ckpt.core.dtypes import Array
from ckpt.core.geometry import index_of, region_of, runs, whole
from ckpt.core.source import Source
from ckpt.errors import ResourceExhaustedError
from ckpt.frameworks import cuda
from ckpt.frameworks.in_memory import InMemory
from ckpt.frameworks.tensor import SlicedTensor, Tensor, Value
from ckpt.threads import for_each

_CHUNK_BYTES = 32 << 20  # the C library copies large runs past the cache, which is quicker
_SMALL_BYTES = 64 << 10  # copied sooner than it is handed to a thread
_THREADS = 4
_ALIGNMENT = 64


class Buffer:
    """One block of memory for a capture. Used again, it spares the copy its page faults."""

    def __init__(self) -> None:
        self._memory: Array = np.empty(0, np.uint8)
        self._pinned = False
        self._toucher: threading.Thread | None = None
        self._is_wanted = False

    def prepare(self, source: Source) -> None:
        """Take the page faults of a first capture in the background.

        The little room for a source to grow is left untouched, and so takes no memory.
        """
        size = sum(_room_for(values[key]) for values, key in _places(_ties_in(source)))
        with suppress(MemoryError, RuntimeError):  # the save will tell of it
            self._memory = np.empty(size + size // 64 + (1 << 20), np.uint8)
            toucher = threading.Thread(target=self._touch, args=[size], name="ckpt", daemon=True)
            toucher.start()
            self._toucher = toucher

    def stop_preparing(self) -> None:
        self._is_wanted = True
        if self._toucher:
            self._toucher.join()

    def _touch(self, size: int) -> None:
        for start in range(0, size, _CHUNK_BYTES):
            if self._is_wanted:
                return
            self._memory[start : min(start + _CHUNK_BYTES, size) : mmap.PAGESIZE] = 0

    def take(self, size: int, *, pinned_for: Any) -> Array:
        """The memory for a new capture, which overwrites the last. It is pinned for a GPU."""
        self.stop_preparing()
        if not size <= len(self._memory) <= 2 * size:
            self._memory, self._pinned = np.empty(0, np.uint8), False  # never two at a time
            self._memory = np.empty(size, np.uint8)
        if pinned_for is not None and not self._pinned:
            cuda.pin(self._memory, pinned_for)
            self._pinned = True
        return self._memory


def capture(source: Source, buffer: Buffer) -> None:
    """Copy, in place, whatever the caller could change. Variables and open files need no copy.

    Tied tensors are copied once, and stay tied.
    """
    places = _places(ties := _ties_in(source))
    originals = [values[key] for values, key in places]
    size = sum(map(_room_for, originals))
    gpu = next((each.device for each in map(cuda.cuda_tensor, originals) if each is not None), None)
    try:
        copier = _Copier(buffer.take(size, pinned_for=gpu))
        for values, key in places:
            values[key] = copier.value(values[key])
    except MemoryError:
        raise ResourceExhaustedError(
            f"no memory to copy {size} bytes for a background save; a blocking save needs no copy"
        ) from None
    for holder, values, tied in ties:
        values.update({key: values[to] for key, to in tied.items() if to not in holder.snapshots})
        holder.is_captured = True
    copier.finish()


def _ties_in(source: Source) -> list[tuple[InMemory, Any, Any]]:
    holders = {id(each): each for each in _in_memory(source)}.values()
    return [(holder, holder.values, holder.ties()) for holder in holders]


def _places(ties: list[tuple[InMemory, Any, Any]]) -> list[tuple[Any, str]]:
    """Where the values are that need a copy of their own."""
    return [
        (values, key)
        for holder, values, tied in ties
        for key in values
        if key not in holder.snapshots and (key not in tied or tied[key] in holder.snapshots)
    ]


def _in_memory(source: Source) -> Iterator[InMemory]:
    if isinstance(source, InMemory):
        yield source
    for inner in source.inputs:
        yield from _in_memory(inner)


def _room_for(value: Value) -> int:
    """At least as much of the buffer as `_Copier` takes for it."""
    if isinstance(value, SlicedTensor):
        return sum(map(_room_for, value.arrays))
    if isinstance(value, Tensor):
        info = value.info
        return info.nbytes + _ALIGNMENT * (len(info.slices) or 1) if info.dtype.is_numeric else 0
    return 0 if _is_copied_alone(value) else value.nbytes + _ALIGNMENT


def _is_copied_alone(array: Array) -> bool:
    return array.nbytes < _SMALL_BYTES or array.dtype.hasobject


class _Copier:
    """Hands out copies at once, and fills the large ones in `finish`."""

    def __init__(self, memory: Array) -> None:
        self._memory, self._used = memory, 0
        self._chunks: list[tuple[Array, Array]] = []
        self._downloads: list[tuple[Array, Any]] = []

    def value(self, value: Value) -> Value:
        if isinstance(value, SlicedTensor):
            return SlicedTensor(value.info, [self._array(array) for array in value.arrays])
        return self._tensor(value) if isinstance(value, Tensor) else self._array(value)

    def finish(self) -> None:
        large = sum(new.nbytes for new, _ in self._chunks) > _CHUNK_BYTES
        with cuda.downloading(self._downloads):
            for_each(lambda chunk: np.copyto(*chunk), self._chunks, _THREADS if large else 1)

    def _tensor(self, tensor: Tensor) -> Value:
        """Copy a tensor that is on a device, or that only its framework can read."""
        info, arrays = tensor.info, []
        for box in info.slices or [whole(info.shape)]:
            if not info.dtype.is_numeric:
                arrays.append(tensor.borrow(region_of(box)).copy())
                continue
            arrays.append(self._empty(box.shape, info.dtype.dtype))
            if (on_gpu := cuda.cuda_tensor(tensor)) is not None:
                self._downloads.append((arrays[-1], on_gpu))
            else:
                arrays[-1][...] = tensor.borrow(region_of(box))
        return SlicedTensor(info, arrays)

    def _array(self, array: Array) -> Array:
        if _is_copied_alone(array):
            return array.copy("K")
        if array.flags.c_contiguous:
            self._plan(copy := self._empty(array.shape, array.dtype), array)
            return copy
        # The copy keeps the layout, since transposing is left to the write.
        axes = np.argsort(-np.abs(array.strides), kind="stable")
        old = array.transpose(axes)
        self._plan(new := self._empty(old.shape, old.dtype), old)
        return new.transpose(np.argsort(axes))

    def _plan(self, new: Array, old: Array) -> None:
        if new.nbytes <= _CHUNK_BYTES:
            self._chunks.append((new, old))
            return
        for box in runs(new.shape, _CHUNK_BYTES // new.itemsize):
            index = index_of(region_of(box))
            self._chunks.append((new[index], old[index]))

    def _empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        array: Array = np.ndarray(shape, dtype, self._memory, self._used)
        self._used += array.nbytes + -array.nbytes % _ALIGNMENT
        return array
