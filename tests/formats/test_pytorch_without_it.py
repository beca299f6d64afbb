"""PyTorch's files and DCP folders, from fixtures and from plain pickles: no PyTorch is needed."""

import argparse
import collections
import dataclasses
import datetime
import enum
import os
import pathlib
import pickle
import shutil
import subprocess
import sys
import zipfile

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ckpt
from ckpt import errors
from ckpt.formats.torch.unpickle import unpickle
from ckpt.formats.torch.values import plain_values
from ckpt.storage.versioned_files import FileSet
from fixtures.torch_values import GRID, MODULE, STATE
from tests.formats.support import allocating_at_most, assert_right_or_refused, cuts, flips, refuses
from tests.robustness.forging import written, zipped
from tests.robustness.torch_parsers import TORCH, members_of
from tests.support import FIXTURES, assert_same, assert_same_tree

PROTOCOLS = range(pickle.HIGHEST_PROTOCOL + 1)
MEMBERS = members_of("zip.pt")


def with_pickle(folder, data, *keys):
    storages = {f"m/data/{key}": MEMBERS[f"m/data/{key}"] for key in keys}
    return written(folder / "m.pt", zipped({"m/data.pkl": data} | storages))


def salvaged(path, folder):
    with pytest.warns(match="salvage"):
        return ckpt.load(ckpt.convert(path, folder / "kept", salvage=True, overwrite=True))


def without(*names):
    return {key: value for key, value in STATE.items() if key.removeprefix("model/") not in names}


def flip_within(file, data):
    changed = bytearray(file.read_bytes())
    changed[changed.index(data) + 1] ^= 1
    return written(file, changed)


@pytest.fixture
def dcp(tmp_path):
    return shutil.copytree(TORCH / "dcp", tmp_path / "dcp")


def test_reading_and_writing_import_no_framework(tmp_path):
    job = f"""
import atexit, sys
sys.modules["torch"] = None
import ckpt
for name in "zip.pt", "legacy.pt", "module.pt":
    ckpt.load({str(TORCH)!r} + "/" + name)
atexit.register(ckpt.convert, {str(TORCH / "dcp")!r}, "m.pt")
"""
    subprocess.run([sys.executable, "-c", job], cwd=tmp_path, check=True)
    assert_same(ckpt.load(tmp_path / "m.pt"), STATE)


@pytest.mark.parametrize("name", ["zip.pt", "legacy.pt", "dcp"])
def test_the_nesting(name):
    tree = ckpt.load_tree(TORCH / name)
    assert (tree["betas"], tree["name"]) == ((0.5, 0.75), "café")
    assert_same(tree["model"]["corner"], GRID[2::2, 3:])
    assert ckpt.verify(TORCH / name).checksummed == (name != "legacy.pt")


def test_a_whole_model_gives_its_state_dict():
    assert_same(ckpt.load(TORCH / "module.pt"), MODULE)


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_callable_is_neither_called_nor_imported(tmp_path, monkeypatch, dcp, protocol):
    made, imported = tmp_path / "made", tmp_path / "imported"
    (tmp_path / "xx.py").write_text(f"open({str(imported)!r}, 'w').close()\nmkdir = print")
    monkeypatch.syspath_prepend(tmp_path)
    calling = pickle.dumps({"call": Calls(os.mkdir, str(made))}, protocol)
    importing = b"}Vcall\ncxx\nmkdir\n(Vtext\ntRs."
    assert ckpt.load_tree(with_pickle(tmp_path, calling)) == {"call": str(made)}
    assert ckpt.load_tree(with_pickle(tmp_path, importing)) == {"call": "text"}
    for data in calling, importing:
        written(dcp / ".metadata", data)
        refuses(dcp, errors.DataLossError, r"\.metadata is damaged")
    assert (made.exists(), imported.exists(), "xx" in sys.modules) == (False, False, False)
    pickle.loads(calling), pickle.loads(importing)  # they do what they are said to
    assert made.exists() and imported.exists() and sys.modules.pop("xx")


class Mode(enum.Enum):
    FAST = "fast"


