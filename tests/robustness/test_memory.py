"""Lack of memory is never taken for damage, which a salvage would leave out."""

import json
import subprocess
import sys

import h5py
import numpy as np
import pytest

import ckpt
from tests.support import assert_same

_SQUEEZE = """
import json, os, resource, sys, ckpt

def outcome(path, spare):
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + spare, used + spare))
    try:
        return [fault.message for fault in ckpt.verify(path).faults] or "intact"
    except (ckpt.ResourceExhaustedError, MemoryError):
        return "no memory"

for path in sys.argv[2:]:
    ckpt.open(path).close()  # for the imports
    for megabytes in range(2, 100, int(sys.argv[1])):
        if not (child := os.fork()):
            print(json.dumps([path, outcome(path, megabytes << 20)]), flush=True)
            os._exit(0)
        os.waitpid(child, 0)
"""


def hdf5_file(path, **dataset):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", **dataset)
    return path


@pytest.mark.heavy
def test_an_intact_file_under_ever_less_memory(tmp_path, long_mode):
    zeros = np.zeros(12 << 20, np.uint8)
    np.savez_compressed(tmp_path / "m.npz", x=zeros)
    paths = [
        hdf5_file(tmp_path / "gzip.h5", data=zeros, chunks=zeros.shape, compression="gzip"),
        hdf5_file(tmp_path / "text.h5", data=np.zeros(12, "S1000000"), compression="gzip"),
        tmp_path / "m.npz",
        ckpt.save(tmp_path / "m", {"x": zeros, "text": zeros.tobytes()}),
    ]
    command = [sys.executable, "-c", _SQUEEZE, "1" if long_mode else "8", *paths]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.stderr == ""
    found = [json.loads(line) for line in done.stdout.splitlines()]
    for path in map(str, paths):
        assert {str(what) for name, what in found if name == path} == {"intact", "no memory"}


@pytest.mark.heavy
def test_many_hdf5_chunks_take_no_memory(tmp_path):
    path = hdf5_file(tmp_path / "m.h5", shape=(100_000,), dtype="f4", chunks=(1,))
    command = [sys.executable, "-c", _SQUEEZE, "97", path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert json.loads(done.stdout.splitlines()[-1]) == [str(path), "intact"]


@pytest.mark.parametrize("index", [np.s_[:], np.s_[3:, 1:-1], np.s_[1::3, ::2], np.s_[::-1, 7]])
def test_a_read_of_many_hdf5_chunks_is_cut_up_rightly(index, tmp_path):
    values = np.arange(90 * 70).reshape(90, 70)
    path = hdf5_file(tmp_path / "m.h5", data=values, chunks=(2, 3), compression="gzip")
    with ckpt.open(path) as opened:
        assert_same(opened.read("x", index), values[index])
