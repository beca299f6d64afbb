"""The files of a `Trainer`'s folder `checkpoint-N` that a step carries."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import fields
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import EarlyStoppingCallback, TrainerControl, TrainerState
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from ckpt.errors import DataLossError


def checkpoint_folder(trainer: Any) -> str:
    """Where the trainer itself would save now."""
    return str(
        Path(trainer.args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{trainer.state.global_step}")
    )


def last_own_checkpoint(output_dir: str) -> str | None:
    """The last checkpoint that the trainer finished writing in its own way."""
    found = Path(output_dir).glob(f"{PREFIX_CHECKPOINT_DIR}-[0-9]*")
    folders = [str(each) for each in found if each.name[-1].isdecimal() and is_own_checkpoint(each)]
    return max(folders, key=lambda name: (len(name), name), default=None)


def is_own_checkpoint(path: str | Path) -> bool:
    """A state alone is what a kill leaves of a step's save."""
    return os.path.isfile(os.path.join(path, TRAINER_STATE_NAME)) and len(os.listdir(path)) > 1


def best_named_in(folder: str) -> str | None:
    path = Path(folder, TRAINER_STATE_NAME)
    return json.loads(path.read_bytes()).get("best_model_checkpoint") if path.is_file() else None


def write_state(trainer: Any, folder: str) -> None:
    """For a subclass to read. That of a checkpoint from before a switch stays as it is."""
    for name, data in state_file(trainer, names_best=True).items():
        if not (path := Path(folder, name)).exists():
            path.write_bytes(data)


def state_file(trainer: Any, *, names_best: bool) -> dict[str, bytes]:
    """As the trainer writes it, but without its deep copy and indents, which a long log makes slow.

    The trainer warns as it resumes if the best checkpoint that is named there is no folder.
    """
    state = {field.name: getattr(trainer.state, field.name) for field in fields(trainer.state)}
    callbacks = TrainerState(stateful_callbacks=[*_stateful(trainer), TrainerControl()])
    state["stateful_callbacks"] = callbacks.stateful_callbacks
    if not names_best:
        state["best_model_checkpoint"] = None
    return {TRAINER_STATE_NAME: json.dumps(state).encode()}


def restore_callbacks(trainer: Any) -> None:
    """The callbacks stay the program's own objects, and early stopping takes a new patience."""
    states = trainer.state.stateful_callbacks.items()
    saved = {name: iter(each if isinstance(each, list) else [each]) for name, each in states}
    for callback in _stateful(trainer):
        state: dict[str, Any] = next(saved.get(type(callback).__name__, iter(())), {})
        arguments = {} if isinstance(callback, EarlyStoppingCallback) else state.get("args", {})
        arguments = {name: each for name, each in arguments.items() if name in vars(callback)}
        for name, value in (arguments | state.get("attributes", {})).items():
            setattr(callback, name, value)


def _stateful(trainer: Any) -> list[Any]:
    return [cb for cb in trainer.callback_handler.callbacks if isinstance(cb, ExportableState)]


class Written:
    """What a subclass writes to a folder from now on. Files from before are left alone."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self._folder.mkdir(parents=True, exist_ok=True)
        self._before = self._times()

    def read(self) -> dict[str, bytes]:
        names = [name for name, time in self._times().items() if time != self._before.get(name)]
        return {name: (self._folder / name).read_bytes() for name in names}

    def remove(self) -> None:
        for name in self._times().keys() - self._before.keys():
            (self._folder / name).unlink(missing_ok=True)

    def remove_empty_folders(self) -> None:
        with suppress(OSError):  # another machine is at it too
            for path in sorted([self._folder, *self._folder.rglob("*")], reverse=True):
                if path.is_dir() and not any(path.iterdir()):
                    path.rmdir()

    def _times(self) -> dict[str, int]:
        times = {}
        for path in self._folder.rglob("*"):
            with suppress(FileNotFoundError):
                if path.is_file():
                    times[path.relative_to(self._folder).as_posix()] = path.stat().st_mtime_ns
        return times


@contextmanager
def unpacked(step: int, files: Mapping[str, bytes]) -> Iterator[str]:
    """A temporary `checkpoint-N`, for the trainer and its subclasses to read."""
    with TemporaryDirectory(prefix="ckpt-") as parent:
        folder = Path(parent, f"{PREFIX_CHECKPOINT_DIR}-{step}").resolve()
        for name, data in files.items():
            if not (path := (folder / name).resolve()).is_relative_to(folder):
                raise DataLossError(f"step {step} carries a file outside its folder: {name!r}")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        yield str(folder)
