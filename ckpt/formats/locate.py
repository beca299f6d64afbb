"""From whatever path a user gives to the checkpoint that it means."""

from __future__ import annotations

from contextlib import ExitStack, closing, suppress
from typing import NamedTuple

from ckpt.core.keys import some
from ckpt.core.source import Source
from ckpt.errors import (
    AbortedError,
    DataLossError,
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    PathNotFoundError,
    PermissionDeniedError,
    UnimplementedError,
)
from ckpt.formats import folders, registry
from ckpt.formats.builtin import BUNDLE, V1
from ckpt.formats.bundle.file_names import index_file, prefix_of
from ckpt.formats.driver import Driver
from ckpt.formats.folders import is_file, is_prefix
from ckpt.formats.identify import Redirect, identify
from ckpt.formats.origins import open_with
from ckpt.formats.probe import LIST_ENDING, Probe
from ckpt.formats.unsupported import ORBAX, ORBAX_FILES
from ckpt.fs.location import Location
from ckpt.storage.options import ReadOptions
from ckpt.storage.versioned_files import VersionedFile
from ckpt.tensorflow.state_file import STATE_FILE, locate, read_state

_SAVED_MODEL_FILES = {"saved_model.pb", "saved_model.pbtxt"}

#: What trying a path as a prefix may raise when it is none. `_find` tells those from real failures.
_NOT_A_PREFIX = (
    PathNotFoundError,
    FailedPreconditionError,
    InvalidArgumentError,
    PermissionDeniedError,
)
_MOST_HOPS = 16  # through folders, state files and archives, which may form a loop
_ATTEMPTS = 3


class _Found(NamedTuple):
    driver: Driver
    #: Already open, so that the file which is read is the one that was identified.
    manifest: VersionedFile


def open_source(
    location: Location, *, verify: bool = True, salvage: bool = False, format: str | None = None
) -> Source:
    """Open a checkpoint of any format. `salvage` skips damaged parts, listing them in `faults`."""
    options = ReadOptions(verify, salvage)
    search = _Search(None if format is None else registry.named(format))
    if search.takes_prefix(location):  # the usual case, in the fewest requests
        with suppress(*_NOT_A_PREFIX):
            return open_with(*_bundle_at(location), options)
    for _ in range(_ATTEMPTS - 1):  # a writer may retire or replace what is being looked at
        with suppress(PathNotFoundError, AbortedError):
            return search.open(location, options)
    return search.open(location, options)


def files_of(location: Location) -> list[Location]:
    """The files of the checkpoint that a path means, with its manifest last."""
    driver, manifest = _Search().find(location)
    with closing(manifest):
        return [*driver.files(manifest), manifest.location]


def steps_in(folder: Location) -> list[tuple[int, Location]]:
    """The numbered checkpoints of a training folder, oldest first. Anything else has none."""
    if not (stat := folder.find()) or not stat.is_dir:
        return []
    listing = folder.children()
    names = folders.checkpoints_in(folder, listing) or folders.subfolders(folder, listing)
    runs = folders.runs_of(names)
    if len(runs) > 1:  # the state file tells which run is meant
        with closing(_Search().find(folder).manifest) as manifest:
            name = manifest.location.name
        latest = folders.runs_of([prefix_of(name) or name])
        runs = {form: steps for form, steps in runs.items() if form in latest}
    return [(step, folder / name) for steps in runs.values() for step, name in steps]