@dataclasses.dataclass
class Config:
    depth: int
    parent: object = None


class Attributes(dict):
    @dataclasses.dataclass
    class Inner:
        depth: int


Pair = collections.namedtuple("Pair", "left right")


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_settings_and_numpy_values(tmp_path, protocol):
    config = Config(3)
    config.parent = config
    cases = {
        "args": (argparse.Namespace(lr=0.1, tags={"b", "a"}), {"lr": 0.1, "tags": ["a", "b"]}),
        "config": (config, {"depth": 3, "parent": None}),
        "path": (pathlib.PurePosixPath("/data/run"), "/data/run"),
        "when": (datetime.datetime(2020, 1, 2, 3, 4), "2020-01-02T03:04:00"),
        "pair": (Pair(1, 2j), (1, 2j)),
        "easy": (Attributes(a=1), {"a": 1}),
        "inner": (Attributes.Inner(2), {"depth": 2}),
        "permuted": (cube := GRID.reshape(2, 3, 5).transpose(1, 0, 2), cube),
        "groups": (collections.defaultdict(list, a=[1]), {"a": [1]}),
        "queue": (collections.deque([1.5], 4), [1.5]),
        "raw": ([b"", b"\xff", bytearray(b"a")], [b"", b"\xff", b"a"]),
        "keys": ({(1, "a"): 1, 2: 2, np.int64(3): 3}, {"(1, 'a')": 1, 2: 2, 3: 3}),
        "class": (Config, f"{__name__}.Config"),
        "seed": (1 << 100, 1 << 100),
        "score": (np.float32(0.5), np.array(0.5, "f4")),
        "fortran": (np.asfortranarray(GRID), GRID),
        "swapped": (GRID.astype(">f4"), GRID),
        "halves": (GRID.astype(ml_dtypes.bfloat16), GRID.astype(ml_dtypes.bfloat16)),
        "words": (np.array(["é", ""]), np.array(["é".encode(), b""], object)),
        "objects": (np.array([1, "a"], object), [1, "a"]),
    }
    saved = {key: value for key, (value, _) in cases.items()} | {"mode": Mode.FAST}
    tree = ckpt.load_tree(with_pickle(tmp_path, pickle.dumps(saved, protocol)))
    assert tree.pop("mode") in ("fast", "FAST")  # Python's versions pickle one or the other
    assert_same_tree(tree, {key: value for key, (_, value) in cases.items()})


def test_an_odd_value_blocks_no_other(tmp_path):
    saved = {"w": GRID, "day": np.datetime64("2020-01-01"), "odd": Calls(datetime.date, 1, 2)}
    path = with_pickle(tmp_path, pickle.dumps(saved))
    refuses(path, errors.UnimplementedError, "'day'.*exclude")
    assert_same(ckpt.load(path, exclude=["day", "odd"]), {"w": GRID})


atoms = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
values = st.recursive(
    atoms | st.binary(),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(atoms, inner),
    max_leaves=5,
)


@given(values, st.sampled_from(PROTOCOLS))
def test_plain_values_are_those_of_pythons_unpickler(value, protocol):
    data = pickle.dumps([value, value], protocol)
    root, end = unpickle(data + b"more")
    assert (repr(plain_values(root, end)[0]), end) == (repr([value, value]), len(data))


def _doubled(start):
    return start + b"2\x86" * 80  # DUP, TUPLE2


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (_doubled(b"N") + b".", "unfolds to over the limit"),
        (b"]" * 5000 + b"a" * 4999 + b".", "nested over the limit of 100"),
        (b"N" + b"\x85" * 90 + b"2" + b"\x85" * 90 + b"\x86.", "nested over the limit of 100"),
        (b"}" + _doubled(b"N") + b"Ns.", "key is over the limit"),
        (b"}N" + b"\x85" * 5000 + b"Ns.", "key is over the limit"),
        (b"}V" + b"k" * 99999 + b"\nN" + b"2\x86" * 16 + b"s.", "unfolds to over the limit"),
    ],
    ids=["shared", "deep", "deep and shared", "shared key", "deep key", "long key"],
)
def test_limits(tmp_path, data, message):
    refuses(with_pickle(tmp_path, data), errors.UnimplementedError, message)


