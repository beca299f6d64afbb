"""Tensors computed element by element from those of one source or several."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence

from ckpt.core.computing import engine
from ckpt.core.computing.engine import Kernel
from ckpt.core.geometry import Region
from ckpt.core.source import Chunk, Request, Source
from ckpt.edits.view import Edited


class Elementwise(Edited):
    """The engine gives each changed tensor's kernel the same elements of all the `operands`."""

    @property
    def operands(self) -> Sequence[Source]:
        return [self.inner]

    @abstractmethod
    def kernel(self, key: str, region: Region) -> Kernel:
        """What computes a region that is not empty. Small tensors with equal ones go together."""

    def chunks_of_changed(self, key: str, max_elements: int) -> Iterator[Chunk]:
        return engine.chunks(self.operands, key, self.kernel, self.changed[key], max_elements)

    def fill_changed(self, requests: Sequence[Request]) -> None:
        engine.fill(self.operands, requests, self.kernel)
