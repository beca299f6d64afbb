import gc
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ckpt
from ckpt.core.crc32c import crc32c, mask
from ckpt.core.dtypes import as_dtype
from ckpt.core.geometry import Box
from ckpt.core.source import TensorInfo
from ckpt.formats.bundle.entries import Entry, Header, Piece, encode_entry, encode_header
from ckpt.formats.bundle.merge import copy_bundle
from ckpt.fs.location import OpenFile
from ckpt.fs.resolving.resolve import resolve
from fixtures import values
from tests.strategies import arrays, block, filled_shapes, indices, tilings
from tests.support import FIXTURES, assert_same, build_table

TF = FIXTURES / "tf"
SLICED = {key: array for key, (array, _) in values.SLICED.items()}
DATA = ".data-00000-of-00001"


@pytest.fixture
def model(tmp_path):
    for ending in ".index", DATA:
        shutil.copyfile(TF / f"model.ckpt{ending}", tmp_path / f"m{ending}")
    return tmp_path / "m"


@pytest.fixture
def data_reads(monkeypatch):
    reads, read_into = [], OpenFile.read_into

    def counted(self, offset, buffer):
        if ".data-" in self.location.name:
            reads.append(len(buffer))
        return read_into(self, offset, buffer)

    monkeypatch.setattr(OpenFile, "read_into", counted)
    return reads


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("model.ckpt", values.model()),
        ("dtypes", values.dtypes()),
        ("sliced", SLICED),
        ("merged", SLICED),
    ],
)
def test_what_tensorflow_wrote(name, expected, mmap):
    loaded = ckpt.load(TF / name, mmap=mmap)
    assert_same(loaded, expected)
    assert list(loaded) == sorted(expected)
    assert all(array.flags.writeable != mmap for array in loaded.values())
    assert mmap or all(array.flags.owndata for array in loaded.values())


def test_descriptions():
    with ckpt.open(TF / "dtypes") as checkpoint:
        for name in [*values.NUMPY_TYPES, *values.ML_TYPES, *values.QUANTIZED_TYPES, "string"]:
            assert str(checkpoint.info(name).dtype) == name
    info = ckpt.open(TF / "sliced").info("columns")
    assert (info.shape, info.nbytes) == ((3, 7), 84)
    assert info.slices == (Box((0, 5), (3, 2)), Box((0, 0), (3, 5)))


@pytest.mark.parametrize("name", ["model.ckpt", "dtypes", "objects"])
def test_a_copy_has_the_same_bytes(name, tmp_path):
    ckpt.save(tmp_path / "copy", ckpt.open(TF / name))
    for ending in ".index", DATA:
        assert (tmp_path / f"copy{ending}").read_bytes() == (TF / f"{name}{ending}").read_bytes()


def test_variants_are_opaque_values(tmp_path):
    loaded = ckpt.load(TF / "objects")
    assert isinstance(loaded["data/.ATTRIBUTES/ITERATOR_STATE"].flat[0], ckpt.Variant)
    assert_same(ckpt.load(ckpt.save(tmp_path / "m", loaded)), loaded)
    alone = ckpt.Variant(b"opaque")
    assert ckpt.load(ckpt.save(tmp_path / "m", {"v": alone}))["v"].item() == alone


@given(arrays(shapes=filled_shapes), st.data())
def test_any_region_of_any_tiling(tmp_path, tune, array, data):
    with ckpt.Writer(tmp_path / "m", durable=False) as writer:
        writer.add("whole", array)
        for box in data.draw(tilings(array.shape)):
            writer.add_slice("cut", block(array, box), full_shape=array.shape, start=box.start)
    sizes = st.sampled_from([1, 24, 100, 1 << 19])
    tune(read_bytes=data.draw(sizes), gap_bytes=data.draw(sizes))
    for verify in True, False:
        checkpoint, index = (
            ckpt.open(tmp_path / "m", verify=verify),
            data.draw(indices(array.shape)),
        )
        for key in checkpoint:
            assert_same(checkpoint.read(key, index), np.asarray(array[index], array.dtype))
            strided = np.empty(array.shape[::-1], array.dtype).T
            assert_same(checkpoint.read(key, out=strided), array)
            chunks = list(checkpoint.chunks(key, max_bytes=data.draw(sizes)))
            assert_same(np.concatenate([part.ravel() for _, part in chunks]), array.ravel())
            for start, part in chunks:
                assert_same(part, block(array, Box(start, part.shape)))


