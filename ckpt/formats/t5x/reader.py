"""Opening a T5X checkpoint: {"version": 3, "optimizer": tree} in a Flax file.

A large array is a tensorstore spec there, which names a zarr 2 folder beside the file.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import msgspec

from ckpt.core.dtypes import BY_NAME
from ckpt.core.source import Source
from ckpt.formats.common.nested import LOST, NestedSource, StoredArray
from ckpt.formats.flax.scan import scan
from ckpt.formats.orbax.stores import plain_files
from ckpt.formats.orbax.zarr import Arrays, as_model
from ckpt.storage.options import ReadOptions
from ckpt.storage.versioned_files import VersionedFile


class _Place(msgspec.Struct):
    path: str = ""


class _Spec(msgspec.Struct):
    kvstore: _Place
    metadata: dict[str, Any] = {}
    dtype: str | None = None
    path: str = ""


def open_t5x(file: VersionedFile, options: ReadOptions) -> Source:
    source = NestedSource(file, "t5x", options)
    store = plain_files(file.location.parent)
    arrays = Arrays(store, source.number_of, source.note_trailing, options.verify, True)
    top = scan(file, source, lambda value: value)

    def resolved(value: Any, key: str) -> Any:
        if not isinstance(value, dict):
            return value
        if value.get("driver") != "zarr":
            return {name: resolved(child, f"{key}/{name}") for name, child in value.items()}
        with source.parsing(f"{file.location}: {key[1:]!r}"):
            return _array(arrays, as_model(value, _Spec), top.get("version"))
        return LOST

    tree = top.get("optimizer")
    return source.holding(resolved(tree if isinstance(tree, dict) else top, ""))


def _array(arrays: Arrays, spec: _Spec, version: object) -> StoredArray:
    # The spec may name the bucket that it was saved to. Its folder is beside the file all the same.
    name = f"{spec.kvstore.path}/{spec.path}".rstrip("/").rpartition("/")[2]
    has_dtype = spec.dtype or "dtype" in spec.metadata
    if not has_dtype or arrays.store(f"{name}/.zarray") is not None:
        array = arrays.named(name)
    else:
        array = arrays.of_zarr2(name, {"dtype": spec.dtype, **spec.metadata})
    if version in (1, 2) and array.info.dtype == "uint16":  # as these versions stored bfloat16
        return replace(array, info=replace(array.info, dtype=BY_NAME["bfloat16"]))
    return array
