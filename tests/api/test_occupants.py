"""What a destination means, given its name and what already lies there."""

import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import ckpt
from ckpt.fs.resolving.resolve import resolve
from tests.support import FIXTURES, Store, assert_same

pytestmark = pytest.mark.filterwarnings("error")

W = {"w": np.ones((2, 3), np.float32)}
HALF = {"w": np.ones((2, 3), np.float16)}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["m", "m.ckpt", "m.bin", "m.pt", "m.pth.tar"])
@pytest.mark.parametrize("format", ["bundle", "torch", "safetensors", "npz", "hdf5"])
@pytest.mark.parametrize("is_open", [False, True])
def test_an_edit_in_place_keeps_the_format(name, format, is_open):
    ckpt.save(name, W, format=format, durable=False)
    with ckpt.open(name) as opened:
        src = opened if is_open else name
        ckpt.convert(src, f"./{name}", cast="half", overwrite=True, durable=False)
    with ckpt.open(name) as edited:
        assert (edited.format, os.path.exists(name)) == (format, format != "bundle")
        assert_same(edited, HALF)


def test_a_save_replaces_a_checkpoint_of_that_name_in_its_format():
    ckpt.save("last.ckpt", W, format="torch")
    ckpt.save("last.ckpt", HALF)
    assert os.listdir() == ["last.ckpt"]
    assert_same(ckpt.load("last.ckpt", format="torch"), HALF)


def test_what_ckpt_cannot_write_is_not_edited_in_place():
    shutil.copy(FIXTURES / "keras/keras3.keras", "model")
    shutil.make_archive("run", "zip", Path(ckpt.save("run/m", W)).parent)
    for name in "model", "run.zip":
        with pytest.raises(ckpt.InvalidArgumentError, match=r"cannot edit .* in place"):
            ckpt.convert(name, name, overwrite=True)
    assert sorted(os.listdir()) == ["model", "run", "run.zip"]


@pytest.mark.parametrize("format", [None, "npz"])
@pytest.mark.parametrize("name", ["m.data-00000-of-00001", "m.index", "m.meta"])
def test_a_file_of_a_bundle_is_no_destination(name, format):
    ckpt.save("m", W)
    with pytest.raises(ckpt.InvalidArgumentError, match=r"one file of (a|the) bundle"):
        ckpt.convert("m", name, format=format, overwrite=True)
    assert_same(ckpt.load("m"), W)


@pytest.mark.parametrize("format", [None, "safetensors"])
def test_a_listed_shard_must_keep_its_keys(format):
    ckpt.save("m.safetensors", W | {"v": W["w"]}, max_shard_size=24)
    shard = "m-00001-of-00002.safetensors"
    with pytest.raises(ckpt.InvalidArgumentError, match="no longer fit the list"):
        ckpt.save(shard, {"x": W["w"]}, format=format)
    ckpt.save(shard, HALF)
    assert_same(ckpt.load("m.safetensors"), HALF | {"v": W["w"]})


def test_the_index_of_another_program_is_left_alone():
    for name in "emb.npz.index", "emb.index":
        Path(name).write_bytes(b"IxF2 a search index")
    assert_same(ckpt.load(ckpt.save("emb.npz", W, overwrite=False)), W)
    with pytest.raises(ckpt.FailedPreconditionError, match="not a checkpoint's index"):
        ckpt.save("emb", W)
    assert {file.read_bytes() for file in Path().glob("*.index")} == {b"IxF2 a search index"}


@pytest.mark.parametrize("kind", ["object store", "memory"])
def test_a_remote_save_replaces_a_damaged_index_but_no_foreign_one(kind, tmp_path):
    folder = f"memory://{tmp_path.name}" if kind == "memory" else Store().url
    ckpt.save(f"{folder}/m", W)
    for name in "m", "emb":
        resolve(f"{folder}/{name}.index").write_bytes(b"IxF2 a search index")
    with pytest.raises(ckpt.FailedPreconditionError, match="not a checkpoint's index"):
        ckpt.save(f"{folder}/emb", W)
    assert resolve(f"{folder}/emb.index").read_bytes() == b"IxF2 a search index"
    assert [name for name in resolve(folder).children() if "emb" in name] == ["emb.index"]
    assert_same(ckpt.load(ckpt.save(f"{folder}/m", HALF)), HALF)


def test_a_damaged_bundle_is_replaced():
    Path(f"{ckpt.save('m', W)}.index").write_bytes(b"garbage, and more of it")
    assert_same(ckpt.load(ckpt.save("m", HALF)), HALF)


def test_the_name_of_an_empty_temporary_file_is_a_prefix():
    Path("tmp").touch()
    assert os.path.exists(f"{ckpt.save('tmp', W)}.index")


OTHERS_NAMES = ["a.pth.tar", "a.safetenors", "a.tflite", "a.mlmodel", "a.PKL", "a.weights.json"]


