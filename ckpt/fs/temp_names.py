"""Temporary names: short, so that they fit wherever the final name does.

.ckpt-0123abcd      a file being written, or a marker for several; locked by its writer
.ckpt-0123abcd-7    a file staged under that marker
"""

import os
import re
import zlib

_TEMPORARY = re.compile(r"(\.ckpt-[0-9a-f]{8})(-\d+)?")


def temporary_name() -> str:
    return f".ckpt-{os.urandom(4).hex()}"


def lock_name(subject: str) -> str:
    """The marker that all who work on `subject` lock in turn."""
    return f".ckpt-{zlib.crc32(subject.encode(errors='surrogatepass')):08x}"


def marker_of(name: str) -> str | None:
    """The file whose lock keeps the temporary file `name` alive; None for any other name."""
    match = _TEMPORARY.fullmatch(name)
    return match[1] if match else None
