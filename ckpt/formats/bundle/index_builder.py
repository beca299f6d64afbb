"""An index being put together, by a writer or by a merge."""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Callable, Iterable, KeysView, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain, count

import numpy as np

from ckpt.core.geometry import Shape, whole
from ckpt.core.keys import decode_key, encode_key
from ckpt.core.limits import MAX_KEY_BYTES, MAX_SLICES
from ckpt.core.source import TensorInfo
from ckpt.core.tiling import Gap, cover_fault
from ckpt.errors import InvalidArgumentError
from ckpt.formats.bundle.entries import (
    Entry,
    Header,
    Piece,
    Stored,
    encode_entry,
    encode_header,
    encode_sums,
)
from ckpt.formats.bundle.entry_columns import encode_columns
from ckpt.formats.bundle.index_reader import Index
from ckpt.formats.bundle.sums import NO_SUMS, Sums
from ckpt.tensorflow.slice_keys import Extents, box_of, slice_key
from ckpt.tensorflow.table import encode_table

#: Sees a bundle's tensors before its commit, and may refuse them.
Review = Callable[[Mapping[str, TensorInfo]], object]


class IndexBuilder:
    """A stored key is the table's key for a piece: a tensor's name, or that and a slice of it."""

    def __init__(self, name: str, header: Header) -> None:
        self.name, self.header = name, header
        # In columns: an object for each of many small tensors would cost more than writing them.
        self._numbers: dict[bytes, int] = {}
        self._infos: list[TensorInfo] = []
        self._pieces = array("q")  # four numbers each
        self._sums: dict[bytes, Sums] = {}
        self._sliced: dict[bytes, tuple[TensorInfo, list[Extents]]] = {}
        self._ties: dict[bytes, bytes] = {}
        self._encoded: dict[bytes, bytes] = {}

    def __contains__(self, key: str) -> bool:
        return self._taken(encode_key(key))

    @property
    def stored(self) -> KeysView[bytes]:
        """The stored keys of whole tensors and of slices."""
        return self._numbers.keys()

    def add(
        self, stored_keys: Sequence[bytes], infos: Iterable[TensorInfo], stored: Sequence[Stored]
    ) -> None:
        pieces = chain.from_iterable(piece for piece, _ in stored)
        self.add_columns(stored_keys, infos, pieces, [sums for _, sums in stored])

    def add_columns(
        self,
        stored_keys: Sequence[bytes],
        infos: Iterable[TensorInfo],
        pieces: Iterable[int],
        sums: Sequence[Sums],
    ) -> None:
        """`pieces` has the four numbers of each, one after another. `sums` may be empty."""
        summed = zip(stored_keys, sums, strict=False)
        self._sums.update((key, each) for key, each in summed if each != NO_SUMS)
        self._numbers.update(zip(stored_keys, count(len(self._infos))))
        self._infos += infos
        self._pieces.extend(pieces)

    def reserve(self, keys: Sequence[str]) -> list[bytes]:
        """The stored keys for some distinct whole tensors, refused if one is taken."""
        text = "".join(keys)
        longest = len(text) if len(text) <= MAX_KEY_BYTES else max(map(len, keys))
        ordinary = text.isascii() and longest <= MAX_KEY_BYTES and all(keys)
        stored_keys = list(map(str.encode if ordinary else encode_key, keys))
        self._refuse_taken(stored_keys)
        return stored_keys

    def extend(self, file: int, other: IndexBuilder) -> None:
        """Take over the tensors of another builder, whose one shard is our number `file`."""
        self._refuse_taken([*other.stored, *other._sliced])
        other._pieces[::4] = array("q", [file]) * len(other._infos)
        self.add_columns(list(other.stored), other._infos, other._pieces, [])
        self._sums |= other._sums
        self._sliced |= other._sliced

    def reserve_slice(self, key: str, full: TensorInfo, extents: Extents) -> bytes:
        """Note a slice under its tensor, and give its stored key. A refusal changes nothing."""
        name = encode_key(key)
        try:
            box = box_of(extents, full.shape)
            if box.shape == full.shape:  # TensorFlow cannot read a tensor's only slice
                return self.reserve([key])[0]
            stored_key = slice_key(name, extents)
            info, others = self._sliced.get(name) or (TensorInfo(full.dtype, full.shape), [])
            if name in self.stored or name in self._ties:
                raise ValueError("it is already there whole")
            if (info.dtype, info.shape) != (full.dtype, full.shape):
                raise ValueError(f"it is {info.dtype} {info.shape}, not {full.dtype} {full.shape}")
            if self._taken(stored_key):
                raise ValueError(f"slice {box} is given twice")
            if len(others) == MAX_SLICES:
                raise ValueError(f"it has {MAX_SLICES} slices, which is the limit")
        except InvalidArgumentError:
            raise
        except ValueError as error:
            raise InvalidArgumentError(f"{self.name}: cannot add to {key!r}: {error}") from None
        others.append(extents)
        self._sliced[name] = info, others
        return stored_key

    def tie(self, ties: Mapping[str, str]) -> None:
        """Give tensors second names. Each follows its first name, wherever the pieces move."""
        self._ties.update(
            zip(self.reserve(list(ties)), map(encode_key, ties.values()), strict=True)
        )

    def sort_slices(self) -> None:
        for _, extents in self._sliced.values():
            extents.sort()

    def absorb(self, index: Index, shard_numbers: dict[int, int], first_free: int) -> None:
        """Add another index's tensors.

        `shard_numbers` maps its shards to ours. One that is not in it gets the next number from
        `first_free` on, when an entry first names it.
        """
        described = cache(TensorInfo)  # fewer objects for the garbage collector to go through
        stored_keys, infos, stored = list[bytes](), list[TensorInfo](), list[Stored]()
        ties = index.ties()
        for key, info in index.infos().items():
            if key in ties:
                continue
            if info.slices:
                entry = index.entry(key)
                assert entry is not None
                stored_keys += [self.reserve_slice(key, info, each) for each in entry.extents]
                infos += [described(info.dtype, box.shape) for box in info.slices]
            elif not info.size and self._has_whole(key, info):
                continue  # every part has all there is of an empty tensor
            else:
                stored_keys += self.reserve([key])
                infos.append(info)
            for (file, *place), sums in index.stored(key):
                ours = shard_numbers.setdefault(file, first_free + len(shard_numbers))
                stored.append(Stored(Piece(ours, *place), sums))
        self.add(stored_keys, infos, stored)
        self.tie(ties)

    def check_slices(self, *, gaps_allowed: bool = False) -> None:
        @cache  # tensors of one shape are mostly sliced alike
        def fault_in(shape: Shape, slicing: tuple[Extents, ...]) -> str | None:
            return cover_fault([box_of(extents, shape) for extents in slicing], whole(shape))

        faults = []
        for name, (info, extents) in self._sliced.items():
            fault = fault_in(info.shape, tuple(extents))
            if fault and not (gaps_allowed and isinstance(fault, Gap)):
                faults.append(f"{decode_key(name)!r} of shape {info.shape}: {fault}")
        if faults:
            more = f"; and {len(faults) - 10} more" if len(faults) > 10 else ""
            raise InvalidArgumentError(f"{self.name} was not saved: {'; '.join(faults[:10])}{more}")

    def tensors(self) -> dict[str, TensorInfo]:
        """Each whole tensor's dtype and shape. The stored key of a slice starts with a NUL."""
        infos = {key: self._infos[at] for key, at in self._numbers.items() if key[0]}
        infos |= {key: info for key, (info, _) in self._sliced.items()}
        infos |= {key: infos[first] for key, first in self._ties.items() if first in infos}
        return {decode_key(key): info for key, info in infos.items()}

    def info(self, key: bytes) -> TensorInfo:
        return self._infos[self._numbers[key]]

    def piece(self, key: bytes) -> Piece:
        return Piece(*self._pieces[self._span(key)])

    def sums(self, key: bytes) -> Sums:
        return self._sums.get(key, NO_SUMS)

    def smallest_movable(self) -> bytes | None:
        """The smallest piece that can leave its shard without emptying it."""
        pieces = {key: self.piece(key) for key in self.stored}
        counts = Counter(piece.file for piece in pieces.values())
        shared = (key for key, piece in pieces.items() if counts[piece.file] > 1)
        return min(shared, key=lambda key: pieces[key].size, default=None)

    def move(self, key: bytes, piece: Piece, sums: Sums | None = None) -> None:
        """Give `sums` if the bytes there may be others."""
        self._sums[key] = self.sums(key) if sums is None else sums
        self._pieces[self._span(key)] = array("q", piece)
        self._encoded.clear()

    def encode(self, num_shards: int, moved: Mapping[bytes, Piece] | None = None) -> bytes:
        """The index file, once all is added. `moved` pieces count for this file only."""
        if not self._encoded:
            entries = encode_columns(self._infos, np.array(self._pieces).reshape(-1, 4))
            self._encoded = dict(zip(self.stored, entries, strict=True))
            for key, sums in self._sums.items():
                self._encoded[key] += encode_sums(sums)
            for key, (info, extents) in self._sliced.items():
                self._encoded[key] = encode_entry(Entry(info, None, extents))
        values = self._encoded | {b"": encode_header(replace(self.header, num_shards=num_shards))}
        for key, piece in (moved or {}).items():
            values[key] = encode_entry(Entry(self.info(key), piece, (), self.sums(key)))
        for key, first in self._ties.items():
            values[key] = values[first]
            for each in self._sliced[first][1] if first in self._sliced else ():
                values[slice_key(key, each)] = values[slice_key(first, each)]
        keys = sorted(values)
        return encode_table(keys, list(map(values.__getitem__, keys)))

    def _has_whole(self, key: str, info: TensorInfo) -> bool:
        stored_key = encode_key(key)
        return stored_key in self.stored and self.info(stored_key) == info

    def _refuse_taken(self, stored_keys: Sequence[bytes]) -> None:
        for taken in self.stored, self._sliced.keys(), self._ties.keys():
            if taken and not taken.isdisjoint(stored_keys):
                twice = decode_key(next(filter(self._taken, stored_keys)))
                raise InvalidArgumentError(f"{self.name}: the tensor {twice!r} is given twice")

    def _taken(self, stored_key: bytes) -> bool:
        return stored_key in self._numbers or stored_key in self._sliced or stored_key in self._ties

    def _span(self, key: bytes) -> slice:
        return slice(4 * self._numbers[key], 4 * self._numbers[key] + 4)
