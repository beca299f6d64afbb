"""Pickled checkpoints, and the jobs that take an executor."""

import json
import pickle
import subprocess
import sys
import zipfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest

import ckpt
from tests.distributed.conftest import flip_bit
from tests.support import FIXTURES, assert_same

TENSORS = {
    "table": np.random.default_rng(0).random((300, 200), np.float32),
    "bias": np.arange(200.0),
    "step": np.array(7),
}


def copy_of(checkpoint):
    return pickle.loads(pickle.dumps(checkpoint))


@pytest.fixture(scope="module")
def pool():
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        yield executor


@pytest.fixture(autouse=True)
def small_tasks(monkeypatch):
    monkeypatch.setattr("ckpt.saving.executor.CHUNK_BYTES", 1000)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("m", {}),
        ("m.npz", {}),
        ("m.h5", {}),
        ("m.safetensors", {}),
        ("m.safetensors", {"max_shard_size": 1000}),
        ("m.pt", {}),
    ],
)
def test_a_pickle_is_small_and_notices_replaced_files(place, name, settings):
    place.path = place.path[:-1] + name
    place.save(TENSORS, metadata={"a": "b"}, **settings)
    data = pickle.dumps(place.open())
    assert len(data) < 2000
    assert_same(ckpt.load(pickle.loads(data)), TENSORS)
    assert pickle.loads(data).metadata == {"a": "b"}
    place.save(TENSORS | {"step": np.array(8)}, metadata={"a": "b"}, **settings)
    stale = pickle.loads(data)  # an error here would break a process pool
    with pytest.raises(ckpt.AbortedError, match="replaced"):
        stale["step"]


def test_fixtures_and_archives_pickle(tmp_path):
    with zipfile.ZipFile(tmp_path / "m.zip", "w") as archive:
        for file in (FIXTURES / "tf").glob("sliced.*"):
            archive.write(file, file.name)
    names = ["tf/objects", "keras/keras3.keras", "keras/sharded.weights.json", "v1/sharded"]
    for path in [tmp_path / "m.zip", *(FIXTURES / name for name in names)]:
        assert_same(ckpt.load(copy_of(ckpt.open(path))), ckpt.load(path))


def test_views_pickle_even_if_made_with_lambdas(tmp_path, pool):
    ckpt.save(tmp_path / "m", TENSORS, object_graph=True)
    view = ckpt.open(tmp_path / "m").select(exclude=lambda key: "step" in key)
    view = view.rename(lambda key: key.replace("table", "grid")).cast("float16")
    view = copy_of(view).transpose({"grid*": (1, 0)}).partition({"grid*": 1})
    assert_same(pool.submit(ckpt.load, copy_of(view)).result(), ckpt.load(view))


def test_a_worker_says_when_it_cannot_see_the_files(pool):
    ckpt.save("memory://shipping/m", TENSORS)
    with pytest.raises(ckpt.AbortedError, match="does not see that storage"):
        pool.submit(ckpt.load, ckpt.open("memory://shipping/m")).result()
    ckpt.fs.delete_tree("memory://shipping")


@pytest.mark.parametrize(
    "edits",
    [
        {},
        {"cast": "float16", "rename": {"bias": "b"}, "transpose": {"table": (1, 0)}},
        {"partition": {"table": (3, 1)}},
        {"partition": {"table": (3, 1)}, "max_shard_size": 50_000},
        {"max_shard_size": 50_000},
    ],
)
def test_convert_gives_what_one_process_would(place, tmp_path, pool, edits):
    source = ckpt.save(tmp_path / "source", {"model": None, **TENSORS}, metadata={"a": "b"})
    expected, reports = ckpt.open(ckpt.convert(source, tmp_path / "expected", **edits)), []
    ckpt.convert(
        source,
        place.path,
        executor=pool,
        dst_storage_options=place.options,
        progress=lambda *report: reports.append(report),
        **edits,
    )
    assert_same(place.load(), ckpt.load(expected))
    assert place.open().info("table") == expected.info("table")
    assert place.open().metadata == {"a": "b"}
    assert ckpt.load_tree(place.open())["model"] is None
    assert len(place.names()) > 2
    assert reports[-1][0] == reports[-1][1] > 0


@pytest.mark.parametrize(("limit", "passes"), [(None, 1), (50_000, 2)])
def test_convert_verifies_in_two_passes_at_most(tmp_path, data_reads, limit, passes):
    source = ckpt.save(tmp_path / "m", {"table": TENSORS["table"]})
    with ThreadPoolExecutor(2) as threads:
        ckpt.convert(source, tmp_path / "good", max_shard_size=limit, executor=threads)
        assert sum(data_reads) == passes * TENSORS["table"].nbytes
        flip_bit(tmp_path / "m.data-00000-of-00001", 100_000)
        with pytest.raises(ckpt.DataLossError, match="checksum"):
            ckpt.convert(source, tmp_path / "bad" / "m", max_shard_size=limit, executor=threads)
    assert not list((tmp_path / "bad").iterdir())


def test_verify_finds_what_one_process_would(tmp_path, pool):
    path = ckpt.save(tmp_path / "m", TENSORS | {"nan": np.array([np.nan])})
    assert ckpt.verify(path, executor=pool).ok
    flip_bit(tmp_path / "m.data-00000-of-00001", 5)
    report = ckpt.verify(path, finite=True, exclude="bias", executor=pool)
    assert [fault.key for fault in report.faults] == ["table", "nan"]
    assert report == ckpt.verify(path, finite=True, exclude="bias")


def test_misuse_is_refused(tmp_path, pool):
    path = ckpt.save(tmp_path / "m", TENSORS)
    with pytest.raises(ckpt.InvalidArgumentError, match="only a bundle"):
        ckpt.convert(path, tmp_path / "m.npz", executor=pool)
    with pytest.raises(ckpt.InvalidArgumentError, match=r"concurrent\.futures\.Executor"):
        ckpt.verify(path, executor=4)


@pytest.mark.heavy
def test_the_command_line_takes_a_scheduler(client, place, tmp_path):
    def run(*words):
        command = [sys.executable, "-m", "ckpt_cli", *words, "--json"]
        command += ["--scheduler", client.scheduler.address]
        command += [
            f"--storage-option={key}={value}" for key, value in (place.options or {}).items()
        ]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

    place.save(TENSORS)
    client.get_task_stream()
    assert run("convert", place.path, place.path, "--partition=table=4", "--force")["written"]
    converted = len(client.get_task_stream())
    assert len(place.open().info("table").slices) == 4
    assert_same(place.load(), TENSORS)
    assert run("verify", place.path)["ok"]
    assert 0 < converted < len(client.get_task_stream())
