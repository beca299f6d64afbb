"""A mapped load copies nothing, and what a program writes to it reaches nothing else."""

import errno
import io
import mmap

import numpy as np
import pytest

import ckpt
from ckpt import errors
from ckpt.fs import private_pages
from ckpt.fs.private_pages import is_privately_mapped
from ckpt.storage import versioned_files

NAMES = ["m", "m.safetensors", "m.pt"]
VALUES = np.arange(4096, dtype="f4")


def contents(folder):
    return {path: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("name", NAMES)
def test_a_write_changes_neither_the_file_nor_another_load(tmp_path, name):
    path = ckpt.save(tmp_path / name, {"layer": {"w": VALUES}, "step": 3})
    before = contents(tmp_path)
    with ckpt.open(path) as checkpoint:
        first = ckpt.load_tree(checkpoint, mmap=True)
        assert is_privately_mapped(first["layer"]["w"]) and first["step"] == 3
        first["layer"]["w"] += 1
        np.testing.assert_array_equal(ckpt.load(checkpoint, mmap=True)["layer/w"], VALUES)
    np.testing.assert_array_equal(first["layer"]["w"], VALUES + 1)
    assert contents(tmp_path) == before


def test_a_mapped_step_outlives_its_files(tmp_path):
    manager = ckpt.CheckpointManager(tmp_path, max_to_keep=1)
    manager.save(1, {"w": VALUES})
    _, tree = manager.load_tree(mmap=True)
    assert is_privately_mapped(tree["w"])
    tree["w"][0] = -1
    manager.save(2, tree)
    np.testing.assert_array_equal(tree["w"][1:], VALUES[1:])
    np.testing.assert_array_equal(manager.load_tree()[1]["w"], tree["w"])


def test_edits_that_keep_the_values_keep_the_map(tmp_path):
    path = ckpt.save(tmp_path / "m", {"a": VALUES, "b": VALUES.astype("f2"), "c": VALUES + 1})
    loaded = ckpt.load(path, mmap=True, exclude="c", rename={"a": "z"}, cast="float32")
    assert {key: is_privately_mapped(each) for key, each in loaded.items()} == {"b": 0, "z": 1}
    assert not any(each.flags.writeable for each in loaded.values())


@pytest.mark.parametrize("name", NAMES)
def test_ties_are_kept_by_load_tree_and_parted_by_load(tmp_path, name):
    path = ckpt.save(tmp_path / name, {"a": VALUES, "b": VALUES})
    tree, flat = ckpt.load_tree(path, mmap=True), ckpt.load(path, mmap=True)
    assert tree["a"] is tree["b"]
    assert all(map(is_privately_mapped, flat.values()))
    assert not np.shares_memory(flat["a"], flat["b"])


def test_a_stores_own_memory_is_never_written_to(tmp_path):
    file, url = io.BytesIO(), f"memory://{tmp_path.name}/m"
    ckpt.save(file, {"a": VALUES, "b": VALUES}, format="safetensors")
    ckpt.save(url, {"a": VALUES, "b": VALUES})
    for place in file, url:
        for _ in range(2):
            file.seek(0)
            tree = ckpt.load_tree(place, mmap=True)
            np.testing.assert_array_equal(tree["a"], VALUES)
            assert tree["a"] is tree["b"]
            tree["a"] += 1


def test_a_system_that_will_not_promise_the_pages_still_maps(tmp_path, monkeypatch):
    class Refused(mmap.mmap):
        def __new__(cls, *arguments, **named):
            raise OSError(errno.ENOMEM, "no memory")

    monkeypatch.setattr(private_pages, "_PrivatePages", Refused)
    path = ckpt.save(tmp_path / "m", {"w": VALUES})
    assert not ckpt.load(path, mmap=True)["w"].flags.owndata
    assert ckpt.load_tree(path, mmap=True)["w"].flags.writeable


@pytest.mark.parametrize("blocks", [True, False])
def test_damage_in_any_share_of_a_large_tensor_is_found(tmp_path, blocks):
    tensors = {"a": VALUES, "w": np.ones(9 << 20, "u1")}
    path = ckpt.save(tmp_path / "m", tensors, block_checksums=blocks, durable=False)
    assert ckpt.load(path, mmap=True)["w"].all()
    with open(f"{path}.data-00000-of-00001", "r+b") as file:
        file.seek(-1, 2)
        file.write(b"\x02")
    with pytest.raises(errors.DataLossError, match=r"'w'.*checksum"):
        ckpt.load_tree(path, mmap=True)


@pytest.mark.parametrize("name", ["m.pt", "m.npz", "m.safetensors"])
def test_a_mapped_file_is_not_written_into(tmp_path, name):
    path = ckpt.save(tmp_path / name, {"w": np.arange(99, dtype="u1")})
    before, tree = contents(tmp_path), ckpt.load_tree(path, mmap=True)
    with open(path, "r+b") as file:
        with pytest.raises(errors.InvalidArgumentError, match=rf"{name}.*give its path"):
            ckpt.save(file, {"a": VALUES, **tree})
        assert contents(tmp_path) == before
        ckpt.save(file, tree := {"a": VALUES, "w": tree.pop("w").copy()})
    assert list(ckpt.load(path)) == ["a", "w"]


def test_loads_are_copied_once_maps_hold_many_descriptors(tmp_path, monkeypatch):
    monkeypatch.setattr(versioned_files, "_file_limit", lambda: 4 * private_pages.count_maps())
    path = ckpt.save(tmp_path / "m", {"w": VALUES})
    array = ckpt.load(path, mmap=True)["w"]
    assert not is_privately_mapped(array)
    np.testing.assert_array_equal(array, VALUES)


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["m", "m.npz"])
def test_ties_that_are_not_aligned_stay_tied(tmp_path, name):
    torch = pytest.importorskip("torch")
    table = torch.zeros(4, 4)
    path = ckpt.save(tmp_path / name, {"done": False, "emb": table, "head": table})
    frozen = np.broadcast_to(np.zeros((4, 4)), (4, 4))
    for tree in (
        ckpt.load_tree(path, mmap=True, native=True),
        ckpt.as_torch(ckpt.load_tree(path, mmap=True)),
        ckpt.as_torch({"emb": frozen, "head": frozen}),
    ):
        tree["emb"] += 1
        assert tree["head"].sum() == 16


