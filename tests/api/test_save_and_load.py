import dataclasses
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pytest

import ckpt
from ckpt.fs.backends.local.writer import LocalWriter
from fixtures import values
from tests.support import FIXTURES, assert_same

MODEL = FIXTURES / "tf/model.ckpt"
GRID = values.ramp(4, 6)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (GRID.T, GRID.T.copy()),
        (GRID[::-2, 1::2], GRID[::-2, 1::2].copy()),
        (GRID.astype(">f4"), GRID),
        (np.broadcast_to(GRID[0], (30_000, 6)), np.tile(GRID[0], (30_000, 1))),
        (np.float16(2), np.array(2, np.float16)),
        (3, np.array(3, np.int64)),
        (b"nul\0", np.array(b"nul\0", object)),
        (np.array(["é", ""]), values.strings("é".encode(), b"")),
        (np.array([b"ab"], "S4"), values.strings(b"ab")),
        (np.array([(3,)], [("qint8", "i1")]), np.array([3], np.int8)),
    ],
)
def test_values_of_any_layout(tmp_path, value, expected):
    assert_same(ckpt.load(ckpt.save(tmp_path / "new/folder/m", {"x": value})), {"x": expected})


@pytest.mark.heavy
def test_torch_tensors(tmp_path, torch):
    grid = torch.from_numpy(GRID)
    tensors = {"T": grid.T, "grad": torch.nn.Parameter(grid), "brain": grid.bfloat16().T}
    expected = {"T": GRID.T, "grad": GRID, "brain": GRID.T.astype("bfloat16")}
    assert_same(ckpt.load(ckpt.save(tmp_path / "m", tensors)), expected)
    with pytest.raises(ckpt.InvalidArgumentError, match="'x'"):
        ckpt.save(tmp_path / "m", {"x": grid.to("meta")})
    state = {"x": torch.ones_like(grid).to_sparse()}
    ckpt.restore(ckpt.save(tmp_path / "m", {"x": grid.to_sparse()}), state)
    assert state["x"].to_dense().equal(grid)


@pytest.mark.heavy
def test_as_torch(tmp_path, torch):
    tensors = [torch.from_numpy(GRID).bfloat16(), torch.tensor(3)]
    path = ckpt.save(tmp_path / "m", {"tensors": tensors, "lr": 0.5})
    tree = ckpt.as_torch(ckpt.load_tree(path))
    torch.testing.assert_close(tree, {"tensors": tensors, "lr": 0.5}, rtol=0, atol=0)
    assert type(tree["lr"]) is float
    assert ckpt.as_torch(GRID).data_ptr() == GRID.ctypes.data
    with pytest.raises(ckpt.InvalidArgumentError, match="float8_e4m3b11fnuz"):
        ckpt.as_torch(values.dtypes()["float8_e4m3b11fnuz"])


def test_a_tree_comes_back_as_it_was(tmp_path):
    tree = {
        "groups": [{"lr": 0.1, "betas": (0.9, 1j), "fused": None, "on": True, "ids": []}],
        7: {"name": "é\0", "raw": b"\xff", "seed": -(2**100), "step": 3, "empty": {}},
    }
    path = ckpt.save(tmp_path / "m", tree)
    assert repr(ckpt.load_tree(path)) == repr(tree)
    assert "groups/0/betas/1" in ckpt.open(path)
    assert repr(ckpt.load_tree(ckpt.save(tmp_path / "copy", ckpt.open(path)))) == repr(tree)


def test_classes_are_saved_by_field_and_never_rebuilt(tmp_path):
    class Moments(NamedTuple):
        mean: float

    state = dataclasses.make_dataclass("State", ["moments", "step"])(Moments(0.5), 2)
    path = ckpt.save(tmp_path / "m", state)
    assert list(ckpt.open(path)) == ["moments/mean", "step"]
    assert ckpt.load_tree(path) == {"moments": (0.5,), "step": 2}


def test_a_filtered_tree_keeps_positions(tmp_path):
    path = ckpt.save(tmp_path / "m", {"a": [1, 2], "b": 3})
    assert ckpt.load_tree(ckpt.open(path, include="a/1")) == {"a": [None, 2]}


def looped():
    tree = {}
    tree["self"] = tree
    return tree


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"a/b": 1, "a": {"b": 2}}, "two values would be saved as 'a/b'"),
        ({1: 1, "1": 2}, "two values"),
        (np.zeros(2), "name a single tensor"),
        ({"x": np.array([1, None])}, "'x'.*only bytes or str"),
        ({"x": np.ma.masked_equal([1, 2], 1)}, "mask"),
        ({(1, 2): 3}, "string or a number"),
        (looped(), "contain itself"),
    ],
)
def test_what_cannot_be_saved_is_refused(tmp_path, tensors, message):
    with pytest.raises(ckpt.InvalidArgumentError, match=message):
        ckpt.save(tmp_path / "m", tensors)
    assert not list(tmp_path.iterdir())


