"""Loading a state into a twin of a module, which has none of its large tensors."""

from __future__ import annotations

import copy
import math
import warnings
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

#: Up to this size a tensor keeps its true values, since loading code may look at them.
SMALL = 4096


def blank(shape: Sequence[int], dtype: Any) -> Any:
    """Zeros that take no memory."""
    return torch.zeros((), dtype=dtype, device="cpu").expand(shape)


def load_twin(module: Any, state: Mapping[str, Any], versions: Any) -> tuple[list[str], list[str]]:
    """The missing and the unexpected names. It raises whatever the module's own code does."""
    given: Any = OrderedDict(state)
    given._metadata = copy.deepcopy(versions)
    memo = {
        id(tensor): _twin_of(tensor)
        for each in module.modules()
        for tensor in (*each._parameters.values(), *each._buffers.values(), *vars(each).values())
        if torch.is_tensor(tensor) and not torch.nn.parameter.is_lazy(tensor)
    }
    with warnings.catch_warnings(), torch.random.fork_rng([]):
        warnings.simplefilter("ignore")  # they would speak of the twin's meta device
        missing, unexpected = copy.deepcopy(module, memo).load_state_dict(given, strict=False)
    return missing, unexpected


def _twin_of(tensor: Any) -> Any:
    values = tensor.detach()
    if math.prod(tensor.shape) <= SMALL and type(values) is torch.Tensor and not tensor.is_meta:
        twin = values.to("cpu", copy=True)
    else:
        twin = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    return torch.nn.Parameter(twin, tensor.requires_grad) if is_parameter else twin
