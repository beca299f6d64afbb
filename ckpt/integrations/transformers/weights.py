"""What a step holds of a `Trainer`'s model: all of it, or under PEFT all but the frozen base."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer

from ckpt.converting.counterparts import ADAPTER_PART
from ckpt.core.keys import some
from ckpt.errors import FailedPreconditionError
from ckpt.integrations.transformers.position import digest_of_tensors

#: For each frozen tensor's name, a digest of its first few values.
Base = Mapping[str, str]


def live_state(trainer: Any, base: Container[str], *, whole: bool) -> dict[str, Any]:
    """The trainer's objects, for the manager to save or restore. `whole` is more than the model."""
    model = _model_of(trainer)
    state = {"model": _without(model, base) if base else model}
    if whole:
        optimizer, own = trainer.optimizer, set(model.parameters())
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        trained = (each for group in optimizer.param_groups for each in group["params"])
        state |= {"optimizer": optimizer, "scheduler": trainer.lr_scheduler}
        if others := [each for each in trained if each not in own]:  # a loss's, say
            state["other_parameters"] = others
        if trainer.accelerator.scaler is not None:
            state["scaler"] = trainer.accelerator.scaler
    return state


def frozen_base(trainer: Any) -> Base:
    """The tensors of a PEFT model that no training changes. Other models have none."""
    model = _model_of(trainer)
    if not any(hasattr(module, "peft_config") for module in model.modules()):
        return {}
    tensors, moments = _tensors_of(model), trainer.optimizer.state
    buffers = {name for name, each in tensors.items() if not isinstance(each, torch.nn.Parameter)}
    # GPTQ and its like keep a layer's codes and scales as buffers.
    codes = (n for n in buffers if tensors[n].ndim > 1 and not tensors[n].is_floating_point())
    quantized = {name.rpartition(".")[0] for name in codes if name.endswith("weight")}
    return {
        name: _sample(each)
        for name, each in tensors.items()
        if not (each.requires_grad or each in moments or ADAPTER_PART.search(name))
        if name not in buffers or name.rpartition(".")[0] in quantized
    }


def refuse_other_base(trainer: Any, base: Base, where: str, rank: int) -> None:
    """The samples are the first rank's, but FSDP needs every rank to ask for the state."""
    tensors = _tensors_of(_model_of(trainer)) if base else {}
    other = [n for n in base if n not in tensors or not (rank or _sample(tensors[n]) == base[n])]
    if other:
        raise FailedPreconditionError(
            f"{where} holds what was trained on another base model, which differs in "
            f"{some(other)}. Load the same base in the same dtype, after the same seed if any of "
            "it starts at random; to start afresh, use a new folder"
        )


def _model_of(trainer: Any) -> Any:
    """An evaluation leaves FSDP with gathered copies in place of the parameters that train."""
    if trainer.is_fsdp_enabled:
        from torch.distributed.fsdp import FSDPModule

        for module in trainer.model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
    return trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)


def _tensors_of(model: Any) -> dict[str, Any]:
    """A model's state, without what is made only for `state_dict`, such as a quantizer's notes."""
    own = {*map(id, model.parameters()), *map(id, model.buffers())}
    return {n: each for n, each in model.state_dict(keep_vars=True).items() if id(each) in own}


def _without(model: Any, names: Container[str]) -> Any:
    """A module that has the model's other parameters and buffers themselves, by the same names."""
    top = torch.nn.Module()
    for name, tensor in _tensors_of(model).items():
        if name not in names:
            module, (*path, last) = top, name.split(".")
            for part in path:
                if not hasattr(module, part):
                    module.add_module(part, torch.nn.Module())
                module = getattr(module, part)
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            (module.register_parameter if is_parameter else module.register_buffer)(last, tensor)
    return top


def _sample(tensor: Any) -> str:
    """The values are from the first row, which the first rank has however FSDP shards the rest."""
    while hasattr(tensor, "__tensor_flatten__"):  # a DTensor's shard, or a quantized weight's codes
        tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    row = tensor.data[:1] if tensor.ndim else tensor.data
    return "" if tensor.is_meta else digest_of_tensors([row.flatten()[:256]])
