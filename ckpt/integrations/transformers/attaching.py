"""`use_manager`."""

from __future__ import annotations

from typing import Any

from transformers import Trainer, __version__

from ckpt.errors import InvalidArgumentError
from ckpt.fs.resolving.resolve import PathLike
from ckpt.integrations import shared
from ckpt.integrations.transformers.internals import attach, lacking
from ckpt.integrations.transformers.run import ManagedRun
from ckpt.integrations.transformers.settings import refusal
from ckpt.manager.manager import CheckpointManager


def use_manager(trainer: Any, manager: CheckpointManager | PathLike) -> None:
    """Have `trainer.train()` resume from the manager's last sound step, and save through it.

        use_manager(trainer, ckpt.CheckpointManager("run"))
        trainer.train()

    It saves in the background wherever the trainer would save, in steps numbered by
    `state.global_step`. The manager takes on `save_total_limit`, `metric_for_best_model` and
    `greater_is_better`. Under PEFT a step leaves out the frozen base model. `manager` may also be
    just a folder.

    While training runs it takes over SIGTERM: after one to any rank, all save the same step, call
    the program's own handler if it has one, and raise `SystemExit` with the status 143.

    It works for a `Trainer` or a subclass, in one process and under DDP and FSDP2, where every
    rank calls it. Other set-ups are refused.
    """
    if not isinstance(trainer, Trainer):
        raise InvalidArgumentError(f"use_manager takes a transformers.Trainer, not {trainer!r}")
    if names := lacking():
        what = f"transformers {__version__}, whose Trainer has no {names[0]}"
        raise refusal(what, "install 5.27, which it is tested with")
    attach(trainer, run := ManagedRun(trainer, shared.as_manager(manager)), run.epochs)