def test_a_large_tensor_is_shared_between_threads_and_still_verified(tmp_path, tune):
    tune(concurrency=4)
    array = np.arange(5_000_001, dtype=np.int32)
    path = ckpt.save(tmp_path / "m", {"odd": np.int8(1), "big": array}, durable=False)
    assert_same(ckpt.load(path)["big"], array)
    flip(tmp_path / f"m{DATA}", 9_000_000)
    checkpoint = ckpt.open(path)
    for read in checkpoint.__getitem__, lambda key: checkpoint.read(key, 9_000_000 // 4 + 1000):
        with pytest.raises(ckpt.DataLossError, match="'big'"):
            read("big")
    with pytest.raises(ckpt.DataLossError, match="'big'"):
        list(checkpoint.chunks("big", 1 << 20))


@given(st.lists(arrays(), min_size=1, max_size=4), st.sampled_from([50, 1 << 19]))
def test_loading_in_bulk_equals_reading_one_by_one(tmp_path, tune, samples, read_bytes):
    tensors = {f"fill/{number}": np.full(3, number, "i2") for number in range(70)}
    tensors |= {f"{number}": sample for number, sample in enumerate(samples)}
    path = ckpt.save(tmp_path / "m", tensors, durable=False)
    tune(read_bytes=read_bytes)
    assert_same(ckpt.load(path), tensors)
    assert_same(dict(ckpt.open(path)), tensors)


def test_damage_among_many_small_tensors_is_pinned_down(tmp_path):
    path = ckpt.save(tmp_path / "m", {f"t{number}": np.int8(number) for number in range(100)})
    flip(tmp_path / f"m{DATA}", 57)
    with pytest.raises(ckpt.DataLossError, match="'t57'"):
        ckpt.load(path)
    os.truncate(tmp_path / f"m{DATA}", 30)
    with pytest.raises(ckpt.DataLossError, match=r"'t30'.*30 bytes of the 100"):
        ckpt.load(path, verify=False)


def test_big_endian_with_alignment(tmp_path):
    tensors = {name: values.dtypes()[name] for name in ["complex64", "float64", "int16", "uint8"]}
    data, items = b"", [(b"", encode_header(Header(big_endian=True)))]
    for name, array in tensors.items():
        stored = array.astype(array.dtype.newbyteorder(">")).tobytes()
        piece = Piece(0, len(data), len(stored), mask(crc32c(stored)))
        entry = Entry(TensorInfo(as_dtype(name), array.shape), piece)
        items.append((name.encode(), encode_entry(entry)))
        data += stored.ljust(64, b"\0")
    (tmp_path / "m.index").write_bytes(build_table(items))
    (tmp_path / f"m{DATA}").write_bytes(data)
    assert_same(ckpt.load(tmp_path / "m", mmap=True), tensors)
    assert_same(ckpt.open(tmp_path / "m").read("complex64", 1), tensors["complex64"][1])


def test_only_what_is_asked_for_is_read(model, data_reads):
    checkpoint = ckpt.open(model, verify=False)
    assert "global_step" in checkpoint and len([checkpoint.info(key) for key in checkpoint]) == 6
    assert not data_reads
    checkpoint.read("embedding/table", np.s_[10:12])
    checkpoint.read("embedding/table", np.s_[3, 4:6])
    assert data_reads == [2 * 16 * 4, 2 * 4]
    data_reads.clear()
    ckpt.load(model, include="*/bias")
    assert sorted(data_reads) == [4 * 4, 32 * 4]


def test_neighbours_share_a_read(model, data_reads):
    ckpt.load(model)
    assert len(data_reads) == 1


def test_a_flipped_byte_names_the_file_the_tensor_and_the_offset(model):
    flip(model.with_name(f"m{DATA}"), 6500)
    for mmap in False, True:
        with pytest.raises(ckpt.DataLossError, match=rf"m{DATA}.*'layer_2/kernel'.*offset 6400"):
            ckpt.load(model, mmap=mmap)
    assert len(ckpt.load(model, exclude="layer_2/kernel")) == 5


def test_a_short_file_gives_both_sizes_and_the_survivors(model):
    os.truncate(model.with_name(f"m{DATA}"), 6500)
    message = rf"'layer_2/kernel'.*m{DATA}.*6500 bytes of the 9112.*1 survive: 'embedding/table'"
    with pytest.raises(ckpt.DataLossError, match=message):
        ckpt.load(model)


def test_a_missing_shard_is_not_a_missing_key(model):
    model.with_name(f"m{DATA}").unlink()
    with pytest.raises(ckpt.DataLossError, match="is missing; put it back"):
        ckpt.open(model).get("global_step")


@pytest.mark.parametrize("ending", [".index", DATA])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9112\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>" + b" " * 10_000, "HTML page"),
        (b"", "is empty"),
        (bytes(9112), "zeros"),
    ],
    ids=["lfs", "html", "empty", "zeros"],
)
def test_impostors_are_named(model, ending, content, cause):
    model.with_name(f"m{ending}").write_bytes(content)
    with pytest.raises(ckpt.DataLossError, match=rf"m{ending} .*{cause}"):
        ckpt.load(model)


