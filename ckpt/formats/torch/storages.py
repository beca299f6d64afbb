"""PyTorch's storages, the tensors that are views of them, and where their bytes lie.

A pickle names a storage by a persistent id, and only a legacy file has the last part:

    "storage", its class, key, device, count of elements, None or (key, first, count) of a view
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from ckpt.core.dtypes import BY_NAME, STRING, Array, bytes_of, unknown_dtype
from ckpt.core.geometry import Box, Shape
from ckpt.core.source import TensorInfo, shape_fault
from ckpt.formats.torch.spans import Span, SpanStream
from ckpt.fs.zip_members import Member
from ckpt.storage.reading.checksums import CRC32, Checksum
from ckpt.storage.reading.extents import Extent, StoredBytes, Streamed
from ckpt.storage.reading.plan import in_c_order, span
from ckpt.storage.zip import MemberStream

#: The dtypes that have a class of storage. The others lie in an `UntypedStorage` of bytes.
STORAGE_CLASSES = {
    "float64": "DoubleStorage",
    "float32": "FloatStorage",
    "float16": "HalfStorage",
    "bfloat16": "BFloat16Storage",
    "int64": "LongStorage",
    "int32": "IntStorage",
    "int16": "ShortStorage",
    "int8": "CharStorage",
    "uint8": "ByteStorage",
    "bool": "BoolStorage",
    "complex128": "ComplexDoubleStorage",
    "complex64": "ComplexFloatStorage",
    "qint8": "QInt8Storage",
    "qint32": "QInt32Storage",
    "quint8": "QUInt8Storage",
}
_DTYPES = {kind: dtype for dtype, kind in STORAGE_CLASSES.items()} | {"UntypedStorage": "uint8"}
#: Protocol 0 keeps only the text of an id.
_ID_AS_TEXT = re.compile(r"\('storage', <class '([\w.]+)'>, '(\w+)', '[^']*', (\d+)(, None)?\)")


class Place(NamedTuple):
    """Where a storage's bytes lie."""

    file: int
    offset: int
    member: Member
    has_crc: bool
    big_endian: bool = False
    #: Only for bytes that lie within a pickle.
    parts: Sequence[Span | bytes] = ()


def bare_member(name: str, start: int, stored_size: int, size: int) -> Member:
    """Bytes that lie in no zip, described as the member that they would be."""
    return Member(name, start, start + stored_size, size, stored_size, 0)


def place_of(parts: Sequence[Span | bytes], size: int, big_endian: bool = False) -> Place:
    """The place of the `size` bytes that these parts stand for. At least one is a span."""
    spans = [part for part in parts if isinstance(part, Span)]
    start, stop = min(each.offset for each in spans), max(each.offset + each.size for each in spans)
    return Place(0, start, bare_member("", start, stop - start, size), False, big_endian, parts)


class Storage:
    __slots__ = ("count", "dtype", "first", "key", "nbytes", "place")

    def __init__(self, kind: str, key: str, count: int, view: Any = None) -> None:
        #: The elements that the pickle means, of those that lie under the key.
        self.first: int = view[1] if view else 0
        self.count: int = view[2] if view else count
        if type(key) is not str or not are_counts((count, view[1], view[2]) if view else (count,)):
            raise ValueError("a storage has no key or no size")
        self.key = key
        self.dtype, itemsize = _element_of(kind)
        self.nbytes = count * itemsize
        #: None until it is found, and for good if it is lost.
        self.place: Place | None = None


def untyped(key: str, size: int, place: Place | None = None) -> Storage:
    storage = Storage("UntypedStorage", key, size)
    storage.place = place
    return storage


class Storages(list[Storage]):
    """The storages that a pickle has named."""

    def named(self, name: Any) -> Any:
        """What stands for a persistent id."""
        if type(name) is str and (parts := _ID_AS_TEXT.fullmatch(name)):
            self.append(Storage(parts[1], parts[2], int(parts[3])))
        elif name[0] == "module":  # a legacy file keeps the source code beside a module's class
            return name[1]
        elif name[0] == "storage":
            view = name[5] if len(name) > 5 else None
            self.append(Storage(name[1].name, name[2], name[4], view))
        else:
            raise ValueError("a persistent id names no storage")
        return self[-1]


class StoredTensor:
    """A view of a storage. A tensor without values has none, nor has one that lies in pieces."""

    __slots__ = ("first", "info", "is_parameter", "pieces", "signs", "storage", "strides")

    def __init__(
        self,
        info: TensorInfo,
        storage: Storage | None = None,
        first: int = 0,
        strides: Shape = (),
        signs: tuple[str, ...] = (),
        pieces: Iterable[Piece] | None = None,
    ) -> None:
        self.info, self.storage, self.first, self.strides = info, storage, first, strides
        #: "conj" and "neg", if PyTorch has yet to apply them to the stored values.
        self.signs = signs
        #: What the ranks of a job hold of it. Tensors with the very same pieces are tied.
        self.pieces = pieces
        self.is_parameter = False

    def is_plain(self, place: Place) -> bool:
        """Whether its storage has just its values, as an array's memory would."""
        _, _, member, _, big_endian, parts = place
        is_changed = big_endian or self._is_coded(member, parts)
        return not is_changed and not self.first and self._is_all_of(member)

    def _is_all_of(self, member: Member) -> bool:
        return member.size == self.info.nbytes and in_c_order(self.info.shape, self.strides)

    def _is_coded(self, member: Member, parts: Sequence[Span | bytes]) -> bool:
        return bool(self.signs or not member.is_stored or (parts and not _is_raw(parts)))

    def extent(self, place: Place, verify: bool) -> Extent:
        file, offset, member, has_crc, big_endian, parts = place
        strides = None if self._is_all_of(member) else self.strides
        if self._is_coded(member, parts):
            codec = Streamed(partial(_Elements, self, place, verify))
            size = member.stored_size
            return Extent(file, offset, size, strides=strides, codec=codec, first=self.first)
        checksum = Checksum(CRC32, (member.crc,)) if has_crc else None
        return Extent(
            file, offset, member.size, None, strides, checksum, None, big_endian, self.first
        )


