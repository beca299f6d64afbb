"""Keras 3 goes by a file's name to tell which of its two HDF5 layouts to expect."""

from __future__ import annotations

import re

from ckpt.core.keys import OBJECT_GRAPH_KEY, some
from ckpt.core.source import Source

WEIGHTS_SUFFIX = ".weights.h5"

#: Such as `layers/dense/vars/0`. Keras 2's layout has the weights' names instead.
_KERAS3_KEY = re.compile(r"(?:.+/)?vars/[^/]+")


def has_keras3_layout(source: Source) -> bool:
    return bool(source.infos()) and not _outside_layout(source)


def name_fault(name: str, source: Source) -> str | None:
    """Why Keras would not load these tensors from an HDF5 file of this name, as it seems to."""
    if name.endswith(WEIGHTS_SUFFIX) and (others := _outside_layout(source)):
        advice = ", with format='keras' (--format keras)" * (OBJECT_GRAPH_KEY in others)
        return (
            f"under that name Keras 3 loads only its own layout, with keys such as "
            f"'layers/dense/vars/0' and not {some(others, 2)}; end the name in a plain .h5{advice}"
        )
    return None


def _outside_layout(source: Source) -> list[str]:
    return [key for key in source.infos() if not _KERAS3_KEY.fullmatch(key)]
