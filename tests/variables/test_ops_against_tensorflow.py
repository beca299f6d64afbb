"""The same ops on ckpt and on `tf.raw_ops`. What is left out is a row of the table in the docs."""

import itertools
from collections import Counter

import ml_dtypes
import numpy as np
import pytest
from hypothesis import Phase, note, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

import ckpt
from ckpt import ops
from tests.variables.helpers import outcome, raw_op
from tests.variables.test_optimizer_ops import OPS

pytestmark = pytest.mark.heavy

DTYPES = [
    np.dtype(dtype)
    for dtype in [
        *("float32", "float64", "float16", ml_dtypes.bfloat16, "complex64"),
        *("int8", "int32", "int64", "uint8", "uint64", "bool", object),
    ]
]
SCATTERS = ["update", "add", "sub", "mul", "div", "min", "max"]
RUNS = itertools.count()

shapes = st.sampled_from([(3, 2), (4,), (2, 3, 2), (1,), (2, 1), (3, 9), ()])
index_shapes = st.sampled_from([(2,), (1,), (5,), (2, 3), (3, 1), (), (0,), (2, 0)])
rarely = st.sampled_from([False] * 7 + [True])
each = {"n": st.sampled_from([0, 1, 2, 3]), "data": st.data()}


def elements(dtype):
    if dtype.kind == "O":
        return st.binary(max_size=2)
    if dtype.kind in "iu":  # not the lowest, whose division by -1 kills TensorFlow
        return st.sampled_from(
            [1, 2, 3, 7, 0, np.iinfo(dtype).max, *[-2, -7] * (dtype.kind == "i")]
        )
    if dtype.kind == "c":  # powers of two, so that products and quotients are exact
        return st.sampled_from([1, 2j, -0.5, -1j, 0])
    if dtype.kind == "b":
        return st.booleans()
    return st.sampled_from([1, 2, -3, 0.1, 0.5, 60000, 0, np.nan, np.inf])


def tensors(dtype, shape):
    wide = "float64" if dtype.kind in "fV" else dtype
    return arrays(wide, shape, elements=elements(dtype), fill=st.nothing()).map(
        lambda array: array.astype(dtype)
    )


def assert_equal(ours, theirs):
    if isinstance(theirs, str) or theirs is None:
        assert ours is theirs or (isinstance(ours, str) and ours == theirs), (ours, theirs)
        return
    assert not isinstance(ours, str), (ours, theirs)
    ours = np.asarray(ours)
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    if ours.dtype.kind == "V":
        ours, theirs = ours.astype("float32"), theirs.astype("float32")
    np.testing.assert_array_equal(ours, theirs)


