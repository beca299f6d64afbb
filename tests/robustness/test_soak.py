"""Real processes that save and read one folder, while signals, kills and outages come at random.

The seed decides what strikes whom and when, but not where the system's scheduler has them then.
A step is kept for good if it is even, so every even step whose save returned must be there.
"""

import faulthandler
import os
import random
import signal
import time
import traceback
import warnings
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

import ckpt
from tests.robustness.scenarios import load, tensors, version_of
from tests.servers import proxied

HANG_SECONDS = 120
#: What a run on an object store may meet, and must survive.
OUTAGES = (ckpt.UnavailableError, ckpt.AbortedError)


@dataclass(frozen=True)
class Run:
    url: str
    options: dict | None
    #: A local folder, for the journal and the sign to stop.
    notes: Path

    def manager(self):
        options = {"max_shard_size": 128, "storage_options": self.options}
        return ckpt.CheckpointManager(self.url, 1, keep_every_n_steps=2, **options)

    def note(self, event, detail=""):
        """With one write, so that no kill or other process can cut a line."""
        descriptor = os.open(self.notes / "journal", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.write(descriptor, f"{event}:{detail!r}\n".encode())
        os.close(descriptor)

    def noted(self, *events):
        lines = (self.notes / "journal").read_text().splitlines()
        return [line.partition(":")[2] for line in lines if line.partition(":")[0] in events]

    @property
    def stopped(self):
        return (self.notes / "stop").exists()

    def attempt(self, job):
        try:
            job()
        except Exception as error:
            expected = self.options and isinstance(error, OUTAGES)
            self.note("outage" if expected else "fault", traceback.format_exc())

    def read(self):
        step, tree = self.manager().load_tree()
        assert version_of(tree) == step
        self.note("read")


def watch_for_a_hang():
    """SIGALRM prints the stack of each thread, and ends the process."""
    signal.alarm(HANG_SECONDS)


def start(run):
    warnings.simplefilter("ignore" if run.options else "error", RuntimeWarning)
    faulthandler.register(signal.SIGALRM, chain=True)


def read_on(run, seed):
    start(run)
    while not run.stopped:
        watch_for_a_hang()
        run.attempt(run.read)
        time.sleep(0.01)


class Trainer:
    def __init__(self, run, seed):
        self._run, self._random, self._manager = run, random.Random(seed), run.manager()
        self._step, self._is_saving = 0, False

    def train(self):
        start(self._run)
        signal.signal(signal.SIGINT, self._on_ctrl_c)
        signal.signal(signal.SIGTERM, self._on_termination)
        self._run.note("ready", os.getpid())
        while not self._run.stopped:
            watch_for_a_hang()
            self._run.attempt(self._save_next)
        self._run.attempt(self._manager.wait)

    def _save_next(self):
        self._step = step = max(self._step, self._manager.latest) + 1
        save = self._random.choice([self._save, self._save_async, self._save_and_fork, self._write])
        try:
            try:
                self._is_saving = True
                save(step)
            finally:
                self._is_saving = False
        except KeyboardInterrupt as interrupt:
            self._run.note("interrupted")
            if save == self._write:  # Python may have skipped the end of that `with` block
                traceback.clear_frames(interrupt.__traceback__)
            self._save(step)
        self._run.note("saved", step)

    def _save(self, step):
        self._manager.save(step, tensors(step), metrics={"loss": step})

    def _save_async(self, step):
        self._manager.save_async(step, tensors(step)).result()

    def _save_and_fork(self, step):
        """The child reads, and then lingers as a data loader would, even if its parent dies."""
        saving = self._manager.save_async(step, tensors(step))
        time.sleep(self._random.random() * 0.01)
        self._is_saving = False
        if not os.fork():
            try:
                watch_for_a_hang()
                self._run.note("forked")
                self._run.attempt(self._run.read)
                self._run.note("child ended")
                time.sleep(1)
            finally:
                os._exit(0)
        saving.result()

    def _write(self, step):
        with self._manager.writing(step) as path:
            ckpt.save(path, tensors(step), storage_options=self._run.options)

    def _on_ctrl_c(self, *_):
        if self._is_saving:
            self._is_saving = False
            raise KeyboardInterrupt

    def _on_termination(self, *_):
        was_saving, self._is_saving = self._is_saving, False
        if was_saving:
            self._run.attempt(self._save_in_a_handler)
        self._is_saving = was_saving

    def _save_in_a_handler(self):
        step, run = self._step + 1, self._run
        if run.options:  # without locks, a second manager is not safe
            ckpt.save(f"{run.url}/last", tensors(step), storage_options=run.options)
        else:
            with suppress(ckpt.FailedPreconditionError):  # it was deleting that very step
                run.manager().save(step, tensors(step))
                run.note("saved", step)
        run.note("handled")


def train(run, seed):
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # no child is waited for
    Trainer(run, seed).train()


def soak(run, processes, trainers, seconds, seed):
    """Goes on for `seconds`, and until every kind of event has come about."""
    chance, kills = random.Random(seed), 0
    wanted = ["saved", "read", "interrupted", "handled", "forked"]

    def spawn(job):
        process = processes.Process(target=job, args=(run, chance.random()))
        process.start()
        return process

    run.manager().save(0, tensors(0))
    run.note("saved", 0)
    team, readers = [spawn(train) for _ in range(trainers)], [spawn(read_on)]
    began = time.monotonic()
    try:
        while (age := time.monotonic() - began) < seconds or not (
            kills and all(map(run.noted, wanted))
        ):
            time.sleep(chance.random() * (1 if run.options else 0.1))
            assert age < seconds + HANG_SECONDS and not run.noted("fault"), run.noted("fault")
            assert all(process.is_alive() for process in team + readers), "a hang or a crash"
            at = chance.randrange(trainers)
            if str(team[at].pid) in run.noted("ready"):
                # A restart is slow, so kills are kept from crowding the saves out.
                weights = [5, 4, len(run.noted("saved")) > 5 * (kills + 1)]
                (number,) = chance.choices([signal.SIGINT, signal.SIGTERM, signal.SIGKILL], weights)
                os.kill(team[at].pid, number)
                if number == signal.SIGKILL:
                    team[at].join()
                    team[at], kills = spawn(train), kills + 1
    finally:
        (run.notes / "stop").touch()
        for process in team + readers:
            process.join(HANG_SECONDS)
            process.kill()
    assert [process.exitcode for process in team + readers] == [0] * (trainers + 1)
    while len(run.noted("child ended")) < len(run.noted("forked")):
        assert time.monotonic() - began < age + 2 * HANG_SECONDS, "a child hangs"
        time.sleep(0.05)
    assert not run.noted("fault")
    return Counter({event: len(run.noted(event)) for event in [*wanted, "outage"]}, killed=kills)


def check_nothing_is_lost(run, place):
    steps = set(run.manager().steps)
    assert {step for step in map(int, run.noted("saved")) if step % 2 == 0} <= steps
    for step in steps:
        assert load(place, f"ckpt-{step}") == step


def count(events, place, tally):
    for event, number in events.items():
        tally[f"soak, {place.kind}: {event}"] += number


@pytest.mark.heavy
def test_three_trainers_on_a_disk(disk, tmp_path, processes, long_mode, tally):
    run = Run(disk.url, None, tmp_path)
    count(soak(run, processes, 3, 120 if long_mode else 4, seed=1), disk, tally)
    check_nothing_is_lost(run, disk)
    run.manager().save(10**6, tensors(10**6))
    assert not [name for name in disk.files() if name.startswith(".") or "pending" in name]


@pytest.mark.heavy
def test_a_trainer_behind_a_faulty_proxy(bucket, tmp_path, processes, long_mode, tally):
    chance, faults = random.Random(2), []

    def strikes(request):
        if struck := not faults or chance.random() < 0.005:
            faults.append(request)
        return struck

    with proxied(bucket.folder) as folder:
        for status, after in [(503, False), (500, True), (None, True)]:
            folder.proxy.fail(status, strikes, after=after)
        run = Run(folder.url, folder.options, tmp_path)
        count(soak(run, processes, 1, 120 if long_mode else 5, seed=2), bucket, tally)
    check_nothing_is_lost(Run(bucket.url, bucket.options, tmp_path), bucket)
    assert faults
    count({"failed requests": len(faults)}, bucket, tally)
