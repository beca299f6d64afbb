"""ONNX weights that pass other ops on the way to their scales, against the reference evaluator."""

import pickle

import numpy as np
import pytest

import ckpt
from tests.support import assert_same

pytestmark = pytest.mark.heavy
onnx = pytest.importorskip("onnx", reason="needs onnx: pip install onnx")
node = onnx.helper.make_node

CODES = np.arange(-9, 9, dtype=np.int8).reshape(3, 1, 2, 3)
#: A step has an op, its second input, and its attributes. IDS is an input of the graph.
IDS = "ids"


def graph(steps, constants, last=()):
    nodes, name = [], "w"
    for number, (op, argument, settings) in enumerate(steps):
        if isinstance(argument, list):
            constants = constants | {f"a{number}": np.int64(argument)}
            argument = f"a{number}"
        nodes.append(
            node(op, [name, *filter(None, [argument])], [name := f"t{number}"], **settings)
        )
    nodes += last
    tensors = [onnx.numpy_helper.from_array(array, key) for key, array in constants.items()]
    ids, result = map(onnx.helper.make_empty_tensor_value_info, [IDS, nodes[-1].output[0]])
    return onnx.helper.make_model(onnx.helper.make_graph(nodes, "g", [ids], [result], tensors))


def evaluated(model):
    from onnx.reference import ReferenceEvaluator

    return ReferenceEvaluator(model).run(None, {IDS: np.int64([[2, 0], [1, 1]])})[0]


def quantized(path, steps, count, **settings):
    scale = np.float32([0.5, 0.3, 7][:count] if count else 0.3)
    constants = {"w": CODES, "s": scale, "z": np.int8(scale * 4)}
    last = [
        node("Identity", ["s"], ["alias"]),
        node("DequantizeLinear", [f"t{len(steps) - 1}", "alias", "z"], ["y"], **settings),
    ]
    onnx.save(model := graph(steps, constants, last), path)
    return model


@pytest.mark.parametrize(
    ("steps", "count", "axis"),
    [
        ([("Transpose", None, {})], 3, 0),
        ([("Transpose", None, {"perm": [2, 0, 3, 1]})], 3, 1),
        ([("Identity", None, {}), ("Cast", None, {"to": 3})], 2, 2),
        ([("Reshape", [0, -1], {})], 3, 0),
        ([("Reshape", [-1, 3], {}), ("Transpose", None, {})], 3, 0),
        ([("Reshape", [9, 2], {})], 0, 1),
        ([("Flatten", None, {"axis": -1})], 3, 1),
        ([("Squeeze", None, {})], 2, 1),
        ([("Squeeze", [1], {}), ("Unsqueeze", [0, -1], {})], 3, 3),
        ([("Gather", IDS, {})], 0, 1),
        ([("Gather", IDS, {})], 3, -1),
        ([("Gather", IDS, {}), ("Transpose", None, {})], 0, 1),
        ([("Gather", [[1, 0]], {"axis": -2})], 3, 4),
    ],
)
def test_codes_are_followed_to_their_scales(tmp_path, steps, count, axis):
    expected = evaluated(quantized(path := tmp_path / "m.onnx", steps, count, axis=axis))
    floats = ckpt.load(path, dequantize=True)
    assert floats["w"].shape == CODES.shape and floats.keys().isdisjoint("sz")
    moves = [step for step in steps if step[0] != "Cast"]
    assert_same(evaluated(graph(moves, {"w": floats["w"]})), expected)
    halves = pickle.loads(pickle.dumps(ckpt.open(path, dequantize=True, cast="float16")))
    assert_same(halves["w"], floats["w"].astype("f2"))


@pytest.mark.parametrize(
    ("steps", "count", "settings", "message"),
    [
        ([("Reshape", [9, 2], {})], 2, {}, "map its scales back"),
        ([("Gather", [2, 0, 1], {})], 3, {"axis": 0}, "map its scales back"),
        ([("Gather", IDS, {})], 2, {"axis": 1}, "map its scales back"),
        ([("Transpose", None, {})], 3, {"axis": 0, "block_size": 1}, "map its scales back"),
        ([("Cast", None, {"to": 2})], 0, {}, "through Cast to DequantizeLinear"),
        ([("Concat", "w", {"axis": 0}), ("Flatten", None, {})], 0, {}, "through Concat"),
        ([("Unpack", None, {"domain": "mine"})], 0, {}, "into Unpack"),
    ],
)
def test_other_ways_are_refused_by_name(tmp_path, steps, count, settings, message):
    quantized(path := tmp_path / "m.onnx", steps, count, **settings)
    with pytest.raises(ckpt.UnimplementedError, match=f"'w'.*{message}"):
        ckpt.load(path, dequantize=True)


def test_a_mask_before_quantized_activations_is_no_weight(tmp_path):
    steps = [("Cast", None, {"to": 1}), ("Mul", IDS, {}), ("QuantizeLinear", "s", {})]
    onnx.save(
        graph([*steps, ("DequantizeLinear", "s", {})], {"w": CODES, "s": np.float32(2)}),
        tmp_path / "m.onnx",
    )
    assert_same(ckpt.load(tmp_path / "m.onnx", dequantize=True)["w"], CODES)


def test_codes_that_leave_a_branch_are_refused(tmp_path):
    branch = graph([("Identity", None, {})], {}).graph
    last = [node("If", [IDS], ["t"], then_branch=branch, else_branch=branch)]
    onnx.save(graph([], {"w": CODES}, last), tmp_path / "m.onnx")
    with pytest.raises(ckpt.UnimplementedError, match=r"'w'.*outer graph"):
        ckpt.load(tmp_path / "m.onnx", dequantize=True)


def test_a_tied_embedding_of_onnx_runtime(tmp_path):
    stored, scale = CODES.reshape(6, 3), np.arange(1, 7, dtype=np.float32)
    nodes = [
        node("Transpose", ["e_quantized"], ["t"]),
        node("MatMulInteger", [IDS, "t"], ["y"]),
    ]
    onnx.save(graph([], {"e_quantized": stored, "e_scale": scale}, nodes), tmp_path / "m.onnx")
    floats = ckpt.load(tmp_path / "m.onnx", dequantize=True)
    assert_same(floats, {"e_quantized": stored * scale[:, None]})


def test_a_cast_spares_what_the_graph_shows_to_be_a_scale(tmp_path):
    values = {"w": np.ones((2, 2), "i1"), "s": np.float32([0.5, 2e-8]), "b": np.ones(2, "f4")}
    tensors = [onnx.numpy_helper.from_array(value, name) for name, value in values.items()]
    nodes = [node("DequantizeLinear", ["w", "s"], ["y"])]
    onnx.save(
        onnx.helper.make_model(onnx.helper.make_graph(nodes, "g", [], [], tensors)),
        tmp_path / "m.onnx",
    )
    loaded = ckpt.load(tmp_path / "m.onnx", cast="float16")
    assert (loaded["s"].dtype, loaded["b"].dtype) == ("f4", "f2")
    assert ckpt.load(tmp_path / "m.onnx", exclude="b", cast={"*": "float16"})["s"].dtype == "f4"
