"""List and convert large PyTorch, DCP and Orbax files.

Each library writes its own, which takes it as much memory again as the file.
"""

import os
import re
import tempfile
import warnings
from multiprocessing import get_context
from pathlib import Path

import ckpt
from benchmarks.harness import verdict
from benchmarks.memory import MOST_MEGABYTES, Noise, run

#: What a listing may read, most of which is Python's modules.
MOST_LISTED_BYTES = 5e6


def _write_pt(path, arrays):
    import torch

    torch.save({key: torch.from_numpy(array) for key, array in arrays.items()}, path)


def _write_dcp(path, arrays):
    import torch
    import torch.distributed.checkpoint as dcp

    warnings.filterwarnings("ignore", ".*single process")
    dcp.save({key: torch.from_numpy(array) for key, array in arrays.items()}, checkpoint_id=path)


def _write_orbax(path, arrays):
    os.environ["JAX_PLATFORMS"] = "cpu"
    import orbax.checkpoint as ocp

    from fixtures.jax_values import nested

    ocp.PyTreeCheckpointer().save(path, nested(arrays))


WRITERS = {"pt": _write_pt, "dcp": _write_dcp, "orbax": _write_orbax}


def _noise(size):
    return ckpt.Checkpoint(Noise(size, 0))


def _write(name, path, size):
    ckpt.save(seed := path.with_name("seed.safetensors"), _noise(size), durable=False)
    warnings.filterwarnings("ignore", ".*not writable")
    WRITERS[name](path, ckpt.load(seed, mmap=True))
    seed.unlink()


def measure(name, folder, size):
    path, out = folder / name, folder / "out.safetensors"
    with get_context("spawn").Pool(1) as pool:
        pool.apply(_write, (name, path, size))
    _, listed = run(["inspect", str(path)])
    listed -= run(["inspect", "--help"])[1]
    peak, _ = run(["convert", str(path), str(out)])
    is_same = ckpt.diff(out, _noise(size)).equal
    print(f"\n{size / 1e9:g} GB as {name}")
    verdict(listed < MOST_LISTED_BYTES, f"a listing reads {listed / 1e6:.1f} MB")
    verdict(peak / 1e6 < MOST_MEGABYTES, f"a conversion peaks at {peak / 1e6:.0f} MB")
    verdict(is_same, "the conversion has the same values")


def foreign_memory(folder, options):
    for name in filter(re.compile(options.only).search, WRITERS):
        with tempfile.TemporaryDirectory(dir=folder) as inner:
            measure(name, Path(inner), 5e9 * options.scale)
