"""A real signal, or a fork, at every point where Python could run a handler."""

import itertools
import os
import signal
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import ckpt
import ckpt.ops  # an interrupt in a first import would leave its lock held
from ckpt.fs.backends.object_stores.base import ObjectStore
from ckpt.fs.resolving.resolve import resolve
from tests.manager.helpers import Gate, python
from tests.robustness.scenarios import NEW, NEXT, OLD, load, tensors

pytestmark = pytest.mark.filterwarnings(
    "ignore::pytest.PytestUnraisableExceptionWarning",  # an interrupt that lands in a finalizer
    "ignore:.*fork.*:DeprecationWarning",
)


class Strike:
    """Calls `act` at the `at`th start of a function or return from a built-in one."""

    def __init__(self, at, act=lambda: signal.raise_signal(signal.SIGINT)):
        self._points, self._at, self._act = itertools.count(), at, act
        self.struck, self.kept = False, None

    def during(self, job):
        watch = self._watch  # Python 3.11 goes on to call it after letting go of it
        try:
            sys.setprofile(watch)
            job()
            sys.setprofile(None)
        except KeyboardInterrupt as error:
            self.kept = error  # as a notebook keeps it, with its frames and all that they hold
        finally:
            sys.setprofile(None)
        return self.struck

    def _watch(self, frame, event, argument):
        if event in ("call", "c_return") and next(self._points) == self._at:
            self.struck = True
            self._act()


def linger_and_interrupt():
    """A client's own thread gets the time to begin a request that it was just given."""
    time.sleep(0.001)
    signal.raise_signal(signal.SIGINT)


@contextmanager
def handling(number, handler):
    before = signal.signal(number, lambda *_: handler())
    try:
        yield
    finally:
        signal.signal(number, before)


def in_another_thread(job):
    """It would wait for ever for a lock that this thread has left held."""
    results = []
    thread = threading.Thread(target=lambda: results.append(job()), daemon=True)
    thread.start()
    thread.join(30)
    return results[0]


def dense():
    variable = ckpt.Variable(np.zeros(6))
    return lambda: variable.assign_add(np.ones(6)), lambda: [variable.numpy()]


def sparse():
    variable = ckpt.Variable(np.zeros(2))
    return lambda: variable.scatter_add([0, 1], np.ones(2)), lambda: [variable.numpy()]


def partitioned():
    variable = ckpt.PartitionedVariable(np.zeros(6), 2)
    return lambda: variable.assign_add(np.ones(6)), lambda: [variable.numpy()]


def optimizer():
    weights, momentum = ckpt.Variable(np.zeros(6)), ckpt.Variable(np.zeros(6))

    def update():
        ckpt.ops.resource_apply_momentum(weights.handle, momentum.handle, -1.0, np.ones(6), 0.0)

    return update, lambda: [weights.numpy(), momentum.numpy()]


each_update = pytest.mark.parametrize("make", [dense, sparse, partitioned, optimizer])


def level(arrays):
    """An update takes every value from 0 to 1."""
    (value,) = set(np.concatenate(arrays).tolist())
    return value


@each_update
@pytest.mark.parametrize("lent", [False, True])
def test_ctrl_c_in_an_update(make, lent, tally):
    seen = set()
    for at in itertools.count():
        update, read = make()
        snapshots = read() if lent else [np.zeros(1)]
        if not (strike := Strike(at)).during(update):
            break
        seen.add(level(in_another_thread(read)))
        assert level(snapshots) == 0, strike
        tally["Ctrl-Cs and handlers, at each point of a variable's update"] += 1
    assert seen == {0, 1}


@each_update
def test_a_handler_in_an_update_gets_values_that_stay(make, tally):
    for at in itertools.count():
        (update, read), taken = make(), []

        def take(read=read, taken=taken):
            taken.extend([snapshots := read(), level(snapshots)])

        with handling(signal.SIGINT, take):
            if not Strike(at).during(update):
                break
        assert (level(taken[0]), level(read())) == (taken[1], 1)
        tally["Ctrl-Cs and handlers, at each point of a variable's update"] += 1


def succeeds_in_a_child(job):
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            job()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def fork_during_updates(make, stride):
    for at in itertools.count(0, stride):
        (update, read), reached, forked = make(), threading.Event(), threading.Event()
        strike = Strike(at, lambda: (reached.set(), forked.wait(0.002)))  # noqa: B023
        with ThreadPoolExecutor(1) as pool:
            updating = pool.submit(strike.during, update)
            updating.add_done_callback(lambda _: reached.set())  # noqa: B023
            reached.wait()
            assert succeeds_in_a_child(lambda: (level(read()), update()))  # noqa: B023
            forked.set()
        if not strike.struck:
            return


@pytest.mark.heavy
@each_update
def test_a_fork_in_another_threads_update(make, processes, long_mode):
    process = processes.Process(target=fork_during_updates, args=(make, 1 if long_mode else 13))
    process.start()
    process.join()
    assert process.exitcode == 0


