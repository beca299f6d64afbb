"""From whatever path a user gives to the checkpoint that it means."""

from __future__ import annotations

from contextlib import ExitStack, suppress
from importlib import import_module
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
from ckpt.formats import folders
from ckpt.formats.bundle.file_names import index_file, prefix_of
from ckpt.formats.bundle.reader import Bundle
from ckpt.formats.folders import is_file, is_prefix
from ckpt.formats.origins import ORIGINS, Origin
from ckpt.formats.probe import LIST_ENDING, ORBAX, Kind, kind_of
from ckpt.fs.contract import Stat
from ckpt.fs.location import Location
from ckpt.tensorflow.state_file import STATE_FILE, locate, read_state

#: Each reader's module and function, loaded on first use, and whether it takes `salvage`.
_READERS = {
    "v1": ("tf_v1.reader", "V1", True),
    "safetensors": ("safetensors.reader", "open_safetensors", True),
    "safetensors shards": ("safetensors.reader", "open_safetensors_shards", True),
    "npz": ("npz.reader", "open_npz", True),
    "torch": ("torch.state_dict", "open_torch", False),
    "torch shards": ("torch.state_dict", "open_torch_shards", False),
    "hdf5": ("hdf5.plain", "open_hdf5", False),
    "keras archive": ("keras.reader", "open_keras_archive", False),
    "keras shards": ("keras.reader", "open_keras_shards", False),
}
_SAVED_MODEL_FILES = {"saved_model.pb", "saved_model.pbtxt"}
_ORBAX_FILES = {"_CHECKPOINT_METADATA", "_METADATA", "manifest.ocdbt", "_sharding"}
#: What trying a path as a prefix may raise when it is none. `_find` tells those from real failures.
_NOT_A_PREFIX = (
    PathNotFoundError,
    FailedPreconditionError,
    InvalidArgumentError,
    PermissionDeniedError,
)
_MOST_STEPS = 16  # through folders, state files and archives, which may form a loop
_ATTEMPTS = 3


class _Found(NamedTuple):
    kind: Kind
    location: Location
    stat: Stat | None = None


def open_source(location: Location, *, verify: bool = True, salvage: bool = False) -> Source:
    """Open a checkpoint of any format. `salvage` skips damaged parts, listing them in `faults`."""
    if _may_be_prefix(location):  # the usual case, in the fewest requests
        with suppress(*_NOT_A_PREFIX):
            return _open(_Found("bundle", location), verify, salvage)
    for _ in range(_ATTEMPTS - 1):  # a writer may retire or replace what is being looked at
        with suppress(PathNotFoundError, AbortedError):
            return _open(_find(location), verify, salvage)
    return _open(_find(location), verify, salvage)


def steps_in(folder: Location) -> list[tuple[int, Location]]:
    """The numbered checkpoints of a training folder, oldest first. Anything else has none."""
    if not (stat := folder.find()) or not stat.is_dir:
        return []
    listing = folder.children()
    names = folders.checkpoints_in(folder, listing) or folders.subfolders(folder, listing)
    runs = folders.runs_of(names)
    if len(runs) > 1:  # the state file tells which run is meant
        latest = folders.runs_of([_find(folder).location.name])
        runs = {form: steps for form, steps in runs.items() if form in latest}
    return [(step, folder / name) for steps in runs.values() for step, name in steps]


def reopen(origin: Origin) -> Source:
    """Open what was opened before. Raises `AbortedError` if it has been replaced since."""
    try:
        source = _open(_Found(origin.kind, origin.location), origin.verify, origin.salvage)
    except Error:
        origin.confirm()
        raise
    if not isinstance(source, Bundle) or ORIGINS[source] != origin:
        with ExitStack() as refused:
            refused.callback(source.close)
            origin.confirm()
            refused.pop_all()
    return source


def _open(found: _Found, verify: bool, salvage: bool) -> Source:
    source: Source
    seen: str | Stat
    if found.kind == "bundle":
        source = bundle = Bundle(found.location, verify=verify, salvage=salvage)
        anchor, seen = bundle.files.anchor, bundle.files.version
    else:
        anchor, seen = found.location, found.stat or found.location.stat()
        source = _open_file(found, verify, salvage)
    ORIGINS[source] = Origin(found.kind, found.location, verify, salvage, anchor, seen)
    return source


def _open_file(found: _Found, verify: bool, salvage: bool) -> Source:
    module, function, salvages = _READERS[found.kind]
    reader = getattr(import_module(f"ckpt.formats.{module}"), function)
    options = {"salvage": salvage} if salvages else {}
    source: Source = reader(found.location, verify=verify, **options)
    return source


