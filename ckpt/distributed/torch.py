"""Saving and restoring DTensor state with torch.distributed, on any number of ranks.

Every rank of the group makes the same call. An error on one rank is raised on all.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import partial
from typing import Any, NoReturn

from ckpt.api.base import based_on
from ckpt.api.destination import Destination
from ckpt.api.load import Readable, opened
from ckpt.api.progress import Progress
from ckpt.core.selection import Patterns
from ckpt.distributed.process_group import TorchGroup
from ckpt.distributed.sharded_save import RankSaving
from ckpt.edits.rename import Rename
from ckpt.errors import Error, UnimplementedError
from ckpt.fs.location import Location
from ckpt.fs.resolve import PathLike, StorageOptions
from ckpt.restoration.match import RestoreReport
from ckpt.restoration.restore import Restoring
from ckpt.training.manager import CheckpointManager, store_of
from ckpt.training.step_store import StepStore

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
    store = store_of(manager)

    def locate() -> Destination:
        if store.object_graph or store.options.max_shard_size:
            raise UnimplementedError(
                f"{manager.path(step)}: ranks write one shard each and no object graph; "
                "make the manager without max_shard_size and object_graph"
            )
        return store.destination(step)

    RankSaving(
        TorchGroup(group),
        locate,
        metadata=metadata,
        progress=progress,
        recording=partial(manager.writing, step, metrics=metrics),
        saving=partial(store.saving, step),
    ).run(state_dict)
    return manager.path(step)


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
    ranks, store = TorchGroup(group), store_of(manager)
    restoring = Restoring(ranks, state_dict, include, exclude, rename, strict, cast, progress)
    with restoring.naming_overwritten():
        if ranks.rank:
            return _follow(ranks, store.folder.location, restoring)
        return _lead(ranks, store, step, restoring)


def _lead(
    ranks: TorchGroup, store: StepStore, step: int | None, restoring: Restoring
) -> int | None:
    """Choose the steps to try, and tell the other ranks of each and of the outcome."""

    def read(prefix: Location) -> None:
        inside = prefix.parent == store.folder.location
        _tell(ranks, prefix.name if inside else prefix)
        restoring.run(partial(opened, prefix), stacklevel=2)

    try:
        found = store.read(step, read)
    except BaseException as error:
        if ranks.connected:
            ranks.together(partial(_raise, error))
        raise
    _tell(ranks, number := None if found is None else found[0])
    return number


def _follow(ranks: TorchGroup, folder: Location, restoring: Restoring) -> int | None:
    """Try each step that the first rank names, until it gives a step's number, None or an error."""
    while isinstance(word := _tell(ranks, None), str | Location):
        try:
            prefix = folder / word if isinstance(word, str) else word
            restoring.run(partial(opened, prefix), stacklevel=4)
        except Error:
            if not ranks.connected:
                raise
    number: int | None = word
    return number


def _tell(ranks: TorchGroup, word: object) -> Any:
    """Every rank gets the first rank's word."""
    return ranks.agree(lambda: None, lambda _: word)


def _raise(error: BaseException) -> NoReturn:
    raise error
