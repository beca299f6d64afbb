"""The `checkpoint` state file, in protobuf's text format, which names a folder's checkpoints.

model_checkpoint_path: "ckpt-3"                  the latest, whatever its number
all_model_checkpoint_paths: "ckpt-2"             oldest first
all_model_checkpoint_paths: "ckpt-3"
all_model_checkpoint_timestamps: 1700000000.5    none, or one for each path
all_model_checkpoint_timestamps: 1700000060.5
last_preserved_timestamp: 1699999000.0
"""

from __future__ import annotations

import codecs
import posixpath
import re
from contextlib import suppress
from dataclasses import dataclass, replace

from google.protobuf import text_format

from ckpt.errors import DataLossError
from ckpt.fs.contract import WriteOptions
from ckpt.fs.location import Location
from ckpt.tensorflow.protos import define

STATE_FILE = "checkpoint"
MAX_STATE_BYTES = 16 << 20  # over 100,000 checkpoints

# Bytes, not strings: a file name need not be UTF-8.
_Message = define(
    {
        "CheckpointState": {
            "model_checkpoint_path": (1, "bytes"),
            "all_model_checkpoint_paths": (2, "bytes[]"),
            "all_model_checkpoint_timestamps": (3, "double[]"),
            "last_preserved_timestamp": (4, "double"),
        }
    }
).CheckpointState

_ROOTED = re.compile(r"/|[A-Za-z]:/|[A-Za-z][\w+.-]+://")
_ONE_PATH = re.compile(r'(\s*\w+\s*:\s*)["\u201c\u201d]([^"\u201c\u201d]*)["\u201c\u201d]\s*')
_ESCAPE = re.compile(r"""\\(?:[\\'"nt]|[0-3][0-7]{2}|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U0{3}\w{5})""")
_PASTED_ROOT = re.compile(r"(?:[A-Za-z]:|\.\.?)\\[^\\]")


@dataclass(frozen=True)
class State:
    """Names are as the file has them; `locate` finds what they mean. Times are Unix seconds."""

    latest: str
    paths: tuple[str, ...] = ()
    timestamps: tuple[float, ...] = ()
    last_preserved: float = 0.0


def read_state(file: Location) -> State:
    """Raises `PathNotFoundError` if it is absent, and `DataLossError` if it is no state file."""
    data = file.read_bytes(MAX_STATE_BYTES + 1)
    if len(data) > MAX_STATE_BYTES:
        raise _unusable(str(file), f"it is over the limit of {MAX_STATE_BYTES} bytes")
    return parse_state(data, str(file))


def parse_state(data: bytes, where: str) -> State:
    text = _decoded(data).lstrip("\ufeff").rstrip("\x1a")
    if "\0" in text:
        raise _unusable(where, "it is not text" if text.strip("\0") else "it holds only zeros")
    message = _Message()
    try:
        text_format.MergeLines(map(_as_meant, re.split(r"\r\n?|\n", text)), message)
    except (text_format.ParseError, ValueError) as error:
        raise _unusable(where, f"at {str(error)[:200]!r}") from None
    names = [message.model_checkpoint_path, *message.all_model_checkpoint_paths]
    if not names[0]:
        raise _unusable(where, "it names no latest checkpoint" if text.strip() else "it is empty")
    if any(b"\0" in name for name in names):
        raise _unusable(where, "a name in it holds a NUL")
    latest, *paths = (name.decode("utf-8", "surrogateescape") for name in names)
    timestamps = tuple(message.all_model_checkpoint_timestamps)
    return State(latest, tuple(paths), timestamps, message.last_preserved_timestamp)


def write_state(file: Location, state: State, *, durable: bool = True) -> None:
    """Replace the file in one step."""
    latest, *paths = (
        name.encode("utf-8", "surrogateescape") for name in (state.latest, *state.paths)
    )
    message = _Message(
        model_checkpoint_path=latest,
        all_model_checkpoint_paths=paths,
        all_model_checkpoint_timestamps=state.timestamps,
        last_preserved_timestamp=state.last_preserved,
    )
    # Read back, `\r` would pass for part of a Windows path such as `models\run`.
    text = re.sub(r"\\.", _without_r, text_format.MessageToString(message))
    file.write_bytes(text.encode(), WriteOptions(durable=durable))


def _without_r(escape: re.Match[str]) -> str:
    return escape[0].replace(r"\r", r"\015")


def locate(folder: Location, named: str) -> list[Location]:
    """Where a name in `folder`'s state file may lie, best first. Does no I/O.

    Files beside the state file come before a path that leaves the folder, so a copied folder is
    read and not its original. A candidate may be outside the folder, but never on another store:
    they are for reading only.
    """
    path = named.replace("\\", "/")
    *parents, name = posixpath.normpath(path).split("/")
    beside = [folder / name]
    if not parents:
        return beside
    if parents[-1] not in ("", ".."):
        beside.append(folder / parents[-1] / name)
    if not _ROOTED.match(path):
        written = [_below(folder, path), _below(folder.parent, path)]
    elif path.startswith(folder.root) and (folder.root or "://" not in path):
        written = [replace(folder, path=posixpath.normpath(path.removeprefix(folder.root)))]
    else:
        written = []
    inside = [each for each in written[:1] if each.path.startswith(folder.path.rstrip("/") + "/")]
    return list({each.path: each for each in [*inside, *beside, *written]}.values())


def _below(folder: Location, path: str) -> Location:
    return replace(folder, path=posixpath.normpath(posixpath.join(folder.path, path)))


def _decoded(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif data[:4].count(0) == 2:  # UTF-16 with no mark: the first characters are ASCII
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    else:
        encoding = "utf-8"
    with suppress(UnicodeDecodeError):
        return data.decode(encoding)
    return data.decode("cp1252", "replace")


def _as_meant(line: str) -> str:
    """Mend what editing by hand does to a path: curly quotes, and Windows' bare backslashes."""
    if not (match := _ONE_PATH.fullmatch(line)):
        return line
    field, path = match.groups()
    if _PASTED_ROOT.match(path) or "\\" in _ESCAPE.sub("", path):
        path = path.replace("\\", "\\\\")
    return f'{field}"{path}"'


def _unusable(where: str, cause: str) -> DataLossError:
    return DataLossError(
        f"{where} is not a usable checkpoint state file: {cause}. It needs a line such as "
        'model_checkpoint_path: "ckpt-3"; mend it, or give the prefix of the checkpoint itself'
    )
