"""Each library's fastest fair way to save, load and list, and the raw limit.

A load ends in memory that is the result's own, so no memory maps. TensorFlow's and PyTorch's
results stay their own tensors, and their inputs are converted before the clock starts. Each
function imports its own library, so that a process pays for no other.
"""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial

import numpy as np

import ckpt
from ckpt.core.crc32c import crc32c

CORES = len(os.sched_getaffinity(0))
_SHARE = 8 << 20


def import_ckpt():
    """It imports on first use."""
    with tempfile.TemporaryDirectory() as folder:
        ckpt.restore(ckpt.save(f"{folder}/m", {}, durable=False), {})


def save_ckpt(folder, tensors, durable=False):
    import_ckpt()
    return lambda: ckpt.save(folder / "m", tensors, durable=durable)


def save_tensorflow(folder, tensors):
    import tensorflow as tf

    names, specs = tf.constant(list(tensors)), tf.constant([""] * len(tensors))
    values = [tf.constant(array) for array in tensors.values()]
    arguments = {"tensor_names": names, "shape_and_slices": specs, "tensors": values}
    return _warmed(tf.raw_ops.SaveV2, folder / "tf", arguments)


def _warmed(op, prefix, arguments):
    """A first call builds the op's kernel, which later calls reuse: spend it on a bad path."""
    import tensorflow as tf

    with suppress(tf.errors.OpError):
        op(prefix=f"{os.devnull}/nowhere", **arguments)
    return lambda: op(prefix=str(prefix), **arguments)


def save_safetensors(folder, tensors):
    import safetensors.numpy

    return lambda: safetensors.numpy.save_file(tensors, folder / "m.safetensors")


def save_hdf5_with_ckpt(folder, tensors):
    with tempfile.TemporaryDirectory() as other:  # the format's code is imported on first use
        ckpt.save(f"{other}/m.h5", {}, durable=False)
    return lambda: ckpt.save(folder / "m.h5", tensors, durable=False)


def save_h5py(folder, tensors, **options):
    import h5py

    def work():
        with h5py.File(folder / "m.h5", "w") as file:
            for name, array in tensors.items():
                file.create_dataset(name, data=array, **options)

    return work


def save_npz(folder, tensors):
    return lambda: np.savez(folder / "m.npz", **tensors)


def save_torch(folder, tensors):
    import torch

    state = {name: torch.from_numpy(array) for name, array in tensors.items()}
    return lambda: torch.save(state, folder / "m.pt")


def save_raw(folder, tensors, durable=False):
    """One writer: the kernel lets only one at a time into a file."""

    def work():
        with open(folder / "raw", "wb", buffering=0) as file:
            os.posix_fallocate(file.fileno(), 0, sum(array.nbytes for array in tensors.values()))
            for array in tensors.values():
                file.write(array)
            if durable:
                os.fsync(file.fileno())

    return work


def load_ckpt(folder):
    import_ckpt()
    return lambda: ckpt.load(folder / "m")


def load_safetensors_with_ckpt(folder):
    with tempfile.TemporaryDirectory() as other:  # the format's code is imported on first use
        ckpt.load(ckpt.save(f"{other}/m.safetensors", {}, durable=False))
    return lambda: ckpt.load(folder / "m.safetensors")


def restore_ckpt(folder, into):
    import_ckpt()
    return lambda: ckpt.restore(folder / "m", into)


def load_restore_v2(folder):
    import tensorflow as tf

    names = list(ckpt.open(folder / "m"))
    arguments = {
        "tensor_names": tf.constant(names),
        "shape_and_slices": tf.constant([""] * len(names)),
        "dtypes": [tf.float32] * len(names),
    }
    return _warmed(tf.raw_ops.RestoreV2, folder / "m", arguments)


def load_tensorflow_reader(folder):
    import tensorflow as tf

    def work():
        reader = tf.train.load_checkpoint(str(folder / "m"))
        return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}

    return work


def load_safetensors(folder, backend="mmap"):
    import safetensors.numpy

    return lambda: safetensors.numpy.load_file(folder / "m.safetensors", backend=backend)


def load_h5py(folder):
    import h5py

    names = list(ckpt.open(folder / "m"))

    def work():
        with h5py.File(folder / "m.h5") as file:
            return {name: file[name][()] for name in names}

    return work


def load_npz(folder):
    return lambda: dict(np.load(folder / "m.npz"))


def load_torch(folder):
    import torch

    return lambda: torch.load(folder / "m.pt", weights_only=True)


def load_raw(folder, shapes, into=None, checksum=False):
    """Positioned reads on all cores, with no index. With `checksum`, the least that CRCs add."""
    shards = [(path, path.stat().st_size) for path in sorted(folder.glob("m.data-*"))]

    def read(descriptor, memory, offset):
        step = 512 << 10 if checksum else len(memory)
        for at in range(0, len(memory), step):
            part = memory[at : at + step]
            assert os.preadv(descriptor, [part], offset + at) == len(part)
            if checksum:
                crc32c(part)

    def work():
        arrays = into.values() if into else [np.empty(shape, np.float32) for shape in shapes]
        shares, offset, size, unopened = [], 0, 0, iter(shards)
        with ExitStack() as opened, ThreadPoolExecutor(CORES) as pool:
            for array in arrays:
                if offset == size:
                    path, size = next(unopened)
                    descriptor, offset = opened.enter_context(open(path)).fileno(), 0
                memory = array.data.cast("B")
                for at in range(0, len(memory), _SHARE):
                    shares.append((descriptor, memory[at:][:_SHARE], offset + at))
                offset += len(memory)
            list(pool.map(lambda share: read(*share), shares))
        return arrays

    return work


def list_ckpt(folder):
    import_ckpt()

    def work():
        with ckpt.open(folder / "m") as checkpoint:
            return [(name, checkpoint.info(name).shape) for name in checkpoint]

    return work


def list_tensorflow(folder):
    import tensorflow as tf

    return partial(tf.train.list_variables, str(folder / "m"))


def list_safetensors(folder):
    import safetensors.numpy

    def work():
        with safetensors.safe_open(folder / "m.safetensors", "np") as file:
            return [(name, file.get_slice(name).get_shape()) for name in file.keys()]  # noqa: SIM118

    return work


SAVERS = {
    "TensorFlow SaveV2": save_tensorflow,
    "safetensors": save_safetensors,
    "h5py": save_h5py,
    "npz": save_npz,
    "torch.save": save_torch,
}
LOADERS = {
    "TensorFlow RestoreV2": load_restore_v2,
    "TensorFlow load_checkpoint": load_tensorflow_reader,
    "safetensors": load_safetensors,
    "safetensors, pread": partial(load_safetensors, backend="pread"),
    "h5py": load_h5py,
    "npz": load_npz,
    "torch.load": load_torch,
}
