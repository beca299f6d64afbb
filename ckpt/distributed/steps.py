"""A manager's steps, saved and restored by all the ranks of a group."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NoReturn

from ckpt.api.opening import opened
from ckpt.core.group import Group
from ckpt.core.metadata import checked_metadata
from ckpt.core.progress import Progress
from ckpt.distributed.background_save import QueuedSave, save_behind
from ckpt.errors import Error, UnimplementedError
from ckpt.fs.location import Location
from ckpt.manager.manager import CheckpointManager, saver_of, store_of
from ckpt.manager.step_metrics import Metrics, warn_if_bad, with_bad
from ckpt.manager.step_store import StepStore, step_number
from ckpt.restoring.restore import Restoring
from ckpt.saving.background import BackgroundSave, IfBusy
from ckpt.saving.destination import Destination
from ckpt.saving.ranks.rank_saving import RankSaving


def save_step_together(
    ranks: Group,
    manager: CheckpointManager,
    step: int,
    state: object,
    metrics: Metrics | None,
    metadata: Mapping[str, str] | None,
    progress: Progress,
) -> str:
    saver, saving = saver_of(manager), _StepSaving(ranks, manager, step, metrics)

    def locate() -> Destination:
        target = saving.check()
        saver.slot.make_way("wait")
        if not ranks.rank:
            saver.wait()
        return target

    saving.by(ranks, locate, metadata, progress).run(state)
    return manager.path(step)


def save_step_behind(
    ranks: Group,
    behind: Group,
    manager: CheckpointManager,
    step: int,
    state: object,
    metrics: Metrics | None,
    metadata: Mapping[str, str] | None,
    progress: Progress,
    if_busy: IfBusy,
) -> BackgroundSave | None:
    saver, saving = saver_of(manager), _StepSaving(ranks, manager, step, metrics)

    def submit(job: Callable[[], None]) -> None:
        saver.step_in_slot = step_number(step)
        store_of(manager).submit(step, job)

    def prepare() -> QueuedSave:
        if saver.stages:
            raise UnimplementedError(
                f"{manager.path(step)}: ranks write straight to the folder, since none has a whole "
                "step to stage; make the manager without staging_dir"
            )
        target = saving.check()
        writing = saving.by(behind, lambda: target, checked_metadata(metadata), progress)
        return QueuedSave(target.location, target.path, writing, submit)

    return save_behind(ranks, behind, state, prepare, saver.slot, if_busy)


class _StepSaving:
    """The manager's part in a save by many. The first rank's metrics count."""

    def __init__(
        self, ranks: Group, manager: CheckpointManager, step: int, metrics: Metrics | None
    ) -> None:
        self._store, self._saver = store_of(manager), saver_of(manager)
        self._is_first, self._step, self._metrics = not ranks.rank, step, metrics

    def check(self) -> Destination:
        self._step = step_number(self._step)
        target = self._store.destination(self._step)
        if self._store.object_graph or self._store.options.max_shard_size:
            raise UnimplementedError(
                f"{target.location}: ranks write one shard each and no object graph; "
                "make the manager without max_shard_size and object_graph"
            )
        self._scores = self._saver.checked(self._step, self._metrics) if self._is_first else {}
        return target

    def by(
        self,
        group: Group,
        locate: Callable[[], Destination],
        metadata: Mapping[str, str] | None,
        progress: Progress,
    ) -> RankSaving:
        return RankSaving(
            group,
            locate,
            metadata=metadata,
            progress=progress,
            checks_tensors=self._saver.checks_tensors,
            recording=self._recording,
            saving=lambda: self._store.saving(self._step),
        )

    def _recording(self, bad: list[str]) -> AbstractContextManager[object]:
        scores = self._scores
        if self._saver.checks_tensors:
            scores = with_bad(scores, self._step, bad)
        return self._saver.adding(self._step, scores)


def restore_step_together(
    ranks: Group, manager: CheckpointManager, step: int | None, restoring: Restoring
) -> int | None:
    """If any rank finds the newest step damaged, all go back one."""
    store = store_of(manager)
    with restoring.naming_overwritten():
        if ranks.rank:
            return _follow(ranks, store.folder.location, restoring)
        found = _lead(ranks, store, step, restoring)
    if found is not None and step is None and saver_of(manager).checks_tensors:
        warn_if_bad(store.folder, found, store.folder.read_metrics(found))
    return found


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
