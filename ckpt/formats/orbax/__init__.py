"""Orbax's folders: trees of zarr arrays, in plain files or in an OCDBT database."""

from ckpt.formats.common.probe import Probe
from ckpt.formats.driver import Driver, Lazy, Match
from ckpt.formats.flax import is_msgpack
from ckpt.fs.location import Location
from ckpt.fs.operations.trees import entries_below
from ckpt.storage.versioned_files import VersionedFile

#: A tree's nesting, a step's list of items, and the msgpack file that came before both.
TREE_FILE, STEP_FILE, AGGREGATE_FILE = "_METADATA", "_CHECKPOINT_METADATA", "checkpoint"
OCDBT_FILE, STRINGS_FILE = "manifest.ocdbt", "_strings.json"
UNFINISHED = ".orbax-checkpoint-tmp"

#: Any one of these shows that Orbax wrote a folder.
ORBAX_FILES = {TREE_FILE, STEP_FILE, OCDBT_FILE, "_sharding"}
_OWN_FILES = {*ORBAX_FILES, AGGREGATE_FILE, STRINGS_FILE, "commit_success.txt", "orbax.checkpoint"}


def manifest_in(listing: list[str]) -> str | None:
    if TREE_FILE in listing:
        return TREE_FILE
    if AGGREGATE_FILE in listing and (OCDBT_FILE in listing or "_sharding" in listing):
        return AGGREGATE_FILE
    return STEP_FILE if STEP_FILE in listing else None


def _detect(file: Probe) -> Match:
    name = file.file.location.name
    is_ours = name in (TREE_FILE, STEP_FILE) and file.head.lstrip().startswith(b"{")
    return Match.CERTAIN if is_ours or (name == AGGREGATE_FILE and is_msgpack(file)) else Match.NO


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
    folder_files,
    manifest_in=manifest_in,
)
