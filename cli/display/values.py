"""How `ckpt inspect` shows the values of tensors."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from typing import Any

import click
import numpy as np

from ckpt import Checkpoint, Variant
from ckpt.core.dtypes import Array

from .output import say, say_json, terminal_width
from .table import shape_text

_PART = re.compile(r"(.+?)\s*\[([^\[\]]*)\]", re.S)
#: Of a larger tensor only the ends of each axis are shown, as NumPy does.
_MOST_VALUES, _EDGE = 1000, 3
_LONGEST_STRING = 200


def show(checkpoint: Checkpoint, wanted: Sequence[str], full: bool, as_json: bool) -> None:
    parts = [(text, *_split(checkpoint, text)) for text in wanted]
    infos = [checkpoint.info(key) for _, key, _ in parts]  # a mistyped key fails before any output
    report = []
    for number, ((text, key, index), info) in enumerate(zip(parts, infos, strict=True)):
        if as_json:
            array = checkpoint.read(key, index)
            described = {"key": text, "dtype": info.dtype.name, "shape": array.shape}
            report.append(described | {"values": _plain(array, info.dtype.kind).tolist()})
            continue
        array, shape = _shown(checkpoint, key, index, full)
        say(*[""] * bool(number), f"{text}  {info.dtype} {shape_text(shape)}")
        say(*_text(array, info.dtype.kind, full, array.shape != shape).split("\n"))
    if as_json:
        say_json({"tensors": report})


def _split(checkpoint: Checkpoint, text: str) -> tuple[str, Any]:
    """The key and the index in `emb[0:4, :]`. A key may have brackets of its own."""
    if text in checkpoint or not (match := _PART.fullmatch(text)):
        return text, ...
    checkpoint.info(match[1])
    items = [item.strip() for item in match[2].removesuffix(",").split(",")]
    try:
        return match[1], tuple(map(_index_item, items))
    except (ValueError, TypeError):
        raise click.UsageError(
            f"{match[2]!r} is not an index; write integers and slices, as in KEY[0:4, -1]"
        ) from None


def _index_item(text: str) -> Any:
    if ":" in text:
        return slice(*(int(part) if part.strip() else None for part in text.split(":")))
    return ... if text == "..." else None if text == "None" else int(text)


def _shown(
    checkpoint: Checkpoint, key: str, index: Any, full: bool
) -> tuple[Array, tuple[int, ...]]:
    """The values to print, and the shape of those that they stand for."""
    info = checkpoint.info(key)
    if index is not ... or full or info.size <= _MOST_VALUES:
        array = checkpoint.read(key, index)
        return array, array.shape
    # One position more than the two ends, which NumPy then prints as "...".
    picks = [
        np.arange(size) if size <= 2 * _EDGE else np.r_[: _EDGE + 1, size - _EDGE : size]
        for size in info.shape
    ]
    edges = np.empty(tuple(map(len, picks)), info.dtype.dtype)
    for start, chunk in checkpoint.chunks(key):
        within = [pick - at for pick, at in zip(picks, start, strict=True)]
        here = [(at >= 0) & (at < size) for at, size in zip(within, chunk.shape, strict=True)]
        taken = (at[mask] for at, mask in zip(within, here, strict=True))
        edges[np.ix_(*here)] = chunk[np.ix_(*taken)]
    return edges, info.shape


def _text(array: Array, kind: str, full: bool, is_edges: bool) -> str:
    formatter: Any = {"object": repr if full and kind == "string" else _brief}
    return np.array2string(
        _widened(array, kind),
        max_line_width=terminal_width() or 100,
        threshold=sys.maxsize if full else 0 if is_edges else _MOST_VALUES,
        edgeitems=_EDGE,
        formatter=formatter,
    )


def _brief(item: bytes | Variant) -> str:
    if isinstance(item, Variant):
        return f"<variant of {len(item.data)} bytes>"
    rest = f"... ({len(item)} bytes)" if len(item) > _LONGEST_STRING else ""
    return repr(item[:_LONGEST_STRING]) + rest


def _widened(array: Array, kind: str) -> Array:
    """NumPy formats only its own dtypes well."""
    if array.dtype.type.__module__ == "numpy":
        return array
    return array.astype(np.float32 if kind == "float" else np.int8)


def _plain(array: Array, kind: str) -> Array:
    """What JSON can hold: a complex number is a pair, a string is text and a variant is hex."""
    if kind == "complex":
        return np.stack([array.real, array.imag], -1)
    if array.dtype != object:
        return _widened(array, kind)
    texts = [
        item.data.hex() if isinstance(item, Variant) else item.decode("utf-8", "surrogateescape")
        for item in array.flat
    ]
    return np.array(texts, object).reshape(array.shape)
