"""Every built-in format passes the kit that plugins use, on a local disk and on S3."""

import zipfile

import h5py
import numpy as np
import pytest

import ckpt
from ckpt.formats.builtin import BUILT_IN
from ckpt.testing import FormatConformance, ReadOnlyFormatConformance
from fixtures.jax_values import TINY
from fixtures.model_values import MODELS
from fixtures.torch_values import STATE
from tests.formats.test_v1 import expected
from tests.support import FIXTURES

PLAIN = ("float32", "float16", "float64", "int8", "int32", "int64", "uint8", "bool", "complex64")
SMALL_FLOATS = ("bfloat16", "float8_e5m2", "float8_e4m3fn")
EVERY = (*PLAIN, *SMALL_FLOATS, "complex128", "int4", "string")


class TestBundle(FormatConformance):
    format, file_name, dtypes = "bundle", "model", EVERY


class TestSafetensors(FormatConformance):
    format, file_name, dtypes = "safetensors", "model.safetensors", PLAIN + SMALL_FLOATS


class TestSafetensorsShards(ReadOnlyFormatConformance):
    format = "safetensors"

    @pytest.fixture
    def sample(self, tmp_path):
        tensors = {f"w{n}": np.arange(12.0).reshape(3, 4) + n for n in range(3)}
        return ckpt.save(tmp_path / "m.safetensors", tensors, max_shard_size=100), tensors


class TestNpz(FormatConformance):
    format, file_name, dtypes = "npz", "model.npz", EVERY


class TestCompressedNpz(ReadOnlyFormatConformance):
    format = "npz"

    @pytest.fixture
    def sample(self, tmp_path):
        cube = np.arange(60, dtype="f4").reshape(3, 4, 5)
        tensors = {"c": cube, "fortran": np.asfortranarray(cube), "none": cube[:0]}
        np.savez_compressed(tmp_path / "m.npz", **tensors)
        return tmp_path / "m.npz", tensors


class TestNpy(ReadOnlyFormatConformance):
    format = "npy"

    @pytest.fixture
    def sample(self, tmp_path):
        cube = np.asfortranarray(np.arange(60, dtype="f4").reshape(3, 4, 5))
        np.save(tmp_path / "m.npy", cube)
        return tmp_path / "m.npy", {"arr_0": cube}


class TestHdf5(FormatConformance):
    format, file_name, dtypes = "hdf5", "model.h5", EVERY


class TestTorch(FormatConformance):
    format, file_name, dtypes = "torch", "model.pt", (*PLAIN, *SMALL_FLOATS, "complex128")


class TestTorchViews(ReadOnlyFormatConformance):
    format = "torch"

    @pytest.fixture(params=["zip.pt", "legacy.pt"])
    def sample(self, request):
        return FIXTURES / "torch" / request.param, STATE


class TestDcp(ReadOnlyFormatConformance):
    format = "dcp"

    @pytest.fixture
    def sample(self):
        return FIXTURES / "torch/dcp", STATE


class TestKeras(ReadOnlyFormatConformance):
    """Its writer takes only a Keras model, which test_keras_models.py gives it."""

    format = "keras"

    @pytest.fixture
    def sample(self):
        path, items = FIXTURES / "keras/keras3.keras", {}
        with zipfile.ZipFile(path) as archive, h5py.File(archive.open("model.weights.h5")) as file:
            file.visititems(items.__setitem__)
            return path, {k: v[...] for k, v in items.items() if isinstance(v, h5py.Dataset)}


class TestOrbax(ReadOnlyFormatConformance):
    format = "orbax"

    @pytest.fixture
    def sample(self):
        return FIXTURES / "jax/run/10/state", TINY


class TestT5x(ReadOnlyFormatConformance):
    format = "t5x"

    @pytest.fixture
    def sample(self):
        target = {f"target/{key}": array for key, array in TINY.items()}
        return FIXTURES / "jax/t5x", {"state/step": np.int32(7), **target}


class TestFlax(ReadOnlyFormatConformance):
    format = "flax"

    @pytest.fixture
    def sample(self):
        settings = {"name": np.array("café".encode(), object), "rates/0": 0.5, "rates/2": -300}
        return FIXTURES / "jax/flax.msgpack", TINY | settings


class TestV1(ReadOnlyFormatConformance):
    format = "v1"

    @pytest.fixture(params=["partitioned", "sharded"])
    def sample(self, request):
        return FIXTURES / "v1" / request.param, expected(request.param)


class ModelFile(ReadOnlyFormatConformance):
    @pytest.fixture
    def sample(self):
        return FIXTURES / "models" / self.name, MODELS[self.name]


class TestGraph(ModelFile):
    format, name = "graph", "frozen.pb"


class TestOnnx(ModelFile):
    format, name = "onnx", "m.onnx"


class TestOnnxWithExternalData(ModelFile):
    format, name = "onnx", "external.onnx"


class TestTflite(ModelFile):
    format, name = "tflite", "m.tflite"


class TestGguf(ModelFile):
    format, name = "gguf", "m.gguf"


class TestSplitGguf(ModelFile):
    format, name = "gguf", "split-00001-of-00002.gguf"


LOCAL = [kit for name, kit in list(globals().items()) if name.startswith("Test")]


@pytest.mark.heavy
class OnS3:
    @pytest.fixture
    def url(self, minio):
        return minio.url

    @pytest.fixture
    def storage_options(self, minio):
        return minio.options


globals().update({f"{kit.__name__}OnS3": type(kit.__name__, (OnS3, kit), {}) for kit in LOCAL})


def test_no_built_in_format_is_missing():
    assert {kit.format for kit in LOCAL} == {driver.name for driver in BUILT_IN}
