"""Where each open source came from, so that another process can open the very same files."""

from __future__ import annotations

import weakref
from dataclasses import dataclass

from ckpt.core.source import Source
from ckpt.errors import AbortedError
from ckpt.formats.probe import Kind
from ckpt.fs.contract import Stat
from ckpt.fs.location import Location


@dataclass(frozen=True)
class Origin:
    kind: Kind
    location: Location
    verify: bool
    salvage: bool
    #: The file that every save replaces, and how it was: its version, or else all that is known.
    anchor: Location
    seen: str | Stat

    def confirm(self) -> None:
        stat = self.anchor.find()
        if stat is None:
            raise AbortedError(
                f"{self.anchor} was deleted since it was opened, or this process does not see that "
                "storage; all workers need the same folder or bucket"
            )
        if self.seen not in (stat, stat.version):
            raise AbortedError(f"{self.anchor} was replaced since it was opened; open it again")


ORIGINS: weakref.WeakKeyDictionary[Source, Origin] = weakref.WeakKeyDictionary()


def origins_of(source: Source) -> list[Origin]:
    """Those of the stored checkpoints under any views."""
    if source in ORIGINS:
        return [ORIGINS[source]]
    return [origin for each in source.inputs for origin in origins_of(each)]
