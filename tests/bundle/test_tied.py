"""Tied weights are stored once and come back tied."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ckpt
from ckpt.core.source import ties_among
from ckpt.frameworks.in_memory import InMemory
from tests.support import Store, assert_same

W = np.arange(600.0).reshape(30, 20)
STATE = {"embed": W, "equal": W.copy(), "head": W, "none": np.ones(0), "x": np.ones(2)}


def data_bytes(folder, name):
    return sum(file.stat().st_size for file in folder.glob(f"{name}.data-*"))


def assert_tied(path):
    loaded = ckpt.load_tree(path)
    assert_same(loaded, STATE)
    assert loaded["head"] is loaded["embed"]
    assert not np.shares_memory(loaded["equal"], loaded["embed"])


@pytest.mark.parametrize("limit", [None, 1000])
def test_they_stay_tied_through_every_way_of_writing(tmp_path, limit):
    for _ in range(2):  # the second time, a piece moves to make a bridge
        assert_tied(first := ckpt.save(tmp_path / "a", STATE, max_shard_size=limit))
    assert_tied(ckpt.save_async(tmp_path / "b", STATE, max_shard_size=limit).result())
    assert_tied(ckpt.convert(first, tmp_path / "c"))
    assert_tied(ckpt.save(tmp_path / "d", STATE, base=first, max_shard_size=limit))
    assert_tied(ckpt.merge([ckpt.convert(first, tmp_path / "part")], tmp_path / "e"))
    assert {data_bytes(tmp_path, name) for name in "abcde"} == {2 * W.nbytes + 16}


def test_a_change_in_place_after_load_reaches_one_key(tmp_path):
    bundle, pytorch = (ckpt.save(tmp_path / name, STATE) for name in ("m", "m.pt"))
    for loaded in ckpt.load(bundle), ckpt.load(pytorch):
        loaded["embed"] += 1
        assert_same(loaded["head"], W)
    for tree in ckpt.load_tree(bundle), ckpt.load_tree(pytorch):
        assert tree["head"] is tree["embed"]


def test_a_tie_follows_a_piece_that_moves_to_an_added_shard():
    path, small = f"{Store().url}/m", np.ones(1)
    for _ in range(2):
        ckpt.save(path, {"a": small, "b": small, "c": W})
    loaded = ckpt.load_tree(path)
    assert loaded["a"] is loaded["b"]


def test_either_key_stands_alone(tmp_path):
    path = ckpt.save(tmp_path / "a", STATE)
    assert_same(ckpt.load(path, include="head"), {"head": W})
    assert_same(ckpt.load(ckpt.convert(path, tmp_path / "b", exclude="embed"))["head"], W)
    assert_same(ckpt.load(ckpt.convert(path, tmp_path / "c", partition={"head": 2})), STATE)
    assert_same(ckpt.load(ckpt.convert(path, tmp_path / "d.safetensors")), STATE)
    into = {key: np.zeros_like(value) for key, value in STATE.items()}
    ckpt.restore(path, into)
    assert_same(into, STATE)


def test_tensors_that_were_untied_do_not_come_back_tied(tmp_path):
    base = ckpt.save(tmp_path / "a", STATE)
    loaded = ckpt.load_tree(ckpt.save(tmp_path / "b", STATE | {"head": W.copy()}, base=base))
    assert_same(loaded, STATE)
    assert not np.shares_memory(loaded["head"], loaded["embed"])


def test_the_limit_on_shared_bytes_spares_ties(tmp_path, monkeypatch):
    monkeypatch.setattr("ckpt.formats.bundle.index_reader.MAX_SHARED_BYTES", 100)
    assert_tied(ckpt.save(tmp_path / "a", STATE))
    assert_tied(ckpt.save(tmp_path / "b", STATE, max_shard_size=1000))
    many = dict.fromkeys(map(str, range(1100)), np.ones(2))
    assert_same(ckpt.load(ckpt.save(tmp_path / "c", many)), many)


def test_they_stay_tied_through_an_edit_that_treats_them_alike(tmp_path):
    path = ckpt.save(tmp_path / "m", STATE)
    for edited, expected in [
        (ckpt.convert(path, tmp_path / "half", cast="float16"), W.astype("float16")),
        (ckpt.convert(path, tmp_path / "turned", transpose={"[eh]*": (1, 0)}), W.T),
        (ckpt.average([path, path], tmp_path / "mean"), W),
    ]:
        loaded = ckpt.load_tree(edited)
        assert loaded["head"] is loaded["embed"] is not loaded["equal"]
        assert_same(loaded["head"], expected)


@pytest.mark.parametrize("order", [1, -1])
def test_a_tie_in_only_one_of_several_sources_merges_nothing(tmp_path, order):
    tied = ckpt.save(tmp_path / "a", {"embed": W, "head": W})
    apart = ckpt.save(tmp_path / "b", {"embed": W, "head": W + 2})
    with ckpt.open(tied) as a, ckpt.open(apart) as b:
        mean = ckpt.load(ckpt.average([a, b][::order], tmp_path / "mean"))
        whole = ckpt.load(ckpt.save(tmp_path / "whole", ckpt.join([a, b][::order], {"*": 0})))
    assert_same(mean, {"embed": W, "head": W + 1})
    assert_same(whole, {"embed": np.vstack([W, W]), "head": np.vstack([W, W + 2][::order])})


@given(st.lists(st.integers(0, 7)))
def test_the_same_view_of_the_same_memory_is_a_tie(picks):
    views = [W, W[:], W[1:], W[1:], W.T, W.view(np.int64), W.copy(), W[:0]]
    state = {f"k{number}": views[pick] for number, pick in enumerate(picks)}
    plain = ties_among((key, str(v.__array_interface__)) for key, v in state.items() if v.size)
    assert InMemory(state).ties() == plain


@pytest.mark.heavy
def test_a_tensor_is_tied_to_an_array_on_its_memory(torch):
    tensor, half = torch.from_numpy(W), torch.ones(4, dtype=torch.bfloat16)
    state = {"a": W, "b": tensor, "c": tensor[1:], "d": tensor.numpy()[1:], "e": half, "f": half[:]}
    assert InMemory(state).ties() == {"b": "a", "d": "c", "f": "e"}
