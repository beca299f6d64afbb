"""The members of a `.keras` archive: its weights, its config, and assets such as vocabularies."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Collection

from ckpt.formats.finding.naming import CONFIG
from ckpt.formats.finding.parts import Part
from ckpt.formats.keras.reader import Archived
from ckpt.formats.model_folders.folder import ModelFolder, only_part
from ckpt.formats.model_folders.hugging_face_config import without_fields
from ckpt.fs.location import Location
from ckpt.fs.resolving.resolve import inside_archive

#: What differs between two saves of one model: the date, and addresses in the saving process.
_INCIDENTAL = ("date_saved", "keras_version", "shared_object_id")


class KerasArchive(ModelFolder):
    def __init__(self, file: Location, archive: Archived) -> None:
        super().__init__(only_part(inside_archive(file, "zip"), archive.weights.name))
        self._archive, self._members = archive, defaultdict(list)
        for member in archive.members:  # a zip may have a name twice
            self._members[member.name].append(member)

    def files_of(self, part: Part) -> list[str]:
        return [part.manifest]

    def is_same(self, name: str, other: ModelFolder, ignored: Collection[str]) -> bool:
        if name not in (CONFIG, "metadata.json") or not isinstance(other, KerasArchive):
            return super().is_same(name, other, ignored)
        ours, theirs = (
            without_fields(each._archive.settings(name), [*ignored, *_INCIDENTAL])
            for each in (self, other)
        )
        return bool(ours == theirs)

    def check(self, name: str) -> bool:
        """Reading a member to its end checks its CRC."""
        for member in self._members[name]:
            deque(self._archive.content(member), maxlen=0)
        return True
