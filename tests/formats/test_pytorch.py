import json

import numpy as np
import pytest

import ckpt
from ckpt import errors
from tests.formats.support import assert_right_or_refused, cuts, flips, refuses
from tests.support import FIXTURES, assert_same


def model(torch):
    return torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))


@pytest.mark.heavy
@pytest.mark.parametrize("zipped", [True, False])
def test_a_state_dict_both_ways(tmp_path, torch, zipped):
    state = model(torch).state_dict()
    torch.save(state, tmp_path / "theirs.bin", _use_new_zipfile_serialization=zipped)
    theirs = ckpt.open(tmp_path / "theirs.bin")
    assert_same(theirs, {key: tensor.numpy() for key, tensor in state.items()})
    ours = torch.load(ckpt.save(tmp_path / "m.pt", theirs, metadata={"a": "b"}), weights_only=True)
    (restored := model(torch)).load_state_dict(ours)
    torch.testing.assert_close(restored.state_dict(), state, rtol=0, atol=0)


@pytest.mark.heavy
def test_a_training_checkpoint_keeps_its_nesting(tmp_path, torch):
    net = model(torch)
    optimizer = torch.optim.Adam(net.parameters())
    net(torch.randn(4, 3)).sum().backward()
    optimizer.step()
    saved = {"model": net.state_dict(), "optimizer": optimizer.state_dict(), "name": "run"}
    torch.save(saved, tmp_path / "theirs.pt")
    bundle = ckpt.convert(tmp_path / "theirs.pt", tmp_path / "bundle")
    assert "optimizer/state/0/exp_avg" in ckpt.open(bundle)
    ours = torch.load(ckpt.convert(bundle, tmp_path / "ours.pt"), weights_only=True)
    assert ours.pop("name") == saved.pop("name")
    torch.testing.assert_close(ours, saved, rtol=0, atol=0)
    optimizer.load_state_dict(ours["optimizer"])


@pytest.mark.heavy
def test_an_edited_tree_keeps_its_dtypes(tmp_path, torch):
    tree = ckpt.open(ckpt.save(tmp_path / "m", {"a": {"lr": 0.1, "w": np.ones(2)}, "b": 1}))
    edited = tree.select(exclude="b").cast("float32")
    assert_same(ckpt.load(path := ckpt.save(tmp_path / "m.pt", edited)), edited)
    assert list(torch.load(path, weights_only=True)["a"]) == ["lr", "w"]


@pytest.mark.heavy
def test_a_renamed_and_cast_training_file_is_still_one(tmp_path, torch):
    net = model(torch)
    optimizer = torch.optim.Adam(net.parameters())
    weights = {f"_orig_mod.{key}": value for key, value in net.state_dict().items()}
    torch.save({"model": weights, "optimizer": optimizer.state_dict()}, tmp_path / "in.pt")
    renames = [(r"_orig_mod\.", ""), ("^optimizer", "adam")]
    ckpt.convert(tmp_path / "in.pt", tmp_path / "out.pt", rename=renames, cast="float16")
    saved = torch.load(tmp_path / "out.pt", weights_only=True)
    assert type(saved) is dict and list(saved) == ["model", "adam"]
    assert saved["adam"] == optimizer.state_dict()
    torch.testing.assert_close(saved["model"], dict(net.half().state_dict()), rtol=0, atol=0)


@pytest.mark.heavy
def test_views_parameters_and_settings(tmp_path, torch):
    grid = torch.arange(6.0).reshape(2, 3)
    saved = {"t": grid.T, "p": torch.nn.Parameter(grid), "dtype": torch.half, "size": grid.shape}
    torch.save(saved, tmp_path / "m.pt")
    tree = ckpt.load_tree(tmp_path / "m.pt")
    assert (tree.pop("dtype"), tree.pop("size")) == ("torch.float16", (2, 3))
    tree["t"][...] = -1  # in the file they share memory
    assert_same(tree["p"], grid.numpy())


@pytest.mark.heavy
def test_pytorch_sees_no_object_graph(tmp_path, torch):
    original = ckpt.open(FIXTURES / "tf/objects", exclude="*ITERATOR*")
    loaded = torch.load(ckpt.save(tmp_path / "m.pt", original), weights_only=True)
    assert set(original) - set(loaded) == {"_CHECKPOINTABLE_OBJECT_GRAPH"}


@pytest.mark.heavy
def test_damage_never_gives_wrong_values(tmp_path, torch, long_mode):
    torch.save({"a": torch.arange(4)}, file := tmp_path / "m.pt")
    data, values = file.read_bytes(), {"a": np.arange(4)}
    assert_right_or_refused(file, flips(data, range(8) if long_mode else [4]), values)
    assert_right_or_refused(file, list(cuts(data))[:: 1 if long_mode else 13], values)


@pytest.mark.heavy
def test_the_shards_that_transformers_writes(tmp_path, torch):
    files = {key: f"pytorch_model-0000{n}-of-00002.bin" for n, key in enumerate(["a.w", "b.w"], 1)}
    for key, name in files.items():
        torch.save({key: torch.arange(3)}, tmp_path / name)
    listing = tmp_path / "pytorch_model.bin.index.json"
    listing.write_text(json.dumps({"metadata": {"total_size": 48}, "weight_map": files}, indent=2))
    for path in (listing, tmp_path / "pytorch_model.bin", tmp_path):
        assert_same(ckpt.load(path), dict.fromkeys(files, np.arange(3, dtype=np.int64)))
    torch.save({"c.w": torch.ones(1)}, tmp_path / files["b.w"])
    refuses(listing, errors.DataLossError, "'b.w', which its shards lack")
    (tmp_path / files["b.w"]).unlink()
    refuses(listing, errors.DataLossError, "00002-of-00002.bin' is missing")
