"""The files that Keras wrote in fixtures/keras, and the export, without Keras."""

import json
import shutil
import tempfile
import zipfile
from contextlib import closing

import h5py
import ml_dtypes
import numpy as np
import pytest

import ckpt
from ckpt.formats.finding.locate import open_source
from ckpt.formats.keras.writer import unused
from ckpt.fs.resolving.resolve import resolve
from tests.support import FIXTURES, assert_same

KERAS = FIXTURES / "keras"
#: Keras 2 puts a nested model's moving statistics last. Keras 3 keeps them with their layer.
KERAS2_ORDER, KERAS3_ORDER = list(range(12)), [0, 1, 2, 3, 4, 5, 8, 9, 6, 7, 10, 11]

pytestmark = pytest.mark.filterwarnings("ignore:.*nothing frozen")


def numbers(path):
    """Which of the model's weights each tensor is, in the order of the data."""
    with closing(open_source(resolve(path))) as source:
        arrays = source.load([key for key in source.order() if "optimizer" not in key])
    for array in arrays:
        assert_same(array.ravel(), array.flat[0] + np.arange(array.size, dtype="float32"))
    return [array.flat[0] / 100 for array in arrays]


@pytest.mark.parametrize(
    ("name", "key", "order"),
    [
        ("keras2_weights.h5", "a_head/a_head/bias:0", KERAS2_ORDER),
        ("keras2_model.h5", "model_weights/a_head/a_head/bias:0", KERAS2_ORDER),
        ("keras3.weights.h5", "layers/dense/vars/1", KERAS3_ORDER),
        ("keras3.keras", "layers/dense/vars/1", KERAS3_ORDER),
        ("sharded.weights.json", "layers/dense/vars/1", KERAS3_ORDER),
    ],
)
def test_weights_come_in_the_models_order(name, key, order):
    assert numbers(KERAS / name) == order
    assert_same(ckpt.load(KERAS / name, mmap=True)[key], np.float32([1100]))


def test_bfloat16():
    kernel = ckpt.load(KERAS / "bfloat16.weights.h5")["layers/dense/vars/0"]
    assert_same(kernel, (np.arange(6).reshape(2, 3) / 2).astype(ml_dtypes.bfloat16))


def test_long_lists_of_names_are_joined(tmp_path):
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file.attrs["layer_names0"], file.attrs["layer_names1"] = np.bytes_(["c", "a"]), ["b"]
        for name, number in zip("abc", [100, 200, 0], strict=True):
            file[f"{name}/w"] = np.float32([number])
            file[name].attrs["weight_names"] = [b"w"]
    assert numbers(tmp_path / "m.h5") == [0, 1, 2]


def test_numbered_weights_sort_as_numbers(tmp_path):
    with h5py.File(tmp_path / "m.weights.h5", "w") as file:
        for name in sorted(map(str, range(12))):
            file[f"layers/big/vars/{name}"] = np.float32([100 * int(name)])
    assert numbers(tmp_path / "m.weights.h5") == list(range(12))


def test_an_archive_is_checked_against_its_checksum(tmp_path):
    data = bytearray((KERAS / "keras3.keras").read_bytes())
    data[data.index(np.float32([1000, 1001]).tobytes())] ^= 1
    (tmp_path / "m.keras").write_bytes(data)
    with pytest.raises(ckpt.DataLossError, match=r"m\.keras: the checksum.*verify=False"):
        ckpt.load(tmp_path / "m.keras")
    assert ckpt.load(tmp_path / "m.keras", verify=False)["layers/dense/vars/0"][0, 0] != 1000
    (tmp_path / "m.keras").write_bytes(data[:-200])
    with pytest.raises(ckpt.DataLossError, match=r"m\.keras.*cut short"):
        ckpt.open(tmp_path / "m.keras")


