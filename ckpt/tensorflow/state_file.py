"""The `checkpoint` state file, in protobuf's text format, which names a folder's checkpoints.

model_checkpoint_path: "ckpt-3"                  the latest, whatever its number
all_model_checkpoint_paths: "ckpt-2"             oldest first
all_model_checkpoint_paths: "ckpt-3"
all_model_checkpoint_timestamps: 1700000000.5    none, or one for each path
all_model_checkpoint_timestamps: 1700000060.5
last_preserved_timestamp: 1699999000.0
"""

from __future__ import annotations

import posixpath
import re
from dataclasses import dataclass, replace

from google.protobuf import text_format

from ckpt.core.text import decode_text
from ckpt.errors import DataLossError, InvalidArgumentError
from ckpt.fs.contract import WriteOptions
from ckpt.fs.location import Location
from ckpt.tensorflow import plain_state
from ckpt.tensorflow.protos import define

STATE_FILE = "checkpoint"
MAX_STATE_BYTES = 16 << 20  # over 100,000 checkpoints
#: No storage takes a longer path, and Python refuses a step of a few more digits.
_LONGEST_PATH = 4096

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

_ABSOLUTE = re.compile(r"/|[A-Za-z]:/|[A-Za-z][\w+.-]+://")
_QUOTED_FIELD = re.compile(r'(\s*\w+\s*:\s*)"([^"]*)"\s*')
#: Protobuf's escapes, less those that are likelier to start a Windows name, as in `models\run`.
_ESCAPE = re.compile(r"""\\(?:[\\'"nt]|[0-3][0-7]{2}|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U0{3}\w{5})""")
#: `C:\`, `.\` or `..\`, with a backslash that is not doubled.
_WINDOWS_START = re.compile(r"(?:[A-Za-z]:|\.\.?)\\[^\\]")


@dataclass(frozen=True)
class State:
    """Names are as the file has them; `locate` finds what they mean. Times are Unix seconds."""

    latest: str
    paths: tuple[str, ...] = ()
    timestamps: tuple[float, ...] = ()
    last_preserved: float = 0.0


def read_state(file: Location) -> State:
    """Raises `PathNotFoundError` if it is absent, and `DataLossError` if it is no state file."""
    return parse_state(file.read_bytes(MAX_STATE_BYTES + 1), str(file))


def parse_state(data: bytes, where: str) -> State:
    if len(data) > MAX_STATE_BYTES:
        raise _unusable(where, f"it is over the limit of {MAX_STATE_BYTES} bytes")
    text = decode_text(data, "replace")  # only the end of a path is needed to find its files
    state = State(*fields) if (fields := plain_state.parse(text)) else _from_protobuf(text, where)
    if max(map(len, (state.latest, *state.paths))) > _LONGEST_PATH:
        raise _unusable(where, f"a name in it is over {_LONGEST_PATH} characters long")
    return state


def _from_protobuf(text: str, where: str) -> State:
    if "\0" in text:
        raise _unusable(where, "it is not text" if text.strip("\0") else "it holds only zeros")
    message = _Message()
    try:
        text_format.MergeLines(map(_as_protobuf, re.split(r"\r\n?|\n", text)), message)
    except (text_format.ParseError, ValueError) as error:
        if "\u201c" in text or "\u201d" in text:  # typed, not damaged: no other step will do
            raise InvalidArgumentError(f'{where} has curly quotes; replace each with "') from None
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
    file.write_bytes(encode_state(state), WriteOptions(durable=durable))


def encode_state(state: State) -> bytes:
    names = (state.latest, *state.paths)
    if state.paths and (data := plain_state.encode(names, state.timestamps, state.last_preserved)):
        return data
    latest, *paths = (name.encode("utf-8", "surrogateescape") for name in names)
    message = _Message(
        model_checkpoint_path=latest,
        all_model_checkpoint_paths=paths,
        all_model_checkpoint_timestamps=state.timestamps,
        last_preserved_timestamp=state.last_preserved,
    )
    return re.sub(r"\\.", _return_in_octal, text_format.MessageToString(message)).encode()


def _return_in_octal(escape: re.Match[str]) -> str:
    r"""Spell a carriage return so that it reads back, since `\r` is not one of `_ESCAPE`."""
    return escape[0].replace(r"\r", r"\015")


def locate(folder: Location, named: str) -> list[Location]:
    """Where a name in `folder`'s state file may lie, best first. Does no I/O.

    Files beside the state file come before a path that leaves the folder, so a copied folder is
    read and not its original. A candidate is never on another store. It may be outside the folder,
    so never write or delete there.
    """
    path = named.replace("\\", "/")
    *parents, name = posixpath.normpath(path).split("/")
    beside = [folder / name]
    if not parents:
        return beside
    if parents[-1] not in ("", ".."):
        beside.append(folder / parents[-1] / name)
    if not _ABSOLUTE.match(path):
        as_spelled = [_joined(folder, path), _joined(folder.parent, path)]
    elif path.startswith(folder.root) and (folder.root or "://" not in path):
        as_spelled = [replace(folder, path=posixpath.normpath(path.removeprefix(folder.root)))]
    else:
        as_spelled = []
    top = folder.path.rstrip("/") + "/"
    inside = [place for place in as_spelled[:1] if place.path.startswith(top)]
    return list({place.path: place for place in [*inside, *beside, *as_spelled]}.values())


def _joined(folder: Location, path: str) -> Location:
    return replace(folder, path=posixpath.normpath(posixpath.join(folder.path, path)))


def _as_protobuf(line: str) -> str:
    """Mend a path that was pasted with Windows' bare backslashes."""
    if not (match := _QUOTED_FIELD.fullmatch(line)):
        return line
    field, path = match.groups()
    if _WINDOWS_START.match(path) or "\\" in _ESCAPE.sub("", path):
        path = path.replace("\\", "\\\\")
    return f'{field}"{path}"'


def _unusable(where: str, cause: str) -> DataLossError:
    return DataLossError(
        f"{where} is not a usable checkpoint state file: {cause}. It needs a line such as "
        'model_checkpoint_path: "ckpt-3"; mend it, or give the prefix of the checkpoint itself'
    )
