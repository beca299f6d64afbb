"""Timing contenders against each other: interleaved, each run in a process of its own."""

import gc
import multiprocessing
import statistics
import time
from dataclasses import dataclass, field

import numpy as np

OURS, LIMIT, WITH_CRC = "ckpt", "limit", "limit with CRC"


@dataclass
class Target:
    """ckpt's time over the best of some others' must be at most `most`."""

    others: list
    most: float


@dataclass
class Race:
    """`contenders` maps a name to a function that prepares, untimed, and returns what to time.

    Each is pickled to a new interpreter, which imports only what that contender uses.
    """

    title: str
    contenders: dict
    targets: list = field(default_factory=list)
    before_each: object = None
    #: More than a contender takes of new memory, the page cache included.
    megabytes: int = 1200


def run(race, rounds):
    """Each contender's times in seconds. The first round only warms up."""
    times = {name: [] for name in race.contenders}
    names = list(times)
    for number in range(rounds + 1):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            if race.before_each:
                race.before_each()
            times[name].append(_in_child(race.contenders[name], race.megabytes))
    return {name: samples[1:] for name, samples in times.items()}


def _in_child(prepare, megabytes):
    """Not forked: copying the parent's pages on first touch would double the time of a load."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    spawn = multiprocessing.get_context("spawn")
    child = spawn.Process(target=_measure, args=[prepare, megabytes, sender])
    child.start()
    sender.close()
    seconds = receiver.recv()
    child.join()
    return seconds


def _measure(prepare, megabytes, sender):
    work = prepare()
    # A virtual machine's host takes idle memory back, and is slow and erratic in returning it.
    np.ones(megabytes << 20, np.uint8)
    gc.freeze()  # or a large library would pay for the collector's walks over its modules
    start = time.perf_counter()
    result = work()
    sender.send(time.perf_counter() - start)
    del result  # only now: freeing is not part of the work


def report(race, times):
    """Print medians, spread and ratios. Returns the medians."""
    medians = {name: statistics.median(samples) for name, samples in times.items()}
    print(f"\n{race.title}")
    for name, median in medians.items():
        low, high = min(times[name]), max(times[name])
        spread = f"({low * 1e3:.1f} to {high * 1e3:.1f})"
        ratio = median / medians[OURS]
        print(f"  {name:<28}{median * 1e3:9.1f} ms  {spread:<22}{ratio:7.2f} x ckpt's time")
    for target in race.targets:
        best = min(target.others, key=medians.get)
        ratio = medians[OURS] / medians[best]
        if target.most >= 1:
            claim = f"{ratio:.2f} times the time of {best}, for at most {target.most:g}"
        else:
            claim = f"{1 / ratio:.2f} times as fast as {best}, for at least {1 / target.most:g}"
        print(f"  {'met' if ratio <= target.most else 'MISSED'}: {claim}", flush=True)
    return medians
