"""What DCP's own load makes of an optimizer, and of the values beside it, that ckpt wrote."""

from collections import OrderedDict, deque
from pathlib import Path

import numpy as np
import pytest

import ckpt
from tests.support import FIXTURES, assert_same

torch = pytest.importorskip("torch", reason="needs PyTorch: pip install torch")

import torch.distributed.checkpoint as dcp  # noqa: E402
from torch import nn  # noqa: E402
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict  # noqa: E402

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]


class Job:
    """Layers of one shape, so that only their names tell their moments apart."""

    def __init__(self, layers, named=False):
        self.model = nn.Sequential(OrderedDict((n, nn.Linear(3, 3, bias=False)) for n in layers))
        weights = self.model.named_parameters() if named else self.model.parameters()
        self.optimizer = torch.optim.AdamW(weights)
        self.model(torch.ones(2, 3)).square().sum().backward()
        self.optimizer.step()

    def state(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer}

    def resumed(self, path):
        dcp.load(state := self.state(), checkpoint_id=path)
        model, optimizer = state.values()
        set_state_dict(*vars(self).values(), model_state_dict=model, optim_state_dict=optimizer)
        return self

    def layers(self):
        state = self.optimizer.state
        return [(w.tolist(), state[w]["exp_avg"].tolist()) for w in self.model.parameters()]


def by_ckpt(job, path):
    return ckpt.save(path, vars(job))


def by_dcp(job, path):
    dcp.save(job.state(), checkpoint_id=path)
    return path


def moving(**layers):
    return {f"model/{old}.weight": f"model/{new}.weight" for old, new in layers.items()}


@pytest.mark.parametrize("save", [by_ckpt, by_dcp])
@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize(
    ("edit", "layers", "origins"),
    [
        ({"exclude": "model/b.*", "rename": moving(c="b")}, "ab", [0, 2]),
        ({"exclude": "*/b.*", "rename": [(r"c\.", "b.")]}, "ab", [0, 2]),
        ({"exclude": "model/a.*"}, "bc", [1, 2]),
        ({"rename": moving(a="b", b="a")}, "abc", [1, 0, 2]),
        ({"rename": [(r"a\.", "z.")]}, "zbc", [0, 1, 2]),
    ],
)
def test_moments_follow_their_weights(tmp_path, save, named, edit, layers, origins):
    old = Job("abc", named)
    path = ckpt.convert(save(old, tmp_path / "old"), tmp_path / "new", format="dcp", **edit)
    new, restored = Job(layers, named).resumed(path), Job(layers, named)
    assert ckpt.restore(path, vars(restored)).ok
    assert new.layers() == restored.layers() == [old.layers()[at] for at in origins]
    saved, names = ckpt.load_tree(path)["optimizer"], {f"{name}.weight" for name in layers}
    (group,) = saved["param_groups"]
    assert {*saved["state"]} == {*group["params"]} == {*group.get("param_names", names)} == names


@pytest.mark.parametrize("folder", ["zero2", "fsdp2"])
def test_an_optimizer_that_is_a_part_of_its_own_follows_too(tmp_path, folder):
    with ckpt.open(FIXTURES / "trainers" / folder, parts=True) as step:
        edited = step.select(["model/*", "optimizer/*"], exclude="model/mix.weight")
        ckpt.save(tmp_path / "new", edited.rename(moving(inner="mix")), format="dcp")
        wanted = step["optimizer/state/inner.weight/exp_avg"]
    state = {"optimizer": {"state": {"mix.weight": {"exp_avg": (got := torch.zeros(5, 7))}}}}
    dcp.load(state, checkpoint_id=tmp_path / "new")
    assert got.tolist() == wanted.tolist()
    assert "inner.weight" not in ckpt.load_tree(tmp_path / "new")["optimizer"]["state"]


