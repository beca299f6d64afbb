"""The values that are no tensors to DCP, which pickles them and loads them as they are."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ckpt.core.source import Source
from ckpt.core.tree.containers import map_leaves
from ckpt.core.tree.nodes import NUMPY, SCALAR, Branch, branches_of, stored_leaves
from ckpt.formats.torch.pickler import Call, NumpyValue, Placeholder
from ckpt.formats.torch.writer import Classes

_PATHS = {"path": "PosixPath", "posix_path": "PurePosixPath", "windows_path": "PureWindowsPath"}
#: A pickle is made in memory, so a larger array is written as a tensor.
_MOST_ARRAY_BYTES = 1 << 20


class PickledClasses(Classes):
    """DCP loads without `weights_only`, so it takes more classes than a file of `torch.save`."""

    def revived(self, types: tuple[str, ...], value: Any) -> Any:
        if (kind := types[-1]) in _PATHS and type(value) is str:
            return Call("pathlib", _PATHS[kind], (value,))
        if kind in ("set", "frozenset") and type(value) is list and not tensors_in(value):
            return Call("builtins", kind, (value,))
        return super().revived(types, value)


def tensors_in(value: Any) -> list[Placeholder]:
    leaves: list[Any] = []
    map_leaves(value, leaves.append)
    return [leaf for leaf in leaves if type(leaf) is Placeholder]


def numpy_values(source: Source) -> dict[str, NumpyValue]:
    """What the tree knows to have been NumPy's, such as a rate from `np.cos`."""
    keys = [
        leaf.key
        for _, leaf in source.about.tree.leaves(source.name)
        if leaf.types[-1:] in ((SCALAR,), (NUMPY,))
        if leaf.kind == "array" and leaf.key and (info := source.info(leaf.key))
        if info.nbytes <= _MOST_ARRAY_BYTES
        if info.dtype.dtype.isbuiltin == 1  # one of ml_dtypes would need that package to load
    ]
    return dict(zip(keys, map(NumpyValue, source.borrow(keys)), strict=True))


def deques(source: Source) -> dict[str, str]:
    """DCP's load would find none of these, as each is saved in parts."""
    root = source.about.tree.root(source.name)
    keys = filter(source.info, _in_deques(root) if root else ())
    return dict.fromkeys(keys, "ckpt writes no deque for DCP; save it as a list")


def _in_deques(root: Branch) -> Iterator[str]:
    for branch in branches_of(root):
        if "deque" in branch.types:
            yield from (leaf.key for leaf in stored_leaves(branch) if leaf.key)
