"""Where a tensor's bytes lie: all that a format has to say for `ExtentSource` to read it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ckpt.core.dtypes import Array
from ckpt.core.geometry import Box, Shape
from ckpt.storage.reading.checksums import Algorithm, Checksum


class StoredBytes(Protocol):
    """The bytes of one piece. Offsets count from its start; going past its end is a ValueError."""

    @property
    def size(self) -> int: ...

    def read(self, offset: int, size: int) -> bytes: ...

    def read_into(self, offset: int, buffer: memoryview) -> None: ...


class Elements(Protocol):
    """One pass over a piece's elements, in the order in which they are stored."""

    def read_into(self, out: Array) -> None:
        """Put the next elements in a flat, contiguous array, in native byte order."""

    def skip(self, count: int) -> None: ...

    def finish(self) -> None:
        """Make whatever check needs the whole piece, of which some may not have been read."""
        return  # a piece without a checksum has none


@dataclass(frozen=True)
class Decoded:
    """The codec of a piece that is decoded all at once.

    `decode` gives an array of the tensor's dtype, or the plain bytes of one, and raises ValueError
    for damage. It is called from any thread.
    """

    decode: Callable[[bytes], Array | bytes]


@dataclass(frozen=True)
class Streamed:
    """The codec of a piece that can only be passed over from start to end, in bounded memory.

    The pass raises ValueError for damage and makes its own checks, so its extent has no checksum.
    """

    begin: Callable[[StoredBytes], Elements]


class Extent(NamedTuple):
    """Where one piece lies, and which of its tensor's elements it holds."""

    #: A number in the source's `FileSet`.
    file: int
    offset: int
    size: int
    #: The whole tensor by default. It may overhang the tensor's edge, as an HDF5 chunk does.
    box: Box | None = None
    #: For each axis of the box, the count of stored elements from one index to the next: C order
    #: by default. A piece with strides is a view, and other views may lie in the same bytes.
    strides: Shape | None = None
    #: The checksum covers the bytes as they are stored, before any codec.
    checksum: Checksum | None = None
    codec: Decoded | Streamed | None = None
    big_endian: bool = False
    #: How many stored elements come before the first of a view.
    first: int = 0


class Columns(NamedTuple):
    """The extents of many tensors as numbers, since an object for each would cost too much."""

    #: Each tensor's (file, offset, size, checksum). The size is -1 unless the tensor is numeric
    #: and is one piece of plain little-endian bytes in C order, with at most one block.
    rows: Array
    #: None if the tensors have no checksums.
    algorithm: Algorithm | None = None
    #: Each checksum's `seed`, unless all are 0.
    seeds: Array | None = None
