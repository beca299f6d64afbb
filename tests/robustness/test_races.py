"""Writers and readers at once: never a mixture of two checkpoints."""

import itertools
import multiprocessing
import os
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, nullcontext, suppress
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import ckpt
from ckpt.formats.bundle.file_names import delete_bundle
from ckpt.fs.resolving.resolve import resolve
from tests.robustness.places import DAY
from tests.robustness.scenarios import (
    NEW,
    NEXT,
    OLD,
    SCENARIOS,
    Save,
    check_recovery,
    load,
    save,
    tensors,
    version_of,
)
from tests.robustness.schedule import Schedule
from tests.support import assert_same

SHARDED = ["model", "model.safetensors"]


@pytest.fixture
def seeds(long_mode):
    return range(150 if long_mode else 10)


def race_writers(place, name, seed, files, age=0):
    """Two writers save twice each, and the checkpoint is read after every change."""
    place.plant(files, age=age)
    # Without a lock, a safetensors file and shards of the same name would delete each other.
    other = 1 if name == "model" or place.kind == "disk" else 4
    saved, counts = [], itertools.cycle([(2, 2), (2, 2), (other, 2), (4, 2)][seed % 4])

    def write(*versions):
        for version in versions:
            try:
                save(place, version, name, next(counts))
                saved.append(version)
            except ckpt.AbortedError:
                assert place.kind != "disk"

    def watch():
        assert load(place, name) or not (saved or files)

    Schedule(place, seed, watch).run(partial(write, 10, 11), partial(write, 20, 21))
    assert load(place, name) in saved


@pytest.mark.parametrize("name", SHARDED)
def test_two_writers(name, place, seeds, tally):
    scenario = Save(2, 2, name)
    files = scenario.prepare(place)
    for seed in seeds:
        race_writers(place, name, seed, files if seed % 5 else {})
        if place.kind == "disk":
            assert not scenario.litter(place.files())
        check_recovery(scenario, place, range(10, 22))
    tally[f"schedules of two writers, {place.kind}"] += len(seeds)


@pytest.mark.parametrize("name", SHARDED)
def test_two_writers_that_both_sweep(name, model, seeds, tally):
    """The live shards and the litter are over a day old, so each writer may delete either."""
    first = Save(2, 2, name).prepare(model)
    save(model, OLD, name, 2)
    files = first | model.files()
    for seed in range(3 * len(seeds)):
        race_writers(model, name, seed, files, age=2 * DAY)
        tally[f"schedules of two writers, {model.kind}"] += 1


@pytest.mark.parametrize("name", ["plugin", pytest.param("own base", marks=pytest.mark.long)])
def test_two_writers_that_reuse_files(name, place, seeds, tally):
    scenario = SCENARIOS[name]
    files = scenario.prepare(place)

    def write(*versions):
        for version in versions:
            with nullcontext() if place.kind == "disk" else suppress(ckpt.AbortedError):
                scenario.run(place, version)

    for seed in seeds:
        place.plant(files)
        schedule = Schedule(place, seed, partial(scenario.read, place))
        schedule.run(partial(write, 10, 11), partial(write, 20, 21))
        check_recovery(scenario, place, range(10, 22))
    tally[f"schedules of two writers, {place.kind}"] += len(seeds)


def test_the_schedules_catch_a_missing_claim(model, monkeypatch):
    monkeypatch.setattr("ckpt.storage.commit.claim._mark", lambda first, seen: None)
    files = Save(2, 2).prepare(model)
    with pytest.raises(AssertionError, match="seed"):
        for seed in range(50):
            race_writers(model, "model", seed, files)


