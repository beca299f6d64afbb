"""What ckpt writes as HDF5: read back by itself, and by h5py."""

import io
import json
import re
import tracemalloc
from unittest import mock

import h5py
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ckpt
from ckpt.core.dtypes import BY_NAME, Variant
from ckpt.core.source import Source, SourceInfo, TensorInfo
from ckpt.formats.finding.locate import open_source
from ckpt.formats.hdf5.fletcher32 import checksum as fletcher32
from ckpt.formats.hdf5.names import paths_for
from ckpt.formats.hdf5.plain import write_hdf5
from ckpt.frameworks.in_memory import InMemory
from ckpt.frameworks.tensor import SlicedTensor
from ckpt.fs.backends.local.writer import LocalWriter
from ckpt.fs.resolving.resolve import resolve
from ckpt.storage.options import SaveOptions
from tests.support import assert_same

ODD_KEYS = [
    *("w", "w/Adam", "w/.value", "w/Adam/x", "a//b", "a/%/b", "a/", "a", "/abs", "%/abs", "%"),
    *(".", "..", "../up", "%2E", "a/./b", "nul\0", "nul%00", "nul", "\udcff", "new\nline", " é "),
    *("k" * 70_000, "k" * 70_000 + "2", "d/" * 500 + "d", "ckpt", "layer_names"),
]


def objects(items, shape=None):
    array = np.empty(len(items), object)
    array[:] = items
    return array.reshape(len(items) if shape is None else shape)


def test_ordinary_tensors_are_ordinary_datasets(tmp_path):
    rng = np.random.default_rng(0)
    tensors = {
        "dense/kernel:0": rng.random((701, 1001), "float32"),  # several chunks, the last one short
        "wide": rng.integers(0, 255, (2, 2_500_001), "uint8"),  # cut on its second axis
        "100% é": np.array([True, False]),
        "step": np.array(7),
        "z": np.array([1j], "complex64"),
        "none": np.zeros((0, 3), "float16"),
    }
    path = ckpt.save(tmp_path / "m.h5", tensors | {"words": objects([b"a", b"b\0c", b""])})
    with h5py.File(path) as file:
        assert_same({key: file[key][...] for key in tensors}, tensors)
        assert file["words"][...].tolist() == [b"a", b"b\0c", b""]
        assert file["wide"].fletcher32
    assert_same(ckpt.load(path, exclude="words"), tensors)
    assert (tmp_path / "m.h5").stat().st_size < 1.01 * sum(t.nbytes for t in tensors.values())


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (3, 5)])
def test_every_dtype_keeps_its_name_and_bits(tmp_path, shape):
    rng, tensors = np.random.default_rng(0), {}
    for name, dtype in BY_NAME.items():
        count = int(np.prod(shape))
        if dtype.itemsize:
            bits = rng.integers(0, 2 if name == "bool" else 256, count * dtype.itemsize, "uint8")
            values = bits.view(dtype.dtype).reshape(shape)
        else:
            kind = Variant if name == "variant" else bytes
            values = objects([kind(b"x\0"[: 2 - at % 3]) for at in range(count)], shape)
        tensors[name] = SlicedTensor(TensorInfo(dtype, shape), [values])
    with ckpt.open(ckpt.save(tmp_path / "m.h5", tensors)) as saved:
        for name, tensor in tensors.items():
            assert (str(saved.info(name).dtype), saved.info(name).shape) == (name, shape)
            assert_same(saved[name], tensor.arrays[0], name)


@pytest.mark.parametrize(
    "values",
    [
        objects([b""], ()),
        objects([b"graph" * 30_000], ()),
        objects([b"end\0", b"\0", b"", b"\xff"], (2, 2)),
        objects([b"x"] * 5000 + [b"y" * 30_000]),
    ],
    ids=["empty", "long scalar", "trailing NUL", "uneven"],
)
def test_strings_keep_their_bytes_and_waste_little(tmp_path, values):
    with ckpt.open(ckpt.save(tmp_path / "m.h5", {"s": values})) as saved:
        assert_same(saved["s"], values)
        if values.ndim:
            assert_same(saved.read("s", np.s_[1:]), values[1:])
    assert (tmp_path / "m.h5").stat().st_size < 200_000


