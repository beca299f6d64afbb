"""What only a whole new process shows: start-up time and peak memory."""

import compileall
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import ckpt_cli

import ckpt
from benchmarks import workloads
from benchmarks.harness import verdict

_STATUS = """
def megabytes(field):
    line = next(line for line in open("/proc/self/status") if line.startswith(field))
    return int(line.split()[1]) * 1024 / 1e6
"""
_PEAK = """
import sys, numpy as np, ckpt
from benchmarks import workloads
path = sys.argv[1]
tensors = {}
before = megabytes("VmRSS")
if sys.argv[2] != "load":
    tensors = {key: np.ones(shape, "f4") for key, shape in workloads.gpt2_shapes().items()}
if sys.argv[2] == "save":
    ckpt.save(path, tensors)
elif sys.argv[2] == "load":
    tensors = ckpt.load(path)
else:
    ckpt.restore(path, tensors)
print(megabytes("VmHWM") - before - sum(array.nbytes for array in tensors.values()) / 1e6)
"""
# A child's own high-water mark: `wait4` would report its parent's, inherited across the fork.
_RUN_MODULE = """
import atexit, runpy, sys
atexit.register(lambda: print(megabytes("VmHWM"), file=sys.stderr))
runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
"""


def _python(program, *arguments):
    command = [sys.executable, "-c", _STATUS + program, *map(os.fspath, arguments)]
    root = Path(__file__).parent.parent
    return subprocess.run(command, cwd=root, capture_output=True, text=True, check=True)


def peak_megabytes(*words):
    """Of a whole `ckpt` command."""
    return float(_python(_RUN_MODULE, "ckpt_cli", *words).stderr.split()[-1])


def memory(folder, options):
    print("\nPeak memory beyond the arrays and NumPy, for GPT-2 small")
    for job in "save", "load", "restore":
        extra = float(_python(_PEAK, folder / "m", job).stdout)
        verdict(extra <= 64, f"{job} {extra:.0f} MB, for at most 64")


def inspect(folder, options):
    path = ckpt.save(folder / "m", workloads.gpt2())
    for package in ckpt, ckpt_cli:  # as pip does, for all but an editable install
        compileall.compile_dir(package.__path__[0], quiet=1)
    commands = {
        "ckpt": ["ckpt_cli", "inspect", path],
        "TensorFlow": ["tensorflow.python.tools.inspect_checkpoint", f"--file_name={path}"],
    }
    samples = {name: [] for name in commands}
    for _ in range(options.rounds):
        for name, command in commands.items():
            start = time.perf_counter()
            peak = float(_python(_RUN_MODULE, *command).stderr.split()[-1])
            samples[name].append((time.perf_counter() - start, peak))
    print("\nInspect GPT-2 small, whole process")
    medians = {
        name: [*map(statistics.median, zip(*runs, strict=True))] for name, runs in samples.items()
    }
    for name, (seconds, peak) in medians.items():
        print(f"  {name:<28}{seconds * 1e3:9.1f} ms {peak:6.0f} MB")
    ratio, peak = medians["TensorFlow"][0] / medians["ckpt"][0], medians["ckpt"][1]
    verdict(ratio >= 15, f"{ratio:.1f} times as fast, for at least 15")
    verdict(peak < 60, f"{peak:.0f} MB, for under 60")
