"""Reading a bundle's index: single entries by decoding only their blocks, or all at once."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

import numpy as np

from ckpt.caching import cached_property
from ckpt.core.dtypes import Array
from ckpt.core.keys import decode_key, encode_key
from ckpt.core.limits import MAX_INDEX_BYTES, MAX_SHARED_BYTES, MAX_SLICES, MAX_TIED_KEYS
from ckpt.core.source import TensorInfo, ties_among
from ckpt.errors import (
    DataLossError,
    Error,
    InvalidArgumentError,
    ResourceExhaustedError,
    UnimplementedError,
)
from ckpt.formats.bundle.entries import Entry, Header, Piece, Stored, decode_entry, decode_header
from ckpt.formats.bundle.entry_columns import decode_columns
from ckpt.formats.bundle.file_names import prefix_of, shards_by_count
from ckpt.formats.bundle.index_table import IndexTable
from ckpt.formats.bundle.sums import Sums
from ckpt.fs.location import OpenFile
from ckpt.tensorflow.slice_keys import slice_key
from ckpt.tensorflow.table_bulk import Spans


class _Listing:
    """Every entry. The ordinary ones are rows of numbers, since they may be millions."""

    def __init__(self, keys: list[str], rows: Array, others: dict[str, Entry]) -> None:
        self.keys, self.rows, self.others = keys, rows, others
        #: By key, slices included.
        self.stored: dict[str, TensorInfo] = {}
        #: The entries that users see, which leave out the slices.
        self.visible = self.stored
        #: The digest of each ordinary entry that has one.
        self.digests: dict[str, bytes] = {}
        self.ties: dict[str, str] = {}

    @cached_property
    def row_of(self) -> dict[str, int]:
        return dict(zip(self.keys, range(len(self.keys)), strict=True))

    def entry(self, key: str) -> Entry | None:
        if key in self.others or key not in self.stored:
            return self.others.get(key)
        piece = Piece(*self.rows[self.row_of[key]].tolist())
        return Entry(self.stored[key], piece, (), Sums(digest=self.digests.get(key, b"")))


class Index:
    """With `salvage`, what is damaged is left out and noted in `faults`, and not raised."""

    def __init__(self, file: OpenFile, *, salvage: bool = False) -> None:
        self.location = file.location
        self.table = IndexTable(file, cached_blocks=16)
        self.faults: list[Error] = []
        self._salvage = salvage
        self._listing: _Listing | None = None
        self._entries: dict[str, Entry] = {}
        self._slices: dict[str, list[Stored]] = {}
        self.header = self._read_header()
        if salvage:
            self.infos()

    def infos(self) -> Mapping[str, TensorInfo]:
        return self._listed().visible

    def ties(self) -> Mapping[str, str]:
        """Tensors that name the same bytes in the same form are tied."""
        return self._listed().ties

    def digests(self) -> Mapping[str, bytes]:
        """The digests of the ordinary entries: numeric pieces without block checksums."""
        return self._listed().digests

    def info(self, key: str) -> TensorInfo | None:
        if self._listing is not None:
            return self._listing.visible.get(key)
        if key.startswith("\0"):  # only the parents tell whether this is a slice's key
            return self.infos().get(key)
        entry = self.entry(key)
        if entry and not entry.piece and not entry.info.dtype.is_numeric:
            return self.infos().get(key)
        return entry.info if entry else None

    def entry(self, key: str) -> Entry | None:
        if self._listing is not None:
            return self._listing.entry(key)
        if key not in self._entries:
            try:
                value = self.table.get(encode_key(key))
            except InvalidArgumentError:
                return None
            if value is None:
                return None
            self._entries[key] = self._decode(key, value)
        return self._entries[key]

    def pieces(self, key: str) -> Sequence[Piece]:
        """Where a tensor's data is: its slices' pieces, or its own."""
        return [piece for piece, _ in self.stored(key)]

    def stored(self, key: str) -> Sequence[Stored]:
        """`pieces`, each with its sums."""
        parent = self.entry(key)
        assert parent is not None
        if parent.piece:
            return [Stored(parent.piece, parent.sums)]
        if key not in self._slices:
            if len(parent.extents) > 1000:
                self._listed()
            found = []
            for name, box in zip(_slice_keys(key, parent), parent.info.slices, strict=True):
                entry = self.entry(name)
                if not entry or not entry.piece:
                    raise self._fault(f"tensor {key!r}", ValueError(f"slice {box} has no entry"))
                if (entry.info.dtype, entry.info.shape) != (parent.info.dtype, box.shape):
                    cause = f"slice {box} is stored as {entry.info.dtype} {entry.info.shape}"
                    raise self._fault(f"tensor {key!r}", ValueError(cause))
                found.append(Stored(entry.piece, entry.sums))
            self._slices[key] = found
        return self._slices[key]

    def rows(self, keys: Sequence[str]) -> Array:
        """Each tensor's (shard, offset, size, crc). The size is -1 unless numeric and whole."""
        listing = self._listed()
        if keys == listing.keys:
            return listing.rows
        return listing.rows[np.fromiter(map(listing.row_of.__getitem__, keys), np.int64, len(keys))]

    def _read_header(self) -> Header:
        try:
            value = self.table.header()
        except DataLossError:
            if not self._salvage:
                raise
            return self._guess_header()
        try:
            if value is None or value.startswith(b"\x0a"):
                raise ValueError("there is none, so this table is not a bundle's index")
            return decode_header(value)
        except (ValueError, NotImplementedError) as error:
            raise self._fault("its header", error) from None

    def _guess_header(self) -> Header:
        """The header was in a damaged block. The names of the shards tell their count."""
        folder = self.location.parent
        counts = shards_by_count(folder / (prefix_of(self.location.name) or ""), folder.children())
        if len(counts) != 1:
            raise self._fault("its header", ValueError("it is lost, and the shard count with it"))
        return Header(num_shards=next(iter(counts)))

    def _listed(self) -> _Listing:
        if self._listing is None:
            with suppress(MemoryError):  # raised below, once what it had built is freed
                self._listing = self._list()
        if self._listing is None:
            raise ResourceExhaustedError(f"{self.location}: no memory to list its tensors")
        return self._listing

    def _list(self) -> _Listing:
        keys: list[str] = []
        infos: list[TensorInfo | None] = []
        digests: dict[str, bytes] = {}
        blocks, others = [np.empty((0, 4), np.int64)], {}
        decode = lru_cache(256)(decode_entry)  # tensors of one shape are mostly sliced alike
        unnamed = self.table.measure() + MAX_SLICES  # a sound slice has an entry of its own
        for spans in self._blocks():
            names, data, starts, ends = spans
            found, rows, hashed = decode_columns(spans, self.header.num_shards)
            digests |= hashed
            for row in [row for row, info in enumerate(found) if info is None]:
                try:
                    entry = others[names[row]] = self._decode(
                        names[row], data[starts[row] : ends[row]], decode
                    )
                except Error as error:
                    self._note(error)
                    continue
                if (unnamed := unnamed - len(entry.extents)) < 0:
                    raise self._fault("its tensors", ValueError("they name slices that it lacks"))
                found[row], rows[row] = entry.info, (*(entry.piece or (0, 0))[:2], -1, 0)
            keys += names
            infos += found
            blocks.append(rows)

        listing = _Listing(keys, np.concatenate(blocks), others)
        listing.digests = digests
        listing.stored.update(itertools.compress(zip(keys, infos, strict=True), infos))  # type: ignore[arg-type]
        if parents := {key: entry for key, entry in others.items() if not entry.piece}:
            _hide_slices(listing, parents)
        if self.faults:  # slices may have lost their parents
            listing.visible = {k: v for k, v in listing.visible.items() if not k.startswith("\0")}
        listing.ties = _ties_in(listing)
        if (shared := _shared_bytes(listing)) > MAX_SHARED_BYTES:
            cause = f"{shared} bytes are named again, over the limit of {MAX_SHARED_BYTES}"
            raise self._fault("its tensors overlap", ValueError(cause))
        return listing

    def _blocks(self) -> Iterator[Spans]:
        """Each data block, less the header."""
        for number in range(self.table.block_count):
            try:
                keys, data, starts, ends = self.table.spans(number)
            except DataLossError as error:
                self._note(error)
                continue
            first = int(keys[:1] == [""])
            yield Spans(keys[first:], data, starts[first:], ends[first:])

    def _note(self, fault: Error) -> None:
        if not self._salvage:
            raise fault
        self.faults.append(fault)

    def _decode(
        self, key: str, value: bytes, decode: Callable[[bytes, int], Entry] = decode_entry
    ) -> Entry:
        try:
            entry = decode(value, self.header.num_shards)
            if len(entry.extents) * len(key) > MAX_INDEX_BYTES:
                raise ValueError(f"its slices' keys are over the limit of {MAX_INDEX_BYTES} bytes")
        except ValueError as error:
            raise self._fault(f"tensor {key[:1000]!r}", error) from None
        return entry

    def _fault(self, what: str, cause: Exception) -> Error:
        if isinstance(cause, NotImplementedError):
            return UnimplementedError(f"{self.location}: {what}: {cause}; try a newer ckpt")
        return DataLossError(f"{self.location} is damaged: {what}: {cause}; copy it again")


