"""The optimizer ops and strided assignment, beside `tf.raw_ops`."""

import inspect
import re
import threading

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ckpt
from ckpt import ops
from tests.variables.helpers import allocations, outcome, raw_op

OPS = sorted(name for name in ops.__all__ if re.match("resource_(sparse_)?apply_", name))
TOLERANCES = {
    "float64": 1e-12,
    "float32": 1e-5,
    "complex64": 1e-4,
    "float16": 2e-2,
    "bfloat16": 2e-1,
}
ADAM = {
    "beta1_power": 0.9,
    "beta2_power": 0.9,
    "lr": 0.1,
    "beta1": 0.9,
    "beta2": 0.9,
    "epsilon": 1e-7,
}


def parameters(name):
    return inspect.signature(getattr(ops, name)).parameters


def arguments_for(name, dtype, random, shape=(5, 3)):
    """The variables' values, and the other arguments. All stay where the rules are well-behaved."""

    def values(low, high, shape=()):
        array = random.uniform(low, high, shape)
        return np.asarray(array + 0.1j * array if dtype.kind == "c" else array).astype(dtype)

    variables, others = {}, {}
    rows = (int(random.integers(0, 7)), *shape[1:]) if "sparse" in name else shape
    for argument, parameter in parameters(name).items():
        if parameter.annotation == "Handle":
            signed = argument in ("var", "m", "mg", "mom", "linear", "gradient_accumulator")
            variables[argument] = values(-1, 1, shape) if signed else values(2, 3, shape)
        elif parameter.annotation == "bool":
            others[argument] = bool(random.integers(2))
        elif argument in ("grad", "delta"):
            others[argument] = values(-1, 1, rows)
        elif argument == "indices":
            others[argument] = random.integers(0, shape[0], rows[0]).astype(
                random.choice(["i4", "i8"])
            )
        elif argument == "global_step":
            others[argument] = np.int64(random.integers(1, 4))
        elif argument == "lr_power":
            others[argument] = np.asarray(random.choice([-0.5, -0.3, 0]), dtype)
        elif argument != "name":
            is_off = argument.startswith(("l1", "l2")) and random.integers(3) == 0
            others[argument] = np.zeros((), dtype) if is_off else values(0.2, 0.8)
    return variables, others


def in_both(tf, name, variables, others):
    """For each library, the outcome and the variables' values afterwards."""
    for make, op in (ckpt.Variable, getattr(ops, name)), (tf.Variable, raw_op(tf, name)):
        live = {argument: make(value) for argument, value in variables.items()}
        result = outcome(op, **{argument: each.handle for argument, each in live.items()}, **others)
        yield result, {argument: each.numpy() for argument, each in live.items()}


@pytest.mark.heavy
def test_all_of_tensorflows_are_here(tf):
    theirs = [name for name in vars(tf.raw_ops) if re.match("Resource(Sparse)?Apply", name)]
    assert len(theirs) == 30
    assert sorted(map(str.lower, theirs)) == sorted(name.replace("_", "") for name in OPS)


@pytest.mark.heavy
@pytest.mark.parametrize("name", OPS)
def test_values_are_tensorflows(tf, name):
    compared = set()
    for seed, kind in enumerate([*TOLERANCES, "float32", "float64"] * 4):
        dtype = np.dtype(getattr(ml_dtypes, kind, kind))
        shape = [(5, 3), (4,), (2, 2, 3)][seed % 3]
        variables, others = arguments_for(name, dtype, np.random.default_rng(seed), shape)
        (ours, found), (theirs, wanted) = in_both(tf, name, variables, others)
        if theirs is not None:  # it has no kernel for this dtype
            assert kind not in ("float32", "float64")
            continue
        assert ours is None
        compared.add(kind)
        for key in wanted:
            tolerance = TOLERANCES[kind]
            pair = (each[key].astype(complex) for each in (found, wanted))
            np.testing.assert_allclose(*pair, tolerance, tolerance, err_msg=f"{key} {kind} {seed}")
    assert compared >= {"float32", "float64"}


#: Shapes that TensorFlow does not check. It ends the process, or writes out of bounds.
UNCHECKED = {
    *(("apply_add_sign", "sign_decay"), ("apply_power_sign", "sign_decay")),
    *(("apply_adadelta", "accum_update"), ("apply_adam_with_amsgrad", "vhat")),
}


