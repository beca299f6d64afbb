"""The table of deliberate differences, where TensorFlow survives to be asked."""

import ml_dtypes
import numpy as np
import pytest

from ckpt import ops
from tests.variables.helpers import outcome, raw_op

pytestmark = pytest.mark.heavy

ROWS = np.float32([[1, 2], [3, 4]])
NINES = ROWS * 0 + 9
REFUSED = "InvalidArgumentError"
SAME = ROWS.tolist()

#: The value, the op and its arguments; then TensorFlow's and ckpt's (result, value afterwards).
CASES = [
    (ROWS, "scatter_update", {"indices": [0, 2], "updates": NINES},
     (REFUSED, [[9, 9], [3, 4]]), (REFUSED, SAME)),
    (ROWS, "scatter_nd_update", {"indices": [[2], [1]], "updates": NINES},
     (REFUSED, [[1, 2], [9, 9]]), (REFUSED, SAME)),
    (ROWS, "scatter_update", {"indices": [0], "updates": NINES[:1, :1]},
     (None, [[9, 2], [3, 4]]), (REFUSED, SAME)),
    (ROWS, "gather", {"indices": [2, 0], "dtype": np.float32, "batch_dims": 1},
     ([3, 3], SAME), (REFUSED, SAME)),
    (ROWS, "scatter_nd_update", {"indices": [0, 1], "updates": NINES},
     (None, [[9, 9], [3, 4]]), (None, NINES.tolist())),
    (np.array([False]), "scatter_nd_add", {"indices": [[0]], "updates": [True]},
     (None, [True]), (REFUSED, [False])),
    (np.float32(1), "scatter_mul", {"indices": 0, "updates": np.float32(2)},
     (None, 2), (REFUSED, 1)),
    (ROWS.astype(ml_dtypes.float8_e5m2), "gather", {"indices": 1, "dtype": ml_dtypes.float8_e5m2},
     (REFUSED, SAME), ([3, 4], SAME)),
    (ROWS, "scatter_add", {"indices": [0], "updates": 1},
     (REFUSED, SAME), (None, [[2, 3], [3, 4]])),
]  # fmt: skip


@pytest.fixture
def libraries(tf):
    return [lambda name: raw_op(tf, name), lambda name: getattr(ops, name)]


def plain(result):
    return result.tolist() if isinstance(result, np.ndarray) else result


def anonymous(library, dtype):
    return library("var_handle_op")(dtype=dtype, shape=None, shared_name=ops.ANONYMOUS_NAME)


@pytest.mark.parametrize(("value", "op", "arguments", "theirs", "ours"), CASES)
def test_sparse_ops(libraries, value, op, arguments, theirs, ours):
    for library, expected in zip(libraries, [theirs, ours], strict=True):
        handle = anonymous(library, value.dtype)
        library("assign_variable_op")(resource=handle, value=np.array(value))
        given = {"ref" if "scatter_nd" in op else "resource": handle, **arguments}
        result = outcome(library(f"resource_{op}"), **given)
        after = outcome(library("read_variable_op"), resource=handle, dtype=value.dtype)
        assert (plain(result), plain(after)) == expected


def test_unassigned_variables(libraries):
    found = []
    for library in libraries:
        handle = anonymous(library, np.float32)
        found.append(plain(outcome(library("read_variable_op"), resource=handle, dtype=np.float32)))
        handle = library("var_handle_op")(dtype=np.float32, shape=None, shared_name="unassigned")
        descend = library("resource_apply_gradient_descent")
        found.append(outcome(descend, var=handle, alpha=1.0, delta=ROWS))
    assert found == [[], "InternalError", "FailedPreconditionError", "NotFoundError"]


@pytest.mark.parametrize(
    ("specs", "dtype", "keep", "theirs", "ours"),
    [
        (["2 2 0,1:-", "2 2 1,1:-"], np.float16, 8, REFUSED, SAME),
        (["2 2 0,1:-", "2 2 1,1:-"], np.float32, 12, "OutOfRangeError", "DataLossError"),
        (["2 2 0,1:-", "2 2 1,1:-"], np.float32, None, "NotFoundError", "DataLossError"),
        (["2 2 0,1:-", "2 2 0,1:0,2"], np.float32, 16, "InternalError", REFUSED),
        (["2 2 0,1:-", "2 2 2,1:-"], np.float32, 16, "InternalError", REFUSED),
    ],
)
def test_checkpoint_ops(libraries, tmp_path, specs, dtype, keep, theirs, ours):
    for n, (library, expected) in enumerate(zip(libraries, [theirs, ours], strict=True)):
        prefix, data = str(tmp_path / str(n)), tmp_path / f"{n}.data-00000-of-00001"
        rows = list(ROWS.astype(dtype)[:, None])
        entries = {"tensor_names": ["x", "x"], "shape_and_slices": specs, "tensors": rows}
        result = outcome(library("save_v2"), prefix=prefix, **entries)
        if result is None:
            data.write_bytes(data.read_bytes()[:keep]) if keep else data.unlink()
            entries = {"tensor_names": ["x"], "shape_and_slices": [""], "dtypes": [dtype]}
            result = outcome(library("restore_v2"), prefix=prefix, **entries)
        assert (result if isinstance(result, str) else result[0].tolist()) == expected
