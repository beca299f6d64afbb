"""Train with Lightning. Kill it at any time, and run it again to carry on.

    python examples/lightning_regression.py FOLDER
    ckpt convert FOLDER model.pt    # for Regression.load_from_checkpoint

It needs lightning and torchdata. The lines for checkpoints are marked.
"""

import argparse

import lightning
import torch
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import ckpt
from ckpt.integrations.lightning import ManagerCheckpoint


class Regression(lightning.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(8, width), nn.Dropout(0.1), nn.Linear(width, 1))

    def training_step(self, inputs):
        loss = (self.net(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save-every", type=int, default=20)
    arguments = parser.parse_args()

    lightning.seed_everything(0)
    loader = StatefulDataLoader(torch.randn(80, 8), 16, shuffle=True)
    manager = ckpt.CheckpointManager(arguments.folder, incremental=True)  # checkpoints
    saving = ManagerCheckpoint(manager, every_n_train_steps=arguments.save_every)  # checkpoints
    trainer = lightning.Trainer(max_steps=arguments.steps, callbacks=[saving], logger=False)
    trainer.fit(Regression(width=32), loader)


if __name__ == "__main__":
    main()
