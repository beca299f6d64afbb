"""`Source`: what every format, tree of arrays and edit implements, and every writer consumes.

Users see one through `Checkpoint`, which resolves names and indices. So a source is only ever asked
for keys that it has, and for regions that are in bounds.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from ckpt.caching import cached_property
from ckpt.core.dtypes import STRING, Array, DType
from ckpt.core.geometry import (
    Box,
    Region,
    Shape,
    index_of,
    moved,
    overlap,
    region_of,
    runs,
    shape_of,
    whole,
    whole_region,
)
from ckpt.core.keys import OBJECT_GRAPH_KEY
from ckpt.core.limits import MAX_RANK, MAX_TENSOR_BYTES
from ckpt.core.tree.value import Tree
from ckpt.errors import Error, ResourceExhaustedError, UnimplementedError
from ckpt.threads import one_ahead

CHUNK_BYTES = 16 << 20
#: The formats whose tensors were PyTorch's.
OF_PYTORCH = ("torch", "dcp", "zero", "ranks", "pt2")

#: A callback for progress. It gets each further count of bytes done, from any thread.
Advance = Callable[[int], object]
#: Where a chunk of a tensor starts, and its values.
Chunk = tuple[Shape, Array]


def unobserved(count: int) -> None:
    """The `Advance` of a job that nobody watches."""


@dataclass(frozen=True)
class TensorInfo:
    """A tensor's description, known without reading it."""

    dtype: DType
    shape: Shape
    #: The slices that the tensor is stored as; none if it is stored whole.
    slices: tuple[Box, ...] = ()
    _object_bytes: int = field(default=0, compare=False, repr=False)
    #: Why ckpt cannot read the tensor, if so. It is still listed, so that it can be left out.
    unreadable: str | None = field(default=None, repr=False)

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def nbytes(self) -> int:
        """The size in bytes. For strings and variants it is as stored, so it varies by format."""
        return self.size * self.dtype.itemsize if self.dtype.is_numeric else self._object_bytes


def shape_fault(shape: Sequence[int], dtype: DType) -> str | None:
    """Why no array can have this shape, if so. Every parser asks before it trusts one."""
    if len(shape) > MAX_RANK:
        return f"its rank of {len(shape)} is over the limit of {MAX_RANK}"
    if min(shape, default=0) < 0:
        return f"its shape {tuple(shape)} has a negative size"
    if math.prod(filter(None, shape)) * (dtype.itemsize or 8) > MAX_TENSOR_BYTES:
        return f"its shape {tuple(shape)} is too large for any array"
    return None


Infos = Mapping[str, TensorInfo]


class Request(NamedTuple):
    """Put a region of a tensor in `out`, which has its shape and dtype but may be any view."""

    key: str
    region: Region
    out: Array


@dataclass(frozen=True)
class SourceInfo:
    """All that a source has beside its tensors. A view passes it on whole."""

    #: For messages: the path, without credentials.
    name: str
    format: str
    metadata: Mapping[str, str] = field(default_factory=dict)
    tree: Tree = field(default_factory=Tree)
    #: Whether reads are verified: the data has checksums, and they were not switched off.
    checksummed: bool = False
    #: What a source opened for salvage had to leave out.
    faults: Sequence[Error] = ()
    #: What the file has that was read as something plainer, so that no writer can put it back.
    simplified: Collection[str] = ()


