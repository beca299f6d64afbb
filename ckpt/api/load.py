"""`open` and `load`."""

from __future__ import annotations

from typing import Any

from ckpt.api.checkpoint import Checkpoint, source_of
from ckpt.api.opening import Readable, read_afresh, source_at
from ckpt.core.dtypes import Array
from ckpt.core.progress import Progress, reporting, total_bytes
from ckpt.core.selection import Patterns, reusable
from ckpt.core.source import Source
from ckpt.edits.names.near_misses import refuse_missed_excludes
from ckpt.edits.names.rekey import selected
from ckpt.edits.names.rename import Rename
from ckpt.fs.resolving.resolve import StorageOptions


def open(
    path: Readable,
    *,
    format: str | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
    rename: Rename | None = None,
    cast: Any = None,
    verify: bool = True,
    dequantize: bool = False,
    constants: bool = False,
    parts: bool = False,
    storage_options: StorageOptions = None,
) -> Checkpoint:
    """Open a checkpoint of any format without reading its tensors.

    `path` may be a binary file object, which is read from its position on and must stay open.
    The content tells the format, unless `format` names one. `include` and `exclude` take a glob, a
    compiled regex, a predicate, or a list of these. `rename` and then `cast` follow the filters,
    and take what the `Checkpoint` methods of those names take. With `verify`, all that is read is
    checksummed: by block where the file has block checksums, and else a whole stored piece once.
    `dequantize` gives a model's quantized tensors as floats. `constants` adds the constants and
    tables of a SavedModel to its variables. `parts` gives every part of a folder, such as an
    adapter or an optimizer, under its name: the default where no part is plainly the model.
    """
    source = source_at(
        path,
        format=format,
        verify=verify,
        dequantize=dequantize,
        constants=constants,
        parts=parts,
        storage_options=storage_options,
    )
    try:
        return Checkpoint(edited(source, include, exclude, rename, cast))
    except BaseException:
        if not isinstance(path, Checkpoint):
            source.close()
        raise


def load(
    path: Readable,
    *,
    format: str | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
    rename: Rename | None = None,
    cast: Any = None,
    verify: bool = True,
    mmap: bool = False,
    dequantize: bool = False,
    constants: bool = False,
    parts: bool = False,
    progress: Progress = False,
    storage_options: StorageOptions = None,
) -> dict[str, Array]:
    """Read a checkpoint's tensors into a dict, with the arguments of `open`.

    Each key gets an array of its own, even where tensors are tied; `load_tree` keeps ties.
    With `mmap` the arrays are read-only, and views of the file wherever it holds them whole.
    `as_torch` makes tensors of them without a copy, which may be written to.

    Scalars are 0-d arrays, strings are object arrays of bytes, and TensorFlow's quantized types are
    plain integers. A sliced tensor is copied even with `mmap`. So is all else once maps take a
    quarter of the process's limit on open files, since each map holds one open.
    """
    filters = reusable(include), reusable(exclude)
    arrays = read_afresh(
        path,
        lambda source: load_all(edited(source, *filters, rename, cast), mmap, progress, tied=False),
        dequantize=dequantize,
        constants=constants,
        parts=parts,
        format=format,
        verify=verify,
        storage_options=storage_options,
    )
    for array in arrays.values() if mmap else ():
        array.flags.writeable = False
    return arrays


def edited(
    source: Source, include: Patterns, exclude: Patterns, rename: Rename | None, cast: Any
) -> Source:
    """The view that a reading verb's options ask for, where there is no tree to fit."""
    exclude = reusable(exclude)
    view = Checkpoint(selected(source, include, exclude))
    if exclude:
        refuse_missed_excludes(source, exclude, source_of(view).infos())
    view = view if rename is None else view.rename(rename)
    return source_of(view if cast is None or cast is False else view.cast(cast))


def load_all(source: Source, mmap: bool, progress: Progress, tied: bool) -> dict[str, Array]:
    """Tied keys are read once. With `tied` they get one array between them, and else their own."""
    keys, ties = sorted(source.infos()), source.ties()
    arrays: dict[str, Array] = {}
    with reporting(progress, "loading", total_bytes(source) if progress else 0) as advance:
        if mmap:
            wanted = [key for key in keys if not (tied and key in ties)]
            views = zip(wanted, source.mapped(wanted), strict=True)
            arrays = {key: view for key, view in views if view is not None}
            advance(sum(view.nbytes for view in arrays.values()))
        if not (arrays or ties):
            return dict(zip(keys, source.load(keys, advance), strict=True))
        rest = [key for key in keys if key not in arrays and key not in ties]
        arrays.update(zip(rest, source.load(rest, advance), strict=True))
    for key in ties.keys() - arrays.keys():
        arrays[key] = arrays[ties[key]] if tied else arrays[ties[key]].copy()
    return {key: arrays[key] for key in keys}
