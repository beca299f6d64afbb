"""Frozen graphs, SavedModels, ONNX, TFLite and GGUF, on the tiny fixtures and on forged files."""

import pickle
import shutil
import struct
import sys
import warnings

import numpy as np
import pytest

import ckpt
from fixtures import model_values as v
from tests.cli.conftest import run  # noqa: F401
from tests.formats.support import allocating_at_most, refuses
from tests.robustness.forging import field, shape_message, written
from tests.support import FIXTURES, assert_same

MODELS = FIXTURES / "models"
SAVED = MODELS / "saved_model"
BIAS = "bias/.ATTRIBUTES/VARIABLE_VALUE"


def constant(name, dtype, shape, values=b""):
    tensor = field(1, dtype) + field(2, shape_message(shape)) + values
    attribute = field(1, b"value") + field(2, field(8, tensor))
    return field(1, field(1, name) + field(2, b"Const") + field(5, attribute))


def onnx(graph):
    return field(1, 8) + field(7, graph)


def initializer(name, dtype, shape, rest):
    sizes = b"".join(field(1, size) for size in shape)
    return field(5, sizes + field(2, dtype) + field(8, name) + rest)


def external(**place):
    pairs = (field(1, name.encode()) + field(2, text.encode()) for name, text in place.items())
    return b"".join(field(13, pair) for pair in pairs) + field(14, 1)


@pytest.mark.parametrize("name", ["m.onnx", "m.tflite"])
def test_dequantizing(tmp_path, name, run):  # noqa: F811
    expected = {k: a for k, a in v.MODELS[name].items() if "scale" not in k and "zero" not in k}
    expected["q"] = v.DEQUANTIZED
    assert_same(ckpt.load(MODELS / name, dequantize=True), expected)
    with pickle.loads(pickle.dumps(ckpt.open(MODELS / name, dequantize=True))) as opened:
        assert_same(opened.read("q", np.s_[1:, ::-2]), v.DEQUANTIZED[1:, ::-2])
    run("convert", MODELS / name, tmp_path / "m.npz", "--dequantize")
    assert_same(ckpt.load(tmp_path / "m.npz"), expected)
    assert run("diff", MODELS / name, tmp_path / "m.npz", "--dequantize").code == 0
    assert "-254" in run("inspect", MODELS / name, "q", "--dequantize").out
    with pytest.raises(ckpt.InvalidArgumentError, match="how to open a path"):
        ckpt.convert(ckpt.open(MODELS / name), tmp_path / "m", dequantize=True)


def test_what_cannot_be_dequantized_is_not_passed_off_as_floats(tmp_path):
    node = field(1, field(1, b"x") + field(1, b"w") + field(4, b"MatMulNBits"))
    model = written(tmp_path / "m.onnx", onnx(node + initializer(b"w", 2, [1], field(9, b"\7"))))
    assert_same(ckpt.load(model), {"w": np.uint8([7])})
    with pytest.raises(ckpt.UnimplementedError, match=r"'w'.*MatMulNBits.*without --dequantize"):
        ckpt.load(model, dequantize=True)
    with pytest.raises(ckpt.UnimplementedError, match=r"dequantize 'w'.*drop dequantize="):
        ckpt.load(written(tmp_path / "m.pb", constant(b"w", 12, [2])), dequantize=True)


def test_gguf_settings_and_parameters(monkeypatch):
    assert ckpt.open(MODELS / "m.gguf").metadata == {
        "general.architecture": "llama",
        "tokenizer.ggml.tokens": '["a", "é"]',
        "q/quantization": "Q8_0",
    }
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(ckpt.FailedPreconditionError, match=r"m\.gguf.*ckpt-toolkit\[gguf\]"):
        ckpt.open(MODELS / "m.gguf", dequantize=True)


def test_a_part_of_a_split_is_not_taken_for_the_whole(tmp_path):
    first = shutil.copy(MODELS / "split-00001-of-00002.gguf", tmp_path)
    refuses(first, ckpt.DataLossError, "split-00002-of-00002.gguf is missing")
    refuses(shutil.move(first, tmp_path / "m.gguf"), ckpt.FailedPreconditionError, "first of 2")


def test_a_saved_model_keeps_its_keys_and_gives_its_constants_on_request():
    assert list(ckpt.open(SAVED)) == ["_CHECKPOINTABLE_OBJECT_GRAPH", BIAS]
    with pickle.loads(pickle.dumps(ckpt.open(SAVED, constants=True))) as everything:
        found = {key: array.tolist() for key, array in everything.items()}
    assert found.pop(BIAS) == [1, 2, 3]
    assert found["constants/call/mul/y"] == [4, 5, 6]
    for values in [b"a", b"b"], [0, 1], v.KERNEL.tolist():
        assert values in found.values()
    assert found.pop("_CHECKPOINTABLE_OBJECT_GRAPH")
    assert not any(isinstance(value, bytes) for value in found.values())
    assert not [key for key in found if "save" in key or "restore" in key]
    assert set(ckpt.open(SAVED, format="graph")) == {k for k in found if k.startswith("constants/")}


