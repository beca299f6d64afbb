import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import ckpt
from tests.distributed.conftest import flip_bit
from tests.support import FIXTURES, assert_same

pytestmark = pytest.mark.heavy

TABLE = np.random.default_rng(0).random((60, 50), np.float32)


@pytest.fixture
def da():
    return pytest.importorskip("dask.array", reason="needs Dask: pip install dask")


def computed(arrays):
    return {key: array.compute() for key, array in arrays.items()}


def test_workers_save_and_read_chunks_as_slices(da, client, place, monkeypatch):
    monkeypatch.setattr(ckpt.distributed.dask, "_PART_BYTES", 4000)
    chunks = ((25, 0, 35), (10, 40))
    for step in range(2):
        tree = {
            "table": da.from_array(TABLE, chunks) + step,
            "more": [da.from_array(TABLE, 7).sum(), da.zeros((0, 3)), np.arange(3), step],
        }
        ckpt.distributed.dask.save(place.path, tree, storage_options=place.options)
    arrays = ckpt.distributed.dask.open(place.path, storage_options=place.options)
    assert arrays["table"].chunks == ((25, 35), (10, 40))
    assert_same(computed(arrays), place.load())
    stored = ckpt.load_tree(place.path, storage_options=place.options)
    assert_same(stored["table"], TABLE + 1)
    assert (stored["more"][1].shape, stored["more"][3]) == ((0, 3), 1)
    assert len(place.names()) > 3

    table = arrays["table"].rechunk((-1, 20))  # in place, along the other axis
    ckpt.distributed.dask.save(place.path, {"table": table}, storage_options=place.options)
    assert [box.shape for box in place.open().info("table").slices] == [
        (60, 20),
        (60, 20),
        (60, 10),
    ]
    assert_same(place.load(), {"table": TABLE + 1})
    with pytest.raises(ckpt.AbortedError, match="replaced"):
        arrays["table"].compute()


@pytest.mark.parametrize("name", ["dtypes", "sliced", "objects"])
def test_tensorflows_bundles_pass_through(da, tmp_path, name):
    arrays = ckpt.distributed.dask.open(FIXTURES / "tf" / name, max_chunk_size=16)
    expected = ckpt.load(FIXTURES / "tf" / name)
    assert_same(computed(arrays), expected)
    assert_same(ckpt.load(ckpt.distributed.dask.save(tmp_path / "m", arrays)), expected)


@pytest.mark.parametrize("name", ["m.npz", "m.safetensors", "m.h5", "m"])
def test_other_formats_and_views_open(da, tmp_path, name):
    ckpt.save(tmp_path / name, {"table": TABLE, "other": np.ones(2)})
    view = ckpt.open(tmp_path / name).transpose({"table": (1, 0)}).partition({"table": 3})
    for source, expected in (tmp_path / name, TABLE), (view, TABLE.T):
        arrays = ckpt.distributed.dask.open(source, include="table", max_chunk_size=2000)
        assert_same(computed(arrays), {"table": expected})
        assert np.prod(arrays["table"].chunksize) * 4 <= 2000


@pytest.mark.parametrize(
    ("size", "verify", "passes"), [("1MB", True, 1), (500, True, 2), (500, False, 1)]
)
def test_each_slice_is_read_at_most_twice(da, tmp_path, data_reads, size, verify, passes):
    ckpt.save(tmp_path / "whole", {"table": TABLE})
    ckpt.save(tmp_path / "m", ckpt.open(tmp_path / "whole").partition({"table": 4}))
    data_reads.clear()
    options = {"max_chunk_size": size, "verify": verify}
    table = ckpt.distributed.dask.open(tmp_path / "m", **options)["table"]
    assert not data_reads
    assert_same(table.compute(), TABLE)
    assert sum(data_reads) == passes * TABLE.nbytes

    flip_bit(tmp_path / "m.data-00000-of-00001", TABLE.nbytes - 1)
    table = ckpt.distributed.dask.open(tmp_path / "m", **options)["table"]
    assert_same(table[:45].compute(), TABLE[:45])
    if verify:
        with pytest.raises(ckpt.DataLossError, match="checksum"):
            table[45].compute()  # a row that is itself intact


