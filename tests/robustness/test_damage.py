"""Flipped bits and cuts give the right values or a `DataLossError`: never less, and never other."""

import random
import shutil
import warnings
from contextlib import contextmanager

import numpy as np
import pytest

import ckpt
from ckpt.fs.resolving.resolve import resolve
from ckpt.tensorflow.slice_keys import slice_key
from ckpt.tensorflow.table import Table
from tests.robustness import forging as f
from tests.support import FIXTURES, assert_same


def damaged(file, samples=None, bits=None):
    """Give the file each flipped bit in turn, then each cut; or a sample of both."""
    sound, chance = file.read_bytes(), random.Random(0)
    flips, cuts = bits or range(8 * len(sound)), range(0 if bits else len(sound))
    if samples:
        flips = chance.sample(flips, min(samples, len(flips)))
        cuts = sorted(chance.sample(cuts, min(samples // 4, len(cuts))))
    with file.open("r+b", buffering=0) as stream:
        for at, bit in (divmod(flip, 8) for flip in flips):
            for byte in sound[at] ^ 1 << bit, sound[at]:
                stream.seek(at)
                stream.write(bytes([byte]))
                if byte != sound[at]:
                    yield "flipped bits", f"bit {bit} of byte {at} in {file.name}"
        for size in reversed(cuts):
            stream.truncate(size)
            yield "cuts", f"{file.name} cut to {size} bytes"
    file.write_bytes(sound)


@contextmanager
def case(description):
    try:
        yield
    except Exception as error:
        raise AssertionError(f"with {description}: {error!r}") from error


def whole(path, keys):
    return ckpt.load(path)


def mapped(path, keys):
    return {key: array.copy() for key, array in ckpt.load(path, mmap=True).items()}


def by_key(path, keys):
    """With no listing, where a lost key would look like one that was never saved."""
    with ckpt.open(path) as checkpoint:
        return {key: checkpoint.get(key) for key in keys}


def in_parts(path, keys):
    with ckpt.open(path) as checkpoint:
        tensors = {}
        for key in checkpoint:
            parts = [part.ravel() for _, part in checkpoint.chunks(key, 1 << 12)]
            tensors[key] = np.concatenate(parts).reshape(checkpoint.info(key).shape)
        return tensors


def is_refused(way, path, expected, kinds=ckpt.DataLossError):
    try:
        tensors = way(path, expected)
    except kinds as error:
        assert path.name.partition(".")[0] in str(error)
        return True
    assert_same(tensors, expected)
    return False


def salvaged(path, expected):
    """What a salvage keeps is right, and any loss comes with a warning."""
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        kept = ckpt.load(ckpt.convert(path, "memory://damage/m", salvage=True, overwrite=True))
    assert_same(kept, {key: expected[key] for key in kept})
    assert len(kept) == len(expected) or said
    return kept


def assert_all_ways_agree(path, expected):
    refused = is_refused(whole, path, expected)
    for way in mapped, by_key, in_parts:
        assert is_refused(way, path, expected) == refused
    assert ckpt.verify(path).ok != refused
    try:
        salvaged(path, expected)
    except ckpt.DataLossError:
        assert refused
    return refused


def repack(file, **options):
    with resolve(file).open() as opened:
        items = dict(Table(opened).items())
    file.write_bytes(f.table(items, **options))


@pytest.fixture
def small(tmp_path):
    tensors = {
        "n": np.array(7),
        "s": np.array([b"ab", b"", b"\0"], object),
        "v": np.array([ckpt.Variant(b"one"), ckpt.Variant(b"")], object),
        "w": np.arange(4, dtype=np.float32).reshape(2, 2),
    }
    with ckpt.Writer(tmp_path / "small", durable=False) as writer:
        for key in "nsv":
            writer.add(key, tensors[key])
        for row in 0, 1:
            writer.add_slice("w", tensors["w"][row : row + 1], full_shape=(2, 2), start=(row, 0))
    return tmp_path / "small", tensors


@pytest.mark.parametrize("part", ["index", "Snappy index", "data"])
def test_every_flip_and_cut_of_a_small_bundle(small, part, tally, long_mode):
    path, tensors = small
    file = path.with_name(path.name + (f.DATA if part == "data" else ".index"))
    if part == "Snappy index":
        repack(file, compressed=True, per_block=4)
    harmless = 0
    for number, (kind, description) in enumerate(damaged(file)):
        with case(description):
            if long_mode or number % 40 == 0:
                refused = assert_all_ways_agree(path, tensors)
            else:
                refused = is_refused((whole, by_key)[number % 2], path, tensors)
            assert refused or kind != "cuts"
        harmless += not refused
        tally[f"damage: {kind} in small bundles"] += 1
    # Only the footer's padding and the empty block of metadata go unread.
    assert harmless <= (0 if part == "data" else 8 * (40 + 13))
    assert not assert_all_ways_agree(path, tensors)


def test_without_checksums_a_wrong_value_would_be_caught(small):
    path, tensors = small
    for _ in damaged(path.with_name(path.name + f.DATA), bits=[0]):
        with pytest.raises(AssertionError, match="'n' differs"):
            is_refused(lambda path, _: ckpt.load(path, verify=False), path, tensors)


@pytest.mark.parametrize("name", ["dtypes", "objects", "sliced", "merged"])
def test_what_tensorflow_wrote(tmp_path, name, tally, long_mode):
    for file in (FIXTURES / "tf").glob(f"{name}.*"):
        shutil.copyfile(file, tmp_path / file.name)
    expected = ckpt.load(tmp_path / name)
    for file in sorted(tmp_path.iterdir()):
        for kind, description in damaged(file, None if long_mode else 20):
            with case(description):
                assert is_refused(whole, tmp_path / name, expected) or file.suffix == ".index"
            tally[f"damage: {kind} in small bundles"] += 1


@pytest.fixture
def large(tmp_path):
    """An index of several blocks, and data for both the bulk path and the threads."""
    tensors = {f"{number:05}/{'weights/' * 5}": np.full(2, number) for number in range(12_000)}
    tensors["table"] = np.arange(5_000_000, dtype=np.int32).reshape(-1, 50)
    ckpt.save(tmp_path / "large", tensors, durable=False)
    return tmp_path / "large", tensors


def test_samples_of_a_large_bundle(large, tally, long_mode):
    path, tensors = large
    index, data = path.with_name("large.index"), path.with_name(f"large{f.DATA}")
    for file, bits in (index, None), (data, None), (data, range(8 * 16 * 12_000)):
        for kind, description in damaged(file, 60 if long_mode else 4, bits):
            with case(description):
                assert is_refused(whole, path, tensors) or file == index
            tally[f"damage: {kind} in a large bundle"] += 1


@pytest.mark.parametrize("number", [0, 1, -1], ids=["with the header", "middle", "last"])
def test_salvage_past_a_bad_block(large, number):
    path, tensors = large
    index = path.with_name("large.index")
    with resolve(index).open() as file:
        table = Table(file)
        assert table.block_count > 2
        lost = [key.decode() for key in table.block(number % table.block_count)[0] if key]
    at = index.read_bytes().index(lost[len(lost) // 32 * 16 - (number == 0)].encode())
    for _ in damaged(index, bits=[8 * at]):
        with pytest.raises(ckpt.DataLossError, match=r"large\.index.*block \d of.*--salvage"):
            list(ckpt.open(path))
        with pytest.raises(ckpt.DataLossError):
            ckpt.open(path).get(lost[0])
        assert salvaged(path, tensors).keys() == tensors.keys() - set(lost)


@pytest.mark.parametrize("compressed", [False, True], ids=["plain", "Snappy"])
@pytest.mark.parametrize("name", ["single", "partitioned", "sharded"])
def test_v1(tmp_path, name, compressed, tally, long_mode):
    path = shutil.copytree(FIXTURES / "v1" / name, tmp_path / name) / "model.ckpt"
    expected = ckpt.load(path)
    for file in sorted(path.parent.iterdir()):
        if compressed:
            repack(file, compressed=True, per_block=2)
        assert not is_refused(whole, path, expected)
        for kind, description in damaged(file, 1000 if long_mode else 40):
            with case(description):
                assert is_refused(whole, path, expected, ckpt.Error) or kind != "cuts"
            tally[f"damage: {kind} in V1 files"] += 1


def test_a_v1_block_too_large_to_hold(tmp_path, tally, long_mode):
    array = np.arange(1_200_000, dtype=np.float32)
    values = {slice_key(b"x", [(0, -1)]): f.field(5, array.tobytes())}
    path = f.v1(tmp_path, f.v1_tensor(b"x", f.FLOAT32, array.shape, [[(0, -1)]]), values)
    assert not is_refused(whole, path, {"x": array})
    size = 8 * path.stat().st_size
    for bits in None, range(8 * 60), range(size - 8 * 100, size):
        for kind, description in damaged(path, 200 if long_mode else 12, bits):
            with case(description):
                is_refused(whole, path, {"x": array}, ckpt.Error)
            tally[f"damage: {kind} in V1 files"] += 1


def _numpy_zip(path, tensors):
    np.savez_compressed(path, **tensors)


def _keras_archive(path, tensors):
    shutil.copyfile(FIXTURES / "keras/keras3.keras", path)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("ours.npz", ckpt.save),
        ("deflated.npz", _numpy_zip),
        ("ours.h5", ckpt.save),
        ("keras3.keras", _keras_archive),
        ("ours.pt", ckpt.save),
    ],
)
def test_other_formats_that_claim_checksums(tmp_path, name, write, tally, long_mode):
    noise = np.random.default_rng(0).integers(0, 256, 1000, np.uint8)
    write(path := tmp_path / name, {"noise": noise, "step": np.array(3)})
    assert ckpt.verify(path).checksummed
    expected = ckpt.load(path)
    data = max((array.tobytes() for array in expected.values()), key=lambda data: len(set(data)))
    start = 200 if write is _numpy_zip else path.read_bytes().index(data)  # noise does not shrink
    bits = range(8 * start, 8 * (start + min(len(data), 800)))
    for _, description in damaged(path, 200 if long_mode else 15, bits):
        with case(description):
            assert is_refused(whole, path, expected)
            assert not ckpt.verify(path).ok
        tally["damage: flipped data bits in npz, HDF5, Keras and PyTorch files"] += 1


def test_safetensors_claims_none_but_notices_every_cut(tmp_path, tally):
    tensors = {"a": np.arange(3), "b": np.ones(2, np.float32)}
    ckpt.save(path := tmp_path / "m.safetensors", tensors)
    assert not ckpt.verify(path).checksummed
    sound = path.read_bytes()
    for size in range(len(sound)):
        assert is_refused(whole, f.written(path, sound[:size]), tensors)
