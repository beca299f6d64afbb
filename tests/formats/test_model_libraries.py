"""Models that TensorFlow, onnx and gguf write, read back bit for bit."""

import ml_dtypes
import numpy as np
import pytest

import ckpt
from ckpt.core.dtypes import BY_NAME
from ckpt.formats.common.packed_bits import NARROW
from ckpt.formats.exported.gguf import BLOCK_TYPES, PLAIN_TYPES
from ckpt.tensorflow.dtype_codes import CODES
from fixtures import make_models as make
from tests.formats.support import allocating_at_most
from tests.support import assert_same

pytestmark = pytest.mark.heavy


@pytest.fixture
def onnx():
    return pytest.importorskip("onnx", reason="needs onnx: pip install onnx")


@pytest.fixture
def gguf():
    return pytest.importorskip("gguf", reason="needs gguf: pip install gguf")


def numbers(name, shape=(3, 5)):
    """Finite, since the libraries' lists go through Python's floats."""
    random, dtype = np.random.default_rng(0), BY_NAME[name]
    if dtype.kind in ("float", "complex") and dtype.itemsize > 1:
        imaginary = 1j * random.normal(size=shape) if dtype.kind == "complex" else 0
        return np.asarray(random.normal(size=shape) + imaginary).astype(dtype.dtype)
    top = (
        {"bool": 2, "float": 100}.get(dtype.kind, 256) if name not in NARROW else 1 << NARROW[name]
    )
    return random.integers(0, top, (*shape, dtype.itemsize), "u1").view(dtype.dtype)[..., 0]


