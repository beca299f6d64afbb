"""The one way to compute on tensors: in blocks that fit the cache, on all cores.

Each thread reads a chunk and works through its blocks, so one reads while another computes. The
threads take a tensor each, and join in the others' when none is left. A tensor is still read once
and in order, as a checksum over all of it needs. Small tensors are stacked as the rows of a block.

The cut depends on shapes and dtypes alone, so a result is the same on any number of cores.
"""

from __future__ import annotations

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import repeat
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ckpt.core.dtypes import Array
from ckpt.core.geometry import (
    Box,
    Region,
    Shape,
    boxes_between,
    index_of,
    region_of,
    runs,
    whole_region,
)
from ckpt.core.source import Advance, Chunk, Request, Source, TensorInfo, cut, unobserved
from ckpt.threads import Crew, cores

_Figures = TypeVar("_Figures")
_Result = TypeVar("_Result")

#: With fewer, the threads would spend their time handing over the interpreter lock.
BLOCK_ELEMENTS = 1 << 19
#: A stack is smaller, so that a small job touches little new memory. It takes four rows or more.
_STACK_ELEMENTS = 1 << 15
#: What a thread reads at a time: from each source, and from all of them together.
_CHUNK_BYTES, _ALL_SOURCES_BYTES = 8 << 20, 16 << 20
#: More would hold more chunks, and only wait for memory.
_MOST_THREADS = 8


class Block(NamedTuple):
    """The same elements from each source: a stretch of one tensor, or several small tensors."""

    #: The tensor of each row.
    keys: Sequence[str]
    #: How many elements of the tensor, or of the region asked for, come before these in C order.
    at: int
    #: A borrowed matrix from each source.
    values: Sequence[Array]


#: Computes a block into a contiguous matrix of the same shape. It is called from any thread.
Kernel = Callable[[Block, Array], None]
#: Gives the kernel for a region of a tensor.
KernelFor = Callable[[str, Region], Kernel]


def fill(
    sources: Sequence[Source],
    requests: Sequence[Request],
    kernel_for: KernelFor,
    advance: Advance = unobserved,
) -> None:
    """Fill the requests with what their kernels compute from the same regions of the sources.

    Small tensors share a block if their kernels are equal.
    """
    parts = [request for request in requests if request.out.size]
    putting = lru_cache(maxsize=2)(lambda kernel: partial(_put, kernel))
    _run(sources, parts, lambda part: putting(kernel_for(part.key, part.region)), advance)


def chunks(
    sources: Sequence[Source], key: str, kernel_for: KernelFor, info: TensorInfo, max_elements: int
) -> Iterator[Chunk]:
    """`Source.chunks` of a computed tensor, which `info` describes."""
    if not info.size:
        yield from cut(np.empty(info.shape, info.dtype.dtype), max_elements)
        return
    kernel = kernel_for(key, whole_region(info.shape))

    def put(_: Sequence[_Part], block: Block) -> None:
        _put_from(first, kernel, out, block)

    reading, first = _Pass(sources, _Whole(key), lambda _: put, unobserved), 0
    for box in runs(info.shape, max_elements):
        out = np.empty(box.shape, info.dtype.dtype)
        reading.stop = first + out.size
        _spread(reading.tasks())
        first = reading.stop
        yield box.start, out


def measure(
    sources: Sequence[Source],
    keys: Iterable[str],
    of_block: Callable[[Block], _Figures],
    of_tensors: Callable[[Sequence[str], list[_Figures]], Iterable[_Result]],
    advance: Advance = unobserved,
) -> dict[str, _Result]:
    """A result for each tensor. Its shape must be the same in all the sources.

    `of_tensors` is given the keys of a block's rows, and the figures of all their blocks in order.
    """
    infos, parts, lock = sources[0].infos(), list(map(_Whole, keys)), threading.Lock()
    results: dict[str, _Result] = {}
    unfinished: dict[str, dict[int, _Figures]] = defaultdict(dict)
    seen: dict[str, int] = defaultdict(int)

    def collect(_: Sequence[_Part], block: Block) -> None:
        key, figures = block.keys[0], of_block(block)
        with lock:
            unfinished[key][block.at] = figures
            seen[key] += block.values[0].shape[1]
            if seen[key] < infos[key].size:
                return
            found = unfinished.pop(key)
        finished = of_tensors(block.keys, [found[at] for at in sorted(found)])
        results.update(zip(block.keys, finished, strict=True))

    _run(sources, parts, lambda _: collect, advance)
    return {part.key: results[part.key] for part in parts}


