"""The races, with their targets. Each function sets up in an empty folder and yields some."""

import os
import shutil
from functools import partial

import ckpt
from benchmarks import peers, workloads
from benchmarks.harness import LIMIT, OURS, WITH_CRC, Race, Target


def _write_all(folder, tensors, names=("safetensors", "h5py", "npz", "torch.save")):
    """TensorFlow reads ckpt's bundle, which is byte for byte its own."""
    peers.save_ckpt(folder, tensors)()
    for name in names:
        peers.SAVERS[name](folder, tensors)()
    os.sync()


def empty(folder):
    shutil.rmtree(folder)
    folder.mkdir()
    os.sync()


def _evict(folder):
    for path in folder.iterdir():
        with open(path) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _bound(functions, *arguments):
    return {name: partial(function, *arguments) for name, function in functions.items()}


def _given(make, function, folder, *arguments):
    """The contender's own process makes the tensors."""
    return function(folder, make(), *arguments)


def fed(functions, make, *arguments):
    return {name: partial(_given, make, each, *arguments) for name, each in functions.items()}


def _restore_raw(folder, into, checksum=False):
    return peers.load_raw(folder, None, into, checksum)


def load(folder, options):
    _write_all(folder, workloads.gpt2())
    raw = partial(peers.load_raw, folder, list(workloads.gpt2_shapes().values()))
    ours = {OURS: partial(peers.load_ckpt, folder), LIMIT: raw}
    ours[WITH_CRC] = partial(raw, checksum=True)
    targets = [Target([LIMIT], 1.15), Target(list(peers.LOADERS), 1 / 2)]
    yield Race("Load GPT-2 small, warm cache", ours | _bound(peers.LOADERS, folder), targets)

    contenders = {OURS: peers.restore_ckpt, LIMIT: _restore_raw}
    contenders[WITH_CRC] = partial(_restore_raw, checksum=True)
    contenders = fed(contenders, workloads.gpt2, folder)
    yield Race(
        "Restore it into existing arrays",
        contenders,
        [Target([LIMIT], 1.2), Target([WITH_CRC], 1.1)],
    )
    yield Race("Load it from a cold cache", ours, [Target([LIMIT], 1.2)], partial(_evict, folder))


def slices(folder, options):
    matrix = workloads.one_matrix()
    contenders = {
        OURS: partial(peers.load_ckpt, folder),
        LIMIT: partial(peers.load_raw, folder, [matrix.shape]),
        WITH_CRC: partial(peers.load_raw, folder, [matrix.shape], checksum=True),
        "TensorFlow RestoreV2": partial(peers.load_restore_v2, folder),
    }
    cases = [("one tensor", 1, 0, 1.25), ("64 slices on axis 0", 64, 0, 1.25)]
    for title, parts, axis, most in [*cases, ("64 slices on axis 1", 64, 1, 2)]:
        ckpt.save(folder / "m", {"x": ckpt.PartitionedVariable(matrix, parts, axis)})
        yield Race(f"Load 498 MB as {title}, warm cache", contenders, [Target([LIMIT], most)])


def save(folder, options):
    ours = {OURS: peers.save_ckpt, LIMIT: peers.save_raw}
    targets = [Target(["TensorFlow SaveV2"], 1 / 2.5), Target(["safetensors"], 1 / 1.3)]
    contenders, clear = fed(ours | peers.SAVERS, workloads.gpt2, folder), partial(empty, folder)
    yield Race("Save GPT-2 small, durable=False", contenders, targets, clear)
    contenders = fed(ours, workloads.gpt2, folder, True)
    yield Race("Save GPT-2 small, durable", contenders, [Target([LIMIT], 1.1)], clear)


def many(folder, options):
    """h5py, npz and PyTorch take several seconds a round here, so they are left out."""
    _write_all(folder, workloads.many(50_000), ["safetensors"])
    rivals = {name: load for name, load in peers.LOADERS.items() if name[:4] in ("Tens", "safe")}
    contenders = _bound({OURS: peers.load_ckpt} | rivals, folder)
    yield Race("Load 50,000 tensors of 1 KB", contenders, [Target(list(rivals), 1 / 1.5)])
    rivals = {"TensorFlow": peers.list_tensorflow, "safetensors": peers.list_safetensors}
    contenders = _bound({OURS: peers.list_ckpt} | rivals, folder)
    yield Race("List their names and shapes", contenders, [Target(list(rivals), 1 / 1.5)])
    rivals = {name: peers.SAVERS[name] for name in ("TensorFlow SaveV2", "safetensors")}
    contenders = fed({OURS: peers.save_ckpt} | rivals, partial(workloads.many, 50_000), folder)
    yield Race("Save them", contenders, [Target(list(rivals), 1)], partial(empty, folder))


def many_safetensors(folder, options):
    _write_all(folder, workloads.many(20_000), ["safetensors"])
    rivals = {name: load for name, load in peers.LOADERS.items() if name.startswith("safetensors")}
    contenders = _bound({OURS: peers.load_safetensors_with_ckpt} | rivals, folder)
    title = "Load 20,000 tensors of 1 KB from safetensors"
    yield Race(title, contenders, [Target(list(rivals), 1 / 1.5)])


def _read_one(folder):
    peers.import_ckpt()
    return lambda: ckpt.open(folder / "m")["block_05000/unit_50/w"]


def million(folder, options):
    _write_all(folder, workloads.many(1_000_000, elements=4), [])
    contenders = _bound({OURS: _read_one, "listing it": peers.list_ckpt}, folder)
    yield Race("Open 1,000,000 keys and read one", contenders, [Target(["listing it"], 1 / 50)])


def _round_trip(folder, make, size):
    save, load = peers.save_ckpt(folder, make(size)), peers.load_ckpt(folder)
    return lambda: (save(), load())


def scaling(folder, options):
    for title, make, size in [
        ("100,000 tensors", workloads.many, 100_000),
        ("20,000 slices", workloads.sliced, 20_000),
        ("1 GB", workloads.flat, 10**9),
    ]:
        contenders = {
            OURS: partial(_round_trip, folder, make, size),
            "a tenth": partial(_round_trip, folder, make, size // 10),
        }
        targets = [Target(["a tenth"], 12)]
        yield Race(f"Save and load {title}", contenders, targets, partial(empty, folder), 2400)
