"""How long `save_async` holds up its caller, beside `save` and beside one copy of the arrays."""

import statistics
import time

import numpy as np

import ckpt
from benchmarks.harness import verdict


def seconds(call):
    start = time.perf_counter()
    result = call()
    elapsed = time.perf_counter() - start
    if hasattr(result, "result"):
        result.result()
    return elapsed


def measure(folder, megabytes, tensors, rounds):
    rng = np.random.default_rng(0)
    size = megabytes * 10**6 // 4 // tensors
    arrays = {f"layer{i}/w": rng.random(size, np.float32) for i in range(tensors)}
    variables = {key: ckpt.Variable(array) for key, array in arrays.items()}
    calls = {
        "save": lambda: ckpt.save(f"{folder}/m", variables),
        "variables": lambda: ckpt.save_async(f"{folder}/m", variables),
        "copy": lambda: [array.copy() for array in arrays.values()],
        "arrays": lambda: ckpt.save_async(f"{folder}/m", arrays),
    }
    # Interleaved, so that a slow spell of the machine falls on all alike.
    times = [[seconds(call) for call in calls.values()] for _ in range(rounds)]
    return dict(zip(calls, map(statistics.median, zip(*times, strict=True)), strict=True))


def background(folder, options):
    megabytes = int(500 * options.scale)
    for tensors in (4, 200, 2000):
        took = measure(folder, megabytes, tensors, options.rounds)
        print(f"\n{megabytes} MB in {tensors} tensors, median of {options.rounds}")
        for kind, baseline, most in [("variables", "save", 0.05), ("arrays", "copy", 1.2)]:
            ratio = took[kind] / took[baseline]
            verdict(
                ratio <= most,
                f"{kind} block {took[kind] * 1e3:.1f} ms, {ratio:.3f} times the "
                f"{took[baseline] * 1e3:.1f} ms of a {baseline}, for at most {most}",
            )
