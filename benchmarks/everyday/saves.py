"""Everyday saves, without fsync: large, of many tensors, of a training run, and of 1 MB."""

import os
from functools import cache, partial

import numpy as np

import ckpt
from benchmarks import peers, workloads
from benchmarks.harness import OURS, WITH_CRC, Race, Target
from benchmarks.races import empty, fed
from ckpt.core.crc32c import crc32c
from ckpt.threads import for_each

_SAFETENSORS = "safetensors", peers.save_safetensors


def _race(title, folder, make, savers, most, extra=None):
    """`savers` has ckpt's way, then the one to beat. The race's process makes the state."""
    targets = [Target([list(savers)[1]], most, extra)]
    return Race(title, fed(savers, make, folder), targets, partial(empty, folder))


@cache
def _layers():
    """500 MB in 120 equal matrices."""
    random = np.random.default_rng(0)
    return {f"layer{n}.weight": random.random((1024, 1017), np.float32) for n in range(120)}


@cache
def _gpt2():
    return workloads.gpt2()


@cache
def _many(count):
    return workloads.many(count)


@cache
def _ungrouped():
    return {name.replace("/", "."): array for name, array in _many(10_000).items()}


def _save_raw(folder, tensors):
    """The least that it takes: a file for each core, a copy, its CRC, and no index."""
    step, arrays = 2 << 20, [array.data.cast("B") for array in tensors.values()]
    parts = [data[at : at + step] for data in arrays for at in range(0, len(data), step)]

    def write(number):
        mine, buffer = parts[number :: peers.CORES], np.empty(step, np.uint8)
        with open(folder / f"raw{number}", "wb", buffering=0) as file:
            os.posix_fallocate(file.fileno(), 0, sum(map(len, mine)))
            for part in mine:
                (copy := buffer[: len(part)])[:] = part
                crc32c(copy.data)
                file.write(copy)

    return partial(for_each, write, range(peers.CORES), peers.CORES)


def save_bundles(folder, options):
    savers = {OURS: peers.save_ckpt, "safetensors": peers.save_safetensors, WITH_CRC: _save_raw}
    yield _race("Save a large bundle of equal layers", folder, _layers, savers, 1 / 1.5)
    yield _race("Save a large bundle of GPT-2 small", folder, _gpt2, savers, 1 / 1.5)
    savers = {OURS: peers.save_ckpt, "TensorFlow SaveV2": peers.save_tensorflow}
    title = "Save 50,000 small tensors as a bundle"
    yield _race(title, folder, partial(_many, 50_000), savers, 1 / 1.5)


def save_hdf5(folder, options):
    savers = {OURS: peers.save_hdf5_with_ckpt, "h5py": peers.save_h5py}
    summed = {"h5py with checksums": partial(peers.save_h5py, fletcher32=True)}
    yield _race("Save HDF5, large", folder, _layers, savers | summed, 1)
    yield _race("Save HDF5, 10,000 small tensors", folder, partial(_many, 10_000), savers, 1)
    yield _race("Save HDF5, 10,000 small tensors in one group", folder, _ungrouped, savers, 1)


@cache
def _training(layers, width):
    """A model with two parameters to a layer, and AdamW after one step."""
    import torch

    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers)))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(width)).sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def _save_step(folder, state):
    """A run's second step, since the first also sets the folder up."""
    manager = ckpt.CheckpointManager(folder / "run", durable=False)
    manager.save(0, state)
    return partial(manager.save, 1, state)


def _save_with_torch(folder, state):
    import torch

    return lambda: torch.save({n: each.state_dict() for n, each in state.items()}, folder / "m.pt")


def save_steps(folder, options):
    savers = {OURS: _save_step, "torch.save": _save_with_torch}
    title = "manager.save of 3,000 parameters with AdamW"
    yield _race(title, folder, partial(_training, 1500, 32), savers, 1 / 2)


@cache
def _megabyte():
    return workloads.many(16, 1 << 14)


def _save_as(name, folder, tensors):
    return partial(ckpt.save, folder / name, tensors, durable=False)


def _save_behind(folder, tensors):
    return lambda: ckpt.save_async(folder / "m", tensors, durable=False).result()


def save_small(folder, options):
    small_model = partial(_training, 8, 104)
    for call, make, ours, (name, other) in [
        ("save as a bundle", _megabyte, peers.save_ckpt, _SAFETENSORS),
        ("save as safetensors", _megabyte, partial(_save_as, "m.safetensors"), _SAFETENSORS),
        ("save_async, to its end", _megabyte, _save_behind, _SAFETENSORS),
        ("manager.save", small_model, _save_step, ("torch.save", _save_with_torch)),
    ]:
        yield _race(f"1 MB: {call}", folder, make, {OURS: ours, name: other}, 1, extra=0.002)


BENCHMARKS = {
    "save_bundles": save_bundles,
    "save_hdf5": save_hdf5,
    "save_steps": save_steps,
    "save_small": save_small,
}
