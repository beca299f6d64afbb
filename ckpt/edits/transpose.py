"""Permuting axes. A tensor too large for memory goes through a temporary file."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import IO, TypeVar

import numpy as np

from ckpt.core.dtypes import Array, bytes_of
from ckpt.core.geometry import Box, Region, index_of, overlap, position, region_of, runs, shape_of
from ckpt.core.source import CHUNK_BYTES, Chunk, Request, Source, TensorInfo, recut
from ckpt.edits.names.dependents import (
    refuse_broken_ties,
    refuse_stale_scales,
    refuse_stale_state,
    tied_to,
)
from ckpt.edits.names.roles import slots_of
from ckpt.edits.names.rules import Rules, matched, refusal
from ckpt.edits.scratch import scratch_file
from ckpt.edits.view import Edited
from ckpt.errors import InvalidArgumentError

Axes = tuple[int, ...]

_CHUNK_BYTES = CHUNK_BYTES
_Item = TypeVar("_Item")


def permutation(axes: Sequence[int]) -> Axes:
    try:
        rank = len(axes)
        order = tuple(axis + rank if axis < 0 else axis for axis in map(operator.index, axes))
        if rank and sorted(order) == list(range(rank)):
            return order
    except TypeError:
        pass
    raise InvalidArgumentError(f"{axes!r} is not an order of axes, such as (1, 0) or (3, 2, 0, 1)")


def transposed(
    source: Source, rules: Rules[Sequence[int]], new_names: Mapping[str, str] | None = None
) -> Edited:
    """A rule acts on tensors of its own rank. Any matrix that is matched needs such a rule.

    Slots and moving averages without a rule of their own follow their variable.
    """
    infos = source.infos()
    orders: dict[str, Axes] = {}
    misfits = {}
    for keys, axes in matched(source, rules, new_names):
        order = permutation(axes)
        fitting = {key: order for key in keys if len(infos[key].shape) == len(order)}
        orders |= fitting
        for key in keys:
            if len(infos[key].shape) > 1 or not fitting:
                misfits[key] = f"the axes {order} do not fit its shape {infos[key].shape}"
    if reasons := {key: why for key, why in misfits.items() if key not in orders}:
        raise refusal(source, "transpose", reasons, "Narrow the pattern, or add a rule per rank.")
    if orders:
        orders |= _following(source, orders, infos if new_names is None else new_names)
    return _Transposed(source, {key: o for key, o in orders.items() if _moves(o)})


def _moves(order: Axes) -> bool:
    return order != tuple(sorted(order))


def _following(
    source: Source, orders: Mapping[str, Axes], kept: Collection[str]
) -> dict[str, Axes]:
    """The axis orders for slots. Other state, and tied keys, need rules of their own."""
    infos, turned = source.infos(), {key for key, order in orders.items() if _moves(order)}
    others = [key for key in kept if key not in orders]
    following, behind = slots_of(source, turned, others)
    advice = "add a rule for each, in which 0,1 keeps the order of a matrix"
    stripping = "or leave it out with strip_optimizer (--strip-optimizer)"
    refuse_stale_state(source, turned, behind, f"{advice}, {stripping}")
    refuse_stale_scales(source, turned, set(others), advice)
    # A port often turns one of two tied matrices. Its new shape then fits no model that ties them.
    square = {key for key in turned if _permuted(infos[key].shape, orders[key]) == infos[key].shape}
    refuse_broken_ties(source, tied_to(source, infos.keys() - set(others), square), advice)
    return {slot: orders[variable] for slot, variable in following.items()}


def _permuted(items: Sequence[_Item], order: Axes) -> tuple[_Item, ...]:
    return tuple(items[axis] for axis in order)


def _permuted_box(box: Box, order: Axes) -> Box:
    return Box(_permuted(box.start, order), _permuted(box.shape, order))


def _permuted_info(info: TensorInfo, order: Axes) -> TensorInfo:
    slices = tuple(_permuted_box(box, order) for box in info.slices)
    return replace(info, shape=_permuted(info.shape, order), slices=slices)


class _Transposed(Edited):
    def __init__(self, inner: Source, orders: Mapping[str, Axes]) -> None:
        infos = inner.infos()
        super().__init__(inner, {key: _permuted_info(infos[key], orders[key]) for key in orders})
        self._orders = orders

    def change_of(self, key: str) -> Axes:
        return self._orders[key]

    def fill_changed(self, requests: Sequence[Request]) -> None:
        self.inner.fill(list(map(self._undone, requests)))

    def _undone(self, request: Request) -> Request:
        order = self._orders[request.key]
        back = tuple(map(order.index, range(len(order))))
        return Request(request.key, _permuted(request.region, back), request.out.transpose(back))

    def chunks_of_changed(self, key: str, max_elements: int) -> Iterator[Chunk]:
        info = self.changed[key]
        small = info.nbytes <= _CHUNK_BYTES or not info.dtype.is_numeric
        return recut(self.load([key]) if small else self._spooled(key), info, max_elements)

    def _spooled(self, key: str) -> Iterator[Array]:
        self.check([key])
        with scratch_file(self, "transposing", key) as file:
            spool = _Spool(file, self.changed[key])
            spool.take(self.inner.chunks(key, spool.chunk_elements), self._orders[key])
            yield from spool.chunks()


class _Spool:
    """Takes a tensor as boxes in any order, and gives it back in C order.

    The file has an area for each chunk of the result. An area holds, end to end, the tile that
    each box shares with that chunk, so every read and write is one large one:

        | chunk 0: box 0, box 1, ... | chunk 1: box 0, box 1, ... | ...
    """

    def __init__(self, file: IO[bytes], info: TensorInfo) -> None:
        self.chunk_elements = max(1, _CHUNK_BYTES // info.dtype.itemsize)
        self._file, self._dtype = file, info.dtype.dtype
        self._areas = list(runs(info.shape, self.chunk_elements))
        self._ends = [position(a.start, info.shape) * info.dtype.itemsize for a in self._areas]
        self._boxes: list[Region] = []

    def take(self, chunks: Iterable[Chunk], order: Axes) -> None:
        for start, array in chunks:
            self._add(_permuted(start, order), array.transpose(order))

    def _add(self, start: tuple[int, ...], array: Array) -> None:
        self._boxes.append(region := region_of(Box(start, array.shape)))
        for number, area in enumerate(self._areas):
            if shared := overlap(region, area):
                self._file.seek(self._ends[number])
                self._ends[number] += self._file.write(bytes_of(array[index_of(shared[1])]))

    def chunks(self) -> Iterator[Array]:
        self._file.seek(0)
        for area in self._areas:
            chunk = np.empty(area.shape, self._dtype)
            for region in self._boxes:
                if shared := overlap(region, area):
                    shape = shape_of(shared[0])
                    data = self._file.read(math.prod(shape) * chunk.itemsize)
                    chunk[index_of(shared[0])] = np.frombuffer(data, self._dtype).reshape(shape)
            yield chunk
