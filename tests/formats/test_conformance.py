"""Every built-in format passes the kit that plugins use, on a local disk and on S3."""

import pickle
import zipfile

import h5py
import numpy as np
import pytest

import ckpt
from ckpt.formats.builtin import BUILT_IN
from ckpt.testing import FormatConformance, ReadOnlyFormatConformance
from fixtures.jax_values import TINY
from fixtures.model_values import MODELS
from fixtures.pickle_values import EXPORTED, LAYER, WIDE
from fixtures.torch_values import STATE
from fixtures.trainer_values import MEGATRON, TRAINERS, weights
from tests.formats.test_v1 import expected
from tests.robustness.trainer_parsers import TRAINER_VALUES
from tests.support import FIXTURES

PLAIN = ("float32", "float16", "float64", "int8", "int32", "int64", "uint8", "bool", "complex64")
SMALL_FLOATS = ("bfloat16", "float8_e5m2", "float8_e4m3fn")
EVERY = (*PLAIN, *SMALL_FLOATS, "complex128", "int4", "string")
SOME = ("float32", "bfloat16", "int64", "bool", "complex64", "float8_e4m3fn")
PICKLED = {"wide": WIDE, "fortran": np.asfortranarray(WIDE), "row": WIDE[0]}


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


class TestPickle(ReadOnlyFormatConformance):
    """Protocol 2 has the bytes as text. Only with Paddle's suffix does a folder mean a pickle."""

    format = "pickle"

    @pytest.fixture
    def sample(self, tmp_path):
        (path := tmp_path / "m.pdparams").write_bytes(pickle.dumps(PICKLED, 2))
        return path, PICKLED


class TestPickledNpy(ReadOnlyFormatConformance):
    format = "npy"

    @pytest.fixture
    def sample(self, tmp_path):
        np.save(tmp_path / "m.npy", PICKLED)
        return tmp_path / "m.npy", PICKLED


class TestPt2(ReadOnlyFormatConformance):
    format = "pt2"

    @pytest.fixture
    def sample(self):
        return FIXTURES / "pickles/export.pt2", EXPORTED


class TestTorchPackage(ReadOnlyFormatConformance):
    format = "torch"

    @pytest.fixture
    def sample(self):
        return FIXTURES / "pickles/package.pt", LAYER


class TestDcpWriter(FormatConformance):
    format, file_name, dtypes = "dcp", "step", SOME


class TestOrbaxWriter(FormatConformance):
    format, file_name, dtypes = "orbax", "step", (*SOME, "int4")


class TestFlaxWriter(FormatConformance):
    format, file_name, dtypes = "flax", "model.msgpack", (*SOME, "int4")


class TestDcp(ReadOnlyFormatConformance):
    format = "dcp"

    @pytest.fixture
    def sample(self):
        return FIXTURES / "torch/dcp", STATE


class OfRanks(ReadOnlyFormatConformance):
    by_folder = True

    @pytest.fixture
    def sample(self):
        return TRAINERS / self.case, weights(self.case)


class TestZero2(OfRanks):
    format, case = "zero", "zero2"


class TestZero3(OfRanks):
    format, case = "zero", "mixed3"


class TestDTensors(OfRanks):
    format, case = "ranks", "fsdp2"


class TestRankShards(OfRanks):
    format, case = "ranks", "shards"


class TestDcpWithSafetensors(ReadOnlyFormatConformance):
    format = "dcp"

    @pytest.fixture
    def sample(self):
        return TRAINERS / "distcp", TRAINER_VALUES["dcp_safetensors"]


class TestMegatron(ReadOnlyFormatConformance):
    format = "dcp"

    @pytest.fixture
    def sample(self):
        return TRAINERS / "megatron", MEGATRON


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


#: These reach the storage just as another kit does.
REMOTE = set(LOCAL) - {TestZero2, TestMegatron, TestPickledNpy, TestPt2, TestTorchPackage}
globals().update(
    {f"{kit.__name__}OnS3": type(kit.__name__, (OnS3, kit), {}) for kit in LOCAL if kit in REMOTE}
)


def test_no_built_in_format_is_missing():
    assert {kit.format for kit in LOCAL} == {driver.name for driver in BUILT_IN}
