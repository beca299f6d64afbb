"""`restore`."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from ckpt.api.checkpoint import Checkpoint
from ckpt.api.opening import Readable, opened, reopenable, retried
from ckpt.core.group import Group
from ckpt.core.progress import Progress
from ckpt.core.selection import Patterns
from ckpt.edits.names.rename import Rename
from ckpt.formats.finding.joined import Choice
from ckpt.fs.resolving.resolve import StorageOptions
from ckpt.restoring.match import RestoreReport
from ckpt.restoring.restore import Restoring


def restore(
    path: Readable,
    into: object,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    rename: Rename | None = None,
    strict: bool = True,
    cast: bool = False,
    format: str | None = None,
    verify: bool = True,
    progress: Progress = False,
    storage_options: StorageOptions = None,
) -> RestoreReport:
    """Read a checkpoint in place into nested arrays, tensors, variables and objects.

    An object with `load_state_dict` is given what was saved for it. Its `state_dict()` is refused
    if that holds Python values, which are only copies. Python values and JAX arrays are replaced in
    their containers, and a list of values may grow. With `strict`, whatever is missing, unexpected
    or mismatched is raised before anything changes; without, it is passed over and reported, unless
    nothing at all fits. If reading fails, variables and Python values stay as they were, and the
    error's `overwritten` names the arrays and tensors that may not have.

    `rename` goes from stored names to the tree's, after the filters. Leaves whose tensors the
    filters remove are skipped, not missing. With `cast`, floats are rounded, and an overflow or a
    lost fraction raises `OutOfRangeError`. Leaves that share memory need only one tensor between
    them; if several were saved and differ, `exclude` must leave one. A tuple or a frozen dataclass
    that holds a replaced value needs a mutable container somewhere above it.

    A dict whose keys all name parts of a folder, such as "model" and "optimizer", gets those parts.

    A name may take any route through TensorFlow's object graph, such as a shared variable's second
    name, and the filters go by that name. The graph and `save_counter` are never unexpected.
    """
    restoring = Restoring(Group(), into, include, exclude, rename, strict, cast, progress)
    with restoring.naming_overwritten():
        return restore_from(
            path, restoring, format=format, verify=verify, storage_options=storage_options
        )


def restore_from(path: Readable, restoring: Restoring, **how: Any) -> RestoreReport:
    """One process starts again if a writer replaces the checkpoint. Several ranks raise."""
    path = reopenable(path)
    can_reopen = restoring.group.size == 1 and not isinstance(path, Checkpoint)
    if isinstance(restoring.into, Mapping):
        how = how | {"parts": how.get("parts") or Choice(names=frozenset(restoring.into))}
    return retried(partial(restoring.run, partial(opened, path, **how)), can_reopen=can_reopen)