def over_rows(shape: Shape, work: Callable[[Box], None]) -> None:
    """For values that are at hand: `work` is given each block of whole rows, by the outer axes."""
    boxes = runs(shape[:-1], BLOCK_ELEMENTS // shape[-1])
    _spread([partial(lambda box, _: work(box), box) for box in boxes])


def in_boxes(first: int, shape: Shape, *rows: Array) -> Iterator[tuple[Any, ...]]:
    """The few boxes that a block from `first` on covers, each with its part of these matrices."""
    at = 0
    for box in boxes_between(first, first + rows[0].size, shape):
        start, at = at, at + math.prod(box.shape)
        yield box, *(row[0, start:at].reshape(box.shape) for row in rows)


class _Whole(NamedTuple):
    """In place of a request: a tensor that is read whole, and has no array to fill."""

    key: str
    region: Any = None
    out: Any = None


_Part = Request | _Whole
#: Takes a block, with the part that each of its rows is of.
_Use = Callable[[Sequence[_Part], Block], None]
_UseFor = Callable[[_Part], _Use]


def _put(kernel: Kernel, parts: Sequence[_Part], block: Block) -> None:
    out = parts[0].out
    if len(parts) == 1 and out.flags.c_contiguous:
        _put_from(0, kernel, out, block)
        return
    kernel(block, result := np.empty(block.values[0].shape, out.dtype))
    if result.shape[1] == out.size:
        for part, row in zip(parts, result.reshape(-1, *out.shape), strict=True):
            part.out[...] = row
    else:
        for box, values in in_boxes(block.at, out.shape, result):
            out[index_of(region_of(box))] = values


def _put_from(first: int, kernel: Kernel, out: Array, block: Block) -> None:
    """`out` is contiguous, and holds the elements from `first` on."""
    at = block.at - first
    kernel(block, out.reshape(1, -1)[:, at : at + block.values[0].size])


_Task = Callable[[Crew], None]


def _run(
    sources: Sequence[Source],
    parts: Sequence[_Part],
    use_for: _UseFor,
    advance: Advance,
) -> None:
    listings, budget = [source.infos() for source in sources], _budget(sources)
    tasks: list[_Task] = []
    helps: list[_Task] = []
    batch: list[_Part] = []
    held = budget
    for part in parts:
        info, size = listings[0][part.key], max([each[part.key].nbytes for each in listings])
        is_whole = part.out is None or part.out.shape == info.shape
        if is_whole and (size <= budget or not info.dtype.is_numeric):
            if held + size >= budget:
                batch, held = [], 0
                tasks.append(partial(_work_together, sources, batch, use_for, advance))
            batch.append(part)
            held += size
            continue
        own, *further = _Pass(sources, part, use_for, advance).tasks()
        tasks.append(own)
        helps += further
    _spread(tasks + helps)


def _spread(tasks: Sequence[_Task]) -> None:
    crew = Crew()

    def run(task: _Task) -> None:
        with np.errstate(all="ignore"):
            task(crew)

    crew.run([partial(run, task) for task in tasks], min(cores(), _MOST_THREADS))


def _budget(sources: Sequence[Source]) -> int:
    return min(_CHUNK_BYTES, _ALL_SOURCES_BYTES // len(sources))


def _work_together(
    sources: Sequence[Source],
    parts: Sequence[_Part],
    use_for: _UseFor,
    advance: Advance,
    _: Crew,
) -> None:
    """Whole tensors that are fetched at once."""
    keys, infos = [part.key for part in parts], sources[0].infos()
    most = min(_STACK_ELEMENTS, BLOCK_ELEMENTS)
    columns = [source.borrow(keys) for source in sources]
    kinds = zip(*([array.dtype for array in column] for column in columns), strict=True)
    alike: dict[tuple[_Use, Shape, object, object], list[int]] = defaultdict(list)
    for number, (part, first, dtypes) in enumerate(zip(parts, columns[0], kinds, strict=True)):
        use = use_for(part)
        if 4 * first.size <= most:
            alike[use, first.shape, dtypes, getattr(part.out, "dtype", None)].append(number)
            continue
        rows = [column[number].reshape(1, -1) for column in columns]
        for block in _blocks(part.key, first.shape, 0, rows):
            use([part], block)
    for (use, shape, *_kinds), numbers in alike.items():
        count = most // max(1, math.prod(shape))
        for at in range(0, len(numbers), count):
            some = numbers[at : at + count]
            stacks = [np.concatenate([column[n] for n in some], axis=None) for column in columns]
            rows = [stack.reshape(len(some), math.prod(shape)) for stack in stacks]
            use([parts[n] for n in some], Block([keys[n] for n in some], 0, rows))
    advance(sum(infos[key].nbytes for key in keys))


def _blocks(key: str, shape: Shape, at: int, rows: Sequence[Array]) -> Iterator[Block]:
    """Where it can, a block takes whole rows of the tensor, and so is one box of it."""
    step = math.prod(next(runs(shape, BLOCK_ELEMENTS)).shape)
    for start in range(0, rows[0].size, step):
        yield Block([key], at + start, [row[:, start : start + step] for row in rows])


class _Pass:
    """One pass over a tensor, or one read of a region, from which threads take chunks in turn."""

    def __init__(
        self, sources: Sequence[Source], part: _Part, use_for: _UseFor, advance: Advance
    ) -> None:
        infos = [source.infos()[part.key] for source in sources]
        self._part, self._use_for, self._advance = part, use_for, advance
        self._shape = infos[0].shape if part.out is None else part.out.shape
        # What is computed from single bytes is wider.
        self._most = _budget(sources) // max(2, *(info.dtype.itemsize for info in infos))
        region = None if self._shape == infos[0].shape else part.region
        self._chunks = _read(sources, part.key, region, self._most)
        self._at, self._size = 0, math.prod(self._shape)
        self._rest: Sequence[Array] = ()
        self._lock = threading.Lock()
        self._use: _Use | None = None
        #: Where the tasks end for now.
        self.stop = self._size

    def tasks(self) -> list[_Task]:
        """One for each thread that there is work for."""
        return [self._work] * min(-((self._at - self.stop) // self._most), _MOST_THREADS)

    def _work(self, crew: Crew) -> None:
        for _ in crew.taking(repeat(None)):
            with self._lock:
                if self._at == self.stop:
                    self._use = None  # a kernel may hold much
                    return
                self._use = self._use or self._use_for(self._part)
                use, at, rows = self._use, self._at, self._take()
            for block in _blocks(self._part.key, self._shape, at, rows):
                use([self._part], block)
            self._advance(rows[0].nbytes)

    def _take(self) -> list[Array]:
        """After a failure the pass is at its end, so that no other thread takes it for short."""
        at, self._at = self._at, self.stop
        rest = self._rest or [array.reshape(1, -1) for array in next(self._chunks)]
        count = min(rest[0].size, self._most, self.stop - at)
        self._rest = [row[:, count:] for row in rest] if count < rest[0].size else ()
        if at + count == self._size:
            next(self._chunks, None)  # nothing is left but the checksum
        self._at = at + count
        return [row[:, :count] for row in rest]


def _read(
    sources: Sequence[Source], key: str, region: Region | None, most: int
) -> Iterator[list[Array]]:
    if region is None:
        for each in zip(*(source.chunks(key, most) for source in sources), strict=True):
            yield [array for _, array in each]
        return
    reads = [source.allocate(key, region) for source in sources]
    for source, read in zip(sources, reads, strict=True):
        source.fill([read])
    yield [read.out for read in reads]
