"""Single arrays, as `np.save` writes them."""

import ml_dtypes
import numpy as np
import pytest

import ckpt
from tests.formats.support import allocating_at_most, refuses
from tests.support import assert_same

GRID = np.arange(12).reshape(3, 4)


@pytest.mark.parametrize(
    "array",
    [
        GRID.astype("f2"),
        GRID.astype(">i4"),
        np.asfortranarray(GRID.astype("c8")),
        GRID[:0],
        np.array(True),
        GRID.astype(ml_dtypes.bfloat16),
        GRID.astype(ml_dtypes.float8_e5m2),
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_values(tmp_path, array, version):
    with open(tmp_path / "a.npy", "wb") as file:
        np.lib.format.write_array(file, array, version)
    native = array.astype(array.dtype.newbyteorder("="))
    assert_same(ckpt.load(tmp_path / "a.npy"), {"arr_0": native})


def test_types_that_numpy_spells_oddly_in_an_npz(tmp_path):
    tensors = {"a": GRID.astype(ml_dtypes.bfloat16), "b": GRID.astype(ml_dtypes.float8_e5m2)}
    np.save(tmp_path / "a.npy", tensors["a"])
    saved_again = np.load(tmp_path / "a.npy")
    unnamed = GRID.astype(ml_dtypes.float8_e4m3fn)
    np.savez(file := tmp_path / "m.npz", a=saved_again, b=tensors["b"], c=unnamed)
    assert_same(ckpt.load(file, exclude="c"), tensors)
    refuses(file, ckpt.UnimplementedError, "'c'.*V1")


def test_arrays_saved_one_after_another(tmp_path):
    with open(path := tmp_path / "a.npy", "wb") as file:
        for array in np.array(["é", "ab"]), GRID, np.array([{"a": 1}]), GRID:
            np.save(file, array)
    expected = {"arr_0": np.array(["é".encode(), b"ab"], object), "arr_1": GRID}
    assert_same(ckpt.load(path), expected | {"arr_2/0/a": np.int64(1), "arr_3": GRID})


def test_a_huge_claim_allocates_nothing(tmp_path):
    with open(path := tmp_path / "a.npy", "wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (1 << 30,)}
        np.lib.format.write_array_header_1_0(file, header)
    with allocating_at_most(10 << 20):
        refuses(path, ckpt.DataLossError, r"a\.npy is cut short")


def test_a_folder_means_an_array_only_if_it_has_nothing_else(tmp_path):
    np.save(tmp_path / "layer_1.npy", GRID)
    (tmp_path / "logs").mkdir()
    assert list(ckpt.open(tmp_path)) == ["arr_0"]
    np.save(tmp_path / "layer_2.npy", GRID)
    refuses(tmp_path, ckpt.FailedPreconditionError, "layer_1.npy.*layer_2.npy")
    for name in "run/m", "m.npz":
        ckpt.save(tmp_path / name, {name: GRID})
        assert list(ckpt.open(tmp_path)) == [name]
