"""Many workers: ranks against torch.distributed.checkpoint, Dask in little memory, the commit."""

import argparse
import logging
import os
import resource
import shutil
import statistics
import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np

import ckpt
from benchmarks.harness import verdict


def timed(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def against_torch(folder, args):
    from tests.distributed.launching import torchrun

    script = "-m", "benchmarks.distributed", "--folder", folder, "--rounds", args.rounds
    run = torchrun(2, *script, "--scale", args.scale, timeout=1800)
    print(run.stdout, run.stderr if run.returncode else "", end="")
    verdict(not run.returncode and "MISSED" not in run.stdout, "all the targets of the ranks")


def as_a_rank(folder, args):
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    from tests.distributed.launching import join

    join(args.init_method)
    rank = dist.get_rank()
    mesh, rows = init_device_mesh("cpu", (2,)), int(625 * args.scale)
    state = {
        f"layer{i}": DTensor.from_local(torch.rand(rows, 2000), mesh, [Shard(0)])
        for i in range(100)
    }
    ours, theirs = folder / "ckpt" / "m", folder / "dcp"

    def saves(durable):
        def their_save():
            dcp.save(state, storage_writer=dcp.FileSystemWriter(theirs, sync_files=durable))

        return lambda: ckpt.distributed.torch.save(ours, state, durable=durable), their_save

    races = {
        "save, no fsync": saves(False),
        "save, with fsync": saves(True),
        "restore": (
            lambda: ckpt.distributed.torch.restore(ours, state),
            lambda: dcp.load(state, checkpoint_id=theirs),
        ),
    }
    for title, calls in races.items():
        times = [], []
        for number in range(args.rounds + 1):  # interleaved; the first round only warms up
            for side in (0, 1) if number % 2 else (1, 0):
                if rank == 0 and title != "restore":
                    shutil.rmtree((ours.parent, theirs)[side], ignore_errors=True)
                    os.sync()
                dist.barrier()
                times[side].append(timed(lambda: (calls[side](), dist.barrier())))  # noqa: B023
        if rank == 0:
            mine, other = (statistics.median(each[1:]) for each in times)
            spread = [f"{min(each[1:]):.2f} to {max(each[1:]):.2f}" for each in times]
            print(f"2 ranks, {rows * 1.6:.0f} MB in 100 tensors: {title}")
            print(f"  ckpt {mine:.3f} s ({spread[0]}), torch {other:.3f} s ({spread[1]})")
            verdict(other / mine >= 1.5, f"{other / mine:.2f} times as fast, for at least 1.5")
    dist.destroy_process_group()


def count_reads(dask_worker):
    from ckpt.fs.location import OpenFile

    dask_worker.ckpt_reads, original = [], OpenFile.read_into

    def counting(file, offset, buffer):
        dask_worker.ckpt_reads.append(count := original(file, offset, buffer))
        return count

    OpenFile.read_into = counting


def take_usage(dask_worker):
    """Fails on a worker that was started again, as after running out of memory."""
    read, dask_worker.ckpt_reads[:] = sum(dask_worker.ckpt_reads), []
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return read, peak * (1 if sys.platform == "darwin" else 1024)


def repartition(folder, args):
    import dask
    from distributed import Client, LocalCluster

    shape, source, target = (int(62_500 * args.scale), 16_000), folder / "whole", folder / "cut"
    row = np.random.default_rng(0).random(shape[1], np.float32)
    ckpt.save(source, {"table": np.broadcast_to(row, shape)}, durable=False)

    def as_array():
        table = ckpt.distributed.dask.open(source)["table"].rechunk((shape[0] // 100, -1))
        ckpt.distributed.dask.save(target, {"table": table}, durable=False)

    def converted():
        executor = client.get_executor(pure=False)
        partition = {"table": (16, 1)}
        ckpt.convert(source, target, partition=partition, durable=False, executor=executor)

    jobs = {
        "Dask array, to 100 row slices": as_array,
        "convert, to 16 column slices": converted,
    }
    dask.config.set({"temporary-directory": str(folder)})
    settings = {"dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    settings |= {"threads_per_worker": 1, "memory_limit": "700MB", "silence_logs": logging.ERROR}
    size = 4 * shape[0] * shape[1]
    with (
        LocalCluster(n_workers=2, host="127.0.0.1", **settings) as cluster,
        Client(cluster) as client,
    ):
        client.run(count_reads)
        for title, job in jobs.items():
            seconds, usage = timed(job), client.run(take_usage).values()
            passes, peak = sum(read for read, _ in usage) / size, max(peak for _, peak in usage)
            print(f"{size / 1e9:.1f} GB stored whole, 2 workers of 700 MB: {title}")
            print(f"  {seconds:.1f} s, the largest worker so far took {peak / 1e6:.0f} MB")
            with ckpt.open(target) as result:
                assert (result.read("table", -1) == row).all()
            verdict(passes <= 2.1, f"read {passes:.2f} times the source, for at most 2.1")
            for file in folder.glob("cut.*"):
                file.unlink()


def written(path, parts, tensors, options=None):
    """A plan whose parts each hold a slice of every tensor, with their receipts."""
    plan, receipts = ckpt.distributed.begin(path, parts, storage_options=options), []
    for number in range(parts):
        with plan.writer(number) as writer:
            for tensor in range(tensors):
                key, row = f"model/layers.{tensor}.weight", np.zeros((1, 4), np.float32)
                writer.add_slice(key, row, full_shape=(parts, 4), start=(number, 0))
        receipts.append(writer.part)
    return plan, receipts


def commit(folder, args):
    times, cpu = {102: [], 1024: []}, {}
    for _ in range(args.rounds):
        for parts, samples in times.items():
            plan, receipts = written(folder / str(parts) / "m", parts, 196)
            start = time.process_time()
            samples.append(timed(partial(plan.commit, receipts)))
            cpu[parts] = time.process_time() - start
            size = (folder / str(parts) / "m.index").stat().st_size
            shutil.rmtree(folder / str(parts))
    small, large = map(statistics.median, times.values())
    print(f"Committing 1,024 parts of 196 slices each, to an index of {size / 1e6:.1f} MB")
    print(f"  {large:.2f} s, and {small:.2f} s for 102 parts")
    print(f"  processor time: {cpu[1024]:.2f} s and {cpu[102]:.2f} s")
    verdict(large / small <= 12, f"{large / small:.1f} times as long, for at most 12")


def requests(folder, args):
    from tests.servers import minio_server, proxied

    with minio_server() as server, proxied(server) as bucket:
        print("Requests to S3, with small parts")
        for parts in 16, 32:
            for title in "first save", "overwrite":
                bucket.proxy.reset()
                plan, receipts = written(f"{bucket.url}/m{parts}", parts, 2, bucket.options)
                before = Counter(request.method for request in bucket.proxy.requests)
                bucket.proxy.reset()
                plan.commit(receipts)
                after = Counter(request.method for request in bucket.proxy.requests)
                print(f"  {parts} parts, {title}: writing {dict(before)}, commit {dict(after)}")


if __name__ == "__main__":  # each rank of `against_torch`
    parser = argparse.ArgumentParser()
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--scale", type=float)
    parser.add_argument("--init-method")
    arguments = parser.parse_args()
    as_a_rank(arguments.folder, arguments)
