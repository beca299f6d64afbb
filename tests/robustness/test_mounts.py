"""Mounts and systems that are not to be had here, each modelled after its manual."""

import errno
import fcntl
import os
import stat
import sys
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import ckpt
from ckpt.fs.backends.local import system
from tests.robustness.scenarios import (
    NEW,
    OLD,
    SCENARIOS,
    Save,
    check_recovery,
    each_scenario,
    load,
    save,
    tensors,
    version_of,
)
from tests.robustness.test_faults import failure
from tests.robustness.test_races import race_writers

FORMATS = [("model", 2), ("model.safetensors", 1), ("model.safetensors", 2), ("model.npz", 1)]
OPERATIONS = ["overwrite", "writer", "merge", "manager step", "to safetensors shards", "to hdf5"]


@pytest.fixture
def nfs(disk, monkeypatch):
    """flock(2): an exclusive lock needs a file open for writing. A folder's stays local."""
    real = fcntl.flock

    def flock(descriptor, how):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            return  # each thread stands for a machine
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise failure(errno.EBADF)
        real(descriptor, how)

    monkeypatch.setattr(fcntl, "flock", flock)
    return disk


@pytest.fixture
def smb(disk, monkeypatch):
    """flock(2): a lock is mandatory. One that another machine holds gives EACCES."""
    real = fcntl.flock

    def flock(descriptor, how):
        try:
            real(descriptor, how)
        except BlockingIOError:
            raise failure(errno.EACCES) from None

    monkeypatch.setattr(fcntl, "flock", flock)
    return disk


@pytest.mark.parametrize("mount", ["nfs", "smb"])
def test_writers_on_two_machines(mount, request, long_mode, tally):
    place, scenario = request.getfixturevalue(mount), Save(2, 2)
    files = scenario.prepare(place)
    for seed in range(100 if long_mode else 3):
        race_writers(place, "model", seed, files)
        assert not scenario.litter(place.files())
        tally["schedules of two writers, models of NFS and SMB"] += 1


def test_a_dead_writers_files_go_at_once_on_nfs(nfs):
    nfs.plant({".ckpt-0123abcd": b"", ".ckpt-0123abcd-0": b"data", ".ckpt-00000000": b""})
    save(nfs, NEW, "model.npz")
    assert set(nfs.files()) == {"model.npz"}


@each_scenario(*OPERATIONS)
def test_no_locked_file_holds_data(scenario, disk):
    """On SMB, nobody could read or write it through another descriptor."""
    locked = []

    def around(step):
        if step.name == "flock":
            locked.append(os.open(f"/dev/fd/{step.args[0]}", os.O_RDONLY))
        return step.run()

    scenario.prepare(disk)
    with disk.intercepted(around):
        scenario.run(disk)
    sizes = {os.fstat(descriptor).st_size for descriptor in locked}
    for descriptor in locked:
        os.close(descriptor)
    assert sizes == {0}


@pytest.mark.parametrize(("name", "shards"), [*FORMATS, ("model.h5", 1)])
def test_a_load_starts_again_when_nfs_loses_its_file(name, shards, disk):
    """Another machine saves before some read, and the files that it replaced go stale."""
    for at in range(100):
        save(disk, OLD, name, shards)
        reads, stale = iter(range(1000)), []

        def around(step, at=at, reads=reads, stale=stale):
            if step.name == "preadv":
                if next(reads) == at:
                    save(disk, NEW, name, shards)
                if not os.fstat(step.args[0]).st_nlink:
                    stale.append(step)
                    raise failure(errno.ESTALE)
            return step.run()

        with disk.intercepted(around):
            found = load(disk, name)
        if not stale:
            break
        assert found == NEW
    assert at > 0


@pytest.fixture
def windows(disk, monkeypatch):
    """No `flock`, and a file that is open can be neither replaced nor deleted."""

    def refuse_if_open(real, *paths):
        for descriptor in os.listdir("/dev/fd"):
            for path in paths:
                with suppress(FileNotFoundError):
                    if os.path.samefile(f"/dev/fd/{descriptor}", path):
                        raise failure(errno.EACCES)
        real(*paths)

    monkeypatch.setattr(system, "fcntl", None)
    monkeypatch.setattr(system, "OPEN_FILES_STAY", True)
    for name in ("replace", "unlink"):
        monkeypatch.setattr(os, name, partial(refuse_if_open, getattr(os, name)))
    return disk


