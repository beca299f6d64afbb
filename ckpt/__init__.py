"""Read and write TensorFlow's checkpoints, and others, on any storage and without TensorFlow.

The public names are these, and those in the `__all__` of `fs`, `ops`, `compat`, `distributed` and
`testing`. Every other module is internal.
"""

import importlib as _importlib
import threading as _threading  # noqa: F401  # now, or a save during exit could not tell that it is
import typing as _typing

from ckpt import errors as _errors
from ckpt.errors import *  # noqa: F403

# Each name loads on first use, so that a program pays only for what it runs.
_MODULES = ["compat", "distributed", "fs", "ops"]
_HOMES = {
    "Writer": "api.assembling",
    "merge": "api.assembling",
    "average": "api.averaging",
    "Checkpoint": "api.checkpoint",
    "convert": "api.converting",
    "DiffReport": "api.diffing",
    "diff": "api.diffing",
    "as_torch": "api.frameworks",
    "Summary": "api.inspecting",
    "inspect": "api.inspecting",
    "ConversionPlan": "api.planning",
    "load": "api.reading",
    "load_tree": "api.reading",
    "open": "api.reading",
    "save": "api.saving",
    "VerifyReport": "api.verifying",
    "verify": "api.verifying",
    "DType": "core.dtypes",
    "Variant": "core.dtypes",
    "TensorInfo": "core.source",
    "save_async": "training.background",
    "CheckpointManager": "training.manager",
    "PartitionedVariable": "variables.partitioned",
    "RestoreReport": "variables.matching",
    "restore": "variables.restoring",
    "Variable": "variables.variable",
}

if _typing.TYPE_CHECKING:
    from ckpt import compat as compat
    from ckpt import distributed as distributed
    from ckpt import fs as fs
    from ckpt import ops as ops
    from ckpt.api.assembling import Writer as Writer
    from ckpt.api.assembling import merge as merge
    from ckpt.api.averaging import average as average
    from ckpt.api.checkpoint import Checkpoint as Checkpoint
    from ckpt.api.converting import convert as convert
    from ckpt.api.diffing import DiffReport as DiffReport
    from ckpt.api.diffing import diff as diff
    from ckpt.api.frameworks import as_torch as as_torch
    from ckpt.api.inspecting import Summary as Summary
    from ckpt.api.inspecting import inspect as inspect
    from ckpt.api.planning import ConversionPlan as ConversionPlan
    from ckpt.api.reading import load as load
    from ckpt.api.reading import load_tree as load_tree
    from ckpt.api.reading import open as open
    from ckpt.api.saving import save as save
    from ckpt.api.verifying import VerifyReport as VerifyReport
    from ckpt.api.verifying import verify as verify
    from ckpt.core.dtypes import DType as DType
    from ckpt.core.dtypes import Variant as Variant
    from ckpt.core.source import TensorInfo as TensorInfo
    from ckpt.training.background import save_async as save_async
    from ckpt.training.manager import CheckpointManager as CheckpointManager
    from ckpt.variables.matching import RestoreReport as RestoreReport
    from ckpt.variables.partitioned import PartitionedVariable as PartitionedVariable
    from ckpt.variables.restoring import restore as restore
    from ckpt.variables.variable import Variable as Variable

    __version__: str
else:
    __all__ = sorted([*_errors.__all__, *_MODULES, *_HOMES])

    def __dir__():
        return __all__

    def __getattr__(name):
        if name == "__version__":
            return _importlib.import_module("importlib.metadata").version("ckpt-toolkit")
        if name in _MODULES:
            return _importlib.import_module(f"ckpt.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'ckpt' has no attribute {name!r}")
        globals()[name] = getattr(_importlib.import_module(f"ckpt.{_HOMES[name]}"), name)
        return globals()[name]
