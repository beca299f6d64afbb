"""One model in the files of many ranks, as DeepSpeed, verl and accelerate write it.

Each of those files has a format of its own, so these two are never told from a file's content.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection

from ckpt.core.keys import natural_order, some
from ckpt.core.text import decode_text
from ckpt.errors import DataLossError, UnimplementedError
from ckpt.formats.common.probe import FolderProbe, is_file
from ckpt.formats.common.rank_names import (
    ENGINE,
    OPTIMIZER,
    ZERO_MODELS,
    ZERO_OPTIMIZER,
    is_zero,
    rank_files,
    zero_files,
)
from ckpt.formats.driver import Driver, FolderClaim, Lazy, Match, lacking

#: The files that name the step to resume from: DeepSpeed's, and that of Megatron and verl.
LATEST, TRACKER = "latest", "latest_checkpointed_iteration.txt"
#: DeepSpeed puts this beside the steps of ZeRO.
_CONVERTER = "zero_to_fp32.py"
#: A folder with one of these is a model's or a step's own, whose `latest` names one of its parts.
_SIGNS = {"config.json", "adapter_config.json", "trainer_state.json", "random_states_0.pkl"}
#: DeepSpeed's layouts that need other rules, by the name of a file that only they have.
_OTHER_LAYOUTS = {
    r"expp_rank_\d+_mp_rank.*|layer_\d+_expert_\d+_mp_rank.*": "a mixture of experts",
    r"layer_\d+(-model_\d+)?-model_states\.pt": "pipeline parallelism",
    r".*mp_rank_0*[1-9]\d*_optim_states\.pt": "tensor or pipeline parallelism",
    "offloaded_tensors": "its optimizer offloaded to NVMe",
}


def claim_zero(folder: FolderProbe) -> FolderClaim | None:
    """Without ZeRO, DeepSpeed writes only a model file, which is an ordinary PyTorch file."""
    if not (own := list(filter(is_zero, folder.names))):
        return None
    for pattern, layout in _OTHER_LAYOUTS.items():
        if any(re.fullmatch(pattern, name) for name in folder.names):
            return FolderClaim(fault=unjoinable(folder, layout))
    if not any(map(ZERO_OPTIMIZER.fullmatch, own)):
        if any(name.startswith("zero_pp") for name in own):
            return lacking(folder, "ZeRO 3", "files *_optim_states.pt")
        if own != [ZERO_MODELS[1]] or not is_file(folder.location.parent / _CONVERTER):
            return None
        return FolderClaim(
            fault=DataLossError(
                f"{folder} is a folder of ZeRO without its files *_optim_states.pt; copy those "
                f"too, or for the weights in the training dtype name {own[0]}, and its subtree "
                "'module'"
            )
        )
    if model := next((name for name in ZERO_MODELS if name in own), None):
        return FolderClaim(model, parts={OPTIMIZER: OPTIMIZER, ENGINE: ENGINE})
    return lacking(folder, "DeepSpeed", "first file *_model_states.pt")


def unjoinable(folder: object, layout: str) -> UnimplementedError:
    return UnimplementedError(
        f"{folder} is a DeepSpeed checkpoint with {layout}, whose rules ckpt lacks; make a "
        "universal checkpoint or a state dict of it with DeepSpeed"
    )


def claim_latest(folder: FolderProbe) -> FolderClaim | None:
    is_own = not _SIGNS.isdisjoint(folder.names)
    has_weights = is_own and any(name.endswith((".safetensors", ".bin")) for name in folder.names)
    if TRACKER in folder.names and not has_weights:
        return _pointed_at(folder, TRACKER, _numbered)
    if "common.pt" in folder.names and ".metadata" not in folder.names:
        return _claim_without_tensors(folder)
    return None if is_own else tagged(folder)


def tagged(folder: FolderProbe) -> FolderClaim | None:
    """What DeepSpeed's `latest` names. Other tools have a file or a link of that name too."""
    if LATEST not in folder.names or not is_file(folder.location / LATEST):
        return None
    steps = (name for name in sorted(folder.subfolders, key=natural_order)[-8:])
    if _CONVERTER in folder.names or any(_is_deepspeed(folder, name) for name in steps):
        return _pointed_at(folder, LATEST, lambda tag, names: tag if tag in names else None)
    return None


def _is_deepspeed(folder: FolderProbe, subfolder: str) -> bool:
    return subfolder.startswith("global_step") or any(map(is_zero, folder.below(subfolder).names))


def _pointed_at(
    folder: FolderProbe, pointer: str, find: Callable[[str, Collection[str]], str | None]
) -> FolderClaim:
    tag = decode_text(folder.read(pointer), "replace").strip().rstrip("/")
    if step := find(tag, folder.subfolders):
        return FolderClaim(latest=step)
    others = some(sorted(folder.subfolders, key=natural_order)[::-1]) or "no step"
    return FolderClaim(
        fault=DataLossError(
            f"{folder.location / pointer} names {tag[:80]!r} as the latest step, which is missing; "
            f"copy it too, or add another's name to the path. The folder has {others}"
        )
    )


def _numbered(tag: str, names: Collection[str]) -> str | None:
    """Megatron pads the number, and verl does not."""
    spellings = tag, f"iter_{tag:0>7}", f"global_step_{tag}"
    return next((name for name in spellings if name in names), None)


def _claim_without_tensors(folder: FolderProbe) -> FolderClaim | None:
    """Such a step of Megatron's would otherwise open as its `common.pt`, which has no weights."""
    backends = folder.read("metadata.json") if "metadata.json" in folder.names else b""
    if b"sharded_backend" not in backends and not re.fullmatch(r"iter_\d+", folder.location.name):
        return None
    if b'"zarr"' not in backends:
        return lacking(folder, "Megatron", "hidden file .metadata")
    return FolderClaim(
        fault=UnimplementedError(
            f"{folder} is a Megatron checkpoint with the zarr backend, whose rules ckpt lacks; "
            "save it with ckpt_format='torch_dist'"
        )
    )


ZERO = Driver(
    "zero",
    "The folders of DeepSpeed's ZeRO 1, 2 and 3",
    lambda file: Match.NO,
    Lazy(f"{__name__}.zero", "open_zero"),
    zero_files,
    claim=claim_zero,
)
RANKS = Driver(
    "ranks",
    "A file from each rank that states its cut: DTensors, ShardedTensors or DCP's safetensors",
    lambda file: Match.NO,
    Lazy(f"{__name__}.ranks", "open_ranks"),
    rank_files,
    claim=claim_latest,
)
TRAINERS = (ZERO, RANKS)