@pytest.mark.parametrize("name", OTHERS_NAMES)
def test_a_name_that_stands_for_another_format_is_refused(name):
    ckpt.save("m", W)
    before = sorted(os.listdir())
    for write in (
        lambda: ckpt.save(name, W),
        lambda: ckpt.save_async(name, W),
        lambda: ckpt.convert("m", name),
        lambda: ckpt.Writer(name),
        lambda: ckpt.merge(["m"], name),
    ):
        with pytest.raises(ckpt.InvalidArgumentError, match=r"stands for.*format="):
            write()
    assert sorted(os.listdir()) == before


@pytest.mark.parametrize("name", OTHERS_NAMES)
def test_a_bundle_that_an_earlier_version_wrote_under_such_a_name_opens(name):
    for file in FIXTURES.glob("tf/model.ckpt.*"):
        shutil.copy(file, file.name.replace("model.ckpt", name))
    for path in name, ".":
        assert_same(ckpt.load(path), ckpt.load(FIXTURES / "tf/model.ckpt"))
    ckpt.save(name, W, format="bundle")
    ckpt.convert(name, name, cast="half", overwrite=True)
    assert_same(ckpt.load(name, format="bundle"), HALF)


@pytest.mark.parametrize("name", ["m.ckpt", "m.ckpt-5", "resnet.v2", "loss-0.5", "m.best"])
def test_any_other_name_is_a_prefix(name):
    assert os.path.exists(f"{ckpt.save(name, W)}.index")


@pytest.mark.parametrize("dry_run", [False, True])
def test_weights_that_keras_cannot_load_are_refused(dry_run):
    with pytest.raises(ckpt.InvalidArgumentError, match=r"plain \.h5, with format='keras'"):
        ckpt.convert(FIXTURES / "keras/keras2_tf", "m.weights.h5", dry_run=dry_run)
    assert not os.listdir()


def test_a_name_that_promises_keras_layout_needs_it_or_a_format():
    with pytest.raises(ckpt.InvalidArgumentError, match=r"only its own layout.*format='hdf5'"):
        ckpt.save("m.weights.h5", W)
    assert not os.listdir()
    assert_same(ckpt.load(ckpt.save("m.weights.h5", W, format="hdf5")), W)


def test_a_layout_that_keras_will_not_find_is_refused():
    with pytest.raises(ckpt.InvalidArgumentError, match=r"ends in \.weights\.h5"):
        ckpt.convert(FIXTURES / "keras/keras3.keras", "m.h5")
    with pytest.raises(ckpt.InvalidArgumentError, match="no dtype for"):
        ckpt.convert(FIXTURES / "keras/keras2_model.h5", "b.h5", cast="bfloat16")


def test_attributes_follow_their_groups_and_datasets():
    with h5py.File("m.h5", "w") as file:
        file.update({"a/w": W["w"], "gone/w": W["w"]})
        file.create_group("a/empty").attrs["n"] = 3
        file.attrs.update(config="é" * 70_000, link=file["a"].ref)
        file["a"].attrs["unit"], file["a/w"].attrs["axes"] = np.bytes_("m"), ["x", "y"]
    ckpt.convert("m.h5", "new.h5", exclude="gone/*", rename=[("^a/", "b/c/")])
    with h5py.File("new.h5") as file:
        assert (list(file), file.attrs["config"]) == (["b"], "é" * 70_000)
        assert (file["b/c"].attrs["unit"], file["b/c/empty"].attrs["n"]) == (b"m", 3)
        assert list(file["b/c/w"].attrs["axes"]) == ["x", "y"]


@pytest.mark.parametrize("format", [None, "bundle"])
def test_a_short_name_beside_its_stored_key_is_refused(format):
    stored = ckpt.load(ckpt.save("m", W, object_graph=True))
    with pytest.raises(ckpt.InvalidArgumentError, match=r"would restore 'w/.ATTRIB.*ignore 'w'"):
        ckpt.save("m", stored | HALF, format=format)
    assert_same(ckpt.load("m"), stored)


def test_tf2_keys_need_their_graph_or_a_format():
    with ckpt.open(ckpt.save("m", {"net": W}, object_graph=True)) as c:
        with pytest.raises(ckpt.InvalidArgumentError, match=r"no object graph.*object_graph=True"):
            ckpt.save("net", c.select("net/*"))
        assert not os.path.exists("net.index")
        assert len(ckpt.load(ckpt.save("net", c.select("net/*"), object_graph=True))) == 2
        assert len(ckpt.load(ckpt.save("net", c.select("net/*"), format="bundle"))) == 1


def test_a_ckpt_file_from_lightnings_needs_a_format():
    ckpt.save("last.ckpt", W, format="torch")
    with pytest.raises(ckpt.InvalidArgumentError, match=r"may mean.*'bundle' or 'torch'"):
        ckpt.convert("last.ckpt", "small.ckpt")
    assert os.listdir() == ["last.ckpt"]
    assert ckpt.open(ckpt.convert("last.ckpt", "small.ckpt", format="torch")).format == "torch"
