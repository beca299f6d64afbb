"""Train a tiny GPT-2 with PyTorch. Kill it at any time, and run it again to carry on.

    python examples/language_model.py FOLDER

It needs torch, torchdata and transformers, and downloads nothing. The lines for checkpoints are
marked.
"""

import argparse

import torch
from torchdata.stateful_dataloader import StatefulDataLoader
from transformers import GPT2Config, GPT2LMHeadModel, set_seed

import ckpt


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save-every", type=int, default=20)
    arguments = parser.parse_args()

    set_seed(0)
    config = GPT2Config(vocab_size=64, n_positions=16, n_embd=32, n_layer=2, n_head=2)
    model = GPT2LMHeadModel(config)  # its embedding and its head are one tensor
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.steps)
    counting = (torch.randint(64, (8 * arguments.steps, 1)) + torch.arange(16)) % 64
    # With a generator of its own, starting the loader again draws nothing from dropout's.
    loader = StatefulDataLoader(counting, 8, shuffle=True, generator=torch.Generator())

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
    state |= {"rng": ckpt.RandomState(), "losses": []}
    with ckpt.CheckpointManager(arguments.folder) as manager:  # checkpoints
        done = manager.restore(state) or 0  # checkpoints
        for step, tokens in enumerate(loader, done + 1):
            loss = model(tokens, labels=tokens).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            state["losses"].append(loss.item())
            if step % arguments.save_every == 0:
                manager.save_async(step, state)  # checkpoints
    print(f"began after step {done}; loss {state['losses'][0]:.3f} to {state['losses'][-1]:.3f}")


if __name__ == "__main__":
    main()
