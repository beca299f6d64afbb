"""The one reader, through formats that are made up on the spot."""

import itertools
import os
import zlib
from dataclasses import replace

import numpy as np
import pytest

from ckpt import errors
from ckpt.core.crc32c import crc32c, mask
from ckpt.core.dtypes import as_dtype, bytes_of, unknown_dtype
from ckpt.core.geometry import Box, index_of, region_of, runs
from ckpt.core.source import Source, SourceInfo, TensorInfo
from ckpt.formats.hdf5.fletcher32 import FLETCHER32
from ckpt.formats.hdf5.fletcher32 import checksum as fletcher32
from ckpt.fs.backends.local import LocalFileSystem
from ckpt.fs.location import OpenFile
from ckpt.fs.resolving.resolve import resolve
from ckpt.storage.reading.checksums import CRC32, MASKED_CRC32C, Checksum
from ckpt.storage.reading.extent_reader import ExtentSource
from ckpt.storage.reading.extents import Decoded, Extent, Streamed
from ckpt.storage.versioned_files import FileSet, VersionedFile

VALUES = np.arange(7 * 11 * 5, dtype=np.float32).reshape(7, 11, 5)


class Inflating:
    def __init__(self, stored):
        self.stored, self.at, self.inflater = stored, 0, zlib.decompressobj()

    def take(self, size):
        data = b""
        while len(data) < size:
            if not (packed := self.inflater.unconsumed_tail):
                packed = self.stored.read(self.at, max(1, min(64, self.stored.size - self.at)))
                self.at += len(packed)
            data += self.inflater.decompress(packed, size - len(data))
        return data

    def read_into(self, out):
        bytes_of(out)[:] = self.take(out.nbytes)

    def skip(self, count):
        self.take(count * VALUES.itemsize)

    def finish(self):
        try:
            rest = self.stored.read(self.at, self.stored.size - self.at)
            self.inflater.decompress(self.inflater.unconsumed_tail + rest)
        except zlib.error as error:
            raise ValueError(error) from None


def blocks(data, size):
    values = tuple(mask(crc32c(data[at : at + size])) for at in range(0, len(data), size))
    return Checksum(MASKED_CRC32C, values, size)


def crc32(data, header=b""):
    return Checksum(CRC32, (zlib.crc32(header + data),), seed=zlib.crc32(header))


def tiles(store):
    padded = np.pad(VALUES, 4)[4:, 4:, 4:]
    for start in itertools.product(range(0, 7, 3), range(0, 11, 4), range(0, 5, 3)):
        box = Box(start, (3, 4, 3))
        data, fields = store(padded[index_of(region_of(box))].tobytes())
        yield data, {"box": box, **fields}


