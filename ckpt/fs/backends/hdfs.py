"""HDFS, through pyarrow and through WebHDFS, and pyarrow's other filesystems."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import Any

from ckpt.fs.backends import fsspec_private, set_aside
from ckpt.fs.backends.fsspec import FsspecFileSystem
from ckpt.fs.contract import Capabilities, Stat
from ckpt.fs.urls import Url


class Arrow(FsspecFileSystem):
    @classmethod
    def adapter_for(cls, kind: Any, url: Url | None) -> type[FsspecFileSystem]:
        return ArrowHdfs if kind.protocol == "hdfs" else cls

    def _read_range(self, path: str, offset: int, count: int) -> bytes:
        """fsspec's `cat_file` fails at offset 0 or fetches the whole file, by its version."""
        with self.client.open(path, "rb") as file:
            file.seek(offset)
            return bytes(file.read(count))


class _Hdfs(FsspecFileSystem):
    """HDFS's usual rename replaces nothing, and pyarrow's deletes the target before it tries."""

    capabilities = Capabilities(directories=True)

    @property
    def _names(self) -> set_aside.SetAside:
        return set_aside.SetAside(self._stat_exactly, self.client.mv, self.client.rm_file)

    def _stat_exactly(self, path: str) -> Stat:
        return super().stat(path)

    def stat(self, path: str) -> Stat:
        return set_aside.on_current(self._stat_exactly, path)

    def children(self, path: str) -> list[str]:
        return set_aside.shown(super().children(path))

    def read_into(self, path: str, offset: int, buffer: memoryview) -> int:
        return set_aside.on_current(partial(super().read_into, offset=offset, buffer=buffer), path)

    def delete(self, path: str) -> None:
        self._names.settle(path)
        super().delete(path)

    def _moves_natively(self, source: str, target: str) -> bool:
        return True

    def _move(self, source: str, target: str) -> None:
        self._names.rename(source, target)


class ArrowHdfs(_Hdfs, Arrow):
    def _stat_exactly(self, path: str) -> Stat:
        """pyarrow's `info` takes any failure for absence, an outage too. Its `open` does not."""
        with suppress(FileNotFoundError):
            return super()._stat_exactly(path)
        self.client.open(path, "rb").close()
        return super()._stat_exactly(path)


class WebHdfs(_Hdfs):
    def _describe(self, info: dict[str, Any], size: int) -> Stat:
        modified = info.get("modificationTime", 0)
        return Stat(size, False, modified * 10**6, f"{info.get('fileId')}:{modified}:{size}")

    def _read_range(self, path: str, offset: int, count: int) -> bytes:
        """fsspec's own read takes a data node's error page for the bytes of the file."""
        return fsspec_private.webhdfs_read(self.client, path, offset, count)

    def delete_dir(self, path: str) -> None:
        self.client.rm(path)  # the client's `rmdir` does nothing; `rm` refuses a full folder

    def _move(self, source: str, target: str) -> None:
        self._names.settle(source)
        fsspec_private.webhdfs_replace(self.client, source, target)
        if self._names.exists(source):  # gateways such as HttpFS ignore the wish to replace
            super()._move(source, target)
