"""`ManagerCheckpoint`: when `fit` saves, and how it finds its place again."""

from __future__ import annotations

import inspect
import json
import signal
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from numbers import Real
from typing import Any

import keras
import numpy as np

from ckpt.distributed.preemption import Preemption
from ckpt.errors import InvalidArgumentError, UnimplementedError
from ckpt.frameworks.jax import is_job_of_many
from ckpt.frameworks.objects.notes import Notes
from ckpt.frameworks.torch import rank_among_many
from ckpt.fs.resolving.resolve import PathLike
from ckpt.integrations import shared
from ckpt.integrations.best import BestScores
from ckpt.integrations.keras import internals
from ckpt.integrations.keras.freezing import Freezing
from ckpt.integrations.keras.generators import get_generators
from ckpt.integrations.keras.replay import Replay
from ckpt.manager.for_trainers import ranking_metric
from ckpt.manager.manager import CheckpointManager
from ckpt.saving.background import IfBusy


class ManagerCheckpoint(keras.callbacks.Callback):  # type: ignore[misc]
    """A callback with which `fit` saves in the background, and goes on from the latest step.

        model.fit(x, y, epochs=10, callbacks=[ManagerCheckpoint(ckpt.CheckpointManager("run"))])

    Steps are numbered by the batches that have been trained on. It saves after every
    `every_n_train_steps` of them, or else after every `every_n_epochs` epochs, and when training
    ends. A step at an epoch's end has the logs as its metrics, and is also saved if the manager
    would keep it among its best. `manager` may be just a folder.

    A step holds the model under "model", with its optimizer. It also holds the random generators,
    and the state of Keras's callbacks and of any with `state_dict` and `load_state_dict`. A resume
    reads the data again as far as the run had, unless it is arrays, and warns if it differs.

    While training runs it takes over SIGTERM: it saves after the batch, calls the program's own
    handler if it has one, and raises `SystemExit`. It works in one process.
    """

    def __init__(
        self,
        manager: CheckpointManager | PathLike,
        *,
        every_n_train_steps: int | None = None,
        every_n_epochs: int | None = None,
        if_busy: IfBusy = "wait",
    ) -> None:
        super().__init__()
        self.manager = shared.as_manager(manager)
        self._every_n_steps, self._every_n_epochs = shared.intervals(
            every_n_train_steps, every_n_epochs
        )
        self._if_busy = shared.checked_if_busy(if_busy)

    def on_train_begin(self, logs: object = None) -> None:
        if rank_among_many() is not None or is_job_of_many():
            raise UnimplementedError("ManagerCheckpoint works in one process, and here are several")
        fit = internals.Fit()
        fit.callbacks[:] = [each for each in fit.callbacks if not isinstance(each, _Run)]
        fit.callbacks.append(run := _Run(self, fit))
        run.set_model(self.model)


