"""`Outline`: what a checkpoint is to hold, where no one process has the values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ckpt.core.source import Advance, Request, Source, SourceInfo, TensorInfo, unobserved
from ckpt.core.tree.value import Tree


class Outline(Source):
    """A destination checks an outline as it does any source, since no check reads a value."""

    def __init__(
        self,
        infos: Mapping[str, TensorInfo],
        metadata: Mapping[str, str] | None = None,
        tree: Tree | None = None,
        ties: Mapping[str, str] | None = None,
    ) -> None:
        self.about = SourceInfo("the tensors", "memory", metadata or {}, tree or Tree())
        self._infos, self._ties = infos, ties or {}

    def infos(self) -> Mapping[str, TensorInfo]:
        return self._infos

    def ties(self) -> Mapping[str, str]:
        return self._ties

    def fill(self, requests: Sequence[Request], advance: Advance = unobserved) -> None:
        raise TypeError("an outline has no values")
