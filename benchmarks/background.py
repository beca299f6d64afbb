"""How long `save_async` holds up its caller, beside `save` and beside one copy of the arrays.

python benchmarks/background.py [--megabytes 500] [--folder DIR]
"""

import argparse
import statistics
import sys
import tempfile
import time

import numpy as np

import ckpt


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


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, default=500)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--folder", help="where to write; by default the temporary folder")
    args = parser.parse_args()
    missed = False
    for tensors in (4, 200, 2000):
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            took = measure(folder, args.megabytes, tensors, args.rounds)
        print(f"{args.megabytes} MB in {tensors} tensors, median of {args.rounds}")
        for kind, baseline, goal in [("variables", "save", 0.05), ("arrays", "copy", 1.2)]:
            ratio = took[kind] / took[baseline]
            missed |= ratio > goal
            print(
                f"  {kind:9} block {took[kind] * 1e3:6.1f} ms, {baseline} takes "
                f"{took[baseline] * 1e3:6.1f} ms: ratio {ratio:.3f} (goal {goal})"
            )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
