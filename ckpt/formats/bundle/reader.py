"""A tensor bundle as a `Source`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress

import numpy as np

from ckpt.core.dtypes import Array
from ckpt.core.geometry import index_of, whole_region
from ckpt.core.source import Advance, Request, Source, SourceInfo, TensorInfo, unobserved
from ckpt.core.tree import Tree
from ckpt.errors import DataLossError
from ckpt.formats.bundle.file_names import index_file, shard_file, shard_files
from ckpt.formats.bundle.index_reader import Index
from ckpt.formats.bundle.strings import ByteOrder, decode_objects
from ckpt.fs.location import Location
from ckpt.storage.extent_reader import MISMATCH, RawSource
from ckpt.storage.options import ReadOptions
from ckpt.storage.read_plan import Job, Piece
from ckpt.storage.small_reads import SMALL_BYTES, load_small
from ckpt.storage.versioned_files import FilePool, VersionedFile

_MANY = 64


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


class Bundle(RawSource):
    """Raises `PathNotFoundError` if there is no `prefix.index`."""

    def __init__(
        self,
        prefix: Location,
        verify: bool = True,
        salvage: bool = False,
        index: VersionedFile | None = None,
    ) -> None:
        file = index.file if index else index_file(prefix).open()
        try:
            self.index = Index(file, salvage=salvage)
        except BaseException:
            file.close()
            raise
        header = self.index.header
        locate = partial(shard_file, prefix, count=header.num_shards)
        super().__init__(FilePool(file, self.index.table.version, locate), verify)
        self.big_endian, tree = header.big_endian, Tree.from_json(header.structure)
        faults = self.index.faults
        self.about = SourceInfo(str(prefix), "bundle", header.metadata, tree, verify, faults)

    def infos(self) -> Mapping[str, TensorInfo]:
        return self.index.infos()

    def info(self, key: str) -> TensorInfo | None:
        return self.index.info(key)

    def pieces(self, key: str) -> Sequence[Piece]:
        return self.index.pieces(key)

    def order(self) -> list[str]:
        keys = list(self.infos())
        rows = self.index.rows(keys)
        # An empty tensor has the offset of the one that was written after it.
        order = np.lexsort((rows[:, 2] != 0, rows[:, 1], rows[:, 0]))
        return [keys[row] for row in order.tolist()]

    def load(self, keys: Sequence[str], advance: Advance = unobserved) -> list[Array]:
        if (found := self._small(keys)) is None:
            return super().load(keys, advance)
        rows, small = found
        if small.all():
            return load_small(self, keys, rows, advance)
        smalls = iter(load_small(self, list(compress(keys, small)), rows[small], advance))
        others = iter(super().load(list(compress(keys, ~small)), advance))
        return [next(smalls if is_small else others) for is_small in small.tolist()]

    def fill(self, requests: Sequence[Request], advance: Advance = unobserved) -> None:
        requests = self._fill_small(requests, advance)
        super().fill([request for request in requests if request.out.dtype != object], advance)
        if jobs := self.jobs(request for request in requests if request.out.dtype == object):
            self._fill_objects(jobs, advance)

    def _small(self, keys: Sequence[str]) -> tuple[Array, Array] | None:
        """The keys' rows and which of them are small, if reading those apart will pay."""
        if len(keys) < _MANY or self.big_endian:
            return None
        rows = self.index.rows(keys)
        small = (rows[:, 2] > 0) & (rows[:, 2] <= SMALL_BYTES)
        # With fewer, the others' reads take them in on their way.
        return (rows, small) if small.mean() >= 0.9 else None

    def _fill_small(self, requests: Sequence[Request], advance: Advance) -> Sequence[Request]:
        """Serve the requests for whole small tensors in bulk, and return the rest."""
        keys = [request.key for request in requests]
        if (found := self._small(keys)) is None:
            return requests
        (rows, small), infos = found, self.infos()
        small &= [region == whole_region(infos[key].shape) for key, region, _ in requests]
        if outs := [request.out for request in compress(requests, small)]:
            load_small(self, list(compress(keys, small)), rows[small], advance, outs)
        return list(compress(requests, ~small))

    def _fill_objects(self, jobs: list[Job], advance: Advance) -> None:
        """Fetch the pieces as bytes. Their checksums are not those of the bytes, so come later."""
        self.check(list({job.key for job in jobs}))
        buffers = [np.empty(job.piece.size, np.uint8) for job in jobs]
        self.fetch(
            [
                Job(key, piece._replace(crc=None), (piece.size,), [((range(piece.size),), buffer)])
                for (key, piece, _, _), buffer in zip(jobs, buffers, strict=True)
            ],
            advance,
        )
        order: ByteOrder = "big" if self.big_endian else "little"
        for key, piece, shape, targets in reversed(jobs):
            data, dtype = buffers.pop().tobytes(), self._info(key).dtype
            try:
                values, crc = decode_objects(data, dtype, shape, order)
            except ValueError as error:
                raise self.damage.error(key, piece, f"is damaged: {error}") from None
            if self.verify and crc != piece.crc:
                raise self.damage.error(key, piece, MISMATCH)
            for region, out in targets:
                out[...] = values[index_of(region)]
