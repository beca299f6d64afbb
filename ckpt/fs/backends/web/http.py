"""Web servers, read-only, on fsspec's session. fsspec itself reports a 403 or 503 as no file."""

from __future__ import annotations

import asyncio
import base64
import html
import os
import re
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import partial
from typing import IO, Any
from urllib.parse import quote, unquote, urljoin, urlsplit

from ckpt.errors import UnimplementedError
from ckpt.fs.backends.fsspec import FsspecFileSystem, nanoseconds
from ckpt.fs.backends.http_ranges import (
    Fetched,
    VersionedReader,
    content_range,
    range_header,
    receive,
)
from ckpt.fs.contract import Capabilities, FileWriter, Reader, ReaderBacked, Stat, WriteOptions
from ckpt.fs.urls import Url

_LISTING = re.compile(rb"<title>\s*(Index of|Directory listing for) ", re.I)
_LINK = re.compile(r"""<a\s[^>]*?href=(?:"([^"]*)"|'([^']*)')""", re.I)
_BUFFER_BYTES = 1 << 20
_SILENCE_SECONDS = 120


class _StatusError(OSError):
    """An answer that is no success. `status` decides which error of ckpt's it becomes."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class Http(ReaderBacked, FsspecFileSystem):
    """Paths stay escaped as they were typed, because a signature or a `%2F` depends on it."""

    capabilities = Capabilities(thread_safe=True, concurrency=8)

    @classmethod
    def site_of(cls, url: Url) -> object:
        return url.scheme, url.authority, url.tail

    @classmethod
    def connect(cls, kind: Any, options: dict[str, Any]) -> Any:
        from aiohttp import ClientTimeout

        # aiohttp's default gives up after five minutes, however well a download is going.
        timeout = ClientTimeout(sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS)
        session = {"timeout": timeout, "trust_env": True, **(options.get("client_kwargs") or {})}
        return super().connect(kind, {**options, "client_kwargs": session})

    def path_of(self, url: str) -> str:
        return url.partition("://")[2].partition("/")[2] if self._url else url

    @asynccontextmanager
    async def _request(self, path: str, wanted: str | None = None) -> AsyncIterator[Any]:
        """Always a GET: a presigned URL is signed for no other method."""
        from yarl import URL

        options = dict(self._client.kwargs)
        headers = {**options.pop("headers", {}), "Accept-Encoding": "identity"}
        if wanted:
            headers["Range"] = wanted
        address = _escaped(path)
        if self._url:
            login, _, host = self._url.authority.rpartition("@")
            query = self._url.tail and "?" + _escaped(self._url.tail[1:], "?")
            address = f"{self._url.scheme}://{host}/{address}{query}"
            if login:
                pair = unquote(login if ":" in login else login + ":").encode()
                headers["Authorization"] = "Basic " + base64.b64encode(pair).decode()
        session = await self._client.set_session()
        async with session.get(URL(address, encoded=True), headers=headers, **options) as answer:
            if answer.status in (404, 410):
                raise FileNotFoundError(path)
            if answer.status >= 300 and answer.status != 416:
                raise _StatusError(
                    f"the server answered {answer.status} {answer.reason}", answer.status
                )
            yield answer

    def stat(self, path: str) -> Stat:
        return self.run(self._stat(path))

    async def _stat(self, path: str) -> Stat:
        async with self._request(path, range_header(0, 1)) as answer:
            size = 0 if answer.status == 416 else _size(answer)
            if answer.content_type == "text/html" and answer.url.path.endswith("/"):
                return Stat(is_dir=True)
            if answer.status == 206:
                await answer.read()  # so that the connection can be used again
            if answer.status == 200 and (size is None or answer.content_type == "text/html"):
                size = 0
                while data := await answer.content.read(_BUFFER_BYTES):
                    if not size and answer.content_type == "text/html" and _LISTING.search(data):
                        return Stat(is_dir=True)
                    size += len(data)
            if size is None:
                raise OSError("the server does not tell the size of the file")
            return Stat(size, False, _modified(answer), _version(answer))

    def is_link(self, path: str) -> bool:
        return False

    def children(self, path: str) -> list[str]:
        return self.run(self._children(path))

    async def _children(self, path: str) -> list[str]:
        async with self._request(path and path + "/") as answer:
            if answer.content_type != "text/html":
                raise NotADirectoryError("the server gives no listing here")
            page, base = await answer.text(errors="replace"), str(answer.url.with_query(None))
        here, names = urlsplit(base.rstrip("/") + "/"), set()
        for double, single in _LINK.findall(page):
            link = urlsplit(urljoin(here.geturl(), html.unescape(double or single)))
            folder, _, name = link.path.rstrip("/").rpartition("/")
            if link.netloc == here.netloc and unquote(folder + "/") == unquote(here.path):
                names.add(re.sub(r"%(?=[0-9A-Fa-f]{2})|\?", lambda m: quote(m[0]), unquote(name)))
        return list(names - {"", ".", ".."})

    def open_reader(self, path: str) -> Reader:
        return _HttpReader(self, path)

    def begin_write(self, path: str, options: WriteOptions) -> FileWriter:
        raise UnimplementedError("HTTP is read-only")

    def delete(self, path: str) -> None:
        raise UnimplementedError("HTTP is read-only")

    def delete_dir(self, path: str) -> None:
        self.delete(path)

    def rename(self, source: str, target: str) -> None:
        self.delete(source)


class _HttpReader(VersionedReader):
    """From a server that ignores ranges, the file is downloaded once, to a temporary file."""

    def __init__(self, fs: Http, path: str) -> None:
        super().__init__(partial(fs.stat, path), lambda *what: fs.run(self._get(*what)))
        self._http, self._path = fs, path
        self._downloading = asyncio.Lock()
        self._copy: IO[bytes] | None = None

    async def _get(self, offset: int, buffer: memoryview) -> Fetched:
        if self._copy is None:
            wanted = range_header(offset, len(buffer))
            async with self._http._request(self._path, wanted) as answer:
                if answer.status == 416:
                    return Fetched()
                size, skip = _size(answer), offset - content_range(answer.headers)[0]
                # A look at the start of a file is no reason to download the rest.
                if answer.status == 206 or offset + len(buffer) <= _BUFFER_BYTES:
                    count = await receive(answer.content.read, skip, buffer)
                    return Fetched(count, _version(answer), size)
                self._require_same(_version(answer), size)
                async with self._downloading:
                    self._copy = self._copy or await _download(answer)
        self._copy.seek(offset)
        return Fetched(self._copy.readinto(buffer))  # type: ignore[attr-defined]

    def close(self) -> None:
        if self._copy is not None:
            self._copy.close()


async def _download(answer: Any) -> IO[bytes]:
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        while data := await answer.content.read(_BUFFER_BYTES):
            copy.write(data)
        copy.flush()
    except BaseException:
        copy.close()
        raise
    return copy


def _escaped(text: str, also: str = "") -> str:
    text = re.sub("%(?![0-9A-Fa-f]{2})", "%25", text)
    return quote(os.fsencode(text), safe="%/:@!$&'()*+,;=" + also)


def _size(answer: Any) -> int | None:
    packed = answer.headers.get("Content-Encoding", "identity") != "identity"
    return None if packed else content_range(answer.headers)[1]


def _modified(answer: Any) -> int:
    with suppress(TypeError, ValueError):
        return nanoseconds(parsedate_to_datetime(answer.headers.get("Last-Modified")))
    return 0


def _version(answer: Any) -> str:
    return str(answer.headers.get("ETag") or answer.headers.get("Last-Modified") or "")
