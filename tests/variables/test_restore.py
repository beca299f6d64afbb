import dataclasses
import pickle
import random
import re
from collections import namedtuple
from contextlib import nullcontext

import numpy as np
import pytest

import ckpt
from ckpt import Variable
from ckpt.core.keys import OBJECT_GRAPH_KEY
from ckpt.tensorflow.object_graph import Attribute, Node, encode_graph
from ckpt.tensorflow.object_graph_keys import variable_key
from tests.support import assert_same
from tests.variables.helpers import allocations, damage

Pair = namedtuple("Pair", "left right")
MB = 1 << 20


@dataclasses.dataclass(frozen=True)
class State:
    weights: object
    step: object


@pytest.fixture
def saved(tmp_path):
    return lambda tree, name="m", **options: ckpt.save(tmp_path / name, tree, **options)


def filled(value, shape=2, dtype=np.float32):
    return np.full(shape, value, dtype)


@pytest.mark.parametrize("object_graph", [False, True])
def test_every_container_and_leaf_in_place(saved, object_graph):
    def tree(n):
        return {
            "a.b": [Variable(filled(n)), (filled(n * 2), Pair(filled(n * 3, ()), n * 0.5))],
            7: State({"x/y": np.array([b"s" * n], object)}, n),
            "plain": [n == 1, "é" * n, b"\0" * n, n << 70, np.float16(n), None, {}],
        }

    into, path = tree(0), saved(tree(1), object_graph=object_graph)
    variable, array, scalar = into["a.b"][0], into["a.b"][1][0], into["a.b"][1][1].left
    report = ckpt.restore(path, into)
    assert report.ok and len(report.restored) == 11 and "7/weights/x/y" in report.restored
    assert (variable[0], array[0], scalar[()]) == (1, 2, 3)
    assert repr(into) == repr(tree(1))
    assert repr(ckpt.load_tree(path)) == repr(ckpt.load_tree(saved(tree(1), "plain")))


def test_none_is_a_value_like_any_other(saved):
    source, target = random.Random(1), random.Random(2)
    source.gauss(0, 1)
    into = {"rng": target.getstate(), "best": 0.5, "buffer": None, "unsaved": None}
    ckpt.restore(saved({"rng": source.getstate(), "best": None, "buffer": filled(3)}), into)
    assert (into["rng"], into["best"], into["unsaved"]) == (source.getstate(), None, None)
    assert_same(into["buffer"], filled(3))


def test_a_python_value_that_cannot_be_replaced(saved):
    with pytest.raises(ckpt.InvalidArgumentError, match=r"step: a Python value .* load_tree"):
        ckpt.restore(saved(State(filled(1), 5)), State(filled(0), 0))


def test_all_that_does_not_fit_is_reported_before_anything_changes(saved):
    path = saved({"ok": filled(1), "head": filled(1, 1001), "half": filled(1), "old": filled(1)})
    into = {"ok": filled(0), "head": filled(0, 5), "half": filled(0, 2, "f2"), "new": Variable(0)}
    with pytest.raises(ckpt.InvalidArgumentError) as raised:
        ckpt.restore(path, into)
    error = pickle.loads(pickle.dumps(raised.value))
    for line in [
        "missing from the checkpoint:\n  new",
        "unexpected in the checkpoint:\n  old",
        "head: saved float32 (1001,), wanted float32 (5,)\n",
        "half: saved float32 (2,), wanted float16 (2,); pass cast=True",
    ]:
        assert line in str(error)
    assert error.overwritten == () and not into["ok"].any()

    report = ckpt.restore(path, into, strict=False)
    assert report == error.report
    assert (report.restored, report.missing, report.unexpected) == (("ok",), ("new",), ("old",))
    assert list(report.mismatched) == ["head", "half"]
    assert into["ok"].all() and not into["head"].any() and not into["half"].any()


def test_a_warm_start_that_fits_nowhere_is_refused(saved):
    path, into = saved({"module.w": filled(1)}), {"w": filled(0)}
    with pytest.raises(ckpt.InvalidArgumentError, match=r"(?s)nothing that fits.*rename") as raised:
        ckpt.restore(path, into, strict=False)
    assert raised.value.report.unexpected == ("module.w",)
    assert ckpt.restore(path, into, strict=False, exclude="*").skipped == ("w",)


