"""The forms for PyTorch's schedulers, generators and small values, and the choice of any form."""

from __future__ import annotations

import copy
import sys
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from ckpt.core.tree.role import KnownRoles, Role
from ckpt.frameworks.objects.form import Conversion, Form, Stateful
from ckpt.frameworks.objects.torch_modules import ModuleForm, UnknownShape
from ckpt.frameworks.objects.torch_optimizers import optimizer_form
from ckpt.frameworks.objects.torch_tensors import dtype_named


class Rehearsed(Stateful):
    """A small object. A twin takes the saved state first, so that a refusal changes nothing."""

    framework = "torch"

    def twin(self, value: Any) -> Any:
        raise NotImplementedError

    def refusal(self, value: Any, content: Any) -> Exception | None:
        try:
            self.update(self.twin(value), copy.deepcopy(content))
        except Exception as error:  # each class has errors of its own
            return error
        return None


class _Schedule(Rehearsed):
    """A learning rate scheduler or a gradient scaler."""

    def roles(self, value: Any) -> KnownRoles:
        return Role.SETTING

    def twin(self, value: Any) -> Any:
        """`LambdaLR` may call a method of a whole program, so only what holds state is copied."""
        twin = copy.copy(value)
        for name, member in vars(value).items():
            if name == "optimizer":
                groups = [
                    dict(group, lr=copy.deepcopy(group["lr"])) for group in member.param_groups
                ]
                twin.optimizer = SimpleNamespace(param_groups=groups, defaults=member.defaults)
            elif isinstance(member, list | tuple):
                vars(twin)[name] = [self._twin_of_item(item) for item in member]
            else:
                vars(twin)[name] = self._twin_of_item(member)
        return twin

    def refusal(self, value: Any, content: Any) -> Exception | None:
        """A scheduler would load the rates of any number of groups, and fail in its next step."""
        rates = content.get("_last_lr") if isinstance(content, dict) else None
        groups = getattr(getattr(value, "optimizer", None), "param_groups", None)
        if isinstance(rates, list) and groups and len(rates) != len(groups):
            return ValueError(f"it has rates for {len(rates)} groups, and not for {len(groups)}")
        return super().refusal(value, content)

    def _twin_of_item(self, item: Any) -> Any:
        if isinstance(torch_form(item), _Schedule):
            return self.twin(item)
        return item.clone() if sys.modules["torch"].is_tensor(item) else copy.copy(item)


class _Generator(Rehearsed):
    def content(self, value: Any) -> Any:
        return value.get_state()

    def update(self, value: Any, content: Any) -> None:
        value.set_state(content)

    def twin(self, value: Any) -> Any:
        return value.clone_state()


_DTYPE = Conversion("torch.dtype", str, dtype_named)
_DEVICE = Conversion("torch.device", str, lambda text: import_module("torch").device(text))
_SIZE = Conversion("torch.Size", tuple, lambda sizes: import_module("torch").Size(sizes))
_UNKNOWN_SHAPE = Conversion(None, lambda entry: entry.value, lambda value: value, "torch")
BY_TYPE_NAME = {form.type_name: form for form in (_DTYPE, _DEVICE, _SIZE)}


def is_copied_state(state: dict[Any, Any]) -> bool:
    """Whether a dict is the `state_dict()` of an optimizer, a scheduler or a gradient scaler.

    Not so what `get_state_dict` gives, with names for parameters: it is made to be handed back.
    """
    if isinstance(moments := state.get("state"), dict) and {*map(type, moments)} == {str}:
        return False
    marks = (("state", "param_groups"), ("last_epoch", "_last_lr"), ("scale", "_growth_tracker"))
    return any(all(name in state for name in names) for names in marks)


def torch_form(value: object) -> Form | None:
    if not (torch := sys.modules.get("torch")):
        return None
    if isinstance(value, torch.optim.Optimizer):
        return optimizer_form(value)
    forms = {
        torch.nn.Module: ModuleForm(),
        torch.optim.lr_scheduler.LRScheduler: _Schedule(),
        torch.amp.GradScaler: _Schedule(),
        torch.Generator: _Generator(),
        torch.dtype: _DTYPE,
        torch.device: _DEVICE,
        torch.Size: _SIZE,
        UnknownShape: _UNKNOWN_SHAPE,
    }
    return next((forms[base] for base in type(value).__mro__ if base in forms), None)
