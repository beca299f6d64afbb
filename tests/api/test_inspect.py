import numpy as np
import pytest

import ckpt
from tests.edits.helpers import GRAPH, Counting, in_memory


def stats_of(array):
    return ckpt.inspect(in_memory({"w": array}), stats=True).tensors[0].stats


def test_a_summary_reads_no_data_but_the_object_graph():
    names = ["l_10", "l_2", "l_2/Adam", "l_2/ExponentialMovingAverage"]
    counted = Counting(in_memory(dict.fromkeys(names, np.ones(2)) | {GRAPH: b"abc"}))
    summary = ckpt.inspect(ckpt.Checkpoint(counted))
    assert [tensor.key for tensor in summary.tensors] == [GRAPH, *names[1:], "l_10"]
    assert list(summary.nbytes_by_role.values()) == [32, 16, 16, 3]
    assert counted.total == np.array(b"abc", object).nbytes


def test_statistics_agree_with_numpy_over_many_blocks():
    array = np.random.default_rng(0).normal(1e9, 1, 200_000) + np.linspace(0, 3, 200_000)
    finite = np.append(array[3:], 1e9)
    array[:3] = np.nan, np.inf, 1e9
    stats = stats_of(array)
    assert (stats.min, stats.max) == (finite.min(), finite.max())
    assert (stats.mean, stats.std) == pytest.approx((finite.mean(), finite.std()), rel=1e-6)
    assert (stats.zeros, stats.nans, stats.infs) == (0, 1, 1)
    shares = np.array(stats.histogram) / sum(stats.histogram)
    assert shares == pytest.approx(np.histogram(finite, 8)[0] / finite.size, abs=0.01)


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (np.zeros(0), (None, None, 0)),
        (np.array([np.nan]), (None, None, 0)),
        (np.array([True, False]), (0, 1, 1)),
        (np.array([2**62 + 1, 0]), (0, 2**62 + 1, 1)),
        (np.array([3 + 4j]), (5, 5, 0)),
        (np.array([-1.7e308, 1.7e308]), (-1.7e308, 1.7e308, 0)),
    ],
)
def test_statistics_of_odd_tensors(array, expected):
    stats = stats_of(array)
    assert (stats.min, stats.max, stats.zeros) == expected
