"""Stopping a save at every step: by a kill, and by a power cut."""

import errno
import itertools
import os
import random
import signal
import time
from contextlib import suppress

import pytest

import ckpt
from ckpt.fs.location import Location
from ckpt.storage.commit.by_rename import RenameCommit
from tests.robustness.places import Bucket, Disk, Place, Sftp
from tests.robustness.power import Recording
from tests.robustness.scenarios import (
    MAIN,
    NEW,
    NEXT,
    OLD,
    SCENARIOS,
    check_recovery,
    each_scenario,
    load,
    save,
    tensors,
    version_of,
)
from tests.servers import SFTP_PLAIN_USER

BUNDLES = [name for name, scenario in SCENARIOS.items() if scenario.is_bundle]


def record(scenario, disk):
    """The recording of a run, and what a power cut could leave once it has returned."""
    scenario.prepare(disk)
    with Recording(disk) as recording, disk.intercepted(recording):
        scenario.run(disk)
    return recording, recording.cuts_now()


def check_states(scenario, place, states, stride=1):
    """Read each state, and save over one in `stride`. Returns the versions that were found."""
    found, allowed = set(), {scenario.old, NEW}
    for number, (state, step) in enumerate(states.items(), 1):
        place.plant(dict(state))
        try:
            if number % stride:
                found.add(scenario.read(place))
            else:
                found.add(check_recovery(scenario, place, allowed))
            assert found <= allowed
        except (AssertionError, ckpt.Error) as error:
            raise AssertionError(f"stopped after {step}: {sorted(dict(state))}") from error
    return found


def check_disk(scenario, disk, tally, long_mode):
    recording, afterwards = record(scenario, disk)
    assert check_states(scenario, disk, recording.kills) == {scenario.old, NEW}
    assert NEW in check_states(scenario, disk, recording.cuts, 1 if long_mode else 5)
    for state in afterwards:
        disk.plant(dict(state))
        assert scenario.read(disk) == NEW, "a save that had returned was lost"
    tally["kills, disk"] += len(recording.kills)
    tally["power cuts, disk"] += len(recording.cuts)


def without_links(monkeypatch):
    def refuse(*paths):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    monkeypatch.setattr(os, "link", refuse)


@each_scenario()
def test_kill_or_power_cut_on_a_disk(scenario, disk, tally, long_mode):
    check_disk(scenario, disk, tally, long_mode)


@each_scenario("overwrite", "overwrite 2 shards", "merge", quick=["overwrite"])
def test_kill_or_power_cut_without_hard_links(scenario, disk, tally, long_mode, monkeypatch):
    without_links(monkeypatch)
    check_disk(scenario, disk, tally, long_mode)


@each_scenario(
    "first save",
    "overwrite",
    "overwrite 2 shards by 1",
    "to safetensors shards",
    "safetensors file to shards",
    "safetensors shards to file",
    "plugin",
    quick=["overwrite", "to safetensors shards"],
)
def test_kill_or_power_cut_without_locks(scenario, disk, tally, long_mode, monkeypatch):
    monkeypatch.setattr("ckpt.fs.backends.local.system.fcntl", None)
    monkeypatch.setattr(Disk, "late_enough_to_sweep", Place.late_enough_to_sweep)
    check_disk(scenario, disk, tally, long_mode)


class Killed(BaseException):
    pass


@pytest.mark.parametrize("then", [1, 2])
@each_scenario("overwrite", "overwrite 1 shard by 2", "to safetensors shards")
def test_power_cut_in_the_save_after_a_kill(scenario, then, disk, tally):
    """The second save sees names that the first never synced, and must not rely on them."""
    files = scenario.prepare(disk)
    for renames in itertools.count(1):
        disk.plant(files)
        with Recording(disk) as recording:

            def until_killed(step, left=[renames]):  # noqa: B006
                if not left[0]:
                    raise Killed
                left[0] -= step.name == "replace"
                return recording(step)

            with suppress(Killed), disk.intercepted(until_killed):
                scenario.run(disk)
                assert renames > 2
                return
            with disk.intercepted(recording):
                save(disk, NEXT, scenario.name, then)
        for state in recording.cuts:
            disk.plant(dict(state))
            assert scenario.read(disk) in (OLD, NEW, NEXT)
        tally["power cuts, disk"] += len(recording.cuts)