@pytest.mark.parametrize("object_graph", [False, True])
@pytest.mark.parametrize(
    "filters", [{"include": "body/*"}, {"exclude": [re.compile("^head"), "fresh", "best"]}]
)
def test_filters_leave_the_rest_alone(saved, object_graph, filters):
    tree = {"body": {"w": filled(1)}, "head": {"w": filled(7, 9), "b": 1}, "best": None}
    path = saved(tree, object_graph=object_graph)
    damage(path, filled(7, 9))
    into = {"body": {"w": filled(0)}, "head": {"w": filled(0)}, "fresh": filled(0), "best": 2}
    report = ckpt.restore(path, into, **filters)
    assert (report.restored, report.skipped) == (("body/w",), ("head/w", "fresh", "best"))
    assert into["body"]["w"].all() and into["best"] == 2


@pytest.mark.parametrize("object_graph", [False, True])
@pytest.mark.parametrize(
    "rename",
    [{"old/w": "new/w", "old/n": "new/n"}, lambda k: k.replace("old", "new"), [("^old", "new")]],
)
def test_renames_follow_filters(saved, object_graph, rename):
    path = saved({"old": {"w": filled(1), "n": "text"}, "x": 1}, object_graph=object_graph)
    into = {"new": {"w": filled(0), "n": None}}
    ckpt.restore(path, into, include="old/*", rename=rename)
    assert into["new"]["w"].all() and into["new"]["n"] == "text"
    into["new"]["typo"] = filled(0)
    with pytest.raises(ckpt.InvalidArgumentError, match="new/typo"):
        ckpt.restore(path, into, include="old/*", rename=rename)


@pytest.mark.parametrize("make", [np.asarray, Variable, lambda a: ckpt.PartitionedVariable(a, 2)])
@pytest.mark.parametrize(
    ("values", "old", "new", "lost"),
    [
        ([0.1, np.inf], "float64", "bfloat16", None),
        ([1.5, -2], "bfloat16", "float8_e5m2", None),
        ([3, -1], "int64", "int8", None),
        ([3, 0], "float32", "uint8", None),
        ([1, 0], "bool", "complex64", None),
        ([1, 1e5], "float32", "float16", "100000.0 would become inf"),
        ([1, 100], "float32", "float4_e2m1fn", "100.0 would become 6"),
        ([1, 300], "int64", "int8", "300 would become 44"),
        ([1, -1], "int64", "uint64", "-1 would"),
        ([1, 0.5], "float32", "int32", "0.5 would become 0"),
    ],
)
def test_casts_round_floats_and_lose_nothing_else(saved, make, values, old, new, lost):
    import ml_dtypes  # noqa: F401

    stored, into = np.array(values).astype(old), {"w": make(np.zeros(2, new))}
    if lost:
        with pytest.raises(ckpt.OutOfRangeError, match=f"'w' to {new}: {lost}"):
            ckpt.restore(saved({"w": stored}), into, cast=True)
        assert_same(into["w"], np.zeros(2, new))
    else:
        ckpt.restore(saved({"w": stored}), into, cast=True)
        assert_same(into["w"], stored.astype("float64").astype(new))


@pytest.mark.parametrize(("value", "fits"), [(6.9, True), (7.5, False), (np.nan, False)])
def test_a_restore_and_a_cast_agree_on_overflow(saved, value, fits):
    import ml_dtypes

    path, into = saved({"w": filled(value, ())}), {"w": np.zeros((), ml_dtypes.float4_e2m1fn)}
    for job in (
        lambda: ckpt.restore(path, into, cast=True) and into["w"],
        lambda: ckpt.open(path).cast("float4_e2m1fn")["w"],
    ):
        with nullcontext() if fits else pytest.raises(ckpt.OutOfRangeError):
            assert job() == 6


def test_none_follows_a_rename(saved):
    into = {"new": {"w": filled(0), "best": 0.5}}
    ckpt.restore(saved({"old": {"w": filled(1), "best": None}}), into, rename=[("^old", "new")])
    assert into["new"]["best"] is None


def test_views_of_any_layout(saved):
    value, base = np.arange(6, dtype="f4").reshape(2, 3), np.zeros((4, 6), "f4")
    into = [base[::2, ::-2], np.zeros((3, 2), "f4").T, np.zeros((2, 3), ">f4")]
    ckpt.restore(saved([value] * 3), into)
    assert all(np.array_equal(each, value) for each in into) and base.sum() == value.sum()


@pytest.mark.parametrize(("dtype", "most"), [("float32", 2 * MB), ("float16", 64 * MB)])
def test_arrays_get_no_second_copy(saved, dtype, most):
    path, into = saved({"w": filled(1, 24 * MB)}, durable=False), {"w": np.zeros(24 * MB, dtype)}
    ckpt.restore(saved({"w": 1}, "warm"), {"w": 0})
    with allocations() as found:
        ckpt.restore(path, into, cast=True)
    assert found.peak < most and into["w"].min() == 1


