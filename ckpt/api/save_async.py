"""`save_async`."""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import Future
from functools import partial

from ckpt.api.checkpoint import as_source
from ckpt.api.incremental import based_on
from ckpt.api.opening import Readable
from ckpt.api.save import needs_all_processes
from ckpt.core.progress import Progress
from ckpt.fs.resolving.resolve import PathLike, StorageOptions
from ckpt.saving.background import BackgroundSave
from ckpt.saving.capture import capture
from ckpt.saving.destination import Destination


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
    waits for them. A failure is raised by the future, and logged in case nobody asks it.

    Bad arguments raise at the call. Each call takes new memory for its copy, so a
    `CheckpointManager`, which reuses a buffer, is quicker. A forked child cannot ask its parent's
    futures.
    """
    target = Destination.of(
        path,
        storage_options,
        format=format,
        overwrite=overwrite,
        durable=durable,
        max_shard_size=max_shard_size,
        object_graph=object_graph,
        block_checksums=block_checksums,
    )
    target = based_on(target, base, storage_options)
    if needs_all_processes(tensors):
        from ckpt.distributed.jax import done, save_to

        return done(save_to(target, tensors, metadata, object_graph, progress))
    source = as_source(tensors, metadata, object_graph=object_graph)
    saving = BackgroundSave(target.location, partial(target.write, capture(source), progress))
    target.submit(saving.run)
    return saving
