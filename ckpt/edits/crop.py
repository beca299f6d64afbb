"""Boxes of a source's tensors, seen as tensors of their own: one worker's share."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from ckpt.core.geometry import Box, shifted
from ckpt.core.source import Advance, Chunk, Request, Source, TensorInfo, unobserved


class Windows(Source):
    """`windows` gives each new name a key and a box of it. A whole tensor keeps its slices."""

    def __init__(self, inner: Source, windows: Mapping[str, tuple[str, Box]]) -> None:
        self.about = inner.about
        self._inner, self._windows = inner, windows
        self._infos = {}
        for name, (key, box) in windows.items():
            info = self._full(key)
            cropped = TensorInfo(info.dtype, box.shape, unreadable=info.unreadable)
            self._infos[name] = info if box.shape == info.shape else cropped

    def infos(self) -> Mapping[str, TensorInfo]:
        return self._infos

    def fill(self, requests: Sequence[Request], advance: Advance = unobserved) -> None:
        inner = []
        for name, region, out in requests:
            key, box = self._windows[name]
            inner.append(Request(key, shifted(region, box.start), out))
        self._inner.fill(inner, advance)

    def chunks(self, key: str, max_elements: int) -> Iterator[Chunk]:
        return self._inner.chunks_of(*self._windows[key], max_elements)

    def _full(self, key: str) -> TensorInfo:
        info = self._inner.info(key)
        assert info is not None
        return info
