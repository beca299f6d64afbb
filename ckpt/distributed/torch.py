"""Saving and restoring DTensor state with torch.distributed, on any number of ranks.

Every rank of the group makes the same call. An error on one rank is raised on all.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from ckpt.api.base import based_on
from ckpt.api.destination import Destination
from ckpt.api.load import Readable, opened
from ckpt.api.progress import Progress
from ckpt.core.selection import Patterns
from ckpt.distributed.process_group import TorchGroup
from ckpt.distributed.sharded_save import RankSaving
from ckpt.distributed.steps import restore_step_together, save_step_together
from ckpt.edits.rename import Rename
from ckpt.fs.resolve import PathLike, StorageOptions
from ckpt.restoration.match import RestoreReport
from ckpt.restoration.restore import Restoring
from ckpt.training.manager import CheckpointManager

__all__ = ["restore", "restore_step", "save", "save_step"]


def save(
    path: PathLike,
    state_dict: object,
    group: Any = None,
    *,
    overwrite: bool = True,
    durable: bool = True,
    base: Readable | None = None,
    metadata: Mapping[str, str] | None = None,
    progress: Progress = False,
    storage_options: StorageOptions = None,
) -> str:
    """Write the ranks' state as one bundle, whole or not at all, and return its path.

    `state_dict` is a tree as for `ckpt.save`, which may also hold DTensors. Anything else that
    several ranks hold under one name counts as replicated, and one of them writes it.
    """
    RankSaving(
        TorchGroup(group),
        lambda: based_on(
            Destination.of_bundle(path, storage_options, overwrite=overwrite, durable=durable),
            base,
            storage_options,
        ),
        metadata=metadata,
        progress=progress,
    ).run(state_dict)
    return os.fspath(path)


def restore(
    path: Readable,
    state_dict: object,
    group: Any = None,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    rename: Rename | None = None,
    strict: bool = True,
    cast: bool = False,
    verify: bool = True,
    progress: Progress = False,
    storage_options: StorageOptions = None,
) -> RestoreReport:
    """`ckpt.restore` into DTensors of any sharding. Each rank reads only the slices it overlaps."""
    ranks = TorchGroup(group)
    restoring = Restoring(ranks, state_dict, include, exclude, rename, strict, cast, progress)
    with restoring.naming_overwritten():
        return restoring.run(lambda: opened(path, verify=verify, storage_options=storage_options))


def save_step(
    manager: CheckpointManager,
    step: int,
    state_dict: object,
    group: Any = None,
    *,
    metrics: Mapping[str, float] | None = None,
    metadata: Mapping[str, str] | None = None,
    progress: Progress = False,
) -> str:
    """`manager.save` by all ranks: write the step, record it, apply retention, return its path."""
    ranks = TorchGroup(group)
    return save_step_together(ranks, manager, step, state_dict, metrics, metadata, progress)


def restore_step(
    manager: CheckpointManager,
    state_dict: object,
    step: int | None = None,
    group: Any = None,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    rename: Rename | None = None,
    strict: bool = True,
    cast: bool = False,
    progress: Progress = False,
) -> int | None:
    """`manager.restore` by all ranks. If any finds the newest step damaged, all go back one."""
    ranks = TorchGroup(group)
    restoring = Restoring(ranks, state_dict, include, exclude, rename, strict, cast, progress)
    return restore_step_together(ranks, manager, step, restoring)
