"""`save_async`."""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

from ckpt.api.opening import Readable
from ckpt.api.save import group_of, prepared
from ckpt.core.group import Group
from ckpt.core.progress import Progress
from ckpt.fs.resolving.resolve import PathLike, StorageOptions
from ckpt.saving.background import SaveSlot
from ckpt.saving.destination import refuse_file_object


def save_async(
    path: PathLike,
    tensors: object,
    *,
    format: str | None = None,
    overwrite: bool = True,
    durable: bool = True,
    object_graph: bool = False,
    max_shard_size: int | str | None = None,
    base: Readable | None = None,
    block_checksums: bool | None = None,
    metadata: Mapping[str, str] | None = None,
    progress: Progress = False,
    storage_options: StorageOptions = None,
) -> Future[str]:
    """`save` the values as they are now, and return while they are being written.

    Variables cost no copy; other tensors are copied once. An open `Checkpoint` is read during the
    write, so it must stay open. Saves to one path land in call order, and the interpreter's exit
    waits for them. A failure is raised by the future. If nobody asks it, the exit status is 120.

    Bad arguments raise at the call. Each call takes new memory for its copy, so a
    `CheckpointManager`, which reuses a buffer, is quicker. A forked child cannot ask its parent's
    futures.
    """
    return save_async_by(
        group_of(tensors),
        path,
        tensors,
        format=format,
        overwrite=overwrite,
        durable=durable,
        object_graph=object_graph,
        max_shard_size=max_shard_size,
        base=base,
        block_checksums=block_checksums,
        metadata=metadata,
        progress=progress,
        storage_options=storage_options,
    )


def save_async_by(group: Group, path: PathLike, tensors: object, **options: Any) -> Future[str]:
    refuse_file_object(path, "it could be read or closed before a background save ends")
    saving = SaveSlot().start(group, partial(prepared, group, path, tensors, **options), "wait")
    assert saving is not None
    return saving
