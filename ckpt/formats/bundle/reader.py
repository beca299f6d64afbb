"""A tensor bundle as a `Source`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ckpt.core.dtypes import Array, DType
from ckpt.core.geometry import Box, Shape, whole
from ckpt.core.source import Source, SourceInfo, TensorInfo
from ckpt.core.tree.value import Tree
from ckpt.errors import DataLossError
from ckpt.formats.bundle.entries import Piece, Stored
from ckpt.formats.bundle.file_names import index_file, shard_file, shard_files
from ckpt.formats.bundle.index_reader import Index
from ckpt.formats.bundle.strings import ByteOrder, decode_objects
from ckpt.fs.location import Location
from ckpt.storage.options import ReadOptions
from ckpt.storage.reading.checksums import MASKED_CRC32C, MISMATCH
from ckpt.storage.reading.extent_reader import ExtentSource
from ckpt.storage.reading.extents import Columns, Decoded, Extent
from ckpt.storage.versioned_files import FileSet, VersionedFile


def open_bundle(index: VersionedFile, options: ReadOptions) -> Source:
    return Bundle(_prefix(index.location), options.verify, options.salvage, index)


def bundle_files(index: VersionedFile) -> list[Location]:
    return shard_files(_prefix(index.location), Index(index.file).header.num_shards)


def _prefix(index: Location) -> Location:
    if not index.name.endswith(".index"):
        raise DataLossError(
            f"{index} is the index of a bundle under another name; "
            "name it PREFIX.index, after its PREFIX.data-... files"
        )
    return replace(index, path=index.path.removesuffix(".index"))


class Bundle(ExtentSource):
    """Raises `PathNotFoundError` if there is no `prefix.index`."""

    def __init__(
        self,
        prefix: Location,
        verify: bool = True,
        salvage: bool = False,
        index: VersionedFile | None = None,
    ) -> None:
        index = index or VersionedFile(index_file(prefix))
        try:
            self.index = Index(index.file, salvage=salvage)
            header = self.index.header
            files = FileSet(index, partial(shard_file, prefix, count=header.num_shards))
        except BaseException:
            index.close()
            raise
        tree = Tree.from_json(header.structure)
        about = SourceInfo(str(prefix), "bundle", header.metadata, tree, verify, self.index.faults)
        super().__init__(about, files, verify=verify)
        self.prefix = prefix
        self._big_endian = header.big_endian
        #: The extents that cost something to work out.
        self._known: dict[str, list[Extent]] = {}

    def infos(self) -> Mapping[str, TensorInfo]:
        return self.index.infos()

    def info(self, key: str) -> TensorInfo | None:
        return self.index.info(key)

    def ties(self) -> Mapping[str, str]:
        return self.index.ties()

    def pieces(self, key: str) -> Sequence[Piece]:
        return self.index.pieces(key)

    def extents(self, key: str) -> Sequence[Extent]:
        if (known := self._known.get(key)) is not None:
            return known
        entry = self.index.entry(key)
        assert entry is not None
        info, piece, _, sums = entry
        if piece and not sums.block_bytes:
            return [self._extent(info, Stored(piece, sums), None)]
        boxes = info.slices or [None]
        self._known[key] = list(map(partial(self._extent, info), self.index.stored(key), boxes))
        return self._known[key]

    def boxes(self, key: str) -> Sequence[Box]:
        info = self._readable(key)
        return info.slices or [whole(info.shape)]

    def columns(self, keys: Sequence[str]) -> Columns:
        if self._big_endian:
            return Columns(np.full((len(keys), 4), -1))
        return Columns(self.index.rows(keys), MASKED_CRC32C)

    def order(self) -> list[str]:
        keys = list(self.infos())
        rows = self.index.rows(keys)
        # An empty tensor has the offset of the one that was written after it.
        order = np.lexsort((rows[:, 2] != 0, rows[:, 1], rows[:, 0]))
        return [keys[row] for row in order.tolist()]

    def _extent(self, info: TensorInfo, stored: Stored, box: Box | None) -> Extent:
        (file, offset, size, crc), sums = stored
        if info.dtype.is_numeric:
            checksum = sums.checksum(size, crc)
            return Extent(file, offset, size, box, None, checksum, None, self._big_endian)
        shape = box.shape if box else info.shape
        order: ByteOrder = "big" if self._big_endian else "little"
        decode = partial(_decode, info.dtype, shape, order, crc if self.verify else None)
        return Extent(file, offset, size, box, codec=Decoded(decode))


def _decode(dtype: DType, shape: Shape, order: ByteOrder, crc: int | None, data: bytes) -> Array:
    """The checksum of strings and variants is not that of their bytes as they are stored."""
    values, found = decode_objects(data, dtype, shape, order)
    if crc not in (None, found):
        raise ValueError(f"it {MISMATCH}")
    return values
