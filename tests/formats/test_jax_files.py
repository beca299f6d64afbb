"""Orbax, T5X and Flax files, as their own libraries write them."""

import json
import shutil
import subprocess
import sys
import tracemalloc
from importlib.util import find_spec

import numpy as np
import pytest
import zstandard

import ckpt
from fixtures.jax_values import SETTINGS, TINY, large
from tests.support import FIXTURES, assert_same

JAX = FIXTURES / "jax"
KERNEL = TINY["dense/kernel"]


def under(prefix, arrays):
    return {f"{prefix}/{key}": array for key, array in arrays.items()}


def assert_holds(path, arrays, **options):
    loaded = ckpt.load(path, **options)
    for key, array in arrays.items():
        assert_same(loaded[key], array)
    return loaded


@pytest.fixture
def copy(tmp_path):
    return lambda name: shutil.copytree(JAX / name, tmp_path / name)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def salvaged(path, tmp_path):
    with pytest.raises(ckpt.DataLossError):
        ckpt.load(path)
    with pytest.warns(UserWarning, match="salvage"):
        ckpt.convert(path, tmp_path / "saved.npz", salvage=True)
    return ckpt.load(tmp_path / "saved.npz")


@pytest.mark.parametrize("name", ["ocdbt", "zarr3"])
def test_orbax_keeps_the_nesting_and_the_settings(name):
    tree = ckpt.load_tree(JAX / name)
    assert_same(tree.pop("dense")["kernel"], KERNEL)
    assert repr(tree) == repr(SETTINGS)


def test_flax_gives_what_its_own_reader_does():
    tree = ckpt.load_tree(JAX / "flax.msgpack")
    assert_same(tree.pop("dense")["kernel"], KERNEL)
    assert tree == {"name": "café", "rates": {"0": 0.5, "1": None, "2": -300}}


@pytest.mark.parametrize(("name", "format"), [("old", "orbax"), ("t5x", "t5x")])
def test_a_msgpack_named_checkpoint_is_no_state_file(name, format):
    for path in JAX / name, JAX / name / "checkpoint":
        with ckpt.open(path) as checkpoint:
            assert checkpoint.format == format


def test_a_run_opens_at_its_newest_step():
    assert assert_holds(JAX / "run", under("state", TINY))["config/step"] == 10
    assert_holds(JAX / "run/9/state", TINY)


def test_a_deep_database_reads():
    assert_holds(JAX / "old", TINY)


def test_a_managers_only_item_has_no_prefix(copy):
    step = copy("run") / "10"
    (step / "state").rename(step / "default")
    (step / "config").rename(step / "metrics")
    edit_json(step / "_CHECKPOINT_METADATA", item_handlers={"default": "", "metrics": ""})
    assert assert_holds(step, TINY).keys() == TINY.keys()


def test_an_unfinished_save_is_no_step(copy):
    run = copy("run")
    unfinished = (run / "10").rename(run / "10.orbax-checkpoint-tmp")
    assert ckpt.load(run)["config/step"] == 9
    shutil.rmtree(run / "9")
    with pytest.raises(ckpt.FailedPreconditionError, match="not finished"):
        ckpt.load(unfinished)
    with pytest.raises(ckpt.Error):
        ckpt.load(run)


def test_a_missing_item_is_damage(copy, tmp_path):
    run = copy("run")
    shutil.rmtree(run / "10/config")
    assert set(salvaged(run / "10", tmp_path)) == set(under("state", TINY))


def test_a_descriptor_that_is_only_listed_is_no_damage(copy):
    step = copy("run") / "10"
    edit_json(step / "_CHECKPOINT_METADATA", item_handlers={"state": "", "descriptor": ""})
    assert_holds(step, under("state", TINY))


def test_an_item_of_another_kind_is_kept_as_its_files(copy):
    run = copy("run")
    (run / "10/config/metadata").rename(run / "10/config/process_0.bin")
    assert json.loads(ckpt.load(run)["config/process_0.bin"].tobytes()) == {"step": 10}


@pytest.mark.parametrize("lost", ["c/0/0", "zarr.json"])
def test_salvage_keeps_the_other_arrays(copy, tmp_path, lost):
    folder = copy("zarr3")
    (folder / "dense.kernel" / lost).unlink()
    kept = salvaged(folder, tmp_path)
    assert "dense/kernel" not in kept
    assert_same(kept["dense/bias"], TINY["dense/bias"])


