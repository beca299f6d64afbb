"""Choosing the way to commit that suits the storage."""

from __future__ import annotations

from ckpt.formats.bundle.claimed import ClaimedCommit
from ckpt.formats.bundle.commit import Commit
from ckpt.formats.bundle.staged import StagedCommit
from ckpt.fs.location import Location


def begin_commit(
    prefix: Location, num_shards: int | None, *, overwrite: bool, durable: bool
) -> Commit:
    """`num_shards` is the most that the caller will add, if it knows."""
    if prefix.fs.capabilities.atomic_rename:
        return StagedCommit(prefix, overwrite, durable)
    return ClaimedCommit(prefix, overwrite, durable, num_shards)
