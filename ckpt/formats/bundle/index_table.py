"""The table of a bundle's index, held to ckpt's limits on reading and on writing."""

from __future__ import annotations

from contextlib import suppress

from ckpt.core.limits import MAX_ENTRIES, MAX_HEADER_BYTES, MAX_INDEX_BYTES
from ckpt.errors import DataLossError
from ckpt.tensorflow.table import RESTART_INTERVAL, Table, most_entries
from ckpt.tensorflow.table_block import first_entry
from ckpt.tensorflow.table_bulk import Spans, split_block, split_one_by_one

_LEAST_ENTRY_BYTES = 4
_MOST_ENTRIES_IN_BULK = 1 << 17  # each costs that path as much as the longest key


class IndexTable(Table):
    most_block_bytes = MAX_HEADER_BYTES
    _counted = False

    def measure(self) -> int:
        """About how many entries it has. Refuses too many, or too many bytes, decoding none."""
        if self.size > MAX_INDEX_BYTES:
            raise self._over(f"{MAX_INDEX_BYTES} bytes")
        size = entries = 0
        for handle in self.handles:
            with suppress(ValueError):  # the listing reports it
                contents = self._contents(handle, self.most_block_bytes)
                size, entries = size + len(contents), entries + most_entries(contents)
            if size > MAX_INDEX_BYTES:
                raise self._over(f"{MAX_INDEX_BYTES} decompressed bytes")
            # A small table may have any number of restart points: it cannot hold too much.
            self._counted = size > MAX_ENTRIES * _LEAST_ENTRY_BYTES
            if self._counted and entries > MAX_ENTRIES:
                raise self._over(f"{MAX_ENTRIES} entries")
        return entries

    def header(self) -> bytes | None:
        """The value under the empty key, which sorts first."""
        if not self.handles:
            return None
        with self._decoding(0):
            entry = first_entry(self._contents(self.handles[0], self.most_block_bytes))
        return entry[1] if entry and not entry[0] else None

    def spans(self, number: int) -> Spans:
        """A block in the form that listings take, which is faster than `block`."""
        with self._decoding(number):
            contents = self._contents(self.handles[number], self.most_block_bytes)
            in_bulk = most_entries(contents) <= _MOST_ENTRIES_IN_BULK
            spans = (split_block if in_bulk else split_one_by_one)(contents)
            if self._counted and len(spans.keys) > most_entries(contents):
                raise ValueError(f"it has over {RESTART_INTERVAL} entries to a restart point")
            ends = spans.keys[:1] + spans.keys[-1:]
            self._check_bounds(number, [key.encode("utf-8", "surrogateescape") for key in ends])
        return spans

    def _over(self, limit: str) -> DataLossError:
        return DataLossError(f"{self.file.location} is over the limit of {limit} for an index")
