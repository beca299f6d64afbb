"""Reading the saved nesting, whose form core/tree.py describes, leaf by leaf."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ckpt.core.limits import MAX_NESTING
from ckpt.core.parsing import parse_json
from ckpt.errors import DataLossError

#: The names that lead to a leaf, and its [kind, key] pair, which is part of the parsed nesting.
Leaf = tuple[tuple[str, ...], list[Any]]


def parse_nesting(structure: str, where: str) -> tuple[Any, list[Leaf]]:
    try:
        root = parse_json(structure)
        return root, list(_leaves(root, ()))
    except (ValueError, TypeError, RecursionError) as error:
        raise DataLossError(
            f"{where}: the saved nesting is damaged ({error!r}); load() still gives the tensors"
        ) from error


def _leaves(node: Any, route: tuple[str, ...]) -> Iterator[Leaf]:
    kind, content = node
    if len(route) > MAX_NESTING:
        raise ValueError(f"it is nested over {MAX_NESTING} deep")
    if kind in ("dict", "list", "tuple"):
        for name, child in content if kind == "dict" else enumerate(content):
            yield from _leaves(child, (*route, str(name)))
    elif route and isinstance(node, list) and (kind == "none" or isinstance(content, str)):
        yield route, node
    else:
        raise ValueError(f"{node!r} is not a leaf")
