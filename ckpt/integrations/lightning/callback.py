"""`ManagerCheckpoint`: when to save, and what a resume needs beyond what Lightning saves."""

from __future__ import annotations

import threading
from contextlib import ExitStack
from functools import partial
from typing import Any

from ckpt.distributed.preemption import Preemption
from ckpt.errors import NotFoundError, UnimplementedError
from ckpt.frameworks.ddp import kept_apart
from ckpt.frameworks.random_state import RandomState
from ckpt.fs.resolving.resolve import PathLike
from ckpt.integrations import shared
from ckpt.integrations.best import BestScores
from ckpt.integrations.lightning import internals
from ckpt.integrations.lightning.gradients import gradients_so_far, put_back_gradients
from ckpt.integrations.lightning.hparams import Hyperparameters
from ckpt.integrations.lightning.packages import PACKAGES, Checkpoint, package_of, ranks_of
from ckpt.integrations.lightning.steps import StepReader
from ckpt.manager.for_trainers import ranking_metric
from ckpt.manager.manager import CheckpointManager
from ckpt.saving.background import IfBusy

#: ckpt's entry in Lightning's checkpoint: a list of what each rank has to itself.
_RANKS = "ckpt_ranks"
#: Its entry for accumulated gradients. The name "optimizer" keeps them from passing for weights.
_GRADIENTS = "ckpt_gradients"
_LOADERS = "combined_loader"


