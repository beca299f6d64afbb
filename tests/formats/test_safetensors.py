import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ckpt
from ckpt import errors
from ckpt.formats.finding.locate import open_source
from ckpt.fs.backends.local import LocalFileSystem
from ckpt.fs.resolving.resolve import resolve
from tests.formats.support import allocating_at_most, assert_right_or_refused, cuts, flips, refuses
from tests.support import FIXTURES, Store, assert_same

LIST = "model.safetensors.index.json"
#: A `max_shard_size` for each number of files.
SIZES = {1: None, 2: 64, 3: 32}


class Killed(BaseException):
    pass


def version(number):
    return {key: np.full(4, number, np.int64) for key in "abc"}


def write_raw(path, header, data=b""):
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def entry(dtype, shape, first, last):
    return {"dtype": dtype, "shape": shape, "data_offsets": [first, last]}


@pytest.fixture
def library():
    return pytest.importorskip("safetensors.numpy", reason="needs pip install safetensors")


@pytest.fixture
def shards(tmp_path):
    ckpt.save(tmp_path / "model.safetensors", version(1), max_shard_size=32)
    return tmp_path


def test_both_ways_with_the_library(tmp_path, library):
    names = ["bool", "uint8", "float16", "int64", "complex64", "uint32", "float64", "int16"]
    tensors = {name: np.arange(3).astype(name) for name in names}
    tensors |= {"scalar": np.array(2.5), "empty": np.zeros((0, 2))}
    library.save_file(tensors, tmp_path / "theirs.safetensors", {"format": "np"})
    theirs = ckpt.open(tmp_path / "theirs.safetensors")
    assert_same(theirs, tensors)
    assert theirs.metadata == {"format": "np"}
    ours = ckpt.save(tmp_path / "ours.safetensors", tensors)
    assert_same(library.load_file(ours), tensors)
    mapped = ckpt.load(ours, mmap=True)
    assert all(array.flags.aligned for array in mapped.values())
    assert not mapped["int64"].flags.owndata


@pytest.mark.heavy
def test_narrow_floats_both_ways_with_pytorch(tmp_path, torch):
    library = pytest.importorskip("safetensors.torch", reason="needs pip install safetensors")
    names = ["bfloat16", "float8_e5m2", "float8_e4m3fn", "float8_e5m2fnuz", "float8_e4m3fnuz"]
    tensors = {name: torch.tensor([0.5, -3.0]).to(getattr(torch, name)) for name in names}
    library.save_file(tensors, tmp_path / "theirs.safetensors")
    theirs = ckpt.open(tmp_path / "theirs.safetensors")
    ours = library.load_file(ckpt.save(tmp_path / "ours.safetensors", theirs))
    for name in names:
        assert (theirs[name].dtype.name, ours[name].dtype) == (name, tensors[name].dtype)
        assert theirs[name].astype(float).tolist() == ours[name].float().tolist() == [0.5, -3.0]


def test_the_library_sees_no_object_graph(tmp_path, library):
    original = ckpt.open(FIXTURES / "tf/objects", exclude="*ITERATOR*")
    loaded = library.load_file(ckpt.save(tmp_path / "m.safetensors", original))
    assert_same(loaded, original.select(exclude="_CHECKPOINTABLE_OBJECT_GRAPH"))


def test_shards_are_laid_out_as_usual(shards, library):
    files = {key: f"model-0000{n}-of-00003.safetensors" for n, key in enumerate("abc", 1)}
    listed = json.loads((shards / LIST).read_text())
    assert listed == {"metadata": {"total_size": 96}, "weight_map": files}
    assert_same({k: library.load_file(shards / f)[k] for k, f in files.items()}, version(1))
    for name in ("", LIST, "model.safetensors"):
        assert_same(ckpt.load(shards / name), version(1))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_shards_that_the_library_wrote(tmp_path, library, encoding):
    for key, value in version(1).items():
        library.save_file({key: value}, tmp_path / f"{key}.safetensors", {"format": "pt"})
    listed = {"weight_map": {key: f"{key}.safetensors" for key in "abc"}}
    (tmp_path / LIST).write_text(json.dumps(listed, indent=1), encoding, newline="\r\n")
    assert_same(checkpoint := ckpt.open(tmp_path / LIST), version(1))
    assert checkpoint.metadata == {"format": "pt"}


