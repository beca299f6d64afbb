from dataclasses import replace

import pytest

from ckpt.fs.local import LocalFileSystem


@pytest.fixture
def tune(monkeypatch):
    """Change the local filesystem's capabilities, so that small data takes every path."""
    usual = LocalFileSystem.capabilities
    return lambda **changes: monkeypatch.setattr(
        LocalFileSystem, "capabilities", replace(usual, **changes)
    )