def view():
    storage = np.zeros((9, 13, 23), np.float32)
    part = storage[2:7, 1:8, 1::2].transpose(1, 2, 0)
    part[...] = VALUES
    data, strides = storage.tobytes(), tuple(stride // 4 for stride in part.strides)
    return [(data, {"strides": strides, "first": 2 * 13 * 23 + 24, "checksum": crc32(data)})]


PLAIN, FORTRAN = VALUES.tobytes(), VALUES.tobytes("F")
#: Each piece's bytes, and the rest of its extent.
LAYOUTS = {
    "plain": [(PLAIN, {})],
    "big-endian": [(VALUES.astype(">f4").tobytes(), {"big_endian": True})],
    "crc32c": [(PLAIN, {"checksum": Checksum(MASKED_CRC32C, (mask(crc32c(PLAIN)),))})],
    "crc32 after a header": [(PLAIN, {"checksum": crc32(PLAIN, b"header")})],
    "blocks": [(PLAIN, {"checksum": blocks(PLAIN, 101)})],
    "fortran": [(FORTRAN, {"strides": (1, 7, 77)})],
    "fortran in blocks": [(FORTRAN, {"strides": (1, 7, 77), "checksum": blocks(FORTRAN, 64)})],
    "view": view(),
    "tiles": list(tiles(lambda data: (data, {}))),
    "tiles with crc32": list(tiles(lambda data: (data, {"checksum": crc32(data)}))),
    "tiles with fletcher32": list(
        tiles(lambda data: (data + fletcher32(data), {"checksum": Checksum(FLETCHER32)}))
    ),
    "compressed tiles": list(
        tiles(lambda data: (zlib.compress(data), {"codec": Decoded(zlib.decompress)}))
    ),
    "decoded": [(PLAIN[::-1], {"codec": Decoded(lambda data: np.frombuffer(data, ">f4")[::-1])})],
    "streamed": [(zlib.compress(PLAIN), {"codec": Streamed(Inflating)})],
    "streamed fortran": [
        (zlib.compress(FORTRAN), {"codec": Streamed(Inflating), "strides": (1, 7, 77)})
    ],
    "streamed tiles": list(
        tiles(lambda data: (zlib.compress(data), {"codec": Streamed(Inflating)}))
    ),
}
CHECKED = [name for name, pieces in LAYOUTS.items() if "checksum" in pieces[0][1]]


@pytest.fixture(params=["usual reads", "tiny reads"])
def sizes(request, monkeypatch):
    """With tiny reads, small data takes every path."""
    if request.param == "tiny reads":
        tiny = replace(LocalFileSystem.capabilities, read_bytes=48, gap_bytes=8)
        monkeypatch.setattr(LocalFileSystem, "capabilities", tiny)
        monkeypatch.setattr("ckpt.storage.reading.plan._RUN_BYTES", 1)
        monkeypatch.setattr("ckpt.storage.reading.jobs._SHARE_BYTES", 1)
        monkeypatch.setattr("ckpt.storage.reading.jobs._STREAM_BYTES", 48)
        monkeypatch.setattr("ckpt.storage.reading.extent_reader._KEPT_BYTES", 300)


@pytest.fixture
def fetched(monkeypatch):
    """The size of every read."""
    sizes, read_into = [], OpenFile.read_into

    def counting(file, offset, buffer):
        sizes.append(len(buffer))
        return read_into(file, offset, buffer)

    monkeypatch.setattr(OpenFile, "read_into", counting)
    return sizes


def source_of(folder, tensors, *, cuts=(), verify=True):
    """`tensors` gives each key's values or info, and its pieces. The data is cut into files."""
    data, infos, extents, offsets = b"pad", {}, {}, {}
    for key, (values, pieces) in tensors.items():
        is_info = isinstance(values, TensorInfo)
        infos[key] = values if is_info else TensorInfo(as_dtype(values.dtype), values.shape)
        for stored, fields in pieces:
            if "strides" not in fields or stored not in offsets:
                offsets[stored], data = len(data), data + stored
            extents.setdefault(key, []).append(Extent(0, offsets[stored], len(stored), **fields))
    parts = []
    for number, (start, stop) in enumerate(itertools.pairwise([0, *cuts, len(data)])):
        (folder / f"data{number}").write_bytes(data[start:stop])
        parts.append(resolve(folder / f"data{number}"))
    (folder / "manifest").write_bytes(b"manifest")
    files = FileSet(
        VersionedFile(resolve(folder / "manifest")), [tuple(parts) if cuts else parts[0]]
    )
    return ExtentSource(SourceInfo("made", "test"), files, infos, extents, verify=verify)


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def read(source, key, *regions):
    requests = [source.allocate(key, region) for region in regions]
    source.fill(requests)
    return [request.out for request in requests]


def random_region(random, most_step=4):
    starts = [random.integers(size) for size in VALUES.shape]
    return tuple(
        range(start, random.integers(start, size) + 1, random.integers(most_step) + 1)
        for start, size in zip(starts, VALUES.shape, strict=True)
    )


@pytest.mark.parametrize("cuts", [(), (5, 5, 130, 333)], ids=["one file", "joined"])
@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_reads_in_every_way(tmp_path, sizes, layout, verify, cuts):
    source = source_of(tmp_path, {"w": (VALUES, LAYOUTS[layout])}, cuts=cuts, verify=verify)
    random, done = np.random.default_rng(0), []
    for count in 1, 1, 1, 1, 2, 3, 5:
        regions = [random_region(random) for _ in range(count)]
        for region, out in zip(regions, read(source, "w", *regions), strict=True):
            assert np.array_equal(out, VALUES[index_of(region)])
    assert np.array_equal(source.load(["w"], done.append)[0], VALUES)
    assert sum(done) == VALUES.nbytes
    for most in 4, 30, 120, 1000:
        region = random_region(random, 1) if most != 120 else tuple(map(range, VALUES.shape))
        box = Box(tuple(axis.start for axis in region), tuple(map(len, region)))
        chunks = list(source.chunks_of("w", box, most))
        assert [Box(start, chunk.shape) for start, chunk in chunks] == list(runs(box.shape, most))
        joined = np.concatenate([chunk.ravel() for _, chunk in chunks])
        assert np.array_equal(joined, VALUES[index_of(region)].ravel())
    mapped = source.mapped(["w"])[0]
    in_one_run = layout in ("plain", "crc32c", "crc32 after a header", "blocks") and not cuts
    assert np.array_equal(mapped, VALUES) if in_one_run else mapped is None


@pytest.mark.parametrize("layout", CHECKED)
def test_damage_is_found_by_every_way_of_reading(tmp_path, sizes, layout):
    source = source_of(tmp_path, {"w": (VALUES, LAYOUTS[layout])})
    flip(tmp_path / "data0", 3 + 40)
    corner = Box((0, 0, 0), (1, 1, 2))
    for way in (
        lambda: source.load(["w"]),
        lambda: read(source, "w", region_of(corner)),
        lambda: list(source.chunks("w", 9)),
        lambda: list(source.chunks_of("w", corner, 1)),
        lambda: source.load(["w"]) if source.mapped(["w"])[0] is None else None,
    ):
        with pytest.raises(errors.DataLossError, match=r"data0: tensor 'w'.*checksum"):
            way()


def test_a_stream_is_finished_even_if_only_its_start_is_wanted(tmp_path, sizes):
    source = source_of(tmp_path, {"w": (VALUES, LAYOUTS["streamed"])})
    flip(tmp_path / "data0", -1)
    corner = Box((0, 0, 0), (1, 1, 2))
    with pytest.raises(errors.DataLossError, match=r"'w'.*is damaged"):
        read(source, "w", region_of(corner))
    with pytest.raises(errors.DataLossError, match=r"'w'.*is damaged"):
        list(source.chunks_of("w", corner, 1))


def test_a_verified_read_fetches_only_the_blocks_that_it_touches(tmp_path, fetched):
    source = source_of(tmp_path, {"w": (VALUES, LAYOUTS["blocks"])})
    flip(tmp_path / "data0", 3)
    (rows,) = read(source, "w", (range(3, 5), range(11), range(5)))
    assert np.array_equal(rows, VALUES[3:5])
    assert rows.nbytes < sum(fetched) < rows.nbytes + 2 * 101


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "streamed fortran"])
def test_a_pass_fetches_no_byte_twice(tmp_path, fetched, layout):
    source = source_of(tmp_path, {"w": (VALUES, LAYOUTS[layout])})
    read(source, "w", (range(1),) * 3)  # a view's storage is verified by its first read
    fetched.clear()
    assert len(list(source.chunks("w", 55))) == 7
    assert sum(fetched) <= (tmp_path / "data0").stat().st_size * (7 if layout == "view" else 1)


