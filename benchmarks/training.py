"""What checkpoints cost a training loop."""

import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np

import ckpt
from benchmarks.harness import OURS, Race, Target, verdict

TENSORS = 200
COPY = "one warm copy"


def _arrays(size):
    return {f"layer{n}": np.full(size // 4 // TENSORS, n, np.float32) for n in range(TENSORS)}


def _ours(folder, size):
    manager, arrays = ckpt.CheckpointManager(tempfile.mkdtemp(dir=folder), 1), _arrays(size)
    manager.save_async(0, arrays).result()
    return partial(manager.save_async, 1, arrays)


def _copy(size):
    arrays, copies = _arrays(size), _arrays(size)
    return lambda: list(map(np.copyto, copies.values(), arrays.values()))


def _dcp(folder, size):
    import torch
    import torch.distributed.checkpoint as dcp

    warnings.simplefilter("ignore")  # that there is no process group
    path = tempfile.mkdtemp(dir=folder)
    tensors = {key: torch.from_numpy(array) for key, array in _arrays(size).items()}
    dcp.async_save(tensors, checkpoint_id=f"{path}/0", no_dist=True).result()
    return partial(
        _finishing, partial(dcp.async_save, tensors, checkpoint_id=f"{path}/1", no_dist=True)
    )


def _orbax(folder, size):
    os.environ["JAX_PLATFORMS"] = "cpu"
    import orbax.checkpoint as ocp

    path, arrays = tempfile.mkdtemp(dir=folder), _arrays(size)
    checkpointer = ocp.StandardCheckpointer()
    checkpointer.save(f"{path}/0", arrays)
    checkpointer.wait_until_finished()
    return lambda: (
        checkpointer.save(f"{path}/1", arrays),
        _AtEnd(checkpointer.wait_until_finished),
    )


def _finishing(start):
    return _AtEnd(start().result)


class _AtEnd:
    """The harness drops a result after the clock has stopped. The write may then end in peace."""

    def __init__(self, wait):
        self._wait = wait

    def __del__(self):
        self._wait()


def _empty(folder):
    for child in folder.iterdir():
        shutil.rmtree(child)


def held_up(folder, options):
    megabytes = int(1000 * options.scale)
    size = megabytes * 10**6
    peers = {"dcp.async_save": partial(_dcp, folder, size), "Orbax": partial(_orbax, folder, size)}
    yield Race(
        f"The loop is held up by a background save of {megabytes} MB, after the first",
        {OURS: partial(_ours, folder, size), COPY: partial(_copy, size), **peers},
        [Target([COPY], 1.2), Target(list(peers), 1)],
        before_each=partial(_empty, folder),
        megabytes=megabytes,
    )


def _megabytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def _extra_memory(folder, size):
    manager = ckpt.CheckpointManager(folder, 1, keep_finite=1)
    manager.save_async(0, _arrays(10**6)).result()
    arrays = _arrays(size)
    state, before = {"model": arrays, "tied": arrays}, _megabytes("VmRSS")
    for step, if_busy in enumerate(["wait", "replace", "wait", "replace"], 1):
        manager.save_async(step, state, if_busy=if_busy)
    manager.wait()
    return _megabytes("VmHWM") - before


def memory(folder, options):
    megabytes = int(1000 * options.scale)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        extra = pool.apply(_extra_memory, (folder, megabytes * 10**6))
    print(f"\nExtra memory for four background saves of {megabytes} MB, each tensor tied")
    _verdict(round(extra / megabytes, 2), 1, "copies")


def _grown(folder, count, options):
    """A manager at step `count`. The history is made of links, which is quicker than saving it."""
    manager = ckpt.CheckpointManager(folder, **options)
    manager.save(0, {"w": np.ones(4)}, metrics={"loss": 0})
    files, listed = list(folder.glob("ckpt-0.*")), options["max_to_keep"] or count
    with open(folder / "checkpoint", "a") as state:
        for step in range(1, count):
            for file in files:
                os.link(file, folder / file.name.replace("-0.", f"-{step}."))
            if step >= count - listed:
                state.write(f'all_model_checkpoint_paths: "ckpt-{step}"\n')
                state.write(f"all_model_checkpoint_timestamps: {time.time()}\n")
    return manager


def step_count(folder, options):
    """The mean takes in the first save, and the later ones that list the folder."""
    state, saves = _arrays(10**6), 60 * options.rounds
    for rules in [
        {"max_to_keep": None},
        {"max_to_keep": 3, "keep_every_n_steps": 1},
        {"max_to_keep": 3, "keep_every_n_steps": 2, "keep_best": 2, "keep_finite": 2},
        {"max_to_keep": 5000, "keep_best": 2},
    ]:
        managers = {n: _grown(folder / str(n), n, rules) for n in (100, 10_000)}
        times = {count: [] for count in managers}
        for number in range(saves):
            if number and not number % 20:  # so that the short run stays short
                shutil.rmtree(folder / "100")
                managers[100] = _grown(folder / "100", 100, rules)
            for count, manager in managers.items():
                start = time.perf_counter()
                manager.save(count + number, state, metrics={"loss": 1})
                times[count].append(time.perf_counter() - start)
        _empty(folder)
        few, many = (statistics.mean(samples) * 1e3 for samples in times.values())
        print(f"\nA save of 1 MB with {rules}, mean of {saves}")
        print(f"  {few:.1f} ms at step 100, {many:.1f} ms at step 10,000", end="")
        print(f"; the first after a restart takes {times[10_000][0] * 1e3:.0f} ms")
        _verdict(many / few, 1.5, "times as long")


def _verdict(ratio, most, unit):
    verdict(ratio <= most, f"{ratio:.2f} {unit}, for at most {most:g}")
