"""An HDF5 file as a `Source`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing

import h5py
import numpy as np

from ckpt.core.dtypes import Array
from ckpt.core.geometry import (
    Region,
    Shape,
    index_of,
    region_of,
    runs,
    shape_of,
    whole_region,
)
from ckpt.core.source import Advance, Chunk, Request, Source, SourceInfo, TensorInfo, unobserved
from ckpt.core.tree import Tree
from ckpt.errors import DataLossError, UnimplementedError
from ckpt.formats.hdf5 import blocks, dtype_codes
from ckpt.formats.hdf5.listing import Dataset, list_file
from ckpt.formats.hdf5.session import Session, Window


class Hdf5Source(Source):
    """h5py lists the file and decodes what is compressed. Plain bytes are read without it."""

    def __init__(self, window: Window, verify: bool) -> None:
        self._window, self._verify = window, verify
        with (
            window.snapshot.reading(),
            closing(Session(window)) as session,
            session.calling("its list of datasets"),
        ):
            self._datasets, manifest = list_file(session.file, window.name)
        tree = Tree.from_json(manifest.structure)
        checksummed = verify and all(dataset.checksummed for dataset in self._datasets.values())
        self.about = SourceInfo(window.name, "hdf5", manifest.metadata, tree, checksummed)
        self._infos = {key: dataset.info for key, dataset in self._datasets.items()}
        #: Where each chunk of a dataset is, or None if only h5py can read it.
        self._offsets: dict[str, Mapping[Shape, int] | None] = {
            key: dataset.offsets for key, dataset in self._datasets.items() if dataset.offsets
        }

    def infos(self) -> Mapping[str, TensorInfo]:
        return self._infos

    def check(self, keys: Sequence[str]) -> None:
        for key in keys:
            dataset = self._datasets[key]
            if dataset.refusal:
                raise UnimplementedError(f"{self.name}: cannot read {key!r}: {dataset.refusal}")
            if dataset.offset is not None:
                end = dataset.offset + math.prod(dataset.shape) * dataset.stored.itemsize
                if end > self._window.size:
                    raise blocks.cut_short(self._window, key, end)

    def fill(self, requests: Sequence[Request], advance: Advance = unobserved) -> None:
        self.check([request.key for request in requests])
        requests = [request for request in requests if request.out.size]
        stored = [self._as_stored(request) for request in requests]
        with self._window.snapshot.reading():
            self._read(stored, advance)
        for request, raw in zip(requests, stored, strict=True):
            self._finish(request, raw.out)

    def chunks(self, key: str, max_elements: int) -> Iterator[Chunk]:
        dataset = self._datasets[key]
        if _lies_in_order(dataset) or not dataset.info.dtype.is_numeric:
            yield from super().chunks(key, max_elements)
            return
        self.check([key])
        # One handle for the whole pass, since it holds the cache of decoded chunks.
        with self._window.snapshot.reading(), closing(Session(self._window)) as session:
            with session.calling(repr(key)):
                handle = session.file[dataset.path]
            for box in runs(dataset.shape, max_elements):
                request = self.allocate(key, region_of(box))
                raw = self._as_stored(request)
                with self._window.snapshot.reading(), session.calling(repr(key)):
                    _decode(handle, raw.region, raw.out)
                self._finish(request, raw.out)
                yield box.start, request.out

    def map(self, key: str) -> Array | None:
        dataset = self._datasets[key]
        info, stored = dataset.info, dataset.stored
        if dataset.offset is None or not info.dtype.is_numeric or not stored.isnative:
            return None
        self.check([key])
        with self._window.snapshot.reading():
            pages = self._window.file.map()
        if pages is None:
            return None
        data = pages[self._window.start + dataset.offset :][: info.nbytes]
        array = np.frombuffer(data, np.uint8).view(info.dtype.dtype).reshape(info.shape)
        return array if array.flags.aligned else None

    def close(self) -> None:
        self._window.snapshot.close()

    def _as_stored(self, request: Request) -> Request:
        """The same request in the dataset's own type. For numbers it shares `out`'s memory."""
        key, region, out = request
        dataset = self._datasets[key]
        if dataset.info.dtype.is_numeric:
            return Request(key, region, out.view(dataset.stored))
        region = whole_region(dataset.shape) if dataset.packed else region
        try:
            return Request(key, region, np.empty(shape_of(region), dataset.stored))
        except MemoryError:
            raise self._damaged(key, f"its size of {dataset.info.nbytes} bytes is absurd") from None

    def _finish(self, request: Request, raw: Array) -> None:
        dataset = self._datasets[request.key]
        info = dataset.info
        if dataset.packed:
            try:
                values = dtype_codes.unpack(raw, info.dtype, info.shape)
            except ValueError as error:
                raise self._damaged(request.key, str(error)) from None
            request.out[...] = values[index_of(request.region)]
        elif not info.dtype.is_numeric:
            request.out[...] = raw.astype(object)
        elif not dataset.stored.isnative:
            raw.byteswap(inplace=True)

    def _damaged(self, key: str, cause: str) -> DataLossError:
        return DataLossError(f"{self.name}: {key!r} is damaged: {cause}; restore it from a copy")

    def _read(self, requests: Sequence[Request], advance: Advance) -> None:
        unplaced = [request for request in requests if not self._placed(request.key)]
        if unplaced:
            with closing(Session(self._window)) as session:
                for key, region, out in unplaced:
                    dataset = self._datasets[key]
                    with session.calling(repr(key)):
                        handle = h5py.h5d.open(session.file.id, dataset.path)
                        if dataset.chunk and key not in self._offsets:
                            self._offsets[key] = blocks.chunk_offsets(
                                handle, dataset.shape, dataset.chunk, out.itemsize
                            )
                        if not self._placed(key):
                            _decode(h5py.Dataset(handle), region, out)
                    if not self._placed(key):
                        advance(out.nbytes)
        reads = [read for request in requests for read in self._plan(request)]
        blocks.carry_out(self._window, reads, advance)

    def _placed(self, key: str) -> bool:
        """Whether it is known where the dataset's bytes are."""
        return self._datasets[key].offset is not None or self._offsets.get(key) is not None

    def _plan(self, request: Request) -> Iterator[blocks.Read]:
        dataset = self._datasets[request.key]
        if dataset.offset is not None:
            most = max(self._window.capabilities.read_bytes, 1 << 20)
            yield from blocks.contiguous_reads(request, dataset.shape, dataset.offset, most)
        elif dataset.chunk and (offsets := self._offsets[request.key]):
            yield from blocks.chunked_reads(request, dataset.chunk, offsets, self._verify)


def _lies_in_order(dataset: Dataset) -> bool:
    """Whether its bytes are plain and in C order, so that a pass needs no cache of chunks."""
    if dataset.chunk is None:
        return dataset.offset is not None
    return dataset.chunk == next(runs(dataset.shape, math.prod(dataset.chunk))).shape


def _decode(dataset: h5py.Dataset, region: Region, out: Array) -> None:
    if not out.size:
        return
    index = index_of(region)
    if out.flags.c_contiguous and out.ndim and out.dtype.kind != "O":
        dataset.read_direct(out, index[:-1])
    else:
        out[...] = dataset[index]
