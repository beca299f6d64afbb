"""Past each limit the refusal is quick and small, and ckpt writes nothing it would refuse."""

import json
import os
import shutil
import struct
import subprocess
import sys

import numpy as np
import pytest

import ckpt
from ckpt.core import limits, parsing
from ckpt.formats.npz import writer as npz_writer
from ckpt.tensorflow import table
from ckpt.tensorflow.slice_keys import slice_key
from ckpt.tensorflow.state_file import MAX_STATE_BYTES
from tests.robustness import forging as f
from tests.robustness.parsers import FOUR, as_array, as_graph, as_nesting, as_shard_list
from tests.support import ROOT, Store, assert_same

SECONDS = 2
MANY = 12_000_000  # fields or values, which would take about 1 GB once parsed
WHOLE = [(0, -1)]


def with_entry(value, key=b"x"):
    return lambda folder: f.bundle(folder, {key: value()})


def with_blocks(count, stored):
    """After a sound header."""

    def make(folder):
        first, block = f.block([(b"", f.header())]) + f.PLAIN, stored()
        blocks = [(b"", first), *((b"x%06d" % number, block) for number in range(count))]
        return f.bundle(folder, f.table_of(blocks))

    return make


def sparse(file, size, head=b"", tail=b""):
    with file.open("wb") as stream:
        stream.write(head)
        stream.seek(size)
        stream.write(tail)
        stream.truncate()
    return file


def huge_index(folder, size, handle_size):
    first = f.sealed(f.block([(b"", f.header())]) + f.PLAIN)
    handles = [(b"", b"\0" + f.varint(len(first) - 5)), (b"x", b"\x40" + f.varint(handle_size))]
    listing = f.block(handles, 1)
    footer = (b"\0\0" + f.varint(size) + f.varint(len(listing))).ljust(40, b"\0") + table.MAGIC
    return sparse(folder / "m.index", size, first, f.sealed(listing + f.PLAIN) + footer)


