"""Hyperparameters without pickle, such that `load_from_checkpoint` never gets a wrong one."""

from __future__ import annotations

import inspect
import pickle
from collections.abc import Mapping
from typing import Any

from ckpt.core.tree.containers import children, with_children
from ckpt.errors import InvalidArgumentError
from ckpt.frameworks.objects.configs import CONFIG, Config, is_config
from ckpt.frameworks.objects.form import Stateful
from ckpt.frameworks.objects.registry import form_of
from ckpt.frameworks.values import as_value


class Hyperparameters:
    """Those of a model or a data module.

    One that holds code, such as a module or a function, is left out as by `ignore=`. That is
    refused where the constructor would then go on with another value.
    """

    def __init__(self, owner: Any) -> None:
        self._owner, self._left_out = owner, set[str]()
        self._leave_out_code(owner.hparams)

    def make_storable(self, checkpoint: dict[str, Any]) -> None:
        key = self._owner.CHECKPOINT_HYPER_PARAMS_KEY
        if (hparams := checkpoint.get(key)) is None:
            return
        self._leave_out_code(hparams)
        if self._left_out:
            hparams = {name: each for name, each in hparams.items() if name not in self._left_out}
        checkpoint[key] = _with_configs_marked(hparams)
        if (type_key := self._owner.CHECKPOINT_HYPER_PARAMS_TYPE) in checkpoint:
            checkpoint[type_key] = Config(checkpoint[type_key])

    def _leave_out_code(self, hparams: Mapping[str, Any]) -> None:
        if is_config(hparams):
            hparams = CONFIG.content(Config(hparams))
        for name, value in hparams.items():
            if name in self._left_out or not _holds_code(value):
                continue
            if not self._can_do_without(name, value):
                raise InvalidArgumentError(
                    f"the hyperparameter {name!r} of {type(self._owner).__name__} can be stored "
                    f"only with pickle, as can any module, class or function; call "
                    f"save_hyperparameters(ignore=[{name!r}]), and pass it to load_from_checkpoint"
                )
            self._left_out.add(name)

    def _can_do_without(self, name: str, value: Any) -> bool:
        """Whether the constructor has this very default, demands the value, or never gets it."""
        parameters = inspect.signature(type(self._owner).__init__).parameters
        if is_config(self._owner.hparams) or _takes_all_as_one(self._owner, parameters):
            return False
        if (parameter := parameters.get(name)) is None:
            return all(each.kind is not each.VAR_KEYWORD for each in parameters.values())
        default = parameter.default
        if default is parameter.empty or default is value:
            return True
        try:
            return type(default) is type(value) and pickle.dumps(default) == pickle.dumps(value)
        except (pickle.PickleError, AttributeError, TypeError):
            return False


def _takes_all_as_one(owner: Any, parameters: Mapping[str, inspect.Parameter]) -> bool:
    parameter = parameters.get(getattr(owner, "_hparams_name", None) or "")
    return parameter is not None and parameter.kind is not parameter.VAR_KEYWORD


def _holds_code(value: Any) -> bool:
    """A registered module counts too, since a PyTorch file would hold only its plain state."""
    value = Config(value) if is_config(value) else value
    if isinstance(form := form_of(value), Stateful) or hasattr(type(value), "state_dict"):
        return True
    if form:
        return _holds_code(form.content(value))
    if (named := children(value)) is not None:
        return any(isinstance(name, tuple) or _holds_code(child) for name, child in named)
    try:
        if value is not None:
            as_value("", value)
    except InvalidArgumentError:
        return True
    return False


def _with_configs_marked(value: Any) -> Any:
    if is_config(value):
        return Config(value)
    marked = {name: _with_configs_marked(child) for name, child in children(value) or ()}
    return with_children(value, marked, in_place=False) if marked else value
