"""A save or a load that meets a failure: a clear error or a retry, and the old checkpoint whole."""

import errno
import itertools
import json
import os
import subprocess
import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import ckpt
from ckpt.fs.temp_names import FOLDER_LOCK
from tests.robustness.places import Disk
from tests.robustness.scenarios import (
    MAIN,
    NEW,
    OLD,
    SCENARIOS,
    check_recovery,
    each_scenario,
    load,
    save,
)
from tests.servers import proxied
from tests.support import ROOT, assert_same

FORMATS = ["model", "model.safetensors", "model.npz", "model.h5"]


def failure(code):
    return OSError(code, os.strerror(code))


class Fault:
    """Strikes at one step: before it or after it, and once or from then on."""

    def __init__(self, at, error, *, after=False, lasting=False, late=False):
        self._at, self._error, self._after, self._lasting = at, error, after, lasting
        self._steps, self._late = itertools.count(), late
        self.struck = None

    def __call__(self, step):
        number = next(self._steps)
        if number != self._at and not (self._lasting and number > self._at):
            # To SMB, a refused lock is one that is held.
            assert step.name != "wait" or number == self._at + 1, "a lock was left behind"
            return step.run()
        self.struck = self.struck or step
        if self._after:
            with suppress(OSError):
                step.run()
        raise self._error()

    def land(self):
        """A request that timed out takes effect after all, if its conditions still hold."""
        if self._late and self.struck.name == "put" and self.struck.args[2].if_version:
            with suppress(ckpt.AbortedError):
                self.struck.run()


FAULTS = {
    "disk": {
        "full": lambda at: Fault(at, lambda: failure(errno.ENOSPC)),
        "denied": lambda at: Fault(at, lambda: failure(errno.EACCES)),
        "gone": lambda at: Fault(at, lambda: failure(errno.EIO), lasting=True),
        "ctrl-c": lambda at: Fault(at, KeyboardInterrupt, after=True),
    },
    "object store model": {
        "denied": lambda at: Fault(at, lambda: failure(errno.EACCES)),
        "gone": lambda at: Fault(at, ConnectionResetError, lasting=True),
        "late": lambda at: Fault(at, TimeoutError, late=True),
        "answer lost": lambda at: Fault(at, TimeoutError, after=True),
        "ctrl-c": lambda at: Fault(at, KeyboardInterrupt, after=True),
    },
}


def attempt(scenario, place, fault):
    """The exception, which is kept alive as a notebook would keep it."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            with place.intercepted(fault):
                scenario.run(place)
        except (ckpt.Error, KeyboardInterrupt) as error:
            return error
    return None


@each_scenario(quick=[*MAIN, "to hdf5"])
def test_a_failure_at_every_step(scenario, place, tally, long_mode):
    files, faults = scenario.prepare(place), list(FAULTS[place.kind].items())
    thorough = long_mode or scenario == SCENARIOS["overwrite"]
    for at in itertools.count():
        for kind, make in faults if thorough else [faults[at % len(faults)]]:
            place.plant(files)
            error = attempt(scenario, place, fault := make(at))
            if not fault.struck:
                assert at > 3
                return
            try:
                check_outcome(scenario, place, files, kind, error)
                fault.land()
                check_recovery(scenario, place, {scenario.old, NEW})
            except (AssertionError, ckpt.Error) as cause:
                raise AssertionError(f"{kind} at step {at}, {fault.struck}: {error!r}") from cause
            tally[f"failures and Ctrl-Cs, {place.kind}"] += 1


def check_outcome(scenario, place, files, kind, error):
    found = scenario.read(place)
    if kind == "ctrl-c":
        assert isinstance(error, KeyboardInterrupt)
    elif error is None:
        assert found == NEW
    else:
        assert os.path.dirname(place.url) in str(error)
        expected = {"full": ckpt.ResourceExhaustedError, "denied": ckpt.PermissionDeniedError}
        assert isinstance(error, expected.get(kind, ckpt.UnavailableError))
        if kind in expected and found == scenario.old and scenario.fails_cleanly:
            left = place.files()
            left.pop(FOLDER_LOCK, None)  # only one who has locked it may delete it
            if place.kind != "disk":
                left = without_hidden_shards(left, files)
            assert left == files


def without_hidden_shards(left, before):
    """Without locks, a committed list and its shards stay if the file that hides them does."""
    name = "model.safetensors"
    if name not in left or (listing := f"{name}.index.json") not in left.keys() - before.keys():
        return left
    hidden = {listing, *json.loads(left[listing])["weight_map"].values()}
    return {name: data for name, data in left.items() if name not in hidden}


@pytest.mark.parametrize("name", FORMATS)
def test_a_failure_at_every_step_of_a_load(name, place):
    """An outage must not pass for damage or for absence, which make a job start from scratch."""
    save(place, OLD, name, 2 if name in FORMATS[:2] else 1)
    for at in itertools.count():
        fault = Fault(at, lambda: failure(errno.EIO))
        try:
            with place.intercepted(fault):
                assert load(place, name) == OLD, fault.struck
        except ckpt.UnavailableError as error:
            assert os.path.dirname(place.url) in str(error)
        if not fault.struck:
            break
    assert at > 1


@each_scenario()
def test_short_reads_and_writes(scenario, disk):
    shortened = set()

    def around(step):
        if step.name == "write":
            step.args = (step.args[0][:7],)
        if step.name == "preadv":
            step.args = step.args[0], [step.args[1][0][:7]], step.args[2]
        shortened.add(step.name)
        return step.run()

    scenario.prepare(disk)
    with disk.intercepted(around):
        scenario.run(disk)
        assert scenario.read(disk) == NEW
    assert shortened >= {"write", "preadv"}


_CHILD = """
import os, resource, sys
import numpy as np, ckpt

