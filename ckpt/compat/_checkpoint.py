"""`tf.train.Checkpoint` for the variables of ckpt, TensorFlow and Keras."""

from __future__ import annotations

import os
import posixpath
from functools import partial
from typing import Any

import numpy as np

from ckpt.api.save import save
from ckpt.compat._load_status import LoadStatus
from ckpt.compat._module import Module, can_hold_variables, children_of, refuse_foreign
from ckpt.compat._object_graph import tensors_of
from ckpt.core.tree.containers import Place, walk
from ckpt.errors import InvalidArgumentError
from ckpt.formats.finding.locate import open_source
from ckpt.frameworks.objects.tracking import is_variable
from ckpt.fs.resolving.resolve import PathLike, StorageOptions, resolve
from ckpt.tensorflow.object_graph_keys import SAVE_COUNTER
from ckpt.tensorflow.state_file import STATE_FILE, State, write_state
from ckpt.variables.variable import Variable

#: A shard size that keeps a bundle in `.data-00000-of-00001`, as scripts for TensorFlow expect.
ONE_SHARD = 1 << 62
_save = partial(save, format="bundle", max_shard_size=ONE_SHARD)


class Checkpoint(Module):
    """Saves and restores the variables that can be reached from its attributes, by their routes.

    With `root`, that object's attributes count as its own. `options` is accepted for TensorFlow's
    sake, and has no effect.
    """

    def __init__(self, root: object = None, **kwargs: object) -> None:
        named = kwargs if root is None else {"root": root, **kwargs}
        for name, value in named.items():
            _check(name, value)
            setattr(self, name, value)
        own = {} if root is None else children_of(root)
        if clashes := [name for name in kwargs if own.get(name, kwargs[name]) is not kwargs[name]]:
            raise InvalidArgumentError(f"root already has an attribute {clashes[0]!r}")
        vars(self)["_is_rooted"] = root is not None

    @property
    def save_counter(self) -> Variable:
        """How often `save` was called, in this run and in those that it was restored from."""
        counter: Variable | None = vars(self).get(SAVE_COUNTER)
        if counter is None:
            self.save_counter = counter = Variable(np.int64(0), SAVE_COUNTER)
        return counter

    @save_counter.setter
    def save_counter(self, counter: Variable) -> None:
        vars(self)[SAVE_COUNTER] = counter

    def write(
        self, file_prefix: PathLike, options: Any = None, *, storage_options: StorageOptions = None
    ) -> str:
        """Save under just this prefix, and leave the counter and the state file alone."""
        tensors = tensors_of(self._tops())
        return _save(file_prefix, tensors, storage_options=storage_options)

    def save(
        self, file_prefix: PathLike, options: Any = None, *, storage_options: StorageOptions = None
    ) -> str:
        """Count up, save as `PREFIX-N`, and name that as the latest in the folder's state file."""
        tensors, count = self._next_step()
        numbered = f"{os.fspath(file_prefix)}-{count}"
        path = _save(numbered, tensors, storage_options=storage_options)
        folder, name = posixpath.split(path.replace(os.sep, "/"))
        write_state(resolve(folder or ".", storage_options) / STATE_FILE, State(name, (name,)))
        return path

    def read(
        self,
        save_path: PathLike | None,
        options: Any = None,
        *,
        storage_options: StorageOptions = None,
    ) -> LoadStatus:
        """Restore the variables that exist now, and each later one as it is attached.

        With None, as `latest_checkpoint` gives for a new run, nothing is restored.
        """
        source = None if save_path is None else open_source(resolve(save_path, storage_options))
        return LoadStatus(source, self._tops())

    def restore(
        self,
        save_path: PathLike | None,
        options: Any = None,
        *,
        storage_options: StorageOptions = None,
    ) -> LoadStatus:
        """`read`, with the counter."""
        _ = self.save_counter
        return self.read(save_path, storage_options=storage_options)

    def sync(self) -> None:
        """Nothing is written in the background."""

    def _next_step(self) -> tuple[dict[str, object], int]:
        """What to save, and the new count. A save that is refused is not counted."""
        counter = self.save_counter
        return tensors_of(self._tops(), as_step=True), int(counter.assign_add(1))

    def _tops(self) -> list[object]:
        """The objects that the top of the graph stands for."""
        return [vars(self)["root"], self] if vars(self).get("_is_rooted") else [self]


def _check(name: str, value: object) -> None:
    """An array is a constant as an object's attribute, but was meant to be saved if it is given."""
    refuse_foreign(name, value)
    top = Place(value, (name,))
    items = (each for each in walk(top, skip_cycles=True) if not is_variable(each.value))
    arrays = (each for each in items if hasattr(each.value, "__array__"))
    if wrong := next(arrays, None) if can_hold_variables(value) else top:
        raise InvalidArgumentError(
            f"{'/'.join(wrong.route)}= is a {type(wrong.value).__name__}, which a Checkpoint "
            "cannot follow; give a variable, or an object or a container that holds some"
        )
