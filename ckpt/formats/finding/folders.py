"""The checkpoints that the names in a folder give away."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable

from ckpt.core.keys import natural_order
from ckpt.errors import FailedPreconditionError, PermissionDeniedError
from ckpt.formats import registry
from ckpt.formats.builtin import BUNDLE, SAFETENSORS, TORCH
from ckpt.formats.bundle.detection import owns_index
from ckpt.formats.bundle.file_names import index_file, is_shard
from ckpt.formats.common.probe import LIST_ENDING, is_file
from ckpt.formats.driver import Driver, Feature
from ckpt.formats.finding import naming
from ckpt.formats.tf_v1 import V1_SHARD
from ckpt.fs.location import Location

_LISTED_SHARD = re.compile(rf"(.*){naming.SHARD_NUMBER}(\.safetensors|\.bin|\.pth?)", re.I)
_SPLIT_NUMBER = re.compile(r"-\d{5}(?=-of-\d{5}\.gguf$)")
#: Hidden files, what macOS adds to an archive, and the unfinished saves of several tools.
_IGNORED = re.compile(
    r"^\.|^__MACOSX$|_temp(_[0-9a-f]{32})?$|\.tempstate\d+$|\.part-\d{5}-of-"
    r"|^tmp-checkpoint-|\.orbax-checkpoint-tmp|\.tmp-\d+$|^checkpoint_tmp$"
)


def visible(listing: Iterable[str]) -> list[str]:
    return [name for name in listing if not _IGNORED.search(name)]


def is_prefix(location: Location) -> bool:
    try:
        return is_file(index_file(location))
    except PermissionDeniedError:
        # A signed link, or a grant without listing, refuses every name but the file's own.
        if (named_in([location.name]) or exports_in([location.name])) and is_file(location):
            return False
        raise


def is_bundle(prefix: Location) -> bool:
    """Whether the prefix has an index, and that is not another program's."""
    return is_prefix(prefix) and bool(owns_index(prefix))


def named_in(listing: Iterable[str], wanted: Driver | None = None) -> list[str]:
    """The checkpoints that their files' names give away, in natural order. Does no I/O.

    Installing a plugin must not change what a folder means, so its files count only by themselves.
    """
    names = set(visible(listing))
    found: dict[str, Driver] = {}
    for name in names:
        if name.endswith(".index"):
            found[name.removesuffix(".index")] = BUNDLE
        elif name.lower().endswith(".safetensors.index.json"):
            found[name[: -len(LIST_ENDING)]] = SAFETENSORS
        elif name.endswith(".bin.index.json"):
            found[name.removesuffix(LIST_ENDING)] = TORCH
        elif (match := registry.by_suffix(name)) and not is_listed_shard(name, names):
            found[name] = match[0]
    # A format of folders is known by its claim, which also tells whether a save has finished.
    found = {name: driver for name, driver in found.items() if not driver.can(Feature.FOLDER)}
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
    return sorted(visible(names - later), key=natural_order)


def is_built_in(listing: Collection[str]) -> bool:
    """Whether a folder certainly holds bundles or a Hugging Face model. No plugin may claim it."""
    names = (name.removesuffix(LIST_ENDING) for name in listing)
    return any(map(is_shard, listing)) or naming.model_among(set(names), listing) is not None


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


def is_listed_shard(name: str, names: Collection[str]) -> bool:
    if match := _LISTED_SHARD.fullmatch(name):
        whole = match[1] + match[2]
        return whole in names or whole + LIST_ENDING in names
    match = naming.KERAS_SHARD.fullmatch(name)
    return match is not None and f"{match[1]}.weights.json" in names
