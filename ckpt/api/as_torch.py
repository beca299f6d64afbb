"""Handing loaded values to a framework."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ckpt.errors import InvalidArgumentError, UnimplementedError
from ckpt.frameworks.values import array_as_torch


def as_torch(tree: Any) -> Any:
    """The result of `load` or `load_tree` with PyTorch tensors in place of its numeric arrays.

    They share the arrays' memory where PyTorch can use it. All else is left as it is.
    """
    if isinstance(tree, Mapping):
        return {name: as_torch(value) for name, value in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(map(as_torch, tree))
    if not isinstance(tree, np.ndarray) or tree.dtype == object:
        return tree
    try:
        return array_as_torch(tree)
    except ImportError:
        raise UnimplementedError("as_torch needs PyTorch: pip install torch") from None
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise InvalidArgumentError(f"PyTorch cannot hold {tree.dtype}; cast it first") from error
