"""A file is never replaced by less than it was."""

import argparse
import pickle
import shutil
from collections import Counter, OrderedDict

import h5py
import numpy as np
import pytest

import ckpt
from tests.robustness.forging import written, zipped


def pickled(folder, value):
    return written(folder / "m.pt", zipped({"m/data.pkl": pickle.dumps(value, 2)}))


def assert_kept(path, lost):
    before = path.read_bytes()
    with ckpt.open(path) as opened:
        for edit in (
            lambda: ckpt.convert(path, path, overwrite=True),
            lambda: ckpt.convert(path.parent, path, overwrite=True, dry_run=True),
            lambda: ckpt.save(path, opened.select("*")),
            lambda: ckpt.save_async(path, opened).result(),
        ):
            with pytest.raises(ckpt.InvalidArgumentError, match=f"{lost}.*another name"):
                edit()
        assert path.read_bytes() == before
        assert set(ckpt.load(ckpt.save(path.with_stem("other"), opened))) == set(opened)
    assert list(ckpt.load(ckpt.save(path, {"new": np.ones(1)}))) == ["new"]


@pytest.mark.parametrize(
    ("value", "lost"),
    [
        ({"args": argparse.Namespace(lr=1)}, "argparse.Namespace"),
        ({"kind": argparse.Namespace}, "argparse.Namespace"),
        ({"best": np.float32(1)}, "numpy"),
        ({"scores": {(1, 2): 3}}, "tuple as a key"),
        (3, "outside any dict"),
    ],
)
def test_a_pickled_object(tmp_path, value, lost):
    assert_kept(pickled(tmp_path, value), lost)


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_is_not_replaced_by_its_member(tmp_path, kind):
    ckpt.save(tmp_path / "in/w.pt", {"w": np.ones(2)})
    path = shutil.make_archive(str(tmp_path / "m"), kind, tmp_path / "in")
    (tmp_path / "link").symlink_to(path)
    for source in path, f"{path}/w.pt", tmp_path / "link":
        with pytest.raises(ckpt.InvalidArgumentError, match=r"archive.*member w\.pt"):
            ckpt.convert(source, path, overwrite=True, format="torch")


@pytest.mark.parametrize("name", ["m.pt", "m.h5"])
def test_bytes_after_the_end(tmp_path, name):
    path = tmp_path / name
    ckpt.save(path, {"w": np.ones(2)})
    assert_kept(written(path, path.read_bytes() + b"signed"), "bytes after its end")


def test_plain_values_are_written_back(tmp_path):
    kept = OrderedDict(a=[1, (2.5, None)], b={3: b"x", 4: b""}, c=Counter([1]), d=1j)
    path = pickled(tmp_path, kept | {"junk": 0, "more": 1})
    for key in "junk", "more":
        ckpt.convert(path, path, exclude=key, overwrite=True)
    assert ckpt.load_tree(path) == kept


def test_unicode_in_an_npz(tmp_path):
    np.savez(path := tmp_path / "m.npz", labels=np.array(["cat"]))
    assert_kept(path, "numpy.str_")


def test_a_user_block(tmp_path):
    with h5py.File(path := tmp_path / "m.h5", "w", userblock_size=512) as file:
        file["w"] = np.ones(2)
    assert_kept(path, "user block")


def test_dimension_scales(tmp_path):
    with h5py.File(path := tmp_path / "m.h5", "w") as file:
        file["w"], file["x"] = np.ones(2), np.arange(2)
        file["w"].dims[0].attach_scale(file["x"])
    assert_kept(path, "dimension scales")


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("lost", ["qtensor", "sparse_tensor", "Linear", "__torch__", "legacy"])
def test_what_pytorch_saves(torch, tmp_path, lost):
    path, layer = tmp_path / "m.pt", torch.nn.Linear(2, 2)
    if lost == "__torch__":
        torch.jit.save(torch.jit.script(layer), path)
    elif lost == "legacy":
        torch.save(layer, path, _use_new_zipfile_serialization=False)
        lost = "Linear"
    else:
        values = {
            "qtensor": {"w": torch.quantize_per_tensor(torch.eye(2), 0.1, 0, torch.qint8)},
            "sparse_tensor": {"w": torch.eye(2).to_sparse()},
            "Linear": layer,
        }
        torch.save(values[lost], path)
    assert_kept(path, lost)


@pytest.mark.heavy
def test_a_training_state_of_pytorch_is_edited(torch, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3])
    model(torch.randn(3, 2)).sum().backward()
    optimizer.step()
    state = [each.state_dict() for each in (model, optimizer, schedule)]
    torch.save({"state": state, "alpha": model[0].bias, "junk": 0}, path := tmp_path / "m.pt")
    edited = torch.load(ckpt.convert(path, path, exclude="junk", overwrite=True))
    assert list(edited) == ["state", "alpha"]
    for each, own in zip((model, optimizer, schedule), edited["state"], strict=True):
        each.load_state_dict(own)


@pytest.mark.parametrize(
    "key", ["model_weights/dense/sequential/dense/kernel", "dense/dense/kernel:0"]
)
def test_the_weights_of_keras_do_not_come_back_without_their_lists(tmp_path, key):
    middle = ckpt.save(tmp_path / "m.safetensors", {key: np.ones(2)})
    with pytest.raises(ckpt.InvalidArgumentError, match=r"Keras would not load.*format='hdf5'"):
        ckpt.convert(middle, tmp_path / "m.h5")
    assert list(ckpt.load(ckpt.convert(middle, tmp_path / "m.h5", format="hdf5"))) == [key]
    ckpt.save(tmp_path / "own.h5", {"model_weights": {"dense": {"kernel": np.ones(2)}}})
