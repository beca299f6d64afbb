"""Keys as HDF5 paths, and the root attribute that leads back from one to the other.

A key is its own path where HDF5 allows. `w` beside `w/Adam` becomes `w/.value`, and an empty part
becomes `%`. Dots alone, NUL and bytes that are not UTF-8 are percent-encoded. A part that is too
long is cut, and a path that is taken gets `~` and a number.

The root attribute `ckpt` is JSON, with the `version`, the `paths` in the order of their data, the
`keys` that differ from their paths, the `metadata`, the `structure` and the `ties`. Its CRC is in
`ckpt_crc32c`.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ckpt.core.crc32c import crc32c
from ckpt.core.keys import encode_key
from ckpt.core.limits import MAX_NESTING
from ckpt.core.parsing import dump_json, parse_json
from ckpt.errors import DataLossError, UnimplementedError

MANIFEST = "ckpt"
#: HDF5 leaves an attribute of over 64 KB without a checksum.
MANIFEST_CRC = "ckpt_crc32c"

_VERSION = 1
_LONGEST_NAME = 4096  # characters; HDF5 allows a link about 64 KB
_ORDINARY = re.compile(r"(?:[\w-][\w.:-]*/){0,16}[\w-][\w.:-]*", re.ASCII)
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


def paths_for(keys: Collection[str]) -> dict[str, str]:
    """A dataset's path for each key: the key itself, wherever HDF5 allows that."""
    wanted = {key: _legal(key) for key in keys}
    parents = {path[: path.rfind("/") + 1] for path in wanted.values()}
    groups = {path[:at] for path in parents for at in _slashes(path)}
    paths = {key: key for key, path in wanted.items() if path == key and key not in groups}
    taken = groups | paths.keys()
    for key, path in wanted.items():
        if key not in paths:
            path = stem = f"{path}/.value" if path in groups else path
            if path in taken:
                path = f"{stem}~{len(paths)}"
            while path in taken:
                path += "~"
            taken.add(path)
            paths[key] = path
    return {key: paths[key] for key in keys}


def _slashes(path: str) -> list[int]:
    return [match.start() for match in re.finditer("/", path)]


def _legal(key: str) -> str:
    encode_key(key)
    if len(key) < _LONGEST_NAME and _ORDINARY.fullmatch(key):
        return key
    text = _NOT_TEXT.sub(lambda match: f"%{ord(match[0]) & 0xFF:02X}", key)
    names = text.split("/", MAX_NESTING - 2)
    return "/".join(
        {"": "%", ".": "%2E", "..": "%2E%2E"}.get(name, name.replace("/", "%2F")[:_LONGEST_NAME])
        for name in names
    )


@dataclass(frozen=True)
class RootNotes:
    """What a file written by ckpt holds beyond its datasets, as JSON.

    {"version": 1, "paths": [in the order of their data], "keys": {path: key, if it differs},
     "metadata": {...}, "structure": "..." or null, "ties": {key: the first with its values}}
    """

    paths: list[str] = field(default_factory=list)
    keys: Mapping[str, str] = field(default_factory=dict)
    metadata: Mapping[str, str] = field(default_factory=dict)
    structure: str | None = None
    ties: Mapping[str, str] = field(default_factory=dict)

    def attach(self, file: Any) -> None:
        """Store it in an h5py file."""
        fields = {"version": _VERSION, **vars(self), "metadata": dict(self.metadata)}
        text = dump_json(fields, "the names, metadata and nesting").encode()
        file.attrs[MANIFEST] = np.bytes_(text)
        file.attrs[MANIFEST_CRC] = np.uint32(crc32c(text))

    @classmethod
    def decode(cls, text: object, crc: object, name: str) -> RootNotes:
        damaged = DataLossError(
            f"{name}: the root attribute {MANIFEST!r} is damaged; restore the file from a copy, "
            f"or delete the attribute {MANIFEST_CRC!r} to read the datasets without it"
        )
        if not isinstance(text, bytes) or crc32c(text) != crc:
            raise damaged
        try:
            fields = parse_json(text)
            if fields["version"] > _VERSION:
                raise UnimplementedError(f"{name} was written by a newer ckpt; upgrade to read it")
            rest = fields["keys"], fields["metadata"], fields["structure"], fields.get("ties", {})
            found = cls([*fields["paths"]], *rest)
            texts = [
                *found.paths,
                *found.keys.values(),
                *found.metadata.values(),
                *found.ties.values(),
            ]
        except (ValueError, TypeError, KeyError, AttributeError):
            raise damaged from None
        if not all(isinstance(item, str) for item in [*texts, found.structure or ""]):
            raise damaged
        return found