def test_views_of_one_storage_verify_it_once(tmp_path, fetched):
    rows = {
        f"row{n}": (row, [(PLAIN, {"strides": (5, 1), "first": n * 55, "checksum": crc32(PLAIN)})])
        for n, row in enumerate(VALUES)
    }
    source = source_of(tmp_path, rows)
    assert np.array_equal(source.load(["row1", "row4"]), VALUES[[1, 4]])
    assert sum(fetched) == VALUES.nbytes
    assert np.array_equal(source.load(["row2"]), VALUES[[2]])
    assert sum(fetched) == VALUES.nbytes + VALUES[2].nbytes


@pytest.mark.parametrize("strides", [(0, 1), (1, 0), (1, 1), (2, 3), (0, 0)])
def test_views_may_repeat_elements(tmp_path, sizes, strides):
    values = np.lib.stride_tricks.as_strided(VALUES, (20, 30), [4 * each for each in strides])
    pieces = [(PLAIN, {"strides": strides, "checksum": crc32(PLAIN)})]
    source = source_of(tmp_path, {"w": (values, pieces)})
    for _ in "verified", "known to match":
        assert np.array_equal(source.load(["w"])[0], values)


@pytest.mark.parametrize(
    "pieces",
    [
        [(PLAIN[:-4], {})],
        [(PLAIN, {"strides": (55, 5, 1), "first": 1})],
        [(PLAIN, {"strides": (55, -5, 1)})],
        [(PLAIN, {"codec": Decoded(lambda data: data[4:])})],
        [(PLAIN, {"codec": Decoded(lambda data: np.frombuffer(data, np.int32))})],
        [(PLAIN, {"codec": Decoded(bytes), "strides": (56, 5, 1)})],
        LAYOUTS["tiles"][1:],
        LAYOUTS["tiles"][1:] + LAYOUTS["tiles"][1:2],
        [],
    ],
)
def test_extents_that_do_not_make_the_tensor_are_refused(tmp_path, pieces):
    source = source_of(tmp_path, {"w": (VALUES, pieces), "after": (VALUES, LAYOUTS["plain"])})
    with pytest.raises(errors.DataLossError, match="'w'"):
        source.load(["w"])


