"""A Lightning `Trainer` that checkpoints through a `CheckpointManager`."""

from ckpt.integrations.lightning.callback import ManagerCheckpoint

__all__ = ["ManagerCheckpoint"]
