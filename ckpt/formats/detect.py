"""Opening whatever a path holds."""

from __future__ import annotations

from ckpt.bundle.reader import Bundle
from ckpt.core.source import Source
from ckpt.fs.location import Location


def open_source(location: Location, *, verify: bool = True) -> Source:
    return Bundle(location, verify=verify)
