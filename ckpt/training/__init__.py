"""Checkpoints of a training run: the manager, retention and background saves."""
