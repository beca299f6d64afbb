"""The directory checks of the contract, made once here for every backend."""

from __future__ import annotations

from contextlib import suppress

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


def free_or_taken(place: Location) -> Stat | None:
    """What is at a place about to be filled, whose parent must be fit to hold it."""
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
    found = None
    # S3 says "forbidden" for a missing key to those who may write but not list.
    with suppress(*[errors.PermissionDeniedError] * overwrite):
        found = free_or_taken(place)
    if found and found.is_dir:
        raise errors.FailedPreconditionError(f"{place} is a folder; name a file")
    if found and not overwrite:
        raise errors.AlreadyExistsError(f"{place} already exists; delete it, or ask to overwrite")
    return found


def transfer(source: Location, target: Location, *, overwrite: bool) -> None:
    """Check a copy or a rename."""
    found = existing_file(source)
    replaced = target_file(target, overwrite=overwrite)
    # Two clients can reach one file, and then only its description shows that it is one.
    alike = source.name == target.name and not source.same_store(target)
    # A link moved onto the file that it leads to would take the file's place.
    if source == target or (found == replaced and (alike or source.is_link())):
        raise errors.FailedPreconditionError(f"{source} and {target} are the same file")
