"""`ModelFolder`: all the files of a model. Each belongs to a part, or is carried as it is."""

from __future__ import annotations

import posixpath
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence, Set
from typing import Any, ClassVar, NamedTuple

from ckpt.caching import cached_property
from ckpt.core.source import Source
from ckpt.formats import registry
from ckpt.formats.driver import Driver
from ckpt.formats.finding.locate import files_of
from ckpt.formats.finding.naming import MODEL_FILES
from ckpt.formats.finding.parts import Kind, Part, Parts, is_step
from ckpt.formats.origins import origins_of
from ckpt.fs.location import Location
from ckpt.fs.operations.compare import same_content
from ckpt.fs.operations.trees import entries_below
from ckpt.storage.options import SaveOptions

BROKEN_LINK = "a broken link"


class ModelFolder:
    """Names are relative to the folder. Hidden files, such as `.git`, are no part of a model."""

    def __init__(self, parts: Parts) -> None:
        self.parts, self.folder = parts, parts.folder

    def files_of(self, part: Part) -> list[str]:
        is_claimed = self.parts.format and part == self.parts.model
        files = files_of(self.folder if is_claimed else self.folder / part.manifest)
        return [posixpath.relpath(file.path, self.folder.path) for file in files]

    @property
    def carried(self) -> Set[str]:
        """The files that belong to no part, in the order of the listing."""
        return self._sorted_out[0]

    @property
    def outside(self) -> Mapping[str, str]:
        """What lies in the folder and yet is not of this model, each with the reason."""
        return self._sorted_out[1]

    def subfolders(self) -> set[str]:
        """The subfolders that the library loads from. They count even if they are links."""
        return {part.subfolder for part in self.parts.all}

    def is_hidden(self, name: str) -> bool:
        return posixpath.basename(name).startswith(".")

    def is_needed(self, name: str) -> bool:
        """Whether the library would load a file of this name."""
        return self.holds_tensors(name) or name.endswith((".json", ".model", ".txt", ".jinja"))

    def is_state(self, name: str) -> bool:
        """Whether a carried file serves only to resume the training."""
        return False

    def is_copy(self, name: str) -> bool:
        """Whether a carried file holds the model once more, as for another framework."""
        return False

    def holds_tensors(self, name: str) -> bool:
        """Whether its name gives a carried file away as a checkpoint that opens by itself."""
        name = posixpath.basename(name)
        is_named = registry.by_suffix(name) or name.endswith((".onnx", ".gguf", ".tflite"))
        return bool(is_named or name in MODEL_FILES)

    def is_same(self, name: str, other: ModelFolder, ignored: Collection[str]) -> bool:
        """Whether a carried file means the same in both. A config's `ignored` fields may differ."""
        return same_content(self.folder / name, other.folder / name)

    def check(self, name: str) -> bool:
        """Raise `DataLossError` if a carried file is damaged. False if nothing could show that."""
        return False

    @cached_property
    def _sorted_out(self) -> tuple[Set[str], dict[str, str]]:
        outside = {}
        needed = {self.folder / name for name in self.subfolders()}

        def enters(place: Location) -> bool:
            name = posixpath.relpath(place.path or ".", self.folder.path or ".")
            if place in needed or self.is_hidden(name):
                return place in needed
            if is_step(name) or place.is_link():
                outside[name] = "another step" if is_step(name) else "a link to a folder"
            return name not in outside

        owned = {name for part in self.parts.all for name in self.files_of(part)}
        carried = []
        for name, stat in entries_below(self.folder, enters).items():
            if stat.is_dir or name in owned or self.is_hidden(name):
                continue
            if stat.size or (self.folder / name).exists():
                carried.append(name)
            else:
                outside[name] = BROKEN_LINK
        return dict.fromkeys(carried).keys(), outside


class Placement(NamedTuple):
    """Where and how a part is written."""

    name: str
    format: Driver
    options: SaveOptions
    #: The name that its library will look for.
    manifest: str


class Edit(NamedTuple):
    """A part's new tensors, and those that its folder has now."""

    new: Source
    old: Source
    #: The keys that may come, go or change their shape: the caller vouches for the other files.
    meant: Set[str]
    #: The fields to set in its config.
    settings: Mapping[str, Any]

    @property
    def dequantizes(self) -> bool:
        return origins_of(self.old)[0].options.dequantize


class WritableFolder(ModelFolder, ABC):
    """A kind of folder that ckpt can write with other weights."""

    #: What messages call such a folder.
    kind: ClassVar[str]
    #: The formats that its library loads weights from, the usual one first.
    formats: ClassVar[tuple[Driver, ...]]

    @abstractmethod
    def place(
        self, part: Part, size: int, format: Driver | None, options: SaveOptions, in_place: bool
    ) -> Placement: ...

    @abstractmethod
    def manifests(self, part: Part) -> Sequence[str]:
        """The names that make a library load the part, in the order in which they may appear."""

    @abstractmethod
    def replaced(self, part: Part, manifest: str, folder: Location) -> list[str]:
        """The files in any such folder that go when the part gets this manifest there."""

    @abstractmethod
    def rewritten(self, part: Part, edit: Edit) -> Mapping[str, bytes | None]:
        """The carried files that change with a part, or go. Raises if they cannot fit it."""

    @abstractmethod
    def as_weights(self, part: Part, edit: Edit) -> Source:
        """The new tensors as the library wants them stored."""

    def rivals(self, part: Part, manifest: str) -> list[str]:
        """The carried files that could clash with the part, once it has this manifest."""
        return []

    def config_name(self, part: Part) -> str:
        """The carried file that describes a part, if there is such a thing."""
        return ""

    def refuse_mixture(self, folder: Location, copied: Mapping[str, Location]) -> None:
        """Raise if a file that stays in `folder` would be loaded in place of one that is copied."""
        return


def only_part(folder: Location, manifest: str) -> Parts:
    model = Part("model", Kind.COMPONENT, manifest)
    return Parts(folder, [model], model)
