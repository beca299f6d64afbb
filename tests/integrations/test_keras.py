"""The Keras example. tests/frameworks/keras_checks.py has the callback's other tests."""

from importlib.util import find_spec

import pytest

from tests.resuming import assert_resumes_to_the_same_bits

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize("backend", ["tensorflow", "jax", "torch"])
def test_the_example_resumes_to_the_same_bits(backend, tmp_path, monkeypatch):
    if not (find_spec("keras") and find_spec(backend)):
        pytest.skip(f"needs Keras and {backend}")
    monkeypatch.setenv("KERAS_BACKEND", backend)
    last = assert_resumes_to_the_same_bits("keras_regression.py", tmp_path)
    assert last["model/optimizer/_iterations"] == 12
