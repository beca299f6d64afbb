"""`save`."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from ckpt.api.checkpoint import Checkpoint, as_source
from ckpt.api.incremental import based_on
from ckpt.api.load import load_all
from ckpt.api.opening import Readable
from ckpt.core.group import Group
from ckpt.core.metadata import checked_metadata
from ckpt.core.progress import Progress
from ckpt.core.source import Source
from ckpt.frameworks.state import flatten_state, group_for
from ckpt.fs.resolving.resolve import StorageOptions, Writable
from ckpt.saving.destination import Destination
from ckpt.saving.save import Save, refuse_for_ranks

if TYPE_CHECKING:
    from ckpt.saving.ranks import LocalState


def save(
    path: Writable,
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
) -> str:
    """Write a checkpoint, whole or not at all, and return its path.

    `tensors` is an open `Checkpoint`, or nested mappings, lists, tuples and dataclasses of arrays,
    scalars, strings, variables, PyTorch or JAX tensors, pytrees, TensorFlow's and Keras's objects,
    and objects with a `state_dict`.

    The suffix of `path` chooses the format; without a known one it is a TensorFlow bundle's prefix.
    `path` may be a binary file object, for a format of one file that `format` or its name tells. It
    is written from its position on, and left open. A failure can leave it cut short.
    `durable=False` skips the fsyncs, so the result survives a killed process but maybe not a power
    cut. With `object_graph`, a bundle gets the keys and the graph that `tf.train.Checkpoint` needs
    to restore it into objects.

    With `base`, an earlier bundle on the same disk or object store, what is unchanged since then
    is verified and shared, not written again. The result is still a whole bundle, and outlives its
    base. Its files may hold earlier values of its own tensors, but nothing of one that was dropped.

    Block checksums let a read of part of a tensor be verified without fetching the rest. A bundle's
    large tensors and a safetensors file get them unless `block_checksums` is False, which leaves a
    safetensors file with no checksums at all.

    Python's numbers are stored as bool, int64, float64 or complex128, a larger integer as its
    digits, and text as UTF-8. A list of 1,024 or more numbers of one type is one tensor. `metadata`
    maps text to text. `max_shard_size` is bytes, or text such as "2GB". In a bundle a larger tensor
    is cut into slices if TensorFlow can join them again, and else gets a shard to itself.
    Without `max_shard_size`, a bundle of 128 MiB or more gets up to 8 shards, by its size alone.
    """
    return save_by(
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


def save_by(group: Group, path: Writable, tensors: object, **options: Any) -> str:
    return group.together(partial(prepared, group, path, tensors, **options)).write(group)


def group_of(tensors: object) -> Group:
    return Group() if isinstance(tensors, Checkpoint) else group_for(tensors)


def prepared(
    group: Group,
    path: Writable,
    tensors: object,
    *,
    base: Readable | None,
    metadata: Mapping[str, str] | None,
    progress: Progress,
    storage_options: StorageOptions,
    object_graph: bool = False,
    **settings: Any,
) -> Save:
    """What the arguments of `save` mean. `settings` are those of `Destination.of`."""
    target = Destination.of(path, storage_options, object_graph=object_graph, **settings)
    refuse_for_ranks(group, target, object_graph)
    target = based_on(target, base, storage_options)
    return Save(target, values_of(group, tensors, metadata, object_graph), progress)


def values_of(
    group: Group, tensors: object, metadata: Mapping[str, str] | None, object_graph: bool = False
) -> Source | LocalState:
    """This process's share of what is to be saved."""
    if group.size == 1:
        return as_source(tensors, metadata, object_graph, group)
    from ckpt.saving.ranks import LocalState

    if not isinstance(tensors, Checkpoint):
        return LocalState(*flatten_state(tensors, group), checked_metadata(metadata))
    source = as_source(tensors, metadata)
    return LocalState(
        load_all(source, False, False, tied=True), source.about.tree, source.about.metadata
    )
