"""Saving and restoring DTensor state with torch.distributed, on any number of ranks.

Every rank of the group makes the same call. An error on one rank is raised on all.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from ckpt.api.incremental import based_on
from ckpt.api.opening import Readable, opened
from ckpt.core.metadata import checked_metadata
from ckpt.core.progress import Progress
from ckpt.core.selection import Patterns
from ckpt.distributed.background_save import QueuedSave, save_behind
from ckpt.distributed.steps import restore_step_together, save_step_behind, save_step_together
from ckpt.edits.names.rename import Rename
from ckpt.frameworks.groups.torch import BackgroundGroup, TorchGroup
from ckpt.fs.resolving.resolve import PathLike, StorageOptions
from ckpt.manager.manager import CheckpointManager
from ckpt.manager.step_metrics import Metrics
from ckpt.restoring.match import RestoreReport
from ckpt.restoring.restore import Restoring
from ckpt.saving.background import IfBusy, SaveSlot
from ckpt.saving.destination import Destination
from ckpt.saving.ranks.rank_saving import RankSaving

__all__ = ["restore", "restore_step", "save", "save_async", "save_step", "save_step_async"]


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

    `state_dict` is a tree as for `ckpt.save`, which may also hold DTensors and `PerRank`s. Anything
    else that several ranks hold under one name counts as replicated, and one of them writes it.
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


def save_async(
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
) -> Future[str]:
    """`save` the values as they are now, and return once every rank has copied its own.

    The training loop may go on with its collectives. Each rank's future ends after the commit.
    """
    behind = BackgroundGroup(group)

    def prepare() -> QueuedSave:
        bundle = Destination.of_bundle(path, storage_options, overwrite=overwrite, durable=durable)
        target = based_on(bundle, base, storage_options)
        notes = checked_metadata(metadata)
        saving = RankSaving(behind, lambda: target, metadata=notes, progress=progress)
        return QueuedSave(target.location, target.path, saving, target.submit)

    future = save_behind(TorchGroup(group), behind, state_dict, prepare, SaveSlot(), "wait")
    assert future is not None
    return future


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
    metrics: Metrics | None = None,
    metadata: Mapping[str, str] | None = None,
    progress: Progress = False,
) -> str:
    """`manager.save` by all ranks: write the step, record it, apply retention, return its path."""
    ranks = TorchGroup(group)
    return save_step_together(ranks, manager, step, state_dict, metrics, metadata, progress)


def save_step_async(
    manager: CheckpointManager,
    step: int,
    state_dict: object,
    group: Any = None,
    *,
    metrics: Metrics | None = None,
    metadata: Mapping[str, str] | None = None,
    progress: Progress = False,
    if_busy: IfBusy = "wait",
) -> Future[str] | None:
    """`manager.save_async` by all ranks. With "skip", all skip and get None if any is busy."""
    ranks, behind = TorchGroup(group), BackgroundGroup(group)
    return save_step_behind(
        ranks, behind, manager, step, state_dict, metrics, metadata, progress, if_busy
    )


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
