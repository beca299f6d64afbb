"""Large bundles as a few shards at once. Here 4 KB counts as large."""

import os
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ckpt
from ckpt import threads
from ckpt.compat import train
from ckpt.formats.bundle import save as bundle_save
from ckpt.formats.bundle import side_by_side
from ckpt.formats.bundle.side_by_side import dealt
from ckpt.fs.abandoning import abandoned_by
from ckpt.fs.backends.local.writer import LocalWriter
from ckpt.storage import block_sums
from tests.bundle.test_writer import assert_tidy, files
from tests.support import assert_same

MIB = 1 << 20


def layers(count=16, first=0):
    return {f"w{n}": np.arange(256, dtype=np.float32) + n + first for n in range(count)}


def shard_count(folder):
    return sum(".data-" in name for name in os.listdir(folder))


@pytest.fixture
def use_cores(monkeypatch):
    def use(count):
        for module in threads, bundle_save:
            monkeypatch.setattr(module, "cores", lambda: count)

    monkeypatch.setattr(side_by_side, "_LARGE_BYTES", 4 << 10)
    use(3)
    return use


@pytest.mark.parametrize(
    ("sizes", "counts"),
    [
        ([], [0]),
        ([1] * 127, [127]),
        ([1] * 128, [64, 64]),
        ([4] * 120, [30] * 4),
        ([100] * 800, [100] * 8),
        ([5000], [1]),
        ([1, 5000, 1, 0], [4]),
        ([400, *[1] * 100], [1, 100]),
        ([*[1] * 100, 400], [100, 1]),
    ],
)
def test_the_shards_follow_from_the_sizes(sizes, counts):
    assert dealt([size * MIB for size in sizes]) == counts


@settings(max_examples=15)
@given(st.lists(st.integers(0, 500), min_size=3, max_size=20))
def test_threads_write_the_bytes_that_an_upload_does(tmp_path_factory, use_cores, tune, sizes):
    state = {f"w{n}": np.arange(size, dtype=np.float64) + n for n, size in enumerate(sizes)}
    cut = np.arange(600.0).reshape(20, 30)
    state |= {"text": "abc", "cut": ckpt.PartitionedVariable(cut, 3, 1), "tied": state["w1"]}
    written = []
    for cores, renames in (3, True), (1, True), (3, False):
        use_cores(cores)
        tune(atomic_rename=renames)
        folder = tmp_path_factory.mktemp("saved")
        ckpt.save(folder / "m", state, durable=False)
        written.append(files(folder))
    assert written[0] == written[1] == written[2]
    assert_same(ckpt.load(folder / "m"), state | {"text": np.array(b"abc", object), "cut": cut})


@pytest.mark.parametrize("renames", [True, False])
def test_any_count_replaces_any_other(tmp_path, use_cores, tune, renames):
    tune(atomic_rename=renames)
    for step, (count, shards) in enumerate([(1, 1), (16, 8), (16, 8), (6, 2), (6, 2), (1, 1)]):
        ckpt.save(tmp_path / "m", state := layers(count, step), durable=False)
        assert_same(ckpt.load(tmp_path / "m"), state)
        assert_tidy(tmp_path / "m")
        assert shard_count(tmp_path) in ([shards] if renames else [shards, shards + 1])


def test_a_size_that_is_asked_for_is_the_only_rule(tmp_path, use_cores):
    ckpt.save(tmp_path / "m", layers(), max_shard_size="1TB", durable=False)
    assert shard_count(tmp_path) == 1


def test_a_conversion_has_the_same_shards(tmp_path, use_cores):
    ckpt.save(tmp_path / "direct/m", layers(), durable=False)
    ckpt.convert(ckpt.save(tmp_path / "m.npz", layers(), durable=False), tmp_path / "converted/m")
    assert files(tmp_path / "converted") == files(tmp_path / "direct")


def test_incremental_steps_add_their_shards_after_the_shared_ones(tmp_path, use_cores):
    manager, state = ckpt.CheckpointManager(tmp_path, 1, incremental=True, durable=False), layers()
    for step in range(3):
        state |= layers(8, step)
        assert_same(ckpt.load(manager.save(step, state)), state)
        assert shard_count(tmp_path) == 8


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError])
def test_a_failure_in_any_shard_leaves_the_old_bundle(tmp_path, use_cores, monkeypatch, failure):
    ckpt.save(tmp_path / "m", layers(), durable=False)
    before, threads, lock = files(tmp_path), threading.active_count(), threading.Lock()
    write, calls = LocalWriter.write, []

    def fail_once(self, data):
        with lock:
            calls.append(data)
            if len(calls) == 3:
                raise failure("in the third")
        write(self, data)

    monkeypatch.setattr(LocalWriter, "write", fail_once)
    monkeypatch.setattr("ckpt.fs.location._GATHER_BYTES", 1)
    with pytest.raises((KeyboardInterrupt, ckpt.Error), match="in the third"):
        ckpt.save(tmp_path / "m", layers(first=1), durable=False)
    assert files(tmp_path) == before
    assert threading.active_count() <= threads


def test_every_thread_hears_that_the_save_is_abandoned(tmp_path, use_cores, monkeypatch):
    written, abandoned = [], threading.Event()
    monkeypatch.setattr(LocalWriter, "write", lambda self, data: written.append(len(data)))
    monkeypatch.setattr("ckpt.fs.location._GATHER_BYTES", 1)
    with abandoned_by(abandoned), pytest.raises(ckpt.AbortedError):
        ckpt.save(tmp_path / "m", layers(), progress=lambda done, _: done and abandoned.set())
    assert not any(written)
    assert files(tmp_path) == {}


def test_only_arrays_that_the_program_holds_are_copied(tmp_path, monkeypatch):
    copy, private = block_sums.SummedCopier.copy, []

    def noting(self, *arguments):
        private.append(self._private)
        copy(self, *arguments)

    monkeypatch.setattr(block_sums.SummedCopier, "copy", noting)
    state = {"w": np.arange(1 << 16, dtype=np.float32)}
    ckpt.save(tmp_path / "live", state, durable=False)
    ckpt.save_async(tmp_path / "snapshot", state, durable=False).result()
    ckpt.save(tmp_path / "read", ckpt.open(tmp_path / "live"), durable=False)
    assert private == [False, True, True]
    for name in "snapshot", "read":
        assert_same(ckpt.load(tmp_path / name), state)


@pytest.mark.heavy
def test_tensorflow_reads_and_merges_the_shards(tmp_path, use_cores, tf):
    path = ckpt.save(tmp_path / "part/m", state := layers())
    tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=[path], destination_prefix=f"{tmp_path}/m")
    reader = tf.train.load_checkpoint(f"{tmp_path}/m")
    assert_same({key: reader.get_tensor(key) for key in state}, state)


def test_the_drop_ins_keep_tensorflows_one_data_file(tmp_path, use_cores):
    state = train.Checkpoint(**{key: ckpt.Variable(value) for key, value in layers().items()})
    state.write(tmp_path / "written")
    state.save(tmp_path / "saved")
    train.CheckpointManager(state, tmp_path, 1).save()
    assert shard_count(tmp_path) == 3
