"""What each tensor is taken for where no object said so, and what the edits then do."""

import json

import ml_dtypes
import numpy as np
import pytest

import ckpt
from ckpt.api.checkpoint import as_source
from ckpt.core.tree.nodes import Branch, Leaf
from ckpt.core.tree.role import Role
from ckpt.core.tree.value import Tree
from ckpt.edits.names.roles import roles_of
from tests.edits.helpers import VALUE, in_memory
from tests.support import assert_same

W = np.float32([[0, 1, 2], [3, 4, 5]])
X, N = np.float32(0.999), np.int32(7)
CODES, FP8 = W.astype(np.int8), W.astype(ml_dtypes.float8_e4m3fn)
ADAM = {"count": N, "mu": {"w": W, "t": X}, "nu": {"w": W, "t": X}}


def letters(state):
    return "".join(roles_of(as_source(state)).by_key.values())


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        ({"enc.mu.weight": W, "enc/mu/w": W, "enc/nu/w": W, "mask_decoder.w": W}, "wwww"),
        ({"mask_token": W, "heads": [{"mu": {"w": W}}], "ema": {"gate": W}}, "www"),
        ({"model": {"w": W}, "schema": {"w": W}}, "ww"),
        ({"bn.running_var": W, "causal_mask": W, "batch_stats": {"mean": W}}, "bbb"),
        ({"attn.bias": W[0], "h.attn.bias": W[None, None]}, "wb"),
        ({"layers/batch_normalization_1/vars": {"1": W, "3": W}}, "wb"),
        ({"w": W, "logit_scale": X, "step": X, "lr": X[None], "seen": N, "gain": 0.5}, "wwcsss"),
        ({"text": {"w": W}, "logit_scale": X}, "ww"),
        ({"model": {"w": W, "gate": {"t": X}}, "anything": X}, "wws"),
        (({"w": W, "t": X}, [ADAM, {"count": N}], X), "wwcoooocs"),
        ({"w": W, "g": {"count": N, "hyperparams": {"b2": X, "by_layer": W}}}, "wcss"),
        ({"w": W, "g": [{"trace": {"w": W}}, {"count": N, "ema": {"w": W}}]}, "woco"),
        (
            {"g": {"state": {0: {"step": X, "m": W, "eta": X}}, "param_groups": [{"params": W}]}},
            "coss",
        ),
        ({"state": {0: {"m": W}}, "param_groups": [{"params": [0]}], "net": {"w": W}}, "osw"),
        ({"g.state.0.m": W, "g.param_groups.0.params": X, "g_opt_state/w": W}, "oso"),
        ({"run": {"net": {"w": W}, "param_groups": [{"lr": 0.1}]}}, "ws"),
        ({"w": W, "amp": {"scale": X, "fin_steps": N}}, "wsc"),
        ({"w" + VALUE: W, "w/.OPTIMIZER_SLOT/o/m" + VALUE: W, "o/b" + VALUE: X}, "wos"),
        ({"a/w" + VALUE: W, "t" + VALUE: X, "optimizer/_variables/1" + VALUE: X}, "wws"),
        ({"layers/a/vars/0": W, "vars/0": X, "optimizer/vars/1": X}, "wws"),
        ({"model": {"a.w": W, "t": X}, "ema": {"module.a.w": W, "module.t": X}}, "wwaa"),
        ({"net": {"w": W}, "slow": {"n_averaged": N, "module.w": W}}, "wca"),
        ({"a.weight": FP8, "a.weight_scale_inv": W, "a.input_scale": X, "a.bias": W}, "qqqw"),
        ({"a.qweight": W.astype(np.int32), "a.scales": W, "b.scales": W}, "qqw"),
        ({"a.weight": CODES, "a.weight.absmax": W, "a.weight.nested_quant_map": W}, "qqq"),
        ({"w_quantized": CODES, "w_scale": X, "v": CODES, "v/scale": W}, "qqqq"),
        ({"l.W_q": CODES, "l.scale": W, "l.zero": W, "l.bias": W}, "qqqw"),
        ({"model": {"w": W}, "non_ema": {"w": W}, "model_no_ema": {"w": W}}, "www"),
        ({"optimizer": {"target": {"w": W}, "state": {"step": N, "m": W}}}, "wco"),
        ({"target": {"w": W}, "state": {"step": N, "param_states": {"w": {"v": W}}}}, "wco"),
        ({"enc.weight": W, "optimizer.0.weight": W, "optimizer.0.bias": W}, "www"),
        ({"enc.weight": W, "optimizer.exp_avg.enc.weight": W, "optimizer.v.enc.weight": W}, "woo"),
        ({"rng_state": CODES, "scale": X, "a.weight": FP8, "b.weight": W, "b.scale": W}, "wwwww"),
    ],
)
def test_roles_go_by_structure_and_then_by_name(state, expected):
    assert letters(state) == expected


