"""`tf.train.CheckpointManager`, over ckpt's own, and the state file that both keep."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Callable, Sequence
from typing import Any

from ckpt.compat._checkpoint import ONE_SHARD, Checkpoint
from ckpt.errors import InvalidArgumentError
from ckpt.fs.redact import redact_url
from ckpt.fs.resolving.resolve import PathLike, StorageOptions, resolve
from ckpt.fs.withheld import PickledAs, withhold
from ckpt.manager import manager
from ckpt.tensorflow.state_file import STATE_FILE, State, write_state


class CheckpointManager:
    """Numbered saves of a `Checkpoint` in one folder, of which the last `max_to_keep` stay."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        directory: PathLike,
        max_to_keep: int | None,
        keep_checkpoint_every_n_hours: float | None = None,
        checkpoint_name: str = "ckpt",
        step_counter: Any = None,
        checkpoint_interval: int | None = None,
        init_fn: Callable[[], object] | None = None,
        last_checkpoint_step: int | None = None,
        *,
        storage_options: StorageOptions = None,
    ) -> None:
        if checkpoint_interval is not None and step_counter is None:
            raise InvalidArgumentError("checkpoint_interval needs a step_counter to go by")
        self.checkpoint, self.directory = checkpoint, os.fspath(directory)
        self.checkpoint_interval = checkpoint_interval
        self._step_counter, self._last_step = step_counter, last_checkpoint_step
        self._init_fn, self._folder = init_fn, resolve(directory, storage_options)
        self._steps = manager.CheckpointManager(
            directory,
            max_to_keep,
            keep_every_n_hours=keep_checkpoint_every_n_hours,
            name=checkpoint_name,
            max_shard_size=ONE_SHARD,
            storage_options=storage_options,
        )

    def __getstate__(self) -> dict[str, Any]:
        url = self.directory  # it may hold a login
        return vars(self) | {"directory": PickledAs(withhold(url, url, (str, (redact_url(url),))))}

    @property
    def latest_checkpoint(self) -> str | None:
        if (latest := self._steps.latest) is None:
            # A read refuses a folder whose steps are gone, which must not pass for a new run.
            latest, _ = self._steps.load_tree(exclude="*") or (None, None)
        return None if latest is None else self._path(latest)

    @property
    def checkpoints(self) -> list[str]:
        return list(map(self._path, self._steps.steps))

    def save(
        self, checkpoint_number: Any = None, check_interval: bool = True, options: Any = None
    ) -> str | None:
        """Returns the path; or None, if `checkpoint_interval` steps have not passed yet."""
        if self.checkpoint_interval is not None:
            step = int(self._step_counter)
            if self._last_step is not None:
                too_soon = check_interval and step < self._last_step + self.checkpoint_interval
                if too_soon or step == self._last_step:
                    return None
            self._last_step = step
        tensors, count = self.checkpoint._next_step()
        number = int(count if checkpoint_number is None else checkpoint_number)
        self._steps.save(number, tensors)
        return self._path(number)

    def restore_or_initialize(self) -> str | None:
        """Restore the latest checkpoint and return its path, or else call `init_fn`."""
        if (path := self.latest_checkpoint) is not None:
            prefix: Any = self._folder / posixpath.basename(path)
            self.checkpoint.restore(prefix)
            if self.checkpoint_interval is not None:
                self._last_step = int(self._step_counter)
        elif self._init_fn is not None:
            self._init_fn()
        return path

    def sync(self) -> None:
        """Nothing is written in the background."""

    def _path(self, step: int) -> str:
        """A step's path, spelled from the folder as it was given, as in TensorFlow."""
        return posixpath.join(self.directory, os.path.basename(self._steps.path(step)))


def update_checkpoint_state(
    save_dir: PathLike,
    model_checkpoint_path: PathLike,
    all_model_checkpoint_paths: Sequence[PathLike] | None = None,
    latest_filename: str | None = None,
    all_model_checkpoint_timestamps: Sequence[float] | None = None,
    last_preserved_timestamp: float | None = None,
    *,
    storage_options: StorageOptions = None,
) -> None:
    """Replace the folder's state file, naming `model_checkpoint_path` as the latest."""
    folder, latest = os.fspath(save_dir), os.fspath(model_checkpoint_path)
    paths = [os.fspath(path) for path in all_model_checkpoint_paths or []]
    if paths[-1:] != [latest]:
        paths.append(latest)
    times = tuple(all_model_checkpoint_timestamps or ())
    if times and len(times) != len(paths):
        raise InvalidArgumentError(f"there are {len(times)} timestamps for {len(paths)} paths")
    file = resolve(folder or ".", storage_options) / (latest_filename or STATE_FILE)
    if posixpath.join(folder, file.name) == latest:
        raise InvalidArgumentError(f"{file} is the state file, and cannot be a checkpoint too")
    names = tuple(_as_named_in(folder, path) for path in paths)
    write_state(file, State(names[-1], names, times, last_preserved_timestamp or 0.0))


def _as_named_in(folder: str, path: str) -> str:
    """A state file's relative names count from its folder. A URL's login stays out of it."""
    if "://" in path:
        return path.removeprefix(folder.rstrip("/") + "/")
    return (
        path
        if os.path.isabs(path) or os.path.isabs(folder)
        else os.path.relpath(path, folder or ".")
    )
