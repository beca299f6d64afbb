"""List and convert large PyTorch, DCP and Orbax files: `python -m benchmarks.foreign_memory`.

Each library writes its own, which takes it as much memory again as the file. Linux only.
"""

import argparse
import os
import sys
import tempfile
import warnings
from multiprocessing import get_context
from pathlib import Path

import ckpt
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
    """Print the figures, and return whether they are within the limits."""
    path, out = folder / name, folder / "out.safetensors"
    with get_context("spawn").Pool(1) as pool:
        pool.apply(_write, (name, path, size))
    _, listed = run(["inspect", str(path)])
    listed -= run(["inspect", "--help"])[1]
    peak, _ = run(["convert", str(path), str(out)])
    is_same = ckpt.diff(out, _noise(size)).equal
    print(f"{name:<8}{listed / 1e6:>12.1f}{peak / 1e6:>17.0f}{is_same!s:>13}", flush=True)
    return is_same and peak / 1e6 < MOST_MEGABYTES and listed < MOST_LISTED_BYTES


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"any of: {', '.join(WRITERS)}")
    parser.add_argument("--gigabytes", type=float, default=5)
    parser.add_argument("--folder", help="where to put the files")
    arguments, over = parser.parse_args(), []
    print(f"{'':<8}{'MB to list':>12}{'peak MB, convert':>17}{'same values':>13}")
    for name in arguments.names or WRITERS:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            over += [] if measure(name, Path(folder), arguments.gigabytes * 1e9) else [name]
    sys.exit(f"over the limits: {', '.join(over)}" if over else 0)


if __name__ == "__main__":
    main()
