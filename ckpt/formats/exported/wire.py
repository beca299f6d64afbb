"""A protocol buffer, walked in its file.

    varint (field number << 3 | kind) | a varint, 8 bytes, a varint length and so many bytes, or 4

The protobuf library parses only whole messages, which here hold all of a model's weights.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator
from typing import NamedTuple

from ckpt.core.limits import MAX_RANK
from ckpt.storage.pages import Pages
from ckpt.tensorflow.varint import decode_varint

_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
_TWO_VARINTS = 20


class Field(NamedTuple):
    """Where a value lies. A packed list and a single element of one are read alike."""

    pages: Pages
    number: int
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def data(self) -> bytes:
        return self.pages.read(self.start, self.size)

    def text(self) -> str:
        return self.pages.text(self.start, self.size)

    def integers(self, most: int = MAX_RANK + 1) -> list[int]:
        """The field's first few varints, signed."""
        data = self.pages.read(self.start, min(self.size, 10 * most))
        at, values = 0, list[int]()
        while at < len(data) and len(values) < most:
            value, at = decode_varint(data, at)
            values.append((value + (1 << 63)) % (1 << 64) - (1 << 63))
        return values

    def integer(self) -> int:
        return sum(self.integers(1))

    def fields(self, *numbers: int) -> Iterator[Field]:
        """The fields of the message in this one: all, or only the given numbers.

        A field that the end of the file cuts is given too, so that its first part can be salvaged.
        The ValueError follows.
        """
        pages, at = self.pages, self.start
        while at < self.stop and not (self.stop == sys.maxsize and at == pages.size):
            pages.require(at, 1)
            head = pages.read(at, min(_TWO_VARINTS, pages.size - at))
            tag, skip = (head[0], 1) if head[0] < 0x80 else decode_varint(head, 0)
            number, kind = divmod(tag, 8)
            if kind == _SIZED:
                size, skip = decode_varint(head, skip)
            elif kind == _VARINT:
                size = decode_varint(head, skip)[1] - skip
            else:
                size = {_FIXED64: 8, _FIXED32: 4}.get(kind, -1)
            if not number or size < 0 or at + skip + size >= min(self.stop + 1, sys.maxsize):
                raise ValueError(f"no field of a protocol buffer starts at offset {at}")
            at += skip + size
            if not numbers or number in numbers:
                yield Field(pages, number, at - size, at)
        pages.require(at, 0)

    def first(self, number: int) -> Field | None:
        """Reads no further than that field."""
        return next(self.fields(number), None)

    def text_of(self, number: int) -> str:
        field = self.first(number)
        return field.text() if field else ""

    def integer_of(self, number: int) -> int:
        field = self.first(number)
        return field.integer() if field else 0

    def shape_of(self, number: int) -> tuple[int, ...]:
        """A list of integers, cut where it is longer than any shape."""
        sizes = (size for field in self.fields(number) for size in field.integers())
        return tuple(itertools.islice(sizes, MAX_RANK + 1))


def whole_file(pages: Pages) -> Field:
    """The message that a file is. Nothing states its length."""
    return Field(pages, 0, 0, sys.maxsize)
