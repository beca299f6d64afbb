"""What S3, GCS and Azure share: flat keys, implied folders, and uploads in parts.

ckpt makes the requests itself, on the connections of fsspec's clients. Their file objects cannot
write on a condition, send parts side by side in bounded memory, or say which version they read.
"""

from __future__ import annotations

from abc import abstractmethod
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ckpt.errors import InvalidArgumentError
from ckpt.fs.backends.http_ranges import Fetched, VersionedReader
from ckpt.fs.backends.object_stores.uploads import MIB, PartWriter, Upload, UploadingStore, conflict
from ckpt.fs.backends.tuning import Tuned
from ckpt.fs.contract import (
    Capabilities,
    FileSystem,
    FileWriter,
    Reader,
    ReaderBacked,
    Stat,
    WriteOptions,
)
from ckpt.fs.translate_errors import status_of


class ObjectStore(Tuned, ReaderBacked, UploadingStore):
    option_help = {  # noqa: RUF012
        **Tuned.option_help,
        "part_bytes": "The least size of one part of an upload",
        "upload_bytes": "The memory that the parts of one upload may take",
    }
    _largest_part = 5120 * MIB

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "part_bytes" and value > self._largest_part:
            raise InvalidArgumentError(
                f"the option part_bytes can be at most {self._largest_part // MIB} MiB here"
            )
        super().__setattr__(name, value)

    @property
    def capabilities(self) -> Capabilities:  # type: ignore[override]
        copies = type(self).copy is not FileSystem.copy
        return replace(super().capabilities, conditional_writes=True, server_side_copy=copies)

    @abstractmethod
    async def _head(self, bucket: str, key: str) -> Stat: ...

    @abstractmethod
    async def _list(self, bucket: str, prefix: str, *, everything: bool) -> dict[str, Stat]:
        """The keys, cut after the next `/`, that start with `prefix`: all, or at least one."""

    @abstractmethod
    async def _get(self, bucket: str, key: str, offset: int, buffer: memoryview) -> Fetched: ...

    @abstractmethod
    async def _remove(self, bucket: str, key: str) -> None: ...

    @abstractmethod
    def _upload(self, bucket: str, key: str, options: WriteOptions) -> Upload: ...

    def path_of(self, url: str) -> str:
        return FileSystem.path_of(self, url)

    def _split(self, path: str) -> tuple[str, str]:
        bucket, _, key = path.partition("/")
        return bucket, key

    def _object(self, path: str) -> tuple[str, str]:
        bucket, key = self._split(path)
        if not key:
            raise IsADirectoryError("this names a bucket; add the name of a file inside it")
        return bucket, key

    def _stat_file(self, path: str) -> Stat:
        try:
            return self.run(self._head(*self._object(path)))
        except Exception as error:
            if status_of(error) == 404:
                raise FileNotFoundError(path) from error
            raise

    def stat(self, path: str) -> Stat:
        bucket, key = self._split(path)
        if key:
            with suppress(FileNotFoundError):
                return self._stat_file(path)
        if bucket:
            self._names(path, everything=False)
        return Stat(is_dir=True)

    def children(self, path: str) -> list[str]:
        if not self._split(path)[0]:
            return super().children(path)
        return list(self.scan(path))

    def scan(self, path: str) -> dict[str, Stat]:
        if not self._split(path)[0]:
            return dict.fromkeys(self.children(path), Stat(is_dir=True))
        return self._names(path, everything=True)

    def is_link(self, path: str) -> bool:
        return False

    def _names(self, path: str, *, everything: bool) -> dict[str, Stat]:
        bucket, key = self._split(path)
        prefix = key and key + "/"
        try:
            keys = self.run(self._list(bucket, prefix, everything=everything))
        except Exception as error:
            if status_of(error) == 404:
                raise FileNotFoundError(path) from error
            raise
        if key and not keys:
            raise FileNotFoundError(path)
        # Where one name is both, the file wins, as it does in `stat`.
        names = {name[len(prefix) :]: keys[name] for name in sorted(keys, reverse=True)}
        return {
            name.rstrip("/"): Stat(is_dir=True) if name.endswith("/") else found
            for name, found in names.items()
            if name.rstrip("/") not in ("", ".", "..")
        }

    def open_reader(self, path: str) -> Reader:
        return VersionedReader(partial(self._stat_file, path), partial(self._fetch, path))

    def _fetch(self, path: str, offset: int, buffer: memoryview) -> Fetched:
        try:
            return self.run(self._get(*self._object(path), offset, buffer))
        except Exception as error:
            if status_of(error) == 416:
                return Fetched()
            raise

    def begin_write(self, path: str, options: WriteOptions) -> FileWriter:
        upload = self._upload(*self._object(path), options)
        return PartWriter(self, path, upload, options)

    def check_conditions(self, path: str, options: WriteOptions) -> None:
        if options.exclusive or options.if_version is not None:
            try:
                version = self._stat_file(path).version
            except FileNotFoundError:
                version = None
            if version != options.if_version:
                raise conflict(options)

    def delete(self, path: str) -> None:
        self.run(self._remove(*self._object(path)))

    def delete_dir(self, path: str) -> None:
        """Consoles and other tools mark a folder with an empty object."""
        bucket, key = self._split(path)
        if key:
            try:
                self.run(self._remove(bucket, key + "/"))
            except Exception as error:
                if status_of(error) != 404 and not isinstance(error, FileNotFoundError):
                    raise

    def rename(self, source: str, target: str) -> None:
        FileSystem.rename(self, source, target)
