"""Flax's msgpack files, and the nested source that Orbax and T5X build on."""

import re

from ckpt.formats.common.probe import Probe
from ckpt.formats.driver import Driver, FormatWriter, Lazy, Match

SUFFIXES = (".msgpack", ".flax")
#: The codes of Flax's extension types, and that of ckpt's notes.
ARRAY, COMPLEX, NUMPY_SCALAR, NOTES = 1, 2, 3, 99
CHUNKED = "__msgpack_chunked_array__"

#: msgpack has no signature. This is a map with a name as its first key.
_MAP = re.compile(rb"([\x81-\x8f]|\xde..|\xdf\0...)([\xa1-\xbf]|\xd9.)[ -~\xc2-\xf4]", re.DOTALL)


def is_named_map(head: bytes) -> bool:
    return _MAP.match(head) is not None


def _detect(file: Probe) -> Match:
    is_empty = file.head == b"\x80" and file.name.endswith(SUFFIXES)
    return Match.LIKELY if is_empty or is_named_map(file.head) else Match.NO


FLAX = Driver(
    "flax",
    "Flax's msgpack files",
    _detect,
    Lazy(f"{__name__}.reader", "open_flax"),
    aliases=("msgpack",),
    writer=FormatWriter(
        Lazy(f"{__name__}.writer", "write_flax"),
        SUFFIXES,
        Lazy(f"{__name__}.writer", "unsupported"),
    ),
)
