"""What holds for every format that can be written."""

import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import ckpt
from ckpt import errors
from ckpt.api.checkpoint import source_of
from ckpt.core.dtypes import BY_NAME, Variant
from ckpt.core.source import TensorInfo
from ckpt.formats.registry import format_for, unsupported
from ckpt.frameworks.values import Parts
from tests.formats.support import allocating_at_most
from tests.support import FIXTURES, Store, assert_same

ODD_KEYS = [
    *["w", "w/Adam", "a//b", "a/", "/abs", "%2Fabs", "../up", ".", "..", "C:/x", "back\\slash"],
    *["__metadata__", "__metadata__~0", "x", "x.npy", "allow_pickle", "nul\0x", "new\nline"],
    *["caf\udce9", "层/权重", "\U0001f642", "é", "e\u0301", " lead", "k" * 70_000],
]
METADATA = {"author": "é\0\n", "__ckpt__": "mine", "": ""}
#: The kinds of tensor that each format refuses.
REFUSED = {
    ".npz": set(),
    ".safetensors": {"string", "variant", "complex128"},
    ".pt": {"string", "variant"},
}
NARROW = {"float8_e4m3b11fnuz", "float4_e2m1fn", "int4", "uint4", "int2", "uint2"}


def cases():
    """The fixtures, and each folder with an expected.json below $CKPT_CORPUS, if that is set."""
    found = {f"tf/{file.stem}": file for file in FIXTURES.glob("tf/*.index")}
    found |= {f"v1/{name}": FIXTURES / "v1" / name for name in ("single", "sharded", "partitioned")}
    if corpus := os.environ.get("CKPT_CORPUS"):
        manifests = list(Path(corpus).rglob("expected.json"))
        assert manifests, f"there is no expected.json below {corpus}"
        for file in manifests:
            found[file.parent.name] = file.parent / json.loads(file.read_bytes())["open"]
    return [pytest.param(path, id=name) for name, path in sorted(found.items())]


def assert_alike(copy, original):
    assert_same(copy, original)
    assert [copy.info(key).dtype.name for key in copy] == [
        original.info(key).dtype.name for key in original
    ]
    assert copy.metadata == original.metadata
    assert source_of(copy).about.tree == source_of(original).about.tree


def there_and_back(original, path, **options):
    with ckpt.open(ckpt.save(path, original, durable=False, **options)) as converted:
        assert_alike(converted, original)
        back = ckpt.save(path.with_name("back"), converted, durable=False)
    assert_alike(ckpt.open(back), original)


def what_fits(checkpoint, suffix):
    misfits = unsupported(source_of(checkpoint), format_for(f"m{suffix}"))
    if suffix in REFUSED:
        allowed = REFUSED[suffix] | (NARROW if REFUSED[suffix] else set())
        assert {checkpoint.info(key).dtype.name for key in misfits} <= allowed
    return checkpoint.select(exclude=misfits.__contains__)


def as_bundle(folder, tensors, **options):
    return ckpt.open(ckpt.save(folder / "original", tensors, durable=False, **options))


@pytest.mark.parametrize("path", cases())
def test_real_checkpoints(path, suffix, tmp_path):
    there_and_back(what_fits(ckpt.open(path), suffix), tmp_path / f"m{suffix}")


@pytest.mark.parametrize("path", cases())
def test_real_checkpoints_as_shards(path, tmp_path):
    original = what_fits(ckpt.open(path), ".safetensors")
    third = 1 + sum(original.info(key).nbytes for key in original) // 3
    there_and_back(original, tmp_path / "m.safetensors", max_shard_size=third)


def test_every_dtype_and_bit_pattern(tmp_path, suffix):
    random, tensors = np.random.default_rng(0), {}
    for name, dtype in BY_NAME.items():
        for shape in [(), (0, 2), (3, 5)] if dtype.itemsize else []:
            size = int(np.prod(shape)) * dtype.itemsize
            bits = random.integers(2 if name == "bool" else 256, size=size, dtype=np.uint8)
            tensors[f"{name}{shape}"] = Parts(
                TensorInfo(dtype, shape), [bits.view(dtype.dtype).reshape(shape)]
            )
    tensors["strings"] = np.array([[b"", b"end\0\0"], [b"\xff", b"\0a"]], object)
    tensors["no strings"] = np.empty((0, 2), object)
    tensors["string"], tensors["empty string"] = np.array(b"a\0", object), np.array(b"", object)
    tensors["variants"] = np.array([Variant(b"\n\0"), Variant(b"")], object)
    there_and_back(what_fits(as_bundle(tmp_path, tensors), suffix), tmp_path / f"m{suffix}")


def test_odd_keys_and_metadata(tmp_path, suffix):
    keys = [key for key in ODD_KEYS if suffix != ".h5" or len(key) < 1000]
    tensors = {key: np.array([number]) for number, key in enumerate(keys)}
    there_and_back(as_bundle(tmp_path, tensors, metadata=METADATA), tmp_path / f"m{suffix}")


