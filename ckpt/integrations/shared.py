"""What the trainers' callbacks do alike."""

from __future__ import annotations

import signal

from ckpt.fs.resolving.resolve import PathLike
from ckpt.manager.manager import CheckpointManager
from ckpt.manager.step_store import whole_number
from ckpt.saving.background import IfBusy, SaveSlot

#: The exit status of a process that SIGTERM has ended.
TERMINATED = 128 + signal.SIGTERM


def as_manager(manager: CheckpointManager | PathLike) -> CheckpointManager:
    return manager if isinstance(manager, CheckpointManager) else CheckpointManager(manager)


def intervals(steps: int | None, epochs: int | None) -> tuple[int | None, int | None]:
    """How many steps and how many epochs lie between saves. By default, one epoch does."""
    if steps is None and epochs is None:
        return None, 1
    return (
        None if steps is None else whole_number("every_n_train_steps", steps, 1),
        None if epochs is None else whole_number("every_n_epochs", epochs, 1),
    )


def checked_if_busy(if_busy: IfBusy) -> IfBusy:
    """A slip is refused now, and not an epoch later."""
    SaveSlot().skips(if_busy)
    return if_busy


def call_programs_handler() -> None:
    """After the save that a SIGTERM asked for, and once `Preemption` has let go of the signal."""
    if callable(handler := signal.getsignal(signal.SIGTERM)):
        handler(signal.SIGTERM, None)
