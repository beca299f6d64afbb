"""A quick coding of the state files whose names need no escapes, as a manager writes them.

Protobuf's text format is coded in Python, and takes a third of a second for 10,000 steps. The rules
are those of state_file.py, and a test holds the two codings together.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

_MOST_SPELLINGS = 200_000
_PLAIN_BYTES = bytes(byte for byte in range(32, 127) if byte not in b"\"'\\")
_NAME, _TIME = r'"([ !#-&(-\[\]-~]+)"', r"([1-9][0-9]*\.[0-9]+)"
_LINES = [
    re.compile(rf"\nmodel_checkpoint_path: {_NAME}(?=\n)"),
    re.compile(rf"\nall_model_checkpoint_paths: {_NAME}(?=\n)"),
    re.compile(rf"\nall_model_checkpoint_timestamps: {_TIME}(?=\n)"),
    re.compile(rf"\nlast_preserved_timestamp: {_TIME}(?=\n)"),
]


def parse(text: str) -> tuple[str, tuple[str, ...], tuple[float, ...], float] | None:
    """The fields of a `State`, or None unless every line is plain."""
    fields = [pattern.findall(f"\n{text}") for pattern in _LINES]
    latest, paths, timestamps, preserved = fields
    if sum(map(len, fields)) != text.count("\n") or not text.endswith("\n"):
        return None
    if len(latest) != 1 or len(preserved) > 1:
        return None
    times = tuple(map(float, timestamps))
    _SPELLINGS.trim()
    _SPELLINGS.update(zip(times, timestamps, strict=True))
    return latest[0], tuple(paths), times, float(preserved[0]) if preserved else 0.0


def encode(names: Sequence[str], timestamps: Sequence[float], preserved: float) -> bytes | None:
    """`names` are the latest and then all paths. None unless every one is plain."""
    if "".join(names).encode("utf-8", "surrogateescape").translate(None, _PLAIN_BYTES):
        return None
    paths = '"\nall_model_checkpoint_paths: "'.join(names)
    _SPELLINGS.trim()
    spelled = map(_SPELLINGS.__getitem__, timestamps)
    times = "\nall_model_checkpoint_timestamps: ".join(["", *spelled])
    last = f"last_preserved_timestamp: {float(preserved)!r}\n" if preserved else ""
    return f'model_checkpoint_path: "{paths}"{times}\n{last}'.encode()


class _Spellings(dict[float, str]):
    """Each save writes all the earlier times again, and spelling a float is slow."""

    def __missing__(self, timestamp: float) -> str:
        return self.setdefault(timestamp, repr(float(timestamp)))

    def trim(self) -> None:
        if len(self) > _MOST_SPELLINGS:
            self.clear()


_SPELLINGS = _Spellings()
