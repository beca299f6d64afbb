"""A source whose tensors are those of other sources, under any keys."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from ckpt.core.dtypes import Array
from ckpt.core.geometry import Box
from ckpt.core.source import (
    Advance,
    Chunk,
    Request,
    Source,
    SourceInfo,
    TensorInfo,
    ties_among,
    unobserved,
)

#: The source that has a tensor, and the key that it has there.
Home = tuple[Source, str]
_Read = TypeVar("_Read")


class Composite(Source):
    """Serves a selection, a renaming, a set of shards, or one source with tensors added.

    `homes` names only sources among `inputs`, whose order is the order of their data.
    `base` is the one whose tensors are replaced, where it has a key that is at home elsewhere.
    """

    def __init__(
        self,
        about: SourceInfo,
        inputs: Sequence[Source],
        homes: Mapping[str, Home],
        base: Source | None = None,
    ):
        self.about, self.inputs, self.homes, self.base = about, inputs, homes, base
        listings = {source: source.infos() for source in inputs}
        self._infos: Mapping[str, TensorInfo] = {
            key: listings[source][there] for key, (source, there) in homes.items()
        }

    @classmethod
    def joining(cls, about: SourceInfo, inputs: Sequence[Source]) -> Composite:
        """All the sources' tensors under their own keys. Of two with one key, the later counts."""
        homes = {key: (source, key) for source in inputs for key in source.infos()}
        return cls(about, inputs, homes, inputs[0] if inputs else None)

    def infos(self) -> Mapping[str, TensorInfo]:
        return self._infos

    def order(self) -> list[str]:
        numbers = itertools.count()
        places = {
            source: dict(zip(source.order(), numbers, strict=False)) for source in self.inputs
        }
        place_of = {key: places[source][there] for key, (source, there) in self.homes.items()}
        return sorted(place_of, key=place_of.__getitem__)

    def ties(self) -> Mapping[str, str]:
        inner = {source: source.ties() for source in self.inputs}
        if not any(inner.values()) and len(set(self.homes.values())) == len(self.homes):
            return {}
        return ties_among(
            (key, (source, inner[source].get(there, there)))
            for key, (source, there) in self.homes.items()
        )

    def stored_as(self, key: str) -> tuple[Source, str]:
        if self.base is not None and key in self.base.infos():
            return self.base.stored_as(key)
        source, there = self.homes[key]
        return source.stored_as(there)

    def home(self, key: str) -> tuple[Source, str]:
        source, there = self.homes[key]
        return source.home(there)

    def check(self, keys: Sequence[str]) -> None:
        for source, wanted in self._by_source(keys).items():
            source.check(list(wanted.values()))

    def fill(self, requests: Sequence[Request], advance: Advance = unobserved) -> None:
        for source, wanted in self._by_source(request.key for request in requests).items():
            source.fill([Request(key, *requests[at][1:]) for at, key in wanted.items()], advance)

    def load(self, keys: Sequence[str], advance: Advance = unobserved) -> list[Array]:
        return self._gathered(keys, lambda source, wanted: source.load(wanted, advance))

    def borrow(self, keys: Sequence[str]) -> list[Array]:
        return self._gathered(keys, lambda source, wanted: source.borrow(wanted))

    def chunks(self, key: str, max_elements: int) -> Iterator[Chunk]:
        source, there = self.homes[key]
        return source.chunks(there, max_elements)

    def chunks_of(self, key: str, box: Box, max_elements: int) -> Iterator[Chunk]:
        source, there = self.homes[key]
        return source.chunks_of(there, box, max_elements)

    def checked_boxes(self, key: str) -> Sequence[Box]:
        source, there = self.homes[key]
        return source.checked_boxes(there)

    def mapped(self, keys: Sequence[str]) -> list[Array | None]:
        return self._gathered(keys, lambda source, wanted: source.mapped(wanted))

    def _by_source(self, keys: Iterable[str]) -> dict[Source, dict[int, str]]:
        """For each source: the positions among `keys` that it serves, and its own keys for them."""
        wanted: dict[Source, dict[int, str]] = defaultdict(dict)
        for position, key in enumerate(keys):
            source, there = self.homes[key]
            wanted[source][position] = there
        return wanted

    def _gathered(
        self, keys: Sequence[str], read: Callable[[Source, list[str]], list[_Read]]
    ) -> list[_Read]:
        arrays: dict[int, _Read] = {}
        for source, wanted in self._by_source(keys).items():
            arrays.update(zip(wanted, read(source, list(wanted.values())), strict=True))
        return [arrays[position] for position in range(len(keys))]


def are_equal(one: Home, other: Home) -> bool:
    first, second = (source.infos()[key] for source, key in (one, other))
    if one == other or (first.dtype, first.shape) != (second.dtype, second.shape):
        return one == other
    pairs = zip(*(source.chunks(key, 1 << 20) for source, key in (one, other)), strict=True)
    return all(a.tobytes() == b.tobytes() for (_, a), (_, b) in pairs)
