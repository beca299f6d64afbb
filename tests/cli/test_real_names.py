"""The names that a program gave its variables, in a checkpoint laid out like a Keras export."""

import re
from pathlib import Path

import numpy as np
import pytest

import ckpt
from ckpt.core.keys import OBJECT_GRAPH_KEY, VALUE_SUFFIX, VARIABLE_VALUE
from ckpt.tensorflow.object_graph import Attribute, Node, encode_graph

pytestmark = pytest.mark.filterwarnings("error")

NAMES = ["hidden/kernel", "hidden/bias", "head/kernel", "Variable"]


def key(number):
    return f"variables/{number}{VALUE_SUFFIX}"


def export(path, names=NAMES, values=range(4)):
    root, tensors = Node(), {}
    for number, (name, value) in enumerate(zip(names, values, strict=True)):
        attribute = Attribute(VARIABLE_VALUE, name, key(number))
        root.grow(("variables", str(number)))[-1].attributes.append(attribute)
        tensors[key(number)] = np.full((2, 3), value, "f4")
    return ckpt.save(path, tensors | {OBJECT_GRAPH_KEY: np.array(encode_graph(root), object)})


@pytest.fixture(autouse=True)
def _exported(run):
    export("m")


def test_inspect_shows_them(run):
    assert "variables/1 float32 [2, 3] 24 B hidden/bias" in run("inspect", "m").rows
    assert "hidden/bias float32 [2, 3] 24 B" in run("inspect", "m", "--real-names").rows
    listed = run("inspect", "m", "--json").json["tensors"]
    assert [each.get("real_name") for each in listed] == [None, *NAMES[:3], None]
    listed = run("inspect", "m", "--json", "--real-names").json["tensors"]
    assert (listed[1]["name"], listed[1]["real_name"]) == ("head/kernel", "head/kernel")


def test_the_filters_of_history_take_them():
    export("n")
    for filters in {"include": "hidden/*"}, {"include": "var*", "exclude": ["head/*", "*/3"]}:
        found = ckpt.history(["m", "n"], **filters)
        assert [tensor.key for tensor in found.tensors] == [key(0), key(1)]


def test_filters_and_lookups_take_them():
    assert ckpt.load("m", include="*/kernel").keys() == {key(0), key(2)}
    assert ckpt.load("m", include="var*", exclude=re.compile("^hid")).keys() == {key(2), key(3)}
    with pytest.raises(ckpt.KeyNotFoundError, match="did you mean 'head/kernel'"):
        ckpt.load("m", include="head/kernal")
    with ckpt.open("m") as model:
        assert model["head/kernel"][0, 0] == 2
        assert "Variable" not in model
        assert model.cast({"hidden/bias": "half"})[key(1)].dtype == np.float16
        assert (model | {"head/kernel": np.zeros(1, "f4")})[key(2)].shape == (1,)


def test_a_key_comes_before_a_real_name():
    export("odd", ["variables/1", "b", "c", "d"])
    assert ckpt.load("odd", include="variables/1").keys() == {key(1)}
    with ckpt.open("odd") as model:
        assert model["variables/1"][0, 0] == 1


def test_convert_stores_them_and_diff_pairs_by_them(run):
    assert run("convert", "m", "m.npz", "--real-names").code == 0
    assert ckpt.load("m.npz").keys() - {OBJECT_GRAPH_KEY} == {*NAMES[:3], "variables/3"}
    assert run("diff", "m", "m.npz", "--real-names").code == 0
    assert run("diff", "m", "m.npz", "--real-names", "--include", "head/*").code == 0
    export("reordered", [*NAMES[2::-1], NAMES[3]], [2, 1, 0, 3])
    assert ckpt.diff("m", "reordered", real_names=True).equal
    assert "variables/2 (head/kernel) 6 of 6" in " ".join(run("diff", "m", "reordered").rows)


def test_other_edits_follow_them():
    rename, transpose = [("kernel$", "weight")], {"*/kernel": (1, 0)}
    ckpt.convert("m", "m.safetensors", real_names=True, rename=rename, transpose=transpose)
    assert ckpt.load("m.safetensors")["head/weight"].shape == (3, 2)
    Path("map.csv").write_text("hidden/bias,b")
    ckpt.convert("m", "mapped", rename_map="map.csv")
    assert ckpt.load("mapped")[f"b{VALUE_SUFFIX}"][0, 0] == 1
    with pytest.raises(ckpt.KeyNotFoundError, match="real names do"):
        ckpt.convert("m", "out", rename=rename)
    with pytest.raises(ckpt.InvalidArgumentError, match="has no object graph"):
        ckpt.convert("m.safetensors", "out", real_names=True)


def test_a_shared_name_selects_all_and_replaces_no_key():
    export("twins", ["w", "w", "b", "c"])
    assert ckpt.load("twins", include="w").keys() == {key(0), key(1)}
    with pytest.warns(UserWarning, match="several tensors are called 'w'"):
        ckpt.convert("twins", "t.safetensors", real_names=True)
    assert ckpt.load("t.safetensors").keys() == {"variables/0", "variables/1", "b", "c"}


def test_a_damaged_graph_stops_only_what_asks_for_them():
    ckpt.save("bad", ckpt.load("m") | {OBJECT_GRAPH_KEY: np.array(b"\xff", object)})
    assert {each.real_name for each in ckpt.inspect("bad").tensors} == {None}
    with pytest.raises(ckpt.DataLossError, match="object graph is damaged"):
        ckpt.convert("bad", "out.npz", real_names=True)
