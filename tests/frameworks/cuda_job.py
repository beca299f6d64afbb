"""Run by `test_cuda.py`, for the checks that need a process in which CUDA has not started."""

import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import ckpt
from ckpt.distributed.torch import restore, save
from ckpt.saving.save_queue import wait_for_all
from tests.distributed.launching import join
from tests.distributed.slow_job import TIMEOUT, slow_on


def saving_starts_no_other_gpu(folder):
    """The last GPU is never made current, and the buffer is freed on the save's own thread."""
    last = torch.cuda.device_count() - 1
    state = {"w": torch.rand(1 << 20, device=last), "rng": ckpt.RandomState()}
    ckpt.save_async(folder / "pinned", state).result()
    wait_for_all()
    assert not any(map(torch._C._cuda_hasPrimaryContext, range(last)))

    torch.cuda.set_device(last)
    ckpt.save(folder / "generators", {"rng": ckpt.RandomState()})
    ckpt.save(folder / "next", [torch.rand(5, device="cuda")])


def the_generator_moves_to_the_first_gpu(folder):
    torch.manual_seed(0)  # which waits for CUDA to start
    ckpt.restore(folder / "generators", {"rng": ckpt.RandomState()})
    assert torch.rand(5, device="cuda").tolist() == ckpt.load_tree(folder / "next")[0].tolist()


def a_slow_rank_outlasts_the_timeout_of_nccl(folder):
    """The ranks may share one GPU, since NCCL objects to that only in a collective."""
    rank, os.environ["NCCL_SOCKET_IFNAME"] = int(os.environ["RANK"]), "lo"
    torch.cuda.set_device(rank % torch.cuda.device_count())
    own = torch.full((4,), rank, device="cuda")
    join()
    dist.barrier()
    group = dist.new_group(backend="nccl", timeout=timedelta(seconds=TIMEOUT))
    state = {"own": ckpt.distributed.PerRank(own)}
    save(folder / "slow", state, group, progress=slow_on(1))
    own.fill_(-1)
    restore(folder / "slow", state, group, progress=slow_on(0))
    assert own.tolist() == [rank] * 4
    dist.destroy_process_group()


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
