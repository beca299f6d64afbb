"""The bytes that follow the end of a file's content: padding, a second save, or something else."""

from __future__ import annotations

import re
from collections.abc import Callable

from ckpt.errors import DataLossError

#: The bytes that may follow a saved file without being more data.
PADDING = b"\0\n\r "
_LOOKED_AT = 64 << 10
_MSGPACK_NAME = b"|".join(b"%c[ -~]{%d}" % (0xA0 + size, size) for size in range(1, 32))
#: The starts of what can be saved to an open file: a zip, a pickle, an npy or HDF5 file, msgpack,
#: and safetensors.
_SAVE = re.compile(
    rb"PK\x03\x04|\x80[\x02-\x05]|\([dl]p\d+\n|\x93NUMPY|\x89HDF\r\n"
    rb'|([\x81-\x8f]|\xde..|\xdf....)(%b|\xd9.[ -~]{32})|.{1,4}\0{4}\{"' % _MSGPACK_NAME,
    re.DOTALL,
)


def check_trailing(
    name: object, read: Callable[[int, int], bytes], end: int, size: int
) -> set[str]:
    """Raises `DataLossError` for a second save. Gives what else a rewrite of the file would lose.

    Other bytes are no fault, since the tools that wrote such files read them as they are.
    """
    data = read(end, min(size - end, _LOOKED_AT)) if end < size else b""
    rest = data.lstrip(PADDING)
    if _SAVE.match(data) or _SAVE.match(rest):
        raise DataLossError(
            f"{name} has a second save after byte {end}, as when one open file is saved to twice. "
            "Give each its own file; `ckpt convert --salvage` keeps only the first"
        )
    return {"the bytes after its end"} if rest or size - end > _LOOKED_AT else set()
