"""`ManagedRun`: the callback that resumes and saves a `Trainer`.

Its methods come in the order of a run. Those with an `inner` wrap that method of the trainer's.
"""

from __future__ import annotations

import inspect
import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NoReturn

from transformers import TrainerCallback

from ckpt.distributed.preemption import Preemption
from ckpt.errors import FailedPreconditionError
from ckpt.frameworks.ddp import kept_apart
from ckpt.integrations import shared
from ckpt.integrations.transformers import files, internals, settings
from ckpt.integrations.transformers.epochs import Epochs
from ckpt.integrations.transformers.steps import Saved, Steps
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
        self.epochs = Epochs(trainer)
        self._begin()

    def _begin(self) -> None:
        settings.refuse_other_setups(self._trainer)
        settings.agree_on_retention(self._trainer.args, self._manager)
        self._steps = Steps(self._trainer, self._manager)
        #: The folder that the trainer is to resume from, and the step behind each such folder.
        self._start: str | None = None
        self._unpacked: dict[str, Saved] = {}
        self.epochs.begin(None)
        self._preemption: Preemption | None = None
        self._written: files.Written | None = None
        self._is_prepared = self._is_preempted = False

    def train(self, inner: _Inner, *arguments: Any, **options: Any) -> Any:
        self._begin()
        parameters = list(inspect.signature(inner).parameters.values())
        takes_it = [each for each in parameters if each.name == _RESUME or each.kind in _ANY]
        is_first = bool(arguments and takes_it and takes_it[0] is parameters[0])
        start = self._choose_start(arguments[0] if is_first else options.pop(_RESUME, None))
        with self._unpacking(start) if isinstance(start, Saved) else nullcontext(start) as folder:
            self._start = folder
            if folder and self._trainer.args.load_best_model_at_end:  # not to fail only at the end
                best = start.best if isinstance(start, Saved) else files.best_named_in(folder)
                self._open_best(best, at_end=False)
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
        if asked not in (None, True):
            found = steps.find(asked) if asked else None
            if latest is not None and not (found and found[0] is manager):
                _warn("the run starts from %s as asked, and not from its step %d", asked, latest)
            return steps.open(*found) if found else os.fspath(asked) if asked else None
        if own and latest is None and not asked:
            raise FailedPreconditionError(
                f"the manager has no step, but the Trainer has saved {own}; pass {_RESUME}=True "
                "to go on from there, or False to start afresh"
            )
        if own and latest is None:
            return own
        if (saved := steps.open(manager)) is None and asked:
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
        self.epochs.begin(resumed := self._unpacked.get(options[_RESUME]))
        if not resumed:
            self._steps.weights.survey()
        try:
            with ExitStack() as held:
                if resumed:  # early stopping would count a second evaluation of the step
                    held.enter_context(internals.setting(options["args"], "eval_on_start", False))
                if threading.current_thread() is threading.main_thread():
                    self._preemption = held.enter_context(Preemption())
                return inner(batch_size, **options)
        except _Preempted:
            shared.call_programs_handler()
            raise SystemExit(shared.TERMINATED) from None

    def load_training(self, inner: _Inner, folder: str) -> None:
        if saved := self._unpacked.get(folder):
            self._steps.restore(saved, whole=saved.notes["whole"])
            if own := saved.own.get("module"):
                self._trainer.model.load_state_dict(own, strict=False)
            self._steps.weights.set_loose_gradients(saved.own.get("gradients", []))
        inner(folder)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if not self.epochs.is_placed:
            what = f"{type(self._trainer).__name__}, which has a training loop of its own"
            raise settings.refusal(what, "call the manager from that loop")
        self._steps.weights.begin()

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        settings.refuse_uploaders(self._trainer)

    def end_step(self, inner: _Inner, *arguments: Any, **options: Any) -> None:
        """The trainer logs, evaluates and saves here, after each step and each epoch."""
        trainer = self._trainer
        inner(*arguments, **options)
        if self._preemption and self._preemption.requested(trainer.state.global_step):
            self._is_preempted = True
            if not self._written or trainer.args.save_only_model:
                with internals.setting(trainer.args, "save_only_model", False):
                    internals.save_now(trainer)
            self._tidy_up()
            self._steps.wait()
            raise _Preempted
        if not (self._is_prepared or self._written) and settings.saves_in_mid_run(trainer):
            self._steps.prepare()  # only now has the optimizer made its state
        self._is_prepared = True
        self._tidy_up()

    def save(self, inner: _Inner, *arguments: Any, **options: Any) -> None:
        trainer, state = self._trainer, self._trainer.state
        trainer.store_flos()
        # An unbroken run would not have saved here, and so could not end with this model.
        if state.best_global_step == state.global_step and not self._is_preempted:
            state.best_model_checkpoint = self._manager.path(state.global_step)
        carried = self._files_written_by(partial(inner, *arguments, **options))
        if not self._steps.group.rank:
            carried |= files.state_file(trainer, names_best=False)
        notes, own = self.epochs.notes()
        notes |= {"files": carried, "whole": not trainer.args.save_only_model}
        own["module"] = kept_apart(trainer.model_wrapped)
        own["gradients"] = self._steps.weights.loose_gradients() if notes["whole"] else []
        self._steps.save(notes, own)

    def _files_written_by(self, save: Callable[[], None]) -> dict[str, bytes]:
        """Run the subclasses' part of a save, and take what any rank has put in the folder."""
        trainer, state, group = self._trainer, self._trainer.state, self._steps.group
        folder = files.checkpoint_folder(trainer)
        self._written = written = group.together(lambda: files.Written(folder))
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
        state = self._trainer.state
        if (saved := self._open_best(state.best_model_checkpoint, at_end=True)) is None:
            inner()
            return
        state.best_model_checkpoint = saved.path
        self._steps.restore(saved, whole=False)
        with (
            self._unpacking(saved) as folder,
            internals.setting(state, "best_model_checkpoint", folder),
            internals.leaving_out_files(self._trainer),
        ):
            inner()

    def _open_best(self, path: str | None, *, at_end: bool) -> Saved | None:
        """None also for one of the trainer's own checkpoints, from before a switch."""
        steps, manager = self._steps, self._manager
        if not path or steps.group.agree(partial(files.is_own_checkpoint, path), all):
            return None
        found = steps.find(path)
        if found and found[0] is manager:
            kept, other = steps.group.agree(lambda: None, lambda _: (manager.steps, manager.best))
            if found[1] not in kept:  # it gave way to a step that the resume passed over
                if not at_end:
                    return None
                if other:
                    what = "step %d is gone, so the best that is left is loaded: step %d"
                    _warn(what, found[1], other)
                found = (manager, other) if other else None
        if not found:
            raise FailedPreconditionError(
                f"the run's best checkpoint {path} is missing; put it back, or set "
                "load_best_model_at_end=False to end with the last model"
            )
        return steps.open_best(*found)


def _union(parts: list[dict[str, bytes]]) -> dict[str, bytes]:
    return {name: data for part in parts for name, data in part.items()}
