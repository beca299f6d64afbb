"""Peak memory and bytes read of each command, on a checkpoint far larger than it may hold.

One tensor is two fifths of the checkpoint. Each command runs in a process of its own, and Linux's
counters give its peak resident memory and every byte it read, temporary files included. Bytes from
MinIO are counted by a proxy. The folder needs room for five times the size.
"""

import json
import re
import subprocess
import sys
import time
import zipfile
from contextlib import ExitStack

import numpy as np

import ckpt
from benchmarks.harness import verdict
from ckpt.core.dtypes import as_dtype
from ckpt.core.geometry import index_of, shape_of
from ckpt.core.source import Source, SourceInfo, TensorInfo, unobserved
from tests import servers

MOST_MEGABYTES, MOST_READS = 300, 2.1
COLUMNS = 4096
#: Of each row, so that a compressed file really expands.
REPEATS = 8

CHILD = """
import atexit, json, re, sys
from ckpt_cli.main import main

def counter(file, name):
    with open(f"/proc/self/{file}") as lines:
        return int(re.search(name + r":\\s*(\\d+)", lines.read())[1])

def report():
    print(json.dumps([counter("status", "VmHWM") * 1024, counter("io", "rchar")]), file=sys.stderr)

atexit.register(report)
main()
"""


class Noise(Source):
    """A checkpoint that is made as it is read, from one block of random rows."""

    about = SourceInfo("noise", "noise")

    def __init__(self, size, seed):
        rows = int(size / 4 / COLUMNS)
        heights = {"embedding": rows * 2 // 5}
        heights |= {f"layer_{number}/kernel": rows // 100 for number in range(60)}
        float32 = as_dtype("float32")
        self._infos = {key: TensorInfo(float32, (n, COLUMNS)) for key, n in heights.items()}
        self._infos |= {f"layer_{n}/bias": TensorInfo(float32, (1, COLUMNS)) for n in range(60)}
        self._rows = np.random.default_rng(seed).standard_normal((257, COLUMNS), np.float32)

    def infos(self):
        return self._infos

    def fill(self, requests, advance=unobserved):
        for _, region, out in requests:
            rows = self._rows[np.array(region[0]) // REPEATS % len(self._rows)]
            out[...] = rows[index_of((range(shape_of(region)[0]), region[1]))]


def run(words):
    """The peak memory and the bytes read of a command."""
    done = subprocess.run([sys.executable, "-c", CHILD, *words], capture_output=True, text=True)
    *messages, counters = done.stderr.splitlines()
    if done.returncode and (words[0] != "diff" or messages):
        sys.exit(f"ckpt {' '.join(words)} failed:\n{done.stdout}{done.stderr}")
    return json.loads(counters)


def compress(source, path):
    """As `np.savez_compressed` writes it, but in pieces and at the fastest level."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for key in source:
            header = {"descr": "<f4", "fortran_order": False, "shape": source.info(key).shape}
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, header)
                for _, chunk in source.chunks(key):
                    member.write(chunk.data)


class Bench:
    def __init__(self, folder, size, only):
        self.folder, self.size, self.only = folder, size, re.compile(only)
        self.over = []
        self.startup_reads = run(["convert", "--help"])[1]

    def wants(self, *titles):
        return any(map(self.only.search, titles))

    def measure(self, title, command, inputs=1, remote=None):
        """Run a command whose @names are files in the folder, or in the remote one for @@names."""
        words = [self._place(word, remote) for word in command.split()]
        for name, value in remote.options.items() if remote else ():
            words += ["--storage-option", f"{name}={value}"]
        requests = remote.proxy.requests if remote else []
        requests.clear()
        start = time.perf_counter()
        peak, read = run(words)
        seconds = time.perf_counter() - start
        read += sum(request.received for request in requests) - self.startup_reads
        ratio = read / (inputs * self.size)
        over = peak / 1e6 >= MOST_MEGABYTES or ratio > MOST_READS
        self.over += [title] * over
        print(
            f"{title:<44}{peak / 1e6:>8.0f}{ratio:>8.2f}{seconds:>9.1f}{'  OVER' * over}",
            flush=True,
        )

    def _place(self, word, remote):
        if word.startswith("@@"):
            return f"{remote.url}/{word[2:]}"
        return str(self.folder / word[1:]) if word.startswith("@") else word

    def each(self, cases, remote=None):
        """Cases that build on one another: all of them run, or none. Their output is deleted."""
        if self.wants(*(title for title, *_ in cases)):
            for case in cases:
                self.measure(*case, remote=remote)
            for file in self.folder.glob("out*"):
                file.unlink()
            if remote:
                ckpt.fs.delete_tree(remote.url, storage_options=remote.options)


def local_cases(bench):
    bench.each([("verify --finite", "verify @a --finite")])
    bench.each([("inspect --stats", "inspect @a --stats")])
    bench.each([("diff", "diff @a @b", 2)])
    bench.each([("average", "average @a @b -o @out", 2)])
    bench.each([("convert --cast bfloat16", "convert @a @out --cast bfloat16")])
    bench.each([("convert --transpose", "convert @a @out --transpose *=1,0")])
    bench.each([("convert --salvage", "convert @a @out --salvage")])
    bench.each(
        [
            ("convert --partition on axis 1", "convert @a @out --partition *=8:1"),
            ("verify, partitioned", "verify @out"),
            ("convert --unpartition, in place", "convert @out @out --unpartition --force"),
        ]
    )
    for format, name in ("safetensors", "out.safetensors"), ("HDF5", "out.h5"), ("npz", "out.npz"):
        bench.each(
            [
                (f"convert to {format}", f"convert @a @{name}"),
                (f"convert from {format}", f"convert @{name} @out"),
            ]
        )
    if bench.wants("compressed npz"):
        compress(ckpt.open(bench.folder / "a"), bench.folder / "out.npz")
        bench.each(
            [
                ("diff with a compressed npz", "diff @a @out.npz", 2),
                (
                    "convert --transpose from compressed npz",
                    "convert @out.npz @out --transpose *=1,0",
                ),
            ]
        )


def minio_cases(bench, remote):
    groups = [
        [
            ("MinIO: convert to", "convert @a @@a"),
            ("MinIO: verify", "verify @@a"),
            ("MinIO: diff", "diff @@a @b", 2),
            ("MinIO: average", "average @@a @b -o @out", 2),
            (
                "MinIO: convert --cast --transpose",
                "convert @@a @@t --cast float16 --transpose *=1,0",
            ),
        ],
        [
            ("MinIO: convert --partition on axis 1", "convert @a @@p --partition *=8:1"),
            ("MinIO: convert --unpartition", "convert @@p @out --unpartition"),
        ],
        [
            ("MinIO: convert to HDF5", "convert @a @@m.h5"),
            ("MinIO: convert from HDF5", "convert @@m.h5 @out"),
        ],
    ]
    for cases in groups:
        bench.each(cases, remote)


def command_memory(folder, options):
    for seed, name in enumerate("ab"):
        noise = ckpt.Checkpoint(Noise(5e9 * options.scale, seed))
        ckpt.save(folder / name, noise, durable=False)
    size, largest = ckpt.inspect(noise).nbytes, noise.info("embedding").nbytes
    print(f"\n{size / 1e9:.2f} GB, of which {largest / 1e9:.2f} GB in one tensor")
    print(f"{'':<44}{'peak MB':>8}{'reads':>8}{'seconds':>9}")
    bench = Bench(folder, size, options.only)
    local_cases(bench)
    with ExitStack() as stack:
        try:
            minio = stack.enter_context(servers.minio_server())
        except servers.MissingServer as missing:
            print(f"MinIO is left out: {missing}")
        else:
            minio_cases(bench, stack.enter_context(servers.proxied(minio)))
    verdict(not bench.over, f"commands over the limits: {', '.join(bench.over) or 'none'}")