class Machine(RuleBasedStateMachine):
    """Handles 0 and 1 share a variable, 2 has its name in another container, 3 is anonymous."""

    tf = seen = None
    sparse = False  # once a sparse op has run, reading the wrong dtype kills TensorFlow

    @initialize(dtype=st.sampled_from(DTYPES), data=st.data())
    def make_handles(self, dtype, data):
        name = f"machine{next(RUNS)}"
        self.dtypes, self.handles, self.snapshots = [dtype] * 4, [], []
        names = [("", name), ("localhost", name), ("other", name), ("", ops.ANONYMOUS_NAME)]
        for container, shared in names:
            given = {"dtype": dtype, "shape": None, "container": container, "shared_name": shared}
            self.handles.append((ops.var_handle_op(**given), self.tf.raw_ops.VarHandleOp(**given)))
        for n in 0, 3:
            self.both("assign_variable_op", n, value=data.draw(tensors(dtype, data.draw(shapes))))

    def teardown(self):
        for ours, theirs in getattr(self, "handles", ()):
            ops.destroy_resource_op(ours)
            self.tf.raw_ops.DestroyResourceOp(resource=theirs)

    def both(self, op, n, handle="resource", **arguments):
        ours, theirs = self.handles[n]
        before = self.value(n)
        self.sparse |= "gather" in op or "scatter" in op
        result = outcome(getattr(ops, op), **{handle: ours}, **arguments)
        expected = outcome(raw_op(self.tf, op), **{handle: theirs}, **arguments)
        note(f"{op}({arguments}) on {before!r}")
        assert_equal(result, expected)
        self.seen[op, expected if isinstance(expected, str) else "ok"] += 1
        if isinstance(expected, str) and "scatter" in op and before is not None:
            self.tf.raw_ops.AssignVariableOp(resource=theirs, value=before)  # undo its half update
        return result

    def value(self, n):
        """By TensorFlow, so that no snapshot of ckpt's is held."""
        dtype = self.dtypes[max(n, 1)]
        found = outcome(self.tf.raw_ops.ReadVariableOp, resource=self.handles[n][1], dtype=dtype)
        return None if isinstance(found, str) else found

    def form(self, n, data):
        """The variable's dtype, or rarely another, and its shape."""
        value = self.value(n)
        dtype, shape = (self.dtypes[0], (2,)) if value is None else (value.dtype, value.shape)
        return data.draw(st.sampled_from(DTYPES)) if data.draw(rarely) else dtype, shape

    def indices(self, data, shape, bounds):
        dtype = "float32" if data.draw(rarely) else data.draw(st.sampled_from(["int32", "int64"]))
        drawn = data.draw(arrays("int64", shape, elements=st.integers(0, 11), fill=st.nothing()))
        return np.asarray(drawn - 1 if data.draw(rarely) else drawn % bounds).astype(dtype)

    def coordinates(self, data, shape, batch, least):
        depth = data.draw(st.integers(least, max(least, len(shape) + data.draw(rarely))))
        return self.indices(data, (*batch, depth), np.array((*shape, 1)[:depth], int)), depth

    @rule(validate=st.booleans(), **each)
    def assign(self, n, data, validate):
        dtype, shape = self.form(n, data)
        value = data.draw(tensors(dtype, data.draw(st.just(shape) | shapes)))
        if self.both("assign_variable_op", n, value=value, validate_shape=validate) is None:
            self.dtypes[max(n, 1)] = dtype

    @rule(op=st.sampled_from(["add", "sub"]), **each)
    def accumulate(self, n, data, op):
        dtype, shape = self.form(n, data)
        value = data.draw(tensors(dtype, data.draw(shapes) if data.draw(rarely) else shape))
        self.both(f"assign_{op}_variable_op", n, value=value)

    @rule(**each)
    def read_and_hold(self, n, data):
        dtype = self.dtypes[max(n, 1)] if self.sparse else self.form(n, data)[0]
        result = self.both("read_variable_op", n, dtype=dtype)
        if not isinstance(result, str):
            self.snapshots.append((result, result.copy()))

    @rule(n=each["n"], out_type=st.sampled_from([np.int32, np.int64]))
    def describe(self, n, out_type):
        self.both("var_is_initialized_op", n)
        self.both("variable_shape", n, "input", out_type=out_type)

    @rule(n=st.sampled_from([2, 3, 1]), ignore=st.booleans())
    def destroy(self, n, ignore):
        self.both("destroy_resource_op", n, ignore_lookup_error=ignore)

    @rule(batch=index_shapes, **each)
    def gather(self, n, data, batch):
        dtype, shape = self.form(n, data)
        indices = self.indices(data, batch, (*shape, 1)[0])
        self.both("resource_gather", n, indices=indices, dtype=dtype)
        if len(shape) > 1:
            dims = data.draw(st.integers(1, len(shape) - 1))
            indices = self.indices(data, shape[:dims] + batch, shape[dims]) % shape[dims]
            self.both("resource_gather", n, indices=indices, dtype=dtype, batch_dims=dims)

    @rule(batch=index_shapes, **each)
    def gather_nd(self, n, data, batch):
        dtype, shape = self.form(n, data)
        indices, _ = self.coordinates(data, shape, batch, least=0)
        self.both("resource_gather_nd", n, indices=indices, dtype=dtype)

    @rule(order=st.permutations(SCATTERS), **each)
    def scatters(self, n, data, order):
        for op in order:
            self.scatter(n, data, op, data.draw(index_shapes))
            self.values_agree_and_snapshots_stay()

    @rule(order=st.permutations([op for op in SCATTERS if op not in ("mul", "div")]), **each)
    def scatters_nd(self, n, data, order):
        for op in order:
            self.scatter_nd(n, data, op, data.draw(index_shapes) or (1,))
            self.values_agree_and_snapshots_stay()

    def scatter(self, n, data, op, batch):
        dtype, shape = self.form(n, data)
        leading = (6, *batch[1:]) if batch and 0 not in batch and data.draw(rarely) else batch
        updates = data.draw(tensors(dtype, () if data.draw(rarely) else leading + shape[1:]))
        if shape and (op != "div" or 0 not in batch or updates.ndim):
            indices = self.indices(data, batch, shape[0])
            self.both(f"resource_scatter_{op}", n, indices=indices, updates=updates)

    def scatter_nd(self, n, data, op, batch):
        dtype, shape = self.dtypes[max(n, 1)], self.form(n, data)[1]
        indices, depth = self.coordinates(data, shape, batch, least=1)
        if (dtype.kind == "b" and op in ("add", "sub")) or (0 in batch and depth > len(shape)):
            return
        if indices.shape == (1, 1) and data.draw(st.booleans()):
            indices = indices[:, 0]
        wrong = (6,) if indices.size and data.draw(rarely) else ()
        updates = data.draw(tensors(dtype, batch + shape[depth:] + wrong))
        policy = data.draw(st.sampled_from(["", "IGNORE"]))
        arguments = {"indices": indices, "updates": updates, "bad_indices_policy": policy}
        self.both(f"resource_scatter_nd_{op}", n, "ref", **arguments)

    @rule(alpha=st.sampled_from([0.5, 2, [1]]), **each)
    def descend(self, n, data, alpha):
        value = self.value(n)
        if value is None or value.dtype.kind == "O":
            return
        shape = data.draw(shapes) if data.draw(rarely) else value.shape
        delta = data.draw(tensors(value.dtype, shape))
        alpha = np.array(alpha).astype(value.dtype)
        self.both("resource_apply_gradient_descent", n, "var", alpha=alpha, delta=delta)

    @invariant()
    def values_agree_and_snapshots_stay(self):
        for n in 1, 2, 3:
            ours, value = self.handles[n][0], self.value(n)
            assert ops.var_is_initialized_op(ours) == (value is not None)
            if value is not None:
                assert_equal(ops.read_variable_op(ours, value.dtype), value)
        for snapshot, copy in self.snapshots:
            assert_equal(snapshot, copy)


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
def test_op_sequences_give_equal_values_and_errors(tf, long_mode):
    Machine.tf, Machine.seen = tf, Counter()
    examples = 1000 if long_mode else 60
    run_state_machine_as_test(
        Machine,
        settings=settings(max_examples=examples, stateful_step_count=20, phases=[Phase.generate]),
    )
    io_ops = {"save_v2", "restore_v2", "merge_v2_checkpoints"}
    untried = set(ops.__all__) - {op for op, result in Machine.seen if result == "ok"}
    tried_elsewhere = {*OPS, "resource_strided_slice_assign", *io_ops}
    tried_elsewhere.remove("resource_apply_gradient_descent")
    assert untried == {"ANONYMOUS_NAME", "var_handle_op", *tried_elsewhere}
    errors = {"FailedPreconditionError", "InvalidArgumentError", "NotFoundError"}
    assert {result for _, result in Machine.seen} == {"ok", *errors}


def test_every_op_takes_tensorflows_arguments(tf):
    from inspect import signature

    def arguments(op):
        found = signature(op).parameters.values()
        return [(p.name, p.default) for p in found if p.name != "storage_options"]

    for name in set(ops.__all__) - {"ANONYMOUS_NAME"}:
        ours, theirs = arguments(getattr(ops, name)), arguments(raw_op(tf, name))
        assert [(n, [] if d == () else d) for n, d in ours] == theirs


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_variable_from_tensorflows_value(tf, dtype):
    value = np.array([b"a\0"], object) if dtype.kind == "O" else np.ones(2, dtype)
    variable = ckpt.Variable(tf.constant(value), dtype=tf.as_dtype(dtype))
    assert_equal(variable.numpy(), value)
