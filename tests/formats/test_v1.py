import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ckpt
from ckpt import errors
from ckpt.formats.finding.locate import open_source
from ckpt.formats.tf_v1 import table as v1_table
from ckpt.fs.resolving.resolve import resolve
from ckpt.tensorflow.slice_keys import WHOLE_AXIS, slice_key
from ckpt.tensorflow.varint import encode_varint
from tests.formats.support import allocating_at_most, assert_right_or_refused, cuts, flips, refuses
from tests.support import FIXTURES, Store, assert_same, build_table

V1 = FIXTURES / "v1"


def expected(name):
    with np.load(V1 / f"{name}.expected.npz") as saved:
        return {k: v.astype(object) if v.dtype.kind == "S" else v for k, v in saved.items()}


@pytest.fixture(params=["whole blocks", "blocks in parts"])
def either_way(request, monkeypatch):
    if request.param == "blocks in parts":
        monkeypatch.setattr(v1_table, "LARGE_BLOCK_BYTES", 0)


@pytest.mark.parametrize("name", ["single", "partitioned", "sharded"])
def test_values_and_chunks(name, either_way):
    checkpoint, values = ckpt.open(V1 / name / "model.ckpt"), expected(name)
    assert_same(checkpoint, values)
    for key, value in values.items():
        chunks = [chunk.ravel() for _, chunk in checkpoint.chunks(key, 16)]
        assert_same(np.concatenate(chunks), value.ravel())


def test_regions_across_slices():
    checkpoint = ckpt.open(V1 / "partitioned")
    assert len(checkpoint.info("grid").slices) == 3
    assert not ckpt.open(V1 / "single").info("dense/kernel").slices
    for key, value in expected("partitioned").items():
        for index in (np.s_[2:, 1:4], np.s_[::-2, 5], np.s_[3, 0]):
            assert_same(checkpoint.read(key, index), value[index])


@pytest.mark.parametrize(
    "ending", ["-00000-of-00002", "-00001-of-00002", "-?????-of-00002", "-?????-of-?????", "-*"]
)
def test_any_name_of_a_set_opens_all_of_it(ending):
    assert_same(ckpt.load(V1 / f"sharded/model.ckpt{ending}"), expected("sharded"))


def test_folders_and_meta_files(tmp_path):
    for step, name in [(9, "single"), (10, "partitioned")]:
        shutil.copy(V1 / name / "model.ckpt", tmp_path / f"net-{step}")
        (tmp_path / f"net-{step}.meta").write_bytes(b"graph")
    assert_same(ckpt.load(tmp_path), expected("partitioned"))
    assert_same(ckpt.load(tmp_path / "net-9.meta"), expected("single"))
    shutil.copytree(V1 / "sharded", tmp_path, dirs_exist_ok=True)
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "/old/model.ckpt-?????-of-00002"')
    assert_same(ckpt.load(tmp_path), expected("sharded"))


def test_a_missing_file_of_a_set(tmp_path):
    shutil.copy(V1 / "sharded/model.ckpt-00001-of-00002", tmp_path)
    refuses(tmp_path, errors.DataLossError, "00000-of-00002 is missing")
    salvaged = open_source(resolve(tmp_path), salvage=True)
    assert len(salvaged.about.faults) == 1
    assert_same(salvaged.load(["scale"])[0], expected("sharded")["scale"])


def test_a_gap_is_named_and_never_filled_with_stale_memory():
    refuses(V1 / "gap", errors.DataLossError, r"'half'.*no slice covers \[2:4, 0:2\]")
    assert ckpt.open(V1 / "gap")["ok"] == 1


def test_damage_never_gives_wrong_values(tmp_path, either_way, long_mode):
    data, values = (V1 / "partitioned/model.ckpt").read_bytes(), expected("partitioned")
    damaged = [*flips(data), *cuts(data)]
    assert_right_or_refused(tmp_path / "m", damaged[:: 1 if long_mode else 19], values)


def field(number, content):
    if isinstance(content, int):
        return encode_varint(number << 3) + encode_varint(content % 2**64)
    return encode_varint(number << 3 | 2) + encode_varint(len(content)) + content


def handmade(dtype, shape, number, values):
    dims = b"".join(field(2, field(1, size)) for size in shape)
    tensor = (
        field(1, b"a") + field(2, dims) + field(3, dtype) + field(4, field(1, b"") * len(shape))
    )
    key = slice_key(b"a", [WHOLE_AXIS] * len(shape))
    value = field(2, field(1, b"a") + field(3, field(number, values)))
    return build_table([(b"", field(1, field(1, tensor))), (key, value)])


@given(
    kind=st.sampled_from([(1, 5), (3, 7), (7, 8), (9, 10), (10, 11), (1, 7), (21, 8), (99, 5)]),
    shape=st.lists(st.sampled_from([-1, 0, 1, 2, 3, 2**31, 2**62]), max_size=3),
    values=st.binary(max_size=24),
)
def test_absurd_contents_under_valid_checksums(tmp_path_factory, kind, shape, values):
    (file := tmp_path_factory.getbasetemp() / "absurd").write_bytes(
        handmade(kind[0], shape, kind[1], values)
    )
    try:
        assert ckpt.load(file)["a"].size <= max(1, len(values))
    except errors.DataLossError as error:
        assert "absurd" in str(error)


@pytest.mark.parametrize(("values", "message"), [(b"\1", "stored"), (b"\1\2\3", "more elements")])
def test_the_count_of_elements_must_fit_the_shape(tmp_path, values, message):
    (tmp_path / "m").write_bytes(handmade(3, [2], 7, values))
    refuses(tmp_path / "m", errors.DataLossError, message)


def test_a_large_tensor_is_streamed(tmp_path):
    large, store = np.arange(25_000_000, dtype=np.float32), Store()
    data = handmade(1, large.shape, 5, large.tobytes())
    (tmp_path / "m").write_bytes(data)
    with allocating_at_most(large.nbytes * 0.8):
        ckpt.save(tmp_path / "out", ckpt.open(tmp_path / "m"), durable=False)
    assert_same(ckpt.load(tmp_path / "out"), {"a": large})
    store.put("bucket/m", data)
    checkpoint = ckpt.open(f"{store.url}/m")
    assert_same(checkpoint["a"], large)
    assert store.bytes_read <= 2.1 * len(data)
    store.put("bucket/m", data)
    with pytest.raises(errors.AbortedError):
        checkpoint.read("a", 0)


@pytest.mark.heavy
def test_large_tensors_that_tensorflow_writes(tmp_path, tf):
    random = np.random.default_rng(0)
    values = {
        "bias": random.random(3),
        "ids": random.integers(-(2**63), 2**63, (700, 1000)) >> random.integers(0, 64, 1000),
        "kernel": random.random((1500, 1000), np.float32),
        "words": np.array([b"w" * (n % 300) for n in range(40_000)], object),
    }
    tf.raw_ops.Save(filename=str(tmp_path / "m"), tensor_names=[*values], data=[*values.values()])
    assert_same(checkpoint := ckpt.open(tmp_path / "m"), values)
    for key, value in values.items():
        assert_same(checkpoint.read(key, np.s_[-2:]), value[-2:])
