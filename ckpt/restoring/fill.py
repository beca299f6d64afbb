"""Carrying out a restore, in the order that risks least."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from ckpt.core.computing import engine
from ckpt.core.computing.casts import cast_into, converted
from ckpt.core.computing.engine import Block
from ckpt.core.dtypes import Array, DType, as_dtype
from ckpt.core.geometry import Box, region_of, whole, whole_region
from ckpt.core.source import Advance, Request, Source, require_readable, stream
from ckpt.core.tree.containers import Place
from ckpt.core.tree.value import as_kind
from ckpt.edits.crop import Windows
from ckpt.errors import OutOfRangeError, ResourceExhaustedError
from ckpt.frameworks.adapter import Sink
from ckpt.restoring.match import Match
from ckpt.restoring.reviving import revived
from ckpt.restoring.targets import BulkTarget, SavedTarget, Target, TensorTarget
from ckpt.restoring.ties import choose_among_tied, refuse_unequal_ties

#: A stored key, and a box of it or else None for the whole.
_Wanted = tuple[str, Box | None]
_Streams = dict[_Wanted, list[tuple[Sink, DType]]]


class Filling:
    """What is replaced or rebuilt is read aside, and changes only once all else has succeeded.

    `touched` gains the identity of each sink before it is written to.
    """

    def __init__(
        self, source: Source, matches: list[Match], touched: set[Hashable], like: bool
    ) -> None:
        self._like = like
        self._source, self._infos, self._touched = source, source.infos(), touched
        self._matches, self._passed_over = choose_among_tied(matches)
        places = [each.target.place for each in matches if not isinstance(each.target, BulkTarget)]
        self._values = {place: place.value for place in places}
        self._rebuilds: list[tuple[TensorTarget, list[Array]]] = []

    @property
    def total_bytes(self) -> int:
        return sum(
            math.prod(box.shape) * self._infos[key].dtype.itemsize
            if box
            else self._infos[key].nbytes
            for match in self._matches
            for key, box in _wanted(match)
        )

    def check(self) -> None:
        """A rank that holds a slice does not look at the files of all the others."""
        whole_keys, sliced_keys = list[str](), list[str]()
        for target, key, _, _, keys in self._matches:
            if isinstance(target, BulkTarget):
                whole_keys += target.keys
            elif keys:
                whole_keys += keys.values()
            elif key is not None:
                is_whole = not isinstance(target, TensorTarget) or target.is_whole
                (whole_keys if is_whole else sliced_keys).append(key)
        require_readable(self._source, sliced_keys)
        self._source.check(whole_keys)
        refuse_unequal_ties(self._source, self._passed_over)

    def read(self, advance: Advance) -> None:
        aside, requests, direct, bulks = [], [], [], []
        streams: _Streams = defaultdict(list)
        for match in self._matches:
            target, key, boxes, _, _ = match
            if isinstance(target, BulkTarget):
                bulks.append(target)
                continue
            if key is None or not isinstance(target, TensorTarget) or not target.sinks:
                aside.append(match)
                continue
            for box, sink in zip(boxes, target.sinks, strict=True):
                if sink.memory is not None and sink.memory.dtype == self._infos[key].dtype.dtype:
                    region = region_of(box) if box else whole_region(target.shape)
                    requests.append(Request(key, region, sink.memory))
                    direct.append(sink)
                else:
                    streams[key, box].append((sink, target.dtype))

        self._read_aside(aside, advance)
        if direct:
            for sink in direct:
                self._begin(sink)
            self._source.fill(requests, advance)
        for bulk in bulks:
            self._touched.add(bulk.identity)
            for sink in bulk.sinks:
                sink.begin()
            if bulk.needs_cast:
                self._cast_into(self._source, zip(bulk.keys, bulk.arrays, strict=True), advance)
            else:
                self._source.load_into(bulk.keys, bulk.arrays, advance)
        if streams:
            self._stream(streams, advance)

    def commit(self) -> dict[Place, Any]:
        """Give the variables what was read aside, and return each restored leaf's new value."""
        for target, arrays in self._rebuilds:
            make = target.adapter.new_like if self._like else target.adapter.rebuild
            self._values[target.place] = make(target.place.value, arrays)
        return self._values

    def _begin(self, sink: Sink) -> None:
        self._touched.add(sink.identity)
        sink.begin()

    def _read_aside(self, matches: list[Match], advance: Advance) -> None:
        requests = [
            self._request(match.target, key, box)
            for match in matches
            for key, box in _wanted(match)
        ]
        if requests:
            self._source.fill(requests, advance)
        requests.reverse()  # they are popped, so that a cast lets go of each original
        where = self._source.name
        for target, key, boxes, kind, keys in matches:
            place = target.place
            if isinstance(target, SavedTarget):
                arrays = {name: requests.pop().out for name in keys or ()}
                self._values[place] = revived(target.node, arrays, where, target.framework)
            elif key is None:
                self._values[place] = None
            elif not isinstance(target, TensorTarget):
                self._values[place] = _plain(requests.pop().out, kind, place.value, where)
            elif boxes or target.adapter.immutable:
                slices = [self._converted(key, requests.pop().out, target.dtype) for _ in boxes]
                self._rebuilds.append((target, slices))

    def _request(self, target: Target, key: str, box: Box | None) -> Request:
        info = self._infos[key]
        if not isinstance(target, TensorTarget) or not info.dtype.is_numeric:
            return self._source.allocate(key, region_of(box) if box else None)
        box = box or whole(info.shape)
        try:
            return Request(key, region_of(box), target.adapter.empty(box.shape, info.dtype))
        except MemoryError:
            raise ResourceExhaustedError(
                f"{self._source.name}: no memory for {key!r}, {info.dtype} {box.shape}"
            ) from None

    def _stream(self, streams: _Streams, advance: Advance) -> None:
        """In chunks, for what needs a cast or lies on a device."""
        order = {key: at for at, key in enumerate(self._source.order())}
        wanted = {
            f"{key} {box}" if box else key: (key, box)
            for key, box in sorted(streams, key=lambda each: order[each[0]])
        }
        source, casts, elsewhere = self._cropped(wanted), [], defaultdict(list)
        for name, stored in wanted.items():
            for sink, dtype in streams[stored]:
                if sink.memory is None:
                    elsewhere[name].append((sink, dtype))
                else:
                    casts.append((name, sink.memory))

        def begin(name: str) -> None:
            for sink, _ in streams[wanted[name]]:
                self._begin(sink)

        self._cast_into(source, casts, advance, begin, lambda name: wanted[name][0])
        for name, _, chunks in stream(source, elsewhere):
            key = wanted[name][0]
            for start, values in chunks:
                for sink, dtype in elsewhere[name]:
                    fitted = self._converted(key, values, dtype)
                    self._begin(sink)
                    sink.write(start, fitted)
                    advance(values.nbytes)

    def _cast_into(
        self,
        source: Source,
        arrays: Iterable[tuple[str, Array]],
        advance: Advance,
        begin: Callable[[str], None] | None = None,
        key_of: Callable[[str], str] = str,
    ) -> None:
        """`begin` is told each name in the source before its array is written to."""

        def cast(block: Block, out: Array) -> None:
            (values,) = block.values
            # What may not fit is cast aside, so that no leaf gets a value that was lost.
            if values.dtype != out.dtype and (values.itemsize > 2 or out.dtype != np.float32):
                values, loss = converted(values, dtype := as_dtype(out.dtype))
                for name, row in zip(block.keys, block.values[0], strict=True) if loss else ():
                    self._converted(key_of(name), row, dtype)
            if begin:
                for name in block.keys:
                    begin(name)
            cast_into(values, out)

        requests = [Request(name, whole_region(out.shape), out) for name, out in arrays]
        engine.fill([source], requests, lambda *_: cast, advance)

    def _cropped(self, wanted: dict[str, _Wanted]) -> Source:
        if not any(box for _, box in wanted.values()):
            return self._source
        windows = {
            name: (key, box or whole(self._infos[key].shape)) for name, (key, box) in wanted.items()
        }
        return Windows(self._source, windows)

    def _converted(self, key: str, values: Array, dtype: DType) -> Array:
        if values.dtype == dtype.dtype:
            return values
        result, loss = converted(values, dtype)
        if loss:
            raise OutOfRangeError(
                f"{self._source.name}: cannot cast {key!r} to {dtype}: {loss.before} would "
                f"become {loss.after}; restore it into a wider type"
            )
        return result


def _wanted(match: Match) -> list[_Wanted]:
    if isinstance(match.target, BulkTarget):
        return [(key, None) for key in match.target.keys]
    if match.key is None:
        return [(key, None) for key in (match.keys or {}).values()]
    return [(match.key, box) for box in match.boxes]


def _plain(array: Array, kind: str | None, old: object, where: str) -> Any:
    """A Python value of the type that was saved, or else as like the old one as can be."""
    if kind is None and isinstance(old, str) and isinstance(array.item(), bytes):
        kind = "str"
    if kind is not None:
        return as_kind(kind, array, where)
    if old is None:
        return array
    return array[()] if isinstance(old, np.generic) else array.item()
