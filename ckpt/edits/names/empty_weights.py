"""Weights that were saved without their values."""

from __future__ import annotations

import re

from ckpt.core.source import Source
from ckpt.core.tree.role import Role
from ckpt.edits.names.roles import roles_of
from ckpt.errors import FailedPreconditionError
from ckpt.storage.reading.faults import Fault

#: Only these names count, since models keep other empty parameters to learn their device.
_WEIGHT = re.compile(r"(?:^|[/.])(?:weight|in_proj_weight|weight_[ih]h_l\d+|lora_embedding_[AB])$")
_CAUSE = (
    "was saved empty, with shape (0,), as happens when ZeRO-3 or FSDP has split a model and "
    "nothing gathers it; save it again gathered, or name the folder of the ranks' files, such as "
    "global_step500"
)


def empty_weights(source: Source) -> list[Fault]:
    infos = source.infos()
    keys = [key for key, info in infos.items() if info.shape == (0,) and _WEIGHT.search(key)]
    if not keys:
        return []
    weights = roles_of(source).having(Role.WEIGHT, Role.MOVING_AVERAGE, Role.QUANTIZED)
    return [
        Fault(key, f"{source.name}: {key!r} {_CAUSE}", "empty", _shared_cause=_CAUSE)
        for key in keys
        if key in weights
    ]


def is_ungathered(source: Source) -> bool:
    """Whether most of the weights are empty. A sound model may have a few such."""
    if not (empty := empty_weights(source)):
        return False
    return 2 * len(empty) > sum(map(bool, map(_WEIGHT.search, source.infos())))


def refuse_ungathered(source: Source) -> None:
    if is_ungathered(source):
        raise FailedPreconditionError(empty_weights(source)[0].message)