class _Search:
    """The way from a path to a manifest. With `wanted`, the file's content is not asked."""

    def __init__(self, wanted: Driver | None = None) -> None:
        self._wanted = wanted

    def open(self, location: Location, options: ReadOptions) -> Source:
        driver, manifest = self.find(location)
        if self._wanted and driver is not self._wanted:
            manifest.close()
            raise InvalidArgumentError(
                f"{manifest.location} has the format {driver.name}, not {self._wanted.name}; "
                "drop format="
            )
        return open_with(driver, manifest, options)

    def takes_prefix(self, location: Location) -> bool:
        """False where adding `.index` would ask for another bucket or host."""
        if not location.name or self._wanted not in (None, BUNDLE):
            return False
        if location.root and "/" not in location.path.strip("/"):
            stat = location.find()
            return not (stat and stat.is_dir)
        return True

    def find(self, location: Location, hops: int = 0) -> _Found:
        if hops > _MOST_HOPS:
            raise FailedPreconditionError(f"{location} leads on and on; name the checkpoint itself")
        if self.takes_prefix(location) and is_prefix(location):
            return _bundle_at(location)
        stat = location.find()
        if stat and stat.is_dir:
            return self._in_folder(location, hops + 1)
        if stat and location.name in _SAVED_MODEL_FILES:
            return _in_saved_model(location.parent)
        if (name := prefix_of(location.name)) and self._wanted in (None, BUNDLE, V1):
            return self.find(location.parent / name, hops + 1)
        if stat is None:
            return self._without_a_file(location, hops + 1)
        return self._in_file(location, hops + 1)

    def _in_file(self, location: Location, hops: int) -> _Found:
        with ExitStack() as unless_found:
            file = unless_found.enter_context(closing(VersionedFile(location)))
            found = identify(Probe(file), self._wanted)
            if isinstance(found, Driver):
                unless_found.pop_all()
                return _Found(found, file)
        if found is Redirect.STATE_FILE:
            return self._follow(location, hops)
        from ckpt.fs.resolve import inside_archive

        inside = inside_archive(location, "zip" if found is Redirect.ZIP else "tar")
        return self._in_folder(inside, hops)

    def _without_a_file(self, location: Location, hops: int) -> _Found:
        """A name that stands for several files, or for nothing."""
        if is_file(shard_list := location.with_ending(LIST_ENDING)):
            return self._in_file(shard_list, hops)
        if self._wanted and is_prefix(location):
            return _bundle_at(location)
        try:
            listing = location.parent.children()
        except (PathNotFoundError, FailedPreconditionError, UnimplementedError):
            raise PathNotFoundError(f"there is no checkpoint at {location}") from None
        if files := folders.v1_files(location, listing):
            return _Found(V1, VersionedFile(files[0]))
        if parts := [name for name in sorted(listing) if prefix_of(name) == location.name]:
            raise PathNotFoundError(
                f"{index_file(location)} is missing, and {some(parts)} cannot be read without it; "
                "copy it too. If it never existed, the save did not finish"
            )
        others = folders.named_in(listing)
        raise PathNotFoundError(f"there is no checkpoint at {location}{_offer(others)}")

    def _in_folder(self, folder: Location, hops: int) -> _Found:
        try:
            listing = folder.children()
        except (UnimplementedError, PermissionDeniedError):  # a web server, or a read-only grant
            if not is_file(folder / STATE_FILE):
                raise
            listing = [STATE_FILE]
        if self._wanted not in (None, BUNDLE) and (
            names := folders.named_in(listing, self._wanted)
        ):
            return self._choose(folder, names, hops)
        for driver in registry.built_in():
            if manifest := driver.manifest_in(listing):
                return _Found(driver, VersionedFile(folder / manifest))
        if ORBAX_FILES.intersection(listing):
            raise UnimplementedError(f"{folder} is {ORBAX}")
        for name in (STATE_FILE, f"{STATE_FILE}.txt"):
            if name in listing and is_file(folder / name) and _is_state(folder / name, listing):
                return self._follow(folder / name, hops)
        if _SAVED_MODEL_FILES.intersection(listing):
            return _in_saved_model(folder)
        if names := folders.checkpoints_in(folder, listing) or folders.subfolders(folder, listing):
            return self._choose(folder, names, hops)
        if prefix := min(filter(None, map(prefix_of, listing)), default=None):
            return self.find(folder / prefix, hops)  # which says what is missing
        held = some(sorted(listing)) or "nothing"
        raise PathNotFoundError(f"there is no checkpoint in {folder}, which holds {held}")

    def _choose(self, folder: Location, names: list[str], hops: int) -> _Found:
        if chosen := folders.only_or_newest(names):
            return self.find(folder / chosen, hops)
        raise FailedPreconditionError(
            f"{folder} has no state file to say which checkpoint is meant; "
            f"add one of these names to the path: {some(names, 20)}"
        )

    def _follow(self, state_file: Location, hops: int) -> _Found:
        folder, latest = state_file.parent, read_state(state_file).latest
        for candidate in locate(folder, latest):
            with suppress(PathNotFoundError):
                return self.find(candidate, hops)
            if _has_remains(candidate):  # half copied: never fall through to the original
                break
        others: list[str] = []
        with suppress(Error):
            others = folders.named_in(folder.children())
        raise PathNotFoundError(
            f"{state_file} names {latest!r} as the latest checkpoint, which is missing"
            f"{_offer(others)}"
        )


def _bundle_at(prefix: Location) -> _Found:
    return _Found(BUNDLE, VersionedFile(index_file(prefix)))


def _is_state(location: Location, listing: list[str]) -> bool:
    try:
        with closing(VersionedFile(location)) as file:
            return identify(Probe(file)) is Redirect.STATE_FILE
    except DataLossError as error:
        raise DataLossError(f"{error}{_offer(folders.named_in(listing))}") from None


def _in_saved_model(folder: Location) -> _Found:
    prefix = folder / "variables" / "variables"
    if not is_file(index_file(prefix)):
        raise PathNotFoundError(
            f"{folder} is a SavedModel without {index_file(prefix)}. Copy its variables folder "
            "too; if it has none, it is a frozen graph, which is not supported"
        )
    return _bundle_at(prefix)


def _has_remains(prefix: Location) -> bool:
    try:
        return prefix.name in map(prefix_of, prefix.parent.children())
    except (PathNotFoundError, FailedPreconditionError, UnimplementedError):
        return False


def _offer(names: list[str]) -> str:
    return f"; the folder has {some(names[::-1], 10)}" if names else ""
