"""Checkpoints that many workers write and read: on any engine, on PyTorch, JAX or Dask."""

from importlib import import_module
from types import ModuleType

from ckpt.api.begin import begin
from ckpt.formats.bundle.parts.part_writer import Part
from ckpt.frameworks.objects.per_rank import PerRank
from ckpt.saving.parts import PartWriter, Plan

__all__ = ["Part", "PartWriter", "PerRank", "Plan", "begin"]


def __getattr__(name: str) -> ModuleType:
    if name not in ("dask", "jax", "torch"):  # each loads its engine, so only on first use
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
