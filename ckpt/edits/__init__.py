"""Lazy views of a checkpoint: each changes what is read, and nothing that is stored."""
