import gc
import pickle
import signal
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest

import ckpt
from ckpt.core.geometry import whole
from ckpt.formats.bundle.file_names import delete_bundle
from ckpt.formats.bundle.parts.ticket import Ticket
from ckpt.formats.bundle.reader import Bundle
from ckpt.frameworks.in_memory import InMemory
from ckpt.fs.resolving.resolve import resolve
from ckpt.saving.parts import Slice, write_part
from tests.distributed.conftest import Place
from tests.support import ROOT, assert_same


def state(seed, count=3):
    table = np.random.default_rng(seed).random((2 * count, 5), np.float32)
    return {"table": table} | {f"own{i}": np.int64(10 * seed + i) for i in range(count)}


def started(plan, number, seed):
    """A worker's writer, with all added but not finished."""
    values = state(seed, plan.num_shards)
    writer = pickle.loads(pickle.dumps(plan)).writer(number)
    writer.add(f"own{number}", values[f"own{number}"])
    rows = values["table"][2 * number :][:2]
    writer.add_slice("table", rows, full_shape=values["table"].shape, start=(2 * number, 0))
    return writer


def work(plan, number, seed):
    return pickle.loads(pickle.dumps(started(plan, number, seed).commit()))


def save(place, seed, count=3):
    plan = place.begin(count)
    return plan.commit([work(plan, number, seed) for number in range(count)])


def assert_tidy(place):
    """Only the index and its shards are there, and each shard holds a tensor."""
    bundle = Bundle(resolve(place.path, place.options))
    count = bundle.index.header.num_shards
    assert place.names() == [*(f"m.data-{i:05}-of-{count:05}" for i in range(count)), "m.index"]
    assert {piece.file for key in bundle.infos() for piece in bundle.pieces(key)} == {*range(count)}


def test_parts_become_one_checkpoint_at_the_commit(place):
    for seed in range(3):  # a first save, and overwrites with the same count
        plan = place.begin(3, metadata={"seed": str(seed)})
        parts = [work(plan, number, seed) for number in (2, 0, 1)]
        if seed:
            assert_same(place.load(), state(seed - 1))
        assert plan.commit(parts) == place.path
        assert_same(place.load(), state(seed))
        assert place.open().metadata == {"seed": str(seed)}
        assert_tidy(place)


def test_a_missing_part_can_be_made_up_and_receipts_are_optional(place):
    plan = place.begin(3)
    work(plan, 1, 0)
    with pytest.raises(ckpt.FailedPreconditionError, match=r"\[0, 2\] did not finish"):
        plan.commit()
    work(plan, 0, 0), work(plan, 2, 0)
    plan.commit()
    assert_same(place.load(), state(0))


@pytest.mark.parametrize("busy", [[], [0], [2], [0, 1]])
def test_workers_may_have_nothing_to_write(place, busy):
    plan, parts = place.begin(3), []
    for number in range(3):
        with plan.writer(number) as writer:
            if number in busy:
                writer.add(str(number), np.arange(4))
        parts.append(writer.part)
    plan.commit(parts)
    assert_same(place.load(), {str(number): np.arange(4) for number in busy})
    if busy and not place.remote:
        assert_tidy(place)


@pytest.mark.parametrize("earlier", [False, True], ids=["first", "overwrite"])
@pytest.mark.parametrize("number", [0, 1])
def test_the_first_run_to_finish_counts(place, number, earlier):
    if earlier:
        save(place, 9)
    plan = place.begin(3)
    twin, dead = started(plan, number, 1), started(plan, number, 2)
    parts = [work(plan, each, 0) for each in range(3)]
    dead.abort()
    assert twin.commit() == work(plan, number, 3) == parts[number]
    plan.commit([*parts, twin.part])
    assert_same(place.load(), state(0))
    assert_tidy(place)


