from dataclasses import replace

import pytest

from ckpt.fs.backends.local import LocalFileSystem


@pytest.fixture
def tune(monkeypatch):
    """Change the local filesystem's capabilities, so that small data takes every path."""
    usual = LocalFileSystem.capabilities
    monkeypatch.setattr("ckpt.storage.reading.plan._RUN_BYTES", 1)
    return lambda **changes: monkeypatch.setattr(
        LocalFileSystem, "capabilities", replace(usual, **changes)
    )
