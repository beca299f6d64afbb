import copy
import subprocess
import sys

import numpy as np
import pytest

import ckpt
from fixtures import make_frozen_types as frozen
from tests.variables.helpers import allocations

pytestmark = pytest.mark.heavy


def job(torch, seed, optimizer="AdamW"):
    from torchdata.stateful_dataloader import StatefulDataLoader

    torch.manual_seed(seed)
    layers = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3)
    model = torch.nn.Sequential(*layers, torch.nn.Dropout())
    model[1].weight = model[0].weight
    optimizer = getattr(torch.optim, optimizer)(model.parameters(), 0.1)
    schedulers = torch.optim.lr_scheduler
    stages = [schedulers.LinearLR(optimizer), schedulers.MultiStepLR(optimizer, [2, 3])]
    rows = torch.arange(120.0).reshape(40, 3).sin()
    order = torch.Generator().manual_seed(seed)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": schedulers.SequentialLR(optimizer, stages, [2]),
        "scaler": torch.amp.GradScaler("cpu", growth_interval=2),
        "loader": StatefulDataLoader(rows, 4, shuffle=True, generator=order),
        "rng": ckpt.RandomState(),
        "losses": [],
    }


def train(state, steps):
    for _, batch in zip(range(steps), state["loader"], strict=False):
        state["optimizer"].zero_grad()
        loss = (state["model"](batch) - batch).square().mean()
        state["scaler"].scale(loss).backward()
        state["scaler"].step(state["optimizer"])
        state["scaler"].update()
        state["scheduler"].step()
        state["losses"].append(loss.item())
        yield


@pytest.mark.parametrize("optimizer", ["AdamW", "SGD", "NAdam", "Adafactor"])
def test_fresh_objects_carry_on_to_the_same_bits(torch, tmp_path, optimizer):
    unbroken = job(torch, 1, optimizer)
    for step, _ in enumerate(train(unbroken, 8), 1):
        if step == 3:
            ckpt.save_async(tmp_path / "m", unbroken).result()
    resumed = job(torch, 2, optimizer)
    address = resumed["model"][0].weight.data_ptr()
    assert ckpt.restore(tmp_path / "m", resumed).ok
    list(train(resumed, 5))
    assert resumed["losses"] == unbroken["losses"] and len(resumed["losses"]) == 8
    assert resumed["scaler"].state_dict() == unbroken["scaler"].state_dict()
    assert resumed["model"][1].weight.data_ptr() == address


def test_an_optimizer_from_a_checkpoint_that_notes_no_frameworks(torch, tmp_path):
    from ckpt.core.tree.containers import map_leaves

    old, new = job(torch, 1), job(torch, 2)
    list(train(old, 2))
    state = old["optimizer"].state_dict()
    ckpt.save(tmp_path / "m", map_leaves(state, lambda x: x.numpy() if torch.is_tensor(x) else x))
    ckpt.restore(tmp_path / "m", new["optimizer"])
    assert repr(new["optimizer"].state_dict()) == repr(state)


def test_a_model_must_fit_before_anything_changes(torch, tmp_path):
    path = ckpt.save(tmp_path / "m.safetensors", torch.nn.Linear(2, 3))
    model = torch.nn.Linear(2, 4, bias=False)
    with pytest.raises(ckpt.InvalidArgumentError, match=r"(?s)unexpected.*bias.*weight: saved"):
        ckpt.restore(path, model)
    lazy = torch.nn.LazyLinear(3)
    ckpt.restore(path, lazy)
    assert np.array_equal(lazy.weight.detach(), ckpt.load(path)["weight"])


def test_a_modules_extra_state_and_versions(torch, tmp_path):
    class Tagged(torch.nn.Linear):
        tags = None

        def get_extra_state(self):
            return self.tags

        def set_extra_state(self, state):
            self.tags = state

        def _load_from_state_dict(self, state, prefix, facts, *rest):
            self.found = facts["version"]
            super()._load_from_state_dict(state, prefix, facts, *rest)

    old, new = Tagged(1, 1), Tagged(1, 1)
    old.tags, old._version = {"seen": [torch.ones(2)]}, 7
    ckpt.restore(ckpt.save(tmp_path / "m", {"m": old}), {"m": new})
    assert repr(new.tags) == repr(old.tags) and new.found == 7


