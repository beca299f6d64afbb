"""Saving and restoring with all the processes of a jax.distributed job.

Every process makes the same call, and an error in one is raised in all. `ckpt.save` and a manager
come here by themselves when an array is split among processes, since no one of them could do it.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from concurrent.futures import Future

from ckpt.api.incremental import based_on
from ckpt.api.opening import Readable
from ckpt.core.progress import Progress
from ckpt.core.selection import Patterns
from ckpt.distributed.steps import restore_step_together, save_step_together
from ckpt.edits.names.rename import Rename
from ckpt.errors import UnimplementedError
from ckpt.formats.builtin import BUNDLE
from ckpt.frameworks.groups.jax import JaxGroup
from ckpt.fs.resolving.resolve import PathLike, StorageOptions
from ckpt.manager.manager import CheckpointManager
from ckpt.manager.step_metrics import Metrics
from ckpt.restoring.restore import Restoring
from ckpt.saving.destination import Destination
from ckpt.saving.ranks.rank_saving import RankSaving

__all__ = ["restore_step", "save", "save_step"]


def save(
    path: PathLike,
    state: object,
    *,
    overwrite: bool = True,
    durable: bool = True,
    base: Readable | None = None,
    metadata: Mapping[str, str] | None = None,
    progress: Progress = False,
    storage_options: StorageOptions = None,
) -> str:
    """Write the processes' state as one bundle, whole or not at all, and return its path.

    What several processes hold under one name counts as replicated, and one of them writes it.
    """
    RankSaving(
        JaxGroup(),
        lambda: based_on(
            Destination.of_bundle(path, storage_options, overwrite=overwrite, durable=durable),
            base,
            storage_options,
        ),
        metadata=metadata,
        progress=progress,
    ).run(state)
    return os.fspath(path)


def save_step(
    manager: CheckpointManager,
    step: int,
    state: object,
    *,
    metrics: Metrics | None = None,
    metadata: Mapping[str, str] | None = None,
    progress: Progress = False,
) -> str:
    """`manager.save` by all processes."""
    return save_step_together(JaxGroup(), manager, step, state, metrics, metadata, progress)


def restore_step(
    manager: CheckpointManager,
    state: object,
    step: int | None = None,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    rename: Rename | None = None,
    strict: bool = True,
    cast: bool = False,
    progress: Progress = False,
) -> int | None:
    """`manager.restore` by all processes. If any finds the newest step damaged, all go back one."""
    group = JaxGroup()
    restoring = Restoring(group, state, include, exclude, rename, strict, cast, progress)
    return restore_step_together(group, manager, step, restoring)


def load_step(
    manager: CheckpointManager,
    like: object,
    step: int | None,
    include: Patterns,
    exclude: Patterns,
    cast: bool,
    progress: Progress,
) -> tuple[int, object] | None:
    """`manager.load_tree` by all processes."""
    group = JaxGroup()
    restoring = Restoring(group, like, include, exclude, None, True, cast, progress, like=True)
    found = restore_step_together(group, manager, step, restoring)
    return None if found is None else (found, restoring.result)


def save_to(
    target: Destination,
    state: object,
    metadata: Mapping[str, str] | None,
    object_graph: bool,
    progress: Progress,
) -> str:
    """`ckpt.save` by all processes."""
    if target.format is not BUNDLE or object_graph or target.options.max_shard_size:
        raise UnimplementedError(
            f"{target.location}: processes that save together write a bundle of one shard each, "
            "with no object graph; save that, and convert it"
        )
    RankSaving(JaxGroup(), lambda: target, metadata=metadata, progress=progress).run(state)
    return target.path


def done(path: str) -> Future[str]:
    """What `save_async` returns, as processes that save together do not do so in the background."""
    future: Future[str] = Future()
    future.set_result(path)
    return future
