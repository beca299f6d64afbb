"""In every format, a salvage keeps the tensors that a cut or other damage has spared."""

import gzip
import json
import pickle
import re
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest
import zstandard

import ckpt
from fixtures.model_values import MODELS
from tests.support import FIXTURES, assert_same

TENSORS = {f"w{n}": np.full(20_000, n + 1, "f4") for n in range(4)}


def _save_arrays(path):
    with open(path, "wb") as file:
        for array in TENSORS.values():
            np.save(file, array)


def _save_hdf5(path, libver="earliest", **how):
    with h5py.File(path, "w", libver=libver) as file:
        for key, array in TENSORS.items():
            file.create_dataset(key, data=array, **how)


def _copy(name):
    return lambda path: shutil.copy(FIXTURES / name, path)


#: How each file is made, and the bytes of one of its tensors.
LAST = TENSORS["w3"].tobytes()[:400]
FILES = {
    "m.safetensors": (lambda path: ckpt.save(path, TENSORS), LAST),
    "m.npz": (lambda path: ckpt.save(path, TENSORS), LAST),
    "numpy.npz": (lambda path: np.savez(path, **TENSORS), LAST),
    "deflated.npz": (lambda path: np.savez_compressed(path, **TENSORS), b"w3.npy"),
    "m.npy": (_save_arrays, LAST),
    "m.h5": (lambda path: ckpt.save(path, TENSORS), LAST),
    "h5py.h5": (_save_hdf5, LAST),
    "chunked.h5": (lambda path: _save_hdf5(path, "latest", chunks=(5000,)), LAST),
    "m.msgpack": (_copy("jax/flax.msgpack"), "café".encode()),
    "m.pb": (_copy("models/frozen.pb"), b"c\xff"),
    "m.onnx": (_copy("models/m.onnx"), MODELS["m.onnx"]["q"].tobytes()),
    "m.gguf": (_copy("models/m.gguf"), MODELS["m.gguf"]["q"].tobytes()),
    "m.tflite": (_copy("models/m.tflite"), b""),
}


def salvaged(path):
    return ckpt.load(ckpt.convert(path, "memory://salvage/m", salvage=True, overwrite=True))


def made(folder, name):
    FILES[name][0](path := folder / name)
    return path, path.read_bytes(), ckpt.load(path)


# A FlatBuffer is written from its end, so its list of tensors is the first thing that a cut takes.
@pytest.mark.parametrize("name", [name for name in FILES if name != "m.tflite"])
def test_a_cut(tmp_path, name):
    path, data, tensors = made(tmp_path, name)
    path.write_bytes(data[: data.index(FILES[name][1]) + 1])
    with pytest.raises(ckpt.DataLossError, match=f"{name}.*--salvage"):
        ckpt.load(path)
    assert not ckpt.verify(path).ok
    with pytest.warns(UserWarning, match="lost"):
        kept = salvaged(path)
    assert 0 < len(kept) < len(tensors)
    assert len(kept) == 3 or len(tensors) != len(TENSORS)
    assert_same(kept, {key: tensors[key] for key in kept})


@pytest.mark.parametrize("extra", [b"\0junk", bytes(100_000)], ids=["few", "many"])
@pytest.mark.parametrize("name", FILES)
def test_trailing_bytes_cost_nothing(tmp_path, name, extra):
    path, data, tensors = made(tmp_path, name)
    path.write_bytes(data + extra)
    with warnings.catch_warnings():
        # Elsewhere they may be the remains of further tensors.
        warnings.simplefilter("error" if name == "m.safetensors" else "ignore")
        assert_same(salvaged(path), tensors)


@pytest.mark.parametrize("name", ["m.npy", "m.h5", "h5py.h5", "m.msgpack", "zip.pt", "legacy.pt"])
def test_a_second_save_is_not_dropped_unseen(tmp_path, name):
    make = FILES[name][0] if name in FILES else _copy(f"torch/{name}")
    make(path := tmp_path / name)
    data, tensors = path.read_bytes(), salvaged(path)
    is_repeatable = name not in ("m.npy", "zip.pt")  # those are a list of arrays, and joined zips
    path.write_bytes(data + (data if is_repeatable else pickle.dumps(1)))
    with pytest.raises(ckpt.DataLossError, match=f"{name} has a second save after.* {len(data)},"):
        ckpt.load(path)
    assert not ckpt.verify(path).ok
    with pytest.warns(UserWarning, match="may have lost"):
        assert_same(salvaged(path), tensors)


