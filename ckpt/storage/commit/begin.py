"""Replacing a checkpoint so that a reader finds wholly the old one or wholly the new.

New shards take names that are not in use. Then one file, the manifest, is swapped, and that is
the commit. Last, what the old manifest named is deleted. No file that the live manifest names is
ever altered. A format takes part through a `Layout` and a `Manifest`.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ckpt.errors import InvalidArgumentError, PathNotFoundError, PermissionDeniedError
from ckpt.fs.location import NewFile
from ckpt.storage.commit.base import Commit, can_rename, locked
from ckpt.storage.commit.by_claim import ClaimCommit
from ckpt.storage.commit.by_rename import RenameCommit
from ckpt.storage.commit.layout import Layout
from ckpt.storage.commit.single_file import new_file
from ckpt.storage.options import SaveOptions


def begin_commit(layout: Layout, options: SaveOptions, num_shards: int | None = None) -> Commit:
    """`num_shards` is the most that the caller will add, if it knows."""
    if can_rename(layout.folder):
        return RenameCommit(layout, options)
    return ClaimCommit(layout, options, num_shards)


@contextmanager
def commit_single(
    layout: Layout, options: SaveOptions, size_hint: int | None = None
) -> Iterator[NewFile]:
    """Write the layout's single file, and then delete the manifest and shards that it hides."""
    assert layout.single is not None
    with new_file(layout.single, options, size_hint) as file:
        yield file
    # The folder may forbid listing or deleting, and the manifest's name may be too long to exist.
    with suppress(PermissionDeniedError, InvalidArgumentError), locked(layout.folder) as alone:
        with suppress(PathNotFoundError):  # a private checkpoint stays private
            layout.manifest.copy_permissions(layout.single)
        hidden = layout.delete_hidden_manifest(durable=options.durable)
        if (listing := layout.listing()) or hidden:
            layout.delete_unused(layout.live(), listing, hidden, alone=alone, sync=options.durable)