class ManagerCheckpoint(Checkpoint):  # type: ignore[misc]
    """A callback in place of `ModelCheckpoint`. Steps are numbered by `trainer.global_step`.

        saving = ManagerCheckpoint(ckpt.CheckpointManager("run"), every_n_train_steps=1000)
        Trainer(callbacks=[saving]).fit(model, loader)

    It saves in the background after every `every_n_train_steps` optimizer steps, or else after
    every `every_n_epochs` epochs, and when training ends. If the manager keeps its best steps, it
    also saves whenever a validation or an epoch ends with such a score. With `resume`, a `fit` that
    is given no `ckpt_path` goes on from the manager's latest sound step, which is also what
    `ckpt_path="last"` means. `manager` may be just a folder.

    While training runs it takes over SIGTERM: after one to any rank, all save the same step, call
    the program's own handler if it has one, and raise Lightning's `SIGTERMException`. It works on
    one device and under DDP, with `lightning` and with `pytorch_lightning`.

    No class is stored, so a dataclass among the hyperparameters comes back as a dict. A module or a
    function among them is left out, or refused if the constructor has another as its default.
    """

    def __init__(
        self,
        manager: CheckpointManager | PathLike,
        *,
        every_n_train_steps: int | None = None,
        every_n_epochs: int | None = None,
        if_busy: IfBusy = "wait",
        resume: bool = True,
    ) -> None:
        self.manager = shared.as_manager(manager)
        self._every_n_steps, self._every_n_epochs = shared.intervals(
            every_n_train_steps, every_n_epochs
        )
        self._if_busy, self._resume = shared.checked_if_busy(if_busy), resume
        self._begin_run()

    def _begin_run(self) -> None:
        self._step_before_batch = 0
        self._saved: int | None = None
        #: Whether this step is to be saved as soon as its validation or its epoch has ended.
        self._is_due = False
        #: Whether this step has a score that the manager would keep it for.
        self._is_best = False
        #: Only the first rank has them, and only if the manager keeps its best steps.
        self._best_scores: BestScores | None = None
        self._hyperparameters: list[Hyperparameters] = []
        #: The step and the metrics of the last validation or epoch's end, which the trainer keeps.
        self._scored: tuple[int, dict[str, Any]] = -1, {}
        #: The scores that were from an earlier step even when they were noted.
        self._stale: dict[str, Any] = {}
        self._validated: int | None = None
        self._random_state: dict[str, Any] | None = None
        self._resumed_scores: dict[str, Any] = {}
        self._resumed_gradients: dict[str, Any] = {}
        self._preemption: Preemption | None = None
        self._is_preempted = False
        self._held = ExitStack()

    @property
    def best_model_path(self) -> str:
        """What `ckpt_path="best"` means. With nothing to rank by, it is the latest step."""
        step = self.manager.best
        if step is None and ranking_metric(self.manager) is None:
            step = self.manager.latest
        return "" if step is None else self.manager.path(step)

    @best_model_path.setter
    def best_model_path(self, path: str) -> None:
        """Lightning copies it from a process that it spawned, but the folder knows already."""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        strategy, plain = trainer.strategy, package_of(trainer).strategies.Strategy
        if type(strategy).load_checkpoint is not plain.load_checkpoint:
            raise UnimplementedError(
                f"{type(strategy).__name__} reads and writes checkpoints in a way of its own; "
                "ManagerCheckpoint works on one device and under DDP"
            )
        strategy.checkpoint_io = reader = StepReader(self.manager, strategy.checkpoint_io)
        self._begin_run()
        if stage == "fit" and not trainer.fast_dev_run:
            owners = (each for each in (pl_module, trainer.datamodule) if each is not None)
            self._hyperparameters = list(map(Hyperparameters, owners))
        internals.choose_ckpt_path(trainer, partial(self._start_from, trainer, reader))

    def _start_from(self, trainer: Any, reader: StepReader, path: Any) -> Any:
        """With no step yet, "last" is what Lightning made of it, such as its own `last.ckpt`."""
        is_fit, ranks = trainer.state.fn == "fit", ranks_of(trainer)
        if not internals.wants_last(trainer):
            resumes = is_fit and self._resume and not trainer.fast_dev_run
            return path or (reader.find_latest(ranks) if resumes else None)
        if not (path := reader.find_latest(ranks) or path) and not is_fit:
            raise NotFoundError(f'ckpt_path="last" needs a step, and {self.manager} has none')
        return path

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """A rank that is new keeps its random generators, and gets the first rank's loaders."""
        if trainer.state.fn != "fit":
            return
        self._resumed_gradients = checkpoint.get(_GRADIENTS, {}).get("optimizer", {})
        if trainer.global_rank < len(saved := checkpoint.get(_RANKS, ())):
            own = saved[trainer.global_rank]
            self._random_state = own["rng"]
            self._resumed_scores = own.get("scores") or {}
            if own.get("module"):
                pl_module.load_state_dict(pl_module.state_dict() | own["module"])
            if own["loaders"]:
                checkpoint["loops"]["fit_loop"]["state_dict"][_LOADERS] = own["loaders"]

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        internals.go_on_to_next_epoch_if_ended(trainer)
        if self._random_state:  # only now, since starting the loaders has drawn numbers
            RandomState().load_state_dict(self._random_state)
        self._random_state, self._saved = None, trainer.global_step
        if self._resumed_gradients:
            put_back_gradients(pl_module, self._resumed_gradients)
            self._resumed_gradients, self._step_before_batch = {}, trainer.global_step
        ranks_of(trainer).agree(lambda: None, self._read_best_scores)
        trainer.callback_metrics.update(self._resumed_scores)
        self._scored = -1, self._resumed_scores  # they are no scores of the steps to come
        # Lightning's own handler hears only the first rank, and may stop between optimizer steps.
        if threading.current_thread() is threading.main_thread():
            internals.put_back_programs_handler(trainer)
            self._preemption = self._held.enter_context(Preemption())

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        self._step_before_batch = trainer.global_step

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        step, every = trainer.global_step, self._every_n_steps
        # The step stands still while gradients accumulate, and leaps with several optimizers.
        self._is_due |= bool(every and step // every > self._step_before_batch // every)
        if self._preemption and step > self._step_before_batch:
            self._is_preempted = self._preemption.requested(step)
        self._is_due |= self._is_preempted or step == trainer.max_steps
        if self._is_due and not (trainer.is_last_batch or internals.validates_after_batch(trainer)):
            internals.step_plateau_schedulers_now(trainer, "step")
            self._save(trainer)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._validated = trainer.global_step
            self._note_scores(trainer)
            if self._is_due and not trainer.is_last_batch:
                self._save(trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        every = self._every_n_epochs
        self._note_scores(trainer)
        internals.step_plateau_schedulers_now(trainer, "epoch")
        if trainer.should_stop or trainer.current_epoch + 1 == trainer.max_epochs:
            self._start_saving(trainer, "wait")  # at the end, a callback may swap in its averages
        if (
            self._is_due
            or self._is_preempted
            or (every and (trainer.current_epoch + 1) % every == 0)
        ):
            self._save(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._start_saving(trainer, "wait")
        self._finish(trainer)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        internals.forget_overrides(trainer)
        self._preemption = None
        self._held.__exit__(type(exception), exception, exception.__traceback__)

    def _save(self, trainer: Any) -> None:
        self._start_saving(trainer, self._if_busy)
        if self._is_preempted:
            self._finish(trainer)

    def _finish(self, trainer: Any) -> None:
        """Wait for the last save, and stop the program if a signal has come, however late."""
        ranks_of(trainer).agree(lambda: None, lambda _: self.manager.wait())
        preemption, self._preemption = self._preemption, None
        is_preempted = preemption and preemption.requested(trainer.global_step)
        self._held.close()
        if is_preempted:
            shared.call_programs_handler()
            raise package_of(trainer).utilities.exceptions.SIGTERMException

    def _start_saving(self, trainer: Any, if_busy: IfBusy) -> None:
        """All ranks have the same weights, so the first alone copies and writes them."""
        step, is_best = trainer.global_step, self._is_best
        self._is_due = self._is_best = False
        if trainer.fast_dev_run or (step == self._saved and not is_best):
            return
        if_busy = "wait" if is_best and if_busy == "skip" else if_busy
        checkpoint, metrics = internals.dump_checkpoint(trainer), self._metrics(trainer)
        for each in self._hyperparameters:
            each.make_storable(checkpoint)
        if is_best and step == self._step_before_batch:  # a validation amid accumulation
            checkpoint[_GRADIENTS] = {"optimizer": gradients_so_far(trainer)}
        loaders = checkpoint["loops"]["fit_loop"]["state_dict"].get(_LOADERS)
        own = {"rng": RandomState().state_dict(), "loaders": loaders}
        own["module"] = kept_apart(trainer.strategy.model)
        own["scores"] = internals.plateau_scores(trainer)

        def start(ranks: list[dict[str, Any]]) -> bool:
            state = checkpoint | {_RANKS: ranks}
            saving = self.manager.save_async(step, state, metrics=metrics, if_busy=if_busy)
            if saving and self._best_scores:
                self._best_scores.note(step, metrics)
            return bool(saving)

        if ranks_of(trainer).agree(lambda: own, start):
            self._saved = step

    def _note_scores(self, trainer: Any) -> None:
        self._stale = self._stale_scores(trainer)
        self._scored = trainer.global_step, dict(trainer.callback_metrics)
        best, scores = self._best_scores, self._fresh_scores(trainer)
        self._is_best |= ranks_of(trainer).agree(
            lambda: None, lambda _: bool(best and best.would_keep(trainer.global_step, scores))
        )
        self._is_due |= self._is_best

    def _read_best_scores(self, _: object) -> None:
        if ranking_metric(self.manager) is not None:
            self._best_scores = BestScores(self.manager)

    def _stale_scores(self, trainer: Any) -> dict[str, Any]:
        step, scores = self._scored
        return self._stale if step == trainer.global_step else scores

    def _fresh_scores(self, trainer: Any) -> dict[str, float]:
        """The metrics of this step alone: an earlier validation scored other weights."""
        stale = self._stale_scores(trainer)
        return {
            name: float(value)
            for name, value in trainer.callback_metrics.items()
            if not _is_same_score(value, stale.get(name))
        }

    def _metrics(self, trainer: Any) -> dict[str, float]:
        metrics, wanted = self._fresh_scores(trainer), ranking_metric(self.manager)
        # After a validation the manager is to say that its metric is not among them.
        is_ranked = wanted is None or wanted in metrics or self._validated == trainer.global_step
        return metrics if is_ranked else {}


for _package in PACKAGES:
    internals.note_requests_for_last(_package, ManagerCheckpoint)


def _is_same_score(value: Any, other: Any) -> bool:
    """Each look at the trainer's metrics gives new tensors, but a score keeps its memory."""
    if hasattr(value, "data_ptr") and hasattr(other, "data_ptr"):
        return bool(value.data_ptr() == other.data_ptr())
    return value is other