@pytest.mark.parametrize("extra", [b"\xffjunk", b"x" + bytes(1000)], ids=["few", "many"])
@pytest.mark.parametrize("name", ["ocdbt", "old", "run", "t5x", "zarr3"])
def test_trailing_bytes_on_every_file_of_a_folder_cost_nothing(tmp_path, name, extra):
    folder = shutil.copytree(FIXTURES / "jax" / name, tmp_path / name)
    tensors = salvaged(folder)
    for file in filter(Path.is_file, folder.rglob("*")):
        file.write_bytes(file.read_bytes() + extra)
    assert_same(salvaged(folder), tensors)


@pytest.mark.parametrize(
    "file",
    [
        "ocdbt/manifest.ocdbt",
        "t5x/target.dense.bias/.zarray",
        "t5x/target.dense.bias/0",
        "zarr3/dense.bias/c/0",
    ],
)
def test_trailing_bytes_in_a_folder_are_a_fault_all_the_same(tmp_path, file):
    name = file.partition("/")[0]
    folder = shutil.copytree(FIXTURES / "jax" / name, tmp_path / name)
    (tmp_path / file).write_bytes((tmp_path / file).read_bytes() + b"junk")
    message = f"{tmp_path / file} has bytes after its end"
    with pytest.raises(ckpt.DataLossError, match=re.escape(message)):
        ckpt.load(folder)
    with ThreadPoolExecutor(1) as workers:
        for executor in None, workers:
            assert [f.message for f in ckpt.verify(folder, executor=executor).faults] == [message]


@pytest.mark.parametrize("compressor", [None, "gzip", "zstd"])
def test_a_zarr_chunk_is_kept_with_trailing_bytes_but_not_cut(tmp_path, compressor):
    folder = shutil.copytree(FIXTURES / "jax/t5x", tmp_path / "t5x")
    tensors, array = salvaged(folder), folder / "target.dense.bias"
    metadata = json.loads((array / ".zarray").read_text())
    metadata["compressor"] = compressor and {"id": compressor}
    (array / ".zarray").write_text(json.dumps(metadata))
    encode = {None: bytes, "gzip": gzip.compress, "zstd": zstandard.compress}[compressor]
    for chunk in array / "1", array / "0":
        chunk.write_bytes(encode(gzip.decompress(chunk.read_bytes())) + b"some junk")
    assert_same(salvaged(folder), tensors)
    chunk.write_bytes(chunk.read_bytes()[: -len(b"some junk") - 1])
    with pytest.warns(UserWarning, match="lost"):
        assert len(salvaged(folder)) == len(tensors) - 1


def _damage_the_header_of_a_dataset(path, data):
    with h5py.File(path) as file:
        at = h5py.h5o.get_info(file["w1"].id).addr
    return data[:at] + b"\xff" * 8 + data[at + 8 :]


@pytest.mark.parametrize(
    ("name", "lost", "damage"),
    [
        ("m.h5", "w1", _damage_the_header_of_a_dataset),
        ("h5py.h5", "w1", _damage_the_header_of_a_dataset),
        (
            "m.pb",
            "kernel",
            lambda _, data: data.replace(b"\x12\x02\x08\x03", b"\x12\x02\x08\x04", 1),
        ),
        (
            "m.onnx",
            "kernel",
            lambda _, data: data.replace(b"\x08\x03\x10\x01", b"\x08\x04\x10\x01"),
        ),
        (
            "m.tflite",
            "kernel",
            lambda _, data: data.replace(
                b"\x18\0\0\0\0\0\0\0\0\0\x80", b"\x17" + bytes(9) + b"\x80"
            ),
        ),
    ],
)
def test_a_damaged_description_costs_one_tensor(tmp_path, name, lost, damage):
    path, data, tensors = made(tmp_path, name)
    path.write_bytes(damage(path, data))
    assert any(repr(lost) in fault.message for fault in ckpt.verify(path).faults)
    with pytest.warns(UserWarning, match="lost"):
        assert_same(salvaged(path), {key: tensors[key] for key in tensors if key != lost})


@pytest.mark.parametrize(
    ("sample", "file"),
    [("jax/zarr3", "dense.kernel/c/1/0"), ("jax/t5x", "target.dense.kernel/0.1")],
)
def test_a_cut_zarr_chunk_costs_its_array(tmp_path, sample, file):
    tensors = ckpt.load(folder := shutil.copytree(FIXTURES / sample, tmp_path / "m"))
    (folder / file).write_bytes((folder / file).read_bytes()[:-5])
    with pytest.warns(UserWarning, match="lost.*dense/kernel"):
        assert_same(salvaged(folder), {k: a for k, a in tensors.items() if "kernel" not in k})


def test_a_missing_part_of_a_split(tmp_path):
    first = shutil.copy(FIXTURES / "models/split-00001-of-00002.gguf", tmp_path)
    with pytest.warns(UserWarning, match="lost"):
        assert_same(salvaged(first), {"kernel": MODELS["m.gguf"]["kernel"]})
