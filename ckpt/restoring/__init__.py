"""Filling a program's own variables and tensors from a checkpoint."""