def zeros_in_snappy(size):
    return f.varint(size) + b"\0\0" + b"\xfe\x01\0" * ((size - 1) // 64) + f.SNAPPY


def tiny_entries(count, interval):
    return f.block([(b"x\0%c%c" % divmod(n, 256), b"") for n in range(count)], interval) + f.PLAIN


def growing_keys(count):
    size = limits.MAX_KEY_BYTES - 8
    first = b"\0" + f.varint(size) + b"\0" + b"a" * size
    rest = b"".join(f.varint(size) + b"\5\0%05d" % number for number in range(count))
    return first + rest + f.u32(0) + f.u32(1) + f.PLAIN


def shared_bytes(dtype):
    def make(folder):
        size = 1 << 24
        entry = f.entry(dtype, [size] if dtype == f.UINT8 else [], size)
        path = f.bundle(folder, {b"%04d" % number: entry for number in range(5000)})
        sparse(folder / f"m{f.DATA}", size)
        return path

    return make


def slices_without_entries(folder):
    parent = f.field(1, f.UINT8) + b"\x3a\0" * 1000
    return f.bundle(folder, {b"%04d" % number: parent for number in range(5000)})


def corners(folder):
    starts = np.random.default_rng(0).integers(0, 100, (4200, 8)).tolist()
    slices = [[(at, 1) for at in start] for start in starts]
    return f.bundle(folder, {b"x": f.entry(f.UINT8, [101] * 8, slices=slices)})


def v1_tensors_without_values(folder):
    count = 1 << 20
    listing = b"".join(f.v1_tensor(b"%03d" % n, f.STRING, [count], [WHOLE]) for n in range(500))
    return f.v1(folder, listing, {slice_key(b"z", WHOLE): bytes(count)})


def with_v1_tensor(rest):
    return lambda folder: f.v1(folder, f.field(1, f.field(1, b"x") + f.field(3, f.UINT8) + rest()))


def with_array(descr, shape, data=b""):
    array = f.npy({"descr": descr, "fortran_order": False, "shape": shape}, data)
    return lambda folder: as_array(folder, array)


def zip_that_claims_too_much(folder):
    array = f.npy({"descr": "u1", "fortran_order": False, "shape": (3 << 30,)})
    data = bytearray(f.zipped({"x.npy": array}, method=8))
    at = data.rindex(b"PK\x01\x02")
    data[at + 24 : at + 28] = f.u32(len(array) + (3 << 30))
    return f.written(folder / "m.npz", data)


def zip_of_many_members(folder):
    size = OVER_HEADER
    end = struct.pack("<4s4HLLH", b"PK\x05\x06", 0, 0, 1, 1, size, 4, 0)
    return sparse(folder / "m.npz", 4 + size, b"PK\x03\x04", end)


def empty_lists():
    return b"[" + b"[]," * MANY + b"[]]"


def deep(depth):
    return b'["list",[' * depth + b"]]" * depth


def tensor(shape):
    return {"x": {"dtype": "U8", "shape": shape, "data_offsets": [0, max(shape[0], 0)]}}


OVER_HEADER = limits.MAX_HEADER_BYTES + 1

#: For each: what writes the file, and words of the refusal.
ABSURD = {
    "rank": (with_entry(lambda: f.entry(f.UINT8, [1] * 33, 1)), "rank of 33"),
    "rank of millions": (
        with_entry(lambda: f.field(1, f.UINT8) + f.field(2, b"\x12\0" * 4_000_000)),
        "rank of 4000000",
    ),
    "rank of a slice": (
        with_entry(lambda: f.field(1, f.UINT8) + f.field(7, b"\x0a\0" * 4_000_000)),
        "rank of 4000000",
    ),
    "fields of an entry": (with_entry(lambda: b"\x3a\0" * MANY), "fields"),
    "fields with padded tags": (with_entry(lambda: b"\xba\0\0" * MANY), "fields"),
    "fields of the header": (with_entry(lambda: f.header() + b"\xc2\x3e\0" * MANY, b""), "fields"),
    "shards": (with_entry(lambda: f.header(limits.MAX_SHARDS + 1), b""), "100000 shards"),
    "shape that overflows": (with_entry(lambda: f.entry(f.FLOAT32, [2**32] * 2)), "too large"),
    "empty shape that overflows": (
        with_entry(lambda: f.entry(f.FLOAT32, [0, 2**62])),
        "too large",
    ),
    "tensor past its file": (with_entry(lambda: f.entry(f.UINT8, [2**40], 2**40)), "is empty"),
    "strings past their file": (with_entry(lambda: f.entry(f.STRING, [2**30], 2**31)), "is empty"),
    "strings past their size": (with_entry(lambda: f.entry(f.STRING, [2**30], 9)), "do not make"),
    "key length": (
        with_entry(lambda: f.entry(f.UINT8, [0]), b"k" * (limits.MAX_KEY_BYTES + 1)),
        "a key is over the limit",
    ),
    "keys that expand": (with_blocks(1, lambda: growing_keys(50_000)), "keys expand"),
    "slices": (
        with_entry(lambda: f.field(1, f.UINT8) + b"\x3a\0" * (limits.MAX_SLICES + 1)),
        "262145 slices",
    ),
    "keys of slices": (
        with_entry(lambda: f.entry(f.UINT8, [1], slices=[WHOLE] * 5000), b"k" * 500_000),
        "slices' keys",
    ),
    "cut axes": (
        with_entry(lambda: f.entry(f.UINT8, [2] * 30, slices=[[(0, 1)] * 30])),
        "more than 8 axes",
    ),
    "slices without entries": (slices_without_entries, "slices that it lacks"),
    "corners": (corners, "inner corners"),
    "entries": (with_blocks(65, lambda: tiny_entries(1 << 16, 16)), "4194304 entries"),
    "entries that are not declared": (
        with_blocks(65, lambda: tiny_entries(1 << 16, 1 << 16)),
        "to a restart point",
    ),
    "entries of a block": (
        with_blocks(1, lambda: b"\0\0\0" * MANY + f.u32(0) + f.u32(1) + f.PLAIN),
        "131072 entries",
    ),
    "blocks": (
        lambda folder: f.bundle(folder, f.with_footer(b"", b"\0\0\0" * MANY + f.u32(0))),
        "131072 entries",
    ),
    "shared bytes": (shared_bytes(f.UINT8), "named again"),
    "shared strings": (shared_bytes(f.STRING), "named again"),
    "size of a block": (lambda folder: huge_index(folder, 2 * OVER_HEADER, OVER_HEADER), "limit"),
    "size of an index": (lambda folder: huge_index(folder, 1 << 32, 0), "536870912 bytes"),
    "Snappy's claim": (with_blocks(1, lambda: f.varint(2**32 - 1) + f.SNAPPY), "cannot reach"),
    "Snappy block": (with_blocks(1, lambda: zeros_in_snappy(OVER_HEADER)), "expands to"),
    "Snappy index": (with_blocks(600, lambda: zeros_in_snappy((1 << 20) + 1)), "decompressed"),
    "nesting": (lambda folder: as_nesting(folder, deep(102)), "over 100 deep"),
    "nesting of thousands": (lambda folder: as_nesting(folder, deep(100_000)), "deep"),
    "values of a nesting": (lambda folder: as_nesting(folder, empty_lists()), "JSON values"),
    "nodes of a graph": (
        lambda folder: as_graph(folder, b"\x0a\0" * (limits.MAX_GRAPH_NODES + 1)),
        "524289 nodes",
    ),
    "fields of a graph": (lambda folder: as_graph(folder, b"\x0a\0" * MANY), "fields"),
    "state file": (
        lambda folder: sparse(folder / "checkpoint", MAX_STATE_BYTES + 1, b"model_checkpoint_path"),
        "over the limit",
    ),
    "V1 rank": (with_v1_tensor(lambda: f.field(2, b"\x12\0" * 4_000_000)), "rank of 4000000"),
    "V1 slices": (with_v1_tensor(lambda: b"\x22\0" * (limits.MAX_SLICES + 1)), "more slices"),
    "V1 keys of slices": (
        lambda folder: f.v1(folder, f.v1_tensor(b"k" * 100_000, f.UINT8, [], [[]] * 1000) * 50),
        "more slices",
    ),
    "V1 fields": (with_v1_tensor(lambda: b"\x22\0" * MANY), "fields"),
    "V1 tensor past its file": (
        lambda folder: f.v1(folder, f.v1_tensor(b"x", f.STRING, [2**30], [WHOLE])),
        "too small",
    ),
    "V1 tensors past their file": (v1_tensors_without_values, "too small"),
    "safetensors rank": (lambda folder: f.safetensors(folder, tensor([1] * 33)), "rank of 33"),
    "safetensors past its file": (
        lambda folder: f.safetensors(folder, tensor([2**40])),
        "cut short",
    ),
    "safetensors header size": (
        lambda folder: sparse(folder / "m.safetensors", 1 << 31, struct.pack("<Qc", 1 << 30, b"{")),
        "over the limit",
    ),
    "safetensors values": (
        lambda folder: f.safetensors(folder, b'{"x":%b}' % empty_lists()),
        "JSON values",
    ),
    "safetensors nesting": (
        lambda folder: f.safetensors(folder, b'{"x":%b}' % deep(100_000)),
        "deep",
    ),
    "shard list size": (
        lambda folder: sparse(as_shard_list(folder, b""), 1 << 31, b'{"weight_map": {'),
        "over the limit",
    ),
    "shard list values": (
        lambda folder: as_shard_list(folder, b'{"weight_map":%b}' % empty_lists()),
        "JSON values",
    ),
    "Keras shard list values": (
        lambda folder: f.written(folder / "m.weights.json", b'{"weight_map":%b}' % empty_lists()),
        "JSON values",
    ),
    "npz rank": (with_array("u1", (1,) * 33, b"1"), "rank of 33"),
    "npz past its member": (with_array("u1", (2**40,), FOUR), "but it has 4"),
    "npz header size": (with_array("u1", (1,) * 30_000), "over the limit"),
    "zip's claim": (zip_that_claims_too_much, "cannot hold"),
    "zip directory": (zip_of_many_members, "over the limit"),
}


@pytest.fixture(scope="module")
def capped():
    # Each thread of a BLAS would reserve address space.
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}
    command = [sys.executable, "-m", "tests.robustness.capped"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=environment, **pipes) as server:

        def attempt(path):
            print(path, file=server.stdin, flush=True)
            return json.loads(server.stdout.readline())

        yield attempt


