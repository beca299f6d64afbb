"""Writing an HDF5 file from front to back, so that any store can take it without a spool.

h5py lays out the whole file in memory, with zeros for the HDF5 chunks, and says where it put each.
The zeros take no memory. These holes are filled on the way out:

    superblock | every group and dataset header | for each tensor: (chunk, checksum)... | trailer

Tensors are cut into HDF5 chunks because only those can have HDF5's checksums.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from functools import lru_cache
from operator import sub
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5d, h5f, h5fd, h5p, h5s, h5t

from ckpt.core.crc32c import crc32c
from ckpt.core.dtypes import Array, bytes_of
from ckpt.core.geometry import Shape, runs
from ckpt.core.source import Chunk, Source, TensorInfo, stream
from ckpt.formats.hdf5 import dtype_codes, fletcher32, trailer
from ckpt.formats.hdf5.image import CHUNK_BYTES, ZEROS, Image
from ckpt.formats.hdf5.session import LIBRARY
from ckpt.fs.location import Location
from ckpt.storage.commit.single_file import new_file, prepare
from ckpt.storage.options import SaveOptions
from ckpt.threads import one_ahead

#: A second core copies and checksums so much while as much is written.
_BATCH_BYTES = 4 << 20
#: Too little for `stream` to read ahead, since the batches already overlap reading and writing.
_READ_BYTES = 8 << 20
#: HDF5's cache of headers. Each is needed twice, and one that has left is parsed again.
_HEADERS_BYTES = 4 << 20

Pieces = Generator[bytes | memoryview, None, None]
#: Bytes of the file, and whether they are an HDF5 chunk. A span is a part's place in its batch.
_Part = tuple[memoryview, bool]
_Span = tuple[int, int, bool]


class _Cut(NamedTuple):
    """A dataset's HDF5 chunks, in C order."""

    shape: Shape
    size: int
    starts: list[Shape]
    #: How many bytes of each are values. The rest lie past the tensor's edge.
    used: list[int]


def write_file(
    source: Source,
    paths: Mapping[str, str],
    annotate: Callable[[h5py.File], object],
    target: Location,
    options: SaveOptions,
) -> None:
    """Write each key of `paths` as a dataset. `annotate` may add attributes, groups and links."""
    prepare(target, options)
    size, pieces = encode(source, paths, annotate, with_trailer=True)
    with new_file(target, options, size) as output, closing(pieces):
        for piece in pieces:
            output.write(piece)


def encode(
    source: Source,
    paths: Mapping[str, str],
    annotate: Callable[[h5py.File], object],
    *,
    with_trailer: bool,
) -> tuple[int, Pieces]:
    """The file's size without a trailer, and its bytes. The tensors are read as those are taken."""
    infos = source.infos()
    # The layout depends on the values of strings, and a scalar is part of its header.
    early = [key for key in paths if not (infos[key].dtype.is_numeric and infos[key].shape)]
    values = dict(zip(early, source.borrow(early), strict=True))

    image = Image()
    with LIBRARY, _create(image) as file:
        layout = _Layout(file)
        cuts = {}
        for key, path in paths.items():
            if cut := layout.add(path, infos[key], values.pop(key, None)):
                cuts[key] = cut
        annotate(file)
        front_size = file.id.get_filesize()
        offsets = {key: layout.reserve(paths[key], cut) for key, cut in cuts.items()}

    def parts() -> Iterator[_Part]:
        given = 0
        for key, _, chunks in stream(source, cuts, _READ_BYTES):
            for data, offset in zip(_contents(cuts[key], chunks), offsets[key], strict=True):
                if offset != given:
                    yield from _between(image, given, offset)
                yield data, True
                given = offset + len(data) + fletcher32.SIZE
        yield from _between(image, given, image.size)

    def pieces() -> Pieces:
        entries, offset = [], 0
        for batch, spans in one_ahead(_batches(parts(), image.size)):
            for start, stop, is_chunk in spans if with_trailer else ():
                data = batch[start:stop]
                if data := data if is_chunk else data[: max(0, front_size - offset - start)]:
                    entries.append(trailer.Entry(offset + start, len(data), crc32c(data), is_chunk))
            offset += len(batch)
            yield batch
        if with_trailer:
            yield trailer.encode(entries)

    return image.size, pieces()


def _create(image: Image) -> h5py.File:
    """Through the low level, where the root group can be told not to record the time."""
    creation, access = h5p.create(h5p.FILE_CREATE), h5p.create(h5p.FILE_ACCESS)
    creation.set_obj_track_times(False)
    access.set_libver_bounds(h5f.LIBVER_V110, h5f.LIBVER_V110)
    cache = access.get_mdc_config()
    cache.set_initial_size, cache.initial_size = True, _HEADERS_BYTES
    cache.min_size = _HEADERS_BYTES
    access.set_mdc_config(cache)
    access.set_fileobj_driver(h5fd.fileobj_driver, image)
    return h5py.File(h5f.create(b"image", h5f.ACC_TRUNC, creation, access))


