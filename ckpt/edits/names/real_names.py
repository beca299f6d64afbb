"""What a program called its TF2 variables: `dense/kernel` for the key `variables/0/...`.

Only the object graph has these names. TensorFlow does not keep them unique.
"""

from __future__ import annotations

import re
import warnings
from collections import Counter
from collections.abc import Collection
from functools import cache

from ckpt.core.keys import aliases, readable_name, some
from ckpt.core.selection import Patterns, select
from ckpt.core.source import Source, has_object_graph
from ckpt.errors import DataLossError, PathNotFoundError, PermissionDeniedError

#: What TensorFlow and Keras call a variable that was given no name.
_NAMELESS = re.compile(r"([Vv]ariable(_\d+)?)?")


def real_names(source: Source) -> dict[str, str]:
    """The real names that say more than their keys, by key. An unreadable graph gives none."""
    if not has_object_graph(source):
        return {}
    from ckpt.tensorflow.object_graph import variable_names

    try:
        names = variable_names(source)
    except (DataLossError, PathNotFoundError, PermissionDeniedError):
        return {}
    keys = source.infos()
    return {
        key: name
        for key, name in names.items()
        if key in keys and not _NAMELESS.fullmatch(name) and name != readable_name(key)
    }


def real_aliases(source: Source) -> dict[str, str]:
    """The real names that stand for one tensor and no other, with its key."""
    if not (names := real_names(source)):
        return {}
    uses = Counter([*names.values(), *source.infos(), *aliases(source.infos())])
    return {name: key for key, name in names.items() if uses[name] == 1}


def select_in(source: Source, include: Patterns, exclude: Patterns) -> list[str]:
    """`select`, which reads the real names only for a pattern that fits no key."""
    return select(source.infos(), include, exclude, source.name, cache(lambda: real_names(source)))


def warn_of_shared_names(source: Source, keys: Collection[str]) -> None:
    unique = real_aliases(source)
    shared = {name for key, name in real_names(source).items() if key in keys} - unique.keys()
    if shared:
        warnings.warn(
            f"{source.name}: several tensors are called {some(sorted(shared))}, "
            "so these go by their keys",
            stacklevel=4,
        )
