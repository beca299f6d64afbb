"""The tensors of a folder. Where a chunk's values lie, its strides and its CRC are known only from
the chunk's own zip, which is looked into when the chunk is first wanted."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, overload

import numpy as np

from ckpt.core.dtypes import Array
from ckpt.core.geometry import Box, Region, region_of
from ckpt.core.source import Advance, Chunk, Request, SourceInfo, TensorInfo, unobserved
from ckpt.errors import DataLossError, Error
from ckpt.formats.common.permuted import PermutedSource
from ckpt.formats.dcp.embedded import EmbeddedSafetensors
from ckpt.formats.dcp.metadata import ZSTD, Entry, Piece
from ckpt.formats.dcp.pieces import archive_in, decompressed
from ckpt.formats.torch.storages import Place, StoredTensor, as_seen
from ckpt.storage.ranges import Read, examine_heads, reader_in, reader_within
from ckpt.storage.reading.checksums import CRC32, Checksum
from ckpt.storage.reading.extents import Decoded, Extent
from ckpt.storage.reading.plan import in_c_order
from ckpt.storage.versioned_files import FileSet
from ckpt.storage.zip import MemberStream

#: The start of a piece that is fetched to look into it, which is enough for its pickle.
_HEAD_BYTES = 4096
#: What follows a member of a zip that was streamed, before its CRC.
_DESCRIPTOR = b"PK\x07\x08"


class ChunkedTensors(PermutedSource):
    def __init__(
        self, about: SourceInfo, files: FileSet, entries: Mapping[str, Entry], verify: bool
    ) -> None:
        infos = {key: _listed(entry) for key, entry in entries.items()}
        super().__init__(about, files, infos, verify=verify)
        self._chunks = {key: list(entry.pieces.items()) for key, entry in entries.items()}
        #: By key and number: a chunk's extent, or what is wrong with it.
        self._found: dict[tuple[str, int], Extent | str] = {}
        #: By a chunk's dtype, shape and length: the bytes before the values of the last such
        #: chunk, and its extent. A model has few shapes, so few zips need to be parsed.
        self._forms: dict[tuple[Any, ...], tuple[bytes, Extent]] = {}
        self._names = {key: entry.name for key, entry in entries.items()}
        self._embedded = EmbeddedSafetensors(files)

    def has_crcs(self) -> bool:
        """Whether the chunks have CRCs, which PyTorch can leave out. One chunk decides."""
        for key in (key for key, info in self.infos().items() if info.size and not info.unreadable):
            with suppress(DataLossError, IndexError):
                extent = self.extent(key, 0)
                return bool(extent.checksum or extent.codec)
        return True

    def extents(self, key: str) -> Sequence[Extent]:
        return _Extents(self, key, 0 if self._infos[key].unreadable else len(self._chunks[key]))

    def extent(self, key: str, number: int) -> Extent:
        if (key, number) not in self._found:
            self._locate([(key, number)])
        if isinstance(found := self._found[key, number], str):
            raise self._damage.error(key, Extent(*self._chunks[key][number][1][:3]), found)
        return found

    def boxes(self, key: str) -> Sequence[Box]:
        return [box for box, _ in self._chunks[key] if box is not None]

    def load(self, keys: Sequence[str], advance: Advance = unobserved) -> list[Array]:
        self._locate((key, number) for key in keys for number in range(len(self.extents(key))))
        return super().load(keys, advance)

    def fill(self, requests: Sequence[Request], advance: Advance = unobserved) -> None:
        self._locate(chunk for key, region, _ in requests for chunk in self._near(key, region))
        super().fill(requests, advance)

    def chunks_of(self, key: str, box: Box, max_elements: int) -> Iterator[Chunk]:
        self._locate(self._near(key, region_of(box)))
        return super().chunks_of(key, box, max_elements)

    def _contents(self, keys: Iterable[str]) -> Iterator[tuple[str, Extent]]:
        """The chunks' whole zips, whose places are known without a read."""
        return ((key, Extent(*piece[:3])) for key in keys for _, piece in self._chunks[key])

    def _near(self, key: str, region: Region) -> Iterable[tuple[str, int]]:
        info = self._readable(key)
        if not info.slices:
            return [(key, 0)] * len(self._chunks[key])
        return ((key, number) for number in self._tiling(key, info).index.near(region))

    def _locate(self, chunks: Iterable[tuple[str, int]]) -> None:
        """Find many chunks at once, so that neighbours share a request and the rest overlap."""
        wanted = sorted(
            (self._chunks[key][number][1], key, number)
            for key, number in chunks
            if (key, number) not in self._found
        )
        if not wanted:
            return

        def examine(position: int, read: Read) -> Extent | str:
            piece, key, number = wanted[position]
            try:
                return self._extent_of(key, self._chunks[key][number][0], piece, read)
            except Error:
                raise
            except ValueError as cause:
                return f"is damaged: {cause}"

        heads = [(*piece[:2], min(piece.length, _HEAD_BYTES)) for piece, _, _ in wanted]
        found = examine_heads(self.files, heads, examine)
        self.files.confirm()  # the next save's chunks would match their own CRCs just as well
        self._found.update(zip((chunk[1:] for chunk in wanted), found, strict=True))

    def _extent_of(self, key: str, box: Box | None, piece: Piece, read: Read) -> Extent:
        """Raises ValueError."""
        assert box is not None
        whole = self._infos[key]
        info = TensorInfo(whole.dtype, piece.stretch.stored if piece.stretch else box.shape)
        place = box if whole.slices else None
        if piece.length == info.nbytes and not piece.transforms:  # a zip is always longer
            return self._embedded.extent(self._names[key], box, info, piece)._replace(box=place)
        if piece.transforms:
            decode = partial(_decoded, info, self.verify)
            return Extent(*piece[:3], place, codec=Decoded(decode))
        form = info.dtype.name, info.shape, piece.length
        if (extent := self._like_the_last(form, piece, read)) is None:
            within = reader_within(read, piece.offset, piece.length)
            tensor, at = _tensor_in(within, piece.length, info, self.verify)
            extent = tensor.extent(at, self.verify)
            if extent.checksum and extent.offset <= _HEAD_BYTES:
                self._forms[form] = within(0, extent.offset), extent
        if stretch := piece.stretch:
            if extent.strides and not in_c_order(info.shape, extent.strides):
                raise ValueError("a flattened chunk has gaps")
            extent = extent._replace(strides=stretch.strides, first=extent.first + stretch.first)
        return Extent(piece.file, piece.offset + extent.offset, extent.size, place, *extent[4:])

    def _like_the_last(self, form: tuple[Any, ...], piece: Piece, read: Read) -> Extent | None:
        if form not in self._forms:
            return None
        head, extent = self._forms[form]
        if read(piece.offset, len(head)) != head:
            return None
        after = read(piece.offset + extent.offset + extent.size, 8)
        if not after.startswith(_DESCRIPTOR):
            return None
        crc = int.from_bytes(after[len(_DESCRIPTOR) :], "little")
        return Extent(*extent[:5], Checksum(CRC32, (crc,)), *extent[6:])


