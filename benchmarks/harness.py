"""Timing contenders against each other: interleaved, in new processes or in one that lives on."""

import gc
import multiprocessing
import random
import statistics
import time
from dataclasses import dataclass, field

import numpy as np

OURS, LIMIT, WITH_CRC = "ckpt", "limit", "limit with CRC"
#: The claims that have not held so far.
missed = []


@dataclass
class Target:
    """ckpt's time over the best of some others' must be at most `most`."""

    others: list
    most: float
    #: In place of that ratio, how many seconds longer ckpt may take.
    extra: float | None = None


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
            times[name].append(_in_child(_measure, race.contenders[name], race.megabytes))
    return {name: samples[1:] for name, samples in times.items()}


def run_long_lived(race, rounds):
    """As `run`, but as a user's program meets them: one process, and memory as it comes."""
    return _in_child(_shuffled_rounds, race, rounds)


def _shuffled_rounds(race, rounds):
    times = {name: [] for name in race.contenders}
    for _ in range(rounds + 1):
        for name in random.sample(list(times), len(times)):
            if race.before_each:
                race.before_each()
            times[name].append(_seconds(race.contenders[name]()))
    return {name: samples[1:] for name, samples in times.items()}


def _in_child(function, *arguments):
    """Not forked: copying the parent's pages on first touch would double the time of a load."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    spawn = multiprocessing.get_context("spawn")
    child = spawn.Process(target=_answer, args=[sender, function, *arguments])
    child.start()
    sender.close()
    answer = receiver.recv()
    child.join()
    return answer


def _answer(sender, function, *arguments):
    sender.send(function(*arguments))


def _measure(prepare, megabytes):
    work = prepare()
    # A virtual machine's host takes idle memory back, and is slow and erratic in returning it.
    np.ones(megabytes << 20, np.uint8)
    gc.freeze()  # or a large library would pay for the collector's walks over its modules
    return _seconds(work)


def _seconds(work):
    start = time.perf_counter()
    result = work()
    seconds = time.perf_counter() - start
    del result  # only now: freeing is not part of the work
    return seconds


def verdict(met, claim):
    print(f"  {'met' if met else 'MISSED'}: {claim}", flush=True)
    if not met:
        missed.append(claim)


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
        if target.extra is not None:
            extra = (medians[OURS] - medians[best]) * 1e3
            claim = f"{extra:+.1f} ms beside {best}, for at most {target.extra * 1e3:g}"
            verdict(extra <= target.extra * 1e3, claim)
            continue
        if target.most >= 1:
            claim = f"{ratio:.2f} times the time of {best}, for at most {target.most:g}"
        else:
            claim = f"{1 / ratio:.2f} times as fast as {best}, for at least {1 / target.most:g}"
        verdict(ratio <= target.most, claim)
    return medians
