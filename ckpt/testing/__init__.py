"""For authors of plugins and of code that uses storage: conformance suites, and a watcher."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ckpt.testing.sample import SAMPLE_FILES
from ckpt.testing.watcher import Request, WatchedFileSystem

if TYPE_CHECKING:
    from ckpt.testing.filesystem_reading import ReadOnlyConformance
    from ckpt.testing.filesystem_writing import Conformance
    from ckpt.testing.format_reading import ReadOnlyFormatConformance
    from ckpt.testing.format_writing import FormatConformance

__all__ = [
    "SAMPLE_FILES",
    "Conformance",
    "FormatConformance",
    "ReadOnlyConformance",
    "ReadOnlyFormatConformance",
    "Request",
    "WatchedFileSystem",
]

_SUITES = {
    "Conformance": "filesystem_writing",
    "ReadOnlyConformance": "filesystem_reading",
    "FormatConformance": "format_writing",
    "ReadOnlyFormatConformance": "format_reading",
}


def __getattr__(name: str) -> Any:
    """Only the suites need pytest."""
    if name not in _SUITES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import pytest

    modules = [f"{__name__}.{module}" for module in _SUITES.values()]
    pytest.register_assert_rewrite(*(module for module in modules if module not in sys.modules))
    return getattr(import_module(f"{__name__}.{_SUITES[name]}"), name)