def _ties_in(listing: _Listing) -> dict[str, str]:
    places = listing.rows[:, 1] * 31 + listing.rows[:, 0]  # equal for all that may be tied
    ordered = np.sort(places)
    rows = np.flatnonzero(np.isin(places, ordered[1:][np.diff(ordered) == 0]))
    # An empty tensor has the place of the next, and a sliced one that of its first slice.
    suspects = {
        key: place
        for key, place in zip(map(listing.keys.__getitem__, rows), places[rows], strict=True)
        if key in listing.visible and listing.visible[key].size
    }
    counts = Counter(suspects.values())

    def identity(key: str) -> Hashable:
        entries = list(map(listing.entry, _stored_keys(listing, key)))
        return listing.visible[key], *(entry and entry.piece for entry in entries)

    return ties_among((key, identity(key)) for key, at in suspects.items() if counts[at] > 1)


def _stored_keys(listing: _Listing, key: str) -> list[str]:
    """The keys of the entries that have a tensor's pieces."""
    parent = listing.others.get(key)
    return list(_slice_keys(key, parent)) if parent and not parent.piece else [key]


def _shared_bytes(listing: _Listing) -> int:
    """How much more the entries name than the files hold: reading them would multiply it.

    Tied tensors are loaded once, so they count only where there are absurdly many.
    """
    counts = Counter(listing.ties.values())
    tied = (key for key, first in listing.ties.items() if counts[first] < MAX_TIED_KEYS)
    free = {name for key in tied for name in _stored_keys(listing, key)}
    others = (entry for key, entry in listing.others.items() if key not in free)
    pieces = [entry.piece[:3] for entry in others if entry.piece]
    ordinary = listing.rows[[key not in free for key in listing.keys]] if free else listing.rows
    rows = np.concatenate([ordinary[:, :3], np.array(pieces, np.int64).reshape(-1, 3)])
    if rows[:, 2].clip(0).sum(dtype=float) <= MAX_SHARED_BYTES:
        return 0
    rows = rows[rows[:, 2] > 0]
    rows = rows[np.lexsort((rows[:, 1], rows[:, 0]))]
    shared = 0.0
    for shard in np.split(rows, np.flatnonzero(np.diff(rows[:, 0])) + 1):
        starts, ends = shard[:, 1], shard[:, 1] + shard[:, 2]
        covered = np.minimum(np.maximum.accumulate(ends)[:-1], ends[1:])
        shared += (covered - starts[1:]).clip(0).sum(dtype=float)
    return int(shared)


def _slice_keys(key: str, parent: Entry) -> Iterator[str]:
    name = key.encode("utf-8", "surrogateescape")
    return (decode_key(slice_key(name, extents)) for extents in parent.extents)


def _hide_slices(listing: _Listing, parents: Mapping[str, Entry]) -> None:
    """Leave only the parents in view, each with its slices' size and the first one's place."""
    visible = listing.visible = dict(listing.stored)
    for key, parent in parents.items():
        names = [name for name in _slice_keys(key, parent) if visible.pop(name, None)]
        if names:
            listing.rows[listing.row_of[key], :2] = listing.rows[listing.row_of[names[0]], :2]
        if key in visible and not parent.info.dtype.is_numeric:
            size = sum(listing.stored[name].nbytes for name in names)
            visible[key] = replace(parent.info, _object_bytes=size)
