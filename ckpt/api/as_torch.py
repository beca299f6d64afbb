"""Handing loaded values to a framework."""

from __future__ import annotations

from typing import Any

import numpy as np

from ckpt.core.dtypes import Array
from ckpt.core.tree.containers import map_leaves
from ckpt.errors import InvalidArgumentError, UnimplementedError
from ckpt.frameworks.torch import array_as_torch
from ckpt.fs.private_pages import is_privately_mapped


def as_torch(tree: Any) -> Any:
    """The result of `load` or `load_tree` with PyTorch tensors in place of its numeric arrays.

    They share the arrays' memory where PyTorch can use it. All else is left as it is.
    Those of a load with `mmap` may be written to, which never changes the file.
    """
    tensors: dict[int, Any] = {}

    def once(leaf: Any) -> Any:
        """Tied keys stay tied even if their array has to be copied."""
        if not isinstance(leaf, np.ndarray) or leaf.dtype == object:
            return leaf
        if id(leaf) not in tensors:
            tensors[id(leaf)] = leaf, _as_tensor(leaf)
        return tensors[id(leaf)][1].detach()

    return map_leaves(tree, once)


def _as_tensor(leaf: Array) -> Any:
    if not leaf.flags.writeable and is_privately_mapped(leaf):
        leaf = leaf.view()
        leaf.flags.writeable = True
    try:
        return array_as_torch(leaf)
    except ImportError:
        raise UnimplementedError("as_torch needs PyTorch: pip install torch") from None
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise InvalidArgumentError(f"PyTorch cannot hold {leaf.dtype}; cast it first") from error