@pytest.mark.parametrize(
    ("damaged", "overwritten"), [(1, ()), (2, ("a", "b")), (4, ("a", "b", "cast"))]
)
def test_a_failure_spares_variables_and_names_the_arrays(saved, damaged, overwritten):
    path = saved(
        {"v": filled(1), "a": filled(2), "b": filled(3), "step": 9}
        | {"cast": filled(5), "large": filled(4, 5 * MB)}
    )
    damage(path, filled(damaged))
    into = {"v": Variable(filled(0)), "a": filled(0), "b": filled(0), "step": 0}
    into |= {"cast": filled(0, 2, "f8"), "large": filled(0, 5 * MB, "f2")}
    with pytest.raises(ckpt.DataLossError) as raised:
        ckpt.restore(path, into, cast=True)
    named = raised.value.overwritten
    assert set(overwritten) <= set(named) <= {*overwritten, *["large"] * (damaged == 4)}
    assert all(f"\n  {name}" in str(raised.value) for name in named)
    assert not any(np.any(value) for name, value in into.items() if name not in named)


def test_an_interrupt_names_the_arrays_too(saved):
    def interrupt(done, total):
        if done == total:
            raise KeyboardInterrupt

    into = {"v": Variable(filled(0)), "a": filled(0)}
    with pytest.raises(KeyboardInterrupt) as raised:
        ckpt.restore(saved({"v": filled(1), "a": filled(2)}), into, progress=interrupt)
    assert raised.value.overwritten == ("a",) and not np.any(into["v"])


def test_a_checkpoint_replaced_meanwhile_is_never_mixed(saved):
    def replace(done, total):
        if done and pending:
            saved(dict.fromkeys("va", filled(pending.pop())), max_shard_size=8)

    pending, into = [2], {"v": Variable(filled(0)), "a": filled(0)}
    path = saved(dict.fromkeys("va", filled(1)), max_shard_size=8)
    ckpt.restore(path, into, progress=replace)
    assert not pending and into["v"][0] == into["a"][0] != 0


def test_leaves_that_cannot_be_written_are_all_named(saved):
    frozen, repeated = Variable([1]).numpy(), np.lib.stride_tricks.as_strided(filled(0), [2], [0])
    into = {"frozen": frozen, "repeated": repeated, "text": np.array(["a"]), "odd": object()}
    with pytest.raises(ckpt.InvalidArgumentError, match=r"(?s)read-only.*broadcast.*object.*odd"):
        ckpt.restore(saved({"w": 1}), into)
    with pytest.raises(ckpt.InvalidArgumentError, match="by name"):
        ckpt.restore(saved({"w": 1}), filled(0))


def test_tied_leaves_need_one_tensor(saved):
    variable, array = Variable(filled(0)), filled(0)
    into = {"a": variable, "b": variable, "c": array, "d": array[:]}
    into["cycle"] = into
    report = ckpt.restore(saved({"b": filled(1), "c": filled(3), "d": filled(3)}), into)
    assert report.restored == ("a", "b", "c", "d") and (variable[0], array[0]) == (1, 3)


@pytest.mark.parametrize("name", ["m", "m.safetensors", "m.npz"])
@pytest.mark.parametrize("size", [2, 3 * MB])
def test_tied_leaves_are_refused_only_if_a_value_would_be_lost(tmp_path, name, size):
    weight, tied = np.full(size, np.nan, "float32"), np.zeros(size, "float32")
    for twin in weight, weight.copy():
        ckpt.restore(ckpt.save(tmp_path / name, {"a": weight, "b": twin}), {"a": tied, "b": tied})
    twin[-1], tied[:] = 7, 0
    path = ckpt.save(tmp_path / name, {"first": filled(1), "a": weight, "b": twin})
    into = {"first": filled(0), "a": tied, "b": tied}
    for strict in True, False:
        with pytest.raises(ckpt.InvalidArgumentError, match=r"(?s)'a' and 'b'.*exclude="):
            ckpt.restore(path, into, strict=strict)
    assert not any(map(np.any, into.values()))
    for dropped, kept in ("a", twin), ("b", weight):
        ckpt.restore(path, into, exclude=dropped)
        assert_same(tied, kept)


def test_a_tie_that_the_file_records_is_not_compared(saved, monkeypatch):
    monkeypatch.delattr("ckpt.restoring.ties.measure")
    into = dict.fromkeys("ab", filled(0))
    ckpt.restore(saved(dict.fromkeys("ab", filled(1))), into)
    assert into["a"].all()


