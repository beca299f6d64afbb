"""`Steps`: a `Trainer`'s state as a manager's steps.

model, optimizer, scheduler, scaler    the live objects
self.NAME                              the trainer's other modules and optimizers
trainer/files                          trainer_state.json, and what a subclass wrote
trainer/base                           the digests of the tensors that are left out, as JSON
trainer/ranks                          each rank's generators, position, inputs and own buffers
trainer/...                            a few plain values
"""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from ckpt.errors import DataLossError, FailedPreconditionError, KeyNotFoundError
from ckpt.frameworks.groups.torch import TorchGroup
from ckpt.integrations.transformers.settings import metrics_of_step
from ckpt.integrations.transformers.weights import Weights
from ckpt.manager.for_trainers import (
    own_step_at,
    prepare_to_save,
    refuse_unless_ranks_can_save,
    sound_step,
    step_named,
)
from ckpt.manager.manager import CheckpointManager, with_group
from ckpt.manager.retention import NEEDS_STEP

_NOTES = "trainer"


class Saved(NamedTuple):
    """A step that has been verified, with all that it holds besides the live objects."""

    manager: CheckpointManager
    step: int
    notes: dict[str, Any]
    #: This rank's part of the notes. A rank that is new has none.
    own: dict[str, Any]

    @property
    def path(self) -> str:
        return self.manager.path(self.step)

    @property
    def best(self) -> str | None:
        """The trainer's best checkpoint. One of the same folder is noted by its number."""
        best = self.notes["best"]
        return self.manager.path(best) if isinstance(best, int) else best


class Steps:
    """Every rank makes each call."""

    def __init__(self, trainer: Any, manager: CheckpointManager) -> None:
        self._trainer, self._manager = trainer, manager
        if trainer.is_fsdp_enabled:
            refuse_unless_ranks_can_save(self._together)
        self.weights = Weights(trainer)

    @property
    def group(self) -> TorchGroup:
        """A new one for each call, so that a rank that never makes it is soon missed."""
        return TorchGroup(None)

    @property
    def _together(self) -> CheckpointManager:
        return with_group(self._manager, self.group)

    def find(self, path: Any) -> tuple[CheckpointManager, int] | None:
        """The step that a path names, of this manager or of another."""
        return self.group.together(lambda: step_named(self._manager, path))

    def open(self, manager: CheckpointManager, step: int | None = None) -> Saved | None:
        """By default, the newest step that is sound. The trainer must know it before it loads."""
        if (step := sound_step(with_group(manager, self.group), step)) is None:
            return None
        try:
            found = with_group(manager, self.group).load_tree(
                step, native=True, include=f"{_NOTES}/*"
            )
        except KeyNotFoundError:
            raise FailedPreconditionError(
                f"{manager.path(step)} is not a Trainer's step; give the run a new folder"
            ) from None
        assert found is not None
        notes, rank = found[1][_NOTES], self.group.rank
        own = notes["ranks"][rank] if rank < len(notes["ranks"]) else {}
        return Saved(manager, step, notes, own)

    def open_best(self, manager: CheckpointManager, step: int) -> Saved | None:
        try:
            return self.open(manager, step)
        except DataLossError as error:
            raise DataLossError(
                f"the run's best step is damaged. Put back a copy, or run `ckpt fs rm "
                f"{manager.path(step)}` to end with the best that is left, or set "
                f"load_best_model_at_end=False to end with the last: {error}"
            ) from None

    def restore(self, saved: Saved, *, whole: bool) -> None:
        base = json.loads(saved.notes["base"])
        base = {name: each for name, each in base.items() if whole or name.startswith("model/")}
        self.weights.require(base, saved.path)
        state = self.weights.state(whole=whole)
        if whole and (lacking := sorted({*saved.notes["parts"]} - state.keys())):
            raise FailedPreconditionError(
                f"{saved.path} holds {', '.join(lacking)}, which this trainer does not have; make "
                "it before train(), as in __init__"
            )
        only: dict[str, Any] = {"exclude": f"{_NOTES}/*"} if whole else {"include": "model/*"}
        with_group(saved.manager, self.group).restore(state, saved.step, **only)

    def prepare(self) -> None:
        """Have the memory for the first save ready by the time that it is due."""
        trainer = self._trainer
        state = self.weights.state(whole=not trainer.args.save_only_model)
        if trainer.is_fsdp_enabled:
            prepare_to_save(self._together, state)
        elif not self.group.rank:
            prepare_to_save(self._manager, state)

    def save(self, notes: dict[str, Any], own: dict[str, Any]) -> None:
        """The first rank's `notes` count. Under DDP it has all the weights, and saves alone."""
        trainer, group = self._trainer, self.group
        self.weights.drop_changed()
        state, metrics = self.weights.state(whole=notes["whole"]), dict[str, Any]()
        ranks = group.step(lambda: own, lambda each: [each, *[[]] * (group.size - 1)])
        if not group.rank:
            best = own_step_at(self._manager, path := trainer.state.best_model_checkpoint)
            notes = notes | {"best": best or path, "parts": list(state), "ranks": ranks}
            state[_NOTES] = notes | {"base": json.dumps(self.weights.base)}
            metrics = {**metrics_of_step(trainer, self._manager), NEEDS_STEP: best}
        step = trainer.state.global_step
        if trainer.is_fsdp_enabled:
            self._together.save_async(step, state, metrics=metrics)
        else:
            alone = self._manager.save_async
            group.together(lambda: group.rank or alone(step, state, metrics=metrics))

    def wait(self) -> None:
        """Raise on all ranks what a save has failed with, and give back its memory."""
        self.group.together(self._manager.__exit__)
