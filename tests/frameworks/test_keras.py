"""Keras chooses its backend as it is imported, so each backend gets a process of its own."""

from importlib.util import find_spec

import pytest

from tests.resuming import alone

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize("backend", ["tensorflow", "jax", "torch"])
def test_keras(backend, tmp_path, monkeypatch):
    if not (find_spec("keras") and find_spec(backend)):
        pytest.skip(f"needs Keras and {backend}")
    monkeypatch.setenv("KERAS_BACKEND", backend)
    options = ["-q", "-p", "no:cacheprovider", "--basetemp", tmp_path / "checks"]
    options += [] if backend == "torch" else ["-k", "not on_torch"]
    (run,) = alone("-m", "pytest", "tests/frameworks/keras_checks.py", *options)
    assert run.returncode == 0, run.stdout + run.stderr
