"""The arithmetic of a merge, done as the weights are read."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ckpt.core.composite import Home
from ckpt.core.dtypes import Array, DType
from ckpt.core.geometry import Box, Region, index_of, region_of
from ckpt.core.source import CHUNK_BYTES, Chunk, Request, Source
from ckpt.edits.dequantize import at_least_float32
from ckpt.edits.overflow import converted
from ckpt.edits.view import Edited, unrounded
from ckpt.errors import OutOfRangeError
from ckpt.threads import cores, for_each

_BLOCK_ELEMENTS = 1 << 17
#: OpenBLAS starts threads of its own for a product of more steps, and they would fight ours.
_PRODUCT_STEPS = 1 << 18
_TILE_COLUMNS = 128


@dataclass(frozen=True)
class LowRank:
    """Adds `scale * b @ a`, which are keys of the adapter. A bias has no `a`."""

    a: str | None
    b: str
    scale: float
    is_transposed: bool = False
    #: DoRA's: the length that each output's weights are then given.
    magnitude: str | None = None

    def factors(self, adapter: Source, dtype: type = np.float32) -> tuple[Array, Array]:
        """The factor with the weight's first axis, and that with its others."""
        a: Array = (
            np.ones(1, dtype) if self.a is None else adapter.borrow([self.a])[0].astype(dtype)
        )
        b: Array = adapter.borrow([self.b])[0].astype(dtype).reshape(-1, len(a))
        left, right = (a.T, b.T) if self.is_transposed else (b, a)
        return np.ascontiguousarray(left * self.scale), right


@dataclass(frozen=True)
class NewRows:
    """Replaces these rows with those of a tensor of the adapter."""

    rows: tuple[int, ...]
    values: str


class Recipe(NamedTuple):
    dtype: DType
    change: LowRank | NewRows | None


