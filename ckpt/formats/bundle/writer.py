"""Writing a tensor bundle."""

from __future__ import annotations

import math
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import count, pairwise

import numpy as np

from ckpt.core.dtypes import Array
from ckpt.core.geometry import Shape, moved, runs, whole
from ckpt.core.limits import MAX_CUT_AXES, MAX_SHARDS
from ckpt.core.source import Chunk, Source, TensorInfo
from ckpt.errors import FailedPreconditionError, InvalidArgumentError
from ckpt.formats.bundle.commit import BundleLayout, NewIndex
from ckpt.formats.bundle.entries import Header
from ckpt.formats.bundle.incremental.inheritance import Inheritance
from ckpt.formats.bundle.index_builder import IndexBuilder, Review
from ckpt.formats.bundle.shard_writer import OpenShard, Output, ShardWriter
from ckpt.formats.bundle.slice_writer import slice_infos, write_slices
from ckpt.formats.bundle.sums import Summing
from ckpt.fs.location import Location
from ckpt.storage.block_sums import SummedCopier
from ckpt.storage.commit.base import Commit
from ckpt.storage.commit.begin import begin_commit
from ckpt.storage.options import SaveOptions
from ckpt.tensorflow.dtype_codes import CODES, TENSORFLOW_JOINS
from ckpt.tensorflow.slice_keys import Extents, extents_of

_SMALL_BYTES = 128 << 10
#: Small tensors are written in one go: at least so many, and at most so much, to stay in the cache.
_LEAST_RUN, _RUN_BYTES = 3, 512 << 10


def unsupported(source: Source) -> dict[str, str]:
    return {
        key: f"the format has no dtype {info.dtype}"
        for key, info in source.infos().items()
        if info.dtype.name not in CODES
    }


def stored_form(info: TensorInfo, max_shard_size: int | None) -> TensorInfo:
    """The slices to write: those asked for, cut to fit a shard if TensorFlow can join them."""
    too_large = max_shard_size is not None and info.nbytes > max_shard_size
    if not info.slices and not too_large:
        return info
    boxes = [box for box in info.slices or [whole(info.shape)] if math.prod(box.shape)]
    if max_shard_size and info.dtype in TENSORFLOW_JOINS and len(info.shape) <= MAX_CUT_AXES:
        if info.nbytes // max_shard_size >= MAX_SHARDS:
            raise InvalidArgumentError(f"max_shard_size gives {MAX_SHARDS} shards or more")
        most = max_shard_size // info.dtype.itemsize
        boxes = [moved(run, box.start) for box in boxes for run in runs(box.shape, most)]
    return replace(info, slices=() if boxes in ([], [whole(info.shape)]) else tuple(boxes))