@pytest.mark.heavy
def test_a_retry_finishes_a_part_of_two_files(watched_s3):
    place = Place(f"{watched_s3.url}/m", watched_s3.options)
    save(place, 9)
    plan = place.begin(3)
    watched_s3.proxy.fail(403, lambda r: r.method == "PUT" and r.path.endswith("03-of-00004"))
    with pytest.raises(ckpt.PermissionDeniedError):
        work(plan, 0, 1)
    watched_s3.proxy.reset()
    with pytest.raises(ckpt.InvalidArgumentError, match="same ones in the same order"):
        plan.writer(0).commit()
    plan.commit([work(plan, number, 0) for number in range(3)])
    assert_same(place.load(), state(0) | {"own0": state(1)["own0"]})


@pytest.mark.parametrize("later_saves", [0, 1, 2])
@pytest.mark.parametrize("checks", [True, False], ids=["before its check", "after its check"])
def test_a_straggler_harms_nothing(place, later_saves, checks, monkeypatch):
    plan = place.begin(3)
    stragglers = [started(plan, number, 7) for number in range(3)]
    plan.commit([work(plan, number, 0) for number in range(3)])
    for seed in range(1, later_saves + 1):
        save(place, seed)
    with monkeypatch.context() as patch:
        if not checks:
            patch.setattr(Ticket, "confirm", lambda self: None)
        for straggler in stragglers:
            with suppress(ckpt.AbortedError):
                straggler.commit()
    assert_same(place.load(), state(later_saves))
    if checks:
        assert_tidy(place)
    save(place, 5)  # over whatever they left
    assert_same(place.load(), state(5))


def test_a_worker_that_starts_after_a_later_save_is_refused(place):
    plan = place.begin(3)
    plan.commit([work(plan, number, 0) for number in range(3)])
    save(place, 1), save(place, 2)
    with pytest.raises(ckpt.AbortedError, match="is over"):
        work(plan, 1, 7)
    assert_same(place.load(), state(2))


@pytest.mark.heavy
def test_a_straggler_that_lands_during_a_later_save_is_replaced(minio):
    place = Place(f"{minio.url}/m", minio.options)
    plan, runs = place.begin(2), []

    class Interrupted(InMemory):
        def chunks(self, key, max_elements):
            yield from super().chunks(key, max_elements)
            if not runs:
                plan._ticket.file(1).write_bytes(b"a straggler's")
            runs.append(key)

    values = np.arange(2_200_000)
    all_of_it = Slice("x", values.shape, whole(values.shape))
    part = write_part(plan, 1, Interrupted({"x": values}), {"x": all_of_it})
    plan.commit([part, plan.writer(0).commit()])
    assert len(runs) == 2
    assert_same(place.load(), {"x": values})


def test_a_gap_or_an_overlap_ends_the_save(place):
    save(place, 0)
    for start, message in [(3, r"no slice covers \[2:3\]"), (1, "overlap")]:
        plan = place.begin(2)
        for number, (at, size) in enumerate([(0, 2), (start, 6 - start)]):
            with plan.writer(number) as writer:
                writer.add_slice("x", np.zeros(size), full_shape=(6,), start=(at,))
        with pytest.raises(ckpt.InvalidArgumentError, match=message):
            plan.commit()
        assert_same(place.load(), state(0))
        assert_tidy(place)


def test_a_plan_that_is_left_leaves_nothing(place):
    with place.begin(3) as plan:
        work(plan, 1, 0)
    assert place.names() == []
    plan = place.begin(3)
    work(plan, 1, 0)
    del plan
    gc.collect()
    assert place.names() == []


def test_a_coordinator_that_lost_its_claim_leaves_a_later_save_alone(place):
    plan = place.begin(3)
    work(plan, 1, 0)
    delete_bundle(resolve(place.path, place.options))
    save(place, 1)
    plan.abort()
    assert_same(place.load(), state(1))


