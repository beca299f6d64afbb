from types import SimpleNamespace

import pytest


@pytest.fixture
def waits(monkeypatch):
    """The pauses between attempts, which are noted and not made."""
    noted = []
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=noted.append))
    return noted
