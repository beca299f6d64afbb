"""`tf.train`'s checkpoints, with TensorFlow's argument names and results.

Each function also takes `storage_options`, and `options` has no effect. These things differ:

- Errors are ckpt's. A state file that cannot be fetched or parsed raises, and so does a latest
  checkpoint that is gone. TensorFlow gives None, which would start the run from nothing.
- A variable that a restore missed, beside a stored value that nothing took, raises when it is read.
  The status's `expect_partial` or any of its assertions allows it, and so does `assign`.
- A dtype is an object that equals the `tf.DType` and has its usual attributes.
- The files beside a state file come before the path that it spells, so a moved or copied folder
  reads its own. A state file is never followed to another store.
- A reader opens whatever `ckpt.open` does, and its `debug_string` has one line for a sliced tensor.
- An object that is no module, layer or optimizer cannot tell of a new variable, which is then
  restored by the status's next assertion.
- A Keras model is saved whole, with the layers in its lists and its seed generators.
- State that is in no variable, such as an iterator's, is refused. So is a numbered save of nothing.
- An integer variable takes a stored one of any width that it can hold, and a float a narrower one.
"""

from __future__ import annotations

import os
import posixpath
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

from ckpt.compat._checkpoint import Checkpoint
from ckpt.compat._dtype import TensorFlowDType
from ckpt.compat._manager import CheckpointManager, update_checkpoint_state
from ckpt.compat._module import Module
from ckpt.core.keys import decode_key, missing_key
from ckpt.errors import PathNotFoundError
from ckpt.formats.finding.locate import open_source
from ckpt.fs.location import Location
from ckpt.fs.resolving.resolve import PathLike, StorageOptions, resolve
from ckpt.tensorflow.protos import define
from ckpt.tensorflow.state_file import STATE_FILE, State, locate, read_state

__all__ = [
    "Checkpoint",
    "CheckpointManager",
    "CheckpointReader",
    "Module",
    "NewCheckpointReader",
    "checkpoints_iterator",
    "get_checkpoint_state",
    "latest_checkpoint",
    "list_variables",
    "load_checkpoint",
    "load_variable",
    "update_checkpoint_state",
]

_POLL_SECONDS = 1.0
_ENUM_NAMES = {"float16": "half", "float32": "float", "float64": "double"}
# The state file's own message holds bytes. Scripts expect TensorFlow's, which holds strings.
_CheckpointState = define(
    {
        "CheckpointState": {
            "model_checkpoint_path": (1, "string"),
            "all_model_checkpoint_paths": (2, "string[]"),
            "all_model_checkpoint_timestamps": (3, "double[]"),
            "last_preserved_timestamp": (4, "double"),
        }
    }
).CheckpointState


class _NoCheckpointError(PathNotFoundError, ValueError):
    """Scripts catch `ValueError`, which is TensorFlow's answer to a folder with no checkpoint."""


class CheckpointReader:
    """Reads any checkpoint that `ckpt.open` does. Names are the stored keys."""

    def __init__(self, filepattern: PathLike | bytes, *, storage_options: StorageOptions = None):
        try:
            self._source = open_source(resolve(os.fsdecode(filepattern), storage_options))
        except PathNotFoundError as error:
            raise _NoCheckpointError(str(error)) from None

    def has_tensor(self, tensor_str: str | bytes) -> bool:
        return self._source.info(_key(tensor_str)) is not None

    def get_tensor(self, tensor_str: str | bytes) -> Any:
        """An array; for rank 0, a NumPy scalar or `bytes`."""
        source, key = self._source, _key(tensor_str)
        if source.info(key) is None:
            raise missing_key(f"{source.name} has no tensor {key!r}", key, source.infos())
        array = source.load([key])[0]
        return array if array.ndim else array[()]

    def get_variable_to_shape_map(self) -> dict[str, list[int]]:
        return {key: list(info.shape) for key, info in self._source.infos().items()}

    def get_variable_to_dtype_map(self) -> dict[str, TensorFlowDType]:
        return {key: TensorFlowDType(info.dtype) for key, info in self._source.infos().items()}

    def debug_string(self) -> bytes:
        """A line for each tensor, such as `w (DT_FLOAT) [3,4]`."""
        lines = []
        for key, info in self._source.infos().items():
            dtype = _ENUM_NAMES.get(info.dtype.name, info.dtype.name).upper()
            lines.append((key, f" (DT_{dtype}) [{','.join(map(str, info.shape))}]\n"))
        return "".join(map("".join, sorted(lines))).encode("utf-8", "surrogateescape")


NewCheckpointReader = CheckpointReader


def load_checkpoint(
    ckpt_dir_or_file: PathLike, *, storage_options: StorageOptions = None
) -> CheckpointReader:
    """A reader for a checkpoint, or for a folder's latest."""
    return CheckpointReader(ckpt_dir_or_file, storage_options=storage_options)


