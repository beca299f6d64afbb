"""Writing one file so that it appears whole or not at all."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ckpt.errors import AlreadyExistsError, Error, FailedPreconditionError
from ckpt.fs.contract import WriteOptions
from ckpt.fs.location import Location, NewFile
from ckpt.storage.commit.temp_files import sweep
from ckpt.storage.options import SaveOptions


@contextmanager
def new_file(
    target: Location, options: SaveOptions, size_hint: int | None = None
) -> Iterator[NewFile]:
    """A file that takes the target's place on a clean exit, and leaves nothing otherwise."""
    prepare(target, options)
    exclusive = not options.overwrite
    with target.create(WriteOptions(size_hint, options.durable, exclusive), gather=True) as file:
        yield file


def prepare(target: Location, options: SaveOptions) -> None:
    """Refuse a target that is taken before any work is done, and make its folder ready."""
    check_replaceable(target, options)
    # An object store shows nothing of an unfinished upload, so it has no litter.
    if target.fs.capabilities.directories:
        target.parent.make_dirs(durable=options.durable)
        with suppress(Error):  # a folder may allow writing but not listing
            sweep(target.parent, None if options.tidy else ())


def check_replaceable(
    file: Location, options: SaveOptions, known_as: Location | None = None
) -> None:
    directories = file.fs.capabilities.directories
    found = file.find() if directories or not options.overwrite else None
    if found and found.is_dir and directories:
        raise FailedPreconditionError(f"{file} is a folder; name a file inside it")
    if found and not options.overwrite:
        raise taken(known_as or file)


def taken(target: Location) -> AlreadyExistsError:
    return AlreadyExistsError(
        f"{target} already exists; replace it with overwrite=True (--force), or choose another name"
    )
