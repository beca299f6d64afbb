"""The engine gives NumPy's results however it cuts, and each fast path gives the plain one's."""

import threading
from contextlib import contextmanager

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import ckpt
from ckpt import errors
from ckpt.core.computing import casts, differences, engine
from ckpt.core.computing.statistics import statistics_of
from ckpt.core.dtypes import as_dtype
from ckpt.core.geometry import index_of, runs
from ckpt.core.source import Request, unobserved
from ckpt.edits.average import averaged
from ckpt.frameworks.in_memory import InMemory
from ckpt.run_history.measure import measures_of

COMMON = [np.dtype(each) for each in (np.float32, np.float16, ml_dtypes.bfloat16)]
SEEDS = st.integers(0, 2**32)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@contextmanager
def cutting(block=5, chunk_bytes=64, cores=3):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine, "BLOCK_ELEMENTS", block)
        patch.setattr(engine, "_CHUNK_BYTES", chunk_bytes)
        patch.setattr(engine, "cores", lambda: cores)
        yield


def floats(seed, dtype, size, kind):
    """Any bits at all, or any finite values, or weights among which some are zeros."""
    random = np.random.default_rng(seed)
    if kind == "weights":
        return (random.normal(0, 0.02, size) * random.integers(0, 9, size)).astype(dtype)
    values = np.frombuffer(random.bytes(size * dtype.itemsize), dtype).copy()
    if kind == "finite":
        values[~np.isfinite(values)] = 0
    return values


KINDS = st.sampled_from(["bits", "finite", "weights"])


def telling_values(dtype):
    """Every value of a narrow type. For float32, those at and beside every tie of the others."""
    halves = np.arange(1 << 16, dtype=np.uint32)
    if dtype.itemsize == 2:
        return halves.astype(np.uint16).view(dtype)
    lows = [0, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xF000, 0xFFFF]
    return (halves[:, None] << 16 | np.array(lows, np.uint32)).reshape(-1).view(dtype)


@pytest.mark.parametrize("before", COMMON, ids=str)
@pytest.mark.parametrize("after", COMMON, ids=str)
def test_a_cast_gives_numpys_bits_and_keeps_every_nan(before, after):
    values = telling_values(before)
    fitting = values[np.abs(values.astype("f8")) <= float(ml_dtypes.finfo(after).max)]
    assert casts._cast_quickly(fitting, np.empty(len(fitting), after)) == (before != after)
    one_nan = np.append(fitting[:2000], values[-1])
    for each in values, fitting, one_nan:
        result, _ = casts.converted(each, as_dtype(after))
        assert result.tobytes() == each.astype("f4").astype(after).tobytes()


@pytest.mark.parametrize("dtype", COMMON[1:], ids=str)
def test_float64_beside_every_tie_is_rounded_as_numpy_does(dtype):
    exact = telling_values(dtype).astype("f8")
    ties = (exact[:-1] + exact[1:]) / 2
    for values in ties, ties * (1 + 2**-40), ties * (1 - 2**-40):
        assert casts.as_type(values, dtype).tobytes() == values.astype(dtype).tobytes()


