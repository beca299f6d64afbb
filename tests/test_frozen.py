"""Whatever a release wrote keeps opening, whole."""

import numpy as np
import pytest

import ckpt
from fixtures import values
from fixtures.make_frozen import FOLDER, METADATA, NAMES, tree
from tests.support import FIXTURES, assert_same

RELEASE = FOLDER / "0.1"


@pytest.fixture(
    params=[pytest.param(n, marks=[pytest.mark.heavy] * n.endswith(".pt")) for n in NAMES]
)
def name(request):
    if request.param.endswith(".pt"):
        request.getfixturevalue("torch")
    return request.param


def assert_same_tree(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_same_tree(list(actual.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        for ours, theirs in zip(actual, expected, strict=True):
            assert_same_tree(ours, theirs)
    else:
        assert_same(actual, expected)


def test_values_nesting_and_metadata(name):
    assert_same_tree(ckpt.load_tree(RELEASE / name), tree(name))
    assert ckpt.open(RELEASE / name).metadata == METADATA


def test_quantized_types(name):
    with ckpt.open(RELEASE / f"quantized-{name}") as frozen:
        assert_same(dict(frozen), {key: values.dtypes()[key] for key in values.QUANTIZED_TYPES})
        assert [str(frozen.info(key).dtype) for key in frozen] == list(frozen)


def test_the_object_graph(name):
    loaded = ckpt.load(RELEASE / f"graph-{name}")
    assert_same(loaded, ckpt.load(RELEASE / "graph-bundle"))
    assert_same(loaded["net/kernel/.ATTRIBUTES/VARIABLE_VALUE"], values.ramp(2, 3))
    assert b"kernel" in loaded["_CHECKPOINTABLE_OBJECT_GRAPH"].item()


def test_the_keras_export():
    source = ckpt.load(FIXTURES / "keras/keras2_tf").values()
    exported = list(ckpt.load(RELEASE / "keras.h5").values())
    assert exported
    assert all(any(np.array_equal(array, original) for original in source) for array in exported)


def test_a_managers_folder():
    manager = ckpt.CheckpointManager(RELEASE / "run", keep_best=1)
    assert (manager.steps, manager.best, manager.metrics(1)) == ([1, 2], 1, {"loss": 0.25})
    assert manager.load_tree() == (2, {"step": 2})