@pytest.mark.parametrize("metadata", [None, {"long": "x" * 100_000}], ids=["plain", "metadata"])
@pytest.mark.parametrize(
    "tree",
    [{}, {"opt": {0: {"lr": 0.5}, "none": None}, "list": [1, (True,), []]}, [2, {"a": 3}]],
    ids=["empty", "dict", "list"],
)
def test_trees(tmp_path, suffix, tree, metadata):
    there_and_back(as_bundle(tmp_path, tree, metadata=metadata), tmp_path / f"m{suffix}")
    assert ckpt.load_tree(tmp_path / f"m{suffix}") == tree


def test_any_layout_and_byte_order(tmp_path, suffix):
    a = np.arange(24, dtype=np.float32).reshape(4, 6)
    views = {"t": a.T, "strided": a[::-2, 1::2], "spread": np.broadcast_to(a[0], (2, 6))}
    path = ckpt.save(tmp_path / f"m{suffix}", {**views, "big": a.astype(">f4")})
    assert_same(ckpt.load(path), {**views, "big": a})


@pytest.mark.parametrize("verify", [True, False])
def test_regions_and_chunks_from_many_threads(tmp_path, suffix, verify):
    a = np.arange(900_000, dtype=np.int32).reshape(9, 100, 1000)
    checkpoint = ckpt.open(ckpt.save(tmp_path / f"m{suffix}", {"a": a}), verify=verify)
    indices = [np.s_[8, 99, 999], np.s_[::4, 5:9], np.s_[..., ::-7], np.s_[3:3], np.s_[::-1]] * 3
    with ThreadPoolExecutor(4) as pool:
        for index, part in zip(
            indices, pool.map(lambda index: checkpoint.read("a", index), indices), strict=True
        ):
            assert_same(part, a[index])
    chunks = [chunk.ravel() for _, chunk in checkpoint.chunks("a", 150_000)]
    assert_same(np.concatenate(chunks), a.ravel())
    assert checkpoint["a"].flags.writeable


@pytest.mark.parametrize("how", ["renamed over", "in place", "on a store"])
def test_a_file_replaced_while_it_is_open(tmp_path, suffix, how):
    old, new = {"a": np.zeros(50_000)}, {"a": np.ones(50_000)}
    path = f"{Store().url if how == 'on a store' else tmp_path}/m{suffix}"
    other = Path(ckpt.save(tmp_path / f"other{suffix}", new))
    checkpoint = ckpt.open(ckpt.save(path, old), verify=False)
    if how == "in place":
        Path(path).write_bytes(other.read_bytes())
        os.utime(path, (1, 1))
    else:
        ckpt.save(path, new)
    try:
        assert_same(checkpoint, old)
    except errors.AbortedError:
        assert how != "renamed over"


@pytest.mark.parametrize("target", ["m.safetensors", "m.npz"])
def test_a_large_tensor_passes_in_bounded_memory(tmp_path, target):
    large = np.broadcast_to(np.arange(4000, dtype=np.float32), (10_000, 4000))
    with allocating_at_most(large.nbytes // 2):
        path = ckpt.save(tmp_path / target, {"large": large}, durable=False)
        ckpt.save(tmp_path / "back", ckpt.open(path), durable=False)
    assert_same(ckpt.open(tmp_path / "back").read("large", -1), large[-1])


def test_a_remote_file_is_read_about_once_in_few_requests(tmp_path, suffix):
    store = Store()
    tensors = {f"small{n}": np.full(500, n) for n in range(300)} | {"big": np.arange(3_000_000)}
    path = ckpt.save(f"{store.url}/m{suffix}", tensors)
    store.requests = store.bytes_read = 0
    ckpt.save(tmp_path / "back", ckpt.open(path), durable=False)
    assert store.bytes_read <= 2.1 * len(store.files[f"bucket/m{suffix}"][0])
    assert store.requests < 100 or suffix == ".h5"
    assert_same(ckpt.load(tmp_path / "back"), tensors)


@pytest.mark.heavy
def test_on_s3(s3, suffix):
    tensors = {"a": np.arange(1_000_000), "b": np.ones((2, 2), np.float16)}
    path = ckpt.save(f"{s3.url}/m{suffix}", tensors, storage_options=s3.options)
    assert_same(ckpt.load(path, storage_options=s3.options), tensors)


@pytest.mark.long
def test_distilgpt2_comes_back_bit_for_bit(tmp_path):
    hub = pytest.importorskip("huggingface_hub", reason="needs pip install huggingface_hub")
    library = pytest.importorskip("safetensors")
    path = original = hub.hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    for name in ("bundle", "m.h5", "m.safetensors"):
        path = ckpt.convert(path, tmp_path / name)

    def contents(file):
        with library.safe_open(file, "np") as opened:
            tensors = ((key, opened.get_tensor(key)) for key in opened.offset_keys())
            digests = {k: (a.dtype, a.shape, hashlib.sha256(a).digest()) for k, a in tensors}
            return digests, opened.metadata()

    assert contents(path) == contents(original)
    assert len(ckpt.open(path)) == 82