def test_the_schedules_catch_a_missing_lock(disk, monkeypatch):
    monkeypatch.setattr("ckpt.storage.commit.by_rename.locked", lambda folder: nullcontext(True))
    files = Save(2, 2).prepare(disk)
    with pytest.raises(AssertionError, match="seed"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for seed in range(50):
            race_writers(disk, "model", seed, files)


@pytest.mark.parametrize("name", [*SHARDED, "model.npz"])
def test_one_of_two_writers_that_may_not_overwrite_wins(name, place, seeds):
    def write(version):
        with suppress(ckpt.AlreadyExistsError):
            save(place, version, name, 2 if name in SHARDED else 1, overwrite=False)
            saved.append(version)

    for seed in seeds[: len(seeds) // 2]:
        place.plant({})
        saved = []
        Schedule(place, seed).run(partial(write, OLD), partial(write, NEW))
        assert saved == [load(place, name)]


def test_deleting_during_a_save_leaves_all_or_nothing(disk, seeds):
    files = Save(2, 2).prepare(disk)
    for seed in range(2 * len(seeds)):
        disk.plant(files)
        actors = partial(save, disk, NEW, shards=2), partial(delete_bundle, resolve(disk / "model"))
        Schedule(disk, seed, partial(load, disk)).run(*actors)


@pytest.mark.parametrize("name", [*SHARDED, "model.npz"])
def test_readers_during_overwrites(name, place, seeds, tally):
    """Not HDF5: a thread that is paused inside h5py holds its lock, and stops the schedule."""
    shards = [2, 2, 1] if name in SHARDED else [1, 1, 1]
    files, seen = Save(shards[0], name=name).prepare(place), set()

    def write():
        for version, count in enumerate(shards, NEW):
            save(place, version, name, count)

    def read(verify):
        with suppress(ckpt.AbortedError):  # only after five attempts
            seen.add(load(place, name, verify=verify))
        with suppress(ckpt.AbortedError):
            opened = ckpt.open(place / name, verify=verify, storage_options=place.options)
            with closing(opened):
                seen.add(version_of({key: opened[key] for key in opened}))

    for seed in seeds:
        place.plant(files)
        Schedule(place, seed).run(write, partial(read, False), partial(read, True))
    assert None not in seen and len(seen) > 1
    tally[f"schedules of readers and a writer, {place.kind}"] += len(seeds)


def test_readers_during_retention(place, seeds, tally):
    def manager():
        return ckpt.CheckpointManager(place.url, max_to_keep=1, storage_options=place.options)

    def write():
        for step in (NEW, NEXT):
            manager().save(step, tensors(step))

    def read():
        into = {key: np.zeros(8) for key in tensors(OLD)}
        for _ in range(2):
            assert manager().restore(into) == version_of(into)
            seen.add(version_of(into))
            seen.add(load(place, ""))

    manager().save(OLD, tensors(OLD))
    files, seen = place.files(), set()
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # a step that was retired is not damaged
        for seed in seeds:
            place.plant(files)
            Schedule(place, seed).run(write, read)
    assert None not in seen and len(seen) > 1
    tally[f"schedules of readers and a writer, {place.kind}"] += len(seeds)


def race_managers(disk, count, seed):
    """All save the same steps. From the first return on, a whole step can always be restored."""
    disk.plant({})
    steps, returned, checked = range(1, 4), set(), []

    def manager():
        return ckpt.CheckpointManager(disk.url, max_to_keep=1 + seed % 2, keep_every_n_steps=2)

    def train():
        own = manager()
        for step in steps:
            own.save(step, tensors(step), metrics={"loss": step})
            returned.add(step)

    def watch():
        files = {file.name: file.inode() for file in os.scandir(disk.root) if file.name[0] != "."}
        if checked == [files, returned]:  # nothing that a reader sees has changed
            return
        checked[:] = files, set(returned)
        if returned:
            step, tree = manager().load_tree()
            assert (version_of(tree), manager().metrics(step)) == (step, {"loss": step})
        assert all(load(disk, f"ckpt-{step}") == step for step in returned if step % 2 == 0)

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        Schedule(disk, seed, watch).run(*[train] * count)
        watch()
    assert manager().latest == steps[-1]


@pytest.mark.heavy
@pytest.mark.parametrize("count", [2, 3, 4])
def test_managers_that_save_the_same_steps(count, disk, long_mode, tally):
    for seed in range(50 if long_mode else 2):
        race_managers(disk, count, seed)
        tally["schedules of 2 to 4 managers that save the same steps"] += 1


@pytest.mark.heavy
def test_the_schedules_catch_managers_without_locks(disk, monkeypatch):
    monkeypatch.setattr("ckpt.fs.backends.local.locks.lock", lambda path, wait: ExitStack())
    with pytest.raises(AssertionError, match="seed") as caught:
        for seed in range(50):
            race_managers(disk, 3, seed)
    assert isinstance(caught.value.__cause__, ckpt.Error | AssertionError | Warning)


@pytest.mark.parametrize("read", ["latest", "open"])
def test_a_state_file_that_is_replaced_at_any_step_of_a_read(read, model):
    manager = ckpt.CheckpointManager(model.url, storage_options=model.options)
    manager.save(OLD, tensors(OLD))
    before = model.files()["checkpoint"]
    manager.save(NEW, tensors(NEW))
    after = model.files()

    def replace_at(at, steps):
        def interfere(step):
            if next(steps) == at:
                state_file.write_bytes(after["checkpoint"])
            return step.run()

        return interfere

    state_file = resolve(model / "checkpoint", model.options)
    for at in range(30):
        model.plant(after | {"checkpoint": before})
        with model.intercepted(replace_at(at, itertools.count())):
            if read == "latest":
                assert manager.latest in (OLD, NEW)
            else:
                assert version_of(ckpt.open(model.url, storage_options=model.options)) in (OLD, NEW)


@pytest.mark.parametrize("ending", ["commit", "abort"])
def test_a_writer_that_wakes_after_a_day_harms_nothing(ending, model, monkeypatch):
    """Its names have been swept, and are now those of the live checkpoint."""
    sleeper = ckpt.Writer(model / "model", storage_options=model.options)
    sleeper.add("a", tensors(OLD)["a"])
    model.plant(model.files(), age=2 * DAY)
    for version in (NEW, NEXT):
        save(model, version)
    assert "model.data-00000-of-00001" in (files := model.files())
    monkeypatch.setattr(
        "ckpt.storage.commit.claim.time", SimpleNamespace(time=lambda: time.time() + DAY)
    )
    with pytest.raises(ckpt.AbortedError) if ending == "commit" else nullcontext():
        getattr(sleeper, ending)()
    assert model.files() == files


@pytest.mark.parametrize("name", SHARDED)
def test_a_put_that_conflicts_with_its_own_first_attempt(name, model):
    """The first attempt lands after the second was refused, so the shards have to stay."""
    save(model, OLD, name, 2)
    held = []

    def around(step):
        if step.name == "put" and ".index" in step.args[0]:
            held.append(step)
            raise ckpt.AbortedError("a conflicting request is in progress")
        return step.run()

    with pytest.raises(ckpt.AbortedError), model.intercepted(around):
        save(model, NEW, name, 2)
    held[0].run()
    assert load(model, name) == NEW


def test_a_lost_answer_does_not_cost_the_next_owner_its_shards(model):
    """The index lands and is replaced, and a third save has its names, before the writer knows."""
    save(model, OLD)
    third = []

    def around(step):
        step_result = step.run()
        if step.name == "put" and step.args[0].endswith(".index"):
            save(model, 9, shards=1)
            third.append(ckpt.Writer(model / "model", num_shards=2, **options))
            for key, value in tensors(NEXT).items():
                third[0].add(key, value)
            raise TimeoutError
        return step_result

    options = {"max_shard_size": 128, "storage_options": model.options}
    with pytest.raises(ckpt.UnavailableError), model.intercepted(around):
        save(model, NEW)
    third[0].commit()
    assert load(model) == NEXT


#: So many different versions, loaded whole, show that the loads overlapped with the saves.
VERSIONS_TO_SEE = 5


@pytest.mark.parametrize("store", ["disk", pytest.param("bucket", marks=pytest.mark.heavy)])
def test_processes_that_write_and_read_freely(store, request, processes, tally, long_mode):
    place, rounds = request.getfixturevalue(store), 100 if long_mode else 15
    save(place, OLD)
    enough, seen = processes.Event(), set()
    arguments = [(place / "model", place.options, first, rounds, enough) for first in (1000, 2000)]
    writers = [processes.Process(target=save_until, args=each) for each in arguments]
    for writer in writers:
        writer.start()
    try:
        while any(writer.is_alive() for writer in writers):
            try:
                version = load(place, verify=False)
            except ckpt.AbortedError:
                continue
            assert version == OLD or version in range(1000, 3000)
            tally[f"loads while two processes saved, {place.kind}"] += 1
            seen.add(version)
            if len(seen) >= VERSIONS_TO_SEE:
                enough.set()
    finally:
        enough.set()
    assert [writer.exitcode for writer in writers] == [0, 0]
    assert len(seen) >= VERSIONS_TO_SEE
    check_recovery(SCENARIOS["overwrite"], place, range(1000, 3000))


def save_until(url, options, first, rounds, enough):
    """At least `rounds` saves, and more until the reader has seen `enough`."""
    for version in range(first, first + 1000):
        if version >= first + rounds and enough.is_set():
            return
        with suppress(ckpt.AbortedError) if options else nullcontext():
            limit = 128 if version % 3 else None
            ckpt.save(url, tensors(version), max_shard_size=limit, storage_options=options)


@pytest.fixture
def many(tmp_path):
    """More shards than a reader keeps open."""
    values = {f"t{n}": np.arange(256.0) + n for n in range(100)}
    return ckpt.save(tmp_path / "m", values, max_shard_size=2048, durable=False), values


def read_all(opened, values, seed):
    for key in np.random.default_rng(seed).permutation(list(values)):
        assert_same(opened[key], values[key])
        assert_same(opened.read(key, np.s_[seed:99]), values[key][seed:99])


@pytest.mark.parametrize("verify", [True, False])
def test_threads_on_one_reader(verify, many):
    path, values = many
    with ckpt.open(path, verify=verify) as opened, ThreadPoolExecutor(8) as threads:
        list(threads.map(partial(read_all, opened, values), range(8)))


def test_closing_a_reader_under_its_threads(many):
    path, values = many

    def read_until_closed(seed):
        with pytest.raises(ckpt.FailedPreconditionError, match="closed"):
            while True:
                read_all(opened, values, seed)

    with ThreadPoolExecutor(4) as threads, ckpt.open(path, verify=False) as opened:
        results = threads.map(read_until_closed, range(4))
        read_all(opened, values, 4)
    list(results)


def fork_with_open_reader(path, options, values):
    """Runs in a process of its own, as pytest's may hold TensorFlow's threads."""
    fork = multiprocessing.get_context("fork")
    opened = ckpt.open(path, verify=False, storage_options=options)
    read_all(opened, values, 0)
    children = [fork.Process(target=read_all, args=(opened, values, n)) for n in range(2)]
    for child in children:
        child.start()
    read_all(opened, values, 2)
    for child in children:
        child.join()
        assert child.exitcode == 0
    read_all(opened, values, 3)


@pytest.mark.parametrize("store", ["disk", pytest.param("bucket", marks=pytest.mark.heavy)])
@pytest.mark.parametrize("name", [*SHARDED, "model.npz", "model.h5"])
def test_a_fork_with_an_open_reader(name, store, request, processes):
    place, values = request.getfixturevalue(store), {f"t{n}": np.arange(99.0) + n for n in range(9)}
    limit = 2000 if name in SHARDED else None
    ckpt.save(place / name, values, max_shard_size=limit, storage_options=place.options)
    arguments = place / name, place.options, values
    process = processes.Process(target=fork_with_open_reader, args=arguments)
    process.start()
    process.join()
    assert process.exitcode == 0


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_leaves_its_parents_writer_alone(disk):
    with ckpt.Writer(disk / "model") as writer:
        for key, value in tensors(NEW).items():
            writer.add(key, value)
        if not (child := os.fork()):
            try:
                writer.abort()
            finally:
                os._exit(0)
        os.waitpid(child, 0)
    assert load(disk) == NEW
