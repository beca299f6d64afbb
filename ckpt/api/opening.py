"""From the `path` of a reading verb to its source."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from typing import Any, TypeGuard, TypeVar, cast

from ckpt.api.checkpoint import Checkpoint, source_of
from ckpt.core.source import Source
from ckpt.errors import AbortedError, InvalidArgumentError, PathNotFoundError
from ckpt.formats import registry
from ckpt.formats.finding.joined import EVERY_PART, MODEL, Choice, in_each_part
from ckpt.formats.finding.locate import names_a_folder, open_source
from ckpt.formats.finding.steps import Run, run_in
from ckpt.fs.backends.lent_files import LentFile, SupportsRead, is_file_object
from ckpt.fs.backends.lent_reading import to_read
from ckpt.fs.location import Location
from ckpt.fs.resolving.resolve import PathLike, StorageOptions, resolve

#: What can be opened again and again.
Reopenable = PathLike | Location | Checkpoint
Readable = Reopenable | SupportsRead

_ATTEMPTS = 5
_Result = TypeVar("_Result")


def is_readable(value: object) -> TypeGuard[Readable]:
    """Whether a value is one checkpoint, and not several or a program's state."""
    is_place = isinstance(value, str | os.PathLike | Location | Checkpoint)
    return is_place or (is_file_object(value, "read") and hasattr(value, "close"))


def reopenable(path: Readable) -> Reopenable:
    """A file object as a place. A job that looks twice calls this first, as a stream reads once."""
    is_lent = not isinstance(path, Checkpoint) and is_file_object(path, "read")
    return to_read(path) if is_lent else cast(Reopenable, path)


def source_at(
    path: Readable,
    *,
    format: str | None = None,
    verify: bool = True,
    salvage: bool = False,
    dequantize: bool = False,
    constants: bool = False,
    parts: bool | Choice = False,
    storage_options: StorageOptions = None,
) -> Source:
    """`parts` is the user's switch, or else the parts that a job takes of any folder."""
    path = reopenable(path)
    if isinstance(path, Checkpoint):
        source = source_of(path)
        asked = {
            "format": format is not None and registry.named(format).name != path.format,
            "verify": not verify and source.about.checksummed,
            "dequantize": dequantize,
            "constants": constants,
            "parts": parts is True,
        }
        if name := next(filter(asked.get, asked), None):
            raise InvalidArgumentError(
                f"{source.name} is open already, and {name}= says how to open a path; give it to "
                "the ckpt.open that made this checkpoint"
            )
        return source
    location = resolve(path, storage_options)
    with _alone(location):
        source = open_source(
            location,
            format=format,
            verify=verify,
            salvage=salvage,
            dequantize=dequantize,
            as_folder=names_a_folder(path),
            as_typed=not isinstance(path, Location),
            parts=parts if isinstance(parts, Choice) else EVERY_PART if parts else MODEL,
        )
    with ExitStack() as on_failure:
        on_failure.callback(lambda: source.close())
        if constants or parts is True:
            from ckpt.formats.model_folders.saved_model_graph import with_constants

            source = with_constants(source)
        if dequantize:
            from ckpt.formats.model_folders.quantized import with_scales_applied

            source = in_each_part(source, with_scales_applied)
        on_failure.pop_all()
    return source


@contextmanager
def _alone(location: Location) -> Iterator[None]:
    """The files that a file object seems to lack may well lie beside its path."""
    try:
        yield
    except PathNotFoundError as error:
        if isinstance(location.fs, LentFile):
            hint = "A file object is read alone, so for a checkpoint of several files give a path"
            raise PathNotFoundError(f"{error}. {hint}") from None
        raise


@contextmanager
def opened(path: Readable, **how: Any) -> Iterator[Source]:
    """`source_at`, for one job. A checkpoint that the caller opened stays open."""
    source = source_at(path, **how)
    with nullcontext() if isinstance(path, Checkpoint) else closing(source):
        yield source


def read_afresh(path: Readable, job: Callable[[Source], _Result], **how: Any) -> _Result:
    """Run a job on the source at a path, starting again if a writer replaces it meanwhile."""
    path = reopenable(path)

    def attempt() -> _Result:
        with opened(path, **how) as source:
            return job(source)

    return retried(attempt, can_reopen=not isinstance(path, Checkpoint))


def retried(attempt: Callable[[], _Result], *, can_reopen: bool) -> _Result:
    for _ in range(_ATTEMPTS - 1 if can_reopen else 0):
        with suppress(AbortedError):
            return attempt()
    return attempt()


def run_at(path: Reopenable, opened_as: str, storage_options: StorageOptions) -> Run:
    """The steps of the folder that a path names, given the name of the source that it opened."""
    if isinstance(path, Checkpoint):
        return Run([])
    location = resolve(path, storage_options)
    # Then the path names the checkpoint itself. Some grants forbid asking whether it is a folder.
    if str(location) == opened_as:
        return Run([])
    return run_in(location)
