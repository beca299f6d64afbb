"""`open` and `load`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, TypeVar

from ckpt.api.checkpoint import Checkpoint, source_of
from ckpt.api.progress import Progress, reporting, total_bytes
from ckpt.core.dtypes import Array
from ckpt.core.selection import Patterns, reusable
from ckpt.core.source import Source
from ckpt.edits.dequantize import warn_of_unscaled
from ckpt.edits.rekey import selected
from ckpt.errors import AbortedError, InvalidArgumentError
from ckpt.formats.locate import names_a_folder, open_source
from ckpt.formats.steps import Run, run_in
from ckpt.fs.location import Location
from ckpt.fs.resolve import PathLike, StorageOptions, resolve

Readable = PathLike | Location | Checkpoint

_ATTEMPTS = 5
_Result = TypeVar("_Result")


def open(
    path: Readable,
    *,
    format: str | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
    verify: bool = True,
    dequantize: bool = False,
    constants: bool = False,
    storage_options: StorageOptions = None,
) -> Checkpoint:
    """Open a checkpoint of any format without reading its tensors.

    The content tells the format, unless `format` names one. `include` and `exclude` take a glob, a
    compiled regex, a predicate, or a list of these. With `verify`, all that a read returns is
    checksummed: by block where the file has block checksums, and else a whole stored piece once.
    `dequantize` gives a model's quantized tensors as floats. `constants` adds the constants and
    tables of a SavedModel to its variables.
    """
    if isinstance(path, Checkpoint):
        _require_as_opened(dequantize or constants)
        return Checkpoint(selected(source_of(path), include, exclude))
    source = _open_path(path, storage_options, dequantize, constants, verify=verify, format=format)
    try:
        return Checkpoint(selected(source, include, exclude))
    except BaseException:
        source.close()
        raise


def load(
    path: Readable,
    *,
    format: str | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
    verify: bool = True,
    mmap: bool = False,
    dequantize: bool = False,
    constants: bool = False,
    progress: Progress = False,
    storage_options: StorageOptions = None,
) -> dict[str, Array]:
    """Read a checkpoint's tensors into a dict, with the arguments of `open`.

    Each key gets an array of its own, even where tensors are tied; `load_tree` keeps ties.
    With `mmap` the arrays are read-only, and views of the file wherever it holds them whole.

    Scalars are 0-d arrays, strings are object arrays of bytes, and TensorFlow's quantized types are
    plain integers. A sliced tensor is copied even with `mmap`. So are the shards beyond a quarter
    of the process's limit on open files, since each map holds one open.
    """
    filters = reusable(include), reusable(exclude)
    return read_afresh(
        path,
        lambda source: load_all(selected(source, *filters), mmap, progress, tied=mmap),
        dequantize=dequantize,
        constants=constants,
        format=format,
        verify=verify,
        storage_options=storage_options,
    )


@contextmanager
def opened(
    path: Readable,
    *,
    format: str | None = None,
    verify: bool = True,
    salvage: bool = False,
    dequantize: bool = False,
    constants: bool = False,
    storage_options: StorageOptions = None,
) -> Iterator[Source]:
    """The source at a path, for one job. A checkpoint that the caller opened stays open."""
    if isinstance(path, Checkpoint):
        _require_as_opened(dequantize or constants)
        yield source_of(path)
    else:
        source = _open_path(
            path,
            storage_options,
            dequantize,
            constants,
            verify=verify,
            salvage=salvage,
            format=format,
        )
        with closing(source):
            yield source


def run_at(path: Readable, opened_as: str, storage_options: StorageOptions) -> Run:
    """The steps of the folder that a path names, given the name of the source that it opened."""
    if isinstance(path, Checkpoint):
        return Run([])
    location = resolve(path, storage_options)
    # Then the path names the checkpoint itself. Some grants forbid asking whether it is a folder.
    if str(location) == opened_as:
        return Run([])
    return run_in(location)


def _open_path(
    path: PathLike | Location,
    storage_options: StorageOptions,
    dequantize: bool = False,
    constants: bool = False,
    **how: Any,
) -> Source:
    location = resolve(path, storage_options)
    source = open_source(location, as_folder=names_a_folder(path), dequantize=dequantize, **how)
    if constants:
        from ckpt.formats.models.saved_model import with_constants

        source = with_constants(source)
    if dequantize:
        warn_of_unscaled(source)
    return source


def _require_as_opened(is_asked: bool) -> None:
    if is_asked:
        raise InvalidArgumentError(
            "dequantize= and constants= say how to open a path; give them to the ckpt.open that "
            "made this checkpoint"
        )


def read_afresh(
    path: Readable,
    job: Callable[[Source], _Result],
    *,
    format: str | None = None,
    verify: bool = True,
    dequantize: bool = False,
    constants: bool = False,
    storage_options: StorageOptions = None,
) -> _Result:
    """Run a job on the source at a path, starting again if a writer replaces it meanwhile."""
    attempts_left = 1 if isinstance(path, Checkpoint) else _ATTEMPTS
    while True:
        try:
            with opened(
                path,
                format=format,
                verify=verify,
                dequantize=dequantize,
                constants=constants,
                storage_options=storage_options,
            ) as source:
                return job(source)
        except AbortedError:
            attempts_left -= 1
            if not attempts_left:
                raise


def load_all(source: Source, mmap: bool, progress: Progress, tied: bool) -> dict[str, Array]:
    """Tied keys are read once. With `tied` they get one array between them, and else copies."""
    keys, ties = sorted(source.infos()), source.ties()
    if not ties:
        return _load_keys(source, keys, mmap, progress)
    arrays = _load_keys(source, [key for key in keys if key not in ties], mmap, progress)
    arrays |= {key: arrays[first] if tied else arrays[first].copy() for key, first in ties.items()}
    return {key: arrays[key] for key in keys}


def _load_keys(source: Source, keys: list[str], mmap: bool, progress: Progress) -> dict[str, Array]:
    with reporting(progress, "loading", total_bytes(source) if progress else 0) as advance:
        if not mmap:
            return dict(zip(keys, source.load(keys, advance), strict=True))
        arrays = {key: view for key in keys if (view := source.map(key)) is not None}
        rest = [key for key in keys if key not in arrays]
        arrays.update(zip(rest, source.load(rest, advance), strict=True))
    for array in arrays.values():
        array.flags.writeable = False
    return {key: arrays[key] for key in keys}
