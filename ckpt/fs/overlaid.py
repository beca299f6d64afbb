"""A read-only view of a folder in which some files come from another, and some are gone."""

from __future__ import annotations

import errno
import posixpath
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from ckpt.fs.contract import Reader, ReaderBacked, Stat
from ckpt.fs.location import Location

_Result = TypeVar("_Result")


def overlaid(
    folder: Location, top: Location, new: Collection[str], gone: Collection[str]
) -> Location:
    """`folder` with the files `new` from its subfolder `top`, and without the others of `gone`."""
    return replace(folder, fs=_Overlaid(folder, top, new, gone))


def underlying(place: Location) -> Location:
    """The same path on the real storage."""
    return replace(place, fs=place.fs.inner) if isinstance(place.fs, _Overlaid) else place


class _Overlaid(ReaderBacked):
    def __init__(
        self, folder: Location, top: Location, new: Collection[str], gone: Collection[str]
    ) -> None:
        self.inner, self.capabilities = folder.fs, folder.fs.capabilities
        self._new: dict[str, str] = {}
        for name in new:
            steps = name.split("/")
            for path in ("/".join(steps[:count]) for count in range(1, len(steps) + 1)):
                self._new[(folder / path).path] = (top / path).path
        self._gone = {top.path, *((folder / name).path for name in gone)} - self._new.keys()

    def stat(self, path: str) -> Stat:
        return self._either(self.inner.stat, path)

    def open_reader(self, path: str) -> Reader:
        return self._either(self.inner.open_reader, path)

    def is_link(self, path: str) -> bool:
        return path not in self._new and self.inner.is_link(path)

    def children(self, path: str) -> list[str]:
        names = {posixpath.basename(new) for new in self._new if posixpath.dirname(new) == path}
        try:
            names.update(self.inner.children(path))
        except FileNotFoundError:
            if not names:
                raise
        return [name for name in names if posixpath.join(path, name) not in self._gone]

    def _either(self, call: Callable[[str], _Result], path: str) -> _Result:
        """A file leaves the subfolder only once it is in its place."""
        if path in self._gone:
            raise FileNotFoundError(errno.ENOENT, "No such file or directory", path)
        if path in self._new:
            with suppress(FileNotFoundError):
                self.inner.stat(self._new[path])
                return call(self._new[path])
        return call(path)
