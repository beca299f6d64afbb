"""ckpt inside the training frameworks that bring a loop of their own."""

from importlib import import_module
from types import ModuleType

__all__: list[str] = []


def __getattr__(name: str) -> ModuleType:
    if name not in ("keras", "lightning", "transformers"):  # each loads its framework when used
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
