"""Keras's `fit`, checkpointed through a `CheckpointManager`."""

from ckpt.integrations.keras.callback import ManagerCheckpoint

__all__ = ["ManagerCheckpoint"]
