"""Many small tensors from an npz file that NumPy wrote, beside NumPy itself."""

from functools import partial

from benchmarks import peers, workloads
from benchmarks.harness import OURS, Race, Target


def _load(folder):
    peers.import_ckpt()
    import ckpt.formats.npz.reader

    return lambda: ckpt.load(folder / "m.npz")


def npz(folder, options):
    peers.save_npz(folder, workloads.many(20_000))()
    contenders = {OURS: partial(_load, folder), "NumPy": partial(peers.load_npz, folder)}
    yield Race("Load 20,000 tensors of 1 KB from npz", contenders, [Target(["NumPy"], 1 / 2)])
