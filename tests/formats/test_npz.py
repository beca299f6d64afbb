import io
import pickle
import struct
import zipfile
from contextlib import closing

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ckpt
from ckpt import errors
from ckpt.core.geometry import Box, index_of, region_of
from ckpt.formats.finding.locate import open_source
from ckpt.fs.resolving.resolve import resolve
from ckpt.fs.zip_directory import ZipDirectory
from ckpt.storage import zip_writer
from tests.formats.support import allocating_at_most, assert_right_or_refused, cuts, flips, refuses
from tests.support import Store, assert_same

GRID = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


def npy(header, data=b""):
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header.encode() + data


def zipped(path, content, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", method) as archive:
        archive.writestr("a.npy", content)
    return path


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_what_numpy_writes(tmp_path, save):
    same = {
        "c": GRID,
        "fortran": np.asfortranarray(GRID),
        "matrix*": GRID[0].T,
        "matrix 2": GRID[1],
        "scalar": np.array(True),
        "empty": np.zeros((0, 3)),
        "bfloat16": GRID.astype(ml_dtypes.bfloat16),
    }
    words = np.array([["a", "é"], ["", "dd"]])
    save(
        tmp_path / "m.npz", **same, big=(GRID * 1j).astype(">c8"), u=words.T, s=np.array([b"x\0y"])
    )
    expected = same | {
        "big": (GRID * 1j).astype(np.complex64),
        "u": np.array([[b"a", b""], ["é".encode(), b"dd"]], object),
        "s": np.array([b"x\0y"], object),
    }
    checkpoint = ckpt.open(tmp_path / "m.npz")
    assert_same(checkpoint, expected)
    assert_same(checkpoint.read("fortran", np.s_[1, ::2, 1:]), GRID[1, ::2, 1:])


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("note", ["short", "long" * 30_000])
def test_numpy_reads_what_is_written(tmp_path, remote, note):
    store = Store()
    tensors = {"a/b": GRID.T, "half": GRID.astype(ml_dtypes.bfloat16), "s": np.array([b"x", b"yy"])}
    path = f"{store.url if remote else tmp_path}/m.npz"
    ckpt.save(path, tensors, metadata={"note": note})
    file = io.BytesIO(store.files["bucket/m.npz"][0]) if remote else path
    with np.load(file) as loaded:
        assert loaded.zip.testzip() is None
        assert_same({**loaded, "half": loaded["half"].view(ml_dtypes.bfloat16)}, tensors)
    assert ckpt.open(path).metadata == {"note": note}


def test_no_member_would_unpack_outside_its_folder(tmp_path):
    keys = ["../up", "/abs", "a/../../b", "..\\up", "C:/x"]
    with zipfile.ZipFile(ckpt.save(tmp_path / "m.npz", dict.fromkeys(keys, GRID))) as archive:
        assert not any("/" in name or "\\" in name for name in archive.namelist())


def test_pickles_are_read_as_data(tmp_path, monkeypatch):
    np.savez(tmp_path / "m.npz", w=GRID, config=np.array({"lr": 1}), day=np.datetime64("2020"))
    monkeypatch.delattr(pickle, "load")
    refuses(tmp_path / "m.npz", errors.UnimplementedError, "'day'.*datetime64.*--exclude")
    expected = {"w": GRID, "config/lr": np.int64(1)}
    assert_same(ckpt.load(tmp_path / "m.npz", exclude="day"), expected)
    day = ckpt.open(tmp_path / "m.npz").info("day")
    assert day.unreadable and str(day.dtype) == "datetime64[Y]"


@pytest.mark.filterwarnings("ignore:Data type alias")
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_damage_never_gives_wrong_values(tmp_path, save, long_mode):
    tensors = {"a": np.arange(3, dtype=np.int16), "e": np.zeros((0, 3))}
    save(file := tmp_path / "m.npz", **tensors)
    data = file.read_bytes()
    assert_right_or_refused(file, [*flips(data), *cuts(data)][:: 1 if long_mode else 13], tensors)


def test_a_bad_checksum_names_the_tensor_and_spares_the_rest(tmp_path):
    ckpt.save(file := tmp_path / "m.npz", {"bad": GRID + 1, "good": GRID})
    file.write_bytes(file.read_bytes().replace(struct.pack("<f", 24), struct.pack("<f", 25)))
    checkpoint = ckpt.open(file)
    for read in (lambda: checkpoint.read("bad", 0), lambda: list(checkpoint.chunks("bad", 8))):
        with pytest.raises(errors.DataLossError, match=r"'bad'.*checksum"):
            read()
    assert_same(checkpoint["good"], GRID)
    assert ckpt.load(file, verify=False)["bad"].max() == 25


def test_a_member_cannot_claim_more_than_it_could_expand_to(tmp_path):
    size = 4_000_000_000
    content = npy(f"{{'descr':'|u1','fortran_order':False,'shape':({size},)}}")
    file = zipped(tmp_path / "m.npz", content, zipfile.ZIP_DEFLATED)
    honest, claimed = (struct.pack("<I", len(content) + extra) for extra in (0, size))
    file.write_bytes(file.read_bytes().replace(honest, claimed))
    with allocating_at_most(5 << 20):
        refuses(file, errors.DataLossError, "cannot hold")


@given(
    descr=st.sampled_from(["<f4", "|S0", "<U1", "|O", "V3", "?!", [], [("string", "S1")], 7]),
    shape=st.lists(st.sampled_from([-1, 0, 1, 2, 2**31, 2**64, 1.5, None]), max_size=40).map(tuple),
    fortran=st.booleans(),
    data=st.sampled_from([b"", b"\xff", b"\xff" * 4, b"\1" * 8]),
)
def test_absurd_headers(tmp_path_factory, descr, shape, fortran, data):
    header = repr({"descr": descr, "fortran_order": fortran, "shape": shape})
    file = zipped(tmp_path_factory.getbasetemp() / "absurd.npz", npy(header, data))
    try:
        assert ckpt.load(file)["a"].size <= len(data)
    except ckpt.Error as error:
        assert "absurd.npz" in str(error)


@pytest.mark.parametrize(
    ("name", "method", "why"),
    [("odd.npy", zipfile.ZIP_BZIP2, "deflate"), ("odd", zipfile.ZIP_STORED, "not an array")],
)
def test_a_member_that_cannot_be_read_spares_the_rest(tmp_path, name, method, why):
    np.savez(file := tmp_path / "m.npz", w=GRID)
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr(name, b"x", method)
    refuses(file, errors.UnimplementedError, f"'odd'.*{why}")
    assert_same(ckpt.load(file, exclude="odd"), {"w": GRID})


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_many_small_members_take_few_requests_and_are_checked(save):
    store, tensors = Store(), {f"w{n}": GRID + 100 * n for n in range(2000)}
    save(file := io.BytesIO(), **tensors)
    store.put("bucket/m.npz", data := file.getvalue())
    assert_same(ckpt.load(f"{store.url}/m.npz"), tensors)
    assert store.requests <= 20
    crc = struct.pack("<I", zipfile.ZipFile(file).getinfo("w777.npy").CRC)
    store.put("bucket/m.npz", data.replace(crc, bytes(4)))
    refuses(f"{store.url}/m.npz", errors.DataLossError, "'w777'.*checksum")


def test_a_damaged_header_that_still_parses_is_noticed(tmp_path):
    np.savez(file := tmp_path / "m.npz", w=GRID)
    file.write_bytes(file.read_bytes().replace(b"<f4", b"<i4"))
    for mmap in False, True:
        with pytest.raises(errors.DataLossError, match=r"'w'.*checksum"):
            ckpt.load(file, mmap=mmap)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("dtype", ["<f4", ">i2", "S3"])
def test_a_fortran_member_in_chunks_and_cropped(tmp_path, save, dtype):
    save(file := tmp_path / "m.npz", w=np.asfortranarray(GRID.astype(int).astype(dtype)))
    expected = GRID.astype(int).astype(dtype).astype(object if "S" in dtype else dtype[1:])
    with closing(open_source(resolve(file))) as source:
        for box in Box((0, 0, 0), (2, 3, 4)), Box((1, 1, 0), (1, 2, 3)):
            chunks = [chunk.ravel().copy() for _, chunk in source.chunks_of("w", box, 5)]
            assert_same(np.concatenate(chunks), expected[index_of(region_of(box))].ravel())


def test_a_large_compressed_fortran_member_is_streamed_once(tmp_path):
    store, rows = Store(), np.arange(8000, dtype=np.float32)
    large = np.asfortranarray(np.broadcast_to(rows[:, None] % 7, (8000, 5000)))
    np.savez_compressed(file := io.BytesIO(), large=large)
    store.put("bucket/m.npz", file.getvalue())
    with allocating_at_most(large.nbytes * 0.6):
        ckpt.save(tmp_path / "out", ckpt.open(f"{store.url}/m.npz"), durable=False)
    assert store.bytes_read <= 2.1 * len(file.getvalue())
    assert_same(ckpt.open(tmp_path / "out").read("large", np.s_[:, 77]), rows % 7)


@pytest.mark.long
def test_offsets_and_sizes_past_four_gibibytes(tmp_path):
    large = np.broadcast_to(np.arange(1 << 20, dtype=np.int32), (1025, 1 << 20))
    path = ckpt.save(tmp_path / "m.npz", {"large": large, "after": GRID}, durable=False)
    assert_same(ckpt.open(path).read("large", -1), large[-1])
    with np.load(path) as loaded:
        assert_same(loaded["after"], GRID)
    (tmp_path / "m.npz").unlink()


def test_a_zip_that_is_identified_and_then_opened_is_parsed_once(tmp_path, monkeypatch):
    with (file := tmp_path / "weights").open("wb") as stream:
        np.savez(stream, a=GRID)
    parsed, parse = [], ZipDirectory.__init__
    monkeypatch.setattr(ZipDirectory, "__init__", lambda *given: parsed.append(parse(*given)))
    assert_same(ckpt.load(file), {"a": GRID})
    assert len(parsed) == 1


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("zip64_from", [0, 1000, (1 << 31) - 1])
def test_zipfile_accepts_every_form_of_member(tmp_path, monkeypatch, remote, zip64_from):
    monkeypatch.setattr(zip_writer, "_MAX_PLAIN", zip64_from)
    store, tensors = Store(), {"small": GRID, "größer": np.arange(50_000), "after": GRID}
    path = ckpt.save(f"{store.url if remote else tmp_path}/m.npz", tensors)
    with np.load(io.BytesIO(store.files["bucket/m.npz"][0]) if remote else path) as loaded:
        assert loaded.zip.testzip() is None
        assert_same(dict(loaded), tensors)
    assert_same(ckpt.load(path), tensors)


def test_long_notes_and_no_tensors(tmp_path):
    path = ckpt.save(tmp_path / "m.npz", {}, metadata={"note": "x" * 70_000})
    with np.load(path) as loaded:
        assert not loaded.files
    assert ckpt.open(path).metadata == {"note": "x" * 70_000}
