"""ckpt's notes count only as far as they still fit the file, which other tools may have changed."""

import json
import shutil
import zipfile

import h5py
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import ckpt
from ckpt.fs.resolving.resolve import resolve
from tests.formats.support import refuses
from tests.support import Store, assert_same, assert_same_tree


def rewrite(path, **changed):
    """Change some tensors with the format's own library, and keep the notes."""
    if path.suffix == ".safetensors":
        with safe_open(path, "np") as file:
            metadata = file.metadata()
        save_file(load_file(path) | changed, path, metadata)
    elif path.suffix == ".h5":
        with h5py.File(path, "r+") as file:
            for key, array in changed.items():
                if key in file and (file[key].dtype, file[key].shape) == (array.dtype, array.shape):
                    file[key][...] = array
                else:
                    file.pop(key, None)
                    file[key] = array
    else:
        with zipfile.ZipFile(path) as archive, np.load(path) as old:
            comment, arrays = archive.comment, dict(old)
        np.savez(path, **arrays | changed)
        with zipfile.ZipFile(path, "a") as archive:
            archive.comment = comment


@pytest.fixture(params=[".safetensors", ".npz", ".h5"])
def path(request, tmp_path):
    return tmp_path / f"m{request.param}"


def tied():
    weight = np.arange(4.0)
    return {"embedding": weight, "equal": weight.copy(), "head": weight}


def is_tied(path, **options):
    tree = ckpt.load_tree(path, **options)
    assert tree["equal"] is not tree["embedding"]
    return tree["head"] is tree["embedding"]


def test_an_overlay_knows_the_ties(path):
    ckpt.save(path, tied())
    over = ckpt.save(path.with_name("over"), {"embedding": np.ones(4)})
    with pytest.raises(ckpt.InvalidArgumentError, match="tied 'head'"):
        ckpt.convert(path, path, overlay=over, overwrite=True)
    ckpt.convert(path, path, overlay=over, overwrite=True, ties="keep")
    assert_same(ckpt.load(path), tied() | {"embedding": np.ones(4), "head": np.ones(4)})
    assert is_tied(path)
    assert not is_tied(path, verify=False)


@pytest.mark.parametrize("key", ["embedding", "head"])
def test_a_tie_ends_when_another_tool_changes_one_tensor(path, key):
    ckpt.save(path, tied())
    rewrite(path, **{key: np.ones(4)})
    assert_same(ckpt.load(path), tied() | {key: np.ones(4)})
    assert not is_tied(path)


@pytest.mark.parametrize("changed", ["embedding", "head"])
@pytest.mark.parametrize("tool", ["library", "ckpt"])
def test_a_tie_across_shards(tmp_path, changed, tool):
    path = ckpt.save(tmp_path / "m.safetensors", tied(), max_shard_size=32)
    assert is_tied(path)
    (shard,) = [each for each in tmp_path.glob("m-*") if changed in load_file(each)]
    if tool == "ckpt":
        ckpt.save(shard, {changed: np.ones(4)})
    else:
        rewrite(shard, **{changed: np.ones(4)})
    assert_same(ckpt.load(path), tied() | {changed: np.ones(4)})


@pytest.mark.parametrize(("old", "new"), [(0, 0.95), (True, 5), (0.5, 2**60 + 1), ("none", 0.5)])
def test_a_setting_that_another_tool_gave_another_type(path, old, new):
    ckpt.save(path, {"w": np.ones(1), "best": old})
    rewrite(path, best=np.array(new))
    for each in path, ckpt.convert(path, path.with_suffix(".pt")):
        assert_same_tree(ckpt.load_tree(each), {"w": np.ones(1), "best": new})


@pytest.mark.heavy
def test_a_narrow_setting_that_pytorch_changed(torch, tmp_path):
    ckpt.save(narrow := tmp_path / "m.h5", {"best": 0})
    rewrite(narrow, best=np.int8(0))
    state = torch.load(path := ckpt.convert(narrow, tmp_path / "m.pt"))
    assert ckpt.load(path)["best"].dtype == np.int8
    state["best"] = 0.95
    torch.save(state, path)
    assert ckpt.load_tree(path) == {"best": 0.95}


def sharded(folder, values=(0, 1, 2), size=8):
    tensors = {f"w{number}": np.float64([value]) for number, value in enumerate(values)}
    ckpt.save(folder / "m.safetensors", tensors, max_shard_size=size)
    return sorted(folder.glob("m-*"))


def edit_list(folder, edit):
    fields = json.loads((listing := folder / "m.safetensors.index.json").read_text())
    edit(fields["weight_map"])
    listing.write_text(json.dumps(fields))


@pytest.mark.parametrize("copied", [[0], [1], [2], [0, 1]])
def test_shards_of_two_saves(tmp_path, copied):
    sharded(old := tmp_path / "old")
    new = sharded(tmp_path / "new", (5, 1, 7))
    for number in copied:
        shutil.copy(new[number], old)
    refuses(old, ckpt.DataLossError, "different saves.*verify=False")
    assert not ckpt.verify(old).ok
    assert len(ckpt.load(old, verify=False)) == 3
    for shard in new:
        shutil.copy(shard, old)
    assert ckpt.verify(old).ok


def test_equal_values_give_equal_shards_on_any_storage(tmp_path):
    shards, store = sharded(tmp_path), Store()
    ckpt.save(f"{store.url}/m.safetensors", ckpt.load(tmp_path), max_shard_size=8)
    for shard in shards:
        assert resolve(f"{store.url}/{shard.name}").read_bytes() == shard.read_bytes()


@pytest.mark.parametrize("key", ["w0", "w2"])
def test_a_list_that_lost_a_shard(tmp_path, key):
    sharded(tmp_path)
    edit_list(tmp_path, lambda files: files.pop(key))
    refuses(tmp_path, ckpt.DataLossError, "2 of the 3")
    assert not ckpt.verify(tmp_path).ok


@pytest.mark.parametrize("rewritten", [[0], [1], [2], [0, 1, 2]])
def test_shards_that_another_tool_rewrote_raise_no_alarm(tmp_path, rewritten):
    shards = sharded(tmp_path)
    for number in rewritten:
        rewrite(shards[number], **{f"w{number}": np.float64([9])})
    assert ckpt.verify(tmp_path).ok


def test_shards_that_another_tool_joined_raise_no_alarm(tmp_path):
    _, second, third = sharded(tmp_path)
    rewrite(second, **load_file(third))
    third.unlink()
    edit_list(tmp_path, lambda files: files.update(w2=second.name))
    assert list(ckpt.load(tmp_path)) == ["w0", "w1", "w2"]