def test_odd_keys_come_back_in_their_order(tmp_path):
    tensors = {key: np.array([at]) for at, key in enumerate(ODD_KEYS)}
    write_hdf5(InMemory(tensors), resolve(tmp_path / "m.h5"), SaveOptions())
    assert_same(ckpt.load(tmp_path / "m.h5"), tensors)
    assert open_source(resolve(tmp_path / "m.h5")).order() == ODD_KEYS
    with h5py.File(tmp_path / "m.h5") as file:
        assert file["w/Adam/x"][0] == 3
        assert json.loads(file.attrs["ckpt"])["keys"]["w/Adam/.value"] == "w/Adam"


@given(st.sets(st.lists(st.sampled_from([*"a/.%~\0", ".value", "2E"]), min_size=1).map("".join)))
def test_paths_are_legal_and_distinct(keys):
    paths = list(paths_for(sorted(keys)).values())
    assert len(set(paths)) == len(keys)
    for path in paths:
        assert not {"", ".", ".."} & set(path.split("/")) and "\0" not in path
        assert not any(other.startswith(path + "/") for other in paths)


def test_metadata_and_nesting_survive(tmp_path):
    tree = {"layers": [{"w": np.ones(2)}, None], 3: "text", "rate": 0.5}
    metadata = {"note": "é\0", "long": "x" * 100_000}
    path = ckpt.save(tmp_path / "m.h5", tree, metadata=metadata)
    loaded = ckpt.load_tree(path)
    assert (loaded["layers"][1], loaded[3], loaded["rate"]) == (None, "text", 0.5)
    with ckpt.open(path) as saved:
        assert saved.metadata == metadata


def test_no_tensors(tmp_path):
    assert ckpt.load(ckpt.save(tmp_path / "m.h5", {})) == {}


def test_the_same_tensors_give_the_same_file(tmp_path):
    tensors = {"a/b": np.arange(9.0), "s": np.array(1)}
    first, second = (ckpt.save(tmp_path / name, tensors) for name in ("1.h5", "2.h5"))
    assert resolve(first).read_bytes() == resolve(second).read_bytes()
    with h5py.File(first) as file:
        assert [h5py.h5g.get_objinfo(file.id, name).mtime for name in (b".", b"a", b"s")] == [0] * 3


def test_a_file_edited_with_h5py_still_reads(tmp_path):
    path = ckpt.save(tmp_path / "m.h5", {"a": np.zeros(3), "gone": np.ones(2)})
    with h5py.File(path, "r+") as file:
        file["a"][1] = 5
        del file["gone"]
        file["added%20"] = [1]
    assert_same(ckpt.load(path), {"a": np.array([0.0, 5, 0]), "added%20": np.array([1])})


@pytest.mark.parametrize("size", [1, 2, 3, 514, 16_384, 16_386, 131_069, 131_070, 131_071, 400_001])
@pytest.mark.parametrize("fill", [None, 0, 255])
def test_checksum_is_hdf5s(size, fill):
    data = np.random.default_rng(size).integers(0, 256, size, "uint8")
    if fill is not None:
        data[:] = fill
    with h5py.File(io.BytesIO(), "w") as file:
        dataset = file.create_dataset("d", data=data, chunks=(size,), fletcher32=True)
        assert fletcher32(data.data) == dataset.id.read_direct_chunk((0,))[1][-4:]


def test_the_file_loads_if_an_array_changes_while_it_is_written(tmp_path, monkeypatch):
    array, write = np.arange(300_000, dtype=np.float32), LocalWriter.write

    def change_and_write(self, data):
        array[:] += 1
        write(self, data)

    monkeypatch.setattr(LocalWriter, "write", change_and_write)
    ckpt.load(ckpt.save(tmp_path / "m.h5", {"w": array}, durable=False))


@given(st.text("a.-:/%\n\0é", min_size=1, max_size=40))
def test_ordinary_keys_have_the_paths_of_the_long_way(key):
    with mock.patch("ckpt.formats.hdf5.names._ORDINARY", re.compile("(?!)")):
        expected = paths_for([key])
    assert paths_for([key]) == expected


