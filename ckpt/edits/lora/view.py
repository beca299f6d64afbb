"""The arithmetic of a merge, done as the weights are read."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from ckpt.core.composite import Home
from ckpt.core.computing.casts import as_type, convert
from ckpt.core.computing.engine import Block, Kernel, in_boxes, measure
from ckpt.core.dtypes import Array, DType
from ckpt.core.geometry import Box, Region, index_of, region_of, shape_of, whole_region
from ckpt.core.source import Source
from ckpt.edits.dequantize import at_least_float32
from ckpt.edits.elementwise import Elementwise
from ckpt.edits.view import unrounded
from ckpt.errors import OutOfRangeError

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


class Adapted(Elementwise):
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

    def kernel(self, key: str, region: Region) -> Kernel:
        dtype, shape = self._recipes[key].dtype, shape_of(region)
        changed, gains = self._changer(key, region), self._gains_in(key, region)

        def merge(block: Block, out: Array) -> None:
            for box, values, results in in_boxes(block.at, shape, block.values[0], out):
                sums = changed(box, values)
                sums = sums if gains is None else sums * gains[index_of(region_of(box))]
                if loss := convert(sums, results, dtype):
                    raise OutOfRangeError(
                        f"{self.name}: with {self._adapter.name}, {key!r} reaches {loss.before:g}, "
                        f"which {dtype} cannot hold; cast the base to a wider type first"
                    )

        return merge

    def _changer(self, key: str, region: Region) -> Callable[[Box, Array], Array]:
        """What makes the change to the values in a box of the region."""
        dtype, change = self._recipes[key]
        wide, index = np.float64 if dtype.itemsize > 4 else np.float32, index_of(region)
        if change is None:
            return lambda _, values: values
        if isinstance(change, NewRows):
            new = self._adapter.borrow([change.values])[0][:, index[1]]
            return partial(_with_rows, dict(zip(change.rows, new, strict=True)), region[0], wide)
        left, right = change.factors(self._adapter, wide)
        product = _Product(left[index[0]], right[(slice(None), *index[1:])])

        def add(box: Box, values: Array) -> Array:
            rows, *within = index_of(region_of(box))
            sums = product.rows(rows).reshape(len(values), *shape_of(region)[1:])
            sums = sums[(slice(None), *within)]
            sums += as_type(values, wide)
            return sums

        return add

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
        changed = self._changer(key, whole_region(info.shape))

        def squares_of(block: Block) -> list[tuple[Any, Array]]:
            return [
                (index_of(region_of(box))[axis], np.square(changed(box, values)).sum(others, "f8"))
                for box, values in in_boxes(block.at, info.shape, block.values[0])
            ]

        def joined(_: object, blocks: list[list[tuple[Any, Array]]]) -> list[Array]:
            squares = np.zeros(info.shape[axis])
            for outputs, part in chain.from_iterable(blocks):
                squares[outputs] += part
            return [np.sqrt(np.expand_dims(squares, others))]

        return measure([self.inner], [key], squares_of, joined)[key]


def _with_rows(
    new: Mapping[int, Array], wanted: range, wide: type, box: Box, values: Array
) -> Array:
    rows, columns = (slice(at, at + size) for at, size in zip(*box, strict=True))
    values, held = values.astype(wide), wanted[rows]
    for row in new.keys() & held:
        values[held.index(row)] = new[row][columns]
    return values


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
        self._most_rows = max(1, _PRODUCT_STEPS // (rank * columns))

    def rows(self, rows: slice) -> Array:
        left, (count, _, columns) = self._left[rows], self._tiles.shape
        out = np.empty((len(left), count, columns), left.dtype)
        for at in range(0, len(left), self._most_rows):
            some = slice(at, at + self._most_rows)
            np.matmul(left[some], self._tiles, out=out[some].swapaxes(0, 1))
        return out.reshape(len(left), -1)[:, : self._width]