class _Run(keras.callbacks.Callback):  # type: ignore[misc]
    """The work for one `fit`. As the last callback, it sees what all the others have done."""

    def __init__(self, settings: ManagerCheckpoint, fit: internals.Fit) -> None:
        super().__init__()
        self._settings, self._manager, self._fit = settings, settings.manager, fit
        #: The epoch that is under way, the steps before it, and its batches so far.
        self._epoch, self._steps, self._batch = fit.first_epoch, 0, 0
        #: The step that a save was last due at.
        self._due = 0
        #: The ends of this epoch's executions, which Keras may tell of late and in any order.
        self._ends: list[int] = []
        #: Each epoch's number and logs, for a `CSVLogger` that starts its file anew.
        self._logs: list[Any] = []
        self._replay = Replay(fit)
        self._best = None if ranking_metric(self._manager) is None else BestScores(self._manager)
        self._preemption: Preemption | None = None
        self._held = ExitStack()

    def on_train_begin(self, logs: object = None) -> None:
        internals.start_at(self.model, None)
        self._freezing = Freezing(self.model)
        self._fit.put_off_last_swap()
        if self._manager.latest is not None:
            self._fit.build()
        if self._manager.restore(state := self._state({})) is not None:
            self._resume(state["fit"].values)
        self._fit.data.pass_through(self._run_epoch)
        if threading.current_thread() is threading.main_thread():
            self._preemption = self._held.enter_context(_FitPreemption(self._fit))

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        internals.start_at(self.model, None)  # or a later `fit` would start here too
        self._epoch = epoch

    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        self._ends.append(min(batch + 1, self._fit.data.batches_in_pass or batch + 1))

    def on_test_begin(self, logs: object = None) -> None:
        self._replay.follow_validation()

    def on_epoch_end(self, epoch: int, logs: Mapping[str, Any] | None = None) -> None:
        every, metrics = self._settings._every_n_epochs, self._metrics(logs or {})
        self._epoch, self._steps = epoch + 1, self._steps + max([self._batch, *self._ends])
        self._batch, self._ends = 0, []
        if self._rewriting_loggers():
            self._logs.append((epoch, dict(logs or {})))
        # The last step is saved here, since `fit` may next put averages or best weights in place.
        is_last = self.model.stop_training or self._epoch >= self._fit.epochs
        is_best = self._best and self._best.would_keep(self._steps, metrics)
        is_due = self._is_due() or bool(every and self._epoch % every == 0)
        self._save_if(is_due, metrics, is_needed=bool(is_last or is_best))
        if self._epoch >= self._fit.epochs:
            self._fit.end_last_swap()

    def on_train_end(self, logs: object = None) -> None:
        internals.start_at(self.model, None)
        with self._held:
            self._manager.wait()

    def _resume(self, saved: dict[str, Any]) -> None:
        epoch, epochs = saved["epoch"], self._fit.epochs
        self._due = saved["steps"] + saved["batch"]
        self._take_up_callbacks(saved)
        self._rewrite_logs(saved)
        if epoch >= epochs:
            self._fit.end_last_swap()
        # `initial_epoch` may ask for a later epoch, or begin where an earlier `fit` has ended.
        is_new_fit = self._epoch > epoch or self._epoch == epoch == saved["epochs"]
        if saved["is_stopped"] or epoch >= epochs or is_new_fit:
            self._steps = self._due
            self._epoch = max(self._epoch, epoch, epochs if saved["is_stopped"] else 0)
        else:
            self._epoch, self._steps, self._batch = epoch, saved["steps"], saved["batch"]
            self._require_same_layout(saved)
            self._replay.skip_to(epoch, saved["replay"])
        self._freezing.load_state_dict(saved["freezing"])
        if not self._batch:
            self._replay.finish(saved["random"], is_in_epoch=False)
        internals.start_at(self.model, self._epoch)

    def _require_same_layout(self, saved: dict[str, Any]) -> None:
        for name, now in self._fit.data.layout.items() if self._batch else ():
            if now != (then := saved["layout"][name]):
                raise InvalidArgumentError(
                    f"{self._manager.path(self._due)} was saved within an epoch, with {name}={then}"
                    f" and not {now}; finish that epoch as it was, or pass "
                    f"initial_epoch={self._epoch + 1} to leave out its rest"
                )

    def _run_epoch(self, executions: Iterator[internals.Execution]) -> Iterator[Any]:
        if self._batch:
            self._catch_up(executions)
        for first, last, iterator in executions:
            # In an epoch of unknown length this may be the end, and Keras cannot resume at that.
            if self._fit.data.batches_in_pass and first:
                self._batch = first
                self._save_if(self._is_due(), {})
            self._freezing.before_batch()
            yield first, last, iterator

    def _catch_up(self, executions: Iterator[internals.Execution]) -> None:
        """Pass the batches that were trained on, and undo what beginning the epoch again did."""
        self._manager.restore(state := self._state({}), self._due)
        saved = state["fit"].values
        for _, last, iterator in executions:
            self._fit.data.read(iterator)
            if last + 1 >= self._batch:
                break
        for variable, value in zip(self.model.metrics_variables, saved["metrics"], strict=True):
            variable.assign(value)
        self._freezing.load_state_dict(saved["freezing"])
        self._take_up_callbacks(saved)
        self._replay.finish(saved["random"], is_in_epoch=True)

    def _is_due(self) -> bool:
        every = self._settings._every_n_steps
        return bool(every and (self._steps + self._batch) // every > self._due // every)

    def _save_if(self, is_due: bool, metrics: dict[str, float], is_needed: bool = False) -> None:
        step = self._steps + self._batch
        is_preempted = bool(self._preemption and self._preemption.requested(step))
        if is_due or is_needed or is_preempted:
            self._due = step
            if_busy = "wait" if is_needed or is_preempted else self._settings._if_busy
            state = self._state(self._progress())
            self._manager.save_async(step, state, metrics=metrics, if_busy=if_busy)
            if self._best and is_needed:
                self._best.note(step, metrics)
        if is_preempted:
            self.on_train_end()
            shared.call_programs_handler()
            raise SystemExit(shared.TERMINATED)

    def _metrics(self, logs: Mapping[str, Any]) -> dict[str, float]:
        """An epoch that was not validated is not ranked. After any other, a lack is an error."""
        metrics = {name: float(value) for name, value in logs.items() if isinstance(value, Real)}
        is_skipped = self._fit.validates and not any(name.startswith("val_") for name in metrics)
        return (
            {} if is_skipped and ranking_metric(self._manager) not in (None, *metrics) else metrics
        )

    def _state(self, progress: dict[str, Any]) -> dict[str, Any]:
        return {"model": self.model, "fit": Notes(progress)}

    def _progress(self) -> dict[str, Any]:
        progress = {
            "epoch": self._epoch,
            "epochs": self._fit.epochs,
            "steps": self._steps,
            "batch": self._batch,
            "is_stopped": bool(self.model.stop_training),
            "random": get_generators(),
            "replay": self._replay.state_dict(),
            "freezing": self._freezing.state_dict(),
            "logs": json.dumps(self._logs, default=lambda each: np.asarray(each).tolist()),
            "callbacks": {name: _state_of(each) for name, each in self._callbacks().items()},
        }
        if self._batch:
            progress["layout"] = self._fit.data.layout
            progress["metrics"] = [each.numpy() for each in self.model.metrics_variables]
        return progress

    def _take_up_callbacks(self, saved: dict[str, Any]) -> None:
        """A callback that is new since the save starts afresh."""
        for name, callback in self._callbacks().items():
            if (state := saved["callbacks"].get(name)) is None:
                continue
            if hasattr(callback, "load_state_dict"):
                callback.load_state_dict(state)
            else:
                vars(callback).update(state)

    def _rewriting_loggers(self) -> list[Any]:
        loggers = (
            each for each in self._fit.callbacks if isinstance(each, keras.callbacks.CSVLogger)
        )
        return [each for each in loggers if not each.append]

    def _rewrite_logs(self, saved: dict[str, Any]) -> None:
        self._logs = json.loads(saved["logs"])
        for logger in self._rewriting_loggers():
            for epoch, logs in self._logs:
                logger.on_epoch_end(epoch, logs)

    def _callbacks(self) -> dict[str, Any]:
        """Those with state, each named by its class and its place among those of that class."""
        named, counts = {}, Counter[str]()
        for each in self._fit.callbacks:
            if hasattr(each, "load_state_dict") or internals.state_names(each):
                kind = type(each).__name__
                named[f"{kind}_{counts[kind]}"] = each
                counts[kind] += 1
        return named


class _FitPreemption(Preemption):
    """Keras tells no callback when `fit` fails, so a later signal or `fit` ends the block."""

    def __init__(self, fit: internals.Fit) -> None:
        super().__init__()
        self._fit = fit

    def __enter__(self) -> Preemption:
        earlier = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
        if isinstance(earlier, _FitPreemption):
            earlier._end_unless_running_at(inspect.currentframe())
        return super().__enter__()

    def _note(self, number: int, frame: Any) -> None:
        super()._note(number, frame)
        self._end_unless_running_at(frame)

    def _end_unless_running_at(self, frame: Any) -> None:
        if not self._fit.is_running_at(frame):
            self.__exit__(None, None, None)


def _state_of(callback: Any) -> Any:
    if hasattr(callback, "load_state_dict"):
        return callback.state_dict()
    return {name: getattr(callback, name) for name in internals.state_names(callback)}