@pytest.mark.parametrize("kind", ["dict", "tuple"])
def test_a_record_is_stored_once_and_follows_its_leaf(kind):
    leaves = [Leaf("array", "0", (), Role.BUFFER), Leaf("none", None), Leaf("array", "2")]
    text = Tree(Branch(kind, dict(enumerate(leaves)))).to_json()
    assert '{"roles":"b-"}' in text
    tree = Tree.from_json(text)
    assert [leaf for _, leaf in tree.leaves("m")] == leaves
    assert not tree.is_state_dict()
    for edited in tree.spread({"0": ["a", "b"]}, "m"), tree.relabel({"0": "b"}, "m"):
        stored = Tree.from_json(edited.to_json())
        assert {leaf.key: leaf.role for _, leaf in stored.leaves("m")}["b"] is Role.BUFFER


def test_a_record_that_does_not_fit_is_damage_and_a_later_letter_is_not():
    def tree(roles):
        record = ["versions", None, {"roles": roles}]
        return Tree.from_json(json.dumps(["list", [["array", "0"], record]]))

    assert tree("?").leaves("m") == [(("0",), Leaf("array", "0"))]
    with pytest.raises(ckpt.DataLossError, match="nesting is damaged"):
        tree("ww").leaves("m")


def test_a_cast_leaves_a_quantized_weight_alone():
    state = {"a.weight": FP8, "a.weight_scale": np.float32([1.2345e-5]), "a.bias": W}
    assert_same(in_memory(state).cast("float16"), state | {"a.bias": W.astype(np.float16)})


def test_a_second_moment_must_not_vanish():
    tiny = np.float32([1e-10, 1])
    moments = {"count": N, "mu": {"w": -tiny}, "nu": {"w": tiny}}
    c = ckpt.Checkpoint(as_source({"w": tiny, "opt": moments}))
    assert [c.cast("float16")[key][0] for key in ("w", "opt/mu/w")] == [0, 0]
    assert c.cast("bfloat16")["opt/nu/w"][0] > 0
    with pytest.raises(ckpt.OutOfRangeError, match=r"underflow in 'opt/nu/w'.*--strip-optimizer"):
        c.cast("float16")["opt/nu/w"]
    with pytest.warns(RuntimeWarning, match="underflow"):
        assert c.cast("float16", allow_overflow=True)["opt/nu/w"][0] == 0


def mean_of(folder, *states):
    paths = [ckpt.save(folder / f"m-{at}", each, durable=False) for at, each in enumerate(states)]
    return ckpt.load_tree(ckpt.average(paths, folder / "mean", overwrite=True, durable=False))


def test_an_average_takes_counters_and_settings_from_the_newest(tmp_path):
    def state(w, n):
        return {"model": {"w": W * w, "t": np.float32(w)}, "tokens": np.float32(n), "rate": n / 8}

    np.testing.assert_equal(mean_of(tmp_path, state(1, 1), state(3, 3)), state(2, 3))


def test_quantized_weights_are_averaged_only_if_frozen(tmp_path):
    base = {"a.weight": CODES, "a.weight_scale": X}
    assert_same(mean_of(tmp_path, base | {"b": W}, base | {"b": 3 * W})["b"], 2 * W)
    for change in {"a.weight": CODES + 1}, {"a.weight_scale": X + X}:
        with pytest.raises(ckpt.InvalidArgumentError, match="part of a quantized weight"):
            mean_of(tmp_path, base, base | change)


@pytest.mark.parametrize("name", ["ema", "state_dict_ema", "ema_model"])
def test_an_averaged_copy_replaces_its_model(tmp_path, name):
    state = {"g": {"a.w": W, "b.w": -W}, "d": {"a.w": +W}, name: {"a.w": W + 1, "b.w": W + 2}}
    out = ckpt.convert(ckpt.save(tmp_path / "m.pt", state), tmp_path / "out", use_ema=True)
    assert_same(ckpt.load(out), {"g/a.w": W + 1, "g/b.w": W + 2, "d/a.w": W})


@pytest.mark.parametrize(
    "state",
    [
        {"g": {"w": W}, "d": {"w": +W}, "ema": {"w": W}},
        {"g": {"w": W}, "ema_fast": {"w": W}, "ema_slow": {"w": W}},
        {"params": {"w": W}, "slow": {"count": N, "ema": {"w": W}}},
    ],
)
def test_averages_that_may_be_wrong_are_not_promoted(tmp_path, state):
    with pytest.raises(ckpt.Error, match="--subtree"):
        ckpt.convert(ckpt.save(tmp_path / "m", state), tmp_path / "out", use_ema=True)


def test_an_average_that_has_followed_an_edit_does_not_get_it_twice(tmp_path):
    square = np.arange(4.0).reshape(2, 2)
    with ckpt.open(ckpt.save(tmp_path / "m", {"g": {"w": square}, "ema": {"w": square + 1}})) as c:
        turned = c.transpose({"g/w": (1, 0)})
        assert_same(turned["ema/w"], square.T + 1)
        with pytest.raises(ckpt.InvalidArgumentError, match="edit only the weight"):
            turned.transpose({"ema/w": (1, 0)})
        assert_same(dict(c.transpose({"*/w": (1, 0)})), dict(turned))
