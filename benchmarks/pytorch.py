"""Files of `torch.save` and folders of `torch.distributed.checkpoint`, beside their own readers."""

import warnings
from functools import partial
from multiprocessing import get_context

from benchmarks import peers
from benchmarks.harness import OURS, Race, Target

#: How many float32 tensors, their shape, and how much faster a `.pt` is to load.
WORKLOADS = {"500 MB": (50, (1000, 2500), 1.5), "20,000 small tensors": (20_000, (16, 16), 2)}


def _tensors(make, count, shape):
    return {f"layers.{number}.weight": make(shape) for number in range(count)}


def _dcp():
    import torch.distributed.checkpoint as dcp

    warnings.filterwarnings("ignore", ".*single process")
    return dcp


def _save(folder, count, shape):
    import torch

    tensors = _tensors(torch.randn, count, shape)
    folder.mkdir()
    torch.save(tensors, folder / "m.pt")
    _dcp().save(tensors, checkpoint_id=folder / "dcp")


def _ours(path):
    peers.import_ckpt()
    import ckpt.formats.dcp.reader
    import ckpt.formats.torch.reader

    return lambda: ckpt.load(path)


def _torch_load(path):
    import torch

    return partial(torch.load, path, weights_only=True)


def _dcp_load(path, count, shape):
    """It fills tensors that exist. Like ckpt's, they are new memory."""
    import torch

    return partial(_dcp().load, _tensors(torch.empty, count, shape), checkpoint_id=path)


def pytorch(folder, options):
    for title, (count, shape, speedup) in WORKLOADS.items():
        file, dcp = folder / str(count) / "m.pt", folder / str(count) / "dcp"
        with get_context("spawn").Pool(1) as pool:
            pool.apply(_save, (file.parent, count, shape))
        contenders = {OURS: partial(_ours, file), "torch.load": partial(_torch_load, file)}
        yield Race(f"Load {title} from .pt", contenders, [Target(["torch.load"], 1 / speedup)])
        contenders = {OURS: partial(_ours, dcp), "dcp.load": partial(_dcp_load, dcp, count, shape)}
        yield Race(f"Load {title} from DCP", contenders, [Target(["dcp.load"], 1 / 2)])