def test_claimed_sizes_cost_nothing(tmp_path):
    ckpt.load(TORCH / "zip.pt")
    with allocating_at_most(5 << 20):
        assert ckpt.load(with_pickle(tmp_path, b"}r\xff\xff\xff\x7f.")) == {}
        huge = b"\x8e" + (1 << 40).to_bytes(8, "little") + b"."
        refuses(with_pickle(tmp_path, huge), errors.DataLossError, "cut short")
        tensor = b"ctorch._utils\n_rebuild_tensor\n((Vstorage\nctorch\nFloatStorage\nV0\nNK\x1etQ"
        tensor += b"K\0L1000000000000L\n\x85K%c\x85tR."
        refuses(with_pickle(tmp_path, tensor % 1), errors.DataLossError, "cannot hold")
        expanded = with_pickle(tmp_path, tensor % 0, 0)
        refuses(expanded, errors.ResourceExhaustedError, "over the limit")


def test_a_compressed_and_a_big_endian_file(tmp_path):
    swapped = {"m/byteorder": b"big", "m/data/0": GRID.astype(">f4").tobytes()}
    swapped["m/data/1"] = STATE["model/halves"].view("u2").astype(">u2").tobytes()
    for method in zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED:
        for members in MEMBERS, MEMBERS | swapped:
            assert_same(ckpt.load(written(tmp_path / "m.pt", zipped(members, method))), STATE)


def test_ties_are_stored_once_and_views_by_themselves(tmp_path):
    path = ckpt.convert(TORCH / "zip.pt", tmp_path / "m.pt")
    with zipfile.ZipFile(path) as archive:
        sizes = [entry.file_size for entry in archive.infolist() if "/data/" in entry.filename]
    assert sizes == [120, 120, 16, 10, 0]
    assert_same(loaded := ckpt.load(path), STATE)
    assert not np.shares_memory(loaded["model/grid"], loaded["model/turned"])


def test_damage_never_gives_wrong_values(tmp_path, long_mode):
    data, step = (TORCH / "zip.pt").read_bytes(), 1 if long_mode else 11
    damaged = [*flips(data, range(8) if long_mode else [4]), *cuts(data)]
    assert_right_or_refused(tmp_path / "m.pt", damaged[::step], STATE)
    legacy = list(cuts((TORCH / "legacy.pt").read_bytes()))
    assert_right_or_refused(tmp_path / "m.pt", legacy[::step], {})


def test_a_damaged_storage_spares_the_others(tmp_path):
    path = flip_within(shutil.copy(TORCH / "zip.pt", tmp_path / "m.pt"), GRID[1].tobytes())
    refuses(path, errors.DataLossError, "does not match its checksum")
    assert_same(salvaged(path, tmp_path), without("grid", "tied", "turned", "corner"))


@pytest.mark.parametrize("name", ["zip.pt", "legacy.pt", "ours"])
def test_salvage_of_a_cut_file(tmp_path, name):
    whole = TORCH / name if name != "ours" else ckpt.convert(TORCH / "zip.pt", tmp_path / "w.pt")
    data = pathlib.Path(whole).read_bytes()
    last = max(data.index(GRID.tobytes()), data.index(STATE["model/halves"].tobytes()))
    path = written(tmp_path / "m.pt", data[: last + 3])
    refuses(path, errors.DataLossError, "cut short.*--salvage")
    kept = salvaged(path, tmp_path)
    is_grid = data.startswith(GRID.tobytes(), last)
    lost = ["grid", "tied", "turned", "corner"] if is_grid else ["halves"]
    assert kept.keys() | {"model/none"} == without(*lost).keys()
    assert_same(kept, {key: STATE[key] for key in kept})


@pytest.mark.parametrize("name", ["zip.pt", "legacy.pt"])
def test_trailing_bytes_cost_nothing(tmp_path, name):
    data = (TORCH / name).read_bytes()
    assert_same(ckpt.load(written(tmp_path / "m.pt", data + bytes(9))), STATE)
    if name == "zip.pt":  # no reader of zips looks so far back for the directory
        assert_same(salvaged(written(tmp_path / "m.pt", data + bytes(100_000)), tmp_path), STATE)


