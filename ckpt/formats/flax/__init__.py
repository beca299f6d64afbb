"""Flax's msgpack files, and the nested source that Orbax and T5X build on."""

import re

from ckpt.formats.common.probe import Probe
from ckpt.formats.driver import Driver, Lazy, Match

#: msgpack has no signature. This is a map with a name as its first key.
_MAP = re.compile(rb"([\x81-\x8f]|\xde..|\xdf\0...)([\xa1-\xbf]|\xd9.)[ -~\xc2-\xf4]", re.DOTALL)


def is_msgpack(file: Probe) -> bool:
    return _MAP.match(file.head) is not None


def _detect(file: Probe) -> Match:
    return Match.LIKELY if is_msgpack(file) else Match.NO


FLAX = Driver(
    "flax",
    "Flax's msgpack files",
    _detect,
    Lazy(f"{__name__}.reader", "open_flax"),
    aliases=("msgpack",),
)
