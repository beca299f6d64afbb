"""The form for PyTorch's modules. `restoring/pytorch/` fits one to a checkpoint."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from ckpt.core.tree.module_versions import versions_of, with_versions
from ckpt.core.tree.role import KnownRoles, Role
from ckpt.frameworks.objects.form import Stateful

_WRAPPER = re.compile(r"(?<![^.])(_orig_mod|_(checkpoint|fsdp)_wrapped_module)\.")


class UnknownShape(NamedTuple):
    """An entry of a module's state whose shape only the checkpoint knows."""

    value: Any


class ModuleForm(Stateful):
    """A module is saved under the names that it has without DDP and `torch.compile`."""

    takes_saved = False

    def roles(self, value: Any) -> KnownRoles:
        from torch.optim.swa_utils import AveragedModel

        roles, averaged = {}, tuple[str, ...]()
        for prefix, module in modules_of(without_ddp(value)):
            if isinstance(module, AveragedModel):
                averaged += (prefix,)
            is_average = prefix.startswith(averaged)
            weight = Role.MOVING_AVERAGE if is_average else Role.WEIGHT
            for name in module._parameters.keys():  # noqa: SIM118  # TorchScript's is no dict
                roles[prefix + name] = weight
            for name, buffer in module._buffers.items():
                follows = is_average and buffer is not None and buffer.ndim
                roles[prefix + name] = Role.MOVING_AVERAGE if follows else Role.BUFFER
        return roles

    def held(self, value: Any) -> Any:
        return without_ddp(value).state_dict()

    def content(self, value: Any) -> Any:
        """A lazy module's tensor that does not exist yet is None."""
        state = self.held(value)
        is_lazy = sys.modules["torch"].nn.parameter.is_lazy
        plain = {plain_name(name): None if is_lazy(v) else v for name, v in state.items()}
        versions = (versions_of(state) or {}).items()  # a wrapped module follows its wrapper
        return with_versions(plain, {plain_name(f"{path}.")[:-1]: v for path, v in versions})


def plain_name(name: str) -> str:
    """A dotted name without the steps that compiling, sharding and recomputing put in it."""
    return _WRAPPER.sub("", name) if "_mod" in name else name


def bare_name(name: str) -> str:
    """A plain name, also without DDP's step."""
    return plain_name(name).removeprefix("module.")


def without_ddp(module: Any) -> Any:
    inner = module._modules["_orig_mod"] if "_orig_mod" in module._modules else module  # noqa: SIM401
    parallel = sys.modules["torch"].nn.parallel
    is_ddp = isinstance(inner, parallel.DistributedDataParallel | parallel.DataParallel)
    return inner.module if is_ddp else module


def modules_of(top: Any) -> Iterator[tuple[str, Any]]:
    """Each module with what its plain names start with. The public iterators are slower."""
    for path, module in top.named_modules(remove_duplicate=False):
        yield plain_name(f"{path}.") if path else "", module


def parameters_of(top: Any) -> Iterator[tuple[str, Any]]:
    """Each parameter under each of its plain names."""
    for prefix, module in modules_of(without_ddp(top)):
        for name, parameter in module._parameters.items():
            if parameter is not None:
                yield prefix + name, parameter
