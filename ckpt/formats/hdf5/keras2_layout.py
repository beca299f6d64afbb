"""Keeping an edited HDF5 file one that Keras loads.

Keras 2's layout, which Keras 3 reads too, lists the layers and each one's weights in attributes.
Those lists must follow the edit.
"""

from __future__ import annotations

import posixpath
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from ckpt.core.keys import some
from ckpt.core.source import TensorInfo
from ckpt.formats.hdf5 import dtype_codes
from ckpt.formats.hdf5.attributes import Skeleton

_LISTS = ("layer_names", "weight_names")
_OPTIMIZER = "optimizer_weights"


def relist(skeleton: Skeleton, homes: Mapping[str, str], moves: Mapping[str, str]) -> list[str]:
    """Make the lists name the new paths, and give the model's parts that they cannot name."""
    lost, new_paths = [], {**homes, **moves}
    for group, attributes in skeleton.groups.items():
        for name in _LISTS:
            if (old := _taken_list(attributes, name)) is None:
                continue
            names, start = [], posixpath.join(homes.get(group, ""), "")
            paths = [posixpath.join(group, each) for each in old]
            # An optimizer may go, but Keras assigns what is left of it by position.
            may_go = group == _OPTIMIZER and not any(path in new_paths for path in paths)
            for path in paths:
                if path in new_paths and new_paths[path].startswith(start):
                    names.append(new_paths[path].removeprefix(start))
                elif not may_go and (name == "weight_names" or path in new_paths):
                    lost.append(path)
            attributes[name] = np.array([each.encode() for each in names], "S")
    return lost


def listed_weights(skeleton: Skeleton) -> list[str]:
    """The paths of the model's weights, once `relist` has run."""
    return [
        posixpath.join(group, name.decode())
        for group, attributes in skeleton.groups.items()
        for name in attributes.get("weight_names", ())
    ]


def faults(
    lost: list[str],
    changes: Mapping[str, tuple[TensorInfo, TensorInfo]],
    labelled: Collection[str] = (),
) -> list[str]:
    """Why Keras will not load the model, given its weights' old and new forms.

    `labelled` names the dtypes that HDF5 lacks and that Keras reads all the same.
    """
    reshaped = [path for path, (old, new) in changes.items() if old.shape != new.shape]
    retyped = {path: new for path, (old, new) in changes.items() if old.dtype != new.dtype}
    opaque = [path for path, new in retyped.items() if _is_opaque(new, labelled)]
    rounded = [path for path in retyped if changes[path][0].dtype.kind == "int"]
    rounded = [path for path in rounded if retyped[path].dtype.kind != "int"]
    found = {
        "its layers lack {}": lost,
        "{} changed shape": reshaped,
        "this layout has no dtype for {}; use float16": opaque,
        "{} must hold integers": rounded,
    }
    return [text.format(some(paths, 3)) for text, paths in found.items() if paths]


def faults_without_lists(keys: Iterable[str]) -> list[str]:
    """Why Keras will not load tensors that come from another format, if they are its weights."""
    if weight := next(filter(_is_weight, keys), None):
        return [f"only its own .h5 has the lists that name weights such as {weight!r}; edit that"]
    return []


def _is_weight(key: str) -> bool:
    """As in `model_weights/dense/sequential/dense/kernel` or `dense/dense/kernel:0`."""
    names = key.removeprefix("model_weights/").split("/")
    is_marked = key.startswith("model_weights/") or key.endswith(":0")
    return is_marked and len(names) > 2 and names[0] == names[-2]


def _is_opaque(info: TensorInfo, labelled: Collection[str]) -> bool:
    return info.dtype.kind == "float" and dtype_codes.stored_as(info.dtype)[1] not in (
        None,
        *labelled,
    )


def _taken_list(attributes: dict[str, Any], name: str) -> list[str] | None:
    """Removes the list from the attributes. One of over 64 KB is in several, which are numbered."""
    parts = [attributes.pop(name)] if name in attributes else []
    while (numbered := f"{name}{len(parts)}") in attributes:
        parts.append(attributes.pop(numbered))
    items = (item for part in parts for item in np.ravel(part))
    texts = [item.decode() if isinstance(item, bytes) else str(item) for item in items]
    return texts if parts else None
