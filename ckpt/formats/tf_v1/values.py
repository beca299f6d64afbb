"""The elements of one slice in a V1 file.

    SavedTensorSlices { 2: SavedSlice { 3: TensorProto { N: the elements } } }

The protobuf library parses only whole messages, and makes a Python object of each number. So the
fields are walked here, and NumPy decodes the numbers.
"""

from __future__ import annotations

import numpy as np

from ckpt.core.dtypes import STRING, Array, DType, bytes_of
from ckpt.formats.common.cursor import Cursor
from ckpt.tensorflow.varint import decode_varints

#: The field that holds each dtype: as it is in memory, as varints, or once for each string.
PLAIN_FIELDS = {"float32": 5, "float64": 6, "complex64": 9, "complex128": 12}
FIELDS = {
    **PLAIN_FIELDS,
    **dict.fromkeys(["int32", "int16", "int8", "uint16", "uint8", "qint32", "qint8", "quint8"], 7),
    "string": 8,
    "int64": 10,
    "bool": 11,
    "float16": 13,  # the bits
}

_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
_MAX_OTHER_FIELDS = 64
_STEP_BYTES = 8 << 20
_STEP_VARINTS = 1 << 18


def least_bytes(dtype: DType) -> int:
    """The fewest bytes that one stored element takes."""
    return dtype.itemsize if dtype.name in PLAIN_FIELDS else 1


class SliceElements:
    """One pass over a slice that is not empty. Raises ValueError."""

    def __init__(self, value: Cursor, dtype: DType, count: int) -> None:
        self._value, self._dtype, self._left = value, dtype, count
        for field in (2, 3) if dtype is STRING else (2, 3, FIELDS[dtype.name]):
            size = self._find(field)
            value.stop = value.at + size
        room = value.left
        if room < count * least_bytes(dtype) or (
            dtype.name in PLAIN_FIELDS and room != count * dtype.itemsize
        ):
            raise ValueError(f"{room} bytes are stored for its {count} elements")

    def read_into(self, out: Array) -> None:
        if self._dtype is STRING:
            field = FIELDS["string"]
            out[:] = [self._value.read(self._find(field)) for _ in range(len(out))]
        elif self._dtype.name in PLAIN_FIELDS:
            buffer = bytes_of(out)
            for at in range(0, len(buffer), _STEP_BYTES):
                part = buffer[at : at + _STEP_BYTES]
                part[:] = self._value.read(len(part))
        else:
            numbers = out if self._dtype.kind == "bool" else out.view(f"u{out.itemsize}")
            done = 0
            while done < len(out):
                batch = self._varints(min(len(out) - done, _STEP_VARINTS))
                numbers[done : done + len(batch)] = batch
                done += len(batch)
        self._left -= len(out)
        if not self._left and self._dtype is not STRING and self._value.at < self._value.stop:
            raise ValueError("it has more elements than its shape")

    def skip(self, count: int) -> None:
        if self._dtype.name in PLAIN_FIELDS:
            self._value.skip(count * self._dtype.itemsize)
            self._left -= count
            return
        for done in range(0, count, _STEP_VARINTS):
            self.read_into(np.empty(min(count - done, _STEP_VARINTS), self._dtype.dtype))

    def finish(self) -> None:
        """The block's checksum was checked before any element was read."""

    def _find(self, field: int) -> int:
        """Move to the contents of the next such field, and give their size."""
        value = self._value
        for _ in range(_MAX_OTHER_FIELDS):
            number, kind = divmod(value.varint(), 8)
            if kind == _SIZED:
                size = value.varint()
                if number == field and size <= value.left:
                    return size
                value.skip(size)
            elif kind == _VARINT:
                value.varint()
            elif kind in (_FIXED32, _FIXED64):
                value.skip(4 if kind == _FIXED32 else 8)
            else:
                break
        raise ValueError("its values are missing or malformed")

    def _varints(self, most: int) -> Array:
        """The next varints: at least one, and at most `most`."""
        numbers, size = decode_varints(self._value.peek(2 * most + 10), most)
        if not size:
            raise ValueError("it has fewer elements than its shape")
        self._value.skip(size)
        return numbers
