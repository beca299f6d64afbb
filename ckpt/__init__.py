"""Read and write TensorFlow's checkpoints, and others, on any storage and without TensorFlow."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ckpt.errors import (
    AbortedError,
    AlreadyExistsError,
    DataLossError,
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    KeyNotFoundError,
    NotFoundError,
    OutOfRangeError,
    PathNotFoundError,
    PermissionDeniedError,
    ResourceExhaustedError,
    UnavailableError,
    UnimplementedError,
)

# Everything else loads on first use, so that a command pays only for what it runs.
_MODULES = ["compat", "distributed", "fs", "ops"]
_HOMES = {
    "Checkpoint": "api.checkpoint",
    "load": "api.reading",
    "load_tree": "api.reading",
    "open": "api.reading",
    "save": "api.saving",
    "merge": "api.assembling",
    "Writer": "api.assembling",
    "DType": "core.dtypes",
    "Variant": "core.dtypes",
    "TensorInfo": "core.source",
    "convert": "api.converting",
    "average": "api.averaging",
    "verify": "api.verifying",
    "VerifyReport": "api.verifying",
    "diff": "api.diffing",
    "DiffReport": "api.diffing",
    "ConversionPlan": "api.planning",
    "inspect": "api.inspecting",
    "Summary": "api.inspecting",
    "Variable": "variables.variable",
    "PartitionedVariable": "variables.partitioned",
    "restore": "variables.restoring",
    "RestoreReport": "variables.restoring",
    "save_async": "training.background",
    "CheckpointManager": "training.manager",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"ckpt.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'ckpt' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"ckpt.{_HOMES[name]}"), name)
    return globals()[name]