def test_naming_the_list_always_gives_one(tmp_path):
    assert_same(ckpt.load(ckpt.save(tmp_path / LIST, version(1))), version(1))
    assert sorted(os.listdir(tmp_path)) == ["model-00001-of-00001.safetensors", LIST]


@pytest.mark.parametrize("remote", [False, True])
def test_no_earlier_save_shadows_a_later(tmp_path, remote):
    store = Store()
    path = f"{store.url if remote else tmp_path}/model.safetensors"
    for number, count in enumerate([1, 3, 3, 3, 2, 1, 2]):
        if number:
            with pytest.raises(errors.AlreadyExistsError):
                ckpt.save(path, version(-1), max_shard_size=SIZES[count], overwrite=False)
        ckpt.save(path, version(number), max_shard_size=SIZES[count])
        assert_same(ckpt.load(path), version(number))
        assert len(store.names() if remote else os.listdir(tmp_path)) == count + (count > 1)


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize(("before", "after"), [(3, 3), (3, 2), (1, 3), (3, 1)])
def test_a_writer_killed_at_any_step(tmp_path, monkeypatch, remote, before, after):
    store, steps_left = Store(), [-1]

    def step(action, path=None):
        if action in ("put", "delete", "rename") and steps_left[0] >= 0:
            if not steps_left[0]:
                raise Killed  # and again at every later step, so nothing is tidied
            steps_left[0] -= 1

    store.before = step
    for name in ("rename", "delete"):
        real = getattr(LocalFileSystem, name)
        monkeypatch.setattr(LocalFileSystem, name, lambda *a, n=name, f=real: (step(n), f(*a))[1])
    seen = []
    for allowed in range(12):
        folder = f"{store.url if remote else tmp_path}/{allowed}"
        path = ckpt.save(f"{folder}/model.safetensors", version(0), max_shard_size=SIZES[before])
        steps_left[0] = allowed
        try:
            ckpt.save(path, version(1), max_shard_size=SIZES[after], durable=False)
        except Killed:
            assert allowed < 11 or not remote
        steps_left[0] = -1
        seen.append(int(ckpt.load(folder)["a"][0]))
        assert_same(ckpt.load(path), version(seen[-1]))
        ckpt.save(path, version(2), max_shard_size=SIZES[after], durable=False)
        assert_same(ckpt.load(path), version(2))
        assert remote or len(os.listdir(folder)) == after + (after > 1)
    assert seen == sorted(seen) and seen[-1] == 1


def test_racing_writers_never_mix(tmp_path):
    path = ckpt.save(tmp_path / "model.safetensors", version(0))

    def work(number):
        ckpt.save(path, version(number), max_shard_size=SIZES[1 + number % 3], durable=False)
        try:
            return len({int(array[0]) for array in ckpt.load(path).values()})
        except errors.AbortedError:
            return 1

    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(work, range(90))) == {1}


def test_a_load_that_is_always_overtaken_never_finds_nothing(tmp_path, monkeypatch):
    path = ckpt.save(tmp_path / "model.safetensors", version(0))
    open_reader, saving = LocalFileSystem.open_reader, []

    def overtaken(fs, file):
        if not saving and file.startswith(path) and not file.endswith(".index"):
            saving.append(file)
            ckpt.save(path, version(1), max_shard_size=32 if file == path else None, durable=False)
            saving.clear()
        return open_reader(fs, file)

    monkeypatch.setattr(LocalFileSystem, "open_reader", overtaken)
    with pytest.raises(errors.AbortedError, match="while it was being opened"):
        ckpt.load(path)


def test_the_loser_of_a_race_on_a_store_takes_back_its_shards():
    store = Store()
    path = ckpt.save(f"{store.url}/model.safetensors", version(0), max_shard_size=32)

    def overtake(action, name):
        if action == "put" and name.endswith(LIST):
            store.before = lambda action, name: None
            ckpt.save(path, version(2), max_shard_size=32)

    store.before = overtake
    with pytest.raises(errors.AbortedError):
        ckpt.save(path, version(1), max_shard_size=32)
    assert_same(ckpt.load(path), version(2))
    assert len(store.names()) == 4


