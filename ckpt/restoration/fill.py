"""Carrying out a restore, in the order that risks least."""

from __future__ import annotations

import math
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ckpt.core.dtypes import Array, DType
from ckpt.core.geometry import Box, Region, Shape, index_of, region_of, whole_region
from ckpt.core.source import Advance, Request, Source, stream
from ckpt.core.tree import as_kind
from ckpt.errors import OutOfRangeError
from ckpt.frameworks.values import is_torch_tensor, torch_as_array
from ckpt.restoration.match import Match
from ckpt.restoration.targets import Target
from ckpt.variables.partitioned import PartitionedVariable
from ckpt.variables.variable import Variable


class Filling:
    """Variables and Python values are read aside, and change only once all else has succeeded."""

    def __init__(self, source: Source, matches: list[Match]) -> None:
        self._source, self._infos = source, source.infos()
        # Of tied leaves with a tensor each, the last is read, as PyTorch ends up doing.
        self._matches = list({match.target.identity: match for match in matches}.values())

    @property
    def total_bytes(self) -> int:
        return sum(self._bytes(target, key) for target, key, _ in self._matches if key)

    def _bytes(self, target: Target, key: str) -> int:
        info = self._infos[key]
        sized = target.dtype is not None and info.dtype.is_numeric
        return math.prod(target.shape) * info.dtype.itemsize if sized else info.nbytes

    def run(self, touch: Callable[[Target], object], advance: Advance) -> Callable[[], None]:
        """Read everything, and give the step that puts what was read aside in place.

        `touch` hears of each array of the caller's before it is first written to.
        """
        self._source.check([key for _, key, _ in self._matches if key])
        aside, direct, streamed = [], [], defaultdict(list)
        for match in self._matches:
            target, key, _ = match
            if key is None or target.dtype is None or target.is_variable:
                aside.append(match)
            elif target.array is not None and target.array.dtype == self._infos[key].dtype.dtype:
                direct.append((target, Request(key, whole_region(target.shape), target.array)))
            else:
                streamed[key].append(target)

        commits = self._read_aside(aside, advance)
        if direct:
            for target, _ in direct:
                _announce(target, touch)
            self._source.fill([request for _, request in direct], advance)
        keys = [key for key in self._source.order() if key in streamed] if streamed else []
        for key, _, chunks in stream(self._source, keys):
            for start, values in chunks:
                for target in streamed[key]:
                    converted = self._converted(key, values, target.dtype)
                    _announce(target, touch)
                    _write(target, start, converted)
                    advance(values.nbytes)

        def commit() -> None:
            for step in commits:
                step()

        return commit

    def _read_aside(self, matches: list[Match], advance: Advance) -> list[Callable[[], object]]:
        commits: list[Callable[[], object]] = []
        parts, plain = [], []
        for target, key, kind in matches:
            if key is None:
                commits.append(partial(target.place.replace, None))
            elif target.dtype is None:
                plain.append((target, kind, self._source.allocate(key)))
            else:
                for part, region in _parts(target.leaf, self._infos[key].shape):
                    parts.append((part, self._source.allocate(key, region)))
        if parts or plain:
            self._source.fill([each[1] for each in parts] + [each[2] for each in plain], advance)
        while parts:  # popped, so that a cast lets go of each original
            part, (key, _, array) = parts.pop()
            commits.append(partial(part._resource.adopt, self._converted(key, array, part.dtype)))
        for target, kind, (key, _, array) in plain:
            value = _plain(key, array, kind, target.leaf, self._source.name)
            commits.append(partial(target.place.replace, value))
        return commits

    def _converted(self, key: str, values: Array, dtype: DType | None) -> Array:
        """Floats may be rounded. Any other change to a value is refused."""
        if dtype is None or values.dtype == dtype.dtype:
            return values
        with np.errstate(all="ignore"):
            before = _widened(values)
            result = before.astype(dtype.dtype)
            after = _widened(result)
            if dtype.kind not in ("float", "complex"):
                lost = (after.astype(before.dtype) != before) | ((after < 0) != (before < 0))
            elif dtype.itemsize > 1:
                lost = np.isfinite(before) & ~np.isfinite(after)
            else:  # some of these have no infinity, and end at their largest value instead
                lost = ~np.isclose(after, before, rtol=0.25, atol=1, equal_nan=True)
        if lost.any():
            raise OutOfRangeError(
                f"{self._source.name}: cannot cast {key!r} to {dtype}: {before[lost][0]} would "
                f"become {after[lost][0]}; restore it into a wider type"
            )
        return result


def _widened(values: Array) -> Array:
    """Not every pair of ml_dtypes' types converts directly, but float32 holds them all."""
    return values if values.dtype.isbuiltin == 1 else values.astype(np.float32)


def _parts(
    leaf: Variable | PartitionedVariable, stored: Shape
) -> list[tuple[Variable, Region | None]]:
    """Each variable, with its region of the stored tensor unless it takes the whole."""
    return [
        (part, region_of(part._part[1]) if part._part and part._part[0] == stored else None)
        for part in (leaf.parts if isinstance(leaf, PartitionedVariable) else [leaf])
    ]


def _plain(key: str, array: Array, kind: str | None, old: object, where: str) -> Any:
    """A Python value of the type that was saved, or else as like the old one as can be."""
    if kind is None and isinstance(old, str) and isinstance(array.item(), bytes):
        kind = "str"
    if kind is not None:
        return as_kind(kind, array, where)
    if old is None:
        return array
    return array[()] if isinstance(old, np.generic) else array.item()


def _announce(target: Target, touch: Callable[[Target], object]) -> None:
    touch(target)
    leaf = target.leaf
    if leaf is not target.array and is_torch_tensor(leaf) and not leaf.is_inference():
        # Autograd cannot see a write through NumPy, and would go on to wrong gradients.
        sys.modules["torch"].autograd.graph.increment_version(leaf)


def _write(target: Target, start: Shape, values: Array) -> None:
    index = index_of(region_of(Box(start, values.shape)))
    if target.array is not None:
        target.array[index] = values
        return
    torch = sys.modules["torch"]
    staged = torch.empty(values.shape, dtype=target.leaf.dtype, device="cpu")
    torch_as_array(staged)[...] = values
    with torch.inference_mode(target.leaf.is_inference()):
        target.leaf.detach()[index].copy_(staged)
