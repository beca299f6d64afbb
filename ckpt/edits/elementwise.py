"""Tensors computed element by element from those of one source or several."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from ckpt.core.dtypes import Array
from ckpt.core.source import Chunk, Request, Source, TensorInfo
from ckpt.edits.lockstep import ChunksInStep, in_step, recut
from ckpt.edits.view import Edited


class Elementwise(Edited):
    """The tensors that are not computed come from the last of `inputs`."""

    def __init__(self, inputs: Sequence[Source], changed: Mapping[str, TensorInfo]) -> None:
        super().__init__(inputs[-1], changed)
        self.inputs = inputs

    @abstractmethod
    def compute(self, key: str, chunks: ChunksInStep) -> Array:
        """The values, in their final dtype, for a flat chunk from each input.

        They depend on the chunks and that dtype alone, so what is tied in every input stays so.
        """

    def change_of(self, key: str) -> Hashable:
        return self.changed[key], *(ties.get(key, key) for ties in self._other_ties)

    @cached_property
    def _other_ties(self) -> list[Mapping[str, str]]:
        return [source.ties() for source in self.inputs[:-1]]

    def check(self, keys: Sequence[str]) -> None:
        self.inner.check(keys)
        for source in self.inputs[:-1]:
            source.check([key for key in keys if key in self.changed])

    def chunks_of_changed(self, key: str, max_elements: int) -> Iterator[Chunk]:
        for _, chunks in in_step(self.inputs, [key]):
            computed = (self.compute(key, each) for each in chunks)
            yield from recut(computed, self.changed[key], max_elements)

    def fill_changed(self, requests: Sequence[Request]) -> None:
        whole = [each for each in requests if each.out.shape == self.changed[each.key].shape]
        passes = in_step(self.inputs, [each.key for each in whole])
        for (key, chunks), request in zip(passes, whole, strict=True):
            self._put(key, chunks, request.out)
        for key, region, out in requests:
            if out.shape != self.changed[key].shape:
                reads = [source.allocate(key, region) for source in self.inputs]
                for source, read in zip(self.inputs, reads, strict=True):
                    source.fill([read])
                self._put(key, [tuple(read.out.reshape(-1) for read in reads)], out)

    def _put(self, key: str, chunks: Iterable[ChunksInStep], out: Array) -> None:
        flat = out.reshape(-1) if out.flags.c_contiguous else np.empty(out.size, out.dtype)
        at = 0
        for each in chunks:
            flat[at : at + each[0].size] = self.compute(key, each)
            at += each[0].size
        if not out.flags.c_contiguous:
            out[...] = flat.reshape(out.shape)
