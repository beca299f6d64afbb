"""From the `path` of a reading verb to its source."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, TypeVar

from ckpt.api.checkpoint import Checkpoint, source_of
from ckpt.core.source import Source
from ckpt.edits.dequantize import warn_of_unscaled
from ckpt.errors import AbortedError, InvalidArgumentError
from ckpt.formats.finding.locate import names_a_folder, open_source
from ckpt.formats.finding.steps import Run, run_in
from ckpt.fs.location import Location
from ckpt.fs.resolving.resolve import PathLike, StorageOptions, resolve

Readable = PathLike | Location | Checkpoint

_ATTEMPTS = 5
_Result = TypeVar("_Result")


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
        from ckpt.formats.model_folders.saved_model_graph import with_constants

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