@pytest.mark.parametrize("dtype", COMMON, ids=str)
def test_is_finite_knows_each_side_of_the_edge(dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    assert casts.is_finite(np.array([largest, -largest, -0.0], dtype))
    for value in np.inf, -np.inf, np.nan, -np.nan:
        assert not casts.is_finite(np.array([1, value, -1], dtype))


def numbering(key, region):
    def kernel(block, out):
        out[...] = block.values[0] + 1000 * np.arange(block.at, block.at + out.shape[1])

    return kernel


def numbered(values):
    return values + 1000 * np.arange(values.size).reshape(values.shape)


@given(arrays.array_shapes(min_dims=0, min_side=0, max_side=6), st.integers(1, 40), st.data())
@settings(max_examples=60)
def test_any_region_into_any_view_and_any_chunks(shape, most, data):
    values = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    source = InMemory({"w": values})
    region = tuple(range(data.draw(st.integers(0, n)), n, 1 + most % 2) for n in shape)
    wanted = values[index_of(region)]
    out = np.empty(wanted.shape, int, order=data.draw(st.sampled_from("CF")))
    with cutting():
        engine.fill([source], [Request("w", region, out)], numbering)
        chunks = list(engine.chunks([source], "w", numbering, source.info("w"), most))
    np.testing.assert_array_equal(out, numbered(wanted))
    assert [(start, chunk.shape) for start, chunk in chunks] == list(runs(shape, most))
    joined = np.concatenate([chunk for _, chunk in chunks], axis=None)
    np.testing.assert_array_equal(joined, numbered(values).ravel())


def figures(a, b):
    keys = list(a.infos())
    measures = measures_of(a, keys, unobserved).values()
    return repr(
        [
            statistics_of(a, keys, unobserved),
            differences.gaps_between(a, b, keys, 0, 0, unobserved),
            [(*each._replace(sketch=None), each.sketch.tolist()) for each in measures],
        ]
    )


@given(SEEDS, st.sampled_from(COMMON), KINDS)
@settings(max_examples=10)
def test_figures_are_the_same_on_any_number_of_cores(seed, dtype, kind):
    a, b = (
        InMemory({f"w{n}": floats(seed + n + side, dtype, 90 * n, kind) for n in range(4)})
        for side in (0, 9)
    )
    with cutting(32, 128, cores=1):
        alone = figures(a, b)
    with cutting(32, 128, cores=4):
        assert figures(a, b) == alone


@given(SEEDS, st.sampled_from([*COMMON, np.dtype("f8")]), st.integers(0, 300))
@settings(max_examples=20)
def test_a_stacked_tensor_is_measured_as_it_is_alone(seed, dtype, size):
    kinds = enumerate(["bits", "finite", "weights"])
    tensors = {kind: floats(seed + number, dtype, size, kind) for number, kind in kinds}
    source = InMemory(tensors | {"ones": np.ones(size, dtype)})
    for key, found in statistics_of(source, source.infos(), unobserved).items():
        alone = statistics_of(source, [key], unobserved)[key]
        assert repr(found) == repr(alone)


@pytest.mark.parametrize("dtype", COMMON, ids=str)
@pytest.mark.parametrize("mean, scale", [(0, 1), (100, 1), (0, 1e-20), (0, 1e4)])
def test_statistics_of_a_large_tensor_keep_their_precision(dtype, mean, scale):
    values = np.random.default_rng(0).normal(mean, scale, 150_001).astype(dtype)
    values[7] = np.nan
    with cutting(1 << 16, 1 << 18):
        found = statistics_of(InMemory({"w": values}), ["w"], unobserved)["w"]
    exact = np.delete(values, 7).astype("f8")
    assert (found.min, found.max, found.nans) == (exact.min(), exact.max(), 1)
    assert found.zeros == np.count_nonzero(exact == 0)
    assert found.mean == pytest.approx(exact.mean(), rel=1e-12, abs=1e-8 * exact.std())
    expected = pytest.approx((exact.std(), np.linalg.norm(exact)), rel=1e-7, abs=0)
    assert (found.std, found.norm) == expected


@pytest.mark.parametrize("size", [1e308, 1e160, 1e-307])
@pytest.mark.parametrize("block", [1, 8])
def test_statistics_at_the_ends_of_float64(size, block):
    source = InMemory({"same": np.array([size, size]), "apart": np.array([size, -size])})
    with cutting(block):
        same, apart = statistics_of(source, ["same", "apart"], unobserved).values()
    assert (same.mean, same.std, apart.mean) == (size, 0, 0)
    assert apart.std == pytest.approx(size, rel=1e-15, abs=0)


def test_an_integer_differs_from_the_float_that_it_would_round_to():
    a, b = InMemory({"w": np.array([2**53 + 1, 2**60])}), InMemory({"w": 2.0 ** np.array([53, 60])})
    assert differences.gaps_between(a, b, ["w"], 0, 0, unobserved)["w"][:2] == (1, 1)


@given(SEEDS, st.sampled_from(COMMON), st.sampled_from(COMMON), KINDS, KINDS)
@settings(max_examples=100)
def test_screening_in_float32_finds_what_float64_does(seed, one, other, first, second):
    x, y = floats(seed, one, 40, first)[None], floats(seed + 1, other, 40, second)[None]
    with np.errstate(all="ignore"):
        quick, plain = differences._screened(x, y), differences._in_float64(x, y, 0, 0)
    assert quick or {first, second} != {"weights"}
    if quick:
        np.testing.assert_array_equal(quick[:3], plain[:3])
        np.testing.assert_allclose(quick.distance, plain.distance, rtol=1e-6)


@given(SEEDS, st.sampled_from(COMMON), KINDS, st.sampled_from([[1, 1], [1, 1, 1], [0.25, 2]]))
@settings(max_examples=60)
def test_a_mean_has_the_bits_of_a_sum_in_float64(seed, dtype, kind, weights):
    tensors = [floats(seed + number, dtype, 1500, kind) for number in range(len(weights))]
    (mean,) = averaged([InMemory({"w": each}) for each in tensors], weights).load(["w"])
    first, *rest = (
        each.astype("f8") * weight for each, weight in zip(tensors, weights, strict=True)
    )
    expected = (sum(rest, first) / sum(weights)).astype(dtype)
    numbers = ~np.isnan(expected)
    assert np.isnan(mean[~numbers]).all()
    assert mean[numbers].tobytes() == expected[numbers].tobytes()


def test_a_sketch_does_not_depend_on_the_cut():
    source = InMemory({"w": np.random.default_rng(0).normal(size=(70, 1001))})
    whole = measures_of(source, ["w"], unobserved)["w"]
    with cutting(3100, 50_000):
        np.testing.assert_allclose(measures_of(source, ["w"], unobserved)["w"].sketch, whole.sketch)


def test_an_overflow_in_a_stack_names_its_own_tensor(tmp_path):
    tensors = {f"w{n}": np.full(9, 1e9 if n == 5 else n, "f4") for n in range(8)}
    path = ckpt.save(tmp_path / "m", tensors)
    with pytest.raises(errors.OutOfRangeError, match="'w5'"):
        ckpt.load(path, cast="float16")
    state = {key: np.zeros(9, "f2") for key in tensors}
    with pytest.raises(errors.OutOfRangeError, match="'w5'"):
        ckpt.restore(path, state, cast=True)
    assert not any(each.any() for each in state.values())


@pytest.mark.parametrize("blocks", [True, False])
@pytest.mark.parametrize("at", [0, 3999])
def test_damage_fails_every_computation_and_leaves_no_thread(tmp_path, blocks, at):
    good = ckpt.save(tmp_path / "good", {"w": np.ones(1000, "f4")})
    path = ckpt.save(tmp_path / "m", {"w": np.ones(1000, "f4")}, block_checksums=blocks)
    with open(f"{path}.data-00000-of-00001", "r+b") as file:
        file.seek(at)
        file.write(b"\x01")
    before = threading.active_count()
    for job in (
        lambda: ckpt.load(path, cast="bfloat16"),
        lambda: ckpt.restore(path, {"w": np.zeros(1000)}, cast=True),
        lambda: list(ckpt.open(path, cast="bfloat16").chunks("w", 300)),
        lambda: ckpt.inspect(path, stats=True),
        lambda: ckpt.diff(ckpt.open(good, cast="float64"), path),
        lambda: ckpt.average([good, path], tmp_path / "mean"),
    ):
        with cutting(100, 800), pytest.raises(errors.DataLossError, match="checksum"):
            job()
    assert threading.active_count() == before
