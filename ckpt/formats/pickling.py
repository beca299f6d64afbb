"""Sending an open checkpoint to another process: its edits and where its files are, no tensors."""

from __future__ import annotations

import io
import pickle
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ckpt.core.source import Source, SourceInfo, TensorInfo
from ckpt.edits.settled import oldest_first
from ckpt.edits.view import View
from ckpt.formats import registry
from ckpt.formats.origins import Origin


class _Recipe(NamedTuple):
    about: SourceInfo
    #: The pickled views, which refer to the origins by number.
    views: bytes
    origins: Sequence[Origin]
    #: Whether a pickle holds the credentials of the origins.
    entrusted: bool = False


class Shipped(View):
    """A source that pickles. A copy opens the files on first use, and only if they are the same.

    Not sooner, since an error while unpickling breaks a whole process pool, and Dask's scheduler,
    which unpickles every task, need not reach the storage.
    """

    def __init__(self, recipe: _Recipe, opened: Source | None = None) -> None:
        self.about = recipe.about
        self._recipe, self._opened, self._opening = recipe, opened, threading.Lock()

    @classmethod
    def of(cls, source: Source) -> Shipped:
        if isinstance(source, Shipped):
            return source
        pickler = _Pickler(views := io.BytesIO())
        pickler.dump([*oldest_first(source), source])
        return cls(_Recipe(source.about, views.getvalue(), pickler.origins), source)

    @classmethod
    def for_workers(cls, source: Source) -> Shipped:
        """`of`, for ckpt's own tasks, which take the credentials along."""
        shipped = cls.of(source)
        return cls(shipped._recipe._replace(entrusted=True), shipped.inner)

    def __reduce__(self) -> tuple[Any, ...]:
        recipe = self._recipe
        if recipe.entrusted:
            origins = [replace(each, location=each.location.entrusted()) for each in recipe.origins]
            recipe = recipe._replace(origins=origins)
        return Shipped, (recipe,)

    def unverified(self) -> Shipped:
        """The same tensors, of which a read fetches only what it needs."""
        origins = [
            replace(origin, options=replace(origin.options, verify=False))
            for origin in self._recipe.origins
        ]
        about = replace(self.about, checksummed=False)
        return Shipped(self._recipe._replace(about=about, origins=origins))

    @property
    def inner(self) -> Source:  # type: ignore[override]
        with self._opening:
            if self._opened is None:
                unpickler = _Unpickler(io.BytesIO(self._recipe.views))
                unpickler.sources = [
                    origin.reopen(registry.named(origin.format)) for origin in self._recipe.origins
                ]
                self._opened = unpickler.load()[-1]
            return self._opened

    @property
    def inputs(self) -> Sequence[Source]:  # type: ignore[override]
        return [self.inner]

    def info(self, key: str) -> TensorInfo | None:
        return self.inner.info(key)

    def close(self) -> None:
        if self._opened is not None:
            self._opened.close()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.origins: list[Origin] = []

    def persistent_id(self, value: object) -> int | None:
        while type(value) is Shipped:
            value = value.inner
        if not isinstance(value, Source) or not isinstance(origin := value.origin, Origin):
            return None
        if origin not in self.origins:
            self.origins.append(origin)
        return self.origins.index(origin)

    def reducer_override(self, value: object) -> Any:
        return (_same, (value.inner,)) if isinstance(value, Shipped) else NotImplemented


class _Unpickler(pickle.Unpickler):
    sources: list[Source]

    def persistent_load(self, number: int) -> Source:
        return self.sources[number]


def _same(source: Source) -> Source:
    return source