def test_a_gap_is_named_and_the_rest_still_reads(tmp_path):
    with ckpt.Writer(tmp_path / "m", partial=True) as writer:
        writer.add_slice("x", np.ones((2, 3)), full_shape=(5, 3), start=(0, 0))
    checkpoint = ckpt.open(tmp_path / "m")
    assert_same(checkpoint.read("x", 1), np.ones(3))
    for read in checkpoint.__getitem__, checkpoint.read:
        with pytest.raises(ckpt.DataLossError, match=r"no slice covers \[2:5, 0:3\]"):
            read("x")


@pytest.mark.parametrize("verify", [True, False])
def test_a_replaced_checkpoint_gives_old_values_or_aborts(model, verify):
    started, untouched = ckpt.open(model, verify=verify), ckpt.open(model, verify=verify)
    started["global_step"]
    ckpt.save(model, {key: array + 1 for key, array in values.model().items()})
    assert_same(dict(started), values.model())
    with pytest.raises(ckpt.AbortedError, match="replaced"):
        untouched["global_step"]


def test_a_shard_overwritten_in_place_is_noticed_without_checksums(model):
    shard = model.with_name(f"m{DATA}")
    os.utime(shard, (0, 0))
    checkpoint = ckpt.open(model, verify=False)
    checkpoint["global_step"]
    shard.write_bytes(bytes(9112))
    with pytest.raises(ckpt.AbortedError, match="changed"):
        checkpoint["global_step"]


def test_threads_share_a_checkpoint():
    checkpoint, keys = ckpt.open(TF / "merged"), list(SLICED) * 40
    with ThreadPoolExecutor(8) as pool:
        for key, array in zip(keys, pool.map(checkpoint.__getitem__, keys), strict=True):
            assert_same(array, SLICED[key])


def test_files_close_on_close_or_when_dropped(model):
    gc.collect()
    before = len(os.listdir("/dev/fd"))
    with ckpt.open(model) as checkpoint:
        array = checkpoint["layer_2/bias"]
    ckpt.open(model)["global_step"]
    assert len(os.listdir("/dev/fd")) <= before
    assert_same(array, values.ramp(32))
    with pytest.raises(ckpt.FailedPreconditionError, match="closed"):
        checkpoint["global_step"]


def test_an_unknown_dtype_blocks_no_other_tensor_and_survives_a_copy(tmp_path):
    data = np.float32([1, 2]).tobytes()
    info, piece = TensorInfo(as_dtype("float32"), (2,)), Piece(0, 0, 8, mask(crc32c(data)))
    known = encode_entry(Entry(info, piece))
    rows = [(b"", encode_header(Header())), (b"new", b"\x08\x63" + known[2:]), (b"w", known)]
    (tmp_path / "m.index").write_bytes(build_table(rows))
    (tmp_path / f"m{DATA}").write_bytes(data)
    copy_bundle(resolve(tmp_path / "m"), resolve(tmp_path / "copy"))
    for prefix in tmp_path / "m", tmp_path / "copy":
        assert ckpt.open(prefix).info("new").dtype == "dtype_99"
        with pytest.raises(ckpt.UnimplementedError, match=r"'new'.*number 99.*exclude"):
            ckpt.load(prefix)
        assert_same(ckpt.load(prefix, exclude="new"), {"w": np.float32([1, 2])})
