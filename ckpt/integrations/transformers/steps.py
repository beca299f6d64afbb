"""`Steps`: a `Trainer`'s state as a manager's steps.

model, optimizer, scheduler, scaler    the live objects
trainer/files                          trainer_state.json, and what a subclass wrote
trainer/base                           under PEFT, what tells the frozen tensors, as JSON
trainer/ranks                          each rank's generators, position and own buffers
trainer/...                            a few plain values
"""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from ckpt.errors import FailedPreconditionError, KeyNotFoundError
from ckpt.frameworks.groups.torch import TorchGroup
from ckpt.integrations.transformers.settings import metrics_of_step
from ckpt.integrations.transformers.weights import Base, frozen_base, live_state, refuse_other_base
from ckpt.manager.manager import (
    CheckpointManager,
    refuse_unless_ranks_can_save,
    sound_step,
    with_group,
)
from ckpt.manager.retention import NEEDS_STEP

_NOTES = "trainer"


class Saved(NamedTuple):
    """A step that has been verified, with all that it holds besides the live objects."""

    step: int
    notes: dict[str, Any]
    #: This rank's part of the notes. A rank that is new has none.
    own: dict[str, Any]


class Steps:
    """Every rank makes each call."""

    def __init__(self, trainer: Any, manager: CheckpointManager) -> None:
        self._trainer, self._manager = trainer, manager
        if trainer.is_fsdp_enabled:
            refuse_unless_ranks_can_save(self._together)
        #: The frozen tensors as the run began. One that has changed since is saved after all.
        self._base: Base | None = None

    @property
    def group(self) -> TorchGroup:
        """A new one for each call, so that a rank that never makes it is soon missed."""
        return TorchGroup(None)

    @property
    def _together(self) -> CheckpointManager:
        return with_group(self._manager, self.group)

    def step_at(self, path: object) -> int | None:
        number = str(path).rpartition("-")[2]
        is_step = number.isdecimal() and str(path) == self._manager.path(int(number))
        return int(number) if is_step else None

    def open(self, step: int | None = None) -> Saved | None:
        """By default, the newest step that is sound. The trainer must know it before it loads."""
        if (step := sound_step(self._together, step)) is None:
            return None
        try:
            found = self._together.load_tree(step, native=True, include=f"{_NOTES}/*")
        except KeyNotFoundError:
            raise FailedPreconditionError(
                f"{self._manager.path(step)} is not a Trainer's step; give the run a new folder"
            ) from None
        assert found is not None
        notes, rank = found[1][_NOTES], self.group.rank
        return Saved(step, notes, notes["ranks"][rank] if rank < len(notes["ranks"]) else {})

    def restore(self, saved: Saved, *, whole: bool) -> None:
        trainer, where = self._trainer, self._manager.path(saved.step)
        self._base = base = json.loads(saved.notes["base"])
        self.group.together(lambda: refuse_other_base(trainer, base, where, self.group.rank))
        state = live_state(trainer, base, whole=whole)
        only: dict[str, Any] = {"exclude": f"{_NOTES}/*"} if whole else {"include": "model/*"}
        self._together.restore(state, saved.step, **only)

    def note_base(self) -> None:
        if self._base is None:
            self._base = self._frozen_now()

    def save(self, notes: dict[str, Any], own: dict[str, Any]) -> None:
        """The first rank's `notes` count. Under DDP it has all the weights, and saves alone."""
        trainer, group, began = self._trainer, self.group, self._base or {}
        now = self._frozen_now() if began else {}
        base = {name: sample for name, sample in began.items() if now.get(name) == sample}
        state, metrics = live_state(trainer, base, whole=notes["whole"]), dict[str, Any]()
        ranks = group.step(lambda: own, lambda each: [each, *[[]] * (group.size - 1)])
        if not group.rank:
            state[_NOTES] = notes | {"base": json.dumps(base), "ranks": ranks}
            metrics = {**metrics_of_step(trainer, self._manager), NEEDS_STEP: notes["best"]}
        step = trainer.state.global_step
        if trainer.is_fsdp_enabled:
            self._together.save_async(step, state, metrics=metrics)
        else:
            alone = self._manager.save_async
            group.together(lambda: group.rank or alone(step, state, metrics=metrics))

    def wait(self) -> None:
        """Raise on all ranks what a save has failed with, and give back its memory."""
        self.group.together(self._manager.__exit__)

    def _frozen_now(self) -> Base:
        return self.group.agree(lambda: frozen_base(self._trainer), lambda each: each[0])
