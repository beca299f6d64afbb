"""The private names of Lightning's that ckpt uses, where it has no public way."""

from __future__ import annotations

import signal
import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any

from ckpt.integrations.lightning.packages import ranks_of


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


def plateau_scores(trainer: Any) -> dict[str, Any] | None:
    """The scores that `ReduceLROnPlateau` goes by, if all are there. Lightning saves none."""
    wanted = [each.monitor for each in trainer.lr_scheduler_configs if each.reduce_on_plateau]
    if wanted and set(wanted) <= trainer.callback_metrics.keys():
        return {name: trainer.callback_metrics[name].cpu() for name in wanted}
    return None


def step_plateau_schedulers_now(trainer: Any, interval: str) -> None:
    """Lightning steps them after its callbacks have saved, so a resumed run would miss a score.

    It also leaves them out at the end of an epoch that it resumed.
    """
    loop = trainer.fit_loop.epoch_loop
    if plateau_scores(trainer) and (interval == "step" or loop._num_ready_batches_reached()):
        loop.update_lr_schedulers(interval, update_plateau_schedulers=True)
        if interval == "step" or not trainer.fit_loop.restarting:  # Lightning's own call is next
            loop.update_lr_schedulers = lambda *_, **__: delattr(loop, "update_lr_schedulers")


def put_back_programs_handler(trainer: Any) -> None:
    """Take out Lightning's handler of SIGTERM, which starts a collective on one rank alone."""
    handler = trainer._signal_connector._original_handlers.get(signal.SIGTERM)
    signal.signal(signal.SIGTERM, handler or signal.SIG_DFL)


def note_requests_for_last(package: Any, finder: type) -> None:
    """Have every trainer remember `ckpt_path="last"`, which it resolves before any callback runs.

    With a callback of the class `finder`, it no longer warns that it will load nothing.
    """
    kind = package.trainer.connectors.checkpoint_connector._CheckpointConnector
    select = kind._select_ckpt_path

    @wraps(select)
    def noting(connector: Any, stage: Any, ckpt_path: Any, *more: Any, **settings: Any) -> Any:
        connector.ckpt_wants_last = ckpt_path == "last"
        if not any(isinstance(each, finder) for each in connector.trainer.callbacks):
            return select(connector, stage, ckpt_path, *more, **settings)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*there is no last checkpoint available")
            return select(connector, stage, ckpt_path, *more, **settings)

    kind._select_ckpt_path = noting


def wants_last(trainer: Any) -> bool:
    return bool(getattr(trainer._checkpoint_connector, "ckpt_wants_last", False))


def choose_ckpt_path(trainer: Any, choose: Callable[[Any], Any]) -> None:
    """Have the run that is being set up start from `choose(path)`, for the trainer's own path.

    The ranks wait for the slowest reader here, and not in the collective that comes next.
    """
    connector = trainer._checkpoint_connector

    def resume_start(checkpoint_path: Any = None, **settings: Any) -> None:
        del connector.resume_start
        path = choose(checkpoint_path)
        ranks_of(trainer).together(lambda: connector.resume_start(path, **settings))

    connector.resume_start = resume_start


def forget_overrides(trainer: Any) -> None:
    vars(trainer.fit_loop.epoch_loop).pop("update_lr_schedulers", None)
    vars(trainer._checkpoint_connector).pop("resume_start", None)
