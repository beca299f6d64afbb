"""The reader for formats whose stored pieces can be decoded only from start to end."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import numpy as np

from ckpt.core.dtypes import Array
from ckpt.core.geometry import Box, Region, index_of, overlap, region_of, runs, shape_of, whole
from ckpt.core.source import Advance, Chunk, Request, Source, unobserved

_BLOCK_BYTES = 1 << 20


class Elements(Protocol):
    """One pass over a stored piece, in C order."""

    def read_into(self, out: Array) -> None:
        """Put the next elements in a flat, contiguous array."""

    def skip(self, count: int) -> None: ...

    def finish(self) -> None:
        """Make whatever check needs the whole piece."""


class Job(NamedTuple):
    """All that is wanted of one piece: a slice of a tensor, or the whole of it."""

    key: str
    part: int
    targets: list[tuple[Region, Array]]


class SequentialSource(Source):
    @abstractmethod
    def begin(self, key: str, part: int) -> Elements: ...

    @abstractmethod
    def reading(self, key: str, part: int) -> AbstractContextManager[object]:
        """Surrounds every use of a piece: words its errors, and notices a replaced file."""

    def run(self, jobs: Sequence[Job], advance: Advance) -> None:
        for job in jobs:
            with self.reading(job.key, job.part):
                self.deliver(job, self.begin(job.key, job.part), advance)

    def fill(self, requests: Sequence[Request], advance: Advance = unobserved) -> None:
        self.check(list({request.key: None for request in requests}))
        targets = defaultdict(list)
        for key, region, out in requests:
            for part, in_part, view in self._shares(key, region, out):
                targets[key, part].append((in_part, view))
        self.run([Job(*piece, wanted) for piece, wanted in targets.items()], advance)

    def deliver(self, job: Job, elements: Elements, advance: Advance) -> None:
        shape, (_, first) = self._boxes(job.key)[job.part].shape, job.targets[0]
        if len(job.targets) == 1 and first.shape == shape and first.flags.c_contiguous:
            elements.read_into(first.reshape(-1))
        else:
            passed_over = 0
            for box in runs(shape, _BLOCK_BYTES // first.itemsize):
                shares = [(s, out) for region, out in job.targets if (s := overlap(region, box))]
                if not shares:
                    passed_over += math.prod(box.shape)
                    continue
                elements.skip(passed_over)
                block, passed_over = np.empty(box.shape, first.dtype), 0
                elements.read_into(block.reshape(-1))
                for (in_block, in_out), out in shares:
                    out[index_of(in_out)] = block[index_of(in_block)]
        elements.finish()
        advance(sum(out.nbytes for _, out in job.targets))

    def chunks(self, key: str, max_elements: int) -> Iterator[Chunk]:
        """C order over the tensor is C order within each slice, so each is passed over once."""
        self.check([key])
        boxes = self._boxes(key)
        passes: dict[int, Elements] = {}
        for box in runs(self.infos()[key].shape, max_elements):
            _, region, chunk = self.allocate(key, region_of(box))
            for part, in_part, view in self._shares(key, region, chunk):
                with self.reading(key, part):
                    if part not in passes:
                        passes[part] = self.begin(key, part)
                    values = view if view.flags.c_contiguous else np.empty(view.shape, view.dtype)
                    passes[part].read_into(values.reshape(-1))
                    if values is not view:
                        view[...] = values
                    if tuple(axis.stop for axis in in_part) == boxes[part].shape:
                        passes.pop(part).finish()
            yield box.start, chunk

    def _boxes(self, key: str) -> Sequence[Box]:
        info = self.infos()[key]
        return info.slices or (whole(info.shape),)

    def _shares(self, key: str, region: Region, out: Array) -> Iterator[tuple[int, Region, Array]]:
        """Each piece that a region touches: its number, where in it, and where that goes."""
        if not self.infos()[key].slices:
            if 0 not in shape_of(region):
                yield 0, region, out
            return
        for part, box in enumerate(self._boxes(key)):
            if (shared := overlap(region, box)) is not None:
                yield part, shared[0], out[index_of(shared[1])]
