"""Plain pickles, those in NumPy's files, and PyTorch's other archives: no framework is needed."""

import io
import json
import pickle
import shutil

import numpy as np
import pytest

import ckpt
from ckpt import errors
from fixtures.pickle_values import AGENT, EXPORTED, PADDLE, WIDE
from fixtures.torch_values import GRID, STATE
from tests.formats.support import allocating_at_most, assert_right_or_refused, cuts, refuses
from tests.robustness.forging import written, zipped
from tests.robustness.torch_parsers import PICKLES, TORCH, members_of, split_by_paddle
from tests.support import assert_same, assert_same_tree

ARRAYS = {
    "small": GRID,
    "wide": WIDE,
    "fortran": np.asfortranarray(WIDE),
    "permuted": WIDE.reshape(4, 5, 5).transpose(1, 0, 2),
    "halves": PADDLE["halves"],
}
SAVED = {"model": ARRAYS, "note": "é" * 300, "raw": b"\xff" * 300, "none": None}


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_every_protocol(tmp_path, protocol):
    objects = np.array([[1, "a"], [None, 2]], object)
    data = pickle.dumps(SAVED | {"swapped": WIDE.astype(">f4"), "objects": objects}, protocol)
    tree = ckpt.load_tree(written(tmp_path / "m.pkl", data))
    assert_same_tree(tree, SAVED | {"swapped": WIDE, "objects": objects.tolist()})
    assert_right_or_refused(tmp_path / "m.pkl", list(cuts(data))[20::401], {})


@pytest.mark.parametrize("protocol", [0, 2])
def test_python_2(protocol):
    expected = {"w": WIDE, "old": {"b": WIDE[0]}, "name": "café", "step": 3}
    tree = ckpt.load_tree(PICKLES / f"python2-{protocol}.pkl")
    assert_same_tree(dict(sorted(tree.items())), dict(sorted(expected.items())))


@pytest.mark.parametrize("name", ["2.pkl", "4.pkl", "5.pkl", "m.npy", "m.npz"])
def test_a_large_array_stays_in_the_file(tmp_path, name):
    path, saved = tmp_path / name, {"w": np.arange(1 << 21, dtype="f4"), "step": 3}
    if name.endswith(".pkl"):
        written(path, pickle.dumps(saved, int(name[0])))
    else:
        (np.save if name == "m.npy" else np.savez)(path, saved)
    key = "arr_0/w" if name == "m.npz" else "w"
    ckpt.open(path).close()  # for its imports
    with allocating_at_most(3 << 20), ckpt.open(path) as checkpoint:
        assert checkpoint.info(key).shape == saved["w"].shape
    assert_same(ckpt.load(path)[key], saved["w"])


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_dicts_in_an_npz(tmp_path, save):
    save(path := tmp_path / "m.npz", a=GRID, saved=SAVED, nothing=None)
    assert_same_tree(ckpt.load_tree(path), {"a": GRID, "saved": SAVED, "nothing": None})
    with pytest.raises(errors.InvalidArgumentError, match=r"in place.*pickled objects"):
        ckpt.convert(path, path, overwrite=True)
    if save is np.savez:
        written(path, path.read_bytes().replace(WIDE.tobytes(), WIDE[::-1].tobytes()))
        refuses(path, errors.DataLossError, "'saved'.*checksum")


def test_nothing_after_the_first_pickle_is_dropped(tmp_path):
    path, first = tmp_path / "m.pkl", pickle.dumps(WIDE)
    assert_same(ckpt.load(written(path, first + b"\n")), {"tensor": WIDE})
    assert_same(ckpt.load(written(path, first + pickle.dumps(GRID))), {"0": WIDE, "1": GRID})
    refuses(written(path, first + b"\xff" * 9), errors.UnimplementedError, "followed.*other data")


def dumped(values, protocol, is_shared):
    file = io.BytesIO()
    one = pickle.Pickler(file, protocol)
    for value in values:
        (one if is_shared else pickle.Pickler(file, protocol)).dump(value)
    return file.getvalue()


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_several_dumps_of_one_pickler_or_of_many(tmp_path, protocol, is_shared):
    for values in (
        [{"w": GRID}, {"w": GRID + 1, "b": WIDE}],
        [{"name": "net", "size": "small"}, {"w": GRID}],
        [{"log": [{"loss": step}, {"loss": 0.5}]} for step in (1.0, 2.0)],
    ):
        path = written(tmp_path / "m.pkl", dumped(values, protocol, is_shared))
        assert_same_tree(ckpt.load_tree(path), values)


def test_dumps_that_can_be_read_in_two_ways_are_refused(tmp_path):
    data = dumped([{"optimizer": "adam"}, {"first": "sgd", "second": "adam"}], 4, is_shared=True)
    refuses(written(tmp_path / "m.pkl", data), errors.UnimplementedError, "one Pickler")