@pytest.mark.parametrize("twin", [lambda net: net, lambda net: {"w7": net["w7"][:]}])
def test_a_tie_with_one_of_many_arrays_is_seen(saved, twin):
    def tree(net, other):
        nets = [{f"w{n}": filled(value) for n in range(300)} for value in (net, other)]
        return {"net": nets[0], "ema": twin(nets[net != other])}

    into = tree(0, 0)
    with pytest.raises(ckpt.InvalidArgumentError, match="'net/w7' and 'ema/w7'"):
        ckpt.restore(saved(tree(1, 2)), into)
    assert not any(map(np.any, into["net"].values()))
    ckpt.restore(saved(tree(1, 1)), into)
    assert all(map(np.all, into["net"].values()))


def test_a_graph_whose_routes_multiply(saved):
    key = variable_key(("a",) * 60)
    node = Node(attributes=[Attribute("VARIABLE_VALUE", "", key)])
    for _ in range(60):
        node = Node({"a": node, "b": node, "b/b": node})
    into = {"/".join("b" * 90): filled(0), "/".join("b" * 90) + "/no": filled(0)}
    path = saved({key: filled(1), OBJECT_GRAPH_KEY: encode_graph(node)})
    report = ckpt.restore(path, into, strict=False)
    assert (report.restored, report.missing) == tuple((name,) for name in into)


def test_a_damaged_graph_can_be_excluded(saved):
    path = saved({variable_key(("w",)): filled(1), OBJECT_GRAPH_KEY: b"\xff"})
    into = {"w": filled(0), "other": filled(0)}
    with pytest.raises(ckpt.DataLossError, match="object graph is damaged"):
        ckpt.restore(path, into, strict=False)
    assert ckpt.restore(path, into, strict=False, exclude=OBJECT_GRAPH_KEY).restored == ("w",)


@pytest.mark.parametrize("name", ["m.safetensors", "m.npz", "m.h5"])
def test_other_formats_and_open_checkpoints(saved, name):
    into = {"net": [Variable(filled(0)), filled(0)], "step": 0}
    with ckpt.open(saved({"net": [filled(1), filled(2)], "step": 3}, name)) as checkpoint:
        ckpt.restore(checkpoint, into)
        assert (into["net"][0][0], into["net"][1][0], into["step"]) == (1, 2, checkpoint["step"])


@pytest.mark.heavy
class TestPyTorch:
    def trained(self, torch, seed, dtype="float32"):
        torch.manual_seed(seed)
        net = torch.nn.Sequential(*(torch.nn.Linear(3, 3) for _ in "ab"), torch.nn.BatchNorm1d(3))
        net[1].weight = net[0].weight
        net.to(getattr(torch, dtype))
        optimizer = torch.optim.Adam(net.parameters(), 0.1 * seed, (0.1 * seed, 0.9))
        net(torch.randn(4, 3, dtype=net[0].bias.dtype)).square().sum().backward()
        optimizer.step()
        return net, optimizer

    @pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
    def test_state_dicts(self, torch, saved, dtype):
        old, new = self.trained(torch, 1, dtype), self.trained(torch, 2, dtype)
        into = [each.state_dict() for each in new]
        path = saved([each.state_dict() for each in old])
        with pytest.raises(ckpt.InvalidArgumentError, match=r"into '1'.*load_tree\(like=\)"):
            ckpt.restore(path, into)
        assert not torch.equal(new[0][1].weight, old[0][1].weight)
        new[1].load_state_dict(ckpt.load_tree(path, like=into)[1])
        ckpt.restore(path, into, include="0/*")
        assert repr([each.state_dict() for each in new]) == repr([e.state_dict() for e in old])
        assert torch.equal(new[0][1].weight, old[0][1].weight)

    def test_autograd_learns_of_the_write(self, torch, saved):
        weight = torch.ones(2, requires_grad=True)
        loss = weight.square().sum()
        ckpt.restore(saved({"w": filled(3)}), {"w": weight})
        assert weight.tolist() == [3, 3]
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    @pytest.mark.parametrize("inference", [False, True])
    def test_a_tensor_that_numpy_cannot_reach_is_filled_in_chunks(self, torch, saved, inference):
        # A lazily conjugated tensor takes the same road as one on a GPU.
        value = (np.arange(5 * MB) * 1j).astype(np.complex64).reshape(5, MB)
        with torch.inference_mode(inference):
            into = {"w": torch.zeros(5, MB, dtype=torch.complex64).conj()}
        steps = []
        ckpt.restore(saved({"w": value}), into, progress=lambda done, total: steps.append(done))
        assert steps == [0, 16 * MB, 32 * MB, 40 * MB]
        assert np.array_equal(into["w"].resolve_conj().numpy(), value)

    def test_what_cannot_be_written(self, torch, saved):
        into = [torch.relu, torch.ones(2, device="meta"), torch.ones(1).expand(2)]
        with pytest.raises(ckpt.InvalidArgumentError, match=r"(?s)state_dict.*meta.*broadcast"):
            ckpt.restore(saved([1]), into)


