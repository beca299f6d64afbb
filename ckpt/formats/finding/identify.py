"""What a file is, told from its bytes. Its name decides only where they cannot."""

from __future__ import annotations

import enum
import re
from importlib import import_module

from ckpt.errors import DataLossError, UnimplementedError
from ckpt.formats import registry
from ckpt.formats.common.probe import Probe
from ckpt.formats.driver import Driver, Match
from ckpt.formats.unsupported import foreign_by_content, foreign_by_name

_TEXT = re.compile(rb"[\t\r\n -~]{8}[^\x00-\x08\x0e-\x1f]*")
#: By its signature, the module that unpacks a file.
_COMPRESSED = {b"\x1f\x8b\x08": "gzip", b"BZh": "bz2", b"\xfd7zXZ\x00": "lzma"}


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
    if found := registry.certain_of(file) or _redirect(file) or wanted:
        return found
    location = file.file.location
    # Other tools' protocol buffers pass for ONNX or a graph, which would then be called damaged.
    if description := foreign_by_content(file):
        raise UnimplementedError(f"{location} {description}")
    if likely := registry.likely_of(file):
        return likely
    if file.impostor:
        raise DataLossError(f"{location} is not a checkpoint: it is {file.impostor}")
    if description := foreign_by_name(file):
        raise UnimplementedError(f"{location} {description}")
    if file.name in ("checkpoint", "checkpoint.txt"):
        return Redirect.STATE_FILE
    if _TEXT.fullmatch(file.head):
        raise DataLossError(
            f"{location} is not a checkpoint: it is text that begins with {file.head[:16]!r}. "
            "If it lies beside one, name their folder"
        )
    # It may be damage, so it has the class on which a restore falls back to an older step.
    raise DataLossError(
        f"{location} is in no format that ckpt knows: it begins with {file.head[:16]!r}. It may be "
        "another tool's file, or a checkpoint that has lost its start. "
        f"ckpt reads {', '.join(registry.names())}"
    )


def _redirect(file: Probe) -> Redirect | None:
    if file.is_zip:
        return Redirect.ZIP
    if file.head[257:262] == b"ustar":
        return Redirect.TAR
    for signature, module in _COMPRESSED.items():
        if file.head.startswith(signature):
            _require_tar(file, module)
            return Redirect.TAR
    is_state = b"model_checkpoint_path" in file.text and not file.impostor
    return Redirect.STATE_FILE if is_state else None


def _require_tar(file: Probe, module: str) -> None:
    import tarfile

    with file.file.lend("a compressed file") as stream, import_module(module).open(stream) as inner:
        first = inner.read(tarfile.BLOCKSIZE)
    try:
        tarfile.TarInfo.frombuf(first, "utf-8", "replace")
    except tarfile.HeaderError:
        raise UnimplementedError(
            f"{file} is compressed with {module}, and is no tar file; unpack it, or in Python "
            f"pass {module}.open(path) in place of the path"
        ) from None