def test_no_flipped_bit_or_cut_gives_a_wrong_value(tmp_path, long_mode):
    tensors = {
        "w": np.arange(6, dtype="float32"),
        "w/Adam": np.ones(2, ml_dtypes.bfloat16),
        "step": np.array(3),
        "words": objects([b"ab", b"c\0"]),
    }
    path = tmp_path / "m.h5"
    ckpt.save(path, tensors, metadata={"a": "b"})
    good = path.read_bytes()
    places = range(0, len(good), 1 if long_mode else 3)
    flips = [good[:at] + bytes([good[at] ^ 1 << at % 8]) + good[at + 1 :] for at in places]
    refused = 0
    for damaged in [*flips, *(good[:at] for at in places[::10])]:
        path.write_bytes(damaged)
        try:
            with ckpt.open(path) as saved:
                assert_same(dict(saved), tensors)
                assert saved.metadata == {"a": "b"}
        except ckpt.Error:
            refused += 1
    assert refused > len(flips)


def test_a_damaged_chunk_is_named_and_spares_the_rest(tmp_path):
    path, big = tmp_path / "m.h5", np.ones((4, 1 << 18), "float32")
    ckpt.save(path, {"small": np.arange(3), "big": big})
    data = bytearray(path.read_bytes())
    data[data.rindex(b"\x80\x3f" + bytes(2) + b"\x80\x3f")] ^= 1
    path.write_bytes(data)
    with ckpt.open(path) as saved:
        with pytest.raises(ckpt.DataLossError, match=r"m\.h5: tensor 'big'.*offset \d+.*checksum"):
            saved["big"]
        assert_same(saved.read("big", np.s_[:3]), big[:3])
        assert_same(saved["small"], np.arange(3))
    assert (ckpt.load(path, verify=False)["big"] != big).sum() == 1


class Generated(Source):
    """One tensor that is never in memory, whose checksum may fail at its very end."""

    about = SourceInfo("generated", "generated")

    def __init__(self, shape, fails=False):
        self.shape, self.fails = shape, fails

    def infos(self):
        return {"big": TensorInfo(BY_NAME["int32"], self.shape)}

    def fill(self, requests, advance=None):
        for _, (rows, columns), out in requests:
            np.add.outer(np.array(rows, "int32"), np.array(columns, "int32"), out=out)

    def chunks(self, key, max_elements):
        yield from super().chunks(key, max_elements)
        if self.fails:
            raise ckpt.DataLossError("the checksum does not match")


def test_a_large_tensor_passes_through_little_memory(tmp_path):
    tracemalloc.start()
    try:
        write_hdf5(
            Generated((10_007, 4001)), resolve(tmp_path / "1.h5"), SaveOptions(durable=False)
        )
        ckpt.convert(tmp_path / "1.h5", tmp_path / "2.h5", durable=False)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 80e6  # of 160 MB
    with h5py.File(tmp_path / "2.h5") as file:
        assert_same(file["big"][:, 4000], np.arange(10_007, dtype="int32") + 4000)


def test_a_source_that_fails_at_its_end_leaves_the_old_file(tmp_path):
    path = ckpt.save(tmp_path / "m.h5", {"old": np.ones(2)})
    with pytest.raises(ckpt.DataLossError):
        write_hdf5(Generated((5000, 1024), fails=True), resolve(path), SaveOptions())
    with pytest.raises(ckpt.AlreadyExistsError):
        ckpt.save(path, {"new": np.ones(2)}, overwrite=False)
    assert_same(ckpt.load(path), {"old": np.ones(2)})
    assert [file.name for file in tmp_path.iterdir()] == ["m.h5"]


def test_zeros_among_the_values_are_not_taken_for_holes(tmp_path):
    tensors = {"big": np.arange(700_000, dtype="float32"), "zeros": np.zeros(3), "s": np.array(0)}
    tensors["big"][100_000:600_000] = 0
    path = ckpt.save(tmp_path / "m.h5", tensors)
    assert_same(ckpt.load(path), tensors)
    with h5py.File(path) as file:
        assert_same({key: np.asarray(file[key]) for key in tensors}, tensors)
