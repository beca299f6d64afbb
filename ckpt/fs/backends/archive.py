"""The inside of a zip or tar file on any storage, read-only.

fsspec's versions serialise every read and misread under threads. Here an uncompressed member is a
range of the outer file, and is read as fast as that.
"""

from __future__ import annotations

import io
import os
import posixpath
import tarfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import IO, Any

from ckpt.errors import AbortedError, DataLossError, Error
from ckpt.fs.contract import Reader, ReaderBacked, Stat
from ckpt.fs.file_objects import ReadStream, SeekBeforeStartError
from ckpt.fs.location import Location
from ckpt.fs.trailing import check_trailing
from ckpt.fs.withheld import PickledAs
from ckpt.fs.zip_directory import ZipDirectory
from ckpt.fs.zip_members import Unpacked

_BUFFER_BYTES = 64 << 10


@dataclass(frozen=True)
class _File:
    """A member of either kind of archive that is not a folder."""

    size: int
    #: Gives the member's offset in the archive. None if the member has to be unpacked.
    locate: Callable[[], int] | None
    unpack: Callable[[], Any]


class _Contents:
    """The archive, open, with its table of members."""

    def __init__(self, location: Location, kind: str) -> None:
        self.pid, self._location = os.getpid(), location
        self.file = location.open()
        self.stat = self.file.stat()
        self.mutex = threading.Lock()
        self.members: dict[str, _File] = {}
        self.folders: dict[str, set[str]] = {"": set()}
        stream = io.BufferedReader(ReadStream(self.file, self.stat.size), _BUFFER_BYTES)
        with reporting_damage(f"{location} is not a readable {kind} file"):
            for name, member in (self._zip if kind == "zip" else self._tar)(stream):
                self._add(posixpath.normpath("/" + name.lstrip("/"))[1:], member)

    def _add(self, path: str, member: _File | None) -> None:
        if member is None:
            self.folders.setdefault(path, set())
        else:
            self.members[path] = member
        while path:
            path, name = posixpath.split(path)
            self.folders.setdefault(path, set()).add(name)

    def _zip(self, stream: IO[bytes]) -> Iterator[tuple[str, _File | None]]:
        directory = ZipDirectory(stream)
        check_trailing(self._location, self.file.read, directory.end, self.stat.size)
        for zipped in directory.members:
            # Some Windows tools write backslashes.
            name = zipped.name.partition("\0")[0].replace("\\", "/")
            locate = partial(zipped.data_offset, self.file.read) if zipped.is_stored else None
            member = _File(zipped.size, locate, partial(directory.open, zipped))
            yield name, None if name.endswith("/") else member

    def _tar(self, stream: IO[bytes]) -> Iterator[tuple[str, _File | None]]:
        archive = tarfile.open(fileobj=stream)  # noqa: SIM115
        seen: dict[str, _File] = {}
        for entry in archive:
            if entry.isdir():
                yield entry.name, None
            elif entry.isfile():
                plain = archive.fileobj is stream and not entry.issparse()
                locate = partial(int, entry.offset_data) if plain else None
                seen[entry.name] = _File(entry.size, locate, partial(archive.extractfile, entry))
                yield entry.name, seen[entry.name]
            elif entry.islnk() and entry.linkname in seen:
                yield entry.name, seen[entry.linkname]


@contextmanager
def reporting_damage(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # zipfile and tarfile report a failure of the storage as a bad archive.
        for link in (error, error.__context__):
            if isinstance(link, Error) and not isinstance(link, SeekBeforeStartError):
                raise link from link.__cause__
        # The unpackers raise many types. An error with an errno is the temporary file's.
        if getattr(error, "errno", None) is None:
            reason = str(error).splitlines()[0].rstrip(":") if str(error) else "it is cut short"
            raise DataLossError(f"{what} ({reason}); fetch it again") from error
        raise


class ArchiveFileSystem(ReaderBacked):
    def __init__(self, location: Location, kind: str) -> None:
        self.capabilities = replace(
            location.fs.capabilities,
            directories=True,
            atomic_rename=False,
            conditional_writes=False,
            thread_safe=True,
        )
        self._archive_file, self._kind = location, kind
        self._endpoint = location.fs._endpoint
        self._opened: _Contents | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._archive_file, self._kind)

    def _entrusted(self) -> object:
        return PickledAs((type(self), (self._archive_file.entrusted(), self._kind)))

    def _contents(self) -> _Contents:
        if self._opened is None or self._opened.pid != os.getpid():
            self._opened = _Contents(self._archive_file, self._kind)
        return self._opened

    def stat(self, path: str) -> Stat:
        contents = self._contents()
        if path in contents.members:
            return replace(contents.stat, size=contents.members[path].size)
        if path in contents.folders:
            return Stat(is_dir=True, mtime_ns=contents.stat.mtime_ns)
        raise FileNotFoundError(path)

    def children(self, path: str) -> list[str]:
        if not self.stat(path).is_dir:
            raise NotADirectoryError("it is a file, not a folder")
        return list(self._contents().folders[path])

    def open_reader(self, path: str) -> Reader:
        if self.stat(path).is_dir:
            raise IsADirectoryError("it is a folder, not a file")
        return _MemberReader(self, path)

    def flush_caches(self) -> None:
        self._opened = None


class _MemberReader(Reader):
    def __init__(self, fs: ArchiveFileSystem, path: str) -> None:
        self._archive, self._path = fs, path
        self._stat = fs.stat(path)
        self._attach()
        self.pinned = self._contents.file.pinned

    def _attach(self) -> None:
        self._contents = self._archive._contents()
        self._member = self._contents.members[self._path]
        self._start: int | None = None
        self._unpacked = Unpacked(self._member.unpack)

    def stat(self) -> Stat:
        return self._stat

    def read_into(self, offset: int, buffer: memoryview) -> int:
        if self._contents.pid != os.getpid():
            if self._archive.stat(self._path).version != self._stat.version:
                raise AbortedError(f"the archive of {self._path} was replaced; open it again")
            self._attach()
        buffer = buffer[: max(self._member.size - offset, 0)]
        if not buffer:
            return 0
        with reporting_damage("the archive is damaged"):
            if self._member.locate is None:
                with self._contents.mutex:
                    count = self._unpacked.read_into(offset, buffer)
            else:
                self._start = self._start or self._member.locate()
                count = self._contents.file.read_into(self._start + offset, buffer)
            if count < len(buffer):
                raise EOFError
        return count

    def close(self) -> None:
        self._unpacked.close()
