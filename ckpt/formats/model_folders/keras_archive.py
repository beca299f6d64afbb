"""The members of a `.keras` archive: its weights, its config, and assets such as vocabularies."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import closing

from ckpt.errors import DataLossError
from ckpt.formats.common.json_files import read_json
from ckpt.formats.finding.parts import CONFIG, Part
from ckpt.formats.model_folders.folder import ModelFolder, only_part
from ckpt.formats.model_folders.hugging_face_config import without_fields
from ckpt.fs.location import Location
from ckpt.fs.resolving.resolve import inside_archive
from ckpt.storage.versioned_files import FileSet, VersionedFile
from ckpt.storage.zip import match_crcs, read_directory

#: What differs between two saves of one model: the date, and addresses in the saving process.
_INCIDENTAL = ("date_saved", "keras_version", "shared_object_id")


class KerasArchive(ModelFolder):
    def __init__(self, archive: Location) -> None:
        super().__init__(only_part(inside_archive(archive, "zip"), "model.weights.h5"))
        self._archive = archive

    def files_of(self, part: Part) -> list[str]:
        return [part.manifest]

    def is_same(self, name: str, other: ModelFolder, ignored: Collection[str]) -> bool:
        if name not in (CONFIG, "metadata.json"):
            return super().is_same(name, other, ignored)
        ours, theirs = (
            without_fields(read_json(each.folder / name), [*ignored, *_INCIDENTAL])
            for each in (self, other)
        )
        return bool(ours == theirs)

    def check(self, name: str) -> bool:
        with closing(VersionedFile(self._archive)) as file:
            members = [each for each in read_directory(file).members if each.name == name]
            if not match_crcs(FileSet(file), members):
                raise DataLossError(f"{self._archive}: the checksum of its {name} does not match")
        return True
