"""Costs that must not outgrow the job: long chains of edits, many rules, and many parts."""

import difflib
import fnmatch
import gc
import pickle
import re
import sys
import weakref
from collections import deque

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ckpt
from ckpt.api.checkpoint import source_of
from ckpt.core.selection import Selector, Sieve
from ckpt.edits.settled import Settled
from ckpt.edits.surgery import parts
from ckpt.storage.reading.extent_reader import ExtentSource
from tests.edits.helpers import GRAPH, VALUE, Counting, in_memory
from tests.support import assert_same

W = np.arange(16, dtype=np.float32).reshape(4, 4)


def saved(path, tensors, **options):
    return ckpt.open(ckpt.save(path, tensors, durable=False, **options))


def calls_in(work):
    """How many functions are called, Python's own included."""
    events = []
    sys.setprofile(lambda frame, event, _: events.append(event.endswith("call")))
    try:
        work()
    finally:
        sys.setprofile(None)
    return sum(events)


def regrouped(c, key, axis):
    return c.split(key, ["a", "b"], axis).concat(["a", "b"], key, axis)


EDITS = {
    "rename": lambda c, key: c.rename({key: "x"}).rename({"x": key}),
    "select": lambda c, key: c.select(exclude=key) | c.select(key),
    "cast": lambda c, key: c.cast({key: "float64"}).cast({key: "float32"}),
    "transpose": lambda c, key: c.transpose({key: (1, 0)}),
    "partition": lambda c, key: c.partition({key: 2}),
    "replace": lambda c, key: c.replace({key: np.negative}),
    "reshape": lambda c, key: c.reshape({key: (2, 8)}).reshape({key: (4, 4)}),
    "take": lambda c, key: c.take(key, [1, 0, 3, 2]),
    "rows": lambda c, key: regrouped(c, key, 0),
    "columns": lambda c, key: regrouped(c, key, 1),
    "stack": lambda c, key: c.unstack(key, "row{}").stack("row*", key, 1),
}


def test_a_chain_of_edits_needs_no_deep_stack(tmp_path):
    """Each round leaves the values as they were, and nests several views."""
    c = first = saved(tmp_path / "m", {"net": {"w": W}})
    for _ in range(150):
        c = regrouped(c.transpose({"net/w": (1, 0)}), "net/w", 1).transpose({"net/w": (1, 0)})
    with pickle.loads(pickle.dumps(c)) as copy:
        ckpt.save(tmp_path / "out", copy, durable=False)
    assert_same(ckpt.load_tree(tmp_path / "out")["net"]["w"], W)
    assert_same(c.read("net/w", np.s_[1:, 2]), W[1:, 2])
    c.close()
    with pytest.raises(ckpt.errors.Error, match="closed"):
        first["net/w"]


@pytest.mark.parametrize("name", EDITS)
def test_a_read_does_not_pass_the_edits_of_other_tensors(name):
    c = in_memory({"kept": W, "edited": -W})
    costs = []
    for _ in range(4):
        c = EDITS[name](c, "edited")
        costs.append(calls_in(lambda c=c: c["kept"]))
    assert costs[1] == costs[3]


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from(list(EDITS)), st.sampled_from("uv")), max_size=4))
def test_a_settled_chain_is_the_plain_one(steps):
    def outcome():
        c = in_memory({"u": -W, "tied": W, "v": W + 1, "twin": W})
        for name, key in steps:
            c = EDITS[name](c, key)
        source = source_of(c)
        stored = [source.stored_as(key)[1] for key in c]
        return source.infos(), source.order(), source.ties(), stored, [c[k].tobytes() for k in c]

    settled = outcome()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Settled, "of", lambda view: view)
        assert outcome() == settled


def test_a_chain_lets_go_of_what_it_replaced():
    c, held = in_memory({"w": W}), []
    for _ in range(4):
        c = c.replace({"w": (array := W.copy())})
        held.append(weakref.ref(array))
    gc.collect(1)
    assert held[0]() is None


def test_a_chain_of_renames_rewrites_the_graph_as_one_would(tmp_path):
    c = saved(tmp_path / "m", {"a": W, "b": W + 1, "c": W + 2}, object_graph=True)
    chained = c.rename({"a": "x"}).rename({"b": "a"}).select(exclude="c").rename({"x": "b"})
    at_once = c.select(exclude="c").rename({"a": "b", "b": "a"})
    assert chained[GRAPH] == at_once[GRAPH] != c[GRAPH]
    assert_same(chained[f"b{VALUE}"], W)


@pytest.mark.parametrize(
    "job",
    [
        lambda c, keys: c.cast(dict.fromkeys(keys, "float16")),
        lambda c, keys: c.transpose({key + "*": (1, 0) for key in keys}),
        lambda c, keys: c.take(keys, [0]),
        lambda c, keys: c.select(exclude=keys[1:]),
        lambda c, keys: c.select(exclude=[key.replace("layer", "head") for key in keys]),
    ],
)
def test_rules_cost_what_they_match(job):
    def cost(count):
        keys = [f"layer_{number}/w" for number in range(count)]
        c = in_memory({key: W.copy() for key in keys})
        re.purge()
        return calls_in(lambda: job(c, keys))

    assert cost(80) < 4.5 * cost(20)


def test_restoring_with_many_exact_filters_is_linear(tmp_path):
    def cost(count):
        state = {"blocks": [{"w": W.copy(), "none": None} for _ in range(count)]}
        ckpt.save(tmp_path / "m", state, durable=False)
        exclude = [f"blocks/{number}/w" for number in range(1, count)]
        return calls_in(lambda: ckpt.restore(tmp_path / "m", state, exclude=exclude))

    assert cost(80) < 4.5 * cost(20)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.sets(st.text("ab[", min_size=1, max_size=3)), st.lists(st.text("ab*?[]", max_size=3)))
