"""A manager's steps, saved and restored by all the ranks of a group."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, NoReturn

from ckpt.api.destination import Destination
from ckpt.api.load import opened
from ckpt.api.progress import Progress
from ckpt.core.group import Group
from ckpt.distributed.sharded_save import RankSaving
from ckpt.errors import Error, UnimplementedError
from ckpt.fs.location import Location
from ckpt.restoration.restore import Restoring
from ckpt.training.manager import CheckpointManager, store_of
from ckpt.training.step_metrics import Metrics
from ckpt.training.step_store import StepStore


def save_step_together(
    ranks: Group,
    manager: CheckpointManager,
    step: int,
    state: object,
    metrics: Metrics | None,
    metadata: Mapping[str, str] | None,
    progress: Progress,
) -> str:
    store = store_of(manager)

    def locate() -> Destination:
        if store.object_graph or store.options.max_shard_size:
            raise UnimplementedError(
                f"{manager.path(step)}: ranks write one shard each and no object graph; "
                "make the manager without max_shard_size and object_graph"
            )
        return store.destination(step)

    RankSaving(
        ranks,
        locate,
        metadata=metadata,
        progress=progress,
        recording=partial(manager.writing, step, metrics=metrics),
        saving=partial(store.saving, step),
    ).run(state)
    return manager.path(step)


def restore_step_together(
    ranks: Group, manager: CheckpointManager, step: int | None, restoring: Restoring
) -> int | None:
    """If any rank finds the newest step damaged, all go back one."""
    store = store_of(manager)
    with restoring.naming_overwritten():
        if ranks.rank:
            return _follow(ranks, store.folder.location, restoring)
        return _lead(ranks, store, step, restoring)


def _lead(ranks: Group, store: StepStore, step: int | None, restoring: Restoring) -> int | None:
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


def _follow(ranks: Group, folder: Location, restoring: Restoring) -> int | None:
    """Try each step that the first rank names, until it gives a step's number, None or an error."""
    while isinstance(word := _tell(ranks, None), str | Location):
        try:
            prefix = folder / word if isinstance(word, str) else word
            restoring.run(partial(opened, prefix), stacklevel=5)
        except Error:
            if not ranks.connected:
                raise
    number: int | None = word
    return number


def _tell(ranks: Group, word: object) -> Any:
    """Every rank gets the first rank's word."""
    return ranks.agree(lambda: None, lambda _: word)


def _raise(error: BaseException) -> NoReturn:
    raise error
