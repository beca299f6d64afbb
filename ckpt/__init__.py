"""Read and write TensorFlow's checkpoints, and others, on any storage and without TensorFlow.

The public names are these, and those in the `__all__` of `fs`, `ops`, `compat`, `distributed`,
`integrations` and `testing`. Every other module is internal.
"""

import importlib as _importlib

# Python notes that its exit has begun only if `threading` was imported before then. A save from an
# exit handler needs that note, to know that it cannot leave its work to a thread.
import threading as _threading  # noqa: F401
import typing as _typing

from ckpt import errors as _errors
from ckpt.errors import *  # noqa: F403

# Each name loads on first use, so that a program pays only for what it runs.
_MODULES = ["compat", "distributed", "formats", "fs", "integrations", "ops"]
_HOMES = {
    "Writer": "saving.writer",
    "merge": "api.merge",
    "average": "api.average",
    "Checkpoint": "api.checkpoint",
    "convert": "api.convert",
    "DiffReport": "api.diff",
    "diff": "api.diff",
    "as_torch": "api.as_torch",
    "Summary": "api.inspect",
    "inspect": "api.inspect",
    "ConversionPlan": "converting.plan",
    "join": "api.join",
    "load": "api.load",
    "load_tree": "api.load_tree",
    "register_type": "frameworks.objects.registry",
    "open": "api.load",
    "save": "api.save",
    "VerifyReport": "api.verify",
    "verify": "api.verify",
    "DType": "core.dtypes",
    "Variant": "core.dtypes",
    "TensorInfo": "core.source",
    "Preemption": "distributed.preemption",
    "RandomState": "frameworks.random_state",
    "save_async": "api.save_async",
    "CheckpointManager": "manager.manager",
    "PartitionedVariable": "variables.partitioned",
    "RestoreReport": "restoring.match",
    "restore": "api.restore",
    "history": "run_history.history",
    "History": "run_history.history",
    "Variable": "variables.variable",
}

if _typing.TYPE_CHECKING:
    from ckpt import compat as compat
    from ckpt import distributed as distributed
    from ckpt import formats as formats
    from ckpt import fs as fs
    from ckpt import integrations as integrations
    from ckpt import ops as ops
    from ckpt.api.as_torch import as_torch as as_torch
    from ckpt.api.average import average as average
    from ckpt.api.checkpoint import Checkpoint as Checkpoint
    from ckpt.api.convert import convert as convert
    from ckpt.api.diff import DiffReport as DiffReport
    from ckpt.api.diff import diff as diff
    from ckpt.api.inspect import Summary as Summary
    from ckpt.api.inspect import inspect as inspect
    from ckpt.api.join import join as join
    from ckpt.api.load import load as load
    from ckpt.api.load import open as open
    from ckpt.api.load_tree import load_tree as load_tree
    from ckpt.api.merge import merge as merge
    from ckpt.api.restore import restore as restore
    from ckpt.api.save import save as save
    from ckpt.api.save_async import save_async as save_async
    from ckpt.api.verify import VerifyReport as VerifyReport
    from ckpt.api.verify import verify as verify
    from ckpt.converting.plan import ConversionPlan as ConversionPlan
    from ckpt.core.dtypes import DType as DType
    from ckpt.core.dtypes import Variant as Variant
    from ckpt.core.source import TensorInfo as TensorInfo
    from ckpt.distributed.preemption import Preemption as Preemption
    from ckpt.frameworks.objects.registry import register_type as register_type
    from ckpt.frameworks.random_state import RandomState as RandomState
    from ckpt.manager.manager import CheckpointManager as CheckpointManager
    from ckpt.restoring.match import RestoreReport as RestoreReport
    from ckpt.run_history.history import History as History
    from ckpt.run_history.history import history as history
    from ckpt.saving.writer import Writer as Writer
    from ckpt.variables.partitioned import PartitionedVariable as PartitionedVariable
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