@pytest.mark.heavy
def test_ctrl_c_around_a_background_save(disk, long_mode, tally):
    manager = ckpt.CheckpointManager(disk.url, max_to_keep=1, durable=False)
    small = {"a": np.ones(1)}

    def job():
        saving = manager.save_async(NEW, small)
        saving.done()
        saving.result()
        manager.wait()

    job()
    for at in itertools.count(0, 1 if long_mode else 13):
        if not (strike := Strike(at)).during(job):
            break
        last = manager.save_async(NEXT, tensors(NEXT))
        in_another_thread(manager.wait)
        assert last.done() and load(disk, "") == NEXT, strike
        tally["Ctrl-Cs and handlers, at each point of a save"] += 1
    assert at > 100


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_last_save_after_ctrl_c_at_any_point_of_a_save(disk, long_mode, tally):
    manager = ckpt.CheckpointManager(disk.url, max_to_keep=1, durable=False)
    manager.save(OLD, tensors(OLD))
    files = disk.files()
    for at in itertools.count(0, 5 if long_mode else 151):
        disk.plant(files)
        if not (strike := Strike(at)).during(lambda: manager.save(NEW, tensors(NEW))):
            break
        assert load(disk, "") in (OLD, NEW), at
        manager.save(NEW, tensors(NEW))
        assert load(disk, "") == NEW, (at, strike)
        tally["Ctrl-Cs and handlers, at each point of a save"] += 1
    assert at > 1000


@pytest.mark.heavy
@pytest.mark.parametrize("background", [False, True])
def test_a_handler_saves_at_any_point_of_a_save(background, disk, long_mode, tally):
    def manager():
        return ckpt.CheckpointManager(disk.url, max_to_keep=None, durable=False)

    def save_next():
        if background:
            manager().save_async(NEXT, tensors(NEXT)).result()
        else:
            manager().save(NEXT, tensors(NEXT))

    manager().save(OLD, tensors(OLD))
    files = disk.files()
    for at in itertools.count(background, 17 if long_mode else 307):
        disk.plant(files)
        with handling(signal.SIGINT, save_next), warnings.catch_warnings():
            warnings.simplefilter("error")
            if not Strike(at).during(lambda: manager().save(NEW, tensors(NEW))):
                break
        assert [load(disk, f"ckpt-{step}") for step in manager().steps] == [OLD, NEW, NEXT]
        tally["Ctrl-Cs and handlers, at each point of a save"] += 1
    assert at > 1000


@pytest.fixture(params=[1, ObjectStore.part_bytes + 1], ids=["at once", "in parts"])
def upload(request, minio):
    """Writes a file to a real server, and gives a check that the client can still read it."""
    file = resolve(f"{minio.url}/file", minio.options)
    data = bytes(request.param)
    file.write_bytes(data)
    return lambda: file.write_bytes(data), lambda: file.stat().size == len(data)


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_ctrl_c_at_any_point_of_an_upload(upload, monkeypatch, tally):
    write, is_whole = upload
    for at in itertools.count():
        monkeypatch.setattr(sys, "unraisablehook", (lost_in_a_finalizer := []).append)
        if not (strike := Strike(at, linger_and_interrupt)).during(write):
            break
        assert strike.kept or lost_in_a_finalizer, at
        assert in_another_thread(is_whole), at
        tally["Ctrl-Cs and handlers, at each point of an upload"] += 1
    assert at > 50


@pytest.mark.heavy
def test_a_handler_makes_a_request_at_any_point_of_an_upload(upload, tally):
    write, is_whole = upload
    for at in itertools.count():
        answers = []
        with handling(signal.SIGINT, lambda: answers.append(in_another_thread(is_whole))):  # noqa: B023
            if not Strike(at, linger_and_interrupt).during(write):
                break
        assert answers == [True], at
        tally["Ctrl-Cs and handlers, at each point of an upload"] += 1
    assert at > 50


def test_an_interrupt_while_the_worker_starts(tmp_path, monkeypatch):
    start, gate = threading.Thread.start, Gate()

    def interrupted(thread):
        monkeypatch.undo()
        start(thread)
        raise KeyboardInterrupt

    manager = ckpt.CheckpointManager(tmp_path)
    monkeypatch.setattr(threading.Thread, "start", interrupted)
    with pytest.raises(KeyboardInterrupt):
        manager.save_async(OLD, tensors(OLD))
    last = manager.save_async(NEW, tensors(NEW), progress=gate)
    threading.Timer(0.05, gate.open).start()
    manager.wait()
    assert last.done() and manager.steps == [NEW]


@pytest.mark.heavy
def test_a_background_save_imports_nothing_and_is_not_a_childs_to_wait_for(tmp_path):
    """A child that is forked in the middle of an import would wait for ever for that module."""
    script = """
        import os, sys, threading, numpy as np, ckpt

        class Watcher:
            def find_spec(name, *others):
                if threading.current_thread() is not threading.main_thread():
                    print(name)

        sys.meta_path.insert(0, Watcher)
        values = {"w": np.ones(1 << 20), "v": ckpt.Variable(1.0)}
        ckpt.CheckpointManager(sys.argv[1], 1).save_async(1, values, metrics={"loss": 1}).result()
        for name in 2 * ["m", "m.safetensors", "m.npz", "m.h5", "m.pt"]:
            ckpt.save_async(f"{sys.argv[1]}/{name}", values).result()
        go = threading.Event()
        saving = ckpt.save_async(sys.argv[1] + "/m", values, progress=lambda *_: go.wait())
        if os.fork() == 0:
            try:
                saving.result(20)
            except ckpt.FailedPreconditionError:
                print("refused")
            sys.exit()
        os.wait()
        go.set()
    """
    assert python(script, tmp_path).stdout == "refused\n"
