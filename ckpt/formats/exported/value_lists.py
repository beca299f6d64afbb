"""A tensor whose elements are a repeated field of a protocol buffer, and not plain bytes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ckpt.core.dtypes import STRING, Array, DType, bytes_of, object_array
from ckpt.formats.common.packed_bits import NARROW, unpack
from ckpt.formats.exported.wire import Field
from ckpt.storage.pages import REMOTE_PAGE_BYTES, Pages
from ckpt.storage.reading.extents import Elements, Extent, StoredBytes, Streamed
from ckpt.tensorflow.varint import decode_varints

_STEP_BYTES = 1 << 19
_STEP_STRINGS = 4096


@dataclass(frozen=True)
class ValueList:
    dtype: DType
    count: int
    #: The field's number in its message.
    number: int
    #: Whether the numbers are varints, or lie as they do in memory.
    varints: bool
    #: TensorFlow leaves out the end of a list where that repeats one value, or is all zeros.
    repeats_last: bool = False
    #: ONNX puts several narrow elements in each varint.
    packs_bits: bool = False

    def extent(self, message: Field) -> Extent:
        """Raises ValueError if the field has no room for the elements."""
        first, room = None, 0
        for field in message.fields(self.number):
            first = first or field
            room += 1 if self.dtype is STRING else field.size
        is_plain = self.dtype.is_numeric and not self.varints
        needed = self.count * (self.dtype.itemsize if is_plain else 1)
        if is_plain and first and first.size == room == needed:
            return Extent(0, first.start, first.size)
        if not self.repeats_last and room * (4 if self.packs_bits else 1) < needed:
            raise ValueError(f"it has fewer values than the {self.count} of its shape")
        return Extent(0, message.start, message.size, codec=Streamed(self._begin))

    def length(self, message: Field) -> int:
        """How many elements are stored."""
        return sum(map(len, self._batches(message)))

    def _begin(self, stored: StoredBytes) -> Elements:
        pages = Pages(stored.read, stored.size, REMOTE_PAGE_BYTES)
        return _Elements(self, self._batches(Field(pages, 0, 0, stored.size)))

    def _batches(self, message: Field) -> Iterator[Array]:
        fields = message.fields(self.number)
        if self.dtype is STRING:
            return _strings(fields)
        return self._varints(fields) if self.varints else self._plain(fields)

    def _plain(self, fields: Iterator[Field]) -> Iterator[Array]:
        rest = b""  # the halves of a complex number may be fields of their own
        for data in _steps(fields):
            rest += data
            count = len(rest) // self.dtype.itemsize
            yield np.frombuffer(rest, self.dtype.dtype, count)
            rest = rest[count * self.dtype.itemsize :]
        if rest:
            raise ValueError("its last value is incomplete")

    def _varints(self, fields: Iterator[Field]) -> Iterator[Array]:
        rest, bits = b"", NARROW.get(self.dtype.name)
        for data in _steps(fields):
            rest += data
            numbers, used = decode_varints(rest, len(rest))
            if len(rest := rest[used:]) >= 10:
                break
            stored = numbers.astype(
                bool if self.dtype.kind == "bool" else f"u{self.dtype.itemsize}"
            )
            if bits:
                stored = (
                    unpack(bytes(bytes_of(stored)), bits)
                    if self.packs_bits
                    else stored & (1 << bits) - 1
                )
            yield stored.view(self.dtype.dtype)
        if rest:
            raise ValueError("a number does not end")


def _steps(fields: Iterator[Field]) -> Iterator[bytes]:
    for field in fields:
        for at in range(field.start, field.stop, _STEP_BYTES):
            yield field.pages.read(at, min(_STEP_BYTES, field.stop - at))


def _strings(fields: Iterator[Field]) -> Iterator[Array]:
    while items := [field.data() for field in itertools.islice(fields, _STEP_STRINGS)]:
        yield object_array(items, (len(items),))


class _Elements(Elements):
    def __init__(self, values: ValueList, batches: Iterator[Array]) -> None:
        self._values, self._batches = values, (batch for batch in batches if len(batch))
        self._left = values.count
        self._held: Array = np.empty(0, values.dtype.dtype)
        is_text = values.dtype is STRING
        self._last = object_array([b""], (1,)) if is_text else np.zeros(1, values.dtype.dtype)

    def read_into(self, out: Array) -> None:
        at = 0
        for part in self._next(len(out)):
            out[at : at + len(part)] = part
            at += len(part)

    def skip(self, count: int) -> None:
        for _ in self._next(count):
            pass

    def _next(self, count: int) -> Iterator[Array]:
        self._left -= count
        while count:
            if not len(self._held):
                if (batch := next(self._batches, None)) is not None:
                    self._held, self._last = batch, batch[-1:]
                elif self._values.repeats_last:
                    self._held = np.broadcast_to(self._last, count)
                else:
                    raise ValueError("it has fewer values than its shape")
            part, self._held = self._held[:count], self._held[count:]
            count -= len(part)
            yield part
        padding = 3 if self._values.packs_bits else 0
        if not self._left and (len(self._held) > padding or next(self._batches, None) is not None):
            raise ValueError("it has more values than its shape")
