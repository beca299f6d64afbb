"""The forms for PyTorch's optimizers. `restoring/pytorch/` fits one to a checkpoint."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Mapping
from typing import Any

from ckpt.core.tree.containers import Place
from ckpt.core.tree.role import KnownRoles, Role
from ckpt.frameworks.objects.form import Form, Stateful
from ckpt.frameworks.objects.torch_modules import ModuleForm, parameters_of
from ckpt.frameworks.torch import identity_of


class OptimizerForm(Stateful):
    framework = "torch"

    def roles(self, value: Any) -> KnownRoles:
        return Role.OPTIMIZER_STATE

    def stepper(self, value: Any) -> Any:
        """The optimizer that holds this rank's state. Accelerate and Lightning wrap it."""
        inner: Any = getattr(value, "optimizer", None)
        is_wrapper = isinstance(inner, sys.modules["torch"].optim.Optimizer)
        return self.stepper(inner) if is_wrapper and inner.state is value.state else value

    def elsewhere(self, value: Any) -> set[int]:
        """The ids of the parameters whose state other ranks hold."""
        return set()


class _ZeroRedundancy(OptimizerForm):
    """Each rank saves and restores the state of its own parameters, with no gathering."""

    def content(self, value: Any) -> Any:
        if value.world_size == 1:
            return self.local_content(value)
        try:
            return value.state_dict()
        except RuntimeError:
            raise TypeError("other ranks hold some of it; use ckpt.distributed.torch") from None

    def local_content(self, value: Any) -> Any:
        groups = sys.modules["torch"].optim.Optimizer.state_dict(value)["param_groups"]
        held, numbered = value.optim.state, enumerate(parameters_in(value))
        return {"state": {at: held[p] for at, p in numbered if p in held}, "param_groups": groups}

    def stepper(self, value: Any) -> Any:
        return value.optim

    def elsewhere(self, value: Any) -> set[int]:
        return {*map(id, parameters_in(value))} - {*map(id, parameters_in(value.optim))}


def optimizer_form(value: Any) -> OptimizerForm:
    zero = getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", ())
    return _ZeroRedundancy() if isinstance(value, zero) else OptimizerForm()


def parameters_in(optimizer: Any) -> list[Any]:
    return [each for group in getattr(optimizer, "param_groups", ()) for each in group["params"]]


class WeightLinks:
    """Notes with each optimizer of a state the keys of its parameters, in the same state."""

    def __init__(self) -> None:
        self._modules: list[tuple[Place, Any]] = []
        self._optimizers: list[tuple[list[str | None], Any]] = []

    def note(self, place: Place, form: Form) -> None:
        if isinstance(form, ModuleForm):
            self._modules.append((place, place.value))
        elif isinstance(form, OptimizerForm):
            place.weights = weights = list[str | None]()  # a module may come later in the walk
            self._optimizers.append((weights, place.value))

    def finish(self, leaves: Mapping[str, Any]) -> None:
        by_id: dict[int, str] = {}
        for place, module in self._modules if self._optimizers else ():
            prefix = "/".join((*place.route, ""))
            for name, parameter in parameters_of(module):
                by_id.setdefault(id(parameter), prefix + name)
        by_memory = None
        for weights, optimizer in self._optimizers:
            for parameter in parameters_in(optimizer):
                if (key := by_id.get(id(parameter))) not in leaves:
                    by_memory = _by_memory(leaves) if by_memory is None else by_memory
                    key = by_memory.get(identity_of(parameter), key)
                weights.append(key)


def _by_memory(leaves: Mapping[str, Any]) -> dict[Hashable, str]:
    is_tensor = sys.modules["torch"].is_tensor
    return {identity_of(leaf): key for key, leaf in reversed([*leaves.items()]) if is_tensor(leaf)}
