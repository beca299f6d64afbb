"""Paddle's state dicts: pickles of NumPy arrays, with two tables among them.

StructuredToParameterName@@    each key's name in the program, by which an optimizer knows it
UnpackBigParamInfor@@          for an array of over 1 GB, before protocol 4: its shape, and the keys
                               of the flat slices that it was cut into
"""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Any

import numpy as np

from ckpt.core.dtypes import BY_NAME
from ckpt.formats.torch.storages import StoredTensor, described, place_of, untyped, view_of
from ckpt.storage.reading.plan import c_strides

NAMES, _SPLIT = "StructuredToParameterName@@", "UnpackBigParamInfor@@"
#: Among what a pickle has that was simplified, it tells a file of Paddle's that is no state dict.
TENSOR = "a tensor of Paddle's"


def without_tables(saved: dict[Any, Any]) -> dict[str, str]:
    """Make the state dict that Paddle would load, in place. Gives the metadata: its names.

    Raises ValueError.
    """
    try:
        for key, split in saved.pop(_SPLIT, {}).items():
            slices = [saved.pop(part) for part in split["slices"]]
            saved[key] = _joined(slices, split["OriginShape"])
        return {NAMES: json.dumps(saved.pop(NAMES))} if NAMES in saved else {}
    except (TypeError, LookupError, AttributeError):
        raise ValueError("its tables are not those of Paddle") from None


def as_paddle_sees(leaf: Any) -> Any:
    """NumPy has no bfloat16, so Paddle hands it the bits as uint16."""
    bfloat16 = BY_NAME["bfloat16"]
    if type(leaf) is StoredTensor and leaf.info.dtype == "uint16":
        info = replace(leaf.info, dtype=bfloat16)
        return StoredTensor(info, leaf.storage, leaf.first, leaf.strides)
    is_bits = isinstance(leaf, np.ndarray) and leaf.dtype == np.uint16
    return leaf.view(bfloat16.dtype) if is_bits else leaf


def _joined(slices: list[Any], shape: Any) -> Any:
    if all(isinstance(each, np.ndarray) for each in slices):
        return np.concatenate(slices).reshape(shape)
    info, parts, count = described(slices[0].info.dtype.name, shape), list[Any](), 0
    for each in slices:  # only the last may be short enough to be in memory
        is_stored = type(each) is StoredTensor
        dtype, (size,) = (
            (each.info.dtype.dtype, each.info.shape) if is_stored else (each.dtype, each.shape)
        )
        if dtype != info.dtype.dtype or (is_stored and each.storage.place.big_endian):
            raise ValueError("the slices of an array are of different dtypes")
        parts += each.storage.place.parts if is_stored else [each.tobytes()]
        count += size
    if count != info.size:
        raise ValueError(f"slices of {count} elements are no array of {info.shape}")
    storage = untyped("", info.nbytes, place_of(parts, info.nbytes))
    return view_of(storage, 0, info.shape, c_strides(info.shape), dtype=info.dtype.name)
