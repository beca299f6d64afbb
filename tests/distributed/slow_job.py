"""One of three ranks whose job has a short timeout. Each waits for another that is slow or gone."""

import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ckpt
from ckpt.distributed.torch import restore, save, save_async
from tests.distributed.launching import join

TIMEOUT = 2


def wait_for(*files):
    while not all(file.exists() for file in files):
        time.sleep(0.02)


def slow_on(rank):
    delays = [TIMEOUT + 0.5] * (dist.get_rank() == rank)
    return lambda *_: delays and time.sleep(delays.pop())


def hasty_group():
    dist.barrier()
    return dist.new_group(timeout=timedelta(seconds=TIMEOUT))


def main(folder):
    join()
    rank, group = dist.get_rank(), hasty_group()
    state = {"own": ckpt.distributed.PerRank(torch.full((4,), rank))}
    save(folder / "blocking", state, group, progress=slow_on(1))
    save_async(folder / "behind", state, group).result()
    state["own"].value.fill_(-1)
    restore(folder / "blocking", state, group, progress=slow_on(2))
    assert state["own"].value.tolist() == [rank] * 4
    dist.barrier(group)

    if rank != 1:  # which never calls
        with pytest.raises(ckpt.UnavailableError, match="did not call in time"):
            save(folder / "partial", state, group)
    dist.barrier()

    with pytest.raises(ckpt.UnavailableError, match="a rank died"):
        save(folder / "blocking", state, progress=lambda *_: rank == 2 and os._exit(0))
    (folder / f"heard-{rank}").touch()
    wait_for(folder / "heard-0", folder / "heard-1")  # so that no rank learns from another's exit


if __name__ == "__main__":
    main(Path(sys.argv[1]))