def spoiled(variables, others):
    """Each way to get one argument wrong."""
    for key, value in variables.items():
        yield f"shape of {key}", {**variables, key: value[:, :2].copy()}, others
    for key, value in others.items():
        if key == "indices":
            yield (
                "index past the end",
                variables,
                {**others, key: np.append(value[1:], 5).astype("i8")},
            )
            yield (
                "negative index",
                variables,
                {**others, key: np.append(value[1:], -1).astype("i8")},
            )
            yield "matrix of indices", variables, {**others, key: value[:, None]}
        elif not isinstance(value, bool):
            yield f"shape of {key}", variables, {**others, key: np.stack([value, value], -1)}
            if not value.ndim:
                yield (
                    f"sign of {key}",
                    variables,
                    {**others, key: -value or value - 1},
                )


@pytest.mark.heavy
@pytest.mark.parametrize("name", OPS)
def test_refusals_are_tensorflows_and_change_nothing(tf, name):
    good = arguments_for(name, np.dtype("float32"), np.random.default_rng(4))
    for fault, variables, others in spoiled(*good):
        results = in_both(tf, name, variables, others)
        ours, found = next(results)
        if (name.removeprefix("resource_"), fault.removeprefix("shape of ")) in UNCHECKED:
            assert ours == "InvalidArgumentError"
        else:
            assert ours == next(results)[0], fault
        if ours:
            np.testing.assert_equal(found, variables)


@pytest.mark.heavy
@settings(max_examples=150)
@given(data=st.data())
def test_strided_assignment_is_tensorflows(tf, data):
    count = data.draw(st.integers(1, 3))
    vectors = st.lists(st.integers(-4, 4), min_size=count, max_size=count)
    arguments = {name: data.draw(vectors) for name in ("begin", "end")}
    arguments["strides"] = data.draw(
        st.lists(st.sampled_from([1, 1, 2, -1, -2, 0]), min_size=count, max_size=count)
    )
    for mask in ("begin", "end", "ellipsis", "new_axis", "shrink_axis"):
        arguments[f"{mask}_mask"] = data.draw(st.sampled_from([0, 0, 0, 1, 2, 4, 3])) % (1 << count)
    before = np.arange(24.0).reshape(2, 3, 4)
    place = outcome(tf.raw_ops.StridedSlice, input=before, **arguments)
    value = np.float64(-1) if isinstance(place, str) else -1 - place
    results = in_both(
        tf, "resource_strided_slice_assign", {"ref": before}, {**arguments, "value": value}
    )
    np.testing.assert_equal(*results)


def adam_variables(size):
    return [ckpt.Variable(np.ones(size, np.float32)) for _ in range(3)]


def test_a_large_update_is_that_of_its_elements_and_needs_little_memory():
    grad = np.random.default_rng(0).random(3_000_001, np.float32)
    large, small = adam_variables(grad.size), adam_variables(1001)
    with allocations() as seen:
        ops.resource_apply_adam(*(each.handle for each in large), grad=grad, **ADAM)
    ops.resource_apply_adam(*(each.handle for each in small), grad=grad[::3000], **ADAM)
    assert seen.peak < grad.nbytes
    np.testing.assert_equal([each[::3000] for each in large], [each.numpy() for each in small])


def test_a_sparse_update_touches_only_its_rows():
    table, accum = (ckpt.Variable(np.ones((100_000, 8), np.float32)) for _ in range(2))
    grad = np.ones((3, 8), np.float32)
    with allocations() as seen:
        ops.resource_sparse_apply_momentum(table.handle, accum.handle, 1, grad, [7, 9, 7], 0.5)
    assert seen.peak < 100_000
    assert np.flatnonzero(table.numpy()[:, 0] != 1).tolist() == [7, 9]
    assert (table[7, 0], table[9, 0]) == (1 - 1.5 - 1.75, 1 - 1.5)


def test_snapshots_keep_their_values():
    variables = adam_variables(4)
    before = [each.numpy() for each in variables]
    ops.resource_apply_adam(*(each.handle for each in variables), grad=[2] * 4, **ADAM)
    assert np.all(np.array(before) == 1) and np.all(np.array(variables) != 1)


def test_updates_from_threads_are_atomic_across_their_variables():
    a, b = (ckpt.Variable(np.zeros(50_000)) for _ in range(2))

    def work(var, accum):  # each adds 1 to one variable and then the sum to the other
        for _ in range(100):
            ops.resource_apply_keras_momentum(var.handle, accum.handle, -1, np.ones(50_000), 0)

    threads = [threading.Thread(target=work, args=pair) for pair in [(a, b), (b, a)] * 2]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [len(np.unique(each)) for each in (a, b)] == [1, 1]


def test_a_variable_cannot_be_its_own_slot():
    var, m, _ = adam_variables(2)
    with pytest.raises(ckpt.InvalidArgumentError, match="different"):
        ops.resource_apply_adam(var.handle, m.handle, m.handle, grad=[1, 1], **ADAM)