def test_an_optimizer_without_its_model_keeps_its_state(tmp_path):
    step = by_ckpt(Job("ab"), tmp_path / "old")
    path = ckpt.convert(step, tmp_path / "new", format="dcp", exclude="model/*")
    assert list(ckpt.load_tree(path)["optimizer"]["state"]) == ["a.weight", "b.weight"]


def test_state_that_is_renamed_otherwise_than_its_weight_is_refused(tmp_path):
    step = by_dcp(Job("ab"), tmp_path / "old")
    with pytest.raises(ckpt.InvalidArgumentError, match="Rename only the weights"):
        ckpt.convert(step, tmp_path / "new", format="dcp", rename=[("state/a", "state/z")])


@pytest.mark.parametrize("rename", [moving(c="b"), [(r"c\.", "b.")]])
def test_named_state_follows_its_weights_into_a_pytorch_file(tmp_path, rename):
    step, new = by_dcp(old := Job("abc"), tmp_path / "old"), Job("ab")
    saved = torch.load(ckpt.convert(step, tmp_path / "new.pt", exclude="*/b.*", rename=rename))
    model, optimizer = saved["model"], saved["optimizer"]
    set_state_dict(*vars(new).values(), model_state_dict=model, optim_state_dict=optimizer)
    assert new.layers() == old.layers()[::2]


def test_each_of_two_optimizers_follows_its_own_model(tmp_path):
    g, d = Job("ab").state(), Job("ab").state()
    state = {"g": g["model"], "d": d["model"], "of_g": g["optimizer"], "of_d": d["optimizer"]}
    dcp.save(state, checkpoint_id=tmp_path / "old")
    path = ckpt.convert(tmp_path / "old", tmp_path / "new", format="dcp", exclude="g/a.*")
    tree = ckpt.load_tree(path)
    assert (len(tree["of_g"]["state"]), len(tree["of_d"]["state"])) == (1, 2)


@pytest.mark.parametrize("layers", [["x/y"], ["a", "b"]])
def test_the_names_are_those_within_the_model(tmp_path, layers):
    old = Job(layers)
    more = {"backbone": old.model[0]} if len(layers) > 1 else {}
    step = ckpt.save(tmp_path / "old", more | vars(old))
    path = ckpt.convert(step, tmp_path / "new", format="dcp")
    assert Job(layers).resumed(path).layers() == old.layers()


@pytest.mark.parametrize("save", [by_ckpt, by_dcp])
def test_a_rate_from_numpy_stays_numpys(tmp_path, save):
    old, new = Job("a"), Job("a")
    for job, angle in (old, 1), (new, 0):
        job.optimizer.param_groups[0]["lr"] = np.cos(angle)
    path = ckpt.convert(step := save(old, tmp_path / "old"), tmp_path / "new", format="dcp")
    assert repr(new.resumed(path).optimizer.param_groups[0]["lr"]) == repr(np.cos(1))
    rates = (ckpt.load(each, include="*/lr") for each in (path, step))
    assert_same(*rates)


def test_sets_paths_and_pickled_arrays_keep_their_types(tmp_path):
    values = {"seen": {1, 2}, "none": frozenset(), "at": Path("a/b"), "rates": [np.float32(2)]}
    arrays = {"counts": np.arange(6).reshape(2, 3), "step": 1}
    dcp.save(arrays, checkpoint_id=tmp_path / "old")
    ckpt.save(tmp_path / "values", values, format="dcp")
    ckpt.convert(tmp_path / "old", tmp_path / "arrays", format="dcp")
    for name, saved in ("values", values), ("arrays", arrays):
        dcp.load(loaded := dict.fromkeys(saved), checkpoint_id=tmp_path / name)
        assert repr(loaded) == repr(saved) == repr(ckpt.load_tree(tmp_path / name, native=True))


def test_a_deque_is_refused(tmp_path):
    with pytest.raises(ckpt.InvalidArgumentError, match="no deque"):
        ckpt.save(tmp_path / "new", {"recent": deque([1], 3)}, format="dcp")