def test_a_tree_to_follow_cannot_be_mapped(tmp_path):
    with pytest.raises(errors.InvalidArgumentError, match="drop mmap=True"):
        ckpt.load_tree(tmp_path / "m", like={"w": VALUES}, mmap=True)


@pytest.mark.heavy
@pytest.mark.parametrize("name", NAMES)
def test_pytorch_trains_on_the_files_pages(tmp_path, name):
    torch = pytest.importorskip("torch")
    state = torch.nn.Linear(64, 64, dtype=torch.bfloat16).state_dict()
    path = ckpt.save(tmp_path / name, state)
    before, arrays = contents(tmp_path), ckpt.load(path, mmap=True)
    flat = ckpt.as_torch(arrays)
    assert flat["weight"].data_ptr() == arrays["weight"].ctypes.data
    assert not arrays["weight"].flags.writeable
    for tensors in flat, ckpt.load_tree(path, mmap=True, native=True):
        assert not tensors["weight"].untyped_storage().resizable()
        model = torch.nn.Linear(64, 64, device="meta")
        model.load_state_dict(tensors, assign=True)
        assert torch.equal(model.weight, state["weight"])
        model(torch.ones(64, dtype=torch.bfloat16)).sum().backward()
        torch.optim.SGD(model.parameters(), lr=1).step()
        assert torch.equal(tensors["weight"], state["weight"] - 1)
    assert contents(tmp_path) == before


@pytest.mark.heavy
def test_views_of_one_storage_do_not_reach_each_other(tmp_path):
    torch = pytest.importorskip("torch")
    flat = torch.zeros(100)
    torch.save({"all": flat, "head": flat[:60], "tail": flat[40:]}, tmp_path / "m.pt")
    for number, tensor in enumerate(
        ckpt.as_torch(ckpt.load(tmp_path / "m.pt", mmap=True)).values()
    ):
        assert not tensor.any()
        tensor += number + 1
