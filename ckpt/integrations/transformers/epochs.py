"""`Epochs`: the callback that takes a `Trainer`'s loop back to where a step was saved.

Its methods come in the order of a run. Those with an `inner` wrap that method of the trainer's.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from typing import Any

from transformers import EarlyStoppingCallback, TrainerCallback
from transformers.trainer_utils import has_length

from ckpt.errors import FailedPreconditionError
from ckpt.frameworks.random_state import RandomState
from ckpt.integrations.transformers import internals
from ckpt.integrations.transformers.files import restore_callbacks
from ckpt.integrations.transformers.position import (
    FollowedLoader,
    Position,
    start_persistent_workers,
)
from ckpt.integrations.transformers.settings import refusal
from ckpt.integrations.transformers.steps import Saved

_Inner = Callable[..., Any]


class Epochs(TrainerCallback):  # type: ignore[misc]
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def begin(self, saved: Saved | None) -> None:
        self._saved, self._lacks_first_pass = saved, saved is not None
        #: The saved generators, until the first epoch has taken them up.
        self._generators = saved and saved.own.get("generators")
        #: Whether the trainer's loop has asked where to start.
        self.is_placed = False
        #: Whether the run has no step left, and whether its first epoch has none.
        self._is_over = self._skips_rest = False
        self._loader: FollowedLoader | None = None

    def find_position(
        self, inner: _Inner, max_steps: int, per_epoch: int, epochs: int, *arguments: Any
    ) -> tuple[int, int]:
        """The epoch to start with, and how many of its batches to skip."""
        epoch, batches = inner(max_steps, per_epoch, epochs, *arguments)
        self._position, self.is_placed = Position(epoch, batches), True
        if not (saved := self._saved):
            return epoch, batches
        self._take_up_state(saved, max_steps)
        args, notes = self._trainer.args, saved.notes
        if not notes["whole"] or args.ignore_data_skip or notes["batching"] != self._batching():
            return (epochs, 0) if self._is_over else (epoch, batches)
        self._position = position = Position(**saved.own["position"])
        steps = math.ceil(position.batches / args.gradient_accumulation_steps)
        # The trainer also ends an epoch when it stops, and a longer run goes on within that epoch.
        was_cut_short = notes["stops"] and steps < per_epoch and not notes["stops_epoch"]
        if position.has_ended and (self._is_over or not was_cut_short):
            return epochs if self._is_over else position.epoch + 1, 0
        position.has_ended, self._skips_rest = False, self._is_over or notes["stops_epoch"]
        return position.epoch, steps * args.gradient_accumulation_steps

    def _take_up_state(self, saved: Saved, max_steps: int) -> None:
        trainer, state, where = self._trainer, self._trainer.state, saved.path
        state.compute_steps(trainer.args, max_steps)
        state.best_model_checkpoint = saved.best
        restore_callbacks(trainer)
        self._is_over = state.global_step >= max_steps or any(
            each.early_stopping_patience_counter >= max(each.early_stopping_patience, 1)
            for each in trainer.callback_handler.callbacks
            if isinstance(each, EarlyStoppingCallback)
        )
        if self._is_over:
            logging.getLogger("ckpt").warning("the run has ended at %s; nothing is trained", where)
        elif not saved.notes["whole"]:
            raise FailedPreconditionError(
                f"{where} was saved with save_only_model, so the run cannot go on as it was. "
                "Restore its 'model/*', and train in a new folder"
            )

    def _batching(self) -> list[int]:
        """With other such numbers, a position among the batches means something else."""
        args, data = self._trainer.args, self._trainer.train_dataset
        size = self._trainer.get_total_train_batch_size(args)
        length = len(data) if has_length(data) else -1
        return [args.world_size, args.gradient_accumulation_steps, size, length]

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if not (saved := self._saved):
            return
        if self._position.at_start:
            internals.set_unlogged_loss(self._trainer, *saved.own["loss"])
            internals.set_buffered_inputs(self._trainer, saved.own["inputs"])
        for name in saved.notes["evaluated"]:
            start_persistent_workers(self._trainer.get_eval_dataloader(name))

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        if self._generators:
            RandomState().load_state_dict(self._generators["global"])

    def run_epoch(self, inner: _Inner, **options: Any) -> None:
        if self._position.epoch != options["epoch"]:
            self._position = Position(options["epoch"])
        if self._skips_rest:  # only what comes at the epoch's end is left to do
            options["num_update_steps_per_epoch"] = 0
            self._trainer.control.should_training_stop = self._is_over
            self._trainer.control.should_epoch_stop = not self._is_over
        if self._lacks_first_pass and options["epoch"]:
            self._lacks_first_pass = False
            start_persistent_workers(options["train_dataloader"])
        self._loader = loader = FollowedLoader(options["train_dataloader"], self._position)
        if self._generators:  # what callbacks have drawn since counts only at an epoch's start
            loader.generators.set_states(self._generators, own_only=not self._position.batches)
        self._generators, self._skips_rest = None, False
        inner(**options | {"train_dataloader": loader})

    def skip_batches(self, inner: _Inner, dataloader: Any, num_batches: int) -> Any:
        if not isinstance(dataloader, FollowedLoader):
            return inner(dataloader, num_batches)
        dataloader.skipping = inner
        return dataloader

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self._position.has_ended = True

    def notes(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """What a step needs to know of the loop: for all ranks, and for this one."""
        if self._loader is None:
            raise refusal("a save before the first epoch", "call trainer.save_model() instead")
        self._loader.note_last_batch()
        shared = {
            "batching": self._batching(),
            "evaluated": internals.kept_eval_loaders(self._trainer),
            "stops": self._trainer.control.should_training_stop,
            "stops_epoch": self._trainer.control.should_epoch_stop,
        }
        return shared, {
            "generators": self._loader.generators.states(),
            "position": vars(self._position),
            "loss": internals.unlogged_loss(self._trainer),
            "inputs": internals.buffered_inputs(self._trainer),
        }