def _may_be_prefix(location: Location) -> bool:
    """False where adding `.index` would ask for another bucket or host."""
    if not location.name:
        return False
    if location.root and "/" not in location.path.strip("/"):
        stat = location.find()
        return not (stat and stat.is_dir)
    return True


def _find(location: Location, steps: int = 0) -> _Found:
    if steps > _MOST_STEPS:
        raise FailedPreconditionError(f"{location} leads on and on; name the checkpoint itself")
    if _may_be_prefix(location) and is_prefix(location):
        return _Found("bundle", location)
    stat = location.find()
    if stat and stat.is_dir:
        return _in_folder(location, steps + 1)
    if stat and location.name in _SAVED_MODEL_FILES:
        return _in_saved_model(location.parent)
    if name := prefix_of(location.name):
        return _find(location.parent / name, steps + 1)
    if stat is None:
        return _without_a_file(location)

    kind = kind_of(location)
    if kind == "state":
        return _follow(location, steps + 1)
    if kind in ("zip", "tar"):
        from ckpt.fs.resolve import inside_archive

        return _in_folder(inside_archive(location, "zip" if kind == "zip" else "tar"), steps + 1)
    return _Found(kind, location, stat)


def _without_a_file(location: Location) -> _Found:
    """A name that stands for several files, or for nothing."""
    if is_file(shard_list := location.with_ending(LIST_ENDING)):
        return _Found(kind_of(shard_list), shard_list)
    try:
        listing = location.parent.children()
    except (PathNotFoundError, FailedPreconditionError, UnimplementedError):
        raise PathNotFoundError(f"there is no checkpoint at {location}") from None
    if files := folders.v1_files(location, listing):
        return _Found("v1", files[0])
    if parts := [name for name in sorted(listing) if prefix_of(name) == location.name]:
        raise PathNotFoundError(
            f"{index_file(location)} is missing, and {some(parts)} cannot be read without it; "
            "copy it too. If it never existed, the save did not finish"
        )
    others = folders.named_in(listing)
    raise PathNotFoundError(f"there is no checkpoint at {location}{_offer(others)}")


def _in_folder(folder: Location, steps: int) -> _Found:
    try:
        listing = folder.children()
    except (UnimplementedError, PermissionDeniedError):  # a web server, or a read-only grant
        if not is_file(folder / STATE_FILE):
            raise
        listing = [STATE_FILE]
    if _ORBAX_FILES.intersection(listing):
        raise UnimplementedError(f"{folder} is {ORBAX}")
    for name in (STATE_FILE, f"{STATE_FILE}.txt"):
        if name in listing and is_file(folder / name) and _is_state(folder / name, listing):
            return _follow(folder / name, steps)
    if _SAVED_MODEL_FILES.intersection(listing):
        return _in_saved_model(folder)

    names = folders.checkpoints_in(folder, listing) or folders.subfolders(folder, listing)
    if chosen := folders.only_or_newest(names):
        return _find(folder / chosen, steps)
    if names:
        raise FailedPreconditionError(
            f"{folder} has no state file to say which checkpoint is meant; "
            f"add one of these names to the path: {some(names, 20)}"
        )
    if prefix := min(filter(None, map(prefix_of, listing)), default=None):
        return _find(folder / prefix, steps)  # which says what is missing
    held = some(sorted(listing)) or "nothing"
    raise PathNotFoundError(f"there is no checkpoint in {folder}, which holds {held}")


def _is_state(file: Location, listing: list[str]) -> bool:
    try:
        return kind_of(file) == "state"
    except DataLossError as error:
        raise DataLossError(f"{error}{_offer(folders.named_in(listing))}") from None


def _in_saved_model(folder: Location) -> _Found:
    prefix = folder / "variables" / "variables"
    if not is_file(index_file(prefix)):
        raise PathNotFoundError(
            f"{folder} is a SavedModel without {index_file(prefix)}. Copy its variables folder "
            "too; if it has none, it is a frozen graph, which is not supported"
        )
    return _Found("bundle", prefix)


def _follow(state_file: Location, steps: int) -> _Found:
    folder, latest = state_file.parent, read_state(state_file).latest
    for candidate in locate(folder, latest):
        with suppress(PathNotFoundError):
            return _find(candidate, steps)
        if _has_remains(candidate):  # half copied: never fall through to the original
            break
    others: list[str] = []
    with suppress(Error):
        others = folders.named_in(folder.children())
    raise PathNotFoundError(
        f"{state_file} names {latest!r} as the latest checkpoint, which is missing{_offer(others)}"
    )


def _has_remains(prefix: Location) -> bool:
    try:
        return prefix.name in map(prefix_of, prefix.parent.children())
    except (PathNotFoundError, FailedPreconditionError, UnimplementedError):
        return False


def _offer(names: list[str]) -> str:
    return f"; the folder has {some(names[::-1], 10)}" if names else ""