class Adapted(Edited):
    """Tensors with their changes made in float32 or better, and then rounded once."""

    def __init__(self, inner: Source, adapter: Source, recipes: Mapping[str, Recipe]) -> None:
        infos = inner.infos()
        super().__init__(inner, {k: replace(infos[k], dtype=r.dtype) for k, r in recipes.items()})
        self.inputs, self._adapter, self._recipes = [inner, adapter], adapter, recipes
        self._gains: dict[str, Array] = {}

    def unrounded(self) -> Source:
        recipes = self._recipes.items()
        wider = {key: Recipe(at_least_float32(dtype), change) for key, (dtype, change) in recipes}
        return Adapted(unrounded(self.inner, wider), self._adapter, wider)

    def change_of(self, key: str) -> Hashable:
        return self._recipes[key]

    def fill_changed(self, requests: Sequence[Request]) -> None:
        requests = [each for each in requests if each.out.size]
        stored = self.inner.infos()
        reads = [
            each
            if stored[each.key].dtype == self.changed[each.key].dtype
            else self.inner.allocate(each.key, each.region)
            for each in requests
        ]
        self.inner.fill(reads)
        for read, request in zip(reads, requests, strict=True):
            self._compute(read.out, request)

    def chunks_of_changed(self, key: str, max_elements: int) -> Iterator[Chunk]:
        for start, values in self.inner.chunks(key, max_elements):
            request = self.allocate(key, region_of(Box(start, values.shape)))
            if values.size:
                self._compute(values, request)
            yield start, request.out

    def _compute(self, values: Array, request: Request) -> None:
        key, region, out = request
        dtype, gains = self._recipes[key].dtype, self._gains_in(key, region)
        values, out = np.atleast_1d(values, out)

        def finish(rows: slice, sums: Array) -> None:
            result, loss = converted(sums if gains is None else sums * gains[rows], dtype)
            if loss:
                raise OutOfRangeError(
                    f"{self.name}: with {self._adapter.name}, {key!r} reaches {loss.before:g}, "
                    f"which {dtype} cannot hold; cast the base to a wider type first"
                )
            out[rows] = result

        self._in_blocks(key, region, values, finish)

    def _in_blocks(
        self, key: str, region: Region, values: Array, use: Callable[[slice, Array], None]
    ) -> None:
        """Give `use` each block of rows with its change made, on all cores."""
        dtype, change = self._recipes[key]
        wide = np.float64 if dtype.itemsize > 4 else np.float32
        height = max(1, _BLOCK_ELEMENTS // values[0].size)
        if isinstance(change, LowRank):
            left, right = change.factors(self._adapter, wide)
            index = index_of(region)
            product = _Product(left[index[0]], right[(slice(None), *index[1:])])
            height = min(height, product.most_rows)
        elif change:
            new = self._adapter.borrow([change.values])[0][:, index_of(region)[1]]
            values = values.astype(wide)
            for row, each in zip(change.rows, new, strict=True):
                if row in region[0]:
                    values[region[0].index(row)] = each

        def block(start: int) -> None:
            rows = slice(start, start + height)
            sums = values[rows]
            if isinstance(change, LowRank):
                sums = product.rows(rows).reshape(sums.shape)
                sums += values[rows].astype(wide, copy=False)
            use(rows, sums)

        threads = min(cores(), values.size // _BLOCK_ELEMENTS)
        for_each(block, range(0, len(values), height), threads)

    def _gains_in(self, key: str, region: Region) -> Array | None:
        """DoRA's factor for each element."""
        change = self._recipes[key].change
        if not isinstance(change, LowRank) or change.magnitude is None:
            return None
        if key not in self._gains:
            norms = self._norms(key, int(change.is_transposed))
            gains = self._adapter.borrow([change.magnitude])[0].reshape(norms.shape) / norms
            self._gains[key] = gains.astype(np.result_type(self.changed[key].dtype.dtype, "f4"))
        return np.broadcast_to(self._gains[key], self.changed[key].shape)[index_of(region)]

    def _norms(self, key: str, axis: int) -> Array:
        """The length of each output's weights, which takes a pass over the whole tensor."""
        info = self.inner.infos()[key]
        others = tuple(each for each in range(len(info.shape)) if each != axis)
        squares = np.zeros(info.shape[axis])
        parts: dict[int, Array] = {}

        def square(rows: slice, sums: Array) -> None:
            parts[rows.start] = np.square(sums).sum(others, np.float64)

        for start, values in self.inner.chunks(key, CHUNK_BYTES // info.dtype.itemsize):
            region = region_of(Box(start, values.shape))
            self._in_blocks(key, region, values, square)
            # The sum goes in the order of the rows, so that every run gives the same bits.
            blocks = [parts.pop(at) for at in sorted(parts)]
            squares[index_of(region)[axis]] += sum(blocks) if axis else np.concatenate(blocks)
        return np.sqrt(np.expand_dims(squares, others))


def before_merges(source: Source, key: str) -> Home:
    home, key = source.home(key)
    while isinstance(home, Adapted):
        home, key = home.inner.home(key)
    return home, key


class _Product:
    """`left @ right`, some rows at a time, as many products that are too small for threads."""

    def __init__(self, left: Array, right: Array) -> None:
        rank, self._width = len(right), right[0].size
        columns = min(_TILE_COLUMNS, self._width)
        padded = np.pad(right.reshape(rank, -1), [(0, 0), (0, -self._width % columns)])
        self._left = np.ascontiguousarray(left)
        self._tiles = padded.reshape(rank, -1, columns).swapaxes(0, 1).copy()
        self.most_rows = max(1, _PRODUCT_STEPS // (rank * columns))

    def rows(self, rows: slice) -> Array:
        left, (count, _, columns) = self._left[rows], self._tiles.shape
        out = np.empty((len(left), count, columns), left.dtype)
        np.matmul(left, self._tiles, out=out.swapaxes(0, 1))
        return out.reshape(len(left), -1)[:, : self._width]
