"""Writing an HDF5 file from front to back, so that any store can take it without a spool.

h5py lays out the whole file in memory, with zeros for the HDF5 chunks, and says where it put each.
The zeros take no memory. These holes are filled on the way out:

    superblock | every group and dataset header | for each tensor: (chunk, checksum)... | trailer

Tensors are cut into HDF5 chunks because only those can have HDF5's checksums.
"""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5d, h5f, h5fd, h5p, h5s, h5t

from ckpt.core.crc32c import crc32c
from ckpt.core.dtypes import Array, bytes_of
from ckpt.core.geometry import Shape, runs
from ckpt.core.source import Chunk, Source, stream
from ckpt.formats.hdf5 import dtype_codes, fletcher32, trailer
from ckpt.formats.hdf5.session import LIBRARY
from ckpt.fs.location import Location
from ckpt.storage.commit.single_file import new_file, prepare
from ckpt.storage.options import SaveOptions
from ckpt.threads import ahead

_CHUNK_BYTES = 1 << 20
#: How many HDF5 chunks a second core checksums while they are written.
_BATCH = 12
_PAGE_BYTES = 4 << 10
_ZEROS = bytes(_CHUNK_BYTES + fletcher32.SIZE)

Pieces = Generator[bytes | memoryview, None, None]


class _Hole(NamedTuple):
    offset: int
    #: The bytes of the HDF5 chunk, and how many are values. The rest lie past the tensor's edge.
    size: int
    used: int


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

    image = _Image()
    with LIBRARY, _create(image) as file:
        layout = _Layout(file)
        late = {}
        for key, path in paths.items():
            if form := layout.add(path, source, key, values.pop(key, None)):
                late[key] = form
        annotate(file)
        front_size = file.id.get_filesize()
        holes = {key: layout.reserve(paths[key], *form) for key, form in late.items()}

    def pieces() -> Pieces:
        filler = _Filler(image, front_size)
        for key, _, chunks in stream(source, holes):
            yield from filler.fill(holes[key], chunks)
        yield from filler.copy_image(image.size)
        if with_trailer:
            yield trailer.encode(filler.entries)

    return image.size, pieces()


def _create(image: _Image) -> h5py.File:
    """Through the low level, where the root group can be told not to record the time."""
    creation, access = h5p.create(h5p.FILE_CREATE), h5p.create(h5p.FILE_ACCESS)
    creation.set_obj_track_times(False)
    access.set_libver_bounds(h5f.LIBVER_V110, h5f.LIBVER_V110)
    access.set_fileobj_driver(h5fd.fileobj_driver, image)
    return h5py.File(h5f.create(b"image", h5f.ACC_TRUNC, creation, access))