class BundleWriter:
    """Commits on a clean exit, and otherwise leaves nothing.

    `planned` has one item for each shard to come, its size or None. An object store needs their
    number in advance, or it has to copy the shards to their names at the end. With `partial`,
    slices may leave gaps. `output` takes the files in place of a commit to `prefix`. The shards
    of an `inheritance` come first, and a tensor that has pieces in them is added without those.
    """

    def __init__(
        self,
        prefix: Location,
        *,
        overwrite: bool = True,
        durable: bool = True,
        tidy: bool = True,
        max_shard_size: int | None = None,
        planned: Sequence[int | None] | None = None,
        partial: bool = False,
        summing: Summing | None = None,
        inheritance: Inheritance | None = None,
        metadata: Mapping[str, str] | None = None,
        structure: str | None = None,
        output: Output | None = None,
        copier: SummedCopier | None = None,
    ) -> None:
        if planned is None:
            planned = [] if max_shard_size else [None]
        self._prefix, self._max_shard_size, self._partial = prefix, max_shard_size, partial
        self._expected: dict[str, TensorInfo] = {}
        self._index = IndexBuilder(
            str(prefix), Header(metadata=metadata or {}, structure=structure)
        )
        self._inheritance = inheritance
        self._output: Output = output or _begin(
            prefix, SaveOptions(overwrite, durable, tidy=tidy), len(planned), inheritance
        )
        summing, copier = summing or Summing(), copier or SummedCopier()
        self._shards = ShardWriter(self._output, max_shard_size, planned, summing, copier)
        self._undo = weakref.finalize(self, _undo, self._output, os.getpid())
        self._all_or_nothing = _OnFailure(self._undo)  # half a tensor must never be committed

    def __enter__(self) -> BundleWriter:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        if kind is None:
            self.commit()
        else:
            self.abort()

    def add(self, key: str, info: TensorInfo, chunks: Iterable[Chunk]) -> None:
        """Add a tensor, as `info.slices` if it has any. A refused key leaves the writer usable."""
        self._check_can_add(key, info)
        (stored_key,) = self._index.reserve([key])
        info = stored_form(info, self._max_shard_size)
        if info.slices:
            self._store_slices(key, info, chunks, info, (0,) * len(info.shape))
        else:
            self._store(stored_key, info, chunks)

    def add_many(
        self, keys: Sequence[str], infos: Sequence[TensorInfo], arrays: Sequence[Array]
    ) -> None:
        """`add` for each of some distinct keys, but runs of small tensors go in bulk."""
        self._check_open()
        for at, stop in _runs(infos):
            names, run, values = keys[at:stop], infos[at:stop], arrays[at:stop]
            if len(run) >= _LEAST_RUN:
                stored_keys = self._index.reserve(names)
                with self._all_or_nothing:
                    if (columns := self._shards.write_small(values)) is not None:
                        self._index.add_columns(stored_keys, run, *columns)
                        continue
            for key, info, array in zip(names, run, values, strict=True):
                self.add(key, info, [((0,) * array.ndim, array)])

    def add_slice(
        self,
        key: str,
        info: TensorInfo,
        chunks: Iterable[Chunk],
        full_shape: Shape,
        extents: Extents,
    ) -> None:
        """Add one slice, which `info` describes, of a larger tensor."""
        self._check_can_add(key, info)
        full, info = TensorInfo(info.dtype, full_shape), stored_form(info, self._max_shard_size)
        if info.slices:
            self._store_slices(key, info, chunks, full, tuple(start for start, _ in extents))
        else:
            self._store(self._index.reserve_slice(key, full, tuple(extents)), info, chunks)

    def end_shard(self) -> None:
        """Keep what is added next out of the shards so far."""
        self._shards.end_shard()

    def split(self, sizes: Sequence[int], copiers: Sequence[SummedCopier]) -> list[BundleWriter]:
        """Writers of a new shard each, for a thread each. Committing one adds its tensors here."""
        assert isinstance(self._output, Commit) and self._output.fixed_count is None
        first, files = len(self._output.shards), self._output.add_shards(sizes)
        return [
            BundleWriter(
                self._prefix,
                partial=True,
                summing=self._shards.summing,
                output=OpenShard(file, partial(self._index.extend, number)),
                copier=copier,
            )
            for number, file, copier in zip(count(first), files, copiers)
        ]

    def expect(self, key: str, full: TensorInfo) -> None:
        """Note a sliced tensor of which this writer may hold nothing, as after an empty slice."""
        self._check_can_add(key, full)
        self._expected[key] = full

    def tie(self, ties: Mapping[str, str]) -> None:
        """Let each key name the stored bytes of another."""
        self._index.tie(ties)

    def commit(self, review: Review | None = None) -> None:
        self._check_open()
        try:
            if self._inheritance:
                self._inheritance.add_to(self._index, 0)
            self._add_expected()
            self._index.check_slices(gaps_allowed=self._partial)
            if review:
                review(self._index.tensors())
            self._shards.finish()
            self._output.publish(NewIndex(self._index))
            self._undo.detach()
        finally:
            self.abort()

    def abort(self) -> None:
        self._undo()

    def _add_expected(self) -> None:
        for key, full in self._expected.items():
            if key in self._index or (self._partial and full.size):
                continue
            if full.size:
                raise InvalidArgumentError(
                    f"{self._index.name} was not saved: {key!r} has only empty slices"
                )
            self.add(key, full, [((), np.empty(full.shape, full.dtype.dtype))])

    def _store(self, stored_key: bytes, info: TensorInfo, chunks: Iterable[Chunk]) -> None:
        with self._all_or_nothing:
            stored = self._shards.write(info, (array for _, array in chunks))
            self._index.add([stored_key], [info], [stored])

    def _store_slices(
        self, key: str, info: TensorInfo, chunks: Iterable[Chunk], full: TensorInfo, origin: Shape
    ) -> None:
        """`info` describes the box at `origin` of the `full` tensor, and the slices of that box."""
        with self._all_or_nothing:
            stored = write_slices(self._shards, info, chunks)
            extents = [extents_of(moved(box, origin)) for box in info.slices]
            stored_keys = [self._index.reserve_slice(key, full, each) for each in extents]
            self._index.add(stored_keys, slice_infos(info), stored)

    def _check_can_add(self, key: str, info: TensorInfo) -> None:
        self._check_open()
        if info.dtype.name not in CODES:
            raise InvalidArgumentError(
                f"{self._index.name}: cannot save {key!r}: a bundle has no dtype {info.dtype}"
            )

    def _check_open(self) -> None:
        if not self._undo.alive:
            raise FailedPreconditionError(
                f"the writer of {self._index.name} has committed or failed; make a new one"
            )


def _runs(infos: Sequence[TensorInfo]) -> Iterator[tuple[int, int]]:
    """The ranges of small, whole, numeric tensors. Every other tensor is a range of its own."""
    cuts, size = {0, len(infos)}, 0
    for at, info in enumerate(infos):
        if (each := info.nbytes) > _SMALL_BYTES or info.slices or not info.dtype.itemsize:
            cuts.update((at, at + 1))
            size = 0
        elif (size := size + each) > _RUN_BYTES:
            cuts.add(at)
            size = each
    return pairwise(sorted(cuts))


class _OnFailure:
    """Calls `undo` if its block fails. A generator's overhead would show with small tensors."""

    def __init__(self, undo: Callable[[], object]) -> None:
        self._undo = undo

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, *exception: object) -> None:
        if kind is not None:
            self._undo()


def _begin(
    prefix: Location, options: SaveOptions, num_shards: int, inheritance: Inheritance | None
) -> Commit:
    commit = begin_commit(
        BundleLayout(prefix), options, num_shards + len(inheritance or ()) or None
    )
    try:
        if inheritance:
            inheritance.hand_over(commit.share)
    except BaseException:
        commit.abort()
        raise
    return commit


def _undo(output: Output, owner: int) -> None:
    if os.getpid() == owner:  # a forked child's exit must leave its parent's files alone
        output.abort()