class Source(ABC):
    """Lazy, read-only tensors, safe to share between threads. Arrays are in native byte order.

    A source sets `about` and implements `infos` and `fill`. The other methods follow from those,
    and are overridden only for speed.
    """

    about: SourceInfo
    #: The sources that this one reads from, if it is a view.
    inputs: Sequence[Source] = ()
    #: How to open the source again in another process, if it was opened from a path.
    origin: object = None

    @property
    def name(self) -> str:
        return self.about.name

    @abstractmethod
    def infos(self) -> Mapping[str, TensorInfo]:
        """Every tensor. Reads no tensor data, and is cheap from the second call on."""

    @abstractmethod
    def fill(self, requests: Sequence[Request], advance: Advance = unobserved) -> None:
        """Carry out the requests, in any order."""

    def info(self, key: str) -> TensorInfo | None:
        return self.infos().get(key)

    def order(self) -> list[str]:
        """The keys in the order of their data."""
        return list(self.infos())

    def ties(self) -> Mapping[str, str]:
        """For each key that shares its very values with earlier ones in `infos`, the first of them.

        A writer may store those values once. This class's `load` still gives each key an array.
        """
        return {}

    def layer_names(self) -> Mapping[str, str]:
        """For each key that only numbers its layer, the name that the program gave that layer."""
        return {}

    def unnamed_averages(self) -> Mapping[str, str]:
        """The moving averages that only a stored file can tell, each with the key of its weight.

        Raises if it has some and cannot say whose they are.
        """
        return {}

    def stored_as(self, key: str) -> tuple[Source, str]:
        """The source under all views whose tensor this is or replaces, and its key there."""
        return self, key

    def home(self, key: str) -> tuple[Source, str]:
        """The last source or view that gave the tensor new values, and its key there."""
        return self, key

    def is_private(self) -> bool:
        """Whether no other thread can change what the source lends: a snapshot, or newly read."""
        return bool(self.inputs) and all(source.is_private() for source in self.inputs)

    def check(self, keys: Sequence[str]) -> None:
        """Raise if these tensors are known not to read. Asked before allocating for them."""
        require_readable(self, keys)

    def allocate(self, key: str, region: Region | None = None) -> Request:
        """A request with a new array, for the whole tensor by default."""
        info = self.info(key)
        assert info is not None
        shape = info.shape if region is None else shape_of(region)
        region = whole_region(shape) if region is None else region
        try:
            return Request(key, region, np.empty(shape, info.dtype.dtype))
        except MemoryError:
            raise ResourceExhaustedError(
                f"{self.name}: no memory for {key!r}, {info.dtype} {shape}; "
                "read it in parts with read() or chunks()"
            ) from None

    def load(self, keys: Sequence[str], advance: Advance = unobserved) -> list[Array]:
        """Whole tensors, each a new array that owns its memory."""
        self.check(keys)
        requests = [self.allocate(key) for key in keys]
        self.fill(requests, advance)
        return [request.out for request in requests]

    def load_into(self, keys: Sequence[str], outs: Sequence[Array], advance: Advance) -> None:
        """`fill` with whole tensors."""
        pairs = zip(keys, outs, strict=True)
        self.fill([Request(key, whole_region(out.shape), out) for key, out in pairs], advance)

    def borrow(self, keys: Sequence[str]) -> list[Array]:
        """Whole tensors for a caller that will not change them, so they need not be copies."""
        return self.load(keys)

    def chunks(self, key: str, max_elements: int) -> Iterator[Chunk]:
        """One pass, cut exactly as `runs(shape, max_elements)`. The arrays are borrowed.

        A checksum over the whole tensor can fail only after the last chunk. A source with such
        checksums overrides this, or each chunk would cost it a whole pass.
        """
        info = self.infos()[key]
        if not info.dtype.is_numeric:
            yield from cut(self.borrow([key])[0], max_elements)
        else:
            yield from self._chunk_by_chunk(key, whole(info.shape), max_elements)

    def chunks_of(self, key: str, box: Box, max_elements: int) -> Iterator[Chunk]:
        """`chunks` of a box of the tensor, as if that were a tensor of its own."""
        info = self.infos()[key]
        if box.shape == info.shape:
            return self.chunks(key, max_elements)
        if self.about.checksummed or not info.dtype.is_numeric:  # one pass serves them all
            return _cropped(self.chunks(key, max_elements), box, info.dtype, max_elements)
        return self._chunk_by_chunk(key, box, max_elements)

    def checked_boxes(self, key: str) -> Sequence[Box]:
        """The parts of a tensor that are each read whole to be verified.

        What they leave out has block checksums, so a read there costs little more than it asks for.
        """
        return [whole(self.infos()[key].shape)]

    def mapped(self, keys: Sequence[str]) -> list[Array | None]:
        """A view of the file's own pages for each tensor that is stored in that form.

        It is writable if writing to it would change neither the file nor any other view.
        """
        return [None] * len(keys)

    def close(self) -> None:
        """Release the files. Arrays that were handed out stay valid."""
        for source in self.inputs:
            source.close()

    def _chunk_by_chunk(self, key: str, box: Box, max_elements: int) -> Iterator[Chunk]:
        for run in runs(box.shape, max_elements):
            request = self.allocate(key, region_of(moved(run, box.start)))
            self.fill([request])
            yield run.start, request.out


def _cropped(chunks: Iterable[Chunk], box: Box, dtype: DType, max_elements: int) -> Iterator[Chunk]:
    """The chunks of a box, cut from those of the whole tensor, which are all read."""
    parts = (
        array[index_of(shared[0])].reshape(-1)
        for start, array in chunks
        if (shared := overlap(region_of(box), Box(start, array.shape))) is not None
    )
    return recut(parts, TensorInfo(dtype, box.shape), max_elements)