def test_a_put_that_succeeds_and_then_times_out():
    store = Store()

    def time_out(action, name):
        if action == "put done" and name.endswith(LIST):
            raise TimeoutError

    store.before = time_out
    path = ckpt.save(f"{store.url}/model.safetensors", version(1), max_shard_size=32)
    assert_same(ckpt.load(path), version(1))


def test_only_the_checkpoints_own_files_are_deleted(tmp_path):
    others = ["model-00001-of-00003.safetensors", "precious.safetensors"]
    for name in others:
        ckpt.save(tmp_path / name, version(7))
    (tmp_path / LIST).write_text(json.dumps({"weight_map": {"a": others[1]}}))
    for size in (32, None):
        ckpt.save(tmp_path / "model.safetensors", version(1), max_shard_size=size)
    for name in others:
        assert_same(ckpt.load(tmp_path / name), version(7))


@pytest.mark.parametrize("name", ["../m.safetensors", "/m", "C:\\m", "a/../../m", "", "\0", 3])
def test_a_list_cannot_point_outside_its_folder(tmp_path, name):
    (tmp_path / LIST).write_text(json.dumps({"weight_map": {"a": name}}))
    refuses(tmp_path / LIST, errors.DataLossError, "not a usable list")


def test_shards_replaced_while_they_are_open(shards):
    checkpoint = ckpt.open(shards)
    ckpt.save(shards / "new.safetensors", {"b": version(2)["b"]})
    os.replace(shards / "new.safetensors", shards / "model-00002-of-00003.safetensors")
    with pytest.raises(errors.AbortedError):
        checkpoint["b"]
    for number in (3, 4):  # the second uses the first names again
        ckpt.save(shards / "model.safetensors", version(number), max_shard_size=32)
    with pytest.raises(errors.AbortedError):
        checkpoint["c"]


@pytest.mark.parametrize("fate", ["missing", "lacks", "git lfs pull"])
def test_a_bad_shard_is_named_and_the_rest_salvaged(shards, fate):
    (second := shards / "model-00002-of-00003.safetensors").unlink()
    if fate == "lacks":
        shutil.copy(shards / "model-00001-of-00003.safetensors", second)
    elif fate != "missing":
        second.write_text("version https://git-lfs.github.com/spec/v1\n")
    refuses(shards, errors.DataLossError, f"{second.name}.*{fate}")
    salvaged = open_source(resolve(shards), salvage=True)
    assert sorted(salvaged.infos()) == ["a", "c"]
    assert len(salvaged.about.faults) == 1 + (fate == "lacks")  # then two shards hold "a"


def test_a_file_cut_short_says_what_survives(tmp_path):
    ckpt.save(file := tmp_path / "m.safetensors", version(1))
    file.write_bytes(file.read_bytes()[:-40])
    refuses(file, errors.DataLossError, "cut short.*survive: 'a'")
    assert_same(ckpt.open(file)["a"], version(1)["a"])


def test_damage_gives_no_raw_exception(tmp_path, long_mode):
    ckpt.save(file := tmp_path / "m.safetensors", tree := {"a": {"b": np.ones(2)}})
    data = file.read_bytes()
    assert_right_or_refused(file, cuts(data), {"a/b": tree["a"]["b"]})
    assert_right_or_refused(file, flips(data, range(8) if long_mode else [3]), None)


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"a": entry("U8", [2**40], 0, 2**40)}, "cut short"),
        ({"a": entry("U8", [2**40, 2**40], 0, 4)}, "too large"),
        ({"a": entry("U8", [-2, -2], 0, 4)}, "negative"),
        ({"a": entry("U8", [1] * 99, 0, 1)}, "rank"),
        ({"a": entry("F32", [2], 0, 4)}, "cannot take"),
        ({"a": entry("U8", [4], 0, 4), "b": entry("U8", [2], 2, 4)}, "starts at 2"),
        ({"a": entry("U8", [2], 0, 2)}, "2 bytes after its last tensor"),
        ({"a": entry("U8", [4.0], 0, 4)}, "lacks a proper"),
        ({"a": entry("F3", [8], 0, 4)}, "'F3', which ckpt lacks"),
        ({"a": entry("F4", [7], 0, 4)}, "cannot take"),
        ({"__metadata__": {"a": 1}}, "metadata"),
        ({"__metadata__": {"__ckpt__": '{"ckpt":1,"keys":[]}'}}, "notes"),
        ({"__metadata__": {"__ckpt__": '{"ckpt":2}'}}, "later ckpt"),
    ],
)
def test_absurd_headers(tmp_path, header, message):
    file = write_raw(tmp_path / "m.safetensors", header, bytes(4))
    with allocating_at_most(10 << 20):
        refuses(file, ckpt.Error, message)


