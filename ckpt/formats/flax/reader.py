"""Opening a Flax msgpack file."""

from typing import Any

from ckpt.core.source import Source
from ckpt.formats.common.nested import NestedSource, unreadable
from ckpt.formats.flax.scan import scan
from ckpt.storage.options import ReadOptions
from ckpt.storage.versioned_files import VersionedFile

#: Flax and Orbax write these in place of an array that is stored outside the file.
_PLACEHOLDERS = ("//GDAPlaceholder:", "PLACEHOLDER://")


def open_flax(file: VersionedFile, options: ReadOptions) -> Source:
    source = NestedSource(file, "flax", options)
    return source.holding(scan(file, source, _unless_elsewhere))


def _unless_elsewhere(value: Any) -> Any:
    if isinstance(value, str) and value.startswith(_PLACEHOLDERS):
        return unreadable("it is stored outside this file")
    return value
