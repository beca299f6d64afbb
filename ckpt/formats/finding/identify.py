"""What a file is, told from its bytes. Its name decides only where they cannot."""

from __future__ import annotations

import enum
import re

from ckpt.errors import DataLossError, UnimplementedError
from ckpt.formats import registry
from ckpt.formats.common.probe import Probe
from ckpt.formats.driver import Driver, Match
from ckpt.formats.unsupported import unsupported_format

_TEXT = re.compile(rb"[\t\r\n -~]{8}[^\x00-\x08\x0e-\x1f]*")
_COMPRESSED = (b"\x1f\x8b\x08", b"BZh", b"\xfd7zXZ\x00")


class Redirect(enum.Enum):
    """A file that is no checkpoint, but leads to one."""

    STATE_FILE = enum.auto()
    ZIP = enum.auto()
    TAR = enum.auto()


def identify(file: Probe, wanted: Driver | None = None) -> Driver | Redirect:
    """Raises, saying what the file is instead, unless it holds or leads to a checkpoint.

    The `wanted` format is taken on trust, unless the file is certainly something else.
    """
    if wanted and wanted.detect(file) is not Match.NO:
        return wanted
    if wanted and wanted not in registry.built_in():  # a plugin may build on another format
        return wanted
    if found := registry.certain_of(file) or _redirect(file) or wanted or registry.likely_of(file):
        return found
    location = file.file.location
    if file.impostor:
        raise DataLossError(f"{location} is not a checkpoint: it is {file.impostor}")
    if description := unsupported_format(file.head):
        raise UnimplementedError(f"{location} is {description}")
    if file.name in ("checkpoint", "checkpoint.txt"):
        return Redirect.STATE_FILE
    if _TEXT.fullmatch(file.head):
        raise DataLossError(
            f"{location} is not a checkpoint: it is text that begins with {file.head[:16]!r}. "
            "If it lies beside one, name their folder"
        )
    raise DataLossError(
        f"{location} is not a checkpoint, or its start is damaged: it begins with "
        f"{file.head[:16]!r}. ckpt reads {', '.join(driver.name for driver in registry.drivers())}"
    )


def _redirect(file: Probe) -> Redirect | None:
    if file.is_zip:
        return Redirect.ZIP
    if file.head[257:262] == b"ustar" or file.head.startswith(_COMPRESSED):
        return Redirect.TAR
    is_state = b"model_checkpoint_path" in file.text and not file.impostor
    return Redirect.STATE_FILE if is_state else None
