"""Where the pieces in a safetensors file of DCP's start, as its metadata says:

DCP_SHARDING_INFO    {"w": {"saved_offsets": [3, 0]}}
"""

from __future__ import annotations

from contextlib import suppress

from ckpt.core.geometry import Shape
from ckpt.core.parsing import parse_json
from ckpt.errors import FailedPreconditionError
from ckpt.formats.safetensors.header import Header
from ckpt.fs.location import Location

SHARDING = "DCP_SHARDING_INFO"


def starts_in(header: Header) -> dict[str, Shape]:
    """Raises ValueError."""
    listed, starts = parse_json(header.notes.metadata.get(SHARDING, "")), {}
    for key, info in zip(header.keys, header.infos, strict=True):
        match listed.get(key) if isinstance(listed, dict) else None:
            case {"saved_offsets": list(start)} if len(start) == len(info.shape) and all(
                type(at) is int and at >= 0 for at in start
            ):
                starts[key] = tuple(start)
            case _:
                raise ValueError(f"its {SHARDING} does not say where {key!r} starts")
    return starts


def refuse_shard(header: Header, file: Location) -> None:
    """The first rank's pieces all start at 0, so only the name gives its file away."""
    if SHARDING not in header.notes.metadata:
        return
    is_part = file.name.startswith("shard-")
    with suppress(ValueError):  # another tool has changed the tensors, and kept the metadata
        is_part |= any(map(any, starts_in(header).values()))
    if is_part:
        raise FailedPreconditionError(
            f"{file} is only one rank's part of a checkpoint; name the folder that has the files "
            "of all the ranks"
        )
