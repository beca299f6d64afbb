"""The forms for OmegaConf's configs, which Hydra gives a program.

A `DictConfig` is a mapping, and by itself is saved and restored as any other.
"""

from __future__ import annotations

import sys
from typing import Any

from ckpt.frameworks.objects.form import Conversion, Form

#: What stands for the class itself, which Lightning saves beside a config.
_DICT_CONFIG = "omegaconf.dictconfig.DictConfig"


class Config:
    """A config, or the class `DictConfig`, that is to be loaded as such and not as plain values."""

    def __init__(self, value: Any) -> None:
        self.value = value


def is_config(value: object) -> bool:
    omegaconf = sys.modules.get("omegaconf")
    return omegaconf is not None and isinstance(value, omegaconf.Container)


def list_config_form(value: object) -> Form | None:
    """A config's list is no `list`, and turns up wherever one was asked for, as in Adam's betas."""
    if not is_config(value) or isinstance(value, sys.modules["omegaconf"].DictConfig):
        return None
    return Conversion(None, list, _config_from)


def _plain(config: Config) -> Any:
    """Interpolations stay as written, but for a part of a config, whose own may point outside."""
    if isinstance(value := config.value, type):
        return _DICT_CONFIG
    return _as_written(value) if value._get_parent() is None else _resolved(value)


def _as_written(config: Any) -> Any:
    return sys.modules["omegaconf"].OmegaConf.to_container(config, resolve=False)


def _resolved(config: Any) -> Any:
    omegaconf, plain = sys.modules["omegaconf"], _as_written(config)
    plain = plain if isinstance(plain, dict) else list(plain)
    for key in plain if isinstance(plain, dict) else range(len(plain)):
        try:
            value = config[key]
        except omegaconf.errors.OmegaConfBaseException:  # the program could not have read it either
            continue
        if is_config(value):
            plain[key] = _resolved(value)
        elif omegaconf.OmegaConf.is_interpolation(config, key):
            plain[key] = value.replace("${", r"\${") if isinstance(value, str) else value
    return plain


def _config_from(plain: Any) -> Any:
    """A file must never cause an import, so a program without OmegaConf gets the plain values."""
    if not (omegaconf := sys.modules.get("omegaconf")):
        return plain
    if isinstance(plain, str):
        return omegaconf.DictConfig
    return omegaconf.OmegaConf.create(plain, flags={"allow_objects": True})


CONFIG = Conversion("omegaconf", _plain, _config_from)
