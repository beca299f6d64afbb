"""`save`."""

from __future__ import annotations

from collections.abc import Mapping

from ckpt.api.checkpoint import Checkpoint, as_source
from ckpt.api.incremental import based_on
from ckpt.api.opening import Readable
from ckpt.core.progress import Progress
from ckpt.frameworks.state import is_joint
from ckpt.fs.resolving.resolve import PathLike, StorageOptions
from ckpt.saving.destination import Destination


def save(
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
) -> str:
    """Write a checkpoint, whole or not at all, and return its path.

    `tensors` is an open `Checkpoint`, or nested mappings, lists, tuples and dataclasses of arrays,
    scalars, strings, variables, PyTorch or JAX tensors, pytrees, and objects with a `state_dict`.
    The suffix of `path` chooses the format; without a known one it is a TensorFlow bundle's prefix.
    `durable=False` skips the fsyncs, so the result survives a killed process but maybe not a power
    cut. With `object_graph`, a bundle gets the keys and the graph that `tf.train.Checkpoint` needs
    to restore it into objects.

    With `base`, an earlier bundle on the same disk or object store, what is unchanged since then
    is not written again. The result is still a whole bundle, and outlives its base.

    `block_checksums` let a read of part of a tensor be verified without fetching the rest. A
    bundle's large tensors get them unless it is False, and a safetensors file only if it is True.

    Python's numbers are stored as bool, int64, float64 or complex128, a larger integer as its
    digits, and text as UTF-8. A list of 1,024 or more numbers of one type is one tensor. `metadata`
    maps text to text. `max_shard_size` is bytes, or text such as "2GB". In a bundle a larger tensor
    is cut into slices if TensorFlow can join them again, and else gets a shard to itself.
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
        from ckpt.distributed.jax import save_to

        return save_to(target, tensors, metadata, object_graph, progress)
    return target.write(as_source(tensors, metadata, object_graph), progress)


def needs_all_processes(tensors: object) -> bool:
    return not isinstance(tensors, Checkpoint) and is_joint(tensors)
