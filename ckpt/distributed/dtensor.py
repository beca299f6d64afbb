"""Which box of a DTensor this rank holds."""

from __future__ import annotations

from typing import Any

from ckpt.core.geometry import Box
from ckpt.frameworks.torch import TorchAdapter


def is_dtensor(leaf: object) -> bool:
    return TorchAdapter().accepts(type(leaf)) and hasattr(leaf, "device_mesh")


def local_part(tensor: Any) -> tuple[Any, Box] | None:
    return next(iter(TorchAdapter().slices(tensor) or ()), None)
