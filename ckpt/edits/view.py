"""The base of every lazy edit."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from ckpt.core.dtypes import Array
from ckpt.core.source import Advance, Chunk, Request, Source, TensorInfo, unobserved


class View(Source):
    """Another source, unchanged. An edit overrides what it changes."""

    def __init__(self, inner: Source) -> None:
        self.inner = inner
        self.name, self.format, self.checksummed = inner.name, inner.format, inner.checksummed
        self.metadata, self.structure = inner.metadata, inner.structure

    def infos(self) -> Mapping[str, TensorInfo]:
        return self.inner.infos()

    def order(self) -> list[str]:
        return self.inner.order()

    def check(self, keys: Sequence[str]) -> None:
        self.inner.check(keys)

    def fill(self, requests: Sequence[Request], advance: Advance = unobserved) -> None:
        self.inner.fill(requests, advance)

    def load(self, keys: Sequence[str], advance: Advance = unobserved) -> list[Array]:
        return self.inner.load(keys, advance)

    def borrow(self, keys: Sequence[str]) -> list[Array]:
        return self.inner.borrow(keys)

    def chunks(self, key: str, max_elements: int) -> Iterator[Chunk]:
        return self.inner.chunks(key, max_elements)

    def map(self, key: str) -> Array | None:
        return self.inner.map(key)

    def close(self) -> None:
        self.inner.close()