@pytest.mark.parametrize(("name", "shards"), [*FORMATS, ("model.h5", 1)])
def test_an_open_checkpoint_does_not_stop_a_save_on_windows(name, shards, windows):
    save(windows, OLD, name, shards)
    with ckpt.open(windows / name, verify=False) as opened:
        assert version_of(opened) == OLD
        save(windows, NEW, name, shards)
        with suppress(ckpt.AbortedError):
            assert version_of(opened) == OLD
    assert load(windows, name) == NEW


@each_scenario(*OPERATIONS)
def test_each_operation_on_windows(scenario, windows):
    scenario.prepare(windows)
    scenario.run(windows)
    check_recovery(scenario, windows, {NEW})


def test_windows_waits_for_another_programs_read_and_then_names_the_file(windows, monkeypatch):
    save(windows, OLD, "model.npz")
    with open(windows / "model.npz", "rb") as other:
        with monkeypatch.context() as patch:
            patch.setattr(system, "_PATIENCE_SECONDS", 0.03)
            with pytest.raises(ckpt.PermissionDeniedError, match=r"model\.npz .* has it open"):
                save(windows, NEW, "model.npz")
        threading.Timer(0.05, other.close).start()
        save(windows, NEW, "model.npz")
    assert load(windows, "model.npz") == NEW


@pytest.mark.parametrize("supported", [True, False])
def test_macos_gets_a_full_sync_wherever_linux_gets_a_sync(supported, disk, monkeypatch):
    scenario, plain, full = SCENARIOS["manager step"], [], []

    def control(descriptor, command):
        assert command == 51
        if not supported:
            raise failure(errno.ENOTSUP)
        full.append(descriptor)

    files = scenario.prepare(disk)
    monkeypatch.setattr(os, "fsync", plain.append)
    scenario.run(disk)
    on_linux = len(plain)
    plain.clear()
    disk.plant(files)
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    scenario.run(disk)
    assert on_linux and (len(full), len(plain)) == ((on_linux, 0) if supported else (0, on_linux))


if sys.platform == "linux":

    def test_space_is_reserved_by_the_system_call_alone(tmp_path, monkeypatch):
        monkeypatch.delattr(os, "posix_fallocate")  # glibc's, which writes to every block instead
        ckpt.save(tmp_path / "m", {"w": np.ones(1 << 18)})
        with open(tmp_path / "file", "wb") as file:
            system.reserve(file.fileno(), 1 << 20)
        assert (tmp_path / "file").stat().st_blocks * 512 >= 1 << 20
        with open(tmp_path / "file", "rb") as file, pytest.raises(OSError) as refusal:
            system.reserve(file.fileno(), 1 << 20)
        assert refusal.value.errno == errno.EBADF


@pytest.mark.parametrize(("name", "shards"), FORMATS)
def test_a_mount_without_rename_is_named_as_the_cause(name, shards, disk):
    def around(step):
        if step.name in ("replace", "rename", "link"):
            raise failure(errno.ENOSYS)
        return step.run()

    save(disk, OLD, name, shards)
    files = disk.files()
    with disk.intercepted(around), pytest.raises(ckpt.UnimplementedError, match="cannot rename"):
        save(disk, NEW, name, shards)
    assert disk.files() == files


def modes(disk):
    return {name: stat.S_IMODE(Path(disk / name).stat().st_mode) for name in disk.files()}


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
@pytest.mark.parametrize(
    "scenario",
    [
        *(Save(before, after) for before, after in [(1, 1), (1, 2)]),
        *(Save(*counts, "model.safetensors") for counts in [(1, 1), (2, 2), (1, 2), (2, 1)]),
        Save(name="model.npz"),
        SCENARIOS["writer"],
        SCENARIOS["merge"],
    ],
    ids=repr,
)
def test_an_overwrite_keeps_the_permissions(scenario, mode, disk):
    for name in scenario.prepare(disk):
        if name.startswith("model"):
            os.chmod(disk / name, mode)
    scenario.run(disk)
    assert set(modes(disk).values()) == {mode}


def test_private_data_stays_private_beside_a_public_index(disk):
    save(disk, OLD)
    os.chmod(disk / "model.data-00000-of-00001", 0o600)
    before = modes(disk)
    with ckpt.Writer(disk / "model") as writer:
        writer.add("a", tensors(NEW)["a"])
        assert [mode for name, mode in modes(disk).items() if name.endswith("-0")] == [0o600]
    assert modes(disk) == before
