"""Writing DCP, Orbax and Flax, beside each format's own library. Nothing is synced to the disk."""

import os
import shutil
import warnings
from functools import partial

from benchmarks import workloads
from benchmarks.harness import OURS, Race, Target


def _ours(format, path, tensors):
    import ckpt

    ckpt.save(path.with_name("first"), {"w": 1}, format=format, durable=False)  # for its imports
    return partial(ckpt.save, path, tensors, format=format, durable=False)


def _dcp(path, tensors):
    import torch
    import torch.distributed.checkpoint as dcp

    warnings.filterwarnings("ignore", ".*single process")
    state = {key: torch.from_numpy(array) for key, array in tensors.items()}
    return partial(dcp.save, state, storage_writer=dcp.FileSystemWriter(path, sync_files=False))


def _orbax(path, tensors):
    import orbax.checkpoint as ocp

    return partial(ocp.PyTreeCheckpointer().save, path, tensors)


def _flax(path, tensors):
    from flax.serialization import to_bytes

    return lambda: path.write_bytes(to_bytes(tensors))


def _prepare(write, path, workload):
    os.environ["JAX_PLATFORMS"] = "cpu"
    path.parent.mkdir()
    return write(path, {key.replace("/", "_"): array for key, array in workload().items()})


def exports(folder, options):
    path, count = folder / "out/step", max(1, round(5000 * options.scale))
    loads = {"GPT-2": workloads.gpt2, f"{count:,} small tensors": partial(workloads.many, count)}
    clear = partial(shutil.rmtree, path.parent, ignore_errors=True)
    for format, theirs in {"dcp": _dcp, "orbax": _orbax, "flax": _flax}.items():
        for title, workload in loads.items():
            writers = {OURS: partial(_ours, format), format: theirs}
            contenders = {n: partial(_prepare, each, path, workload) for n, each in writers.items()}
            yield Race(f"Save {title} as {format}", contenders, [Target([format], 1 / 2)], clear)
