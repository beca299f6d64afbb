"""Sorting, norms and totals in `inspect` and `diff`."""

import ml_dtypes
import numpy as np
import pytest

import ckpt


def first_words(result, rows):
    return [row.split()[0] for row in result.rows[rows]]


@pytest.fixture
def pair(tmp_path):
    """`a/near_zero` has the largest relative difference, but `b/exploding` is what changed."""
    ones = np.ones(100)
    before = {"a/near_zero": np.append(ones, 1e-3), "b/exploding": ones, "b/calm": ones[:4] * 9}
    after = {"a/near_zero": np.append(ones, 1e-9), "b/exploding": ones * 51, "b/calm": ones[:4] * 8}
    ckpt.save(tmp_path / "before", before)
    ckpt.save(tmp_path / "after", after)


def test_inspect_sorts(run, pair):
    assert first_words(run("inspect", "before", "--top", 1), slice(3, 4)) == ["a/near_zero"]
    by_norm = run("inspect", "before", "--sort", "norm", "--top", 2)
    assert by_norm.rows[3:] == [
        "b/calm float64 [4] 9 9 9 0 0 0 18",
        "a/near_zero float64 [101] 0.001 1 0.99 0.0989 0 0 10",
        "",
        "3 tensors, 205 numbers, 1.6 kB",
    ]
    listed = run("inspect", "after", "--sort", "max", "--json").json["tensors"]
    assert [tensor["key"] for tensor in listed] == ["b/exploding", "b/calm", "a/near_zero"]


def test_the_tree_has_totals(run):
    ckpt.save("m", {"a": np.ones(1), "b": {"x": np.full(9, 1.0), "y": np.array([4, np.nan])}})
    assert run("inspect", "m", "--tree", "--sort", "norm").rows[3:7] == [
        "b/ 88 B 2 11 92% 5 1",
        "y float64 [2] 16 B 4 1",
        "x float64 [9] 72 B 3",
        "a float64 [1] 8 B 1",
    ]


def test_diff_ranks_by_norm(run, pair):
    assert first_words(run("diff", "before", "after", "--sort", "rel"), slice(1, 2)) == [
        "a/near_zero"
    ]
    top = run("diff", "before", "after", "--top", 1)
    assert top.rows[1:4] == [
        "b/exploding 100 of 100 50 0.98 50",
        "",
        "3 of 3 shared tensors differ",
    ]
    (found,) = run("diff", "before", "after", "--top", 1, "--json").json["differences"]
    wanted = {"norm_a": 10, "norm_b": 510, "distance": 500, "relative_change": 50}
    assert {name: found[name] for name in wanted} == pytest.approx(wanted)
    group = run("diff", "before", "after", "--depth", 1, "--sort", "change").rows[1]
    assert group == f"b/ 104 of 104 50 0.98 {np.hypot(500, 2) / np.hypot(10, 18):.3g}"


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("f4", 1e30),
        ("f4", 1e-30),
        ("f8", 1e200),
        ("f2", 60000),
        (ml_dtypes.bfloat16, 3),
        ("c8", 3 + 4j),
        ("i8", 1 << 40),
    ],
)
def test_norms_neither_overflow_nor_vanish(tmp_path, dtype, value):
    a = ckpt.save(tmp_path / "a", {"w": np.full(160_000, value, dtype)})
    b = ckpt.save(tmp_path / "b", {"w": np.zeros(160_000, dtype)})
    norm = pytest.approx(400 * abs(value), rel=1e-4, abs=0)
    assert ckpt.inspect(a, stats=True).tensors[0].stats.norm == norm
    (found,) = ckpt.diff(a, b).differences
    assert (found.norm_a, found.norm_b, found.distance) == (norm, 0, norm)
