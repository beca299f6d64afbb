"""An FSDP2 job that saves with ckpt, and one that resumes with DCP alone from its converted step.

`python -m tests.formats.dcp_resuming_ranks FOLDER --init-method URL`
"""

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

import ckpt
from ckpt.core.tree.containers import map_leaves
from ckpt.distributed.torch import save
from tests.distributed.launching import join


class Job:
    def __init__(self, seed):
        torch.manual_seed(seed)
        # The first weight is stored as two chunks, which are not those of the ranks.
        self.model = nn.Sequential(nn.Linear(2101, 2001), nn.Tanh(), nn.Linear(2001, 1))
        fully_shard(self.model, mesh=init_device_mesh("cpu", (2,)))
        last, first = ({"params": self.model[at].parameters()} for at in (2, 0))
        self.optimizer = torch.optim.AdamW([last, first | {"betas": (0.8, 0.9 - seed / 10)}])
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.5 + seed)

    def train(self):
        self.model(torch.full((2, 2101), 0.01 + dist.get_rank())).square().sum().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.schedule.step()

    def state(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "schedule": self.schedule.state_dict()}

    def record(self, path):
        whole = map_leaves(self.state(), lambda v: v.full_tensor() if type(v) is DTensor else v)
        if not dist.get_rank():
            torch.save(whole, path)


def main(folder, _, init_method):
    join(init_method, 2, timedelta(seconds=120))
    folder, job = Path(folder), Job(seed=0)
    job.train()
    save(folder / "step", vars(job))
    job.train()
    job.record(folder / "uninterrupted.pt")
    if not dist.get_rank():
        ckpt.convert(folder / "step", folder / "dcp", format="dcp")
    dist.barrier()

    job = Job(seed=1)
    dcp.load(state := job.state(), checkpoint_id=folder / "dcp")
    model, optimizer = state["model"], state["optimizer"]
    set_state_dict(job.model, job.optimizer, model_state_dict=model, optim_state_dict=optimizer)
    job.schedule.load_state_dict(state["schedule"])
    job.train()
    job.record(folder / "resumed.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