folder, fault, *names = sys.argv[1:]
for name in names:  # everything is imported while that is still allowed
    ckpt.save(f"memory://{name}", {"a": np.ones(3)})
if fault == "size":
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
elif os.getuid() == 0:
    os.setuid(65534)
for name in names:
    for size in (50_000, 500_000):  # under and over the size at which space is reserved
        try:
            ckpt.save(f"{folder}/{name}", {"a": np.ones(size)})
        except ckpt.Error as error:
            print(type(error).__name__, error)
"""


@pytest.mark.parametrize(
    ("fault", "error", "cause"),
    [
        ("size", "ResourceExhaustedError", os.strerror(errno.EFBIG)),
        ("permission", "PermissionDeniedError", os.strerror(errno.EACCES)),
    ],
)
def test_a_real_refusal_by_the_system(fault, error, cause):
    with tempfile.TemporaryDirectory() as folder:  # pytest's own is closed to other users
        disk = Disk(Path(folder))
        for name in FORMATS:
            save(disk, OLD, name)
        files = disk.files()
        disk.root.chmod(0o555 if fault == "permission" else 0o755)
        command = [sys.executable, "-B", "-c", _CHILD, folder, fault, *FORMATS]
        done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
        disk.root.chmod(0o755)
        assert disk.files() == files
    assert (done.returncode, done.stderr) == (0, "")
    lines = done.stdout.splitlines()
    assert len(lines) == 2 * len(FORMATS)
    for line in lines:
        assert line.startswith(error) and folder in line and cause in line


@pytest.fixture
def faulty(bucket):
    """The bucket, reached through a proxy."""
    with proxied(bucket.folder) as folder:
        bucket.options, bucket.proxy = folder.options, folder.proxy
        yield bucket


def is_put(request):
    return request.method == "PUT"


@pytest.mark.heavy
@each_scenario(*MAIN, "first save", quick=["overwrite", "to safetensors shards"])
def test_a_put_that_fails_after_succeeding_on_s3(scenario, faulty, tally, monkeypatch):
    """The client tries again, and a conditional put then conflicts with itself."""
    monkeypatch.setattr("botocore.retryhandler.random.random", lambda: 0.0)
    files = scenario.prepare(faulty)
    for at in itertools.count():
        faulty.plant(files)
        puts = itertools.count()
        faulty.proxy.fail(500, lambda r: is_put(r) and next(puts) == at, after=True)  # noqa: B023
        scenario.run(faulty)
        faulty.proxy.reset()
        check_recovery(scenario, faulty, {NEW})
        if next(puts) <= at:
            break
        tally["puts that failed after succeeding, S3"] += 1
    assert at > 0


@pytest.mark.heavy
@pytest.mark.parametrize("ending", [".index", "00001-of-00002"])
def test_denied_permission_on_s3(ending, faulty):
    files = SCENARIOS["overwrite"].prepare(faulty)
    faulty.proxy.fail(403, lambda request: is_put(request) and request.path.endswith(ending))
    with pytest.raises(ckpt.PermissionDeniedError, match=ending):
        save(faulty, NEW)
    assert faulty.files() == files


@pytest.mark.heavy
def test_an_outage_of_s3_is_retried_only_so_often(faulty, monkeypatch):
    monkeypatch.setattr("botocore.retryhandler.random.random", lambda: 0.0)
    save(faulty, OLD)
    faulty.proxy.reset()
    faulty.proxy.fail(503, lambda request: is_put(request) and request.path.endswith(".index"))
    with pytest.raises(ckpt.UnavailableError, match=r"model\.index"):
        save(faulty, NEW)
    assert 1 < sum(is_put(r) and r.path.endswith(".index") for r in faulty.proxy.requests) <= 25
    faulty.proxy.reset()
    check_recovery(SCENARIOS["overwrite"], faulty, {OLD})


@pytest.mark.heavy
@pytest.mark.parametrize("name", FORMATS)
def test_connections_cut_in_mid_transfer_on_s3(name, faulty):
    values = {"a": np.random.default_rng(0).random(1_500_000)}
    faulty.proxy.fail(None, lambda request: request.method == "POST", times=1)
    ckpt.save(faulty / name, values, storage_options=faulty.options)
    faulty.proxy.fail(None, lambda request: request.method == "GET" and not request.query, times=3)
    assert_same(ckpt.load(faulty / name, verify=False, storage_options=faulty.options), values)


@pytest.mark.heavy
def test_an_upload_that_fails_half_way_on_s3(faulty):
    files = SCENARIOS["overwrite"].prepare(faulty)
    faulty.proxy.fail(403, lambda request: "partNumber=2" in request.query)
    with pytest.raises(ckpt.PermissionDeniedError):
        ckpt.save(faulty / "model", {"a": np.ones(2_500_000)}, storage_options=faulty.options)
    assert faulty.files() == files
    assert any(r.method == "DELETE" and "uploadId" in r.query for r in faulty.proxy.requests)


@pytest.mark.parametrize("error", ["OSError(5, 'lost')", "KeyboardInterrupt"])
def test_a_failure_inside_hdf5_does_not_crash_the_exit(error, tmp_path):
    program = f"""
import sys, ckpt
from ckpt.formats.hdf5.session import Window
path, kept = ckpt.save(sys.argv[1], {{"w": 1}}), []
def fail(*arguments):
    raise {error}
Window.read_into = fail
try:
    ckpt.load(path)
except (OSError, KeyboardInterrupt) as error:
    kept.append(error)
assert kept
"""
    subprocess.run([sys.executable, "-c", program, tmp_path / "m.h5"], check=True)
