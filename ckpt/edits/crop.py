"""Boxes of a source's tensors, seen as tensors of their own: one worker's share."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from ckpt.core.geometry import Box, Region, index_of, moved, overlap, region_of, runs, whole
from ckpt.core.source import Advance, Chunk, Request, Source, TensorInfo, unobserved
from ckpt.storage.extent_reader import RawSource
from ckpt.storage.read_plan import Piece


class Windows(Source):
    """`windows` gives each new name a key and a box of it. A whole tensor keeps its slices."""

    def __init__(self, inner: Source, windows: Mapping[str, tuple[str, Box]]) -> None:
        self.about = inner.about
        self._inner, self._windows = inner, windows
        self._infos = {}
        for name, (key, box) in windows.items():
            info = self._full(key)
            self._infos[name] = (
                info if box.shape == info.shape else TensorInfo(info.dtype, box.shape)
            )

    def infos(self) -> Mapping[str, TensorInfo]:
        return self._infos

    def fill(self, requests: Sequence[Request], advance: Advance = unobserved) -> None:
        inner = []
        for name, region, out in requests:
            key, box = self._windows[name]
            inner.append(Request(key, _shifted(region, box), out))
        self._inner.fill(inner, advance)

    def chunks(self, key: str, max_elements: int) -> Iterator[Chunk]:
        """A checksum needs its whole piece, so a verified window comes in the pieces' order.

        That is not C order, so only a caller that places each chunk by its start may take them.
        """
        stored, box = self._windows[key]
        if box.shape == self._full(stored).shape:
            return self._inner.chunks(stored, max_elements)
        if not self.about.checksummed:
            return super().chunks(key, max_elements)
        if isinstance(self._inner, RawSource) and self._infos[key].dtype.is_numeric:
            return _cropped(_pieces_under(self._inner, stored, box, max_elements), box)
        return _cropped(self._inner.chunks(stored, max_elements), box)

    def _full(self, key: str) -> TensorInfo:
        info = self._inner.info(key)
        assert info is not None
        return info


def _shifted(region: Region, box: Box) -> Region:
    pairs = zip(region, box.start, strict=True)
    return tuple(range(axis.start + at, axis.stop + at, axis.step) for axis, at in pairs)


def _pieces_under(source: RawSource, key: str, box: Box, max_elements: int) -> Iterator[Chunk]:
    """One verified pass over each stored slice that the box touches."""
    info, region = source.info(key), region_of(box)
    assert info is not None
    nowhere = np.broadcast_to(np.empty((), info.dtype.dtype), box.shape)
    source.jobs([Request(key, region, nowhere)])  # planning the read raises for a gap
    for stored in info.slices or [whole(info.shape)]:
        if overlap(region, stored) is None:
            continue
        running: dict[Piece, tuple[int, int]] = {}
        for run in runs(stored.shape, max_elements):
            run = moved(run, stored.start)
            request = source.allocate(key, region_of(run))
            source.fetch(source.jobs([request]), running=running)
            yield run.start, request.out


def _cropped(chunks: Iterable[Chunk], box: Box) -> Iterator[Chunk]:
    for start, array in chunks:
        if (shared := overlap(region_of(box), Box(start, array.shape))) is not None:
            yield tuple(map(operator.attrgetter("start"), shared[1])), array[index_of(shared[0])]
