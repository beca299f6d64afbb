"""The parts that a trainer's ranks put in a step's folder, beside its weights or without any."""

from __future__ import annotations

import re
from collections.abc import Collection
from contextlib import closing, suppress

from ckpt.errors import FailedPreconditionError, PathNotFoundError
from ckpt.formats.common.probe import FolderProbe
from ckpt.formats.common.rank_names import OPTIMIZER, is_state, rank_sets
from ckpt.formats.dcp import DCP
from ckpt.formats.driver import FolderClaim
from ckpt.formats.trainers import claim_zero, tagged
from ckpt.fs.location import Location
from ckpt.storage.versioned_files import VersionedFile

MODEL = "model"
#: What verl calls the model in a step, and its other models.
_ACTOR, _ROLES = "actor", ("critic", "ref")
_CUT = re.compile(rb"torch\.distributed.{1,50}(D|Sharded)Tensor|DCP_SHARDING_INFO", re.DOTALL)
_OF_VERL = re.compile(r"(model|optim|extra_state)_world_size_\d+_rank_(\*|\d+)\.pt")
#: A file, a folder of DCP's, or a set of ranks. The first of several models has no number, or 0.
_OF_ACCELERATE = re.compile(
    r"(?:pytorch_(model)_fsdp|(optimizer)(?=_\d+(?:$|_rank)))(?:_0|(_\d+))?(?:(?:_rank\*)?\.bin)?"
)
_TAG_OF_ACCELERATE = re.compile(r"pytorch_model(_\d+)?")


def has_verl_names(listing: Collection[str]) -> bool:
    is_step = _ACTOR in listing and not {"data.pt", *_ROLES}.isdisjoint(listing)
    return is_step or any(map(_OF_VERL.fullmatch, listing))


def joined_parts(folder: FolderProbe) -> dict[str, str]:
    """By name, the path of each part that FSDP's ranks wrote."""
    parts: dict[str, str] = {}
    for name in sorted([*folder.names, *rank_sets(folder.names)], key=_model_first):
        if (match := _OF_VERL.fullmatch(name)) and match[2] == "*":
            if (other := parts.setdefault(_stem(match), name)) != name:
                raise FailedPreconditionError(
                    f"{folder} has the files of two saves; add {other!r} or {name!r} to the path"
                )
        elif (match := _OF_ACCELERATE.fullmatch(name)) and _is_saved(folder, name):
            parts[(match[1] or match[2]) + (match[3] or "")] = name
    if _ACTOR in folder.names and has_verl_names(folder.names):
        for role in filter(set(folder.subfolders).__contains__, (_ACTOR, *_ROLES)):
            for name, path in (joined_parts(folder.below(role)) or {MODEL: ""}).items():
                own = role if name == MODEL else f"{role}.{name}"
                parts[name if role == _ACTOR else own] = f"{role}/{path}".rstrip("/")
        parts |= {"data": "data.pt"} if "data.pt" in folder.names else {}
    return parts


def zero_parts(folder: FolderProbe, *, has_weights: bool) -> dict[str, str]:
    """The parts of the step that DeepSpeed's `latest` names, or of each of accelerate's models.

    People delete those once they have other weights, which need none of them.
    """
    if (latest := tagged(folder)) is None or (latest.fault and has_weights):
        return {}
    if latest.fault:
        raise latest.fault
    assert latest.latest
    steps, parts = {latest.latest: ""}, {}
    if _TAG_OF_ACCELERATE.fullmatch(latest.latest):
        tags = filter(None, map(_TAG_OF_ACCELERATE.fullmatch, folder.subfolders))
        steps = {tag[0]: tag[1] or "" for tag in tags}
    for step, number in steps.items():
        claim = claim_zero(folder.below(step)) or FolderClaim()
        if claim.manifest or not has_weights:
            parts[("masters" if has_weights else MODEL) + number] = step
            parts |= {name + number: f"{step}/{path}" for name, path in claim.parts.items()}
    return parts


def check_latest(folder: FolderProbe) -> None:
    """Raise if the step that DeepSpeed's `latest` names has lost only some of its files."""
    step = (tagged(folder) or FolderClaim()).latest
    claim = claim_zero(folder.below(step)) if step else None
    if claim and claim.fault:
        raise claim.fault


def cut_sets(folder: FolderProbe, names: Collection[str]) -> dict[str, list[str]]:
    """The sets among `names` that say how they join, and the training state beside those."""
    sets = rank_sets(names)
    cut = {
        pattern: files
        for pattern, files in sets.items()
        if states_its_cut(folder.location / files[0])
    }
    return cut and cut | {pattern: files for pattern, files in sets.items() if is_state(pattern)}


def _is_saved(folder: FolderProbe, name: str) -> bool:
    """A folder of such a name is accelerate's only if it is DCP's."""
    return name.endswith(".bin") or (
        name in folder.subfolders and bool(DCP.claim(folder.below(name)))
    )


def _model_first(name: str) -> tuple[bool, str]:
    return MODEL not in name, name


def _stem(match: re.Match[str]) -> str:
    return OPTIMIZER if match[1] == "optim" else match[1]


def states_its_cut(rank: Location) -> bool:
    """Goes by the file's start, where its pickle or its header lies."""
    gone = suppress(PathNotFoundError, FailedPreconditionError)
    with gone, closing(VersionedFile(rank)) as file:
        return _CUT.search(file.head) is not None
    return False
