"""A checkpoint to and from MinIO, beside plain s3fs."""

import multiprocessing
import os
import time
from contextlib import contextmanager
from functools import partial

import numpy as np
import s3fs

import ckpt
from benchmarks.harness import OURS, Race, Target
from benchmarks.peers import import_ckpt
from tests.fs.proxy import Proxy
from tests.servers import minio_server

MIB = 1 << 20
TENSORS = 64


@contextmanager
def delayed(endpoint, latency):
    """The endpoint, behind a proxy in a process of its own if it is to be slower."""
    if not latency:
        yield endpoint
        return
    proxy = Proxy(endpoint, latency)
    process = multiprocessing.get_context("fork").Process(target=_serve, args=[proxy])
    process.start()
    try:
        yield proxy.url
    finally:
        process.kill()


def _serve(proxy):
    with proxy:
        time.sleep(24 * 3600)


def _data(size):
    return os.urandom(MIB) * (size // MIB)


def _ours(url, options, size=None):
    import_ckpt()
    ckpt.fs.exists(url, storage_options=options)  # sets the client up, as `_plain` does
    if size is None:
        return partial(ckpt.load, f"{url}/model", storage_options=options)
    parts = np.array_split(np.frombuffer(_data(size), np.float32), TENSORS)
    tensors = {f"layer{number}": part for number, part in enumerate(parts)}
    return partial(ckpt.save, f"{url}/model", tensors, storage_options=options)


def _plain(url, options, method, *arguments, size=None, **named):
    client = s3fs.S3FileSystem(**options, config_kwargs={"max_pool_connections": 64})
    client.exists(url)
    return partial(getattr(client, method), *arguments, *([_data(size)] if size else []), **named)


def races(url, options, size, title):
    ours, plain = partial(_ours, url, options), partial(_plain, url, options)
    blob, starts = f"{url}/blob", range(0, size // MIB * MIB, 8 * MIB)
    ranges = [[blob] * len(starts), list(starts), [start + 8 * MIB for start in starts]]
    pipe = partial(plain, "pipe_file", blob, size=size)
    uploads = {"s3fs pipe_file": pipe, "s3fs pipe_file, 8 MiB": partial(pipe, chunksize=8 * MIB)}
    downloads = {
        "s3fs cat_file": partial(plain, "cat_file", blob),
        "s3fs cat_ranges, 8 MiB": partial(plain, "cat_ranges", *ranges, batch_size=16),
    }
    for verb, work, others in [("Save", partial(ours, size), uploads), ("Load", ours, downloads)]:
        yield Race(f"{verb} {title}", {OURS: work, **others}, [Target(list(others), 1.2)])


def remote(folder, options):
    with minio_server() as server:
        for latency in 0, 20:
            with delayed(server.options["endpoint_url"], latency / 1000) as endpoint:
                storage = {**server.options, "endpoint_url": endpoint}
                title = f"{options.scale:g} GB on MinIO, with {latency:g} ms added"
                yield from races(server.url, storage, int(options.scale * 1e9), title)
