"""The registry of formats, what a path means, and a folder for each format.

The public names are for adding a format: see `Format`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ckpt.formats.plugins.interface import (
        Contents,
        File,
        Folder,
        FolderClaim,
        Format,
        Sharded,
        StoredTensor,
        Tensors,
    )
    from ckpt.formats.registry import names, register, unregister

__all__ = [
    "Contents",
    "File",
    "Folder",
    "FolderClaim",
    "Format",
    "Sharded",
    "StoredTensor",
    "Tensors",
    "names",
    "register",
    "unregister",
]


def __getattr__(name: str) -> Any:
    """The names load on first use, since `ckpt fs` needs a bundle's file names but not NumPy."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = "registry" if name.islower() else "plugins.interface"
    return getattr(import_module(f"{__name__}.{home}"), name)
