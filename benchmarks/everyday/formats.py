"""Everyday jobs on other tools' formats, on S3, and through the command."""

import io
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np

import ckpt
from benchmarks import peers, workloads
from benchmarks.harness import OURS, Race, Target

MANY = 10_000
_LISTING = """import safetensors, sys
with safetensors.safe_open(sys.argv[1], "np") as f: [print(k, f.get_slice(k).get_shape()) for k in f.keys()]"""  # noqa: E501


def _as_torch(arrays):
    import torch

    return {key: torch.from_numpy(array) for key, array in arrays.items()}


def _flat():
    return _as_torch(workloads.many(MANY))


def _of_modules():
    """A real state dict: nested names, several shapes and dtypes, and the modules' versions."""
    from torch import nn

    def block(width):
        return nn.Sequential(nn.Conv2d(4, width, 3), nn.BatchNorm2d(width), nn.Linear(width, 8, 0))

    return nn.Sequential(*(block(4 + number % 29) for number in range(MANY // 8))).state_dict()


_STATES = {"10,000 tensors of 1 KB": _flat, "a state dict of 10,000 mixed tensors": _of_modules}


def _save_ours(path, make, **options):
    return partial(ckpt.save, path, make(), durable=False, **options)


def _save_torch(path, make):
    import torch

    return partial(torch.save, make(), path)


def _load_ours(path, **options):
    return partial(ckpt.load, path, **options)


def _load_ztensor(path):
    import ztensor

    def work():
        with ztensor.open(str(path)) as source:
            return {name: np.from_dlpack(tensor).copy() for name, tensor in source.items()}

    return work


def save_many_pt(folder, options):
    path = folder / "m.pt"
    for title, make in _STATES.items():
        contenders = {
            OURS: partial(_save_ours, path, make),
            "torch.save": partial(_save_torch, path, make),
        }
        targets = [Target(["torch.save"], 1 / 1.5)]
        yield Race(f"Save {title} as .pt", contenders, targets, partial(path.unlink, True))


def load_many_zipped(folder, options):
    import torch

    for title, make in _STATES.items():
        state = make()
        torch.save(state, folder / "m.pt")
        np.savez(folder / "m.npz", **{key: tensor.numpy() for key, tensor in state.items()})
        for path in folder / "m.pt", folder / "m.npz":
            contenders = {OURS: partial(_load_ours, path), "ztensor": partial(_load_ztensor, path)}
            yield Race(f"Load {title} from {path.suffix}", contenders, [Target(["ztensor"], 1)])


def _load_from_memory(path, with_torch):
    import torch

    load = partial(torch.load, weights_only=True) if with_torch else ckpt.load
    return partial(load, io.BytesIO(path.read_bytes()))


def load_from_memory(folder, options):
    peers.save_torch(folder, workloads.gpt2())()
    load = partial(_load_from_memory, folder / "m.pt")
    contenders = {OURS: partial(load, False), "torch.load": partial(load, True)}
    yield Race("Load GPT-2 small from a .pt in a BytesIO", contenders, [Target(["torch.load"], 1)])


def _process(folder, *command):
    """The first round writes the bytecode that an installed package has."""
    environment = {**os.environ, "PYTHONPYCACHEPREFIX": str(folder / "bytecode")}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    return partial(subprocess.run, command, env=environment, stdout=subprocess.DEVNULL, check=True)


def inspect_small(folder, options):
    peers.save_safetensors(folder, workloads.many(20, 4096))()
    path, command = folder / "m.safetensors", Path(sys.executable).with_name("ckpt")
    contenders = {
        OURS: partial(_process, folder, command, "inspect", path),
        "safetensors": partial(_process, folder, sys.executable, "-c", _LISTING, path),
    }
    title = "`ckpt inspect` of a small safetensors file, as a process"
    yield Race(title, contenders, [Target(["safetensors"], 1 / 0.7)])


def _store(url, storage):
    from obstore.store import S3Store

    return S3Store.from_url(
        url,
        endpoint=storage["endpoint_url"],
        access_key_id=storage["key"],
        secret_access_key=storage["secret"],
        client_options={"allow_http": True},
    )


def _blob():
    return b"".join(workloads.gpt2().values())


def _put(url, storage):
    return partial(_store(url, storage).put, "blob", _blob())


def _get(url, storage):
    store = _store(url, storage)
    return lambda: store.get("blob").bytes()


def _get_ranges(url, storage):
    store, step = _store(url, storage), 16 << 20
    size = store.head("blob")["size"]
    starts = list(range(0, size, step))
    ends = [min(start + step, size) for start in starts]
    return partial(store.get_ranges, "blob", starts=starts, ends=ends, coalesce=0)


def s3(folder, options):
    """obstore moves the same bytes as one object, with no tensors and no checksums of its own."""
    from tests.servers import minio_server

    with minio_server() as server:
        place, path = (server.url, server.options), f"{server.url}/model"
        save = partial(_save_ours, path, workloads.gpt2, storage_options=server.options)
        contenders = {OURS: save, "obstore": partial(_put, *place)}
        yield Race("Save GPT-2 small to MinIO", contenders, [Target(["obstore"], 1)])
        for prepare in contenders.values():
            prepare()()
        others = {"obstore": partial(_get, *place), "obstore, ranges": partial(_get_ranges, *place)}
        contenders = {OURS: partial(_load_ours, path, storage_options=server.options), **others}
        yield Race("Load GPT-2 small from MinIO", contenders, [Target(list(others), 1)])


BENCHMARKS = {
    "save_many_pt": save_many_pt,
    "load_many_zipped": load_many_zipped,
    "load_from_memory": load_from_memory,
    "inspect_small": inspect_small,
    "s3": s3,
}
