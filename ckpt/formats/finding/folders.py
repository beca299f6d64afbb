"""The checkpoints that a folder's listing shows."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from contextlib import closing, suppress

from ckpt.core.keys import natural_order
from ckpt.errors import (
    DataLossError,
    FailedPreconditionError,
    PathNotFoundError,
    PermissionDeniedError,
    UnimplementedError,
)
from ckpt.formats import registry
from ckpt.formats.builtin import BUNDLE, SAFETENSORS, TORCH
from ckpt.formats.bundle.detection import owns_index
from ckpt.formats.bundle.file_names import index_file, prefix_of
from ckpt.formats.common.probe import LIST_ENDING, Probe, is_file
from ckpt.formats.dcp import has_dcp_shards
from ckpt.formats.driver import Driver
from ckpt.formats.exported import SAVED_MODEL_FILES
from ckpt.formats.finding import naming
from ckpt.formats.finding.identify import identify
from ckpt.formats.orbax import ORBAX_FILES
from ckpt.formats.tf_v1 import V1_SHARD
from ckpt.fs.location import Location
from ckpt.storage.versioned_files import VersionedFile
from ckpt.tensorflow.state_file import STATE_FILE

_LISTED_SHARD = re.compile(r"(.*)-\d+-of-\d+(?:-[0-9a-f]+)?(\.safetensors|\.bin|\.pth?)", re.I)
_SPLIT_NUMBER = re.compile(r"-\d{5}(?=-of-\d{5}\.gguf$)")
#: Hidden files, what macOS adds to an archive, and the unfinished saves of several tools.
_IGNORED = re.compile(
    r"^\.|^__MACOSX$|_temp(_[0-9a-f]{32})?$|\.tempstate\d+$|\.part-\d{5}-of-"
    r"|^tmp-checkpoint-|\.orbax-checkpoint-tmp|\.tmp-\d+$|^checkpoint_tmp$"
)
_NEVER_A_CHECKPOINT = re.compile(
    r"\.(txt|md|json|py|pb|pbtxt|meta|csv|ya?ml|log|distcp|metrics|pending)$|tfevents"
)
_MOST_FILES_EXAMINED = 200
#: Of each level below the first, since a folder of logs or of data may have thousands.
_MOST_FOLDERS_ENTERED = 8
#: Enough for Lightning's `lightning_logs/version_0/checkpoints`.
_DEEPEST = 3


def is_prefix(location: Location) -> bool:
    try:
        return is_file(index_file(location))
    except PermissionDeniedError:
        # A signed link, or a grant without listing, refuses every name but the file's own.
        if (named_in([location.name]) or exports_in([location.name])) and is_file(location):
            return False
        raise


def is_bundle(prefix: Location) -> bool:
    """`is_prefix`, unless the index is another program's."""
    return is_prefix(prefix) and bool(owns_index(prefix))


def named_in(listing: Iterable[str], wanted: Driver | None = None) -> list[str]:
    """The checkpoints that their files' names give away, in natural order. Does no I/O.

    Installing a plugin must not change what a folder means, so its files count only by themselves.
    """
    names = {name for name in listing if not _IGNORED.search(name)}
    found: dict[str, Driver] = {}
    for name in names:
        if name.endswith(".index"):
            found[name.removesuffix(".index")] = BUNDLE
        elif name.lower().endswith(".safetensors.index.json"):
            found[name[: -len(LIST_ENDING)]] = SAFETENSORS
        elif name.endswith(".bin.index.json"):
            found[name.removesuffix(LIST_ENDING)] = TORCH
        elif (match := registry.by_suffix(name)) and not _is_listed_shard(name, names):
            found[name] = match[0]
    if wanted:
        chosen = [name for name, driver in found.items() if driver is wanted]
    else:
        built_in = registry.built_in()
        chosen = [name for name, driver in found.items() if driver in built_in] or list(found)
    return sorted(chosen, key=natural_order)


def exports_in(listing: Iterable[str], wanted: Driver | None = None) -> list[str]:
    """The exported models and single arrays that their names give away. Does no I/O."""
    drivers = [wanted] if wanted else registry.built_in()
    suffixes = tuple(suffix for driver in drivers for suffix in driver.export_suffixes)
    names = {name for name in listing if name.lower().endswith(suffixes)}
    # The first file of a split GGUF model stands for them all.
    firsts = {name: _SPLIT_NUMBER.sub("-00001", name) for name in names}
    later = {name for name, first in firsts.items() if first != name and first in names}
    return sorted((name for name in names - later if not _IGNORED.search(name)), key=natural_order)


