"""Building a bundle a tensor at a time: `Writer` and `merge`."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable, Mapping, Sequence

from ckpt.core.geometry import Box, fits
from ckpt.core.metadata import checked_metadata
from ckpt.core.progress import Progress, reporting_totals
from ckpt.core.sizes import parse_size
from ckpt.core.source import Chunk, TensorInfo, shape_fault, stream
from ckpt.errors import InvalidArgumentError
from ckpt.formats.bundle.merge import merge_bundles
from ckpt.formats.bundle.writer import BundleWriter
from ckpt.frameworks.in_memory import InMemory
from ckpt.fs.resolving.resolve import PathLike, StorageOptions, resolve
from ckpt.saving.destination import Destination
from ckpt.saving.save_queue import wait_for
from ckpt.tensorflow.slice_keys import extents_of


class Writer:
    """Streams tensors into a bundle. It commits on a clean exit, and otherwise leaves nothing.

        with ckpt.Writer("model") as writer:
            writer.add("bias", bias)
            writer.add_slice("table", rows, full_shape=(1000, 64), start=(500, 0))

    Values are written during the call. With `partial`, this is one worker's share for `merge`, and
    its slices may leave gaps. On an object store, `num_shards` claims the names of that many
    shards at the start, which spares a writer with `max_shard_size` copying them at the end.
    """

    def __init__(
        self,
        prefix: PathLike,
        *,
        partial: bool = False,
        overwrite: bool = True,
        durable: bool = True,
        max_shard_size: int | str | None = None,
        num_shards: int = 1,
        metadata: Mapping[str, str] | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        if num_shards < 1:
            raise InvalidArgumentError(f"num_shards must be at least 1, not {num_shards}")
        target = Destination.of_bundle(
            prefix, storage_options, overwrite=overwrite, durable=durable
        )
        self._ended, self._prefix = False, target.location
        self._writer = BundleWriter(
            target.begin(),
            overwrite=overwrite,
            durable=durable,
            max_shard_size=None if max_shard_size is None else parse_size(max_shard_size),
            planned=[None] * num_shards if num_shards > 1 else None,
            partial=partial,
            metadata=checked_metadata(metadata),
        )

    def __enter__(self) -> Writer:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        if kind is not None:
            self.abort()
        elif not self._ended:
            self.commit()

    def add(self, key: str, value: object) -> None:
        """Write a whole tensor: anything that `save` takes as a leaf."""
        self._writer.add(key, *_chunks_of(key, value))

    def add_slice(
        self, key: str, value: object, *, full_shape: Sequence[int], start: Sequence[int]
    ) -> None:
        """Write `value` as the slice at `start` of a tensor of `full_shape`."""
        info, chunks = _chunks_of(key, value)
        box, shape = checked_slice(key, info, full_shape, start)
        if info.size or box.shape == shape:
            self._writer.add_slice(key, info, chunks, shape, extents_of(box))
        else:
            self._writer.expect(key, TensorInfo(info.dtype, shape))

    def commit(self) -> None:
        """Publish the bundle, for use without `with`."""
        wait_for(self._prefix)  # a background save that began meanwhile lands first
        self._ended = True
        self._writer.commit()

    def abort(self) -> None:
        """Drop all that was written."""
        self._ended = True
        self._writer.abort()


def merge(
    part_prefixes: Iterable[PathLike],
    prefix: PathLike,
    *,
    overwrite: bool = True,
    durable: bool = True,
    progress: Progress = False,
    storage_options: StorageOptions = None,
) -> str:
    """Join bundles into one, and delete them once it is committed. Returns `prefix`.

    Their slices must fit together without gaps or overlaps. Data files are relinked where the
    storage can, and else copied.
    """
    if isinstance(part_prefixes, str | os.PathLike):
        raise InvalidArgumentError(f"merge takes a list of prefixes, not just {part_prefixes!r}")
    parts = [resolve(part, storage_options) for part in part_prefixes]
    target = Destination.of_bundle(prefix, storage_options, overwrite=overwrite, durable=durable)
    place = target.begin()
    with reporting_totals(progress, "merging") as report:
        merge_bundles(parts, place, overwrite=overwrite, durable=durable, progress=report)
    return target.path


def checked_slice(
    key: str, info: TensorInfo, full_shape: Sequence[int], start: Sequence[int]
) -> tuple[Box, tuple[int, ...]]:
    try:
        shape = tuple(map(operator.index, full_shape))
        box = Box(tuple(map(operator.index, start)), info.shape)
    except TypeError:
        raise InvalidArgumentError(
            f"{key!r}: full_shape and start are tuples of integers"
        ) from None
    if fault := shape_fault(shape, info.dtype):
        raise InvalidArgumentError(f"cannot save {key!r}: {fault}")
    if not fits(box, shape):
        raise InvalidArgumentError(
            f"{key!r}: a slice of shape {box.shape} at {box.start} does not fit in {shape}"
        )
    return box, shape


def _chunks_of(key: str, value: object) -> tuple[TensorInfo, Iterable[Chunk]]:
    ((_, info, chunks),) = stream(InMemory({key: value}))
    return info, chunks
