"""Edits of the keys alone."""

from __future__ import annotations

from collections.abc import Mapping

from ckpt.core.selection import Patterns, select
from ckpt.core.source import Source, TensorInfo
from ckpt.edits.view import View


class _Selected(View):
    def __init__(self, inner: Source, keys: list[str]) -> None:
        super().__init__(inner)
        infos = inner.infos()
        self._infos = {key: infos[key] for key in keys}

    def infos(self) -> Mapping[str, TensorInfo]:
        return self._infos

    def order(self) -> list[str]:
        return [key for key in self.inner.order() if key in self._infos]


def selected(source: Source, include: Patterns, exclude: Patterns) -> Source:
    if include is None and exclude is None:
        return source
    return _Selected(source, select(source.infos(), include, exclude, source.name))
