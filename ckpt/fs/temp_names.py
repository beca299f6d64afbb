"""Temporary names: short, so that they fit wherever the final name does.

.ckpt-0123abcd      a marker: an empty file, locked by its writer
.ckpt-0123abcd-7    a file staged under that marker
.ckpt-00000000      the marker that stands for its folder, while someone commits there
.ckpt-new-0123abcd  a folder with a whole model, on its way into the folder above
.ckpt-0123abcd.new  holds a new folder until that is whole; the marker is that of its name
"""

import os
import re
import zlib

FOLDER_LOCK = ".ckpt-00000000"

_TEMPORARY = re.compile(r"(\.ckpt-[0-9a-f]{8})(-\d+)?")


def temporary_name() -> str:
    return f".ckpt-{os.urandom(4).hex()}"


def draft_folder_name() -> str:
    return f".ckpt-new-{os.urandom(4).hex()}"


def is_draft_folder(name: str) -> bool:
    return re.fullmatch(r"\.ckpt-new-[0-9a-f]{8}", name) is not None


def staged_name(marker: str, number: int) -> str:
    return f"{marker}-{number}"


def lock_name(subject: str) -> str:
    """The marker that all who work on `subject` lock in turn."""
    return f".ckpt-{zlib.crc32(subject.encode(errors='surrogatepass')):08x}"


def shell_name(subject: str) -> str:
    return f"{lock_name(subject)}.new"


def marker_of(name: str) -> str | None:
    """The file whose lock keeps the temporary file `name` alive; None for any other name."""
    match = _TEMPORARY.fullmatch(name)
    return match[1] if match else None