def test_what_is_more_than_a_pickle_is_refused_by_name(tmp_path):
    for name in "plain.joblib", "compressed.joblib":
        refuses(PICKLES / name, errors.UnimplementedError, "a file of joblib")
    apart = pickle.dumps(WIDE, 5, buffer_callback=[].append)
    refuses(written(tmp_path / "m.pkl", apart), errors.UnimplementedError, "out-of-band")
    masked = pickle.dumps(np.ma.masked_array(GRID, GRID > 1))
    refuses(written(tmp_path / "m.pkl", masked), errors.UnimplementedError, "subclass of NumPy")
    unpacked = members_of("zip.pt")["m/data.pkl"]
    refuses(written(tmp_path / "m.pkl", unpacked), errors.UnimplementedError, "outside of it")


@pytest.mark.parametrize("name", ["model.safetensors", "m.npy", "step_1/m.npz"])
def test_a_pickle_does_not_change_what_a_folder_means(tmp_path, name):
    for other in "tokenizer.pkl", "args", "cache/features.pkl":
        (tmp_path / other).parent.mkdir(exist_ok=True)
        written(tmp_path / other, pickle.dumps({"a": 1}))
    written(tmp_path / "config.json", b"{}")
    refuses(tmp_path, errors.PathNotFoundError, "there is no")
    if name == "m.npy":
        np.save(tmp_path / name, GRID)
    else:
        ckpt.save(tmp_path / name, {"arr_0": GRID})
        written(tmp_path / "random_states_0.pkl", pickle.dumps({"a": 1}))
    assert_same(ckpt.load(tmp_path), {"arr_0": GRID})


def test_paddle(tmp_path):
    for name in "model.pdparams", "model.pdopt":
        shutil.copy(PICKLES / name, tmp_path)
    with ckpt.open(tmp_path) as model:
        assert_same(model, PADDLE)
        names = json.loads(model.metadata["StructuredToParameterName@@"])
    moment = ckpt.load(tmp_path / "model.pdopt")[f"{names['weight']}_moment1_0"]
    np.testing.assert_allclose(moment, np.full(WIDE.shape, 0.1), rtol=1e-6)
    assert_same_tree(ckpt.load_tree(PICKLES / "nested.pd"), {"epoch": 3, "w": [WIDE]})


@pytest.mark.parametrize(("protocol", "count"), [(2, 101), (3, 101), (3, 197)])
def test_paddles_slices_are_joined(tmp_path, protocol, count):
    array = np.concatenate([WIDE, -WIDE])
    with ckpt.open(written(tmp_path / "m.pkl", split_by_paddle(array, count, protocol))) as joined:
        assert_same(joined, {"w": array})
        assert_same(joined.read("w", np.s_[19:, 1]), array[19:, 1])


def test_stable_baselines3(tmp_path):
    assert_same(ckpt.load(PICKLES / "agent.zip"), AGENT)
    whole = ckpt.load_tree(ckpt.open(PICKLES / "agent.zip", parts=True))
    assert whole["policy.optimizer"]["state"][0]["exp_avg"].shape == (2, 4)
    assert ckpt.verify(PICKLES / "agent.zip").tensors > len(AGENT)


def test_older_and_compiled_exports(tmp_path):
    state, path = (TORCH / "zip.pt").read_bytes(), tmp_path / "m.pt2"
    of_2_7 = {"serialized_state_dict.pt": state, "serialized_constants.pt": b"", "version": b"8.7"}
    of_2_8 = {"m/archive_format": b"pt2", "m/models/model.json": b"{}"}
    of_2_8 |= {"m/data/weights/model.pt": state, "m/data/constants/model.pt": b""}
    for members in of_2_7, of_2_8:
        assert_same(ckpt.load(written(path, zipped(members))), STATE)
    compiled = {"m/archive_format": b"pt2", "m/data/aotinductor/model/m.so": b"code"}
    refuses(written(path, zipped(compiled)), errors.UnimplementedError, "AOTInductor")


@pytest.mark.parametrize(
    ("members", "folder", "expected"),
    [
        (members_of("zip.pt"), "data", STATE),
        (members_of("export.pt2", PICKLES), "data/weights", EXPORTED),
    ],
    ids=["torch.save", "torch.export"],
)
def test_a_storage_that_nothing_names_gets_a_key(tmp_path, members, folder, expected):
    path = written(tmp_path / "m.pt", zipped(members | {f"m/{folder}/9": b"\1\2"}))
    key = f"UNPLACED.{folder.replace('/', '.')}.9"
    assert_same(ckpt.load(path), expected | {key: np.uint8([1, 2])})