def test_an_archive_that_was_compressed_again(tmp_path, monkeypatch):
    (spool := tmp_path / "spool").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(spool))
    with (
        zipfile.ZipFile(KERAS / "keras3.keras") as stored,
        zipfile.ZipFile(tmp_path / "m.keras", "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in stored.namelist():
            packed.writestr(name, stored.read(name))
    assert numbers(tmp_path / "m.keras") == KERAS3_ORDER
    assert not list(spool.iterdir())


@pytest.fixture
def shards(tmp_path):
    for file in KERAS.glob("sharded*"):
        shutil.copy(file, tmp_path)
    return tmp_path / "sharded.weights.json"


def test_a_missing_shard_is_named(shards):
    shards.with_name("sharded_00001.weights.h5").unlink()
    with pytest.raises(ckpt.DataLossError, match=r"sharded_00001\.weights\.h5 is missing"):
        ckpt.open(shards)


@pytest.mark.parametrize("entry", ["../sharded_00000.weights.h5", ["/x"], "..", 3, [None], [[]]])
def test_a_shard_is_a_file_beside_the_list(shards, entry):
    shards.write_text(json.dumps({"weight_map": {"/vars": entry}}))
    with pytest.raises(ckpt.DataLossError, match="not a usable list of shards"):
        ckpt.open(shards)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_shard_list_saved_by_an_editor(shards, encoding):
    shards.write_text(shards.read_text(), encoding, newline="\r\n")
    assert numbers(shards) == KERAS3_ORDER


def by_position(path):
    """The weights of each layer, found as Keras finds them."""
    with h5py.File(path) as file:
        groups = [file[name] for name in file.attrs["layer_names"]]
        layers = [[group[n][...].tolist() for n in group.attrs["weight_names"]] for group in groups]
    return list(filter(None, layers))


@pytest.mark.parametrize(
    ("name", "edits"),
    [
        ("keras2_tf", {}),
        ("keras2_tf", {"strip_optimizer": True}),
        ("two_models-1", {"exclude": "other/*"}),
    ],
)
def test_the_export_is_what_keras_2_writes(tmp_path, name, edits):
    with pytest.warns(RuntimeWarning, match="'layer_with_weights-2'.*nothing frozen"):
        path = ckpt.convert(KERAS / name, tmp_path / "m.h5", format="keras", **edits)
    assert by_position(path) == by_position(KERAS / "keras2_weights.h5")
    assert numbers(path) == KERAS2_ORDER


@pytest.mark.parametrize(
    ("name", "target", "message"),
    [
        ("keras2_tf", "m.weights.h5", r"plain \.h5"),
        ("keras3.keras", "m.h5", r"ends in \.weights\.h5"),
        ("keras2_tf", "m", r"ends in \.h5"),
        ("../frozen/0.1/one.h5", "m.h5", "no object graph, so the order .* cannot be known"),
        ("two_models-1", "m.h5", "several models: 'model', 'other'.*--exclude 'other/"),
    ],
)
def test_what_the_export_refuses(tmp_path, name, target, message):
    with pytest.raises(ckpt.InvalidArgumentError, match=message):
        ckpt.convert(KERAS / name, tmp_path / target, format="keras")
    assert not list(tmp_path.iterdir())


def test_unused_is_all_but_the_weights():
    with closing(open_source(resolve(KERAS / "keras2_tf"))) as source:
        kept = source.infos().keys() - unused(source).keys()
        assert kept == {key for key in source.infos() if key.startswith("layer_with_weights")}


def test_a_tensor_outside_the_graph_is_not_dropped_silently(tmp_path):
    tensors = ckpt.load(KERAS / "keras2_tf") | {"extra": np.ones(2)}
    with pytest.raises(ckpt.InvalidArgumentError, match="'extra': the object graph does not say"):
        ckpt.save(tmp_path / "m.h5", tensors, format="keras")


def test_a_weight_that_the_graph_names_must_be_there(tmp_path):
    tensors = ckpt.load(KERAS / "keras2_tf")
    del tensors["layer_with_weights-3/bias/.ATTRIBUTES/VARIABLE_VALUE"]
    with pytest.raises(ckpt.InvalidArgumentError, match=r"layer_with_weights-3/bias.*lacks"):
        ckpt.save(tmp_path / "m.h5", tensors, format="keras")


def test_a_compressed_archive_is_checked_against_its_checksum(tmp_path):
    with zipfile.ZipFile(file := tmp_path / "m.keras", "w", zipfile.ZIP_DEFLATED) as packed:
        packed.write(KERAS / "keras3.weights.h5", "model.weights.h5")
        crc = packed.getinfo("model.weights.h5").CRC.to_bytes(4, "little")
    assert numbers(file) == KERAS3_ORDER
    file.write_bytes(file.read_bytes().replace(crc, bytes(4)))
    with pytest.raises(ckpt.DataLossError, match=r"m\.keras.*CRC"):
        ckpt.open(file)
