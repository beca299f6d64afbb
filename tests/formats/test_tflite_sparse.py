"""Pruned TensorFlow Lite weights, against the converter and the interpreter."""

import numpy as np
import pytest

import ckpt
from fixtures.make_models import sparsity, write_tflite
from tests.support import assert_same

pytestmark = pytest.mark.heavy


@pytest.fixture
def tf():
    return pytest.importorskip("tensorflow")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("block", "quantized"), [(1, False), (4, False), (16, True), (1, True)])
def test_what_the_converter_prunes(tf, tmp_path, block, quantized):
    from tensorflow.lite.python import schema_py_generated as schema

    random = np.random.default_rng(block)
    kept = (random.random((48, 320 // block)) < 0.15).repeat(block, axis=1)
    weight = (random.normal(size=kept.shape) * kept).astype("f4")
    function = tf.function(lambda x: tf.matmul(x, weight, transpose_b=True))
    converter = tf.lite.TFLiteConverter.from_concrete_functions(
        [function.get_concrete_function(tf.TensorSpec([320, 320]))], tf.Module()
    )
    optimize = tf.lite.Optimize
    converter.optimizations = [optimize.EXPERIMENTAL_SPARSITY, *[optimize.DEFAULT] * quantized]
    (path := tmp_path / "m.tflite").write_bytes(converter.convert())
    tensors = schema.ModelT.InitFromPackedBuf(path.read_bytes()).subgraphs[0].tensors
    (pruned,) = (each for each in tensors if each.sparsity)
    assert (len(pruned.sparsity.dimMetadata) > 2) == (block > 1)

    kernels = tf.lite.experimental.OpResolverType.BUILTIN_REF  # XNNPACK misreads int8 blocks
    interpreter = tf.lite.Interpreter(str(path), experimental_op_resolver_type=kernels)
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], np.eye(320, dtype="f4"))
    interpreter.invoke()
    computed = interpreter.get_tensor(interpreter.get_output_details()[0]["index"]).T
    ours = ckpt.load(path, dequantize=True)[pruned.name.decode()]
    np.testing.assert_allclose(ours, computed, rtol=0, atol=1e-5)
    np.testing.assert_allclose(ours, weight, rtol=0, atol=0.03 * quantized)


def test_a_weight_that_is_pruned_to_nothing_is_not_lost(tf, tmp_path):
    empty = sparsity([0, 1], [], [2, (np.uint8([0, 0, 0]), np.uint8([]))])
    path = write_tflite(tmp_path / "m.tflite", [("w", [2, 3], "FLOAT32", b"", None, empty)])
    assert_same(ckpt.load(path), {"w": np.zeros((2, 3), "f4")})