def _cut(shape: Shape, itemsize: int) -> _Cut:
    """Runs in C order. HDF5 pads its last chunk to full size, so the axis is cut evenly."""
    cell = next(runs(shape, CHUNK_BYTES // itemsize)).shape
    chunk = tuple(-(-full // -(-full // size)) for full, size in zip(shape, cell, strict=True))
    starts = list(itertools.product(*map(range, itertools.repeat(0), shape, chunk)))
    used = [math.prod(map(min, chunk, map(sub, shape, start))) * itemsize for start in starts]
    return _Cut(chunk, math.prod(chunk) * itemsize, starts, used)


def _form(stored: np.dtype[Any], shape: Shape) -> tuple[_Cut | None, Any, Any, Any]:
    """The chunks of such a dataset, if it has any, and HDF5's type, space and properties."""
    cut, properties = None, h5p.create(h5p.DATASET_CREATE)
    properties.set_obj_track_times(False)
    if not shape:
        properties.set_layout(h5d.COMPACT)
    elif math.prod(shape):
        cut = _cut(shape, stored.itemsize)
        properties.set_chunk(cut.shape)
        properties.set_fletcher32()
    return cut, h5t.py_create(stored, logical=True), h5s.create_simple(shape), properties


class _Layout:
    """Creates datasets through h5py's low level, which is several times quicker."""

    def __init__(self, file: h5py.File) -> None:
        self._file = file.id
        self._links = h5p.create(h5p.LINK_CREATE)
        self._links.set_create_intermediate_group(True)
        self._links.set_char_encoding(h5t.CSET_UTF8)
        self._numeric_form = lru_cache(maxsize=256)(_form)  # models repeat a few shapes

    def add(self, path: str, info: TensorInfo, values: Array | None) -> _Cut | None:
        """Create a dataset. If it has holes to be filled, give their cut."""
        if info.dtype.is_numeric:
            stored, label = dtype_codes.stored_as(info.dtype)
            attributes = {dtype_codes.DTYPE: np.bytes_(label)} if label else {}
            values = None if values is None else np.array(values, info.dtype.dtype).view(stored)
            cut, kind, *rest = self._numeric_form(stored, info.shape)
        else:
            assert values is not None
            values, attributes = dtype_codes.store_objects(values, info.dtype)
            cut, kind, *rest = _form(values.dtype, values.shape)

        handle = h5d.create(self._file, path.encode(), kind, *rest, self._links)
        for name, value in attributes.items():
            h5py.Dataset(handle).attrs[name] = value
        if values is None:
            return cut
        if values.size:
            handle.write(h5s.ALL, h5s.ALL, values, kind)
        return None

    def reserve(self, path: str, cut: _Cut) -> list[int]:
        """Have HDF5 give each of its chunks a place, and return their offsets."""
        handle = h5d.open(self._file, path.encode())
        zeros = memoryview(ZEROS)[: cut.size + fletcher32.SIZE]
        for start in cut.starts:
            handle.write_direct_chunk(start, zeros)
        offsets = {stored.chunk_offset: stored.byte_offset for stored in _stored_chunks(handle)}
        return list(map(offsets.__getitem__, cut.starts))


def _stored_chunks(handle: h5d.DatasetID) -> list[Any]:
    if not hasattr(handle, "chunk_iter"):  # before HDF5 1.12.3; each call searches from the start
        return [handle.get_chunk_info(number) for number in range(handle.get_num_chunks())]
    stored: list[Any] = []
    handle.chunk_iter(stored.append)
    return stored


def _contents(cut: _Cut, chunks: Iterable[Chunk]) -> Iterator[memoryview]:
    """The bytes for each hole of a tensor."""
    values = (bytes_of(array) for _, array in chunks)
    rest = memoryview(b"")
    for used in cut.used:
        data, rest = rest[:used], rest[used:]
        while len(data) < used:
            more, missing = next(values), used - len(data)
            data = memoryview(b"".join([data, more[:missing]])) if data else more[:missing]
            rest = more[missing:]
        yield data if used == cut.size else memoryview(bytes(data).ljust(cut.size, b"\0"))
    for _ in values:  # the source's own checksum fails only when it is asked for more
        raise AssertionError("the source gave more than the tensor holds")


def _between(image: Image, start: int, stop: int) -> Iterator[_Part]:
    assert stop >= start, "HDF5 placed chunks out of order"
    for offset in range(image.seek(start), stop, CHUNK_BYTES):
        yield memoryview(image.read(min(stop - offset, CHUNK_BYTES))), False


def _batches(parts: Iterator[_Part], left: int) -> Iterator[tuple[memoryview, list[_Span]]]:
    """The parts end to end, each chunk with its Fletcher-32. `left` is their size in all.

    What is summed is a copy, so the file loads even if another thread updates an array meanwhile.
    """
    while True:
        batch, spans, end = np.empty(min(left, _BATCH_BYTES + len(ZEROS)), np.uint8), [], 0
        for data, is_chunk in parts:
            start, end = end, end + len(data)
            batch[start:end] = data
            if is_chunk:
                batch.data[end : end + fletcher32.SIZE] = fletcher32.checksum(batch.data[start:end])
                end += fletcher32.SIZE
            spans.append((start, end, is_chunk))
            if end >= _BATCH_BYTES:
                break
        if not spans:
            return
        left -= end
        yield batch.data[:end], spans
