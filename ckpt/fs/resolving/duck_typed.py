"""A backend that has the contract's three or five methods without inheriting `FileSystem`."""

from __future__ import annotations

from typing import Any

from ckpt.fs.contract import FileSystem, Stat

_READING = ("stat", "children", "read_into")
# No other member is used: a `copy` or a `lock` on such an object may mean something else.
_OPTIONAL = ("create", "delete", "make_dir", "capabilities", "api_version")


def lacks(backend: object) -> list[str]:
    """Those of the three reading methods that `backend` does not have."""
    return [name for name in _READING if not hasattr(backend, name)]


class DuckTyped(FileSystem):
    def __init__(self, original: Any) -> None:
        self.original = original
        for name in _OPTIONAL:
            if hasattr(original, name):
                setattr(self, name, getattr(original, name))

    def stat(self, path: str) -> Stat:
        found: Stat = self.original.stat(path)
        return found

    def children(self, path: str) -> list[str]:
        return list(self.original.children(path))

    def read_into(self, path: str, offset: int, buffer: memoryview) -> int:
        count: int = self.original.read_into(path, offset, buffer)
        return count


def original_of(backend: FileSystem) -> object:
    return backend.original if isinstance(backend, DuckTyped) else backend
