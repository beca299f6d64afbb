"""A small Lightning job. Run as a program, it is one rank of the checks under DDP."""

import signal
import sys
from pathlib import Path

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import nn
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import ckpt
from ckpt.integrations.lightning import ManagerCheckpoint
from tests.distributed.launching import join
from tests.support import assert_same

BATCHES = 4


class Net(lightning.LightningModule):
    """Its score is best at step 8. It sends itself SIGTERM in its batch number `signal_in`."""

    def __init__(self, width=5, note=None):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(3, width), nn.Dropout(0.3), nn.Linear(width, 1))
        self.batches, self.signal_in, self.plateau = 0, None, None
        self.register_buffer("seen", torch.zeros(()))

    def training_step(self, inputs):
        self.batches += 1
        self.seen += inputs.sum()
        if self.batches == self.signal_in:
            signal.raise_signal(signal.SIGTERM)
        self.log("loss", loss := (self.net(inputs) - 1).square().mean())
        return loss

    def validation_step(self, inputs):
        self.log("score", float(abs(self.global_step - 8)), batch_size=1)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.1)
        if self.plateau:  # no score is good enough, so each one lowers the rate
            lower = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, 0, 1e9)
            return [optimizer], [{"scheduler": lower, "monitor": "loss"} | self.plateau]
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def trainer(*callbacks, **settings):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(accelerator="cpu", callbacks=list(callbacks), **quiet | settings)


def fit(saving, *, signal_in=None, validates=False, ckpt_path=None, stateful=True, **settings):
    """Starts as a new process would. Gives the model."""
    torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)
    model, data = Net(), torch.randn(2 * BATCHES, 3)
    model.signal_in, model.plateau = signal_in, settings.pop("plateau", None)
    loader = (StatefulDataLoader if stateful else DataLoader)(data, 2, shuffle=True)
    settings = {"max_epochs": 3, "limit_val_batches": int(validates)} | settings
    fitting = trainer(saving, *settings.pop("others", ()), **settings)
    fitting.fit(model, loader, DataLoader(data), ckpt_path=ckpt_path)
    return model


def assert_same_training(folder, other):
    parts = ["state_dict/*", "optimizer_states/*", "lr_schedulers/*", "global_step", "epoch"]
    parts += ["loops/fit_loop/epoch_progress/*", "loops/fit_loop/epoch_loop.state_dict/*"]
    assert_same(ckpt.load(folder, include=parts), ckpt.load(other, include=parts))


def _main(folder):
    join()

    def fit_together(manager, **settings):
        strategy = DDPStrategy(broadcast_buffers=False)
        settings |= {"strategy": strategy, "devices": 2, "use_distributed_sampler": False}
        saving = ManagerCheckpoint(manager, every_n_train_steps=5)
        return fit(saving, plugins=[LightningEnvironment()], **settings)

    unbroken = fit_together(folder / "unbroken")
    with pytest.raises(SIGTERMException):
        fit_together(folder / "broken", signal_in=7 if dist.get_rank() == 1 else None)
    assert ckpt.CheckpointManager(folder / "broken").steps == [5, 7]
    resumed = fit_together(folder / "broken")
    assert resumed.batches == 5 and resumed.seen == unbroken.seen
    assert_same_training(folder / "broken", folder / "unbroken")

    settings = {"validates": True, "val_check_interval": 3, "accumulate_grad_batches": 2}
    best = ckpt.CheckpointManager(folder / "best", None, keep_best=1, best_metric="score")
    whole = fit_together(best, **settings)
    amid = fit_together(folder / "amid", ckpt_path=best.path(3), **settings)
    torch.testing.assert_close(amid.state_dict(), whole.state_dict())

    if dist.get_rank() == 0:
        alone = trainer(ManagerCheckpoint(best), devices=1)
        alone.validate(last := Net(), [0], ckpt_path="last", verbose=False)
        assert last.net[0].weight.equal(whole.net[0].weight)


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
