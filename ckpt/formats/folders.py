"""The checkpoints that a folder's listing shows, and which of them are steps of one run."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing, suppress

from ckpt.core.keys import natural_order
from ckpt.errors import (
    DataLossError,
    FailedPreconditionError,
    InvalidArgumentError,
    PermissionDeniedError,
    UnimplementedError,
)
from ckpt.formats import registry
from ckpt.formats.builtin import BUNDLE, SAFETENSORS
from ckpt.formats.bundle.file_names import index_file, prefix_of
from ckpt.formats.driver import Driver
from ckpt.formats.identify import identify
from ckpt.formats.probe import LIST_ENDING, Probe
from ckpt.fs.location import Location
from ckpt.storage.versioned_files import VersionedFile

#: One file of a V1 set, or a pattern for them all.
V1_SHARD = re.compile(r"(.*)-(\d{5}|\?{5}|\*)-of-(\d{5}|\?{5}|\*)", re.DOTALL)

_SAFETENSORS_SHARD = re.compile(r"(.*)-\d+-of-\d+(?:-[0-9a-f]+)?(\.safetensors)", re.IGNORECASE)
_KERAS_SHARD = re.compile(r"(.*)_\d{5}\.weights\.h5")
#: Hidden files, what macOS adds to an archive, and TensorFlow's unfinished saves.
_IGNORED = re.compile(r"^\.|^__MACOSX$|_temp(_[0-9a-f]{32})?$|\.tempstate\d+$|\.part-\d{5}-of-")
_NEVER_A_CHECKPOINT = re.compile(r"\.(txt|md|json|py|pb|pbtxt|meta|csv|ya?ml|log)$|tfevents")
_STEP = re.compile(r"(.*?)(?<![0-9])(?<![0-9]\.)([0-9]{1,30})([^0-9]*)", re.DOTALL)
_MOST_FILES_EXAMINED = 200


def is_file(location: Location) -> bool:
    try:
        stat = location.find()
    except InvalidArgumentError:  # a name with an added ending may be too long to exist
        return False
    return stat is not None and not stat.is_dir


def is_prefix(location: Location) -> bool:
    try:
        return is_file(index_file(location))
    except PermissionDeniedError:
        # A signed link, or a grant without listing, refuses every name but the file's own.
        if named_in([location.name]) and is_file(location):
            return False
        raise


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
        elif (match := registry.by_suffix(name)) and not _is_listed_shard(name, names):
            found[name] = match[0]
    if wanted:
        chosen = [name for name, driver in found.items() if driver is wanted]
    else:
        built_in = registry.built_in()
        chosen = [name for name, driver in found.items() if driver in built_in] or list(found)
    return sorted(chosen, key=natural_order)


def checkpoints_in(folder: Location, listing: Iterable[str]) -> list[str]:
    """The names that open the checkpoints lying directly in a folder, in natural order."""
    names = {name for name in listing if not _IGNORED.search(name)}
    found = set(named_in(names))
    # Where a model is published in two formats, PyTorch's is the lesser copy.
    if not found and (lists := [name for name in names if name.endswith(".bin.index.json")]):
        return sorted((name.removesuffix(LIST_ENDING) for name in lists), key=natural_order)
    unknown = [
        name
        for name in names
        if not (prefix_of(name) or registry.by_suffix(name) or _NEVER_A_CHECKPOINT.search(name))
    ]
    # V1 files have no suffix of their own, so the likely ones are looked into.
    likely = [name for name in unknown if not found or "ckpt" in name or f"{name}.meta" in names]
    for name in sorted(likely, key=natural_order)[-_MOST_FILES_EXAMINED:]:
        if _is_checkpoint(folder / name):
            shard = V1_SHARD.fullmatch(name)
            found.add(shard[1] if shard else name)
    return sorted(found, key=natural_order)


def subfolders(folder: Location, listing: Iterable[str]) -> list[str]:
    names = sorted((name for name in listing if not _IGNORED.search(name)), key=natural_order)
    examined = names[-_MOST_FILES_EXAMINED:]
    return [name for name in examined if (stat := (folder / name).find()) and stat.is_dir]


def runs_of(names: Iterable[str]) -> dict[str, list[tuple[int, str]]]:
    """Numbered names, as (step, name) in rising order, under the form that they share."""
    runs = defaultdict(list)
    for name in names:
        found = registry.by_suffix(name)
        bare = name[: -len(found[1])] if found else name
        if match := _STEP.fullmatch(bare):
            runs[f"{match[1]}/{match[3]}{name[len(bare) :]}"].append((int(match[2]), name))
    return {form: sorted(steps) for form, steps in runs.items()}


def only_or_newest(names: list[str]) -> str | None:
    """The one name, or the highest if all are steps of one run. Otherwise there is no telling."""
    if len(names) == 1:
        return names[0]
    steps = next(iter(runs_of(names).values()), [])
    return steps[-1][1] if steps and len(dict(steps)) == len(names) else None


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


def _is_listed_shard(name: str, names: set[str]) -> bool:
    if match := _SAFETENSORS_SHARD.fullmatch(name):
        whole = match[1] + match[2]
        return whole in names or whole + LIST_ENDING in names
    match = _KERAS_SHARD.fullmatch(name)
    return match is not None and f"{match[1]}.weights.json" in names


def _is_checkpoint(file: Location) -> bool:
    stat = file.find()
    if stat is None or stat.is_dir:
        return False
    with suppress(DataLossError, UnimplementedError):
        if stat.size:  # or it may be a pipe, which would block
            with closing(VersionedFile(file)) as opened:
                return isinstance(identify(Probe(opened)), Driver)
    # A damaged newest step must be reported, not passed over for an older one.
    return re.search(r"ckpt(-\d+)*(-of-\d+)?$", file.name) is not None
