"""Giving memory to the tensors of a module that was built on the meta device."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from ckpt.frameworks.torch import is_dtensor

UNHELD = (
    "it is a buffer on the meta device that no checkpoint holds; give it its values first, or "
    "build the module under accelerate.init_empty_weights(), which leaves buffers real"
)


def device_for(tensor: Any) -> Any:
    """Where a tensor's values are, or will be."""
    if not tensor.is_meta:
        return tensor.device
    if is_dtensor(tensor):
        return torch.device(tensor.device_mesh.device_type)
    return (
        torch.device("cpu") if (default := torch.get_default_device()).type == "meta" else default
    )


def unheld(module: Any) -> Iterator[str]:
    """The names of a module's own meta tensors that its `state_dict()` leaves out."""
    buffers = {name: module._buffers[name] for name in module._non_persistent_buffers_set}
    for name, value in (buffers | vars(module)).items():
        # A tensor with a history is worked out again from the parameters.
        if isinstance(value, torch.Tensor) and value.is_meta and value.grad_fn is None:
            yield name


def materialize(tensor: Any, values: Any) -> None:
    """The tensor stays the same object, so ties and optimizers still hold it."""
    new = values.detach()
    if isinstance(tensor, torch.nn.Parameter):
        new = torch.nn.Parameter(new, tensor.requires_grad)
    vars(new).update(vars(tensor))
    torch.utils.swap_tensors(tensor, new)
