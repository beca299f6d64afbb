"""`ManagedRun`: the callback that resumes and saves a `Trainer`.

Its methods come in the order of a run. Those with an `inner` wrap that method of the trainer's.
"""

from __future__ import annotations

import inspect
import logging
import math
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NoReturn

from transformers import EarlyStoppingCallback, TrainerCallback
from transformers.trainer_utils import has_length

from ckpt.distributed.preemption import Preemption
from ckpt.errors import FailedPreconditionError
from ckpt.frameworks.ddp import kept_apart
from ckpt.frameworks.random_state import RandomState
from ckpt.integrations import transformers_files as files
from ckpt.integrations import transformers_internals as internals
from ckpt.integrations import transformers_settings as settings
from ckpt.integrations.transformers_position import (
    FollowedLoader,
    Position,
    start_persistent_workers,
)
from ckpt.integrations.transformers_steps import Saved, Steps
from ckpt.manager.manager import CheckpointManager

_Inner = Callable[..., Any]
_RESUME = "resume_from_checkpoint"
_ANY = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
_warn = logging.getLogger("ckpt").warning


class _Preempted(BaseException):
    """It leaves the trainer's loop, once the last step is safe."""


class ManagedRun(TrainerCallback):  # type: ignore[misc]
    def __init__(self, trainer: Any, manager: CheckpointManager) -> None:
        self._trainer, self._manager = trainer, manager
        self._begin()

    def _begin(self) -> None:
        settings.refuse_other_setups(self._trainer)
        settings.agree_on_retention(self._trainer.args, self._manager)
        self._steps = Steps(self._trainer, self._manager)
        #: The folder that the trainer is to resume from, and the step behind each such folder.
        self._start: str | None = None
        self._unpacked: dict[str, Saved] = {}
        self._is_in_own_loop = False
        self._preemption: Preemption | None = None
        self._loader: FollowedLoader | None = None
        self._written: files.Written | None = None

    def train(self, inner: _Inner, *arguments: Any, **options: Any) -> Any:
        self._begin()
        parameters = list(inspect.signature(inner).parameters.values())
        takes_it = [each for each in parameters if each.name == _RESUME or each.kind in _ANY]
        is_first = bool(arguments and takes_it and takes_it[0] is parameters[0])
        start = self._choose_start(arguments[0] if is_first else options.pop(_RESUME, None))
        with self._unpacking(start) if isinstance(start, Saved) else nullcontext(start) as folder:
            self._start = folder
            if is_first:
                return inner(folder, *arguments[1:], **options)
            if any(each.kind is not each.VAR_POSITIONAL for each in takes_it):
                options[_RESUME] = folder
            return inner(*arguments, **options)

    def search(self, *_: Any, **__: Any) -> NoReturn:
        raise settings.refusal("a hyperparameter search", "its trials would resume one another")

    def _choose_start(self, asked: Any) -> Any:
        """A step, a folder of the trainer's own, or None."""
        steps, manager, output_dir = self._steps, self._manager, self._trainer.args.output_dir

        def look(_: object) -> tuple[int | None, str | None]:
            now = manager.peek()
            return max(now.staged, default=now.latest), files.last_own_checkpoint(output_dir)

        latest, own = steps.group.agree(lambda: None, look)
        if asked is False and latest is not None:
            raise FailedPreconditionError(
                f"{_RESUME}=False would start afresh among the steps of a run that has reached "
                f"{manager.path(latest)}; give the new run a new folder"
            )
        if (step := steps.step_at(asked)) is not None:
            return steps.open(step)
        if asked not in (None, True):
            if latest is not None:
                _warn("the run starts from %s as asked, and not from its step %d", asked, latest)
            return os.fspath(asked) if asked else None
        if own and latest is None and not asked:
            raise FailedPreconditionError(
                f"the manager has no step, but the Trainer has saved {own}; pass {_RESUME}=True "
                "to go on from there, or False to start afresh"
            )
        if own and latest is None:
            return own
        if (saved := steps.open()) is None and asked:
            raise FailedPreconditionError(
                f"{_RESUME}=True, but neither {manager} nor {output_dir} has a checkpoint; leave "
                "it out to resume only where there is one"
            )
        return saved

    @contextmanager
    def _unpacking(self, saved: Saved) -> Iterator[str]:
        with files.unpacked(saved.step, saved.notes["files"]) as folder:
            self._unpacked[folder] = saved
            yield folder

    def load_model(self, inner: _Inner, folder: str, *arguments: Any, **options: Any) -> None:
        """A step's model is restored with its optimizer. Only a subclass may need it sooner."""
        if (saved := self._unpacked.get(folder)) is None:
            inner(folder, *arguments, **options)
        elif internals.has_own_model_files(self._trainer):
            self._steps.restore(saved, whole=False)
            with internals.leaving_out_files(self._trainer):
                inner(folder, *arguments, **options)

    def run_loop(self, inner: _Inner, batch_size: int | None = None, **options: Any) -> Any:
        if options.get("trial") is not None:
            self.search()
        if self._start and not options.get(_RESUME):  # a subclass's `train` has dropped it
            options[_RESUME] = self._start
            internals.load_model_now(self._trainer, self._start)
        self._resumed = self._unpacked.get(options[_RESUME])
        try:
            with ExitStack() as held:
                if self._resumed:  # early stopping would count a second evaluation of the step
                    held.enter_context(internals.setting(options["args"], "eval_on_start", False))
                if threading.current_thread() is threading.main_thread():
                    self._preemption = held.enter_context(Preemption())
                return inner(batch_size, **options)
        except _Preempted:
            if callable(handler := signal.getsignal(signal.SIGTERM)):
                handler(signal.SIGTERM, None)
            raise SystemExit(128 + signal.SIGTERM) from None

    def find_position(
        self, inner: _Inner, max_steps: int, per_epoch: int, epochs: int, *arguments: Any
    ) -> tuple[int, int]:
        """The epoch to start with, and how many of its batches to skip."""
        epoch, batches = inner(max_steps, per_epoch, epochs, *arguments)
        trainer, self._is_in_own_loop = self._trainer, True
        self._position = Position(epoch, batches)
        #: What the step holds for this rank, until the first epoch has taken it up.
        self._own: dict[str, Any] = {}
        #: Whether the run has no step left, and whether its first epoch has none.
        self._is_over = self._skips_rest = False
        self._lacks_first_pass = self._resumed is not None
        if not (saved := self._resumed):
            return epoch, batches
        args, state, notes, rank = trainer.args, trainer.state, saved.notes, self._steps.group.rank
        state.compute_steps(args, max_steps)
        if notes["best"]:
            state.best_model_checkpoint = self._manager.path(notes["best"])
        files.restore_callbacks(trainer)
        self._is_over = state.global_step >= max_steps or self._has_stopped_early()
        if not (notes["whole"] or self._is_over):
            raise FailedPreconditionError(
                f"{self._manager.path(saved.step)} was saved with save_only_model, so the run "
                "cannot go on as it was. Restore its 'model/*', and train in a new folder"
            )
        if self._is_over:
            _warn("the run has ended at step %d already, so nothing is trained", saved.step)
        self._own = dict(notes["ranks"][rank]) if rank < len(notes["ranks"]) else {}
        if not notes["whole"] or args.ignore_data_skip or notes["batching"] != self._batching():
            return (epochs, 0) if self._is_over else (epoch, batches)
        return self._take_up_position(notes, per_epoch, epochs)

    def _take_up_position(self, notes: Any, per_epoch: int, epochs: int) -> tuple[int, int]:
        args = self._trainer.args
        self._position = position = Position(**self._own["position"])
        steps = math.ceil(position.batches / args.gradient_accumulation_steps)
        # The trainer also ends an epoch when it stops, and a longer run goes on within that epoch.
        was_cut_short = notes["stops"] and steps < per_epoch and not notes["stops_epoch"]
        if position.has_ended and (self._is_over or not was_cut_short):
            return epochs if self._is_over else position.epoch + 1, 0
        position.has_ended, self._skips_rest = False, self._is_over or notes["stops_epoch"]
        return position.epoch, steps * args.gradient_accumulation_steps

    def _has_stopped_early(self) -> bool:
        return any(
            each.early_stopping_patience_counter >= max(each.early_stopping_patience, 1)
            for each in self._trainer.callback_handler.callbacks
            if isinstance(each, EarlyStoppingCallback)
        )

    def _batching(self) -> list[int]:
        """With other such numbers, a position among the batches means something else."""
        args, data = self._trainer.args, self._trainer.train_dataset
        size = self._trainer.get_total_train_batch_size(args)
        length = len(data) if has_length(data) else -1
        return [args.world_size, args.gradient_accumulation_steps, size, length]

    def load_training(self, inner: _Inner, folder: str) -> None:
        if saved := self._unpacked.get(folder):
            self._steps.restore(saved, whole=saved.notes["whole"])
            self._restore_own_buffers(saved)
        inner(folder)

    def _restore_own_buffers(self, saved: Saved) -> None:
        for own in saved.notes["ranks"][self._steps.group.rank :][:1]:
            if own.get("module"):
                self._trainer.model.load_state_dict(own["module"], strict=False)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if not self._is_in_own_loop:
            what = f"{type(self._trainer).__name__}, which has a training loop of its own"
            raise settings.refusal(what, "call the manager from that loop")
        self._steps.note_base()
        if self._position.at_start:
            internals.set_unlogged_loss(self._trainer, *self._own["loss"])
        for name in self._resumed.notes["evaluated"] if self._resumed else ():
            start_persistent_workers(self._trainer.get_eval_dataloader(name))

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        settings.refuse_uploaders(self._trainer)
        if self._own:
            RandomState().load_state_dict(self._own["rng"])

    def run_epoch(self, inner: _Inner, **options: Any) -> None:
        if self._position.epoch != options["epoch"]:
            self._position = Position(options["epoch"])
        elif self._own and self._position.batches:  # again, as callbacks may have drawn since
            RandomState().load_state_dict(self._own["rng"])
        if self._skips_rest:  # only what comes at the epoch's end is left to do
            options["num_update_steps_per_epoch"] = 0
            self._trainer.control.should_training_stop = self._is_over
            self._trainer.control.should_epoch_stop = not self._is_over
        if self._lacks_first_pass and options["epoch"]:
            self._lacks_first_pass = False
            start_persistent_workers(options["train_dataloader"])
        self._own, self._skips_rest = {}, False
        self._loader = FollowedLoader(options["train_dataloader"], self._position)
        inner(**options | {"train_dataloader": self._loader})

    def skip_batches(self, inner: _Inner, dataloader: Any, num_batches: int) -> Any:
        if not isinstance(dataloader, FollowedLoader):
            return inner(dataloader, num_batches)
        dataloader.skipping = inner
        return dataloader

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self._position.has_ended = True

    def end_step(self, inner: _Inner, *arguments: Any, **options: Any) -> None:
        """The trainer logs, evaluates and saves here, after each step and each epoch."""
        trainer = self._trainer
        inner(*arguments, **options)
        if self._preemption and self._preemption.requested(trainer.state.global_step):
            if not self._written or trainer.args.save_only_model:
                with internals.setting(trainer.args, "save_only_model", False):
                    internals.save_now(trainer)
            self._tidy_up()
            self._steps.wait()
            raise _Preempted
        self._tidy_up()

    def checkpoint_folder(self) -> str:
        name = files.folder_name(self._trainer.state.global_step)
        return os.path.join(self._trainer.args.output_dir, name)

    def save(self, inner: _Inner, *arguments: Any, **options: Any) -> None:
        trainer, state, control = self._trainer, self._trainer.state, self._trainer.control
        if self._loader is None:
            raise settings.refusal("a save before the first epoch", "call trainer.save_model()")
        trainer.store_flos()
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = self._manager.path(state.global_step)
        carried = self._files_written_by(partial(inner, *arguments, **options))
        best = self._steps.step_at(state.best_model_checkpoint)
        if not self._steps.group.rank:
            carried |= files.state_file(trainer, names_best=best is None)
        self._loader.note_last_batch()
        notes = {
            "files": carried,
            "whole": not trainer.args.save_only_model,
            "best": best,
            "batching": self._batching(),
            "evaluated": internals.kept_eval_loaders(trainer),
            "stops": control.should_training_stop,
            "stops_epoch": control.should_epoch_stop,
        }
        own = {
            "rng": RandomState().state_dict(),
            "position": vars(self._position),
            "loss": internals.unlogged_loss(trainer),
            "module": kept_apart(trainer.model_wrapped),
        }
        self._steps.save(notes, own)

    def _files_written_by(self, save: Callable[[], None]) -> dict[str, bytes]:
        """Run the subclasses' part of a save, and take what any rank has put in the folder."""
        trainer, state, group = self._trainer, self._trainer.state, self._steps.group
        self._written = written = group.together(lambda: files.Written(self.checkpoint_folder()))
        with (
            internals.leaving_out_files(trainer),
            internals.setting(state, "best_model_checkpoint", state.best_model_checkpoint),
            self._sparing_own_checkpoints(),
        ):
            save()
        group.together(lambda: None)
        is_reader = trainer.args.local_process_index == 0
        carried = group.agree(written.read if is_reader else dict, _union)
        group.together(written.remove)
        return carried

    def _tidy_up(self) -> None:
        """The folder has stayed for `on_save`, as callbacks expect it."""
        written, self._written = self._written, None
        if written:
            self._steps.group.together(lambda: None)
            written.remove_empty_folders()

    def _sparing_own_checkpoints(self) -> Any:
        """The trainer would rotate the folders from before a switch, and one may be the best."""
        return internals.setting(self._trainer.args, "save_total_limit", None)

    def finish(self, inner: _Inner, *arguments: Any, **options: Any) -> Any:
        self._steps.wait()
        with self._sparing_own_checkpoints():
            return inner(*arguments, **options)

    def load_best(self, inner: _Inner) -> None:
        state, steps, manager = self._trainer.state, self._steps, self._manager
        if (best := steps.step_at(state.best_model_checkpoint)) is None:
            inner()  # it is one of the trainer's own checkpoints, from before the switch
            return
        step = steps.group.agree(
            lambda: None, lambda _: best if best in manager.steps else manager.best
        )
        if step is not None and step != best:  # it gave way to a step that the resume passed over
            _warn("step %d is gone, so the best that is left is loaded: step %d", best, step)
            state.best_model_checkpoint = manager.path(best := step)
        saved = steps.open(best)
        assert saved is not None
        steps.restore(saved, whole=False)
        with (
            self._unpacking(saved) as folder,
            internals.setting(state, "best_model_checkpoint", folder),
            internals.leaving_out_files(self._trainer),
        ):
            inner()


def _union(parts: list[dict[str, bytes]]) -> dict[str, bytes]:
    return {name: data for part in parts for name, data in part.items()}