def states_on_server(scenario, place):
    """The files before each request that changes any, and at the end."""
    scenario.prepare(place)
    states = {}

    def look(request):
        states.setdefault(frozenset(place.files().items()), f"all before {request}")

    with place.before_each_change(look):
        scenario.run(place)
    return states | {frozenset(place.files().items()): "the end"}


def check_server(scenario, place, tally, long_mode):
    states = states_on_server(scenario, place)
    assert check_states(scenario, place, states, 1 if long_mode else 4) == {scenario.old, NEW}
    tally[f"kills, {place.kind}"] += len(states)


@pytest.mark.heavy
@each_scenario(quick=MAIN)
def test_kill_on_s3(scenario, bucket, tally, long_mode):
    check_server(scenario, bucket, tally, long_mode)


@pytest.mark.heavy
@pytest.mark.parametrize("service", ["gcs", "azure", "sftp"])
@each_scenario(quick=["overwrite"])
def test_kill_on_other_servers(scenario, service, server, tally, long_mode):
    place = (Sftp if service == "sftp" else Bucket)(server(service).folder())
    check_server(scenario, place, tally, long_mode)


@pytest.mark.heavy
@each_scenario("overwrite", "to safetensors shards", quick=[])
def test_kill_on_sftp_without_posix_rename(scenario, sftp, tally, long_mode):
    place = Sftp(sftp)
    place.options = sftp.options | {"username": SFTP_PLAIN_USER}
    check_server(scenario, place, tally, long_mode)


@pytest.mark.heavy
@each_scenario(*BUNDLES, quick=MAIN)
def test_tensorflow_reads_what_a_crash_leaves(scenario, tf, disk, bucket, tally, monkeypatch):
    states = set(states_on_server(scenario, bucket))
    for _ in ("with links", "without"):
        recording, _ = record(scenario, disk)
        states |= recording.kills.keys() | recording.cuts.keys()
        without_links(monkeypatch)
    for state in states:
        disk.plant(dict(state))
        found = None
        if prefix := scenario.tensorflow_prefix(tf, disk):
            reader = tf.train.load_checkpoint(prefix)
            found = version_of(
                {k: reader.get_tensor(k) for k in reader.get_variable_to_shape_map()}
            )
        assert found == scenario.read(disk)
        assert found in (scenario.old, NEW)
    tally["states left by a crash, read by TensorFlow"] += len(states)


def test_the_harness_catches_data_replaced_before_its_index(disk, monkeypatch):
    monkeypatch.setattr(RenameCommit, "_bridge", lambda *arguments: True)
    recording, _ = record(SCENARIOS["overwrite"], disk)
    with pytest.raises(AssertionError, match=r"stopped after replace \S+ model\.data"):
        check_states(SCENARIOS["overwrite"], disk, recording.kills)


@pytest.mark.heavy
def test_the_harness_catches_old_shards_deleted_first_on_s3(bucket):
    class Careless(type(SCENARIOS["overwrite"])):
        def run(self, place, version=NEW):
            ckpt.fs.delete(place / "model.data-00000-of-00001", storage_options=place.options)
            super().run(place, version)

    with pytest.raises(AssertionError, match="stopped after"):
        check_states(Careless(), bucket, states_on_server(Careless(), bucket))


@pytest.mark.parametrize("dropped", range(3))
def test_the_harness_catches_a_dropped_sync_of_the_folder(dropped, disk, monkeypatch):
    scenario = SCENARIOS["overwrite"]
    scenario.prepare(disk)
    calls, sync = itertools.count(), Location.sync
    with monkeypatch.context() as patch, Recording(disk) as recording, disk.intercepted(recording):
        patch.setattr(Location, "sync", lambda folder: next(calls) == dropped or sync(folder))
        scenario.run(disk)
    check_states(scenario, disk, recording.kills)
    with pytest.raises(AssertionError, match="stopped after"):
        check_states(scenario, disk, recording.cuts)