def list_variables(
    ckpt_dir_or_file: PathLike, *, storage_options: StorageOptions = None
) -> list[tuple[str, list[int]]]:
    """The (key, shape) pairs, sorted."""
    reader = load_checkpoint(ckpt_dir_or_file, storage_options=storage_options)
    with closing(reader._source):
        return sorted(reader.get_variable_to_shape_map().items())


def load_variable(
    ckpt_dir_or_file: PathLike, name: str, *, storage_options: StorageOptions = None
) -> Any:
    """One tensor, by its key or by a variable's name with its `:0`."""
    reader = load_checkpoint(ckpt_dir_or_file, storage_options=storage_options)
    with closing(reader._source):
        return reader.get_tensor(name if reader.has_tensor(name) else name.removesuffix(":0"))


def get_checkpoint_state(
    checkpoint_dir: PathLike,
    latest_filename: str | None = None,
    *,
    storage_options: StorageOptions = None,
) -> Any:
    """The folder's `CheckpointState` message, with paths that can be opened, or None."""
    folder = _RunFolder(checkpoint_dir, latest_filename, storage_options)
    if (state := folder.state()) is None:
        return None
    latest, *paths = (
        folder.find(name) or folder.spelled(name) for name in (state.latest, *state.paths)
    )
    return _CheckpointState(
        model_checkpoint_path=latest,
        all_model_checkpoint_paths=paths,
        all_model_checkpoint_timestamps=state.timestamps,
        last_preserved_timestamp=state.last_preserved,
    )


def latest_checkpoint(
    checkpoint_dir: PathLike,
    latest_filename: str | None = None,
    *,
    storage_options: StorageOptions = None,
) -> str | None:
    """The prefix that the folder's state file calls the latest. None if there is no such file."""
    folder, gone = _RunFolder(checkpoint_dir, latest_filename, storage_options), None
    while (state := folder.state()) is not None:
        if (found := folder.find(state.latest)) is not None:
            return found
        if state == gone:  # or else a running manager has just replaced it
            raise _NoCheckpointError(
                f"{folder.file} names {state.latest!r}, which is gone; name another checkpoint in "
                "it with update_checkpoint_state, or delete it to start afresh"
            )
        gone = state
    return None


def checkpoints_iterator(
    checkpoint_dir: PathLike,
    min_interval_secs: float = 0,
    timeout: float | None = None,
    timeout_fn: Callable[[], object] | None = None,
    *,
    storage_options: StorageOptions = None,
) -> Iterator[str]:
    """Yield the latest checkpoint each time it changes, at most one each `min_interval_secs`.

    It ends after `timeout` seconds with no new one, unless `timeout_fn` then returns false.
    """
    previous, waiting_since = None, time.monotonic()
    while True:
        try:
            latest = latest_checkpoint(checkpoint_dir, storage_options=storage_options)
        except PathNotFoundError as error:  # a copy of the folder may be under way
            warnings.warn(f"waiting for a checkpoint, since {error}", RuntimeWarning, 2)
            latest = None
        now = time.monotonic()
        if latest is not None and latest != previous:
            previous = latest
            yield latest
            time.sleep(max(0, now + min_interval_secs - time.monotonic()))
        elif timeout is None or now < waiting_since + timeout:
            left = _POLL_SECONDS if timeout is None else waiting_since + timeout - now
            time.sleep(min(_POLL_SECONDS, left))
            continue
        elif timeout_fn is None or timeout_fn():
            return
        waiting_since = time.monotonic()


class _RunFolder:
    """A folder with a state file. Paths in it are spelled from the folder as the user typed it."""

    def __init__(self, typed: PathLike, state_name: str | None, options: StorageOptions) -> None:
        self._typed = os.fsdecode(typed)
        self._location = resolve(self._typed or ".", options)
        self.file = self._location / (state_name or STATE_FILE)

    def state(self) -> State | None:
        stat = self.file.find()
        return None if stat is None or stat.is_dir else read_state(self.file)

    def spelled(self, named: str) -> str:
        """The path that TensorFlow would give for a name in the state file."""
        return named if "://" in named else posixpath.join(self._typed, named)

    def find(self, named: str) -> str | None:
        """The path at which a name in the state file has its files, if it has any."""
        inside = self._location.path.rstrip("/") + "/"
        for prefix in filter(_holds_checkpoint, locate(self._location, named)):
            if prefix.path == posixpath.normpath(inside + named) or prefix.url == named:
                return self.spelled(named)
            if prefix.path.startswith(inside):
                return self.spelled(prefix.path.removeprefix(inside))
            return prefix.url
        return None


def _holds_checkpoint(prefix: Location) -> bool:
    first_shard = prefix.parent / prefix.name.replace("-?????-of-", "-00000-of-")  # V1
    return prefix.with_ending(".index").exists() or first_shard.exists()


def _key(name: str | bytes) -> str:
    return decode_key(name) if isinstance(name, bytes) else name
