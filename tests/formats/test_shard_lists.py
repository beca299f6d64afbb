"""Lists of shards that misfit their shards, and weights that were saved empty."""

import json

import numpy as np
import pytest

import ckpt
from tests.formats.support import refuses
from tests.support import assert_same

OLD, NEW, EMPTY = np.float32([1, 2]), np.float32([3, 4]), np.empty(0, np.float32)


@pytest.fixture(params=["model.safetensors", "pytorch_model.bin"])
def sharded(request, tmp_path):
    def write(listed, *shards):
        stem, suffix = request.param.split(".")
        names = [f"{stem}-0000{n}-of-00002.{suffix}" for n in (1, 2)]
        for name, tensors in zip(names, shards, strict=True):
            ckpt.save(tmp_path / name, tensors, format="torch" if suffix == "bin" else None)
        files = {"metadata": {}, "weight_map": {key: names[at] for key, at in listed.items()}}
        (tmp_path / f"{request.param}.index.json").write_text(json.dumps(files))
        return tmp_path

    return write


def only_fault(path):
    (fault,) = ckpt.verify(path).faults
    return fault.message


def test_a_tensor_that_the_list_omits_is_read_and_reported(sharded):
    folder = sharded({"a": 0, "b": 1}, {"a": OLD, "extra": NEW}, {"b": OLD})
    expected = {"a": OLD, "b": OLD, "extra": NEW}
    assert_same(ckpt.load(folder), expected)
    assert "omits 'extra'" in only_fault(folder)
    assert_same(ckpt.load(ckpt.convert(folder, folder / "out.npz")), expected)


def test_an_omitted_tensor_does_not_hide_an_absent_one(sharded):
    folder = sharded({"a": 0, "b": 1}, {"a": OLD}, {"c": OLD})
    refuses(folder, ckpt.DataLossError, "'b'.*different saves")


def test_two_copies_open_if_the_list_names_the_last(sharded):
    folder = sharded({"a": 0, "w": 1}, {"a": OLD, "w": OLD}, {"w": NEW})
    assert_same(ckpt.load(folder), {"a": OLD, "w": NEW})
    assert "each hold 'w'" in only_fault(folder)


@pytest.mark.parametrize(("listed", "kept"), [({"w": 0}, OLD), ({}, NEW)])
def test_two_copies_are_refused_otherwise(sharded, listed, kept):
    folder = sharded({"a": 0, "b": 1} | listed, {"a": OLD, "w": OLD}, {"b": OLD, "w": NEW})
    refuses(folder, ckpt.DataLossError, "each hold 'w'.*transformers takes the copy in .*00002-of")
    assert "each hold 'w'" in only_fault(folder)
    with pytest.warns(UserWarning, match="salvage"):
        assert_same(ckpt.load(ckpt.convert(folder, folder / "o.npz", salvage=True))["w"], kept)


@pytest.mark.heavy
def test_transformers_loads_the_same_values(sharded, torch):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=4, n_head=1, vocab_size=8, n_positions=8)
    state = {k: v.numpy() for k, v in transformers.GPT2Model(config).state_dict().items()}
    last = {"wte.weight": state["wte.weight"] + 1, "wpe.weight": state.pop("wpe.weight")}
    config.save_pretrained(
        folder := sharded(dict.fromkeys(state, 0) | {"wte.weight": 1}, state, last)
    )
    loaded = transformers.GPT2Model.from_pretrained(folder).state_dict()
    assert_same(ckpt.load(folder), {key: value.numpy() for key, value in loaded.items()})


def test_weights_that_were_saved_empty(tmp_path):
    state = {"a.weight": EMPTY, "a.bias": OLD, "b.lora_A.weight": EMPTY}
    path = ckpt.save(tmp_path / "m.safetensors", state)
    faults = ckpt.verify(path).faults
    assert {(f.key, f.kind) for f in faults} == {
        ("a.weight", "empty"),
        ("b.lora_A.weight", "empty"),
    }
    assert ckpt.verify(path, exclude="*.weight").ok


@pytest.mark.parametrize(
    "state",
    [
        {"a.weight": OLD, "a.bias": EMPTY, "dummy_param": EMPTY, "loss.class_weight": EMPTY},
        {"pruned.weight": np.empty((0, 4), np.float32)},
        {"model": {"a.weight": OLD}, "optimizer": {"exp_avg": {"a.weight": EMPTY}}},
    ],
)
def test_other_empty_tensors_are_no_fault(tmp_path, state):
    assert ckpt.verify(ckpt.save(tmp_path / "m.pt", state)).ok
