"""Drop-ins for TensorFlow: `train` for `tf.train`, `gfile` for `tf.io.gfile`."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ckpt.compat import gfile, train

__all__ = ["gfile", "train"]


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")


def __dir__() -> list[str]:
    return __all__
