"""Keys as people read and type them."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

from ckpt.core.limits import MAX_KEY_BYTES
from ckpt.errors import InvalidArgumentError, KeyNotFoundError

OBJECT_GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
ATTRIBUTES = "/.ATTRIBUTES/"
OPTIMIZER_SLOT = "/.OPTIMIZER_SLOT/"
VARIABLE_VALUE = "VARIABLE_VALUE"
#: How the key of a TF2 variable ends.
VALUE_SUFFIX = ATTRIBUTES + VARIABLE_VALUE

_ESCAPE = re.compile(r"\.([.S])")
_DIGITS = re.compile(r"([0-9]+)")


def decode_key(key: bytes) -> str:
    """Stored keys are any bytes. Those that are not UTF-8 survive as lone surrogates."""
    return key.decode("utf-8", "surrogateescape")


def encode_key(key: str) -> bytes:
    """The stored form of a key, which is refused if it could not be read back."""
    if not isinstance(key, str) or not key:
        raise InvalidArgumentError(f"a tensor's name must be a string that is not empty: {key!r}")
    try:
        encoded = key.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        encoded = b""
    if len(encoded) != len(key) and decode_key(encoded) != key:
        raise InvalidArgumentError(f"the name {key!r} is not valid Unicode")
    if len(encoded) > MAX_KEY_BYTES:
        raise InvalidArgumentError(f"the name {key[:60]!r}... is over {MAX_KEY_BYTES} bytes long")
    return encoded


def unescaped(path: str) -> str:
    """In a TF2 key, an attribute's own `.` is spelled `..`, and its `/` is `.S`."""
    return _ESCAPE.sub(lambda escape: "/" if escape[1] == "S" else ".", path)


def readable_name(key: str) -> str:
    """`net/kernel` for TF2's `net/kernel/.ATTRIBUTES/VARIABLE_VALUE`; any other key as it is."""
    path, marker, attribute = key.rpartition(ATTRIBUTES)
    if not marker:
        return key
    path = unescaped(path.replace(OPTIMIZER_SLOT, "/"))
    parts = [path] if attribute == VARIABLE_VALUE else [path, attribute]
    return "/".join(filter(None, parts)) or key


def readable_names(keys: Collection[str]) -> dict[str, str]:
    """The keys that have a shorter name which nothing else has, with that name."""
    names = {key: readable_name(key) for key in keys if ATTRIBUTES in key}
    uses = Counter(names.values())
    if names:
        uses.update(iter(keys))
    return {key: name for key, name in names.items() if uses[name] == 1}


def printable(text: str) -> str:
    """`text` with whatever could steer a terminal written as an escape."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def aliases(keys: Collection[str]) -> dict[str, str]:
    """The other names that a listing may print, with the key that each stands for."""
    found = {name: key for key, name in readable_names(keys).items()}
    odd = {key: key for key in keys if not key.isprintable()}
    found |= {printable(name): key for name, key in (found | odd).items()}
    taken = set(keys) if found else ()
    return {name: key for name, key in found.items() if name not in taken}


def natural_order(name: str) -> list[Any]:
    """A sort key under which `layer_2` comes before `layer_10`."""
    parts: list[Any] = _DIGITS.split(name)
    parts[1::2] = [(len(digits.lstrip("0")), digits.lstrip("0")) for digits in parts[1::2]]
    return parts


def shared_start(keys: Iterable[str]) -> str:
    return os.path.commonprefix(list(keys))  # noqa: RUF071  # keys are no paths


def some(names: Iterable[str], most: int = 5) -> str:
    """A list for a message, cut short."""
    names = list(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + rest


def missing_key(problem: str, wanted: str, keys: Collection[str]) -> KeyNotFoundError:
    """The error for a name that fits no key, with the nearest that exist."""
    import difflib

    readable = readable_names(keys)
    names = [readable.get(key, key) for key in keys]
    stem = wanted.strip("*^$").lower()
    near = [name for name in names if stem and stem in name.lower()][:3]
    if not near and len(wanted) < 300:
        # difflib is slow: give it only the names that share the most three-letter pieces.
        pieces = {stem[at : at + 3] for at in range(0, len(stem), 1 + len(stem) // 16)}
        likely = sorted(names, key=lambda name: -sum(piece in name for piece in pieces))[:200]
        near = difflib.get_close_matches(wanted, [name for name in likely if len(name) < 600])
    if near:
        return KeyNotFoundError(f"{problem}; did you mean {some(near)}?")
    return KeyNotFoundError(f"{problem}; it has {some(sorted(names)) or 'no tensors'}")