def test_a_short_or_missing_part_of_a_joined_file_never_shifts_the_data(tmp_path):
    tensors = dict.fromkeys("ab", (VALUES, LAYOUTS["plain"]))
    source = source_of(tmp_path, tensors, cuts=(100, 200))
    os.truncate(tmp_path / "data1", 96)
    with pytest.raises(errors.DataLossError, match=r"data0 \.\.\. data2, joined, is cut short"):
        source.load(["a"])
    source = source_of(tmp_path, tensors, cuts=(100, 200))
    (tmp_path / "data1").unlink()
    with pytest.raises(errors.DataLossError, match="missing its part data1"):
        source.load(["a"])


@pytest.mark.parametrize("checksum", [lambda data: None, lambda data: crc32(data, b"header")])
def test_many_small_tensors_are_read_in_bulk(tmp_path, fetched, monkeypatch, checksum):
    rows = VALUES.reshape(-1, 5)
    tensors = {
        str(n): (row, [(row.tobytes(), {"checksum": checksum(row.tobytes())})])
        for n, row in enumerate(rows)
    }
    source = source_of(tmp_path, tensors)
    monkeypatch.delattr("ckpt.storage.reading.fetch.Fetch.run")
    assert np.array_equal(source.load(list(tensors)[::-1]), rows[::-1])
    assert fetched == [rows.nbytes]
    flip(tmp_path / "data0", 3 + 20 * 9)
    with pytest.raises(errors.Error, match="'9'" if checksum(b"") else "changed while"):
        source.load(list(tensors))


def test_a_replaced_manifest_is_noticed_before_its_data_is_opened(tmp_path):
    source = source_of(tmp_path, {"w": (VALUES, LAYOUTS["plain"])})
    (tmp_path / "new").write_bytes(b"another save")
    (tmp_path / "new").replace(tmp_path / "manifest")
    with pytest.raises(errors.AbortedError, match="manifest was replaced"):
        source.load(["w"])


def test_an_unreadable_tensor_raises_on_every_way_of_reading(tmp_path):
    odd = TensorInfo(unknown_dtype("Q4"), (2,), unreadable="ckpt lacks its dtype")
    source = source_of(tmp_path, {"odd": (odd, []), "w": (VALUES, LAYOUTS["plain"])})
    for way in (
        lambda: source.load(["odd"]),
        lambda: source.check(["odd"]),
        lambda: read(source, "odd", (range(1),)),
        lambda: list(source.chunks("odd", 1)),
        lambda: source.mapped(["odd"])[0],
    ):
        with pytest.raises(errors.UnimplementedError, match="'odd': ckpt lacks its dtype"):
            way()
    assert np.array_equal(source.load(["w"])[0], VALUES)


@pytest.mark.parametrize("checksummed", [True, False])
def test_any_source_gives_a_box_in_c_order(tmp_path, checksummed):
    source = source_of(tmp_path, {"w": (VALUES, LAYOUTS["tiles"])})

    class Other(Source):
        about = SourceInfo("other", "test", checksummed=checksummed)
        infos, fill = source.infos, source.fill

    box = Box((1, 2, 1), (5, 8, 3))
    chunks = list(Other().chunks_of("w", box, 20))
    assert [Box(start, chunk.shape) for start, chunk in chunks] == list(runs(box.shape, 20))
    joined = np.concatenate([chunk.ravel() for _, chunk in chunks])
    assert np.array_equal(joined, VALUES[1:6, 2:10, 1:4].ravel())
