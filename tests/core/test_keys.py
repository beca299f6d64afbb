import pickle
import re

import numpy as np
import pytest

import ckpt
from ckpt import errors
from ckpt.core.dtypes import BY_NAME, as_dtype
from ckpt.core.keys import aliases, natural_order, readable_names
from ckpt.core.selection import select
from ckpt.core.sizes import format_size, parse_size

VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
KEYS = ["enc/0/w", "enc/0/w/Adam", "dec/w", "x[0]", "new\nline", "net/a.Sb" + VALUE]


@pytest.mark.parametrize(
    ("include", "exclude", "expected"),
    [
        ("enc/*", None, ["enc/0/w", "enc/0/w/Adam"]),
        ("*/w", "dec*", ["enc/0/w"]),
        ("x[0]", None, ["x[0]"]),
        (re.compile("Ad"), None, ["enc/0/w/Adam"]),
        (lambda key: len(key) < 6, None, ["dec/w", "x[0]"]),
        (["dec/w", re.compile("^x")], "nothing", ["dec/w", "x[0]"]),
        (r"new\nline", None, ["new\nline"]),
        ("net/a/b", None, ["net/a.Sb" + VALUE]),
        (None, ["*w*", "x*", "net/*/b"], []),
    ],
)
def test_selection(include, exclude, expected):
    assert select(KEYS, include, exclude) == expected


@pytest.mark.parametrize("include", ["dec/v", ["x*", "dec/v"]])
def test_a_pattern_that_matches_nothing_shows_near_misses(include):
    with pytest.raises(ckpt.KeyNotFoundError, match="did you mean 'dec/w'"):
        select(KEYS, include, None)


def test_a_readable_name_never_shadows_another_tensor():
    keys = ["a" + VALUE, "a", "b/c" + VALUE, "b.Sc" + VALUE, "d..e" + VALUE, "t\tb", r"t\tb"]
    assert readable_names(keys) == {"d..e" + VALUE: "d.e"}
    assert aliases(keys) == {"d.e": "d..e" + VALUE}


def test_natural_order():
    names = ["1", "layer", "layer_2/w", "layer_10/w", "layer_" + "9" * 5000]
    assert sorted(names, key=natural_order) == names


def test_sizes():
    texts = ["500MB", "2 GiB", "1.5k", "7", 2e9]
    assert list(map(parse_size, texts)) == [500_000_000, 2 << 30, 1500, 7, 2 * 10**9]
    assert list(map(format_size, [999, 999_999, 1_250_000])) == ["999 B", "1.0 MB", "1.2 MB"]
    for wrong in "big", 0, "-1MB":
        with pytest.raises(ckpt.InvalidArgumentError):
            parse_size(wrong)


def test_a_dtype_equals_its_name_and_its_numpy_dtype():
    float32 = BY_NAME["float32"]
    assert float32 == np.float32 and float32 == "float32" and np.dtype("f4") == float32
    assert float32 != np.float64 and BY_NAME["qint8"] != BY_NAME["int8"]
    assert as_dtype(">f4") is float32 is pickle.loads(pickle.dumps(float32))


@pytest.mark.parametrize("name", errors.__all__)
def test_errors_pickle_and_print_plainly(name):
    error = pickle.loads(pickle.dumps(getattr(ckpt, name)("no 'x' here")))
    assert type(error).__name__ == name and str(error) == "no 'x' here"
    assert isinstance(error, ckpt.Error)
    assert isinstance(type(error).__new__(type(error), "as tblib unpickles"), type(error))
