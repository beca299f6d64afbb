"""Keeping a copy as private as its original. Only a local disk tells who may read a file."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import NamedTuple

from ckpt.fs.backends.local import LOCAL
from ckpt.fs.location import Location
from ckpt.fs.overlaid import underlying

OWNER_ONLY, _GROUP = 0o700, 0o070


class Access(NamedTuple):
    mode: int
    group: int


def access_to(place: Location) -> Access | None:
    with suppress(OSError):
        if underlying(place).fs is LOCAL:
            found = os.stat(place.path)
            return Access(found.st_mode & 0o777, found.st_gid)
    return None


def set_mode(place: Location, mode: int) -> None:
    if place.fs is LOCAL:
        with suppress(OSError):  # some mounts have no permissions
            os.chmod(place.path, mode)


def narrow(place: Location, limit: Access | None) -> None:
    """Allow others no more than `limit` does. What it allows a group is for that group alone."""
    if limit is None or (own := access_to(place)) is None:
        return
    mode, for_anyone = own.mode & (limit.mode | OWNER_ONLY), (limit.mode << 3) & _GROUP
    if own.group != limit.group and mode & _GROUP & ~for_anyone:
        try:
            os.chown(place.path, -1, limit.group)
        except OSError:  # only a group's members may give a file to it
            mode &= ~_GROUP | for_anyone
    set_mode(place, mode)
