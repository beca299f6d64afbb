"""From what a user typed to a `Location`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from ckpt.fs.local import LocalFileSystem
from ckpt.fs.location import Location

PathLike = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None

_LOCAL = LocalFileSystem()


def resolve(path: PathLike | Location, storage_options: StorageOptions = None) -> Location:
    """The place that a path or a URL names. Does no I/O on it."""
    if isinstance(path, Location):
        return path
    return Location(_LOCAL, os.path.abspath(os.path.expanduser(path)))
