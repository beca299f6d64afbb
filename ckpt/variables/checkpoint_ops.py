"""The ops that write, read and merge bundles."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ckpt.api.opening import read_afresh
from ckpt.core.dtypes import Array, as_dtype
from ckpt.core.geometry import Box, Shape, region_of, whole
from ckpt.core.keys import decode_key, missing_key
from ckpt.core.source import Source, shape_fault, stream
from ckpt.core.tiling import cover_fault
from ckpt.errors import Error, InvalidArgumentError
from ckpt.formats.bundle.file_names import index_file
from ckpt.formats.bundle.merge import merge_bundles
from ckpt.formats.bundle.writer import BundleWriter
from ckpt.frameworks.in_memory import InMemory
from ckpt.fs.location import Location
from ckpt.fs.resolving.resolve import StorageOptions, resolve
from ckpt.saving.destination import Destination
from ckpt.tensorflow.slice_keys import WHOLE_AXIS, Extents, box_of

_NUMBER = "[0-9]{1,19}"
_EXTENT = f"(?:-|{_NUMBER},{_NUMBER})"
_SPEC = re.compile(f"((?:{_NUMBER} )+)({_EXTENT}(?::{_EXTENT})*)")


class _Spec(NamedTuple):
    full_shape: Shape
    extents: Extents
    box: Box


def save_v2(
    prefix: Any,
    tensor_names: Any,
    shape_and_slices: Any,
    tensors: Any,
    name: str | None = None,
    *,
    storage_options: StorageOptions = None,
) -> None:
    """Write values as a bundle of one shard. Its slices may leave gaps for a merge to fill.

    A spec is "" for a whole tensor, or such as "4 3 2,2:-": rows 2 and 3 of shape (4, 3).
    """
    target = Destination.at_prefix(_location(prefix, storage_options))
    entries = []
    for key, spec, tensor in _entries(tensor_names, shape_and_slices, tensors, "tensors"):
        source = InMemory({key: tensor})
        info = source.infos()[key]
        if spec and (fault := shape_fault(spec.full_shape, info.dtype)):
            raise InvalidArgumentError(f"cannot save {key!r}: {fault}")
        if spec and spec.box.shape != info.shape:
            raise InvalidArgumentError(
                f"{key!r} has shape {info.shape}, but its slice {spec.box} has {spec.box.shape}"
            )
        entries.append((source, spec))
    with BundleWriter(target.begin(), partial=True) as writer:
        for source, spec in entries:
            for key, info, chunks in stream(source):
                if spec is None or spec.full_shape == info.shape:
                    writer.add(key, info, chunks)
                else:
                    writer.add_slice(key, info, chunks, spec.full_shape, spec.extents)


def restore_v2(
    prefix: Any,
    tensor_names: Any,
    shape_and_slices: Any,
    dtypes: Any,
    name: str | None = None,
    *,
    storage_options: StorageOptions = None,
) -> list[Array]:
    """Read tensors, or any slices of them, however they were stored. Never casts."""
    entries = _entries(tensor_names, shape_and_slices, dtypes, "dtypes")
    wanted = [(key, spec, as_dtype(dtype)) for key, spec, dtype in entries]

    def read(source: Source) -> list[Array]:
        regions = []
        for key, spec, dtype in wanted:
            if (info := source.info(key)) is None:
                raise missing_key(f"{source.name} has no tensor {key!r}", key, source.infos())
            shape, box = (spec.full_shape, spec.box) if spec else (info.shape, whole(info.shape))
            if (dtype, shape) != (info.dtype, info.shape):
                raise InvalidArgumentError(
                    f"{source.name}: {key!r} is {info.dtype} {info.shape}, not {dtype} {shape}"
                )
            if info.slices and (fault := cover_fault(info.slices, box)):
                raise InvalidArgumentError(f"{source.name}: cannot read {key!r}: {fault}")
            regions.append((key, region_of(box)))
        source.check([key for key, spec, _ in wanted if spec is None])
        requests = [source.allocate(key, region) for key, region in regions]
        source.fill(requests)
        return [request.out for request in requests]

    return read_afresh(_location(prefix, storage_options), read)


def merge_v2_checkpoints(
    checkpoint_prefixes: Any,
    destination_prefix: Any,
    delete_old_dirs: bool = True,
    allow_missing_files: bool = False,
    name: str | None = None,
    *,
    storage_options: StorageOptions = None,
) -> None:
    """Join bundles into one, then delete them and, by default, the folders that this empties."""
    target = Destination.at_prefix(_location(destination_prefix, storage_options))
    listed = _items(checkpoint_prefixes, "checkpoint_prefixes")
    parts = [_location(prefix, storage_options) for prefix in listed]
    present = []
    for part in parts:
        if index_file(part).exists():
            present.append(part)
        elif not allow_missing_files:
            raise InvalidArgumentError(
                f"there is no bundle {part} to merge; allow_missing_files=True passes over it"
            )
    merge_bundles(present, target.begin(), target.options, target.admit_written, gaps_allowed=True)
    for folder in (part.parent for part in parts if delete_old_dirs):
        with suppress(Error):  # tidying up, after the merge has succeeded
            if folder.fs.capabilities.directories and not folder.children():
                folder.delete()


def _entries(keys: Any, specs: Any, values: Any, what: str) -> list[tuple[str, _Spec | None, Any]]:
    lists = _items(keys, "tensor_names"), _items(specs, "shape_and_slices"), _items(values, what)
    if len(set(map(len, lists))) > 1:
        raise InvalidArgumentError(
            f"tensor_names, shape_and_slices and {what} differ in length: {list(map(len, lists))}"
        )
    return [
        (_text(key), _parse_spec(_text(key), _text(spec)), value)
        for key, spec, value in zip(*lists, strict=True)
    ]


def _parse_spec(key: str, text: str) -> _Spec | None:
    if not text:
        return None
    try:
        if not (parsed := _SPEC.fullmatch(text)):
            raise ValueError("write the full shape, then start,length or - for each axis")
        shape = tuple(map(int, parsed[1].split()))
        pairs = (extent.partition(",") for extent in parsed[2].split(":"))
        extents = tuple((int(start), int(size)) if size else WHOLE_AXIS for start, _, size in pairs)
        if any(size == 0 for _, size in extents):
            raise ValueError("a length must be at least 1")
        return _Spec(shape, extents, box_of(extents, shape))
    except ValueError as error:
        raise InvalidArgumentError(
            f"{key!r}: {text!r} is not a slice such as '4 3 2,2:-': {error}"
        ) from None


def _items(items: Any, what: str) -> list[Any]:
    one = isinstance(items, str | bytes) or getattr(items, "shape", None) == ()
    if one or not isinstance(items, Iterable):
        raise InvalidArgumentError(f"{what} must be a list, not {items!r}")
    return list(items)


def _text(text: Any) -> str:
    if hasattr(text, "__array__") and np.ndim(text) == 0:
        text = np.asarray(text).item()
    if not isinstance(text, str | bytes):
        raise InvalidArgumentError(f"expected a string, not {text!r}")
    return text if isinstance(text, str) else decode_key(text)


def _location(prefix: Any, storage_options: StorageOptions) -> Location:
    return resolve(prefix if isinstance(prefix, os.PathLike) else _text(prefix), storage_options)
