"""Every view against NumPy, by each way of reading it."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import ckpt
from ckpt.api.checkpoint import source_of
from ckpt.core.geometry import Box, index_of, region_of, runs, whole
from ckpt.edits.average import averaged
from ckpt.edits.metered import Metered
from tests.edits.helpers import Counting, flip, in_memory
from tests.support import assert_same

pytestmark = pytest.mark.usefixtures("tiny_blocks")

shapes = npst.array_shapes(min_dims=1, max_dims=4, min_side=0, max_side=6)


def ramp(shape, dtype=np.float32):
    return (np.arange(np.prod(shape, dtype=int)) / 7).astype(dtype).reshape(shape)


def mean_of(*checkpoints):
    return ckpt.Checkpoint(averaged(list(map(source_of, checkpoints)), [1] * len(checkpoints)))


def assert_shows(view, key, expected, data):
    assert (view.info(key).shape, view.info(key).dtype) == (expected.shape, expected.dtype)
    assert_same(view[key], expected)
    index = data.draw(npst.basic_indices(expected.shape, allow_newaxis=True))
    assert_same(view.read(key, index), expected[index])
    backwards = np.empty(expected.shape[::-1], expected.dtype).T
    assert_same(view.read(key, out=backwards), expected)
    elements = data.draw(st.integers(1, 100))
    chunks = source_of(view).chunks(key, elements)
    for (start, array), box in zip(chunks, runs(expected.shape, elements), strict=True):
        assert start == box.start
        assert_same(array, expected[index_of(region_of(box))])
    if expected.size:
        start = tuple(data.draw(st.integers(0, size - 1)) for size in expected.shape)
        corner = Box(start, tuple(map(int.__sub__, expected.shape, start)))
        chunks = source_of(view).chunks_of(key, corner, elements)
        values = np.concatenate([array.flatten() for _, array in chunks])
        assert_same(values, expected[index_of(region_of(corner))].flatten())


def test_a_tensor_that_an_edit_passes_through_is_still_verified_by_block(tmp_path):
    table = ramp((4, 600_000))
    path = ckpt.save(tmp_path / "m", {"kept": table, "cast": -table})
    flip(tmp_path / "m", table[3].tobytes())
    view, row = source_of(ckpt.open(path).cast({"cast": "float64"})), Box((0, 0), (1, 600_000))
    assert (view.checked_boxes("kept"), view.checked_boxes("cast")) == ([], [whole(table.shape)])
    ((_, values),) = view.chunks_of("kept", row, table.size)
    assert_same(values, table[:1])


def test_a_meter_counts_a_box():
    counts = []
    metered = Metered(source_of(in_memory({"w": ramp((4, 4))})), counts.append)
    list(metered.chunks_of("w", Box((1, 1), (2, 3)), 3))
    assert counts == [12, 12]


@given(shapes, st.data())
def test_transpose(shape, data):
    axes = data.draw(st.permutations(range(len(shape))))
    view = in_memory({"w": ramp(shape)}).transpose({"w": axes})
    assert_shows(view, "w", ramp(shape).transpose(axes), data)


@given(shapes | st.just(()), st.sampled_from(["float16", "bfloat16", "float64"]), st.data())
def test_cast(shape, dtype, data):
    view = in_memory({"w": ramp(shape)}).cast(dtype)
    assert_shows(view, "w", ramp(shape).astype(view.info("w").dtype.dtype), data)
    assert view.info("w").dtype == dtype


@given(shapes | st.just(()), st.data())
def test_average(shape, data):
    arrays = [np.asarray(ramp(shape) * factor, np.float32) for factor in (1, 2, 7)]
    expected = np.asarray(np.mean(arrays, 0, np.float64), np.float32)
    assert_shows(mean_of(*(in_memory({"w": a}) for a in arrays)), "w", expected, data)


def stacked(checkpoint):
    view = mean_of(checkpoint, checkpoint).select("w").rename({"w": "v"}).cast("float64")
    return view.transpose({"v": (2, 0, 1)}).partition({"v": (2, 1)})


@given(st.data())
def test_views_stack_and_pickle(data):
    base = in_memory({"w": ramp((4, 5, 6)), "b": ramp(3)})
    source_of(base).metadata = {"note": "a plain dict, which pickles"}
    view = stacked(base)
    view = pickle.loads(pickle.dumps(view))
    assert_shows(view, "v", ramp((4, 5, 6)).astype(np.float64).transpose(2, 0, 1), data)


def test_a_pass_reads_each_byte_once_and_little_at_a_time():
    counted = Counting(in_memory({"w": ramp((9, 10, 11))}))
    view = ckpt.Checkpoint(counted).cast("float16").transpose({"w": (2, 0, 1)})
    assert counted.total == 0
    assert sum(chunk.size for _, chunk in view.chunks("w", 50)) == 990
    assert (counted.total, counted.most <= 64) == (990 * 4, True)


def test_damage_at_the_very_end_of_a_pass_is_raised(tmp_path):
    array = ramp((4, 5, 6))
    ckpt.save(tmp_path / "m", {"w": array})
    flip(tmp_path / "m", array[-1, -1, -1].tobytes())
    c = ckpt.open(tmp_path / "m")
    good = in_memory({"w": array})
    views = [c.cast("float64"), c.transpose({"w": (2, 1, 0)}), mean_of(good, c), mean_of(c, good)]
    for view in views:
        with pytest.raises(ckpt.DataLossError):
            list(view.chunks("w", 40))
        with pytest.raises(ckpt.DataLossError):
            view["w"]


def test_cast_leaves_all_but_floats():
    tensors = {"w": ramp(3), "i": np.arange(3), "z": ramp(3, np.complex64), "s": b"text"}
    view = in_memory(tensors).cast(np.float16)
    assert [str(view.info(key).dtype) for key in "wizs"] == [
        "float16",
        "int64",
        "complex64",
        "string",
    ]
    with pytest.raises(ckpt.InvalidArgumentError, match="choose a float type"):
        view.cast("int8")


def test_the_last_cast_rule_counts():
    view = in_memory({"a/w": ramp(3), "a/norm": ramp(3), "b": ramp(3)})
    view = view.cast({"a/*": "bf16", "*/norm": "float64"})
    assert [str(view.info(key).dtype) for key in view] == ["float64", "bfloat16", "float32"]


@pytest.mark.parametrize(
    ("value", "source", "target", "overflows"),
    [
        (65519, "float32", "float16", False),
        (65520, "float32", "float16", True),
        (-1e5, "bfloat16", "float16", True),
        (np.inf, "float32", "float16", False),
        (np.nan, "float32", "float16", False),
        (1e300, "float64", "float32", True),
        (3.4e38, "float32", "bfloat16", True),
        (460, "float16", "float8_e4m3fn", False),
        (500, "float16", "float8_e4m3fn", True),
        (np.inf, "float32", "float8_e4m3fn", True),
        (6.5, "float32", "float4_e2m1fn", False),
        (8, "float32", "float4_e2m1fn", True),
        (448, "float8_e4m3fn", "float8_e4m3b11fnuz", True),
    ],
)
def test_overflow(value, source, target, overflows):
    import ml_dtypes  # noqa: F401  (teaches NumPy the names)

    c = in_memory({"w": np.array([1, value] * 20).astype(source)})
    if not overflows:
        assert c.cast(target)["w"][0] == 1
        return
    with pytest.raises(ckpt.OutOfRangeError, match=r"overflow in 'w'.*--allow-overflow"):
        c.cast(target)["w"]
    with pytest.warns(RuntimeWarning, match="overflow in 'w'") as caught:
        c.cast(target, allow_overflow=True)["w"]
    assert len(caught) == 1


def test_transpose_rules_go_by_rank():
    c = in_memory({"a/k": ramp((2, 3)), "c/k": ramp((2, 3, 4, 5)), "a/b": ramp(3)})
    view = c.transpose([("*", (1, 0)), ("*", (-1, 2, 0, 1))])
    assert [view.info(key).shape for key in view] == [(3,), (3, 2), (5, 4, 2, 3)]
    with pytest.raises(ckpt.InvalidArgumentError, match=r"'c/k': the axes \(1, 0\) do not fit"):
        c.transpose({"*": (1, 0)})
    with pytest.raises(ckpt.InvalidArgumentError, match="'a/b'"):
        c.transpose({"a/b": (1, 0)})
    with pytest.raises(ckpt.InvalidArgumentError, match="not an order of axes"):
        c.transpose({"a/k": (1, 1)})
    with pytest.raises(ckpt.KeyNotFoundError, match="did you mean"):
        c.transpose({"a/kk": (1, 0)})


def test_strings_and_slices_are_transposed_too(tmp_path):
    words = np.array([[b"a", b"b\0", b""], [b"d", b"e", b"f"]], object)
    view = in_memory({"s": words, "w": ramp((4, 3))}).partition({"w": 2}).transpose({"*": (1, 0)})
    saved = ckpt.open(ckpt.save(tmp_path / "m", view))
    assert_same(saved, {"s": words.T, "w": ramp((4, 3)).T})
    assert list(map(str, saved.info("w").slices)) == ["[0:3, 0:2]", "[0:3, 2:4]"]


def test_a_full_temporary_folder_is_explained(monkeypatch):
    def full():
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("tempfile.TemporaryFile", full)
    with pytest.raises(ckpt.ResourceExhaustedError, match=r"'w'.*TMPDIR"):
        list(in_memory({"w": ramp((9, 9))}).transpose({"w": (1, 0)}).chunks("w"))


def test_partition_and_back(tmp_path):
    tensors = {"w": ramp((4, 5)), "step": np.array(3)}
    cut = ckpt.open(ckpt.save(tmp_path / "a", in_memory(tensors).partition({"*": (2, 1)})))
    assert list(map(str, cut.info("w").slices)) == ["[0:4, 0:3]", "[0:4, 3:5]"]
    whole = ckpt.open(ckpt.save(tmp_path / "b", cut.partition({"*": 1})))
    assert whole.info("w").slices == ()
    assert_same(cut, tensors)
    assert_same(whole, tensors)


@pytest.mark.parametrize("rules", [{"w": 5}, {"w": (2, 2)}, {"w": 0}, {"w": "2"}, {"step": 2}, 2])
def test_impossible_partitions(rules):
    with pytest.raises(ckpt.InvalidArgumentError):
        in_memory({"w": ramp((4, 5)), "step": np.array(3)}).partition(rules)


def test_slices_that_tensorflow_cannot_join_get_a_warning():
    with pytest.warns(UserWarning, match="cannot join slices of float16.*'w'"):
        in_memory({"w": ramp((4, 5), np.float16)}).partition({"w": 2})
