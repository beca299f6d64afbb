"""The private names of Lightning's that ckpt uses, where it has no public way."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def dump_checkpoint(trainer: Any) -> dict[str, Any]:
    """What `trainer.save_checkpoint` would write. Every rank must ask."""
    checkpoint: dict[str, Any] = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
    return checkpoint


def validates_after_batch(trainer: Any) -> bool:
    loop = trainer.fit_loop
    return bool(loop.epoch_loop._should_check_val_fx(loop._data_fetcher))


def go_on_to_next_epoch_if_ended(trainer: Any) -> None:
    """Have a run that resumes from an epoch's end begin the next one as an unbroken run does.

    Lightning drops the loaders' states then, so that a shuffling loader repeats its first epoch.
    """
    loop = trainer.fit_loop
    epochs = loop.epoch_progress.total
    has_ended = 0 < epochs.ready == epochs.processed
    if not (loop.is_resuming and has_ended) or loop.epoch_loop.restarted_on_train_batch_end:
        return
    if epochs.completed < epochs.processed:
        loop.epoch_progress.increment_completed()
    if states := loop._combined_loader_states_to_load:
        loop._combined_loader._load_state_dicts(states)
        loop._combined_loader_states_to_load = []
        iter(loop._data_fetcher)  # a loader takes up its state only as it starts
    loop.restarting = False
    loop.on_iteration_done()
    loop.epoch_loop.on_iteration_done()


def default_ckpt_path(trainer: Any, find: Callable[[], str | None]) -> None:
    """Have the run that is being set up start from `find()`, if it was given no `ckpt_path`.

    The trainer has read that argument before it calls any callback.
    """
    connector = trainer._checkpoint_connector

    def resume_start(checkpoint_path: Any = None, **settings: Any) -> None:
        del connector.resume_start
        connector.resume_start(checkpoint_path or find(), **settings)

    connector.resume_start = resume_start


def forget_default_ckpt_path(trainer: Any) -> None:
    vars(trainer._checkpoint_connector).pop("resume_start", None)