def test_a_killed_coordinator_changes_nothing(place):
    save(place, 0)
    script = (
        "import os, pickle, sys; from tests.distributed.test_plan import work\n"
        "plan = pickle.load(sys.stdin.buffer).begin(3); work(plan, 0, 1); work(plan, 1, 1)\n"
        "pickle.dump(plan, sys.stdout.buffer); sys.stdout.flush(); os.kill(os.getpid(), 9)"
    )
    child = subprocess.run(
        [sys.executable, "-c", script], input=pickle.dumps(place), stdout=subprocess.PIPE, cwd=ROOT
    )
    assert child.returncode == -signal.SIGKILL
    orphan = started(pickle.loads(child.stdout), 2, 1)
    assert_same(place.load(), state(0))
    save(place, 2)
    with suppress(ckpt.AbortedError):
        orphan.commit()
    assert_same(place.load(), state(2))
    if not place.remote:  # on an object store only their age tells that the shards are litter
        assert_tidy(place)


def test_the_commit_renames_the_very_files(tmp_path):
    place = Place(str(tmp_path / "m"))
    save(place, 0)
    old = {file.stat().st_ino for file in tmp_path.iterdir()}
    plan = place.begin(3)
    parts = [work(plan, number, 1) for number in range(3)]
    written = {file.stat().st_ino for file in tmp_path.iterdir() if file.stat().st_size} - old
    plan.commit(parts)
    assert {file.stat().st_ino for file in tmp_path.glob("m.data*")} == written


@pytest.mark.heavy
def test_the_commit_neither_copies_nor_reads_data_on_s3(watched_s3):
    place = Place(f"{watched_s3.url}/m", watched_s3.options)
    for seed in range(2):
        plan = place.begin(3)
        parts = [work(plan, number, seed) for number in range(3)]
        watched_s3.proxy.reset()
        plan.commit(parts)
        requests = watched_s3.proxy.requests
        written = [r.path.rpartition("/")[2] for r in requests if r.method in ("PUT", "POST")]
        assert written == ["m.index"]
        assert {r.received for r in requests if r.method == "GET"} == {32}  # the claim's footer


def test_misuse_is_refused(tmp_path):
    place, other = Place(str(tmp_path / "m")), Place(str(tmp_path / "other"))
    for count in (0, 10**6, 2.0):
        with pytest.raises(ckpt.InvalidArgumentError, match="num_shards"):
            place.begin(count)
    with pytest.raises(ckpt.InvalidArgumentError, match="safetensors"):
        ckpt.distributed.begin(tmp_path / "m.safetensors", 2)
    plan, other_plan = place.begin(1), other.begin(1)
    with pytest.raises(ckpt.OutOfRangeError, match="no part 1"):
        plan.writer(1)
    with pytest.raises(ckpt.InvalidArgumentError, match="not a part of this save"):
        plan.commit([work(other_plan, 0, 0)])
    with pytest.raises(ckpt.FailedPreconditionError, match="worker's copy"):
        pickle.loads(pickle.dumps(plan)).commit()
    plan.commit([work(plan, 0, 0)])
    with pytest.raises(ckpt.FailedPreconditionError, match="only once"):
        plan.commit()
    with pytest.raises(ckpt.AlreadyExistsError):
        place.begin(1, overwrite=False)


@pytest.mark.heavy
def test_tensorflow_reads_and_merges_the_result(tf, place, tmp_path):
    save(place, 0), save(place, 1)
    folder = resolve(place.path, place.options).parent
    for name in place.names():
        (tmp_path / name).write_bytes((folder / name).read_bytes())
    tf.raw_ops.MergeV2Checkpoints(
        checkpoint_prefixes=[str(tmp_path / "m")],
        destination_prefix=str(tmp_path / "merged"),
        delete_old_dirs=False,
    )
    reader = tf.train.load_checkpoint(str(tmp_path / "merged"))
    assert_same({key: reader.get_tensor(key) for key in state(1)}, state(1))


def test_importing_loads_no_engine():
    script = "import sys, ckpt.distributed; assert not {'torch', 'dask'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
