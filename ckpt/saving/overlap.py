"""A source and a destination of which one lies in the other, as an Orbax item does in its step."""

from __future__ import annotations

from contextlib import closing

from ckpt.core.source import Source
from ckpt.errors import InvalidArgumentError
from ckpt.formats import registry
from ckpt.formats.driver import Driver, Feature
from ckpt.formats.finding.joined import joined_under
from ckpt.formats.origins import Origin, origins_of
from ckpt.formats.trainers import TRAINERS
from ckpt.fs.location import Location
from ckpt.fs.resolving.resolve import canonical
from ckpt.saving.folder_write import occupant_of, real_folder
from ckpt.storage.versioned_files import VersionedFile


def refuse_overlap(place: Location, format: Driver, source: Source) -> None:
    """A checkpoint is not replaced by a part of itself, and a part not by the whole."""
    is_folder, origins = format.can(Feature.FOLDER), origins_of(source)
    if is_folder and any(_is_part_of(origin, place, format) for origin in origins):
        raise InvalidArgumentError(
            f"{place} holds the source {source.name}, and would lose all else in it; "
            "give the result another name"
        )
    real = real_folder(place) if is_folder else canonical(place)
    if (is_folder and real in _parts_of(source)) or any(_has_files_at(o, real) for o in origins):
        raise InvalidArgumentError(
            f"{place} is a part of the source {source.name}, which would lose it; "
            "name just that part as the source, or give the result another name"
        )


def _is_part_of(origin: Origin, folder: Location, format: Driver) -> bool:
    name = _name_in(real_folder(folder), canonical(origin.location))
    files = occupant_of(folder, format, overwrite=True).files if name else []
    is_whole = files[:1] == [name] and origin.format == format.name
    return name in files and not is_whole


def _parts_of(source: Source) -> list[Location]:
    joined = joined_under(source)
    return [real_folder(joined.parts.folder / p.manifest) for p in joined.sources] if joined else []


def _has_files_at(origin: Origin, place: Location) -> bool:
    if not _name_in((manifest := canonical(origin.location)).parent, place):
        return False
    driver = registry.named(origin.format)
    if not (driver.can(Feature.FOLDER) or driver in TRAINERS):
        return False
    with closing(VersionedFile(manifest)) as opened:
        return any(file == place or _name_in(place, file) for file in driver.files(opened))


def _name_in(folder: Location, file: Location) -> str | None:
    """The path from the folder down to the file, if it lies there."""
    start = f"{folder.path.rstrip('/')}/"
    is_inside = folder.same_store(file) and file.path.startswith(start)
    return file.path.removeprefix(start) if is_inside else None
