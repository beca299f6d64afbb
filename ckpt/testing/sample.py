"""The files that the conformance suite reads, and its handle on the folder that holds them."""

from __future__ import annotations

import os
import random
import signal
import traceback
import warnings
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from ckpt import fs
from ckpt.fs.operations.trees import join
from ckpt.fs.resolving.resolve import resolve

SAMPLE_FILES: Mapping[str, bytes] = MappingProxyType(
    {
        "file": b"0123456789",
        "empty": b"",
        "dir/noise": random.Random(0).randbytes(200_000),
        "dir/sub/text.txt": "première\nligne\n".encode(),
    }
)


class Folder:
    """Calls `ckpt.fs` with names inside the folder under test."""

    def __init__(self, url: str, storage_options: Mapping[str, Any] | None) -> None:
        self._url, self._options = os.fspath(url), storage_options
        self.location = resolve(url, storage_options)
        self.capabilities = self.location.fs.capabilities

    def url(self, name: str = "") -> str:
        return join(self._url, name) if name else self._url

    def call(self, function: Callable[..., Any], name: str, *more: Any, **named: Any) -> Any:
        return function(self.url(name), *more, **named, storage_options=self._options)

    def read(self, name: str) -> bytes:
        with self.call(fs.open, name, "rb") as file:
            return bytes(file.read())

    def put(self, name: str, data: bytes) -> None:
        place = self.location / name
        if self.capabilities.directories:
            place.parent.make_dirs()
        place.write_bytes(data)

    def contents(self, name: str = "") -> dict[str, bytes]:
        """Every file, and every empty folder under a name that ends with a slash."""
        entries = (self.location / name).scan()
        found = {name: b""} if name and not entries else {}
        for child, stat in entries.items():
            if stat.is_dir:
                found |= self.contents(f"{name}{child}/")
            else:
                found[name + child] = (self.location / name / child).open().read(0, stat.size + 1)
        return found


def succeeds_in_a_child(action: Callable[[], None]) -> bool:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about forking with threads, which is the point
        child = os.fork()
    if child == 0:
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            action()
            status = 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)
    return os.waitpid(child, 0)[1] == 0
