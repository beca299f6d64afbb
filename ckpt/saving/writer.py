"""`Writer`: building a bundle a tensor at a time."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence

from ckpt.core.geometry import Box, fits
from ckpt.core.limits import MAX_SHARDS
from ckpt.core.metadata import checked_metadata
from ckpt.core.source import Chunk, TensorInfo, shape_fault, stream
from ckpt.errors import InvalidArgumentError
from ckpt.formats.bundle.index_builder import Review
from ckpt.formats.bundle.sums import Summing
from ckpt.formats.bundle.writer import BundleWriter
from ckpt.frameworks.in_memory import InMemory
from ckpt.fs.resolving.resolve import PathLike, StorageOptions
from ckpt.saving.destination import Destination
from ckpt.tensorflow.slice_keys import extents_of


class Writer:
    """Streams tensors into a bundle. It commits on a clean exit, and otherwise leaves nothing.

        with ckpt.Writer("model") as writer:
            writer.add("bias", bias)
            writer.add_slice("table", rows, full_shape=(1000, 64), start=(500, 0))

    Values are written during the call. With `partial`, this is one worker's share for `merge`, and
    its slices may leave gaps. On an object store, `num_shards` claims the names of that many
    shards at the start, which spares a writer with `max_shard_size` copying them at the end.
    The other arguments are those of `save`.
    """

    _ended = False
    _review: Review | None = None

    def __init__(
        self,
        prefix: PathLike,
        *,
        partial: bool = False,
        format: str | None = None,
        overwrite: bool = True,
        durable: bool = True,
        max_shard_size: int | str | None = None,
        num_shards: int = 1,
        block_checksums: bool | None = None,
        metadata: Mapping[str, str] | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        if not 1 <= num_shards <= MAX_SHARDS:
            raise InvalidArgumentError(f"num_shards must be at least 1, and at most {MAX_SHARDS}")
        target = Destination.of_bundle(
            prefix,
            storage_options,
            format=format,
            overwrite=overwrite,
            durable=durable,
            max_shard_size=max_shard_size,
            block_checksums=block_checksums,
        )
        self._review = functools.partial(target.admit_written, partial=partial)
        self._writer = BundleWriter(
            target.begin(),
            overwrite=overwrite,
            durable=durable,
            max_shard_size=target.options.max_shard_size,
            planned=[None] * num_shards if num_shards > 1 else None,
            partial=partial,
            summing=Summing.of(target.options),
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
        self._ended = True
        self._writer.commit(self._review)

    def abort(self) -> None:
        """Drop all that was written."""
        self._ended = True
        self._writer.abort()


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
    _, info, chunks = next(stream(InMemory({key: value})))
    return info, chunks