def test_salvage_keeps_the_start_of_a_cut_flax_file(tmp_path):
    data = (JAX / "flax.msgpack").read_bytes()
    (tmp_path / "cut").write_bytes(data[: data.index(KERNEL[-1].tobytes())])
    assert list(salvaged(tmp_path / "cut", tmp_path)) == ["dense/bias"]


def test_gzip_notices_a_changed_byte(copy, tmp_path):
    folder = copy("t5x")
    chunk = folder / "target.dense.kernel/1.1"
    data = bytearray(chunk.read_bytes())
    data[-5] ^= 1
    chunk.write_bytes(data)
    assert set(salvaged(folder, tmp_path)) == {"state/step", "target/dense/bias"}


def test_a_missing_t5x_array_is_damage(copy, tmp_path):
    folder = copy("t5x")
    shutil.rmtree(folder / "target.dense.kernel")
    assert set(salvaged(folder, tmp_path)) == {"state/step", "target/dense/bias"}


def test_a_missing_chunk_is_fill_only_if_the_writer_left_such_out(copy):
    folder = copy("zarr3")
    (folder / "dense.bias/c/0").unlink()
    with pytest.raises(ckpt.DataLossError, match=r"dense\.bias/c/0' is missing"):
        ckpt.load(folder)
    edit_json(folder / "_METADATA", store_array_data_equal_to_fill_value=False)
    assert_holds(folder, {"dense/bias": np.zeros_like(TINY["dense/bias"])})


def test_a_name_never_leads_outside(copy):
    metadata = copy("zarr3") / "_METADATA"
    metadata.write_text(metadata.read_text().replace('"key": "dense"', '"key": "../zarr3/dense"'))
    with pytest.raises(ckpt.DataLossError, match="not a file in its folder"):
        ckpt.load(metadata)


@pytest.mark.parametrize(
    ("shape", "chunks", "message"),
    [([1 << 40], [1 << 40], "cannot hold"), ([1 << 40], [3], "over the limit")],
)
def test_a_tiny_file_cannot_claim_a_huge_array(copy, shape, chunks, message):
    folder = copy("t5x")
    edit_json(folder / "target.dense.bias/.zarray", shape=shape, chunks=chunks)
    with pytest.raises(ckpt.DataLossError, match=message):
        ckpt.load(folder)


def test_deep_nesting_is_refused(tmp_path):
    (tmp_path / "m").write_bytes(b"\x81\xa1a" * 5000)
    with pytest.raises(ckpt.DataLossError, match="nested over 100 deep"):
        ckpt.load(tmp_path / "m")


def test_one_large_chunk_is_streamed(copy):
    array = copy("t5x") / "target.dense.bias"
    size = 32 << 20
    edit_json(
        array / ".zarray", shape=[size], chunks=[size], dtype="|u1", compressor={"id": "zstd"}
    )
    (array / "0").write_bytes(zstandard.compress(b"\1" * size))
    with ckpt.open(array.parent) as checkpoint:
        tracemalloc.start()
        total = sum(np.count_nonzero(c) for _, c in checkpoint.chunks("target/dense/bias", 1 << 20))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert total == size
    assert peak < size / 4


@pytest.mark.heavy
def test_large_files_of_the_real_libraries(tmp_path):
    if not all(map(find_spec, ["jax", "flax", "orbax"])):
        pytest.skip("needs JAX, Flax and Orbax")
    command = [sys.executable, "-m", "fixtures.make_jax", tmp_path]
    subprocess.run(command, cwd=FIXTURES.parent, check=True, timeout=200)
    written, arrays = sorted(tmp_path.iterdir()), large()
    assert len(written) == 10
    for path in written:
        prefix = {"t5x": "target", "v1": "state"}.get(path.name)
        expected = under(prefix, arrays) if prefix else arrays
        assert assert_holds(path, expected).keys() - {"state/step"} == expected.keys(), path
        with ckpt.open(path) as checkpoint:
            for key, array in expected.items():
                parts = [chunk.ravel() for _, chunk in checkpoint.chunks(key, 300_000)]
                assert_same(np.concatenate(parts), array.ravel())
                if array.ndim:
                    assert_same(checkpoint.read(key, np.s_[::-3, 1:]), array[::-3, 1:])
