"""Train with FSDP2, save from every rank, and resume on any number of ranks.

torchrun --nproc-per-node 4 examples/torch_distributed.py run
torchrun --nproc-per-node 3 examples/torch_distributed.py run --steps 20
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import ckpt


def train(folder, steps):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 50), nn.ReLU(), nn.Linear(50, 1))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    manager = ckpt.CheckpointManager(folder, max_to_keep=2)

    def state():  # this also gives a fresh optimizer its moments, so there is room to restore them
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    restored = state()
    if (done := ckpt.distributed.torch.restore_step(manager, restored)) is not None:
        set_state_dict(
            model,
            optimizer,
            model_state_dict=restored["model"],
            optim_state_dict=restored["optimizer"],
        )

    for step in range((done or 0) + 1, steps + 1):
        inputs = torch.randn(64, 16, generator=torch.Generator().manual_seed(step))
        loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 5 == 0:
            ckpt.distributed.torch.save_step(manager, step, state(), metrics={"loss": loss.item()})
            if dist.get_rank() == 0:
                print(f"step {step}: loss {loss.item():.3f}, kept {manager.steps}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", help="a folder or URL that all ranks can reach")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--init-method", default="env://", help="how the ranks find each other")
    args = parser.parse_args()
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", args.init_method, rank=rank, world_size=size)
    train(args.folder, args.steps)
    dist.destroy_process_group()