class _Extents(Sequence[Extent]):
    """A tensor's extents, found on use, so a rank touches only the files of its own slice."""

    def __init__(self, source: ChunkedTensors, key: str, count: int) -> None:
        self._source, self._key, self._count = source, key, count

    def __len__(self) -> int:
        return self._count

    @overload
    def __getitem__(self, number: int) -> Extent: ...
    @overload
    def __getitem__(self, number: slice) -> list[Extent]: ...
    def __getitem__(self, number: int | slice) -> Extent | list[Extent]:
        chosen = range(self._count)[number]
        if isinstance(chosen, range):
            return [self[each] for each in chosen]
        return self._source.extent(self._key, chosen)


def _listed(entry: Entry) -> TensorInfo:
    info, boxes = entry.info, tuple(box for box in entry.pieces if box is not None)
    assert info is not None
    for piece in entry.pieces.values():
        if piece.transforms and (piece.transforms != (ZSTD,) or piece.stretch):
            return replace(info, unreadable=f"it needs the extensions {piece.transforms}"[:200])
    is_whole = len(boxes) == 1 and boxes[0].shape == info.shape
    return info if is_whole else replace(info, slices=boxes)


def _tensor_in(read: Read, size: int, info: TensorInfo, verify: bool) -> tuple[StoredTensor, Place]:
    tensor = archive_in(read, size, verify, _HEAD_BYTES)
    if type(tensor) is not StoredTensor or tensor.info != info:
        raise ValueError(f"a chunk does not hold the {info.dtype} {info.shape} that is listed")
    assert tensor.storage is not None
    assert tensor.storage.place is not None
    return tensor, tensor.storage.place


def _decoded(info: TensorInfo, verify: bool, stored: bytes) -> Array:
    data = decompressed(stored, 2 * info.nbytes + (1 << 20))
    tensor, place = _tensor_in(reader_in(data), len(data), info, verify)
    stream = MemberStream(place.member, reader_in(data), place.offset, verify and place.has_crc)
    storage, itemsize = stream.read(place.member.size), info.dtype.itemsize
    stream.finish()
    strides = [stride * itemsize for stride in tensor.strides]
    array = np.ndarray(
        info.shape, info.dtype.dtype, storage, tensor.first * itemsize, strides
    ).copy()
    as_seen(array, tensor, place.big_endian)
    return array