@each_scenario("overwrite", "to npz")
def test_without_durable_a_kill_is_harmless_but_a_power_cut_is_not(scenario, disk):
    scenario.prepare(disk)
    with Recording(disk) as recording, disk.intercepted(recording):
        save(disk, NEW, scenario.name, durable=False)
    assert check_states(scenario, disk, recording.kills) == {OLD, NEW}
    with pytest.raises(AssertionError, match="stopped after"):
        check_states(scenario, disk, recording.cuts)


@pytest.mark.parametrize("locks", [True, False])
def test_litter_on_a_disk_goes_at_once_only_if_a_lock_shows_its_writer_dead(
    locks, disk, monkeypatch
):
    if not locks:
        monkeypatch.setattr("ckpt.fs.backends.local.system.fcntl", None)
    litter = {".ckpt-0123abcd": b"", ".ckpt-0123abcd-0": b"x", "model.data-00001-of-00003": b"x"}
    disk.plant(litter)
    save(disk, NEW)
    assert SCENARIOS["overwrite"].litter(disk.files()) == (set() if locks else litter.keys())


def test_litter_on_an_object_store_stays_for_a_day(model):
    """Until then it may be a live writer's."""
    save(model, OLD)
    litter = {f"model.data-{n:05}-of-00002": b"written" for n in range(2)}
    model.plant(model.files() | litter, age=23 * 3600)
    save(model, NEW)
    assert model.files().items() >= litter.items()
    model.plant(model.files(), age=25 * 3600)
    save(model, NEXT)
    assert not SCENARIOS["overwrite"].litter(model.files())


@pytest.mark.parametrize("locks", [True, False])
@pytest.mark.parametrize("name", ["model", "other", "other.npz"])
def test_a_save_spares_a_live_writer(name, locks, disk, monkeypatch):
    if not locks:
        monkeypatch.setattr("ckpt.fs.backends.local.system.fcntl", None)
    with ckpt.Writer(disk / "model", max_shard_size=64) as writer:
        for key, value in tensors(NEW).items():
            writer.add(key, value)
            save(disk, OLD, name)
    assert load(disk) == NEW


def die_after(count, scenario, root):
    changes = itertools.count(1)

    def around(step):
        result = step.run()
        if step.changes and next(changes) == count:
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    with (disk := Disk(root)).intercepted(around):
        scenario.run(disk)


@each_scenario(quick=["overwrite"])
def test_sigkill_at_every_step(scenario, disk, processes, tally):
    files = scenario.prepare(disk)
    for count in itertools.count(1):
        disk.plant(files)
        child = processes.Process(target=die_after, args=(count, scenario, disk.root))
        child.start()
        child.join()
        if child.exitcode == 0:
            break
        assert child.exitcode == -signal.SIGKILL
        check_recovery(scenario, disk, {scenario.old, NEW})
        tally["SIGKILLs of a real process"] += 1
    assert count > 3
    assert scenario.read(disk) == NEW


def save_for_ever(url, options, saved):
    for version in itertools.count(saved.value + 2):
        limit = 128 if version % 3 else None
        ckpt.save(url, tensors(version), max_shard_size=limit, storage_options=options)
        saved.value = version


@pytest.mark.parametrize("store", ["disk", pytest.param("bucket", marks=pytest.mark.heavy)])
def test_sigkill_at_any_moment(store, request, processes, tally, long_mode):
    place, delays = request.getfixturevalue(store), random.Random(0)
    saved = processes.RawValue("q", 0)
    for _ in range((8 if store == "disk" else 2) * (5 if long_mode else 1)):
        before, arguments = saved.value, (place / "model", place.options, saved)
        child = processes.Process(target=save_for_ever, args=arguments)
        child.start()
        while saved.value == before and child.is_alive():
            time.sleep(0.001)
        time.sleep(delays.uniform(0, 0.02 if store == "disk" else 0.1))
        child.kill()
        child.join()
        assert child.exitcode == -signal.SIGKILL
        assert load(place) in (saved.value, saved.value + 1)
        tally["SIGKILLs of a real process"] += 1
    check_recovery(SCENARIOS["overwrite"], place, {saved.value, saved.value + 1})