@pytest.mark.parametrize("name", ABSURD)
@pytest.mark.heavy
def test_the_refusal_is_quick_and_small(tmp_path, capped, name, tally):
    make, words = ABSURD[name]
    refused, message, seconds = capped(make(tmp_path))
    shutil.rmtree(tmp_path)
    assert refused and words in message and str(tmp_path) in message, message
    assert seconds < SECONDS
    tally["parsers: absurd files refused under a memory cap"] += 1
    slowest = "parsers: milliseconds of CPU for the slowest of those refusals"
    tally[slowest] = max(tally[slowest], round(1000 * seconds))


def test_a_graph_whose_paths_multiply_is_read_at_once(tmp_path, capped):
    edges = (f.field(1, f.field(1, n // 2 + 1) + f.field(2, b"%d" % (n % 2))) for n in range(180))
    nodes = [a + b for a, b in zip(edges, edges, strict=True)]
    path = as_graph(tmp_path, b"".join(f.field(1, node) for node in [*nodes, b""]))
    _, message, seconds = capped(path)
    assert (message, seconds < SECONDS) == ("it was read", True)


def test_honest_data_too_large_for_memory_is_ckpts_error(tmp_path, capped):
    size = 22 * (50 << 20)
    block = zeros_in_snappy(size + 1 - (size // 32))
    _, message, _ = capped(f.written(tmp_path / "v1.ckpt", f.table_of([(b"x", block)])))
    assert message.startswith("ResourceExhaustedError")


def test_the_longest_key_and_the_deepest_nesting_round_trip(tmp_path):
    tensors = {"k" * limits.MAX_KEY_BYTES: np.ones([1] * limits.MAX_RANK), "l": np.ones(1)}
    assert_same(ckpt.load(ckpt.save(tmp_path / "m", tensors)), tensors)
    tree = 7
    for _ in range(limits.MAX_NESTING):
        tree = [tree]
    assert ckpt.load_tree(ckpt.save(tmp_path / "m", tree)) == tree


@pytest.mark.parametrize(
    ("module", "limit", "name"),
    [
        (table, "MAX_ENTRIES", "m"),
        (table, "MAX_HEADER_BYTES", "m"),
        (table, "MAX_INDEX_BYTES", "m"),
        (parsing, "MAX_MESSAGE_FIELDS", "m"),
        (parsing, "MAX_JSON_VALUES", "m"),
        (parsing, "MAX_JSON_VALUES", "m.safetensors"),
        (parsing, "MAX_JSON_VALUES", "m.h5"),
        (npz_writer, "MAX_HEADER_BYTES", "m.npz"),
    ],
)
@pytest.mark.parametrize("remote", [False, True])
def test_what_would_be_refused_is_not_saved(tmp_path, monkeypatch, remote, module, limit, name):
    path, old = f"{Store().url if remote else tmp_path}/{name}", {"w": np.ones(2)}
    ckpt.save(path, old)
    names = [f"{number}" for number in range(300)]
    tensors = dict.fromkeys(names, old["w"] if "." in name else 1)
    with monkeypatch.context() as patch, pytest.raises(ckpt.ResourceExhaustedError, match="limit"):
        patch.setattr(module, limit, 200)
        ckpt.save(path, tensors, metadata=dict.fromkeys(names, ""))
    assert_same(ckpt.load(path), old)


def test_a_name_too_long_for_its_slices_is_not_saved(tmp_path):
    key = "k" * limits.MAX_KEY_BYTES
    with pytest.raises(ckpt.Error, match="key of a slice"), ckpt.Writer(tmp_path / "m") as writer:
        for at in 0, 1:
            writer.add_slice(key, np.ones(1), full_shape=(2,), start=(at,))
    assert not list(tmp_path.iterdir())