_NUMBERS = st.sampled_from([-1, 0, 1, 4, 2**31, 2**63, 2**70, 0.5, True, None, "4", []])
_ENTRIES = st.builds(
    entry,
    st.sampled_from(["U8", "F32", "?", 1]),
    st.lists(_NUMBERS, max_size=3),
    _NUMBERS,
    _NUMBERS,
)


@given(st.dictionaries(st.sampled_from(["a", "b", "__metadata__"]), _ENTRIES | _NUMBERS))
def test_any_header(tmp_path_factory, header):
    file = write_raw(tmp_path_factory.getbasetemp() / "any.safetensors", header, bytes(4))
    try:
        assert sum(array.nbytes for array in ckpt.load(file).values()) == 4
    except ckpt.Error as error:
        assert "any.safetensors" in str(error)


@pytest.mark.heavy
def test_shards_on_s3(s3):
    path, options = f"{s3.url}/model.safetensors", {"storage_options": s3.options}
    for number, count in enumerate([1, 3, 3, 1]):
        ckpt.save(path, version(number), max_shard_size=SIZES[count], **options)
        assert_same(ckpt.load(path, **options), version(number))
        assert len(resolve(s3.url, s3.options).children()) == count + (count > 1)


def test_shards_open_while_the_interpreter_exits(tmp_path):
    path = ckpt.save(tmp_path / "m.safetensors", {"a": 1, "b": 2}, max_shard_size=8)
    code = f"import atexit, ckpt; atexit.register(lambda: print(*ckpt.load({path!r})))"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("a b\n", "")


@pytest.mark.parametrize("others", [1, 100])
def test_a_dtype_that_ckpt_lacks_blocks_no_other_tensor(tmp_path, others):
    header = {f"w{n}": entry("U8", [1], n, n + 1) for n in range(others)}
    header["packed"] = entry("F3", [8], others, others + 4)
    file = write_raw(tmp_path / "m.safetensors", header, bytes(range(others + 4)))
    info = ckpt.open(file).info("packed")
    assert (info.dtype, info.shape, info.nbytes) == ("F3", (8,), 4)
    for way in (
        lambda: ckpt.load(file),
        lambda: ckpt.load(file, mmap=True),
        lambda: ckpt.open(file).read("packed", 0),
        lambda: list(ckpt.open(file).chunks("packed")),
    ):
        with pytest.raises(errors.UnimplementedError, match=r"'packed'.*'F3'.*exclude"):
            way()
    expected = {f"w{n}": np.uint8([n]) for n in range(others)}
    assert_same(ckpt.load(file, exclude="packed"), expected)


def test_tensors_may_be_named_like_an_entry_and_listed_in_any_order(tmp_path):
    names = ["dtype", "shape", "data_offsets"]
    header = {name: entry("U8", [1], 2 - n, 3 - n) for n, name in enumerate(names)}
    header["__metadata__"] = dict.fromkeys(names, "ab")
    with ckpt.open(write_raw(tmp_path / "m.safetensors", header, b"\2\1\0")) as saved:
        assert_same(saved, {name: np.uint8([n]) for n, name in enumerate(names)})
        assert saved.metadata == header["__metadata__"]


def test_a_list_may_spell_one_file_in_two_ways(tmp_path):
    ckpt.save(tmp_path / "part.safetensors", version(1))
    files = {"a": "part.safetensors", "b": "./part.safetensors", "c": "part.safetensors"}
    (tmp_path / LIST).write_text(json.dumps({"weight_map": files}))
    assert_same(ckpt.load(tmp_path / LIST), version(1))
