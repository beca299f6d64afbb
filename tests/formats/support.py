import itertools
import tracemalloc
from contextlib import contextmanager

import h5py
import pytest

import ckpt
from tests.support import assert_same

SUFFIXES = [".safetensors", ".npz", ".h5", ".pt"]


@contextmanager
def allocating_at_most(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] <= limit
    finally:
        tracemalloc.stop()


def flips(data, bits=range(8)):
    for at, bit in itertools.product(range(len(data)), bits):
        yield data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]


def cuts(data):
    return (data[:size] for size in range(len(data)))


def assert_right_or_refused(file, versions, expected):
    """Each version of the file gives the right tensors or one of ckpt's errors; most, an error."""
    refused = 0
    for data in versions:
        file.write_bytes(data)
        try:
            loaded = ckpt.load(file)
        except ckpt.Error as error:
            assert file.name in str(error)
            refused += 1
        else:
            if expected is not None:
                assert_same(loaded, expected)
    assert refused


def weights_in_order(path):
    """Each layer's weights as Keras takes them from a legacy file: by position, not by name."""
    with h5py.File(path) as file:
        layers = [file[name] for name in file.attrs["layer_names"]]
        weights = [[layer[name][()] for name in layer.attrs["weight_names"]] for layer in layers]
    return [layer for layer in weights if layer]


def refuses(path, kind, message):
    with pytest.raises(kind, match=message):
        ckpt.load(path)
