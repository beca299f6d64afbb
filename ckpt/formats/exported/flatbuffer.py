"""A FlatBuffer's tables, read from their file.

    table    i32 distance back to its vtable | its fields
    vtable   u16 its own size | u16 the table's size | u16 offset of each field, or 0 if absent
    vector   u32 count | the elements

A field that is a table, a vector or a string holds a u32 distance forward to it. The flatbuffers
library wants the whole file in memory, and checks no offset.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator

from ckpt.storage.pages import Pages


class Table:
    """Fields go by their slot, which counts from 0 in the schema's order. Raises ValueError."""

    def __init__(self, pages: Pages, pointer: int) -> None:
        self._pages = pages
        self.start = pointer + self._number(pointer, "I")
        self._vtable = self.start - self._number(self.start, "i")
        self._slots = (self._number(self._vtable, "H") - 4) // 2
        if self._slots < 0:
            raise ValueError(f"there is no table at offset {self.start}")

    def number(self, slot: int, form: str) -> int:
        """`form` is a letter of `struct`. An absent number is 0."""
        return self._number(at, form) if (at := self._place(slot)) else 0

    def table(self, slot: int) -> Table | None:
        return Table(self._pages, at) if (at := self._place(slot)) else None

    def vector(self, slot: int) -> tuple[int, int]:
        """Where its elements start, and their count. They may lie past a cut in the file."""
        if not (at := self._place(slot)):
            return 0, 0
        start = at + self._number(at, "I")
        return start + 4, self._number(start, "I")

    def pointers(self, slot: int) -> range:
        """For a vector of tables, where the distance to each one is."""
        start, count = self.vector(slot)
        self._pages.require(start, 4 * count)
        return range(start, start + 4 * count, 4)

    def tables(self, slot: int) -> Iterator[Table]:
        return (Table(self._pages, pointer) for pointer in self.pointers(slot))

    def integers(self, slot: int, most: int) -> tuple[int, ...]:
        start, count = self.vector(slot)
        return tuple(self._number(start + 4 * at, "i") for at in range(min(count, most)))

    def text(self, slot: int) -> str:
        return self._pages.text(*self.vector(slot))

    def _place(self, slot: int) -> int:
        offset = self._number(self._vtable + 4 + 2 * slot, "H") if slot < self._slots else 0
        return offset and self.start + offset

    def _number(self, at: int, form: str) -> int:
        data = self._pages.read(at, struct.calcsize(f"<{form}"))
        return int(struct.unpack(f"<{form}", data)[0])
