"""Carrying a file's attributes through an edit. A Keras model's architecture is among them."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import h5py

from ckpt.formats.hdf5 import dtype_codes
from ckpt.formats.hdf5.names import MANIFEST, MANIFEST_CRC

#: By the path of a group or dataset. The root's is "".
Attributes = dict[str, dict[str, Any]]


@dataclass
class Skeleton:
    """A file without its tensors."""

    #: Every group, since even an empty one may be looked for.
    groups: Attributes = field(default_factory=dict)
    datasets: Attributes = field(default_factory=dict)

    @classmethod
    def of(cls, file: h5py.File) -> Skeleton:
        """The walk follows only hard links, and so stays in the file."""
        skeleton = cls({"": _attributes(file, MANIFEST, MANIFEST_CRC)})

        def visit(path: str | bytes, item: Any) -> None:
            if isinstance(path, str) and isinstance(item, h5py.Group):
                skeleton.groups[path] = _attributes(item)
            elif isinstance(path, str) and isinstance(item, h5py.Dataset):
                labelled = dtype_codes.DTYPE in item.attrs
                own = (dtype_codes.DTYPE, dtype_codes.SHAPE) if labelled else ()
                skeleton.datasets[path] = _attributes(item, *own)

        file.visititems(visit)
        return skeleton

    def homes(self, moves: Mapping[str, str]) -> dict[str, str]:
        """The new path of each group, given those of the datasets that are kept.

        A group goes where its datasets go, and is gone if they all are. One that never had any
        stays with its parent.
        """
        homes = {"": ""}
        for old, new in moves.items():
            for group in _groups_above(old):
                depth_below = old.count("/") - group.count("/")
                if new.startswith(f"{group}/"):
                    homes[group] = group
                elif new.count("/") + 1 >= depth_below:
                    homes.setdefault(group, "/".join(new.split("/")[:-depth_below]))
        filled = {group for path in [*self.datasets, *moves] for group in _groups_above(path)}
        for group in sorted(self.groups.keys() - filled - {""}):
            parent, name = posixpath.split(group)
            if parent in homes:
                homes[group] = posixpath.join(homes[parent], name)
        return {group: home for group, home in homes.items() if group in self.groups}

    def moved(self, moves: Mapping[str, str], homes: Mapping[str, str]) -> Skeleton:
        result = Skeleton(datasets={new: self.datasets.get(old, {}) for old, new in moves.items()})
        for group, home in homes.items():
            result.groups.setdefault(home, {}).update(self.groups[group])
        return result

    def attach(self, file: h5py.File) -> None:
        """Store the groups and attributes in a file that has the datasets already."""
        for path, attributes in self.groups.items():
            if self.datasets.keys().isdisjoint([path, *_groups_above(path)]):
                file.require_group(path or "/").attrs.update(attributes)
        for path, attributes in self.datasets.items():
            if attributes:
                file[path].attrs.update(attributes)


def _groups_above(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


def _attributes(item: Any, *but: str) -> dict[str, Any]:
    names = (name for name in item.attrs if name not in but)
    return {name: item.attrs[name] for name in names if is_carried(item.attrs.get_id(name))}


def is_carried(attribute: h5py.h5a.AttrID) -> bool:
    """Whether an attribute holds plain values. A reference is an address in the old file."""
    try:
        dtype = attribute.dtype
    except (TypeError, ValueError):  # NumPy has no such type
        return False
    return not dtype.hasobject or h5py.check_string_dtype(dtype) is not None
