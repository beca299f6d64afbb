"""Whether a path is a file, a folder or free, checked here so that every backend refuses alike."""

from __future__ import annotations

from ckpt import errors
from ckpt.fs.contract import Stat
from ckpt.fs.location import Location


def existing(place: Location) -> Stat:
    try:
        return place.stat()
    except errors.PathNotFoundError:
        place.parent.require_no_file()
        raise


def existing_file(place: Location) -> Stat:
    found = existing(place)
    if found.is_dir:
        raise errors.FailedPreconditionError(f"{place} is a folder, not a file")
    return found


def existing_folder(place: Location) -> None:
    if not existing(place).is_dir:
        raise errors.FailedPreconditionError(f"{place} is a file, not a folder")


def before_creating(place: Location) -> Stat | None:
    """What is at `place`, if anything. Raises if it is free but nothing could be created there."""
    found = place.find()
    if found is None:
        place.parent.require_no_file()
        if place.fs.capabilities.directories and not place.parent.exists():
            raise errors.PathNotFoundError(
                f"{place}: the folder {place.parent} does not exist; create it first"
            )
    return found


def target_file(place: Location, *, overwrite: bool = True) -> Stat | None:
    """The file that a write to `place` would replace."""
    try:
        found = before_creating(place)
    except errors.PermissionDeniedError:
        # S3 says "forbidden" for a missing key to those who may write but not list.
        if not overwrite:
            raise
        found = None
    if found and found.is_dir:
        raise errors.FailedPreconditionError(f"{place} is a folder; name a file")
    if found and not overwrite:
        raise errors.AlreadyExistsError(f"{place} already exists; delete it, or ask to overwrite")
    return found


def transfer(source: Location, target: Location, *, overwrite: bool) -> None:
    """Check a copy or a rename."""
    found = existing_file(source)
    replaced = target_file(target, overwrite=overwrite)
    # Two clients can reach one file. Then only an equal name and `Stat` show that it is the same.
    alike = source.name == target.name and not source.same_store(target)
    # A link moved onto the file that it leads to would take the file's place.
    if source == target or (found == replaced and (alike or source.is_link())):
        raise errors.FailedPreconditionError(f"{source} and {target} are the same file")