def _chunk_shape(shape: Shape, itemsize: int) -> Shape:
    """A run in C order. HDF5 pads its last chunk to full size, so the axis is cut evenly."""
    cell = next(runs(shape, _CHUNK_BYTES // itemsize)).shape
    return tuple(-(-full // -(-full // size)) for full, size in zip(shape, cell, strict=True))


class _Layout:
    """Creates datasets through h5py's low level, which is several times quicker."""

    def __init__(self, file: h5py.File) -> None:
        self._file = file
        self._links = h5p.create(h5p.LINK_CREATE)
        self._links.set_create_intermediate_group(True)
        self._links.set_char_encoding(h5t.CSET_UTF8)

    def add(
        self, path: str, source: Source, key: str, values: Array | None
    ) -> tuple[Shape, int] | None:
        """Create a dataset. If it has holes to be filled, give its shape and item size."""
        info = source.infos()[key]
        if info.dtype.is_numeric:
            stored, label = dtype_codes.stored_as(info.dtype)
            shape, attributes = info.shape, {dtype_codes.DTYPE: np.bytes_(label)} if label else {}
            values = None if values is None else np.array(values, info.dtype.dtype).view(stored)
        else:
            assert values is not None
            values, attributes = dtype_codes.store_objects(values, info.dtype)
            shape, stored = values.shape, values.dtype

        properties = h5p.create(h5p.DATASET_CREATE)
        properties.set_obj_track_times(False)
        if not shape:
            properties.set_layout(h5d.COMPACT)
        elif math.prod(shape):
            properties.set_chunk(_chunk_shape(shape, stored.itemsize))
            properties.set_fletcher32()
        kind, space = h5t.py_create(stored, logical=True), h5s.create_simple(shape)
        handle = h5d.create(self._file.id, path.encode(), kind, space, properties, self._links)
        for name, value in attributes.items():
            h5py.Dataset(handle).attrs[name] = value
        if not math.prod(shape):
            return None
        if values is None:
            return shape, stored.itemsize
        handle.write(h5s.ALL, h5s.ALL, values, kind)
        return None

    def reserve(self, path: str, shape: Shape, itemsize: int) -> list[_Hole]:
        """Have HDF5 give each of its chunks a place. They are returned in C order."""
        handle = h5d.open(self._file.id, path.encode())
        chunk = _chunk_shape(shape, itemsize)
        size = math.prod(chunk) * itemsize
        zeros = memoryview(_ZEROS)[: size + fletcher32.SIZE]
        starts = list(itertools.product(*map(range, itertools.repeat(0), shape, chunk)))
        for start in starts:
            handle.write_direct_chunk(start, zeros)
        offsets = {stored.chunk_offset: stored.byte_offset for stored in _stored_chunks(handle)}
        holes = []
        for start in starts:
            used = (
                min(step, full - at) for at, step, full in zip(start, chunk, shape, strict=True)
            )
            holes.append(_Hole(offsets[start], size, math.prod(used) * itemsize))
        return holes


def _stored_chunks(handle: h5d.DatasetID) -> list[Any]:
    if not hasattr(handle, "chunk_iter"):  # before HDF5 1.12.3; each call searches from the start
        return [handle.get_chunk_info(number) for number in range(handle.get_num_chunks())]
    stored: list[Any] = []
    handle.chunk_iter(stored.append)
    return stored


class _Image:
    """A sparse file in memory, for h5py to write. Zeros added to its end are not kept."""

    def __init__(self) -> None:
        self.size = 0
        self._at = 0
        self._pages: dict[int, bytearray] = {}

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (self.size if whence == os.SEEK_END else 0)
        return self._at

    def tell(self) -> int:
        return self._at

    def truncate(self, size: int) -> None:
        self.size = size

    def flush(self) -> None:
        return

    def write(self, buffer: Any) -> int:
        data = memoryview(buffer).cast("B")
        if self._at < self.size or not _ZEROS.startswith(data):
            for number, within, done, count in _spans(self._at, len(data)):
                if number not in self._pages:
                    self._pages[number] = bytearray(_PAGE_BYTES)
                self._pages[number][within : within + count] = data[done : done + count]
        self._at += len(data)
        self.size = max(self.size, self._at)
        return len(data)

    def read(self, size: int) -> bytes:
        data = bytearray(size)
        for number, within, done, count in _spans(self._at, size):
            if page := self._pages.get(number):
                data[done : done + count] = page[within : within + count]
        self._at += size
        return bytes(data)


def _spans(offset: int, size: int) -> Iterator[tuple[int, int, int, int]]:
    """Each page's share of a range: (page number, offset in page, offset in range, size)."""
    done = 0
    while done < size:
        number, within = divmod(offset + done, _PAGE_BYTES)
        count = min(size - done, _PAGE_BYTES - within)
        yield number, within, done, count
        done += count


def _contents(holes: list[_Hole], chunks: Iterable[Chunk]) -> Iterator[memoryview]:
    """The bytes for each hole of a tensor."""
    values = (bytes_of(array) for _, array in chunks)
    rest = memoryview(b"")
    for hole in holes:
        data, rest = rest[: hole.used], rest[hole.used :]
        while len(data) < hole.used:
            more, missing = next(values), hole.used - len(data)
            data = memoryview(b"".join([data, more[:missing]])) if data else more[:missing]
            rest = more[missing:]
        yield data if hole.used == hole.size else memoryview(bytes(data).ljust(hole.size, b"\0"))
    for _ in values:  # the source's own checksum fails only when it is asked for more
        raise AssertionError("the source gave more than the tensor holds")


def _checksums(data: memoryview) -> tuple[bytes, int]:
    """A chunk's Fletcher-32, and the CRC of both."""
    fletcher = fletcher32.checksum(data)
    return fletcher, crc32c(fletcher, crc32c(data))


class _Filler:
    """Gives the image's bytes, with the tensors' values in its holes."""

    def __init__(self, image: _Image, front_size: int) -> None:
        self._image, self._front_size = image, front_size
        self._given = 0
        self.entries: list[trailer.Entry] = []

    def fill(self, holes: list[_Hole], chunks: Iterable[Chunk]) -> Pieces:
        contents, places = _contents(holes, chunks), iter(holes)
        while batch := list(itertools.islice(contents, _BATCH)):
            with ahead(_checksums, batch, _BATCH) as checksums:
                for data in batch:
                    yield from self.copy_image(offset := next(places).offset)
                    yield data
                    fletcher, crc = next(checksums)
                    yield fletcher
                    self._given += len(data) + len(fletcher)
                    self.entries.append(trailer.Entry(offset, self._given - offset, crc, True))

    def copy_image(self, end: int) -> Pieces:
        assert end >= self._given, "HDF5 placed chunks out of order"
        while (offset := self._given) < end:
            self._image.seek(offset)
            yield (data := self._image.read(min(end - offset, _CHUNK_BYTES)))
            self._given += len(data)
            if front := data[: max(0, self._front_size - offset)]:
                self.entries.append(trailer.Entry(offset, len(front), crc32c(front), False))
