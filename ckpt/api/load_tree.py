"""`load_tree`."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

from ckpt.api.load import load_all
from ckpt.api.opening import Readable, read_afresh
from ckpt.core.progress import Progress
from ckpt.core.selection import Patterns, reusable
from ckpt.core.source import Source
from ckpt.edits.names.rekey import selected
from ckpt.frameworks.state import StateReviver
from ckpt.fs.resolving.resolve import StorageOptions
from ckpt.restoring.restore import Restoring


def load_tree(
    path: Readable,
    *,
    like: object = None,
    native: bool = False,
    include: Patterns = None,
    exclude: Patterns = None,
    cast: bool = False,
    format: str | None = None,
    verify: bool = True,
    progress: Progress = False,
    storage_options: StorageOptions = None,
) -> Any:
    """Read a checkpoint with the nesting and the Python values that it was saved with.

    Tensors are NumPy arrays, or with `native` those of the framework that they came from. A
    dataclass comes back as a dict, a named tuple as a tuple, and an object as its state.

    With `like`, the result has that tree's classes, static fields, devices and shardings instead.
    It must fit as for `restore`, whose `cast` this is. `like` stays as it is, and may describe its
    tensors as `ShapeDtypeStruct`s. What `include` or `exclude` leaves out is taken from it.
    """
    wanted, unwanted = reusable(include), reusable(exclude)

    def as_saved(source: Source) -> Any:
        source = selected(source, wanted, unwanted)
        # Programs were promised separate arrays from a PyTorch file, and may change them in place.
        arrays = load_all(source, False, progress, tied=native or source.about.format != "torch")
        return source.about.tree.unflatten(arrays, source.name, StateReviver(source.name, native))

    def as_like(source: Source) -> Any:
        restoring = Restoring(None, like, wanted, unwanted, None, True, cast, progress, like=True)
        restoring.run(lambda: nullcontext(source))
        return restoring.result

    job = as_saved if like is None else as_like
    return read_afresh(path, job, format=format, verify=verify, storage_options=storage_options)
