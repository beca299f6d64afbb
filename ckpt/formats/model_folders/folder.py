"""`ModelFolder`: what it takes to write a folder like one that exists, with other weights."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import ClassVar

from ckpt.core.source import Source
from ckpt.formats.driver import Driver
from ckpt.formats.origins import Origin
from ckpt.fs.location import Location
from ckpt.storage.options import SaveOptions


class ModelFolder(ABC):
    """A kind of model folder. Names are relative to it, and hidden files are no part of it."""

    #: What messages call such a folder.
    kind: ClassVar[str]
    #: The formats that its library loads weights from, the usual one first.
    formats: ClassVar[tuple[Driver, ...]]
    #: The files that make such a folder load, in the order in which they may appear.
    manifests: ClassVar[tuple[str, ...]]
    #: The subfolders that hold nothing but parts of the model.
    subfolders: ClassVar[tuple[str, ...]]

    def __init__(self, folder: Location, weights: Origin) -> None:
        self.folder, self.weights = folder, weights

    @abstractmethod
    def weights_name(self, format: Driver) -> str: ...

    @abstractmethod
    def companions(self) -> list[str]:
        """The files that go along with the weights."""

    @abstractmethod
    def is_weights(self, name: str) -> bool:
        """Whether a file of this name, in any such folder, holds or lists its weights."""

    @abstractmethod
    def is_part(self, name: str) -> bool:
        """Whether its library would take a file of this name for another part of the model."""

    @abstractmethod
    def review(self, source: Source) -> None:
        """Raise or warn if the other files do not fit these weights."""

    @abstractmethod
    def as_weights(self, source: Source) -> Source:
        """The source as its library wants it stored."""

    def rewritten(self, source: Source) -> dict[str, bytes]:
        """The companions that change with these weights."""
        return {}

    def save_options(self, format: Driver, asked: SaveOptions) -> SaveOptions:
        return asked
