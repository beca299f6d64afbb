"""The base of every lazy edit."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ckpt.core.composite import Composite, Home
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


class View(Source):
    """Another source, unchanged. An edit overrides each read that it changes, as `Edited` does."""

    def __init__(self, inner: Source, about: SourceInfo | None = None) -> None:
        self.inner, self.inputs, self.about = inner, [inner], about or inner.about

    def infos(self) -> Mapping[str, TensorInfo]:
        return self.inner.infos()

    def order(self) -> list[str]:
        return self.inner.order()

    def ties(self) -> Mapping[str, str]:
        return self.inner.ties()

    def stored_as(self, key: str) -> tuple[Source, str]:
        return self.inner.stored_as(key)

    def home(self, key: str) -> tuple[Source, str]:
        return self.inner.home(key)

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

    def chunks_of(self, key: str, box: Box, max_elements: int) -> Iterator[Chunk]:
        return self.inner.chunks_of(key, box, max_elements)

    def checked_boxes(self, key: str) -> Sequence[Box]:
        return self.inner.checked_boxes(key)

    def mapped(self, keys: Sequence[str]) -> list[Array | None]:
        return self.inner.mapped(keys)


class Resliced(View):
    """The same tensors, described as stored in other slices."""

    def __init__(self, inner: Source, slices: Mapping[str, tuple[Box, ...]]) -> None:
        super().__init__(inner)
        self._infos = dict(inner.infos())
        for key, boxes in slices.items():
            self._infos[key] = replace(self._infos[key], slices=boxes)

    def infos(self) -> Mapping[str, TensorInfo]:
        return self._infos


class Edited(View):
    """Makes some tensors anew and passes the others through. Subclasses make the new ones."""

    def __init__(self, inner: Source, changed: Mapping[str, TensorInfo]) -> None:
        super().__init__(inner)
        self.changed = changed
        self._infos = {**inner.infos(), **changed}

    @abstractmethod
    def fill_changed(self, requests: Sequence[Request]) -> None: ...

    @abstractmethod
    def chunks_of_changed(self, key: str, max_elements: int) -> Iterator[Chunk]: ...

    def infos(self) -> Mapping[str, TensorInfo]:
        return self._infos

    def home(self, key: str) -> tuple[Source, str]:
        return (self, key) if key in self.changed else self.inner.home(key)

    def unrounded(self) -> Source | None:
        """This view in float32, if it computes values that it then rounds to a narrower type."""
        return None

    def change_of(self, key: str) -> Hashable:
        """What is done to a changed tensor. Tied tensors stay tied if it is equal for them."""
        return key

    def ties(self) -> Mapping[str, str]:
        inner = self.inner.ties()
        return ties_among(
            (key, (inner.get(key, key), self.change_of(key) if key in self.changed else None))
            for key in (self._infos if inner else ())
        )

    def fill(self, requests: Sequence[Request], advance: Advance = unobserved) -> None:
        self.inner.fill([each for each in requests if each.key not in self.changed], advance)
        if own := [each for each in requests if each.key in self.changed]:
            self.fill_changed(own)
            advance(sum(each.out.nbytes for each in own))

    def load(self, keys: Sequence[str], advance: Advance = unobserved) -> list[Array]:
        return self._merged(keys, self.inner.load(self._unchanged(keys), advance), advance)

    def borrow(self, keys: Sequence[str]) -> list[Array]:
        return self._merged(keys, self.inner.borrow(self._unchanged(keys)), unobserved)

    def chunks(self, key: str, max_elements: int) -> Iterator[Chunk]:
        if key in self.changed:
            return self.chunks_of_changed(key, max_elements)
        return self.inner.chunks(key, max_elements)

    def chunks_of(self, key: str, box: Box, max_elements: int) -> Iterator[Chunk]:
        if key in self.changed:
            return Source.chunks_of(self, key, box, max_elements)
        return self.inner.chunks_of(key, box, max_elements)

    def checked_boxes(self, key: str) -> Sequence[Box]:
        if key in self.changed:
            return Source.checked_boxes(self, key)
        return self.inner.checked_boxes(key)

    def mapped(self, keys: Sequence[str]) -> list[Array | None]:
        views = iter(self.inner.mapped(self._unchanged(keys)))
        return [None if key in self.changed else next(views) for key in keys]

    def _unchanged(self, keys: Sequence[str]) -> list[str]:
        return [key for key in keys if key not in self.changed]

    def _merged(self, keys: Sequence[str], unchanged: list[Array], advance: Advance) -> list[Array]:
        new = iter(Source.load(self, [key for key in keys if key in self.changed], advance))
        old = iter(unchanged)
        return [next(new if key in self.changed else old) for key in keys]


def unrounded(source: Source, keys: Iterable[str]) -> Source:
    """With these tensors as they were before an edit rounded them, to be rounded only once."""
    homes = {key: source.home(key) for key in keys}
    edits = {home for home, _ in homes.values() if isinstance(home, Edited)}
    wider: dict[Source, Source] = {edit: wide for edit in edits if (wide := edit.unrounded())}
    moved = {key: (wider[home], there) for key, (home, there) in homes.items() if home in wider}
    return _Unrounded(source, moved) if moved else source


class _Unrounded(Composite):
    def __init__(self, source: Source, moved: Mapping[str, Home]) -> None:
        inputs = [source, *dict.fromkeys(wide for wide, _ in moved.values())]
        super().__init__(
            source.about, inputs, {key: (source, key) for key in source.infos()} | {**moved}
        )
        self._moved = list(moved)

    def __reduce__(self) -> tuple[Any, ...]:
        """The edits may lie inside a format's reader, which another process opens afresh."""
        return unrounded, (self.inputs[0], self._moved)
