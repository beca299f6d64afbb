"""The mean of several checkpoints."""

from __future__ import annotations

import re
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property

import numpy as np

from ckpt.core.computing.casts import cast_into, is_finite, widened
from ckpt.core.computing.engine import Block, Kernel
from ckpt.core.computing.norms import reals
from ckpt.core.dtypes import Array
from ckpt.core.geometry import Region
from ckpt.core.keys import ATTRIBUTES, OBJECT_GRAPH_KEY, VALUE_SUFFIX, readable_name
from ckpt.core.source import Source, TensorInfo
from ckpt.core.tree.role import Role
from ckpt.edits.elementwise import Elementwise
from ckpt.edits.names.roles import roles_of
from ckpt.errors import InvalidArgumentError

_GENERATOR = re.compile(r"rng|random|seed|(?:^|[/._])keys?(?:/value)?$", re.I)
_SPARSE = re.compile(r"(.*?)(?:(?:compressed_|plain_|c?row_|c?col_)?indices|indptr)", re.S)
_TABLE = (
    "holds integers, such as codes or a sparse tensor's indices, which have no mean. "
    "Store dense floats"
)
_QUANTIZED = (
    "is part of a quantized weight. Average them as floats, which `ckpt convert --dequantize` "
    "gives where it knows the scheme"
)


def averaged(sources: Sequence[Source], weights: Sequence[float]) -> Source:
    """Floats are averaged and keep their dtype. All else comes from the last source.

    So do counters and settings. Quantized weights, other tables of integers and the indices of
    sparse tensors must be the same in all.
    """
    newest = sources[-1]
    roles = roles_of(newest)
    spared, lines = roles.having(Role.COUNTER, Role.SETTING), []
    fixed = dict.fromkeys(_tables(newest.infos()) - spared, _TABLE)
    fixed |= dict.fromkeys(roles.having(Role.QUANTIZED), _QUANTIZED)
    for source in sources[:-1]:
        if mismatches := _mismatches(source, newest, fixed):
            # Python values may come, go and grow, as a list of the losses so far does.
            tensors = (_tensors(source) | _tensors(newest)) - spared
            lines += [line for key, line in mismatches.items() if key in tensors]
    if lines:
        raise InvalidArgumentError(
            "\n  ".join([f"cannot average with {newest.name}:", *lines])
            + "\nLeave these out with --exclude or --strip-optimizer."
        )
    infos, tensors = newest.infos(), _tensors(newest) - spared
    changed = {
        key: info
        for key, info in infos.items()
        if key in fixed or (key in tensors and _has_mean(key, info))
    }
    return _Mean(sources, changed, weights, fixed)


def _tables(infos: Mapping[str, TensorInfo]) -> set[str]:
    """The integers that floats may depend on. Counts are flat, and so are most generators."""

    def is_table(key: str) -> bool:
        name, sparse = readable_name(key), _SPARSE.fullmatch(key)
        if sparse and any(sparse[1] + part in infos for part in ("values", "data")):
            return True
        return len(infos[key].shape) > 1 and _is_variable(key) and not _GENERATOR.search(name)

    return {key for key, info in infos.items() if info.dtype.kind == "int" and is_table(key)}


def _is_variable(key: str) -> bool:
    # TF2's other attributes are not weights: a hash table's rows are in a new order each time.
    return ATTRIBUTES not in key or key.endswith(VALUE_SUFFIX)


def _has_mean(key: str, info: TensorInfo) -> bool:
    return info.dtype.kind in ("float", "complex") and _is_variable(key)


def _tensors(source: Source) -> set[str]:
    return source.infos().keys() - source.about.tree.settings(source.name)


def _mismatches(source: Source, newest: Source, fixed: Mapping[str, str]) -> dict[str, str]:
    ours, theirs = source.infos(), newest.infos()
    lines = {}
    for key in sorted((ours.keys() | theirs.keys()) - {OBJECT_GRAPH_KEY}):
        a, b = ours.get(key), theirs.get(key)
        if a is None or b is None:
            lines[key] = f"{key!r} is missing from {source.name if a is None else newest.name}"
        elif a.dtype != b.dtype or (a.shape != b.shape and (key in fixed or _has_mean(key, a))):
            lines[key] = f"{key!r} is {b.dtype} {b.shape}, but {a.dtype} {a.shape} in {source.name}"
    return lines


class _Mean(Elementwise):
    def __init__(
        self,
        sources: Sequence[Source],
        changed: dict[str, TensorInfo],
        weights: Sequence[float],
        fixed: Mapping[str, str],
    ) -> None:
        super().__init__(sources[-1], changed)
        self.inputs, self._weights, self._fixed = sources, weights, fixed

    @property
    def operands(self) -> Sequence[Source]:
        return self.inputs

    def change_of(self, key: str) -> Hashable:
        """What is tied in every input stays so."""
        return self.changed[key], *(ties.get(key, key) for ties in self._other_ties)

    @cached_property
    def _other_ties(self) -> list[Mapping[str, str]]:
        return [source.ties() for source in self.inputs[:-1]]

    def check(self, keys: Sequence[str]) -> None:
        self.inner.check(keys)
        for source in self.inputs[:-1]:
            source.check([key for key in keys if key in self.changed])

    def kernel(self, key: str, region: Region) -> Kernel:
        return self._shared if key in self._fixed else self._mean

    def _mean(self, block: Block, out: Array) -> None:
        # As real numbers, since complex arithmetic would spread an infinity to the other part.
        *values, out = map(_as_reals, (*block.values, out))
        if [*self._weights] == [1, 1] and out.itemsize in (2, 4) and _halved_sum(values, out):
            return
        wide = np.longdouble if out.itemsize > 4 else np.float64
        terms = (
            widened(rows) if weight == 1 else np.multiply(widened(rows), weight, dtype=wide)
            for rows, weight in zip(values, self._weights, strict=True)
            if weight
        )
        total: Array = next(terms).astype(wide)
        for term in terms:
            total += term
        total /= sum(self._weights)
        cast_into(total, out)

    def _shared(self, block: Block, out: Array) -> None:
        """Codes, scales and indices have no mean, unless they are frozen, as under QLoRA."""
        for key, *rows in zip(block.keys, *block.values, strict=True):
            if len({row.tobytes() for row in rows}) > 1:
                raise InvalidArgumentError(
                    f"cannot average with {self.name}: {key!r} differs between the checkpoints, "
                    f"and {self._fixed[key]}, or leave it out with --exclude."
                )
        out[...] = block.values[-1]


def _halved_sum(pair: Sequence[Array], out: Array) -> bool:
    """One sum in float32 gives the bits that float64 would, unless it overflows."""
    a, b = map(widened, pair)
    total = np.add(a, b, out=None if a is pair[0] else a)
    total *= 0.5
    cast_into(total, out)
    return is_finite(out)


def _as_reals(rows: Array) -> Array:
    return reals(rows) if rows.dtype.kind == "c" else rows
