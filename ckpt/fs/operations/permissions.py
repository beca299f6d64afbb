"""Keeping a copy as private as its original. Only a local disk tells who may read a file."""

from __future__ import annotations

import os
from contextlib import suppress

from ckpt.fs.backends.local import LOCAL
from ckpt.fs.location import Location
from ckpt.fs.overlaid import underlying

OWNER_ONLY = 0o700


def mode_of(place: Location) -> int | None:
    with suppress(OSError):
        return os.stat(place.path).st_mode & 0o777 if underlying(place).fs is LOCAL else None
    return None


def set_mode(place: Location, mode: int | None) -> None:
    if mode is not None and place.fs is LOCAL:
        with suppress(OSError):  # some mounts have no permissions
            os.chmod(place.path, mode)


def narrow(place: Location, mode: int | None) -> None:
    """Allow others no more than `mode` does."""
    if mode is not None and (own := mode_of(place)) is not None:
        set_mode(place, own & (mode | OWNER_ONLY))