def test_salvage_of_listed_shards(tmp_path):
    ckpt.save(tmp_path / "a.pt", {"a": GRID})
    listing = written(tmp_path / "m.bin.index.json", b'{"weight_map": {"a": "a.pt", "b": "b.pt"}}')
    refuses(listing, errors.DataLossError, "b.pt is missing, with 'b'")
    assert_same(salvaged(listing, tmp_path), {"a": GRID})


def test_chunks_are_slices_and_only_wanted_files_are_read(dcp, monkeypatch):
    with ckpt.open(dcp) as checkpoint:
        assert [box.shape for box in checkpoint.info("model/grid").slices] == [(6, 3), (6, 2)]
        files, read_into = set(), FileSet.read_into

        def noting(self, number, offset, buffer):
            files.add(self.parts(number)[0].name)
            return read_into(self, number, offset, buffer)

        monkeypatch.setattr(FileSet, "read_into", noting)
        assert_same(checkpoint.read("model/grid", np.s_[:, 3:]), GRID[:, 3:])
    assert files == {"__1_0.distcp"}


def test_a_damaged_chunk_spares_the_others(dcp, tmp_path):
    flip_within(dcp / "__0_0.distcp", GRID[:, :3].tobytes())
    refuses(dcp, errors.DataLossError, "__0_0.distcp.*'model/grid'.*checksum")
    assert_same(salvaged(dcp, tmp_path), without("grid"))


def test_a_cut_or_missing_data_file(dcp, tmp_path):
    data = (file := dcp / "__1_0.distcp").read_bytes()
    written(file, data + bytes(9))
    assert_same(ckpt.load(dcp), STATE)
    written(file, data[: data.index(GRID[2::2, 3:].tobytes())])
    refuses(dcp, errors.DataLossError, "__1_0.distcp is cut short")
    most = salvaged(dcp, tmp_path)
    assert "model/grid" in most and "model/corner" not in most
    file.unlink()
    refuses(dcp, errors.DataLossError, "__1_0.distcp is missing")
    few = salvaged(dcp, tmp_path)
    assert 0 < len(few) < len(most)
    for kept in most, few:
        assert_same(kept, {key: STATE[key] for key in kept})


@pytest.mark.parametrize("name", [b"../_0.distcp", b"/__00.distcp"])
def test_a_data_file_is_inside_the_folder(dcp, name):
    shutil.copy(dcp / "__0_0.distcp", dcp.parent / "_0.distcp")
    written(dcp / ".metadata", (dcp / ".metadata").read_bytes().replace(b"__0_0.distcp", name))
    refuses(dcp, errors.DataLossError, "is not a file in its folder")


def test_a_chunk_cannot_claim_more_than_its_bytes(dcp):
    data = (dcp / ".metadata").read_bytes()
    written(dcp / ".metadata", data.replace(b"K\x06K", b"J\0\0\0\x40K"))  # 6 rows become 2**30
    refuses(dcp, errors.DataLossError, "bytes cannot hold")


def test_a_folder_that_is_saved_over_is_noticed(dcp):
    with ckpt.open(dcp) as checkpoint:
        os.replace(shutil.copy(dcp / ".metadata", dcp / "new"), dcp / ".metadata")
        with pytest.raises(errors.AbortedError):
            checkpoint["model/halves"]


def test_the_frozen_file_with_ties_versions_and_a_long_list():
    with ckpt.open(FIXTURES / "frozen/0.2/tied.pt") as frozen:
        tree = ckpt.load_tree(frozen)
        assert list(frozen) == ["milestones/3", "model/a", "model/b", "seen"]
    assert_same(tree["model"], {"a": GRID, "b": GRID})
    assert tree["model"]._metadata == {"": {"version": 2}}
    assert (tree["seen"], tree["milestones"]) == ([True] * 1024, collections.Counter([3]))
