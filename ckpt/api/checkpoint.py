"""`Checkpoint`: the face that every source shows to users."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ckpt.caching import cached_property
from ckpt.core.dtypes import Array
from ckpt.core.geometry import Shape, parse_index
from ckpt.core.group import Group
from ckpt.core.keys import aliases, missing_key
from ckpt.core.metadata import checked_metadata
from ckpt.core.selection import Patterns
from ckpt.core.source import CHUNK_BYTES, Request, Source, TensorInfo
from ckpt.edits.cast import cast
from ckpt.edits.names.near_misses import refuse_missed_excludes
from ckpt.edits.names.optimizer_keys import moving_averages
from ckpt.edits.names.real_names import real_aliases
from ckpt.edits.names.rekey import orphans, refuse_averages, rekeyed, selected, without
from ckpt.edits.names.rename import Rename, Renaming
from ckpt.edits.names.rules import Rules, asked_once
from ckpt.edits.partition import Partitioning, partitioned, warn_of_unjoinable
from ckpt.edits.settled import Settled
from ckpt.edits.surgery import operations as surgery
from ckpt.edits.surgery.derived import DerivedSource, Stored
from ckpt.edits.surgery.rows import Taken, as_rows
from ckpt.edits.transpose import transposed
from ckpt.edits.view import View
from ckpt.errors import Error, InvalidArgumentError


class Checkpoint(Mapping[str, Array]):
    """A lazy, read-only mapping from key to tensor, made by `ckpt.open`. Threads may share one."""

    __eq__ = object.__eq__  # a Mapping would compare by reading every tensor
    __hash__ = object.__hash__

    def __init__(self, source: Source) -> None:
        self._source = source
        self._listed: Mapping[str, TensorInfo] = {}  # a short cut for loops over all keys

    def __repr__(self) -> str:
        return f"<Checkpoint {self._source.name} ({self.format})>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy opens the files on first use, and raises `AbortedError` if they were replaced."""
        from ckpt.formats.pickling import Shipped

        return Checkpoint, (Shipped.of(self._source),)

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the files, for its views too. Arrays that were read stay valid."""
        self._source.close()

    @property
    def format(self) -> str:
        return self._source.about.format

    @property
    def metadata(self) -> dict[str, str]:
        return dict(self._source.about.metadata)

    def __len__(self) -> int:
        return len(self._source.infos())

    def __iter__(self) -> Iterator[str]:
        return iter(self._sorted_keys)

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and self._key_for(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __getitem__(self, key: str) -> Array:
        return self._source.load([self._stored(key)])[0]

    def info(self, key: str) -> TensorInfo:
        """A tensor's dtype, shape, size and slices. Reads no tensor data."""
        info = self._listed.get(key) or self._source.info(key)
        return info or self._source.infos()[self._stored(key)]

    def read(self, key: str, index: Any = ..., out: Array | None = None) -> Array:
        """Part of a tensor, by any basic NumPy index, as in `c.read("emb", np.s_[100:200, :])`.

        The index may also be a list or array of rows, in any order, or a mask of them.
        `out` receives the values, and must have their shape and dtype.

        Without `verify`, only the bytes asked for are fetched, and holes too small to be worth
        another request. String and variant tensors are read a whole stored slice at a time.
        """
        key, info = self._stored(key), self.info(key)
        if isinstance(index, list | range) or getattr(index, "ndim", 0) > 0:
            return self._read_rows(key, index, out)
        try:
            region, shape, to_region = parse_index(index, info.shape)
            if out is not None:
                _check_out(out, info, shape)
        except Error as error:
            raise type(error)(f"{self._source.name}: cannot read {key!r}: {error}") from None
        if out is None:
            if np.prod(shape, dtype=float) * info.dtype.dtype.itemsize > CHUNK_BYTES:
                self._source.check([key])
            out = self._source.allocate(key, tuple(map(range, shape))).out
        self._source.fill([Request(key, region, out[to_region])])
        return out

    def chunks(self, key: str, max_bytes: int = CHUNK_BYTES) -> Iterator[tuple[Shape, Array]]:
        """A tensor as (start, array) blocks in C order, read once and in bounded memory.

        A checksum may cover a whole stored piece, so damage may be raised only at the end.
        """
        itemsize = self.info(key).dtype.dtype.itemsize
        chunks = self._source.chunks(self._stored(key), max(1, max_bytes // itemsize))
        return ((start, np.require(array, requirements=["C", "O", "W"])) for start, array in chunks)

    def select(self, include: Patterns = None, exclude: Patterns = None) -> Checkpoint:
        """A view with only some of the tensors. An object graph among them is made to match.

        Containers that become empty go. In a list or a tuple, what is removed leaves None, so that
        the other items keep their positions. An excluded variable takes its slots along.
        Its moving average must be excluded too, unless that is in a copy of a model that all goes.
        """
        include, exclude = asked_once(include), asked_once(exclude)
        left = orphans(self._settled, include, exclude)
        refuse_averages(self._settled, moving_averages(left))
        view = without(selected(self._settled, include, exclude), left)
        refuse_missed_excludes(self._settled, exclude, view.infos())
        return Checkpoint(self._source if view is self._settled else view)

    def rename(self, names: Rename) -> Checkpoint:
        """A view under other names, with any object graph made to match.

        `names` is an exact mapping, a function of the key, or a list of (regex, replacement).

        A value moves to the place in the nesting that its new key spells. A slot or moving average
        that is named after its variable follows it. A TF2 key that is renamed by its short name
        keeps its suffix, which TensorFlow needs. A regex is tried on the stored key, and then on
        the short name.
        """
        renaming = Renaming(self._settled, self._settled.infos())
        renaming.edit(names)
        return Checkpoint(rekeyed(self._settled, renaming.names))

    def cast(self, dtype: Any, *, allow_overflow: bool = False) -> Checkpoint:
        """A view with the floats in another float type: one for all, or `{pattern: dtype}`.

        Reading a value that is too large for it raises `OutOfRangeError`, or only warns. So does
        an optimizer's second moment that would become zero.

        Python floats stay as they are. So do counters, settings and the parts of a quantized
        weight, unless a pattern matches only those. Tied weights need a rule each, or none.
        """
        return Checkpoint(cast(self._settled, dtype, allow_overflow))

    def transpose(self, axes: Rules[Sequence[int]]) -> Checkpoint:
        """A view with axes in a new order, as in `c.transpose({"*/kernel": (1, 0)})`."""
        return Checkpoint(transposed(self._settled, axes))

    def partition(self, parts: Rules[Partitioning]) -> Checkpoint:
        """A view that a bundle stores as slices: `{pattern: parts}` or `{pattern: (parts, axis)}`.

        One part means whole, so `{"*": 1}` undoes every partition.
        """
        view = partitioned(self._settled, parts)
        warn_of_unjoinable(self._settled, view)
        return Checkpoint(view)

    def replace(self, values: Rules[Any]) -> Checkpoint:
        """A view with other values for some tensors: `{pattern: array}` or `{pattern: function}`.

        A function is called at once, and only once, with each whole tensor. Results beyond 64 MiB
        need room in the temporary folder. Python's numbers and lists take the stored dtype.
        """
        from ckpt.edits.surgery.overlay import replaced

        return Checkpoint(replaced(self._settled, values))

    def __or__(self, other: Mapping[str, Any]) -> Checkpoint:
        """A view with the tensors of both, where `other` wins: a checkpoint, or a dict to save."""
        from ckpt.edits.surgery.overlay import overlaid

        if not isinstance(other, Mapping):
            return NotImplemented
        return Checkpoint(overlaid(self._settled, Settled.of(as_source(other))))

    def reshape(self, shapes: Rules[int | Sequence[int]]) -> Checkpoint:
        """A view with the same values in other shapes, as in `c.reshape({"*/q": (768, -1)})`.

        Here and in the edits below, slots and moving averages follow their variable.

        Partitions stay, and an axis that changes its length is cut evenly again. An edit must
        name the keys that are tied to one that it changes, and any optimizer state that lies apart.
        """
        return Checkpoint(surgery.reshaped(self._settled, shapes))

    def split(self, key: str, into: Sequence[str] | Mapping[str, int], axis: int = 0) -> Checkpoint:
        """A view with a tensor cut into equal parts with these names, or into `{name: size}`."""
        return Checkpoint(surgery.split(self._settled, self._stored(key), into, axis))

    def concat(self, keys: Patterns, into: str, axis: int = 0) -> Checkpoint:
        """A view with these tensors end to end as one. A glob's matches go in natural order."""
        return Checkpoint(surgery.concatenated(self._settled, keys, into, axis))

    def stack(self, keys: Patterns, into: str, axis: int = 0) -> Checkpoint:
        """Like `concat`, along a new axis."""
        return Checkpoint(surgery.stacked(self._settled, keys, into, axis))

    def unstack(self, key: str, into: str | Sequence[str], axis: int = 0) -> Checkpoint:
        """A view with a tensor for each position on an axis, named like `"layer_{}/w"`."""
        return Checkpoint(surgery.unstacked(self._settled, self._stored(key), into, axis))

    def take(
        self, key: Patterns, rows: Any, fill: Any = 0, *, axis: int = 0, slot_fill: Any = None
    ) -> Checkpoint:
        """A view with these rows of a tensor, or of several. Row -1 is a new one.

        New rows are `fill`: a number, one row, or all of them in order. In slots they are
        `slot_fill`: zero by default, but Adagrad and Ftrl divide by theirs and need it given.
        Saving a large result needs room for it in the temporary folder.
        """
        return Checkpoint(surgery.taken(self._settled, key, rows, fill, axis, slot_fill))

    def _read_rows(self, key: str, index: Any, out: Array | None) -> Array:
        info = self.info(key)
        with surgery.explained(self._source, "read", [key]):
            count = info.shape[surgery.as_axis(0, len(info.shape))]
            index = np.asarray(index)
            if index.dtype == bool and index.shape == (count,):
                index = np.flatnonzero(index)
            rows = as_rows(index, count, -count)
            shape = rows.shape + info.shape[1:]
            if out is not None:
                _check_out(out, info, shape)
        taken = Taken(Stored(self._source, key), rows.reshape(-1) % max(count, 1), 0)
        values = DerivedSource(self._source.about, {key: taken}).load([key])[0].reshape(shape)
        if out is None:
            return values
        out[...] = values
        return out

    @cached_property
    def _settled(self) -> Source:
        """What an edit begins with."""
        return Settled.of(self._source)

    @cached_property
    def _sorted_keys(self) -> list[str]:
        self._listed = self._source.infos()
        return sorted(self._listed)

    @cached_property
    def _aliases(self) -> dict[str, str]:
        return aliases(self._source.infos())

    @cached_property
    def _real_aliases(self) -> dict[str, str]:
        return real_aliases(self._source)

    def _key_for(self, name: str) -> str | None:
        if self._source.info(name) is not None:
            return name
        return self._aliases.get(name) or self._real_aliases.get(name)

    def _stored(self, name: str) -> str:
        """The key for any name that a listing shows."""
        if not isinstance(name, str) or (key := self._key_for(name)) is None:
            problem = f"{self._source.name} has no tensor {name!r}"
            raise missing_key(problem, str(name), self._source.infos())
        return key


def source_of(checkpoint: Checkpoint) -> Source:
    return checkpoint._source


def as_source(
    tensors: object,
    metadata: Mapping[str, str] | None = None,
    object_graph: bool = False,
    group: Group | None = None,
) -> Source:
    """What to write. A checkpoint keeps its own metadata unless other is given."""
    leaves: Mapping[str, object] = {}
    if isinstance(tensors, Checkpoint):
        source = source_of(tensors)
    else:
        from ckpt.frameworks.in_memory import InMemory
        from ckpt.frameworks.state import flatten_state

        leaves, tree = flatten_state(tensors, group)
        source = InMemory(leaves, tree)
    if object_graph:
        from ckpt.edits.names.object_graph import with_object_graph
        from ckpt.edits.names.tracked_names import with_tracked_graph

        source = with_tracked_graph(with_object_graph(source, leaves), tensors, leaves)
    if metadata is not None:
        source = View(source, replace(source.about, metadata=checked_metadata(metadata)))
    return source


def _check_out(out: Array, info: TensorInfo, shape: Shape) -> None:
    if not isinstance(out, np.ndarray) or not out.flags.writeable:
        raise InvalidArgumentError("`out` must be a writable NumPy array")
    if out.shape != shape or out.dtype != info.dtype.dtype:
        raise InvalidArgumentError(
            f"`out` is {out.dtype} {out.shape}, but the values are {info.dtype} {shape}"
        )