def checkpoints_in(folder: Location, listing: Iterable[str]) -> list[str]:
    """The names that open the checkpoints lying directly in a folder, in natural order.

    What a trainer saves beside its model is left out.
    """
    names = {name for name in listing if not _IGNORED.search(name)}
    names = {name for name in names if not naming.is_training_state(name)}
    found = set(named_in(names))
    unknown = [
        name
        for name in names
        if not (prefix_of(name) or registry.by_suffix(name) or _NEVER_A_CHECKPOINT.search(name))
        and not _is_listed_shard(name, names)
    ]
    # Some files have no suffix of their own, so the likely ones are looked into.
    likely = [
        name
        for name in unknown
        if not found or "ckpt" in name or f"{name}.meta" in names or name in naming.MODEL_FILES
    ]
    for name in sorted(likely, key=natural_order)[-_MOST_FILES_EXAMINED:]:
        if _is_checkpoint(folder / name):
            shard = V1_SHARD.fullmatch(name)
            found.add(shard[1] if shard else name)
    return sorted(found, key=natural_order)


def subfolders(folder: Location) -> list[str]:
    """Those that may be meant, in natural order: not the logs beside a run's steps.

    A step counts even if it is empty, so that a save which broke off is reported.
    """
    if len(names := _folders_in(folder)) < 2:
        return names
    found = set()
    for steps in naming.runs_of(filter(_may_be_a_step, names)).values():
        members = [name for _, name in steps]
        if any(leads_to_checkpoint(folder / name) for name in members[::-1][:3]):
            found.update(members)
    others = [name for name in names if name not in found][-_MOST_FILES_EXAMINED:]
    found.update(name for name in others if leads_to_checkpoint(folder / name))
    return [name for name in names if name in found]


def manifest_in(listing: list[str]) -> tuple[Driver, str] | None:
    """The format and the manifest, if the folder is itself one checkpoint."""
    found = ((driver, driver.manifest_in(listing)) for driver in registry.built_in())
    return next(((driver, name) for driver, name in found if name), None)


def _may_be_a_step(name: str) -> bool:
    return not naming.VERSION.fullmatch(name)


def leads_to_checkpoint(folder: Location, depth: int = _DEEPEST) -> bool:
    try:
        listing = folder.children()
    except (PathNotFoundError, PermissionDeniedError):  # retired meanwhile, or `lost+found`
        return False
    if manifest_in(listing) or has_dcp_shards(listing) or named_in(listing):
        return True
    if {STATE_FILE, *SAVED_MODEL_FILES, *ORBAX_FILES}.intersection(listing):
        return True
    if checkpoints_in(folder, listing):
        return True
    below = _folders_in(folder)[-_MOST_FOLDERS_ENTERED:] if depth > 1 else []
    return any(leads_to_checkpoint(folder / name, depth - 1) for name in below)


def _folders_in(folder: Location) -> list[str]:
    names = (name for name, stat in folder.scan().items() if stat.is_dir)
    return sorted((name for name in names if not _IGNORED.search(name)), key=natural_order)


def v1_files(location: Location, listing: Iterable[str]) -> list[Location]:
    """The V1 files in a listing that a pattern, or their bare prefix, stands for."""
    wanted = V1_SHARD.fullmatch(location.name)
    stem, count = (wanted[1], wanted[3]) if wanted else (re.sub(r"-?\*$", "", location.name), "*")
    shards = [
        shard
        for shard in map(V1_SHARD.fullmatch, sorted(listing))
        if shard and shard[1] == stem and (shard[3] == count or not count.isdigit())
    ]
    if len(counts := {shard[3] for shard in shards}) > 1:
        raise FailedPreconditionError(
            f"{location} fits sets of {' and '.join(sorted(counts))} files; name a file of one set"
        )
    return [location.parent / shard[0] for shard in shards]


def _is_listed_shard(name: str, names: Collection[str]) -> bool:
    if match := _LISTED_SHARD.fullmatch(name):
        whole = match[1] + match[2]
        return whole in names or whole + LIST_ENDING in names
    match = naming.KERAS_SHARD.fullmatch(name)
    return match is not None and f"{match[1]}.weights.json" in names


def _is_checkpoint(file: Location) -> bool:
    stat = file.find()
    if stat is None or stat.is_dir:
        return False
    with suppress(DataLossError, UnimplementedError):
        if stat.size:  # or it may be a pipe, which would block
            with closing(VersionedFile(file)) as opened:
                found = identify(Probe(opened))
                return isinstance(found, Driver) and not found.export_suffixes
    # A damaged newest step must be reported, not passed over for an older one.
    return file.name in naming.MODEL_FILES or bool(re.search(r"ckpt(-\d+)*(-of-\d+)?$", file.name))