@pytest.mark.parametrize("kind", [np.asfortranarray, Variable])
def test_many_small_tensors_among_others(saved, kind):
    values = {f"w{n}": np.arange(6.0).reshape(2, 3) + n for n in range(200)}
    values |= {"large": np.ones((300, 300)), "empty": np.ones((0, 2))}
    values["text"] = np.array([b"x", b""], object)
    path = saved(values | {"table": np.arange(4.0)})
    into = {name: kind(np.zeros_like(value)) for name, value in values.items() if name != "text"}
    into["text"], table = np.empty(2, object), ckpt.PartitionedVariable(np.zeros(4), 2)
    seen = []
    ckpt.restore(path, into | {"table": table}, progress=lambda *counts: seen.append(counts))
    assert all(np.array_equal(into[name], value) for name, value in values.items())
    assert table.numpy().tolist() == [0, 1, 2, 3] and seen[-1][0] == seen[-1][1]


def test_damage_among_many_small_tensors_is_named(saved):
    path = saved({f"w{n}": filled(n) for n in range(1, 200)})
    damage(path, filled(77))
    into = {f"w{n}": Variable(filled(0)) for n in range(1, 200)}
    with pytest.raises(ckpt.DataLossError, match="'w77'"):
        ckpt.restore(path, into)
    assert not any(map(np.any, into.values()))


@pytest.mark.parametrize("odd", ["none", "large", "view", "cast", "read-only", "missing"])
def test_a_dict_of_many_arrays_is_restored_as_a_few_are(saved, odd):
    values = {f"w{n}": filled(n, 20_000 if (n, odd) == (7, "large") else 2) for n in range(300)}
    path = saved({"net": values, "step": 1})
    net = {name: np.zeros_like(value) for name, value in values.items()}
    net |= {
        "view": {"w7": filled(0, 4)[::2]},
        "cast": {"w7": filled(0, 2, "f8")},
        "missing": {"new": filled(0)},
    }.get(odd, {})
    net["w7"].flags.writeable = odd != "read-only"
    into = {"net": net, "step": 0}
    if odd in ("cast", "read-only", "missing"):
        with pytest.raises(ckpt.InvalidArgumentError, match=r"net/w7|net/new"):
            ckpt.restore(path, into)
        assert not any(map(np.any, net.values()))
        return
    assert ckpt.restore(path, into).restored == (*(f"net/{name}" for name in values), "step")
    assert into["net"] is net and all(np.array_equal(net[name], values[name]) for name in values)
    damage(path, filled(77))
    with pytest.raises(ckpt.DataLossError, match="'net/w77'") as raised:
        ckpt.restore(path, into)
    assert len(raised.value.overwritten) == 300


@pytest.mark.parametrize("wanted", ["f8", "f2", ">f4", "i4"])
def test_many_arrays_are_cast_as_a_few_are(saved, wanted):
    tensors = {f"w{n}": np.full(n % 3, n, "f4") for n in range(300)}
    path, into = (
        saved(tensors),
        {key: np.zeros(each.shape, wanted) for key, each in tensors.items()},
    )
    with (
        pytest.raises(ckpt.InvalidArgumentError, match="cast=True")
        if wanted != ">f4"
        else nullcontext()
    ):
        ckpt.restore(path, into)
    assert len(ckpt.restore(path, into, cast=True).restored) == 300
    assert all(np.array_equal(into[key], each) for key, each in tensors.items())


@pytest.mark.heavy
@pytest.mark.parametrize("stored", ["f4", "f2"])
def test_many_of_pytorchs_tensors_keep_their_ties_and_tell_autograd(saved, stored):
    torch = pytest.importorskip("torch")
    path = saved({f"w{n}": np.full(2, n, stored) for n in range(300)})
    into = {f"w{n}": torch.zeros(2, requires_grad=True) for n in range(300)}
    loss = into["w5"].square().sum()
    ckpt.restore(path, into, cast=True)
    assert all(into[f"w{n}"].tolist() == [n, n] for n in range(300))
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()
    with pytest.raises(ckpt.InvalidArgumentError, match="'w1' and 'w2'"):
        ckpt.restore(path, into | {"w2": into["w1"].detach()}, cast=True)
