"""A framework that ckpt does not know is one adapter and one registration."""

import numpy as np
import pytest

import ckpt
from ckpt.core.dtypes import as_dtype
from ckpt.core.geometry import Box
from ckpt.frameworks import values
from ckpt.frameworks.adapter import Adapter, LocalSlice
from tests.variables.helpers import damage


class Rows:
    """An immutable matrix, of which each row is held by itself, or elsewhere."""

    def __init__(self, rows):
        self.rows = tuple(rows)


class RowsAdapter(Adapter):
    immutable = True

    def accepts(self, kind):
        return kind is Rows

    def describe(self, leaf):
        return as_dtype(leaf.rows[0].dtype), (len(leaf.rows), leaf.rows[0].size)

    def slices(self, leaf):
        held = [(at, row) for at, row in enumerate(leaf.rows) if row is not None]
        return [LocalSlice(row, Box((at, 0), row.shape)) for at, row in held]

    def read(self, data):
        return np.concatenate(data.rows) if isinstance(data, Rows) else data

    def rebuild(self, leaf, arrays):
        return Rows(arrays)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(values, "ADAPTERS", [*values.ADAPTERS, RowsAdapter()])
    yield
    values.adapter_for.cache_clear()


def rows(first, dtype="f4"):
    return Rows(np.full((1, 3), first + at, dtype) for at in range(2))


def test_an_immutable_leaf_is_rebuilt_in_each_of_its_places(tmp_path):
    path = ckpt.save(tmp_path / "m", {"a": rows(1), "b": (rows(5),)})
    shared = rows(0, "f8")
    into = {"a": shared, "b": (shared,)}
    ckpt.restore(path, into, cast=True)
    assert [row[0, 0] for leaf in (into["a"], into["b"][0]) for row in leaf.rows] == [1, 2, 5, 6]
    assert into["a"].rows[0].dtype == np.float64 and shared.rows[0][0, 0] == 0


def test_nothing_is_rebuilt_after_a_failure(tmp_path):
    path = ckpt.save(tmp_path / "m", {"a": rows(1), "b": np.full(2, 9.0)})
    damage(path, np.full(2, 9.0))
    into = {"a": (old := rows(0)), "b": np.zeros(2)}
    with pytest.raises(ckpt.DataLossError):
        ckpt.restore(path, into)
    assert into["a"] is old


def test_what_one_process_cannot_restore(tmp_path):
    path = ckpt.save(tmp_path / "m", [rows(1)])
    with pytest.raises(ckpt.InvalidArgumentError, match="immutable tree"):
        ckpt.restore(path, (rows(0),))
    with pytest.raises(ckpt.InvalidArgumentError, match="other processes hold"):
        ckpt.restore(path, [Rows([rows(0).rows[0], None])])
