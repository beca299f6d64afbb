import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ckpt
from ckpt import PartitionedVariable, Variable, ops
from ckpt.tensorflow.dtype_codes import BY_CODE
from tests.support import assert_same
from tests.variables.helpers import allocations, damage

MB = 1 << 20
UPDATES = {
    "assign": lambda v: v.assign([[5, 5], [5, 5]]),
    "assign_add": lambda v: v.assign_add(v),
    "scatter": lambda v: v.scatter_add([1], 1),
    "scatter_nd": lambda v: v.scatter_nd_update([[1, 0]], [9]),
    "descent": lambda v: ops.resource_apply_gradient_descent(v.handle, 0.5, v),
    "restore": lambda v: ckpt.restore(ckpt.save("memory://v", {"v": v + 1}), {"v": v}),
}


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("keep", [lambda a: a, lambda a: a.T[0], memoryview])
def test_no_update_reaches_a_snapshot_or_the_initial_value(update, keep):
    initial = np.ones((2, 2), np.float32)
    variable = Variable(initial)
    held = keep(variable.numpy())
    UPDATES[update](variable)
    assert np.all(np.asarray(held) == 1) and np.all(initial == 1)
    assert np.any(variable != 1)


def test_a_snapshot_cannot_be_made_writable():
    with pytest.raises(ValueError, match="WRITEABLE"):
        Variable([1.0]).numpy().flags.writeable = True


def test_the_table_is_copied_only_while_a_snapshot_is_held():
    table = Variable(np.zeros((MB, 4), np.float32))
    with allocations() as free:
        row, rows = table[3], table.gather([3, 4])
        assert table.numpy()[0, 0] == table.__ckpt_value__()[0, 0] == 0
        table.scatter_add([3, 3], 1).scatter_nd_sub([[4, 0]], [1])
    held = table.numpy()
    with allocations() as shared:
        table.scatter_add([3], 1).scatter_add([3], 1)
    assert free.peak < MB and 16 * MB < shared.peak < 17 * MB
    assert (row[0], rows[0, 0], held[3, 0], table[3, 0]) == (0, 0, 2, 4)


def test_memory_is_freed_with_the_last_holder():
    gc.disable()
    try:
        variable = Variable(np.ones(10))
        memory, snapshot = weakref.ref(variable._resource._array), variable.numpy()
        del variable
        assert memory() is not None and snapshot.sum() == 10
        del snapshot
        assert memory() is None
    finally:
        gc.enable()


def test_threads_lose_no_update_and_see_none_half_done():
    variable = Variable(np.zeros((2, 20_000), np.int64))
    ones = np.ones(variable.shape, np.int64)

    def work(_):
        for _ in range(100):
            variable.assign_add(ones).scatter_add([0, 1], 1)
            assert np.ptp(variable.numpy()) == 0

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert np.all(variable == 800)


@given(
    st.sampled_from(["update", "add", "sub", "mul", "div", "min", "max"]),
    st.lists(st.tuples(st.integers(0, 2), st.sampled_from([-3, 0.1, 0.7, 1.3])), max_size=40),
    st.sampled_from([1, 40]),
)
def test_duplicates_apply_in_order(op, pairs, repeats):
    indices, updates = [i for i, _ in pairs] * repeats, [u for _, u in pairs] * repeats
    at_once, in_turn = (Variable([1, 2, 3], dtype="float32") for _ in "ab")
    getattr(at_once, f"scatter_{op}")(indices, updates)
    for index, update in zip(indices, updates, strict=True):
        getattr(in_turn, f"scatter_{op}")(index, update)
    assert_same(at_once, in_turn)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda v: v.assign([1, 2]), r"must have shape \(2, 2\), not \(2,\)"),
        (lambda v: v.assign_add(1), r"must have shape \(2, 2\), not \(\)"),
        (lambda v: v.assign(np.zeros((2, 2), np.int64)), "'w' holds int8, not int64"),
        (lambda v: v.scatter_add([0], 0.5), "holds int8, not float64"),
        (lambda v: v.scatter_add([0], 300), "does not fit in int8"),
        (lambda v: v.scatter_add([0], 1 << 70), "not a tensor"),
        (lambda v: v.scatter_update([0, 2], 1), r"'w': indices\[1\] = 2 is not in \[0, 2\)"),
        (lambda v: v.scatter_nd_add([[0, 0], [0, -1]], [1, 1]), r"indices\[1\] = \[0, -1\]"),
        (lambda v: v.scatter_div([0, 1], [[2, 2], [2, 0]]), "zero"),
        (lambda v: v.gather([True]), "int32 or int64, not bool"),
        (lambda v: v.assign([[1, 2], [3]]), "not a tensor"),
        (lambda v: v.assign(None), "not a tensor"),
        (lambda v: np.add(v, 1, out=(v,)), "use assign"),
        (lambda v: np.add.at(v, 0, 1), "use assign"),
        (lambda v: ops.read_variable_op(v, "int8"), r"\.handle"),
    ],
)
def test_misuse_is_explained_and_changes_nothing(misuse, message):
    variable = Variable([[4, 4], [4, 4]], "w", dtype="int8")
    with pytest.raises(ckpt.InvalidArgumentError, match=message):
        misuse(variable)
    assert_same(variable, np.full((2, 2), 4, np.int8))


