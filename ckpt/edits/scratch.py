"""The temporary files of edits whose results are too large for memory."""

from __future__ import annotations

import mmap
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate
from typing import IO, Any

import numpy as np

from ckpt.caching import cached_property
from ckpt.core.dtypes import Array, bytes_of
from ckpt.core.geometry import index_of
from ckpt.core.keys import some
from ckpt.core.source import Advance, Request, Source, SourceInfo, TensorInfo, stream, unobserved
from ckpt.errors import Error, FailedPreconditionError, ResourceExhaustedError


@contextmanager
def scratch_file(source: Source, action: str, key: str) -> Iterator[IO[bytes]]:
    with _needing_room(source, f"{action} {key!r}"), tempfile.TemporaryFile() as file:
        yield file


def has_room(size: int) -> bool:
    """Whether the temporary folder can well afford a copy that is made only for speed."""
    import shutil

    with suppress(OSError):
        return 2 * size < shutil.disk_usage(tempfile.gettempdir()).free
    return False


@contextmanager
def _needing_room(source: Source, job: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except OSError as error:
        raise ResourceExhaustedError(
            f"{source.name}: {job} needs room for a copy of it in the temporary "
            f"folder ({error.strerror}); set TMPDIR to a larger disk"
        ) from error


class Spilled(Source):
    """Numeric tensors end to end in a temporary file, which goes when this source does.

    The file has no name, so a kill leaves nothing. A pickle refers to a copy that has one.
    """

    def __init__(self, name: str) -> None:
        self.about = SourceInfo(name, "memory")
        self._infos: dict[str, TensorInfo] = {}
        self._offsets: dict[str, int] = {}
        self._path: str | None = None

    def __getstate__(self) -> dict[str, Any]:
        if self._path is None:
            with _needing_room(self, "sending a function's result to workers"):
                descriptor, path = tempfile.mkstemp(prefix="ckpt-")
                weakref.finalize(self, _remove, path, os.getpid())
                with open(descriptor, "wb") as copy:
                    for _, _, chunks in stream(self):
                        copy.writelines(bytes_of(array) for _, array in chunks)
            self._path = path
        return {name: value for name, value in vars(self).items() if name != "_file"}

    def add(self, source: Source, key: str) -> None:
        arrays = ((key, array) for _, _, chunks in stream(source, [key]) for _, array in chunks)
        self.write({key: source.infos()[key]}, arrays)

    def write(self, infos: Mapping[str, TensorInfo], arrays: Iterable[tuple[str, Array]]) -> None:
        """Add tensors. The arrays of each come in C order, but may lie among those of others."""
        with _needing_room(self, f"replacing {some(infos)}"):
            sizes = (info.nbytes for info in infos.values())
            starts = accumulate(sizes, initial=self._file.seek(0, os.SEEK_END))
            ends = dict(zip(infos, starts, strict=False))
            self._infos |= infos
            self._offsets |= ends
            for key, array in arrays:
                self._file.seek(ends[key])
                ends[key] += self._file.write(bytes_of(array))
            self._file.flush()

    def infos(self) -> Mapping[str, TensorInfo]:
        return self._infos

    def fill(self, requests: Sequence[Request], advance: Advance = unobserved) -> None:
        for key, region, out in (each for each in requests if each.out.size):
            # A map that ends with the request keeps no pages in this process's memory.
            pages = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
            values = np.ndarray(self._infos[key].shape, out.dtype, pages, self._offsets[key])
            out[...] = values[index_of(region)]
            advance(out.nbytes)

    @cached_property
    def _file(self) -> IO[bytes]:
        try:
            file = open(self._path, "rb") if self._path else tempfile.TemporaryFile()  # noqa: SIM115
        except FileNotFoundError:
            if self._path is None:
                raise
            raise FailedPreconditionError(
                f"{self.name}: the results of replace() are in {self._path}, which lasts as long "
                "as the view that made it, on that machine; keep that view and set TMPDIR to a "
                "folder that the workers share, or save the view and send them the result"
            ) from None
        weakref.finalize(self, file.close)
        return file


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:  # a forked child leaves the file to its parent
        with suppress(OSError):
            os.remove(path)
