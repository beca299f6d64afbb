import re

import numpy as np
import pytest

import ckpt
from ckpt.tensorflow.object_graph import build_graph, parse_graph
from tests.edits.helpers import GRAPH, VALUE, Counting, in_memory

SLOT = "net/w/.OPTIMIZER_SLOT/opt/m" + VALUE
KEYS = ["net/w" + VALUE, "net/b" + VALUE, SLOT, "opt/iter" + VALUE]


@pytest.fixture
def tf2():
    tensors = {key: np.array(number) for number, key in enumerate(KEYS)}
    return in_memory(tensors | {GRAPH: build_graph(KEYS)})


def keys_in_graph(checkpoint):
    nodes = parse_graph(checkpoint[GRAPH].item()).reachable()
    return {attribute.checkpoint_key for node in nodes for attribute in node.attributes}


@pytest.mark.parametrize(
    ("rename", "expected"),
    [
        ({"a": "b", "b": "a"}, {"b": 1, "a": 2}),
        (str.upper, {"A": 1, "B": 2}),
        ([("^(a)$", r"\1\1"), (re.compile("aa"), "c")], {"c": 1, "b": 2}),
    ],
)
def test_forms_of_rename(rename, expected):
    assert dict(in_memory({"a": np.array(1), "b": np.array(2)}).rename(rename)) == expected


@pytest.mark.parametrize(
    ("rename", "message"),
    [
        ({"a": "bias"}, r"collide:\n  'bias': from 'a', 'bias'"),
        ({"bais": "c"}, "did you mean 'bias'"),
        ({"a": ""}, "cannot rename 'a'"),
        (lambda key: None, "not a string"),
        ([("x", "y")], "no name matches"),
        ([("(", "y")], "cannot replace the regex"),
        ([("a", r"\2")], "invalid group reference"),
        ("a=b", "is not a mapping"),
    ],
)
def test_bad_renames(rename, message):
    with pytest.raises(ckpt.Error, match=message):
        in_memory({"a": np.array(1), "bias": np.array(2)}).rename(rename)


def test_edits_read_nothing_until_the_graph_is_wanted(tf2):
    counted = Counting(tf2)
    view = ckpt.Checkpoint(counted).select(exclude="net/b").rename([("^net", "model")])
    assert GRAPH in view
    assert counted.total == 0
    assert keys_in_graph(view) == set(view) - {GRAPH}
    assert "model/w" + VALUE in keys_in_graph(view)


@pytest.mark.parametrize("rename", [{"net/w": "net/v.1"}, [("w$", "v.1")]])
def test_a_readable_name_keeps_its_suffix(tf2, rename):
    view = tf2.rename(rename)
    assert view["net/v.1"] == 0
    assert "net/v..1" + VALUE in keys_in_graph(view)


def test_a_slot_renamed_by_its_readable_name_stays_a_slot(tf2):
    view = tf2.rename({"net/w": "x", "net/w/opt/m": "x/opt/m"})
    assert "x/.OPTIMIZER_SLOT/opt/m" + VALUE in keys_in_graph(view)


def test_patterns_and_functions_do_not_rename_the_graph(tf2):
    for view in tf2.rename(lambda key: "model/" + key), tf2.rename([("^", "model/")]):
        assert keys_in_graph(view) == {"model/" + key for key in KEYS}


def test_the_graph_goes_when_it_cannot_name_the_keys(tf2):
    assert GRAPH not in tf2.rename({KEYS[0]: "flat"})


def test_the_graph_alone_is_as_stored(tf2):
    assert tf2.select(GRAPH)[GRAPH] == tf2[GRAPH]


def test_a_graph_that_does_not_parse_blocks_nothing():
    c = in_memory({KEYS[0]: np.array(1), KEYS[1]: np.array(2), GRAPH: b"\xff junk"})
    assert c.select(exclude="net/b")[GRAPH].item() == b"\xff junk"
