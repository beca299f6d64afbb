"""A Hugging Face `Trainer` that checkpoints through a `CheckpointManager`."""

from ckpt.integrations.transformers.attaching import use_manager

__all__ = ["use_manager"]