def test_metadata_is_no_key_and_travels_with_a_copy(tmp_path):
    checkpoint = ckpt.open(ckpt.save(tmp_path / "m", {"x": 1}, metadata={"é": ""}))
    assert (checkpoint.metadata, list(checkpoint)) == ({"é": ""}, ["x"])
    assert ckpt.open(ckpt.save(tmp_path / "copy", checkpoint)).metadata == {"é": ""}
    with pytest.raises(ckpt.InvalidArgumentError, match="'step'"):
        ckpt.save(tmp_path / "m", {}, metadata={"step": 1})


def test_a_checkpoint_is_a_mapping_with_identity():
    checkpoint = ckpt.open(MODEL)
    assert list(checkpoint.keys()) == sorted(values.model())
    assert checkpoint != ckpt.open(MODEL) and len({checkpoint, checkpoint}) == 1
    assert checkpoint.get("nothing") is None and 3 not in checkpoint and "" not in checkpoint
    with pytest.raises(KeyError, match="did you mean 'layer_2/bias'"):
        checkpoint["layer2/bias"]
    with pytest.raises(IndexError, match=r"model\.ckpt.*'layer_2/bias'.*index 32"):
        checkpoint.read("layer_2/bias", 32)
    with pytest.raises(ckpt.InvalidArgumentError, match="float64"):
        checkpoint.read("layer_2/bias", out=np.empty(32))


def test_readable_names_work_but_keys_stay_raw():
    checkpoint = ckpt.open(FIXTURES / "tf/objects", include="net/kernel")
    assert list(checkpoint) == ["net/kernel/.ATTRIBUTES/VARIABLE_VALUE"]
    assert_same(checkpoint["net/kernel"], values.ramp(2, 3))


def test_a_missing_path_is_not_a_missing_key(tmp_path):
    with pytest.raises(FileNotFoundError) as caught:
        ckpt.open(tmp_path / "nothing")
    assert isinstance(caught.value, ckpt.NotFoundError) and not isinstance(caught.value, KeyError)


def test_progress_rises_to_the_total(tmp_path):
    tensors, saving, loading = {"big": np.zeros(5_000_000), "text": b"abc"}, [], []
    ckpt.save(tmp_path / "m", tensors, durable=False, progress=lambda *now: saving.append(now))
    ckpt.load(tmp_path / "m", progress=lambda *now: loading.append(now))
    for reports in saving, loading:
        assert reports == sorted(reports) and len(set(reports)) > 3
        assert reports[-1][0] == reports[-1][1] > 40_000_000


def test_a_listing_imports_nothing_heavy():
    program = """
import sys, ckpt
checkpoint = ckpt.open(sys.argv[1])
assert "bfloat16" in [str(checkpoint.info(key).dtype) for key in checkpoint]
heavy = {"tensorflow", "torch", "fsspec", "h5py", "ml_dtypes", "rich"} & set(sys.modules)
assert not heavy, heavy
"""
    subprocess.run([sys.executable, "-c", program, FIXTURES / "tf/dtypes"], check=True)


def test_a_merge_keeps_the_nesting_of_every_part(tmp_path):
    trees = {"opt": {"name": "adam", "fused": None}}, {"opt": {"betas": (0.9, 0.99)}, "step": 3}
    parts = [ckpt.save(tmp_path / f"part-{at}", tree) for at, tree in enumerate(trees)]
    merged = ckpt.load_tree(ckpt.merge(parts, tmp_path / "m"))
    assert merged == {"opt": {"name": "adam", "fused": None, "betas": (0.9, 0.99)}, "step": 3}


@pytest.mark.parametrize(
    "format", ["bundle", "safetensors", "torch", "npz", "hdf5", "flax", "dcp", "orbax"]
)
def test_an_array_that_changes_during_a_save_still_loads(tmp_path, monkeypatch, format):
    array, write_at = np.zeros(1 << 19, "f4"), LocalWriter.write_at

    def changing(self, offset, data):
        array[::1000] += 1
        write_at(self, offset, data)
        array[::1000] += 1

    monkeypatch.setattr(LocalWriter, "write_at", changing)
    path = ckpt.save(tmp_path / "m", {"w": array}, format=format)
    assert array[0] and ckpt.load(path)["w"].shape == array.shape


def test_a_key_with_brackets_names_only_itself(tmp_path):
    path = ckpt.save(tmp_path / "m", {"x[0]": np.zeros(1), "x0": np.ones(1), "x1": np.ones(1)})
    assert list(ckpt.load(path, exclude="x[0]")) == ["x0", "x1"]
    assert list(ckpt.load(path, include="x[1]")) == ["x1"]
