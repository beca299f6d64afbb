"""The filesystems that ckpt comes with."""