def require_readable(source: Source, keys: Iterable[str]) -> None:
    """The one answer to reading a tensor that ckpt cannot decode."""
    for key in keys:
        if (info := source.info(key)) and info.unreadable:
            raise UnimplementedError(
                f"{source.name}: cannot read {key!r}: {info.unreadable}; "
                "leave it out with exclude= (--exclude)"
            )


def ties_among(identities: Iterable[tuple[str, Hashable]]) -> dict[str, str]:
    """`Source.ties`, given each key with an identity that is equal only for tied values."""
    firsts: dict[Hashable, str] = {}
    return {
        key: first
        for key, identity in identities
        if (first := firsts.setdefault(identity, key)) != key
    }


def has_object_graph(source: Source) -> bool:
    """Whether the graph's key holds one string. Any other tensor there is an ordinary one."""
    info = source.info(OBJECT_GRAPH_KEY)
    return info is not None and info.dtype == STRING and not info.shape


def cut(array: Array, max_elements: int) -> Iterator[Chunk]:
    for box in runs(array.shape, max_elements):
        yield box.start, array[index_of(region_of(box))]


def recut(arrays: Iterable[Array], info: TensorInfo, max_elements: int) -> Iterator[Chunk]:
    """A tensor's elements, given in C order in arrays of any size, as `Source.chunks` cuts them."""
    remaining = iter(arrays)
    rest: Array = np.empty(0)
    for box in runs(info.shape, max_elements):
        size = math.prod(box.shape)
        if size and not rest.size:
            rest = next(remaining).reshape(-1)
        if 0 < size <= rest.size:
            yield box.start, rest[:size].reshape(box.shape)
            rest = rest[size:] if size < rest.size else np.empty(0)  # lets the array go
            continue
        chunk = np.empty(box.shape, info.dtype.dtype)
        empty = chunk.reshape(-1)
        while empty.size:
            if not rest.size:
                rest = next(remaining).reshape(-1)
            count = min(empty.size, rest.size)
            empty[:count] = rest[:count]
            empty, rest = empty[count:], rest[count:]
        yield box.start, chunk
    for _ in remaining:  # nothing is left but the checksum
        pass


def stream(
    source: Source, keys: Iterable[str] | None = None, max_bytes: int = CHUNK_BYTES
) -> Iterator[tuple[str, TensorInfo, Iterable[Chunk]]]:
    """Each tensor with its chunks, in bounded memory: the way writers read.

    Small tensors are fetched many at a time, so a remote source does not pay a request for each.
    A stored source is read, and its edits computed, one step ahead of the caller.
    Use up a tensor's chunks before taking the next: its checksum is checked at their end.
    """
    infos = source.infos()
    groups = list(batches(infos, source.order() if keys is None else keys, max_bytes))
    is_long = len(groups) > 1 or any(infos[group[0]].nbytes > max_bytes for group in groups)
    looks_ahead = is_long and max_bytes >= CHUNK_BYTES and is_read_ahead(source)

    def read(group: list[str]) -> Iterable[Iterable[Chunk]]:
        first = infos[group[0]]
        if first.nbytes <= max_bytes or not first.dtype.is_numeric:
            return ((((0,) * array.ndim, array),) for array in source.borrow(group))
        begin = partial(source.chunks, group[0], max_bytes // first.dtype.itemsize)
        return [one_ahead(_begun(begin)) if looks_ahead else begin()]

    reads = map(read, groups)
    for group, tensors in zip(groups, one_ahead(reads) if looks_ahead else reads, strict=True):
        for key, chunks in zip(group, tensors, strict=True):
            yield key, infos[key], chunks


def is_read_ahead(source: Source) -> bool:
    """A program's arrays need no reading, and those on a device belong to the caller's thread."""
    return source.about.format != "memory" and source.is_private()


def _begun(begin: Callable[[], Iterator[Chunk]]) -> Iterator[Chunk]:
    """A pass with its first chunk read. A failure is left for whoever takes the chunks to meet."""
    try:
        chunks = begin()
        return chain(iter([next(chunks)]), chunks)
    except Error:
        return begin()


def read_through(source: Source, keys: Iterable[str] | None = None) -> None:
    """Read tensors for the sake of their checksums."""
    for _, _, chunks in stream(source, keys):
        for _ in chunks:
            pass


def batches(
    infos: Mapping[str, TensorInfo], keys: Iterable[str], max_bytes: int
) -> Iterator[list[str]]:
    """Runs of keys that fit in `max_bytes` together. A larger tensor is a run of its own."""
    batch: list[str] = []
    size = 0
    for key in keys:
        size += infos[key].nbytes
        if size > max_bytes and batch:
            yield batch
            batch, size = [], infos[key].nbytes
        batch.append(key)
    if batch:
        yield batch
