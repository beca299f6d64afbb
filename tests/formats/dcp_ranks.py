"""The FSDP2 jobs of test_dcp.py: `python -m tests.formats.dcp_ranks FOLDER --init-method URL`.

Three ranks train, save with DCP and train on. Two of them then resume from that folder with ckpt.
"""

import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from ckpt.core.tree.containers import map_leaves
from ckpt.distributed.torch import restore
from tests.distributed.launching import join


class Job:
    def __init__(self, init_method, size, seed):
        join(f"{init_method}-{size}", size, timedelta(seconds=120))
        torch.manual_seed(seed)
        # The last layer has fewer rows than there are ranks.
        self.model = nn.Sequential(nn.Linear(301, 500), nn.Tanh(), nn.Linear(500, 2))
        fully_shard(self.model, mesh=init_device_mesh("cpu", (size,)))
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01 / (1 + seed))
        self.step = 0

    def train(self):
        self.step += 1
        self.model(torch.full((2, 301), self.step / 100)).square().sum().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def state(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "step": self.step}

    def record(self, path):
        whole = map_leaves(self.state(), lambda v: v.full_tensor() if type(v) is DTensor else v)
        if not dist.get_rank():
            torch.save(whole, path)


def main(folder, _, init_method):
    folder, job = Path(folder), Job(init_method, 3, seed=0)
    job.train()
    dcp.save(job.state(), checkpoint_id=folder / "dcp")
    dcp.save(job.state(), checkpoint_id=folder / "by_rank", use_collectives=False)
    job.record(folder / "saved.pt")
    job.train()
    job.record(folder / "uninterrupted.pt")
    dist.barrier()
    dist.destroy_process_group()
    if int(os.environ["RANK"]) < 2:
        job = Job(init_method, 2, seed=1)
        restore(folder / "dcp", state := job.state())
        set_state_dict(
            job.model,
            job.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )
        job.step = state["step"]
        job.record(folder / "restored.pt")
        job.train()
        job.record(folder / "resumed.pt")
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