def test_numpy_takes_a_variable_for_its_value():
    variable, step = Variable(np.float32([1, 2])), Variable(1)
    assert_same(2 * variable + np.ones(2, np.float32) @ variable, np.float32([5, 7]))
    assert (np.sum(variable), list(variable), len(variable)) == (3, [1, 2], 2)
    assert (int(step), float(step), bool(step), "ab"[step]) == (1, 1.0, True, "b")
    assert np.array(variable).flags.writeable
    assert {variable: 1}[variable] == 1


@pytest.mark.parametrize("dtype", BY_CODE.values(), ids=str)
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 2)])
def test_every_dtype_is_saved_restored_and_copied(dtype, shape, tmp_path):
    if dtype.kind == "variant" and 0 in shape:
        shape = (1, 2)
    one, zero = {"string": (b"a\0", b""), "variant": map(ckpt.Variant, [b"a", b"b"])}.get(
        dtype.kind, (1, 0)
    )
    value = np.empty(shape, dtype.dtype)
    value.fill(zero)
    into = Variable(value, dtype=dtype)
    value.fill(one)
    saved = PartitionedVariable(value, 2, 1, dtype=dtype) if shape else Variable(value, dtype=dtype)
    path = ckpt.save(tmp_path / "m", {"v": saved, "plain": into})
    assert ckpt.open(path).info("v").dtype is ckpt.open(path).info("plain").dtype is dtype
    ckpt.restore(path, {"v": into}, include="v")
    for each in into, copy.deepcopy(into), pickle.loads(pickle.dumps(saved)):
        assert each.dtype is dtype
        assert_same(each.numpy(), value)


@pytest.mark.parametrize(
    "layout", [np.transpose, lambda a: a[::-1, ::2], lambda a: a.astype(">f4")]
)
def test_any_layout_gives_the_same_values(layout):
    value = layout(np.arange(12, dtype=np.float32).reshape(3, 4))
    expected = value.astype(np.float32)
    expected[1] += 1
    assert_same(Variable(value).scatter_add([1], 1), expected)


class TestPartitioned:
    value = np.arange(35, dtype=np.float32).reshape(7, 5)

    @pytest.mark.parametrize("saved", [(1, 0), (3, 0), (2, -1)])
    @pytest.mark.parametrize("wanted", [(1, 1), (4, 0), (5, 1)])
    def test_any_partitioning_restores_any_other(self, saved, wanted, tmp_path):
        path = ckpt.save(tmp_path / "m", {"emb": PartitionedVariable(self.value, *saved)})
        assert len(ckpt.open(path).info("emb").slices) == (saved[0] > 1) * saved[0]
        into = PartitionedVariable(self.value * 0, *wanted)
        ckpt.restore(path, {"emb": into})
        for part, expected in zip(into.parts, np.array_split(self.value, *wanted), strict=True):
            assert_same(part, expected)

    def test_a_part_reads_only_the_slices_it_overlaps(self, tmp_path):
        path = ckpt.save(tmp_path / "m", {"emb": PartitionedVariable(self.value, 3)})
        damage(path, self.value[:3])
        first, second = PartitionedVariable(self.value * 0, 2).parts
        ckpt.restore(path, {"emb": second})
        assert_same(second, self.value[4:])
        with pytest.raises(ckpt.DataLossError):
            ckpt.restore(path, {"emb": first})

    def test_updates_reach_the_parts_and_back(self):
        table = PartitionedVariable(self.value * 0, 3, name="emb")
        table.assign(self.value).assign_add(self.value).assign_sub(self.value)
        table.parts[1].scatter_mul([0], -1)
        assert_same(table, self.value * np.float32([[1], [1], [1], [-1], [1], [1], [1]]))
        with pytest.raises(ckpt.InvalidArgumentError, match=r"\(7, 5\) in 3 parts"):
            table.assign(self.value[:6])

    @pytest.mark.parametrize("cut", [(0, 0), (8, 0), (2, 2), (1.5, 0)])
    def test_impossible_cuts(self, cut):
        with pytest.raises(ckpt.InvalidArgumentError):
            PartitionedVariable(self.value, *cut)

    def test_a_part_of_another_shape_is_not_saved(self, tmp_path):
        table = PartitionedVariable(self.value, 3)
        ops.assign_variable_op(table.parts[0].handle, self.value[:1])
        with pytest.raises(ckpt.InvalidArgumentError, match=r"was given shape \(1, 5\)"):
            ckpt.save(tmp_path / "m", {"emb": table})


def test_a_scalar_formats_as_its_number():
    rate = Variable(0.125)
    assert f"{rate:.2e} {rate}" == "1.25e-01 <Variable float64 ()>"


def test_each_snapshot_shows_the_value_of_its_time():
    variable = Variable(np.zeros(2))
    assert variable.numpy().tolist() == [0, 0]
    held = variable.assign_add([1, 1]).numpy()
    assert variable.assign_add([1, 1]).numpy().tolist() == [2, 2]
    assert held.tolist() == [1, 1]


def test_a_range_is_a_list():
    variable = Variable(range(4), dtype="float32").scatter_add(range(1, 3), range(2))
    assert variable.gather(range(3)).tolist() == [0, 1, 3] and not variable.gather(range(0)).size
