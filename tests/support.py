from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ckpt.tensorflow.table import encode_table

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "fixtures"


def build_table(items):
    return encode_table([key for key, _ in items], [value for _, value in items])


def assert_same(actual, expected, name="the array"):
    """Equal dtypes, shapes and bits, for two arrays or two mappings of them."""
    if isinstance(expected, Mapping):
        assert sorted(actual) == sorted(expected)
        for key in expected:
            assert_same(actual[key], expected[key], repr(key))
        return
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
    if expected.dtype == object:
        assert actual.tolist() == expected.tolist(), name
    elif actual.tobytes() != expected.tobytes():
        raise AssertionError(f"{name} differs:\n{actual!r}\n{expected!r}")