def assert_reads_in_every_way(path, expected, **how):
    assert_same(ckpt.load(path, **how), expected)
    with ckpt.open(path, **how) as opened:
        for key, array in expected.items():
            if array.size > 1:
                assert_same(opened.read(key, np.s_[..., 1::2]), array[..., 1::2])
                chunks = [chunk.ravel() for _, chunk in opened.chunks(key, array.nbytes // 3)]
                assert_same(np.concatenate(chunks), array.ravel())


def test_a_graph_with_every_dtype_as_bytes_and_as_lists(tmp_path, tf):
    graph, expected = tf.compat.v1.GraphDef(), {}
    for name in sorted(CODES.keys() - {"string", "variant"}):
        dtype = tf.as_dtype(name)
        values = numbers(name)
        for form, given in [("whole", values), ("one", values[0, :1]), ("short", values[0, :2])]:
            tensor = tf.make_tensor_proto(given.view(dtype.as_numpy_dtype), dtype, (3, 5))
            graph.node.add(name=f"{name}/{form}", op="Const").attr["value"].tensor.CopyFrom(tensor)
            rest = np.repeat(given.ravel()[-1:], 15 - given.size)
            expected[f"{name}/{form}"] = np.concatenate([given.ravel(), rest]).reshape(3, 5)
    (tmp_path / "m.pb").write_bytes(graph.SerializeToString())
    assert_reads_in_every_way(tmp_path / "m.pb", expected)


def test_a_frozen_function_with_large_constants_and_a_loop(tmp_path, tf):
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    kernel, halves = tf.Variable(numbers("float32", (700, 900))), numbers("float16", (400_000,))
    words = np.array([b"word %d" % n for n in range(10_000)], object)

    @tf.function(input_signature=[tf.TensorSpec([1, 700])])
    def model(x):
        body = lambda y: [y * tf.constant([1.5, 2.5], name="rate")]  # noqa: E731
        (y,) = tf.while_loop(lambda y: y[0] < 9, body, [tf.ones(2)])
        return x @ kernel, y, tf.constant(words, name="words")

    function = model.get_concrete_function()
    graph = convert_variables_to_constants_v2(function, False).graph.as_graph_def()
    listed = graph.node.add(name="halves", op="Const").attr["value"].tensor
    listed.CopyFrom(tf.make_tensor_proto(halves[:1], shape=halves.shape))
    listed.half_val.extend(halves[1:].view("u2").tolist())
    (path := tmp_path / "m.pb").write_bytes(graph.SerializeToString())
    nodes = [node for node in graph.node if node.op == "Const"]
    expected = {node.name: tf.make_ndarray(node.attr["value"].tensor) for node in nodes}
    assert_reads_in_every_way(path, expected, include=expected.__contains__)
    assert_same(expected["halves"], halves)
    assert [a.tolist() for a in ckpt.load(path, include="*/rate").values()] == [[1.5, 2.5]]
    with allocating_at_most(2 << 20):
        assert ckpt.open(path).info("words").shape == (10_000,)


def test_saved_models_of_two_runs_differ_only_where_they_do(tmp_path, tf):
    words = [b"word %d" % n for n in range(5000)]
    first = make.write_saved_model(tmp_path / "a", words)
    assert ckpt.diff(first, make.write_saved_model(tmp_path / "b", words), constants=True).equal
    other = make.write_saved_model(tmp_path / "c", [b"new", *words[1:]])
    (difference,) = ckpt.diff(first, other, constants=True).differences
    assert difference.count == 1
    assert ckpt.load(first, constants=True)[difference.key].tolist() == words


@pytest.mark.parametrize("kind", ["float32", "float16", "weights", "int8", "offsets"])
def test_what_the_tflite_converter_writes(tmp_path, tf, kind):
    from tensorflow.lite.tools.flatbuffer_utils import read_model

    kernel, dense = numbers("float32", (3, 3, 16, 32)), numbers("float32", (1152, 40))

    @tf.function(input_signature=[tf.TensorSpec([1, 8, 8, 16])])
    def model(x):
        x = tf.nn.relu(tf.nn.conv2d(x, kernel, 1, "VALID") + numbers("float32", (32,)))
        return tf.reshape(x, [1, -1]) @ dense

    converter = tf.lite.TFLiteConverter.from_concrete_functions(
        [model.get_concrete_function()], model
    )
    converter.optimizations = [] if kind in ("float32", "offsets") else [tf.lite.Optimize.DEFAULT]
    converter.target_spec.supported_types = [tf.float16] * (kind == "float16")
    converter._experimental_use_buffer_offset = kind == "offsets"
    if kind == "int8":
        converter.representative_dataset = lambda: [[numbers("float32", (1, 8, 8, 16))]]
    (path := tmp_path / "m.tflite").write_bytes(converter.convert())

    theirs, raw = read_model(str(path)), ckpt.load(path)
    for tensor in theirs.subgraphs[0].tensors:
        if (data := theirs.buffers[tensor.buffer].data) is not None and len(data):
            found = raw.pop(name := tensor.name.decode())
            assert (found.shape, found.tobytes()) == (tuple(tensor.shape), bytes(data))
            if tensor.quantization and tensor.quantization.scale is not None:
                assert_same(raw.pop(f"{name}/scale").ravel(), tensor.quantization.scale)
                assert_same(raw.pop(f"{name}/zero_point").ravel(), tensor.quantization.zeroPoint)
    assert not raw
    by_shape = {array.shape: array for array in ckpt.load(path, dequantize=True).values()}
    step = 0.02 if kind in ("weights", "int8") else 0.002
    for original in kernel.transpose(3, 0, 1, 2), dense.T:
        np.testing.assert_allclose(by_shape[original.shape], original, atol=step, rtol=0)


def test_tflite_in_blocks(tmp_path, tf):
    from tensorflow.lite.python import schema_py_generated as schema

    details = schema.BlockwiseQuantizationT(scales=1, zeroPoints=-1, blockSize=2)
    blocks = schema.QuantizationParametersT(detailsType=2, details=details)
    tensors = [
        ("w", [2, 4], "INT4", bytes([0x21, 0x43, 0xEF, 0x78]), blocks),
        ("s", [2, 2], "FLOAT16", np.float16([1, 2, 3, 4]).tobytes(), None),
    ]
    path = make.write_tflite(tmp_path / "m.tflite", tensors)
    expected = {"w": np.float32([[1, 2, 6, 8], [-3, -6, -32, 28]])}
    assert_reads_in_every_way(path, expected, dequantize=True)


@pytest.mark.parametrize("form", ["bytes", "lists", "one file", "a file each"])
def test_onnx_with_every_dtype(tmp_path, onnx, form):
    codes = {
        onnx.helper.tensor_dtype_to_np_dtype(c).name: c for c in onnx.helper.get_all_tensor_dtypes()
    }
    expected = {name: numbers(name) for name in codes if name != "object"}
    expected |= {"large": numbers("int64", (300, 700)), "packed": numbers("int4", (1001, 1101))}
    expected |= {"empty": np.zeros((0, 2), "f4"), "scalar": np.array(2.5)}
    tensors = [
        onnx.helper.make_tensor(name, codes[array.dtype.name], array.shape, array)
        if form == "lists"
        else onnx.numpy_helper.from_array(array, name)
        for name, array in expected.items()
    ]
    expected["text"] = np.array(["é".encode(), b""], object)
    tensors.append(onnx.numpy_helper.from_array(expected["text"], "text"))
    how = {"save_as_external_data": "file" in form, "all_tensors_to_one_file": form == "one file"}
    path = make.write_onnx(tmp_path / "m.onnx", tensors, size_threshold=0, **how)
    assert_reads_in_every_way(path, expected)
    assert ckpt.open(path).metadata == {"author": "é"}


def test_onnx_constants_subgraphs_functions_and_sparse_tensors(tmp_path, onnx):
    helper, from_array = onnx.helper, onnx.numpy_helper.from_array

    def constant(name, **value):
        return helper.make_node("Constant", [], [name], **value)

    def branch(number, nodes=()):
        return helper.make_graph(nodes, "b", [], [], [from_array(np.int8([number]), "w")])

    loop = helper.make_node("Loop", [], [], body=branch(3))
    nodes = [
        helper.make_node("If", [], [], else_branch=branch(1), then_branch=branch(2, [loop])),
        constant("tensor", value=from_array(np.float16([1, 2]))),
        constant("float", value_float=0.5),
        constant("int", value_int=-3),
        constant("floats", value_floats=[1.0, 2.0]),
        constant("strings", value_strings=["a", ""]),
    ]
    parts = from_array(np.float32([5]), "sparse"), from_array(np.int64([2]))
    function = helper.make_function("d", "f", [], [], [constant("c", value_ints=[4])], [])
    sparse = helper.make_sparse_tensor(*parts, [2, 300])
    path = make.write_onnx(tmp_path / "m.onnx", branch(0).initializer, nodes, [sparse], [function])
    assert {key: array.tolist() for key, array in ckpt.load(path).items()} == {
        "w": [0],
        "w#2": [1],
        "w#3": [2],
        "w#4": [3],
        "f/c": [4],
        "tensor": [1, 2],
        "float": 0.5,
        "int": -3,
        "floats": [1, 2],
        "strings": [b"a", b""],
        "sparse/values": [5],
        "sparse/indices": [2],
        "sparse/dense_shape": [2, 300],
    }


@pytest.mark.parametrize(
    ("stored", "floats", "grid", "settings"),
    [
        ("uint8", "float32", (), {}),
        ("int8", "float32", (1100,), {}),
        ("int8", "float16", (1000,), {"axis": -2}),
        ("int4", "float32", (1000, 35), {"axis": 1, "block_size": 32}),
        ("uint4", "bfloat16", (8, 1100), {"axis": 0, "block_size": 128}),
    ],
)
def test_onnx_dequantizes_as_its_reference_does(tmp_path, onnx, stored, floats, grid, settings):
    from onnx.reference import ReferenceEvaluator

    inputs = {
        "w": numbers(stored, (1000, 1100)),
        "s": numbers(floats, grid),
        "z": numbers(stored, grid),
    }
    node = onnx.helper.make_node("DequantizeLinear", list(inputs), ["y"], **settings)
    (expected,) = ReferenceEvaluator(node).run(None, inputs)
    tensors = [onnx.numpy_helper.from_array(array, name) for name, array in inputs.items()]
    path = make.write_onnx(tmp_path / "m.onnx", tensors, [node])
    assert_same(ckpt.load(path), inputs)
    assert_reads_in_every_way(path, {"w": expected}, dequantize=True)


def test_gguf_has_no_other_types_or_sizes(gguf):
    ours = {code: tuple(block) for code, block in BLOCK_TYPES.items()}
    theirs = {int(kind): (kind.name, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()}
    assert ours == {code: block for code, block in theirs.items() if code not in PLAIN_TYPES}


@pytest.mark.parametrize("variant", ["plain", "aligned", "big-endian", "split"])
def test_gguf_of_every_type(tmp_path, gguf, variant):
    plain = {name: numbers(name) for name in PLAIN_TYPES.values() if name != "bfloat16"}
    blocks = {b.name: numbers("uint8", (2, 3, 2 * b.size)) for b in BLOCK_TYPES.values()}
    blocks["Q4_K"] = numbers("uint8", (1100, 4 * 144))
    if variant == "big-endian":
        blocks = {}
    else:
        blocks["BF16"] = numbers("bfloat16").view("u1")

    def settings(writer):
        writer.add_token_list([f"token {n}" for n in range(30_000)])
        writer.add_array("nested", [[1, 2], [3]])
        writer.add_bool("switch", True)
        if variant == "aligned":
            writer.add_custom_alignment(4096)

    how = {"big-endian": {"endianess": gguf.GGUFEndian.BIG}, "split": {"split_max_tensors": 9}}
    types = {name: name for name in blocks}
    make.write_gguf(tmp_path / "m.gguf", plain | blocks, types, settings, **how.get(variant, {}))
    if blocks:
        plain["BF16"] = blocks.pop("BF16").view(ml_dtypes.bfloat16)
    assert_same(ckpt.load(tmp_path), plain | blocks)
    metadata = ckpt.open(tmp_path).metadata
    assert (metadata["nested"], metadata["switch"]) == ("[[1, 2], [3]]", "true")
    if variant == "plain":
        lacking = ["Q8_1", "Q8_K", "Q1_0"]
        with np.errstate(all="ignore"):
            for name in blocks.keys() - lacking:
                plain[name] = gguf.dequantize(blocks[name], gguf.GGMLQuantizationType[name])
        assert_reads_in_every_way(tmp_path, plain, dequantize=True, exclude=lacking)
        with pytest.raises(ckpt.UnimplementedError, match="cannot dequantize Q8_K"):
            ckpt.open(tmp_path, dequantize=True)["Q8_K"]
