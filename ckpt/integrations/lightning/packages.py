"""Lightning's two packages, `lightning` and `pytorch_lightning`, which share no class."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from ckpt.core.group import Group
from ckpt.frameworks.groups.torch import TorchGroup


def _installed() -> list[Any]:
    packages, errors = [], []
    for name in "lightning.pytorch", "pytorch_lightning":
        try:
            packages.append(import_module(name))
        except ImportError as error:
            errors.append(error)
    if not packages:
        raise errors[0]
    return packages


#: A program may import its own package after ckpt, so the bases are those of all that are there.
PACKAGES = _installed()
Checkpoint: Any = type("Checkpoint", tuple(each.callbacks.Checkpoint for each in PACKAGES), {})
CheckpointIO: Any = type("CheckpointIO", tuple(each.plugins.CheckpointIO for each in PACKAGES), {})


def ranks_of(trainer: Any) -> Group:
    """One rank of a job may go on with a trainer of its own, as to test on one device."""
    return TorchGroup(None) if trainer.world_size > 1 else Group()


def package_of(trainer: Any) -> Any:
    return next(each for each in PACKAGES if isinstance(trainer.strategy, each.strategies.Strategy))
