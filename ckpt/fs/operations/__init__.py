"""The functions of `ckpt.fs`, which behave alike on every backend."""