def test_weights_get_no_second_copy(torch, tmp_path):
    old, new = torch.nn.Linear(2048, 2048), torch.nn.Linear(2048, 2048)
    path = ckpt.save(tmp_path / "m", {"m": old}, durable=False)
    ckpt.restore(path, {"m": copy.deepcopy(new)})
    with allocations() as found:
        ckpt.restore(path, {"m": new})
    assert found.peak < 2 << 20 and torch.equal(new.weight, old.weight)


@pytest.mark.parametrize("name", ["optimizer", "scheduler", "scaler"])
def test_restoring_into_a_copy_of_the_state_is_refused(torch, tmp_path, name):
    state = job(torch, 1)
    path = ckpt.save(tmp_path / "m", {"x": state[name].state_dict(), "m": state["model"]})
    with pytest.raises(ckpt.InvalidArgumentError, match="Pass the object itself"):
        ckpt.restore(path, {"x": state[name].state_dict(), "m": state["model"]})
    ckpt.restore(path, {"x": state[name], "m": state["model"].state_dict()})


def test_the_generator_is_restored_before_pytorch_is_imported(torch, tmp_path):
    path = ckpt.save(tmp_path / "m", {"rng": ckpt.RandomState()})
    script = f"import ckpt; ckpt.restore({path!r}, {{'rng': ckpt.RandomState()}});"
    script += f"import torch; assert torch.rand(3).tolist() == {torch.rand(3).tolist()}"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.filterwarnings("error")
def test_without_a_gpu_its_generator_is_passed_over(torch, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    state = ckpt.RandomState().state_dict() | {"cuda": np.zeros(16, np.uint8)}
    path, expected = ckpt.save(tmp_path / "m", {"rng": state}), torch.rand(3)
    with torch.device("meta"):
        assert ckpt.restore(path, {"rng": ckpt.RandomState()}).ok
    assert torch.equal(torch.rand(3), expected)


@pytest.mark.parametrize("name", ["m", "m.pt"])
def test_native_and_like_give_tensors(torch, tmp_path, name):
    state = {"t": torch.ones(2, dtype=torch.bfloat16), "n": np.ones(2), "s": np.float32(1)}
    state |= {"dtype": torch.half, "on": torch.device("cpu"), "size": torch.Size([1, 2])}
    state |= {"long": list(range(2000)), "set": {1, 2}}
    path = ckpt.save(tmp_path / name, state)
    assert repr(ckpt.load_tree(path, native=True)) == repr(state)
    assert type(ckpt.load_tree(path)["t"]) is np.ndarray
    like = state | {"t": torch.empty(2, dtype=torch.bfloat16, device="meta")}
    assert repr(ckpt.load_tree(path, like=like)) == repr(state)


def test_the_frozen_notes(torch):
    loaded = ckpt.load_tree(frozen.PATH, include="frameworks/[ts]*", native=True)["frameworks"]
    expected = [torch.ones(2), torch.bfloat16, torch.device("cpu"), torch.Size([2])]
    assert repr(loaded) == repr({"torch": expected, "scalar": np.float32(2)})


def test_the_frozen_notes_on_optimizers_and_composite_tensors(torch):
    from fixtures.make_frozen_torch import PATH, job

    ckpt.restore(PATH, state := job("ba"), exclude="tensors/*")
    moments = [state["optimizer"].state[state["model"][name]]["momentum_buffer"] for name in "ab"]
    assert [each.tolist() for each in moments] == [[1, 1], [2, 2]]
    tensors = ckpt.load_tree(PATH, native=True)["tensors"]
    assert tensors["sparse"].to_dense().equal(torch.eye(2))
    assert tensors["subclass"].dequantize().tolist() == [0, 1, 0, 1]