def test_a_selector_finds_what_a_search_would(keys, globs):
    selector, found = Selector(keys), set()
    for glob in globs * 3:
        expected = {key for key in keys if key == glob or fnmatch.fnmatchcase(key, glob)}
        assert selector.matches(glob) == expected
        found |= expected
    assert Sieve(globs).matches(keys) == found


def test_an_overlay_is_not_compared_name_by_name(tmp_path, monkeypatch):
    def comparisons(count):
        seen = []
        monkeypatch.setattr(difflib, "get_close_matches", lambda _, names: seen.extend(names) or [])
        under = in_memory({f"layer{number}": W.copy() for number in range(count)})
        over = in_memory({"layer0": W} | {f"head{number}": W.copy() for number in range(count)})
        ckpt.convert(under, tmp_path / "out", overlay=over, dry_run=True)
        return len(seen)

    assert comparisons(40) == comparisons(80) > 0


@pytest.fixture
def passes(monkeypatch):
    """Each fetch from a file counts as a pass over its tensor, as one of a column is."""
    keys, fetch = [], ExtentSource._fetch

    def counted(self, jobs, advance):
        keys.extend(job.key for job in jobs)
        fetch(self, jobs, advance)

    monkeypatch.setattr(ExtentSource, "_fetch", counted)
    return keys


@pytest.mark.parametrize("kept_bytes", [0, 1 << 20])
@pytest.mark.parametrize("before", [lambda c: c, lambda c: c.cast("float64")])
def test_parts_read_one_by_one_cost_a_few_passes(tmp_path, monkeypatch, passes, kept_bytes, before):
    monkeypatch.setattr(parts, "_KEPT_BYTES", kept_bytes)
    table = np.arange(200, dtype=np.float32).reshape(10, 20)
    with saved(tmp_path / "m", {"w": table}) as c:
        view = before(c).unstack("w", "p{}", axis=1)
        for number in range(20):
            assert view[f"p{number}"].tolist() == table[:, number].tolist()
            if number == 10:
                assert pickle.dumps(view)
        assert len(passes) == 3
        assert not any(holder() and holder()._copy for holder in parts._holders)


def test_parts_read_together_cost_one_pass(tmp_path, passes):
    with saved(tmp_path / "m", {"w": W}) as c:
        loaded = ckpt.load(c.unstack("w", "p{}", axis=1))
    assert np.stack(list(loaded.values()), 1).tolist() == W.tolist()
    assert len(passes) == 1


@pytest.mark.parametrize("kept_bytes", [0, 1 << 20])
def test_rounds_of_cutting_do_not_multiply_the_passes(tmp_path, monkeypatch, kept_bytes):
    monkeypatch.setattr(parts, "_KEPT_BYTES", kept_bytes)
    monkeypatch.setattr(parts, "_MOST_FILES", 6)
    monkeypatch.setattr(parts, "_holders", deque())
    with saved(tmp_path / "m", {"w": W}) as stored:
        c = ckpt.Checkpoint(counting := Counting(stored))
        for number in range(12):
            c = regrouped(c, "w", number % 2).cast("float32" if number % 2 else "float64")
        assert_same(np.concatenate([rows for _, rows in c.chunks("w", 32)]), W)
    assert counting.total <= 8 * W.nbytes


def test_rounds_of_cutting_do_not_shrink_the_chunks(tmp_path, passes):
    with saved(tmp_path / "m", {"w": np.ones((64, 64))}) as c:
        for _ in range(2):
            c = regrouped(c, "w", 1)
        assert sum(rows.sum() for _, rows in c.chunks("w", 4096)) == 64 * 64
    assert len(passes) <= 3


def test_parts_are_read_without_room_for_a_copy(tmp_path, monkeypatch):
    def full():
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(parts, "_KEPT_BYTES", 0)
    monkeypatch.setattr("tempfile.TemporaryFile", full)
    table = np.arange(12).reshape(2, 6)
    with saved(tmp_path / "m", {"w": table}) as c:
        view = c.unstack("w", "p{}", axis=1)
        assert [view[key].tolist() for key in view] == table.T.tolist()


def test_parts_follow_an_array_that_changes():
    table = np.zeros((6, 2))
    view = in_memory({"w": table}).transpose({"w": (1, 0)}).unstack("w", "p{}", axis=1)
    for value in range(5):
        table[:] = value
        assert view["p0"].tolist() == [value] * 2


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 2), min_size=5, max_size=7), st.integers(0, 2), st.integers(1, 9))
def test_parts_from_a_copy_are_the_plain_ones(tmp_path_factory, sizes, axis, max_bytes):
    shape = [2, 3]
    shape.insert(axis, sum(sizes))
    array = np.arange(np.prod(shape), dtype=np.uint8).reshape(shape)
    expected = np.split(array, np.cumsum(sizes)[:-1], axis)
    path = tmp_path_factory.mktemp("parts") / "m"
    with saved(path, {"w": array}) as c, pytest.MonkeyPatch.context() as patch:
        patch.setattr(parts, "_KEPT_BYTES", 0)
        patch.setattr("ckpt.edits.surgery.derived.CHUNK_BYTES", max_bytes)
        view = c.split("w", {str(at): size for at, size in enumerate(sizes)}, axis)
        for key in [*view, *view]:
            assert_same(view[key], expected[int(key)])
            assert_same(view.read(key, np.s_[::-1, ::2]), expected[int(key)][::-1, ::2])
