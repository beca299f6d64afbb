"""Orbax's folders: trees of zarr arrays, in plain files or in an OCDBT database."""

import re
from collections.abc import Collection

from ckpt.errors import PathNotFoundError, PermissionDeniedError
from ckpt.formats.common.probe import FolderProbe, Probe, is_file
from ckpt.formats.driver import Driver, Feature, FolderClaim, FormatWriter, Lazy, Match, lacking
from ckpt.formats.flax import is_named_map
from ckpt.fs.location import Location
from ckpt.fs.operations.trees import entries_below
from ckpt.storage.versioned_files import VersionedFile

#: A tree's nesting, a step's list of items, and the msgpack file that came before both.
TREE_FILE, STEP_FILE, AGGREGATE_FILE = "_METADATA", "_CHECKPOINT_METADATA", "checkpoint"
OCDBT_FILE, STRINGS_FILE = "manifest.ocdbt", "_strings.json"
COMMIT_FILE, UNFINISHED = "commit_success.txt", ".orbax-checkpoint-tmp"
#: Says which arrays are random keys.
KEYS_FILE = "array_metadatas/process_0"
#: The item of a manager that was given no names.
ONLY_ITEM = "default"
#: Orbax restores neither: metrics choose among steps, and only Google's builds write a descriptor.
NOT_RESTORED = {"metrics", "descriptor"}
#: The codes for what a name in a route stands in.
IN_SEQUENCE, IN_MAPPING = 1, 2
#: The entry of a tree's metadata that holds ckpt's notes.
NOTES = "_ckpt"

#: Any one of these shows that Orbax wrote a folder.
_SIGNS = {TREE_FILE, STEP_FILE, OCDBT_FILE, "_sharding"}
_OWN_FILES = {*_SIGNS, AGGREGATE_FILE, STRINGS_FILE, COMMIT_FILE, "orbax.checkpoint"}
_NO_COMMIT_TIME = re.compile(rb'"commit_timestamp_nsecs":\s*null')
#: The name of a manager's step, with or without one of the usual prefixes.
_STEP = re.compile(r"(\w*(step|ckpt|checkpoint)_)?[0-9]+")
_SUFFIX = re.compile(r"\.[a-zA-Z]")


def _claim(folder: FolderProbe) -> FolderClaim | None:
    if not (signs := _SIGNS.intersection(folder.names)):
        return _claim_bare_step(folder)
    if TREE_FILE in signs:
        manifest = TREE_FILE
    elif AGGREGATE_FILE in folder.names and signs != {STEP_FILE}:
        manifest = AGGREGATE_FILE
    elif STEP_FILE in signs:
        manifest = STEP_FILE
    else:
        return lacking(folder, "Orbax", f"file {TREE_FILE}")
    return FolderClaim(manifest, committed=_is_committed(folder))


def _claim_bare_step(step: FolderProbe) -> FolderClaim | None:
    """A step that was written item by item has no metadata, so its items are parts.

    A folder with a single checkpoint, with numbered ones, or with anything else is not claimed.
    """
    names = sorted({name for name in step.names if name[0] != "."} - {COMMIT_FILE, *NOT_RESTORED})
    if len(names) < 2 or not _STEP.fullmatch(step.location.name) or any(map(_SUFFIX.search, names)):
        return None
    if all(re.search("[0-9]", name) for name in names) or not {*names} <= {*step.subfolders}:
        return None
    committed = None
    for name in names:
        try:
            item = step.below(name)
        except (PathNotFoundError, PermissionDeniedError):
            return None
        if _SIGNS.isdisjoint(item.names):
            return None
        if _is_committed(item) is False:
            committed = False
    return FolderClaim(parts={name: name for name in names}, committed=committed)


def is_added_item(name: str, listing: Collection[str]) -> bool:
    """Whether a subfolder is an item though its step does not list it. Orbax restores it too."""
    is_finished = not name.startswith(".") and UNFINISHED not in name
    return is_finished and not {*_SIGNS, COMMIT_FILE}.isdisjoint(listing)


def _is_committed(step: FolderProbe) -> bool | None:
    """Orbax merges its processes' databases, sets the commit time, and last writes the commit file.

    Where it renames the folder instead, older versions write no such file. So its absence counts
    only along with another sign.
    """
    if COMMIT_FILE in step.names:
        return True
    if STEP_FILE not in step.names:
        return None
    if _NO_COMMIT_TIME.search(step.read(STEP_FILE)):
        return False
    for item in [step] if TREE_FILE in step.names else map(step.below, step.subfolders):
        if "ocdbt.process_0" in item.names and OCDBT_FILE not in item.names:
            run = FolderProbe(step.location.parent)
            marks = (run.location / name / COMMIT_FILE for name in run.subfolders)
            return False if any(map(is_file, marks)) else None
    return None


def _detect(file: Probe) -> Match:
    name = file.file.location.name
    is_ours = name in (TREE_FILE, STEP_FILE) and file.head.lstrip().startswith(b"{")
    is_aggregate = name == AGGREGATE_FILE and is_named_map(file.head)
    return Match.CERTAIN if is_ours or is_aggregate else Match.NO


def files_below(folder: Location) -> list[Location]:
    return [folder / path for path, stat in entries_below(folder).items() if not stat.is_dir]


def folder_files(manifest: VersionedFile) -> list[Location]:
    """All in the manifest's folder, except files that someone has put beside it."""
    folder = manifest.location.parent
    own = (f for f in files_below(folder) if f.parent != folder or f.name in _OWN_FILES)
    return [file for file in own if file != manifest.location]


ORBAX = Driver(
    "orbax",
    "Orbax's folders: one tree, or a step of several items",
    _detect,
    Lazy(f"{__name__}.reader", "open_orbax"),
    Lazy(f"{__name__}.files", "orbax_files"),
    claim=_claim,
    writer=FormatWriter(
        Lazy(f"{__name__}.writer", "write_orbax"),
        rejects=Lazy(f"{__name__}.writer", "unsupported"),
        features=Feature.FOLDER,
    ),
)
