"""Very large and very many files, and systems that lack the calls ckpt prefers."""

import errno
import fcntl
import os
import resource
import shutil

import numpy as np
import pytest

import ckpt
from ckpt.fs import private_pages
from ckpt.fs.backends.local import system
from tests.robustness.scenarios import NEW, check_recovery, each_scenario
from tests.support import assert_same

GIB = 1 << 30


@pytest.fixture
def roomy(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


def over_4_gib():
    """`after` lies past 4 GiB. No two parts of `big` are alike, so a wrapped offset shows."""
    return {"big": np.arange(GIB + 1000, dtype=np.uint32).view(np.int32), "after": np.arange(9.0)}


def assert_equal_in_parts(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    for at in range(0, len(expected), 1 << 26):
        assert np.array_equal(actual[at : at + (1 << 26)], expected[at : at + (1 << 26)])


def check_large(path, values):
    with ckpt.open(path) as opened:
        for key, value in values.items():
            assert_equal_in_parts(opened[key], value)
    with ckpt.open(path, verify=False) as opened:
        assert_same(opened.read("big", np.s_[GIB - 5 :]), values["big"][GIB - 5 :])


@pytest.mark.long
@pytest.mark.heavy
def test_tensorflow_reads_a_tensor_over_4_gib(roomy, tf):
    values = over_4_gib()
    path = ckpt.save(roomy / "m", values, durable=False)
    check_large(path, values)
    reader = tf.train.load_checkpoint(path)
    assert_same(reader.get_tensor("after"), values["after"])
    (big,) = tf.raw_ops.RestoreV2(
        prefix=path, tensor_names=["big"], shape_and_slices=[""], dtypes=[tf.int32]
    )
    assert_equal_in_parts(np.asarray(memoryview(big)), values["big"])


@pytest.mark.long
@pytest.mark.heavy
def test_a_tensor_over_4_gib_from_tensorflow(roomy, tf):
    values, path = over_4_gib(), str(roomy / "m")
    tf.raw_ops.SaveV2(
        prefix=path, tensor_names=[*values], shape_and_slices=["", ""], tensors=[*values.values()]
    )
    check_large(path, values)


@pytest.mark.long
@pytest.mark.parametrize("name", ["m.safetensors", "m.npz", "m.h5"])
def test_a_tensor_over_4_gib_in_other_formats(name, roomy):
    values = over_4_gib()
    check_large(ckpt.save(roomy / name, values, durable=False), values)


def with_few_files(folder, count):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    values = {f"t{n}": np.full(2, n) for n in range(count)}
    for name in ("m", "m", "m.safetensors"):
        ckpt.save(folder / name, values, max_shard_size=16, durable=False)
    assert len(os.listdir(folder)) == 2 * (count + 1)
    for name in ("m", "m.safetensors"):
        assert_same(ckpt.load(folder / name, mmap=True), values)
    assert ckpt.verify(folder / "m").ok
    assert ckpt.diff(folder / "m", folder / "m.safetensors").equal
    ckpt.merge([folder / "m"], folder / "merged", durable=False)
    assert_same(ckpt.load(folder / "merged"), values)


def merge_with_few_files(folder, count):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    values = {f"t{n}": np.full(2, n) for n in range(count)}
    parts = [ckpt.save(folder / key, {key: values[key]}, durable=False) for key in values]
    assert_same(ckpt.load(ckpt.merge(parts, folder / "m", durable=False)), values)
    assert len(os.listdir(folder)) == count + 1


@pytest.mark.parametrize(
    ("job", "count"),
    [
        (with_few_files, 300),
        (merge_with_few_files, 300),
        pytest.param(with_few_files, 5000, marks=pytest.mark.heavy),
        pytest.param(merge_with_few_files, 5000, marks=pytest.mark.long),
    ],
)
def test_many_shards_with_256_open_files(job, count, roomy, processes):
    process = processes.Process(target=job, args=(roomy, count))
    process.start()
    process.join()
    assert process.exitcode == 0


def refusing(code):
    def refuse(*arguments, **options):
        raise OSError(code, os.strerror(code))

    return refuse


def like_windows(patch):
    patch.setattr("ckpt.fs.backends.local.system.fcntl", None)
    patch.setattr(system, "OPEN_FILES_STAY", True)
    for name in ("link", "preadv", "pread", "sysconf"):
        patch.delattr(os, name, raising=False)


def without_fallocate(patch):
    patch.setattr(system, "_fallocate", lambda: lambda descriptor, size: errno.EOPNOTSUPP)


def refused(module, name, code):
    return lambda patch: patch.setattr(module, name, refusing(code), raising=False)


LACKS = {
    "flock": refused(fcntl, "flock", errno.ENOLCK),
    "links": refused(os, "link", errno.EPERM),
    "preadv": refused(os, "preadv", errno.ENOSYS),
    "fallocate": without_fallocate,
    "fsync": refused(os, "fsync", errno.EINVAL),
    "mmap": refused(private_pages, "_PrivatePages", errno.ENODEV),
    "all": like_windows,
}


@pytest.fixture(params=LACKS)
def lacking(request, disk, monkeypatch):
    LACKS[request.param](monkeypatch)
    return disk


@each_scenario(
    "first save", "overwrite", "writer", "merge", "manager step", "to safetensors shards"
)
def test_each_operation_without_a_system_call(scenario, lacking):
    scenario.prepare(lacking)
    scenario.run(lacking)
    check_recovery(scenario, lacking, {NEW})


@pytest.mark.parametrize("name", ["m", "m.safetensors", "m.npz", "m.h5"])
def test_larger_tensors_without_a_system_call(name, lacking):
    """Large enough for space to be reserved, and for threads to share the reading."""
    for version in range(2):
        values = {key: np.arange(200_000.0) + version + ord(key) for key in "ab"}
        ckpt.save(lacking / name, values)
    assert_same(ckpt.load(lacking / name), values)
    assert_same(ckpt.load(lacking / name, mmap=True), values)
