"""Which files are the ranks of one checkpoint, by their names.

A set goes by a pattern with * for the rank's number, such as `model_world_size_8_rank_*.pt`.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable

from ckpt.core.keys import natural_order
from ckpt.fs.location import Location
from ckpt.storage.versioned_files import VersionedFile

#: The files of DCP's `HuggingFaceStorageWriter`: the rank from 1, and which of its files it is.
SHARD = re.compile(r"shard-(\d{1,9})-model-(\d{1,9})-of-(\d{1,9})\.safetensors")
SHARDS = "shard-*.safetensors"
#: The first rank's model file under ZeRO 3, and under the other stages.
ZERO_MODELS = ("zero_pp_rank_0_mp_rank_00_model_states.pt", "mp_rank_00_model_states.pt")
ZERO_OPTIMIZER = re.compile(r"(bf16_)?zero_pp_rank_(\d{1,9})_mp_rank_00_optim_states\.pt")
#: What follows a ZeRO folder's path to name a part other than the model.
OPTIMIZER, ENGINE = "optimizer", "engine"

_ZERO = re.compile(r"(bf16_)?(zero_pp_rank_\d+_)?mp_rank_\d+_(model|optim)_states\.pt")
_LABELLED = re.compile(r".*(?:rank|shard)[-_.=]?(\d{1,9})(?!\d)", re.IGNORECASE)
_LAST_NUMBER = re.compile(r".*(?<!\d)(\d{1,9})(?!\d)")
_WORLD_SIZE = re.compile(r"(?:world_size[-_]?|\*[-_]of[-_])(\d{1,9})")
_STATE = re.compile(r"(optim(izer)?|extra_state|(lr_)?scheduler|rng|random_states)(?![a-z]).*\*.*")


def _rank_number(name: str) -> re.Match[str] | None:
    return _LABELLED.match(name) or _LAST_NUMBER.match(name)


def pattern_of(name: str) -> str:
    if SHARD.fullmatch(name):
        return SHARDS
    number = _rank_number(name)
    return f"{name[: number.start(1)]}*{name[number.end(1) :]}" if number else name


def rank_of(name: str) -> int | None:
    return int(number[1]) if (number := _rank_number(name)) else None


def world_size_in(pattern: str) -> int:
    """The count of ranks that a set's name states, or 0."""
    return int(match[1]) if (match := _WORLD_SIZE.search(pattern)) else 0


def is_state(pattern: str) -> bool:
    """Whether a set is what a trainer saves beside its model."""
    return _STATE.fullmatch(pattern) is not None


def is_zero(name: str) -> bool:
    return _ZERO.fullmatch(name) is not None


def rank_sets(listing: Iterable[str]) -> dict[str, list[str]]:
    """The files whose names have a rank's number, by pattern and in rank order."""
    sets = defaultdict(list)
    for name in listing:
        is_torch = name.endswith((".pt", ".pth", ".bin", ".ckpt")) and not is_zero(name)
        if (is_torch and _LABELLED.match(name)) or SHARD.fullmatch(name):
            sets[pattern_of(name)].append(name)
    return {pattern: sorted(names, key=natural_order) for pattern, names in sets.items()}


def members_of(name: str, listing: Collection[str]) -> list[str]:
    """The files that a pattern or a part of a ZeRO folder stands for, in rank order."""
    if name == OPTIMIZER:
        return sorted(filter(ZERO_OPTIMIZER.fullmatch, listing), key=natural_order)
    if name == ENGINE:
        return [model for model in ZERO_MODELS if model in listing][:1]
    if "*" not in name:
        return []
    return sorted((each for each in listing if pattern_of(each) == name), key=natural_order)


def set_of(file: Location) -> list[Location]:
    """The files of all the ranks, given one of them."""
    folder = file.parent
    return [folder / name for name in members_of(pattern_of(file.name), folder.children())]


def zero_files(manifest: VersionedFile) -> list[Location]:
    folder, own = manifest.location.parent, manifest.location.name
    return [folder / name for name in sorted(folder.children()) if is_zero(name) and name != own]


def rank_files(manifest: VersionedFile) -> list[Location]:
    if is_zero(manifest.location.name):
        return zero_files(manifest)
    return [file for file in set_of(manifest.location) if file != manifest.location]
