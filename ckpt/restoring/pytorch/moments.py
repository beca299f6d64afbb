"""An optimizer's state for one parameter: the room for it, and keeping its dtypes as it loads."""

from __future__ import annotations

from typing import Any

import torch

from ckpt.core.geometry import Shape
from ckpt.core.source import TensorInfo
from ckpt.restoring.pytorch.meta import device_for


def is_pytorchs(optimizer: Any) -> bool:
    return bool(type(optimizer).step.__module__.startswith("torch.optim"))


def room_for(parameter: Any, info: TensorInfo) -> Any:
    """A fresh optimizer lacks its moments, which lie as their parameters do: sharded, say."""
    if info.shape != parameter.shape:
        return None
    dtype = getattr(torch, info.dtype.name, None)
    return torch.empty_like(parameter, dtype=dtype, device=device_for(parameter))


def wanted_shape(optimizer: Any, parameter: Any, saved: Shape) -> Shape | None:
    """Known for PyTorch's optimizers, which load any state and then fail or broadcast in a step."""
    if not saved or not is_pytorchs(optimizer) or isinstance(optimizer, torch.optim.LBFGS):
        return None
    shape = tuple(parameter.shape)
    if isinstance(optimizer, torch.optim.Adafactor) and len(saved) == len(shape):  # it keeps means
        return tuple(1 if size == 1 else own for own, size in zip(shape, saved, strict=True))
    return shape


def lacked_settings(optimizer: Any, groups: list[dict[str, Any]]) -> list[str]:
    """Those that PyTorch has always had, and so does not supply. Another optimizer's lack them."""
    if not is_pytorchs(optimizer):
        return []
    groups = [group | {"params": []} for group in groups]
    twin = object.__new__(type(optimizer))
    twin.__setstate__({"defaults": {}, "state": {}, "param_groups": groups})
    wanted = optimizer.defaults.keys() - {"differentiable", "maximize"}
    return sorted({name for group in groups for name in wanted - group.keys()})


def copied(state: Any) -> Any:
    """Only the containers, which a `load_state_dict` may change."""
    if isinstance(state, dict):
        return {name: copied(each) for name, each in state.items()}
    return list(map(copied, state)) if type(state) is list else state


def undo_casts(loaded: Any, given: Any, parameter: Any, follows_weight: bool) -> None:
    """PyTorch casts all state to its parameter's dtype, and takes text for a sequence."""
    if isinstance(loaded, dict) and isinstance(given, dict):
        names = [name for name in loaded if name in given]
    elif type(loaded) is type(given) is list and len(loaded) == len(given):
        names = [*range(len(loaded))]
    else:
        return
    for name in names:
        new, old = loaded[name], given[name]
        if isinstance(old, str):
            loaded[name] = old
        elif torch.is_tensor(old) and torch.is_tensor(new):
            follows = name == "step" or (follows_weight and old.ndim and old.is_floating_point())
            if (new.dtype != old.dtype and not follows) or new.is_meta:
                loaded[name] = old.to(device_for(parameter), new.dtype if follows else old.dtype)
        else:
            undo_casts(new, old, parameter, follows_weight)
