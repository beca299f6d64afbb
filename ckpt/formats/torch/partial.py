"""Refusing a file that holds only one rank's part of a model, which would pass for the whole."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ckpt.errors import FailedPreconditionError
from ckpt.formats.torch.storages import StoredTensor
from ckpt.fs.location import Location

#: Where DeepSpeed keeps a rank's float32 weights, under ZeRO 3 and under the other stages.
ZERO_3_WEIGHTS, ZERO_2_WEIGHTS = "fp32_flat_groups", "single_partition_of_fp32_groups"


def refuse_part(saved: Any, leaves: Mapping[str, Any], file: Location) -> None:
    if type(saved) is dict and _is_of_zero(saved):
        raise FailedPreconditionError(
            f"{file} is only a part of a DeepSpeed ZeRO checkpoint; name the folder that has "
            "the files of all the ranks, under the names that DeepSpeed gave them"
        )
    for key, leaf in leaves.items():
        if type(leaf) is StoredTensor and leaf.pieces is not None and not leaf.info.unreadable:
            held = sum(piece.info.size for _, piece in leaf.pieces)
            if held < leaf.info.size:
                raise FailedPreconditionError(
                    f"{file} is only one rank's part of a checkpoint: it has {held} of the "
                    f"{leaf.info.size} values of {key!r}. Name the folder that has the files of "
                    "all the ranks, or write * for the rank's number"
                )


def _is_of_zero(saved: dict[Any, Any]) -> bool:
    """Whether it has a rank's flat weights, or a module whose parameters ZeRO 3 has emptied."""
    match saved:
        case {"optimizer_state_dict": dict(state)}:
            return ZERO_3_WEIGHTS in state or ZERO_2_WEIGHTS in state
        case {"ds_version": _, "module": dict(module), "param_shapes": list(groups)}:
            shapes = (pair for group in groups if type(group) is dict for pair in group.items())
            return any(is_emptied(module.get(name)) and shape != (0,) for name, shape in shapes)
    return False


def is_emptied(parameter: Any) -> bool:
    return type(parameter) is StoredTensor and parameter.info.shape == (0,)
