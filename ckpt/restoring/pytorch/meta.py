"""Giving memory to the tensors of a module that was built on the meta device."""

from __future__ import annotations

from typing import Any

import torch

from ckpt.frameworks.objects.torch_tensors import SubclassForm, tensor_form
from ckpt.frameworks.torch import is_dtensor, is_wrapper
from ckpt.restoring.pytorch.entries import Entries

_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
UNHELD = (
    "it is on the meta device, and no checkpoint holds such a buffer; give it its values, or "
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


def unheld(entries: Entries) -> list[str]:
    """The meta tensors that `state_dict()` leaves out. One with a history is worked out anew."""
    attributes = {
        prefix + name: value
        for prefix, module in entries.modules.items()
        for name, value in vars(module).items()
        if isinstance(value, torch.Tensor) and value.grad_fn is None
    }
    held = {id(entries.tensors.get(name)) for name in entries.own}
    tensors = (entries.tensors | attributes).items()
    return [name for name, t in tensors if t is not None and t.is_meta and id(t) not in held]


def empty_subclass(tensor: Any) -> Any:
    """A tensor subclass like this one, whose inner tensors have memory."""
    form = SubclassForm()
    inner = {
        name: empty_subclass(each)
        if tensor_form(each)
        else torch.empty_like(each, device=device_for(each))
        for name, each in form.inner(tensor).items()
    }
    return form.rebuilt(tensor, inner)


def materialize(tensor: Any, values: Any) -> None:
    """The tensor stays the same object, so ties and optimizers still hold it."""
    new, hooks = values.detach(), {name: getattr(tensor, name) for name in _HOOKS}
    if isinstance(tensor, torch.nn.Parameter):
        new = torch.nn.Parameter(new, tensor.requires_grad)
    if is_wrapper(tensor):
        vars(new).update(vars(tensor) | vars(new))
        torch.utils.swap_tensors(tensor, new)
    else:  # `swap_tensors` would change its class, and refuses an RNN's weights
        torch._C._swap_tensor_impl(tensor, new)
    for name, registered in hooks.items():  # autograd knows them by the memory that has gone
        if registered is not None:
            setattr(tensor, name, registered)
