"""Train a small PyTorch classifier under a `CheckpointManager`.

    python examples/train_classifier.py runs/spirals

Kill it at any moment and run it again: it ends with the same bits as if it had never stopped.
"""

import argparse

import numpy as np
import torch
from torch import nn

import ckpt

CLASSES = 3


def spirals(count, rng):
    labels = rng.integers(CLASSES, size=count)
    radius = rng.random(count)
    angle = 2 * np.pi * labels / CLASSES + 4 * radius + rng.normal(0, 0.15, count)
    points = np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1)
    return torch.from_numpy(points).float(), torch.from_numpy(labels)


def train(directory, steps, save_every):
    torch.manual_seed(0)  # for the first weights, and for dropout
    batches = np.random.default_rng(0)
    test_points, test_labels = spirals(1000, np.random.default_rng(1))
    model = nn.Sequential(
        nn.Linear(2, 64),
        nn.ReLU(),
        nn.Dropout(0.1),
        nn.Linear(64, 64),
        nn.ReLU(),
        nn.Linear(64, CLASSES),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    with ckpt.CheckpointManager(directory, max_to_keep=3, keep_best=1) as manager:
        done = 0
        # A fresh optimizer has no moments to restore into, so the state is loaded as a tree.
        if (saved := manager.load_tree()) is not None:
            done, state = saved[0], ckpt.as_torch(saved[1])
            model.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optimizer"])
            torch.set_rng_state(state["dropout"])
            batches.bit_generator.state = state["batches"]
            print(f"resuming after step {done}", flush=True)

        for step in range(done + 1, steps + 1):
            points, labels = spirals(64, batches)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model.train()(points), labels).backward()
            optimizer.step()
            if step % save_every and step != steps:
                continue
            with torch.no_grad():
                logits = model.eval()(test_points)
            loss = nn.functional.cross_entropy(logits, test_labels)
            accuracy = (logits.argmax(1) == test_labels).float().mean()
            print(f"step {step}: loss {loss:.4f}, accuracy {accuracy:.1%}", flush=True)
            state = {
                "model": model.state_dict(),
                "optimizer": optimizer.state_dict(),
                "dropout": torch.get_rng_state(),
                "batches": batches.bit_generator.state,
            }
            manager.save_async(step, state, metrics={"loss": loss, "accuracy": accuracy})
    print(f"kept steps {manager.steps}; the best is {manager.best}")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", help="a folder or URL for the checkpoints")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--save-every", type=int, default=100)
    train(**vars(parser.parse_args(argv)))


if __name__ == "__main__":
    main()