def test_diff_and_convert_say_what_they_leave_out(tmp_path, caplog):
    other = shutil.copytree(SAVED, tmp_path / "other")
    graph = (other / "saved_model.pb").read_bytes()
    written(other / "saved_model.pb", graph.replace(v.KERNEL.tobytes(), bytes(v.KERNEL.nbytes)))
    (other / "assets").mkdir(exist_ok=True)
    written(other / "assets/words.txt", b"a\n")
    report = ckpt.diff(SAVED / "variables/variables", other)
    assert report.equal and {"assets/words.txt", "saved_model.pb"} < set(report.not_compared)
    assert any(name.startswith("constants/") for name in report.not_compared)
    with caplog.at_level("INFO", "ckpt"):
        ckpt.convert(other, tmp_path / "m.npz")
    assert "not converted: 'constants/" in caplog.text
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        report = ckpt.diff(SAVED, other, constants=True)
        assert (len(report.differences), report.only_in_b) == (1, ("assets/words.txt",))
        assert ckpt.diff(SAVED, other).differences == report.differences
        assert ckpt.diff(SAVED, other).only_in_b == report.only_in_b
        assert ckpt.diff(SAVED, other, exclude=["constants/*", "assets/*"]).equal
        ckpt.convert(other, tmp_path / "all.npz", constants=True)
    assert ckpt.load(tmp_path / "all.npz")["assets/words.txt"].tobytes() == b"a\n"
    written(other / "saved_model.pb", graph[:100])
    report = ckpt.diff(tmp_path / "m.npz", other)
    assert report.equal and "cannot be read" in report.not_compared[0]
    with pytest.raises(ckpt.DataLossError, match="cut short"):
        ckpt.diff(SAVED, other)


def test_a_saved_model_without_its_variables_opens_only_if_it_never_had_any(tmp_path):
    shutil.copy(SAVED / "saved_model.pb", tmp_path)
    refuses(tmp_path, ckpt.PathNotFoundError, "SavedModel without.*variables.index")
    written(tmp_path / "saved_model.pb", field(1, 1) + field(2, field(2, constant(b"w", 3, [2]))))
    assert_same(ckpt.load(tmp_path), {"constants/w": np.int32([0, 0])})


@pytest.mark.parametrize("name", v.MODELS)
def test_a_model_beside_a_checkpoint_does_not_change_what_the_folder_means(tmp_path, name):
    for copy in name, "export.ckpt.bin":
        shutil.copy(MODELS / name, tmp_path / copy)
    ckpt.save(tmp_path / "model", {"w": 1})
    assert list(ckpt.open(tmp_path)) == ["w"]


def test_sparse_weights_are_read_in_parts_and_dequantized():
    with ckpt.open(MODELS / "sparse.tflite", dequantize=True) as opened:
        assert_same(opened["q"], v.SPARSE["q"] * v.SPARSE["q/scale"])
        assert_same(opened.read("rows", np.s_[1:, ::-1]), v.SPARSE["rows"][1:, ::-1])


@pytest.mark.parametrize(
    ("message", "old", "new"),
    [
        ("over the limit", np.int32([2, 2, 3]), np.int32([2, 2, 1 << 30])),
        ("dense size 2", np.int32([2, 2, 3]), np.int32([2, 1 << 30, 3])),
        ("segments do not fit", np.int32([0, 2, 3]), np.int32([0, 4, 3])),
        ("index outside", np.uint16([3, 0, 0, 2, 1]), np.uint16([3, 0, 0, 3, 1])),
        ("index twice", np.uint16([3, 0, 0, 2, 1]), np.uint16([3, 0, 2, 2, 1])),
    ],
)
def test_sparse_weights_that_are_absurd(tmp_path, message, old, new):
    data = (MODELS / "sparse.tflite").read_bytes().replace(old.tobytes(), new.tobytes())
    with allocating_at_most(10 << 20), pytest.raises(ckpt.Error, match=message):
        ckpt.load(written(tmp_path / "model", data))


def test_names_that_repeat_are_numbered(tmp_path):
    nodes = b"".join(constant(b"w", 3, [], field(7, number)) for number in range(3))
    expected = {"w": np.int32(0), "w#2": np.int32(1), "w#3": np.int32(2)}
    assert_same(ckpt.load(written(tmp_path / "m.pb", nodes)), expected)


def _nested(depth):
    graph = b""
    for _ in range(depth):
        graph = field(1, field(4, b"Loop") + field(5, field(6, graph)))
    return onnx(graph)


def _gguf(tensors, settings, rest=b""):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, settings) + rest


_NAME = struct.pack("<Q", 1) + b"w"
ABSURD = {
    "repeats one value, beyond the limit": constant(b"w", 1, [1 << 40]),
    "'w': it repeats one value": constant(b"w", 7, [1 << 20], field(8, bytes(2000))),
    "rank of 33": constant(b"w", 1, [1] * 99),
    "negative": constant(b"w", 1, [-1]),
    "cannot take 4 bytes": constant(b"w", 1, [1 << 40], field(4, bytes(4))),
    "more values": constant(b"w", 3, [1], field(7, b"\1\2")),
    "fewer values": onnx(initializer(b"w", 7, [1 << 40], field(7, b"\1"))),
    "nested over 100": _nested(102),
    "not a file in its folder": onnx(initializer(b"w", 2, [1], external(location="../secret"))),
    "'/secret' is not a file": onnx(initializer(b"w", 2, [1], external(location="/secret"))),
    "cut short: it has": onnx(initializer(b"w", 2, [1 << 40], external(location="model"))),
    "limit of 4194304 tensors": _gguf(1 << 60, 0),
    "limit of 8388608 values": _gguf(0, 1, _NAME + struct.pack("<IIQ", 9, 8, 1 << 50)),
    "or nested over": _gguf(0, 1, _NAME + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 200),
    "is cut short: it has": _gguf(1, 0, _NAME + struct.pack("<IQIQ", 1, 1 << 40, 0, 0)),
    "version 1 of GGUF": b"GGUF\1\0\0\0",
}


@pytest.mark.parametrize("message", ABSURD)
def test_absurd_files(tmp_path, message):
    path = written(tmp_path / "model", ABSURD[message])
    with allocating_at_most(10 << 20):
        refuses(path, ckpt.Error, f"model.*{message}")
