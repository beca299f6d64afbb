"""Train in a loop of your own with accelerate. Kill it at any time, and run it again to carry on.

    python examples/accelerate_loop.py FOLDER
    accelerate launch --num_processes 2 examples/accelerate_loop.py FOLDER

It needs accelerate. The lines for checkpoints are marked.
"""

import argparse

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import set_seed
from torch import nn

import ckpt
from ckpt.distributed.torch import restore_step, save_step_async


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save-every", type=int, default=20)
    arguments = parser.parse_args()

    # The order of the data then depends on the seed and the epoch alone.
    shuffling = DataLoaderConfiguration(use_seedable_sampler=True, data_seed=0)
    accelerator = Accelerator(cpu=not torch.cuda.is_available(), dataloader_config=shuffling)
    set_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.Dropout(0.1), nn.Linear(32, 1))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    # Without a generator of its own, a loader draws from the global one whenever it starts.
    points = torch.randn(80, 8)
    loader = torch.utils.data.DataLoader(points, 8, shuffle=True, generator=torch.Generator())
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    set_seed(0, device_specific=True)

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}  # checkpoints
    state["rng"] = ckpt.RandomState()  # checkpoints
    with ckpt.CheckpointManager(arguments.folder) as manager:  # checkpoints
        step = restore_step(manager, state) or 0  # checkpoints
        while step < arguments.steps:
            epoch, done = divmod(step, len(loader))
            loader.set_epoch(epoch)
            for inputs in accelerator.skip_first_batches(loader, done):
                accelerator.backward((model(inputs) - inputs.sum(1, keepdim=True)).square().mean())
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
                step += 1
                if step % arguments.save_every == 0:
                    save_step_async(manager, step, state)  # checkpoints
                if step == arguments.steps:
                    break
    accelerator.end_training()


if __name__ == "__main__":
    main()
