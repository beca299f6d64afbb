import ml_dtypes
import numpy as np
import pytest

import ckpt
from tests.edits.helpers import GRAPH, in_memory
from tests.support import assert_same


def step(number):
    return {
        "w": np.full((2, 3), number, np.float32),
        "count": np.array(number),
        "table/.ATTRIBUTES/table-values": np.full(number, 0.5),
        GRAPH: np.array(b"graph %d" % number, object),
    }


@pytest.fixture
def run(tmp_path):
    for number in 2, 9, 10:
        ckpt.save(tmp_path / "run" / f"ckpt-{number}", step(number))
    return tmp_path / "run"


def test_floats_are_averaged_and_the_rest_is_from_the_newest(run):
    out = ckpt.average(sorted(run.glob("*.index")), run.parent / "mean")
    assert_same(ckpt.load(out), step(10) | {"w": np.full((2, 3), 7, np.float32)})


@pytest.mark.parametrize(("key", "newest"), [("global_step", 5), ("other", 3)])
def test_the_newest_has_the_highest_step_or_else_is_the_last(tmp_path, key, newest):
    sources = [in_memory({key: np.array(number)}) for number in (1, 5, 3)]
    assert ckpt.load(ckpt.average(sources, tmp_path / "mean"))[key] == newest


def test_last(run):
    assert ckpt.load(ckpt.average(run, run.parent / "mean.npz", last=2))["w"][0, 0] == 9.5
    with pytest.raises(ckpt.FailedPreconditionError, match="its steps are: 2, 9, 10"):
        ckpt.average(run, run.parent / "more", last=4)
    with pytest.raises(FileExistsError):
        ckpt.average(run, run.parent / "mean.npz", last=2)
    with pytest.raises(FileNotFoundError):
        ckpt.average(run / "absent", run.parent / "more", last=2)


@pytest.mark.parametrize(
    ("dtype", "values", "mean"),
    [
        (np.float16, [60000, 60000, 60000], 60000),
        (ml_dtypes.bfloat16, [256, *[1] * 14, -254], 1),
        (np.float32, [2**24, 1, 1, -(2**24)], 0.5),
        (np.float64, [1.5e308, 1.5e308], 1.5e308),
        (np.complex64, [1 + 1j, 2 + 3j], 1.5 + 2j),
    ],
)
def test_sums_are_wider_than_the_dtype(tmp_path, dtype, values, mean):
    sources = [in_memory({"w": np.array([value]).astype(dtype)}) for value in values]
    assert_same(ckpt.load(ckpt.average(sources, tmp_path / "m"))["w"], np.array([mean], dtype))


def test_all_mismatches_are_named(tmp_path):
    a = in_memory({"w": np.ones(2), "v": np.ones(2), "w/Adam": np.ones(2), "ok": np.ones(1)})
    b = in_memory({"w": np.ones(3), "v": np.ones(2, np.float32), "ok": np.ones(1)})
    with pytest.raises(ckpt.InvalidArgumentError, match=r"(?s)'v' is.*'w' is.*'w/Adam' is missing"):
        ckpt.average([a, b], tmp_path / "m")
    out = ckpt.average([a, b], tmp_path / "m", exclude="[vw]", strip_optimizer=True)
    assert list(ckpt.open(out)) == ["ok"]
    with pytest.raises(ckpt.InvalidArgumentError, match="every tensor is left out"):
        ckpt.average([a, b], out, exclude="*", overwrite=True)


def test_python_values_that_do_not_line_up_come_from_the_newest(tmp_path):
    old = {"w": np.ones(2), "best": None, "gain": 0, "losses": [0.5] * 1023, "log": [0.5] * 2000}
    new = {"w": np.zeros(2), "best": 0.25, "gain": 0.5, "losses": [0.5] * 1024, "log": [1.5] * 2001}
    paths = [ckpt.save(tmp_path / name, state) for name, state in [("a", old), ("b", new)]]
    found = ckpt.load_tree(ckpt.average(paths, tmp_path / "mean"))
    np.testing.assert_equal(found, new | {"w": np.full(2, 0.5)})
