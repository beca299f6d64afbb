import os
import subprocess
import sys

import numpy as np
import pytest

import ckpt
from ckpt import errors
from ckpt.api.checkpoint import as_source
from ckpt.formats.registry import for_writing
from ckpt.fs.location import NewFile
from ckpt.saving.destination import Destination
from tests.support import FIXTURES, ROOT, assert_same

OLD, NEW = {"w": np.zeros(3)}, {"w": np.ones(3)}


@pytest.mark.parametrize(
    ("path", "asked", "format"),
    [
        ("model.ckpt", None, "bundle"),
        ("run.h5/step-1.5", None, "bundle"),
        ("MODEL.H5", None, "hdf5"),
        ("m.weights.hdf5", None, "hdf5"),
        ("s3://b/m.SafeTensors", None, "safetensors"),
        ("m.safetensors.index.json", None, "safetensors"),
        ("m.npz", None, "npz"),
        ("m.pth", None, "torch"),
        ("m.bin", "PyTorch", "torch"),
        ("m.h5", "keras", "keras"),
        ("m.keras", None, "keras"),
        ("m.npz", "bundle", "bundle"),
    ],
)
def test_the_for_writing_a_name(path, asked, format):
    assert for_writing(path, asked).name == format


@pytest.mark.parametrize("end", ["BIN", "npy", "gguf", "onnx", "zarr", "pb", "index"])
def test_names_that_promise_another_format_are_refused(end):
    with pytest.raises(errors.InvalidArgumentError, match=f"{end.lower()}.*--format"):
        for_writing(f"m.{end}")


@pytest.mark.parametrize(
    ("path", "asked", "message"),
    [("out/", None, "folder"), ("..", "npz", "folder"), ("m", "gguf", "safetensors")],
)
def test_other_refusals(path, asked, message):
    with pytest.raises(errors.InvalidArgumentError, match=message):
        for_writing(path, asked)


def test_all_that_does_not_fit_is_named_before_writing(tmp_path):
    tensors = {"words": np.array(["a"]), "z": np.ones(1, complex), "w": np.ones(1)}
    assert Destination.of("m.safetensors").fit(as_source(tensors), True)[1].keys() == {"words", "z"}
    assert Destination.of("m").fit(as_source(tensors), True)[1] == {}
    with pytest.raises(errors.InvalidArgumentError, match=r"(?s)'words'.*'z'.*--exclude"):
        ckpt.save(tmp_path / "new/m.safetensors", tensors)
    assert os.listdir(tmp_path) == []


def test_an_object_graph_without_room_is_left_out(tmp_path):
    tensors = {**NEW, "_CHECKPOINTABLE_OBJECT_GRAPH": bytes(33 << 20)}
    assert_same(ckpt.load(ckpt.save(tmp_path / "m.safetensors", tensors)), NEW)


def test_overwriting(tmp_path, suffix):
    path = ckpt.save(tmp_path / f"new/folder/m{suffix}", OLD, overwrite=False)
    with pytest.raises(errors.AlreadyExistsError, match="--force"):
        ckpt.save(path, NEW, overwrite=False)
    assert_same(ckpt.load(path), OLD)
    (tmp_path / "new/folder/.ckpt-0123abcd").write_bytes(b"left by a dead writer")
    assert_same(ckpt.load(ckpt.save(path, NEW)), NEW)
    assert os.listdir(tmp_path / "new/folder") == [f"m{suffix}"]


def test_a_failed_save_leaves_the_old_file(tmp_path, suffix):
    path = ckpt.save(tmp_path / f"m{suffix}", OLD)

    def interrupt(done, total):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ckpt.save(path, NEW, progress=interrupt)
    assert_same(ckpt.load(path), OLD)
    assert os.listdir(tmp_path) == [f"m{suffix}"]


def test_a_full_disk_is_reported_as_such(tmp_path, suffix, monkeypatch):
    def filling(real):
        def write(self, *arguments):
            if len(arguments[-1]) > 10_000:
                raise errors.ResourceExhaustedError("no space left")
            real(self, *arguments)

        return write

    for name in ("write", "write_at"):
        monkeypatch.setattr(NewFile, name, filling(getattr(NewFile, name)))
    with pytest.raises(errors.ResourceExhaustedError, match="no space left"):
        ckpt.save(tmp_path / f"m{suffix}", {"w": np.ones(100_000)})
    assert os.listdir(tmp_path) == []


def test_a_folder_is_not_replaced(tmp_path, suffix):
    (tmp_path / f"m{suffix}").mkdir()
    with pytest.raises(errors.FailedPreconditionError, match="folder"):
        ckpt.save(tmp_path / f"m{suffix}", NEW)


def test_a_file_replaces_a_bundle_of_its_name(tmp_path):
    path = ckpt.save(tmp_path / "m", OLD)
    with pytest.raises(errors.AlreadyExistsError):
        ckpt.save(path, NEW, format="npz", overwrite=False)
    assert_same(ckpt.load(ckpt.save(path, NEW, format="npz")), NEW)


def test_a_format_without_shards_says_so(tmp_path):
    with pytest.raises(errors.InvalidArgumentError, match="one file"):
        ckpt.save(tmp_path / "m.npz", NEW, max_shard_size=10)


def test_a_bundle_loads_no_other_format():
    folder = ROOT / "ckpt/formats"
    packages = {file.parent.name for file in folder.glob("*/__init__.py")} - {"common", "finding"}
    code = "import ckpt, sys; len(ckpt.open(sys.argv[1])); print(*sys.modules)"
    command = [sys.executable, "-c", code, FIXTURES / "tf/model.ckpt.index"]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    # A package itself may load, to say how its format is recognised, but none of its modules.
    used = {p for p in packages for name in loaded if name.startswith(f"ckpt.formats.{p}.")}
    assert used == {"bundle"} < packages
    assert not {"h5py", "torch"} & {*loaded}