#: A box of a tensor, and the view that has its values.
Piece = tuple[Box, StoredTensor]


def view_of(
    storage: Any, first: Any, shape: Any, strides: Any, flags: Any = None, dtype: str | None = None
) -> StoredTensor:
    """The tensor that a pickle describes. Raises ValueError."""
    if type(storage) is not Storage or not are_counts((first, *strides)):
        raise ValueError("a tensor has no storage, or no place in it")
    info, strides, reach = _layout(dtype or storage.dtype, _shape(shape), tuple(strides))
    if info.unreadable:
        return StoredTensor(info, storage)
    first += storage.first
    if info.size and (first + reach) * info.dtype.itemsize > storage.nbytes:
        raise ValueError(f"a storage of {storage.nbytes} bytes cannot hold the shape {info.shape}")
    signs = tuple(sign for sign in ("conj", "neg") if flags.get(sign)) if flags else ()
    if signs and info.dtype.kind == "bool":
        raise ValueError("a tensor of booleans has a sign")
    return StoredTensor(info, storage, first, strides, signs)


@lru_cache(maxsize=1024)
def _layout(dtype: str, shape: Shape, strides: Shape) -> tuple[TensorInfo, Shape, int]:
    """A view's description, its strides, and how many stored elements it spans."""
    info = _described(dtype, shape)
    if len(strides) != len(shape):
        raise ValueError(f"a tensor of shape {shape} has {len(strides)} strides")
    reach = span(shape, strides)
    if 1 in shape:  # the stride of such an axis may be any number
        strides = tuple(stride * (size > 1) for size, stride in zip(shape, strides, strict=True))
    return info, strides, reach


def unreadable(why: str, dtype: str = "unknown", shape: Any = ()) -> StoredTensor:
    info = described(dtype, shape)
    return StoredTensor(TensorInfo(info.dtype, info.shape, unreadable=why))


def described(dtype: str, shape: Any) -> TensorInfo:
    """Raises ValueError."""
    return _described(dtype, _shape(shape))


def _shape(sizes: Any) -> Shape:
    if not are_counts(sizes):
        raise ValueError("a shape is not a list of sizes")
    return tuple(sizes)


def are_counts(numbers: Any) -> bool:
    for number in numbers:  # noqa: SIM110, as a generator would double the time
        if type(number) is not int or not 0 <= number < 1 << 63:
            return False
    return True


@lru_cache(maxsize=1024)
def _described(name: str, shape: Shape) -> TensorInfo:
    dtype = BY_NAME.get(name, STRING)
    if fault := shape_fault(shape, dtype):
        raise ValueError(fault)
    # PyTorch's types of under a byte are placeholders, whose packing is up to each library.
    if dtype.is_numeric and not re.fullmatch(r"u?int[24]", name):
        return TensorInfo(dtype, shape)
    why = f"ckpt cannot read its dtype {name[:40]!r}"
    return TensorInfo(unknown_dtype(name[:40]), shape, unreadable=why)


@lru_cache(maxsize=64)
def _element_of(storage_class: str) -> tuple[str, int]:
    """The dtype's name, and its size. The classes that ckpt does not know hold packed bytes."""
    kind = storage_class.rpartition(".")[2]
    dtype = _DTYPES.get(kind)
    return (dtype, BY_NAME[dtype].itemsize) if dtype else (kind.removesuffix("Storage").lower(), 1)


def _is_raw(parts: Sequence[Span | bytes]) -> bool:
    return len(parts) == 1 and isinstance(parts[0], Span) and not parts[0].is_text


class _Elements:
    """A pass over a storage that is compressed or coded, or whose values a tensor sees changed."""

    def __init__(self, tensor: StoredTensor, place: Place, verify: bool, stored: StoredBytes):
        self._tensor, self._big_endian = tensor, place.big_endian
        self._stream = (
            SpanStream(place.parts, place.member.size, stored.read, place.offset)
            if place.parts
            else MemberStream(place.member, stored.read, 0, verify and place.has_crc)
        )

    def read_into(self, out: Array) -> None:
        self._stream.read_into(bytes_of(out))
        as_seen(out, self._tensor, self._big_endian)

    def skip(self, count: int) -> None:
        self._stream.skip(count * self._tensor.info.dtype.itemsize)

    def finish(self) -> None:
        self._stream.finish()


def as_seen(stored: Array, tensor: StoredTensor, big_endian: bool) -> None:
    """Turn stored elements into the tensor's values, in place."""
    is_complex = stored.dtype.kind == "c"
    if big_endian:
        (stored if is_complex else stored.view(f"u{stored.itemsize}")).byteswap(inplace=True)
    if "conj" in tensor.signs and is_complex:
        np.conjugate(stored, out=stored)
    if "neg" in tensor.signs:
        np.negative(stored, out=stored)
