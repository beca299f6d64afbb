"""Taking apart what users type. Names are literal: only the web gives `?` and `%` a meaning."""

from __future__ import annotations

import os
import posixpath
import re
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import unquote

from ckpt.errors import InvalidArgumentError
from ckpt.fs.redact import LOGIN

SCHEME = r"[A-Za-z][A-Za-z0-9+._-]*"
ARCHIVES = ("zip", "tar")

_SYNONYMS = {"s3a": "s3", "gcs": "gs", "abfs": "az", "abfss": "az", "ssh": "sftp"}
_URL = re.compile(rf"((?:{SCHEME}::)*)({SCHEME})://(.*)", re.S)
_AUTHORITY = re.compile(rf"(?:{LOGIN})?[^/]*")
_ONE_SLASH = re.compile(r"(s3a?|gs|gcs|az|abfss?|https?|sftp|memory):[/\\]")


@dataclass(frozen=True, repr=False)
class Url:
    """`simplecache::` `s3` :// `bucket` `/a/b` `?query or ::outer`, field by field."""

    wrappers: str
    scheme: str
    authority: str
    path: str
    tail: str

    @property
    def link(self) -> str:
        """The URL without what is chained before or after it."""
        return f"{self.scheme}://{self.authority}{self.path}"

    @property
    def text(self) -> str:
        return self.wrappers + self.link + self.tail


def parse(text: str) -> Url | None:
    """The parts of a URL, with `//`, `.` and `..` folded; None for a local name."""
    if not (match := _URL.fullmatch(text)):
        return None
    wrappers, scheme, rest = match[1].lower(), match[2].lower(), match[3]
    if wrappers.partition("::")[0] in ARCHIVES:
        return parse(text.replace("::", "://::", 1))
    if scheme in ("http", "https"):
        cut = re.search(r"\?", rest)
    else:
        cut = re.search("::" if scheme in ARCHIVES else f"::(?:{SCHEME}::)*{SCHEME}://", rest)
    rest, tail = (rest[: cut.start()], rest[cut.start() :]) if cut else (rest, "")
    if scheme in (*ARCHIVES, "memory"):  # these have no host, so `..` may remove the first name
        rest = posixpath.normpath("/" + rest.lstrip("/"))[1:]
    authority = "" if not (found := _AUTHORITY.match(rest)) else found[0]
    path = posixpath.normpath("/" + rest[len(authority) :].lstrip("/")).rstrip("/")
    return Url(wrappers, scheme, authority, path, tail)


def service_of(text: str) -> str | None:
    """The usual scheme of the store that holds the bytes; None for the local disk and memory."""
    url = parse(text)
    if url and url.tail.startswith("::"):
        return service_of(url.tail[2:])
    if url is None or url.scheme in ("file", "memory"):
        return None
    return _SYNONYMS.get(url.scheme, url.scheme)


def local_path(text: str) -> str:
    """The absolute, `/`-separated form of a local name or a `file://` URL."""
    if text[:7].lower() == "file://":
        text = _unescaped(re.sub(r"^localhost(?=/)", "", text[7:]))
        if os.name == "nt":
            text = re.sub(r"^/(?=[A-Za-z]:)", "", text)
    elif (match := _ONE_SLASH.match(text)) and not os.path.isdir(match[1] + ":"):
        raise InvalidArgumentError(
            f"a path that starts with {match[0]} looks like a URL that lost a slash, as it does in "
            f"pathlib.Path; pass {match[1]}://... as a str"
        )
    if not text or "\0" in text:
        raise InvalidArgumentError(f"{text!r} is not a path; name a file or a folder")
    before, dots, after = (os.path.expanduser(text) + "/").rpartition("/../")
    if dots:  # `link/..` is the parent of where the link leads
        after = os.path.join(os.path.realpath(before + dots), after.lstrip("/"))
    return os.path.abspath(after).replace(os.sep, "/")


def _unescaped(path: str) -> str:
    """Undo the `%20` of a browser or `Path.as_uri`, unless a file has that very name."""
    if match := re.match(r".*?%[0-9A-Fa-f]{2}[^/]*", path):
        folder, name = os.path.split(match[0])
        with suppress(OSError):
            if any(entry.startswith(name) for entry in os.listdir(folder or ".")):
                return path
    return unquote(path, errors="surrogateescape")