def test_a_failed_save_leaves_the_previous_checkpoint(da, tmp_path):
    ckpt.save(tmp_path / "m", {"table": TABLE})
    before, table = sorted(tmp_path.iterdir()), da.from_array(TABLE, 30)
    for bad, message in [
        (table[table[:, 0] > 0.5], "compute_chunk_sizes"),
        (table.map_blocks(np.float64, dtype=np.float32), "declares float32"),
        (da.zeros(3, dtype="datetime64[s]"), "cannot hold"),
    ]:
        with pytest.raises(ckpt.InvalidArgumentError, match=message):
            ckpt.distributed.dask.save(tmp_path / "m", {"good": table, "bad": bad})
    assert sorted(tmp_path.iterdir()) == before
    assert_same(ckpt.load(tmp_path / "m"), {"table": TABLE})


def signal_once(note, number, after):
    """Run on each worker: the first to finish a part signals itself just before, or just after."""
    from ckpt.formats.bundle.parts.part_writer import PartCommit

    finish = PartCommit._finish

    def finish_or_signal(*arguments):
        PartCommit._finish = finish
        try:
            with open(note, "x") as file:
                file.write(str(os.getpid()))
        except FileExistsError:
            return finish(*arguments)
        if after:
            finish(*arguments)
        os.kill(os.getpid(), number)
        try:
            return finish(*arguments)
        finally:
            Path(f"{note}-woke").touch()

    PartCommit._finish = finish_or_signal


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def wait_for_the_new_worker(client):
    """A test must not end before this. pytest changes the environment between tests, and a process
    that another thread is spawning just then dies."""
    client.wait_for_workers(2, 60)


def test_a_killed_worker_is_made_up_for(da, client, place, tmp_path, monkeypatch):
    monkeypatch.setattr(ckpt.distributed.dask, "_PART_BYTES", 1)
    for after in False, True:
        client.run(signal_once, note := tmp_path / f"killed-{after}", signal.SIGKILL, after)
        # Each run of a chunk has other values, as when it is drawn without a seed.
        table = da.from_array(TABLE, (10, -1))
        pids = table.map_blocks(lambda rows: np.full_like(rows, os.getpid()), meta=TABLE[:0])
        tensors = {"table": table, "pids": pids}
        ckpt.distributed.dask.save(place.path, tensors, storage_options=place.options)
        assert note.exists()
        assert_same(place.load()["table"], TABLE)
        wait_for_the_new_worker(client)


def test_a_stalled_worker_that_wakes_harms_nothing(
    da, client, cluster, place, tmp_path, monkeypatch
):
    monkeypatch.setattr(ckpt.distributed.dask, "_PART_BYTES", 1)
    addresses = {pid: address for address, pid in client.run(os.getpid).items()}
    client.run(signal_once, note := tmp_path / "stalled", signal.SIGSTOP, False)

    def give_up_on_it():
        wait_until(lambda: note.exists() and note.read_text())
        address = addresses[int(note.read_text())]
        client.sync(cluster.scheduler.remove_worker, address, stimulus_id="stalled", close=False)

    (watchdog := threading.Thread(target=give_up_on_it)).start()
    try:
        for step in range(3):  # by the last, an object store's names are in use again
            tensors = {"table": da.from_array(TABLE, (10, -1)) + step}
            ckpt.distributed.dask.save(place.path, tensors, storage_options=place.options)
    finally:
        watchdog.join()
        os.kill(int(note.read_text()), signal.SIGCONT)
    wait_until(Path(f"{note}-woke").exists)
    assert_same(place.load(), {"table": TABLE + 2})
    cluster.scale(len(cluster.workers) + 1)  # in place of the one that was given up
    wait_for_the_new_worker(client)
