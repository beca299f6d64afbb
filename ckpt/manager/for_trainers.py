"""What the trainers' callbacks ask of a `CheckpointManager`, beyond its public methods."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import partial
from typing import Any

from ckpt.api.opening import read_afresh
from ckpt.api.save import values_of
from ckpt.core.group import Group
from ckpt.fs.backends.local import LOCAL
from ckpt.fs.location import Location
from ckpt.fs.resolving.resolve import PathLike, resolve
from ckpt.manager.manager import CheckpointManager, DefaultCount
from ckpt.manager.retention import Best, Last, Step
from ckpt.manager.step_folder import INDEX
from ckpt.manager.step_reader import read_with, verify_own_share
from ckpt.saving.save import Save, refuse_for_ranks


def ranking_metric(manager: CheckpointManager) -> str | None:
    """The metric that a step's metrics must hold, if there is one."""
    return manager._recorded_steps.best().metric if manager._recorded_steps.retention.best else None


def best_steps(manager: CheckpointManager) -> tuple[Best, list[Step]]:
    """The rule for the best steps, and the folder's steps with their metrics."""
    recorded = manager._recorded_steps
    return recorded.best(), recorded.scored(recorded.folder.survey())


def sound_step(manager: CheckpointManager, step: int | None = None) -> int | None:
    """The step that `restore` would take, verified, for a caller that restores it part by part."""
    group = manager._group or Group()

    def verify(prefix: Location) -> None:
        group.together(partial(read_afresh, prefix, partial(verify_own_share, group)))

    found = read_with(group, manager._saver, step, verify)
    return None if found is None else found[0]


def refuse_unless_ranks_can_save(manager: CheckpointManager) -> None:
    """Raise now what the first save of a twin from `with_group` would."""
    store, is_staged = manager._store, manager._saver.uploader is not None
    group = manager._group or Group()
    refuse_for_ranks(group, store.destination(0), store.object_graph, staging=is_staged)


def prepare_to_save(manager: CheckpointManager, state: object) -> None:
    """Have the memory for a background save of such a state made ready, behind the caller."""
    values = values_of(manager._group or Group(), state, None)
    manager._saver.slot.reserve(Save(manager._store.destination(0), values, False).source)


def own_step_at(manager: CheckpointManager, path: str | None) -> int | None:
    """The step whose `manager.path` this is. Storage is not asked."""
    step = _number_in(path or "")
    return step if step is not None and path == manager.path(step) else None


def step_named(manager: CheckpointManager, path: PathLike) -> tuple[CheckpointManager, int] | None:
    """The step at a path: one of the manager's own, there or not, or one in another folder."""
    if (step := _number_in(os.fspath(path))) is None:
        return None
    if os.fspath(path) == manager.path(step):
        return manager, step
    place, own = resolve(path), manager._store.folder.prefix(step)
    is_local = place.fs is own.fs is LOCAL
    if is_local and os.path.realpath(place.path) == os.path.realpath(own.path):
        return manager, step
    if not place.with_ending(INDEX).exists():
        return None
    return CheckpointManager(place.parent.url, name=place.name.rpartition("-")[0]), step


def given_rules(manager: CheckpointManager) -> dict[str, Any]:
    """Those of `max_to_keep`, `best_metric` and `best_mode` that the user has chosen."""
    recorded = manager._recorded_steps
    best = {"best_metric": recorded.best_metric, "best_mode": recorded.best_mode}
    rules: dict[str, Any] = {name: rule for name, rule in best.items() if rule is not None}
    if not isinstance(manager._max_to_keep, DefaultCount):
        rules["max_to_keep"] = manager._max_to_keep
    return rules


def adopt_rules(
    manager: CheckpointManager,
    max_to_keep: int | None,
    best_metric: str | None = None,
    best_mode: str | None = None,
) -> None:
    """Go by a trainer's rules. With a mode, at least the best step is kept."""
    recorded = manager._recorded_steps
    recorded.retention = replace(recorded.retention, last=Last(max_to_keep))
    if lineage := manager._store.lineage:
        lineage.max_to_keep = max_to_keep
    recorded.best_metric = best_metric or recorded.best_metric
    if best_mode:
        recorded.best_mode = best_mode
        recorded.retention = replace(recorded.retention, best=recorded.retention.best or Best(1))
        recorded.best()  # it remembers the rule


def _number_in(path: str) -> int | None:
    name, _, number = path.rpartition("-")
    return int(number) if name and number.isdecimal() else None
