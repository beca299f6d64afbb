"""Edits of the files that Keras wrote in fixtures/keras, without Keras."""

import json
import pickle
import shutil
import zipfile

import h5py
import numpy as np
import pytest

import ckpt
from tests.formats.test_edits_in_place import assert_kept
from tests.robustness.forging import written, zipped
from tests.robustness.torch_parsers import members_of
from tests.support import FIXTURES, assert_same

KERAS = FIXTURES / "keras"
WEIGHTS, BIAS = "model.weights.h5", "layers/dense/vars/1"


def carried(path):
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
        entries = [
            (
                entry.filename,
                entry.external_attr >> 16,
                entry.filename == WEIGHTS or archive.read(entry),
            )
            for entry in archive.infolist()
        ]
        return entries, archive.comment


def attributes(file):
    def plain(item):
        return {
            name: [each.decode() if isinstance(each, bytes) else each for each in np.ravel(value)]
            for name, value in item.attrs.items()
            if not name.startswith("ckpt")
        }

    with h5py.File(file) as root:
        found = {"": plain(root)}
        root.visititems(lambda path, item: found.update({path: plain(item)}))
    return found


def repacked(path, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(KERAS / "keras3.keras") as old, zipfile.ZipFile(path, "w", method) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
        new.writestr("assets/", b"")
        new.writestr("assets/wörter.txt", b"a word\n" * 20_000)
        new.comment = b"a comment"
    return path


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_an_archive_keeps_all_but_the_new_values(tmp_path, method):
    path = repacked(tmp_path / "m.keras", method)
    before, expected = carried(path), ckpt.load(path) | {BIAS: np.float32([7])}
    new = ckpt.save(tmp_path / "new.npz", {BIAS: expected[BIAS]})
    ckpt.convert(path, path, overlay=new, overwrite=True)
    assert carried(path) == before
    assert_same(ckpt.load(path), expected)
    with zipfile.ZipFile(path) as edited, zipfile.ZipFile(KERAS / "keras3.keras") as original:
        assert attributes(edited.open(WEIGHTS)) == attributes(original.open(WEIGHTS))


@pytest.mark.parametrize("save", [ckpt.save, lambda *given: ckpt.save_async(*given).result()])
def test_an_archive_goes_to_a_store(tmp_path, save):
    with ckpt.open(repacked(tmp_path / "m.keras")) as c:
        view = pickle.loads(pickle.dumps(c.replace({BIAS: [7]})))
        with view:
            path = save(f"memory://{tmp_path.name}/m.keras", view)
    assert_same(ckpt.load(path)[BIAS], np.float32([7]))


def test_a_member_that_cannot_be_carried_stops_the_edit(tmp_path):
    path = repacked(tmp_path / "m.keras")
    path.write_bytes(damaged := path.read_bytes().replace(b"a word", b"a ward", 1))
    with pytest.raises(ckpt.DataLossError, match="wörter"):
        ckpt.convert(path, path, overwrite=True)
    assert path.read_bytes() == damaged
    with zipfile.ZipFile(repacked(path), "a") as archive:
        archive.writestr("notes", b"x", zipfile.ZIP_BZIP2)
    with pytest.raises(ckpt.UnimplementedError, match="cannot carry 'notes'"):
        ckpt.convert(path, tmp_path / "out.keras")
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", ["keras2_model.h5", "keras2_weights.h5", "keras3.weights.h5"])
def test_replaced_tensors_keep_their_places(tmp_path, name):
    path = shutil.copy(KERAS / name, tmp_path)
    new = {key: value + 1 for key, value in ckpt.load(path).items()}
    with h5py.File(path, "a") as file:
        file[next(iter(new))].attrs["unit"] = "volt"
    before = attributes(path)
    ckpt.convert(path, path, overlay=ckpt.save(tmp_path / "new.npz", new), overwrite=True)
    assert attributes(path) == before
    assert_same(ckpt.load(path), {key: np.asarray(value) for key, value in new.items()})
    with ckpt.open(path) as c:
        ckpt.save(path, c.take([key for key in c if c.info(key).shape == (1,)], [0]))
    assert attributes(path) == before


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("keras3.keras", "m.keras"),
        ("keras3.weights.h5", "m.weights.h5"),
        ("sharded.weights.json", "m.weights.h5"),
    ],
)
@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda c: c.select(exclude="layers/dense/*"), "lack 'layers/dense/vars/0'"),
        (lambda c: c.rename({BIAS: "layers/other/vars/1"}), f"lack '{BIAS}'"),
        (lambda c: c.replace({BIAS: [1, 2]}), "changed shape"),
        (lambda c: c.cast({BIAS: "float8_e5m2"}), "no dtype"),
        (lambda c: c | {"layers/dense/vars/2": np.ones(1)}, "no place for 'layers/dense/vars/2'"),
    ],
)
def test_an_edit_that_keras_would_not_load_is_refused(tmp_path, name, target, edit, cause):
    with ckpt.open(KERAS / name) as c:
        with pytest.raises(ckpt.InvalidArgumentError, match=f"Keras would not load.*{cause}"):
            ckpt.save(tmp_path / target, edit(c))
        assert not list(tmp_path.iterdir())
        assert_same(ckpt.load(ckpt.save(tmp_path / target, c)), dict(c))


def test_one_layer_is_taken_out_for_its_own_load_weights(tmp_path):
    path = ckpt.convert(KERAS / "keras3.keras", tmp_path / "m.weights.h5", subtree="layers/dense")
    assert list(ckpt.load(path)) == ["vars/0", "vars/1"]
    with pytest.raises(ckpt.InvalidArgumentError, match="Keras would not load"):
        ckpt.convert(KERAS / "keras3.keras", tmp_path / "m.keras", subtree="layers/dense")


def test_tensors_need_an_archive_to_be_like(tmp_path):
    base = repacked(tmp_path / "base.keras")
    new = ckpt.load(base) | {BIAS: np.float32([7])}
    tensors = ckpt.save(tmp_path / "new.npz", new)
    with pytest.raises(ckpt.InvalidArgumentError, match=r"no architecture.*--like"):
        ckpt.convert(tensors, tmp_path / "m.keras")
    path = ckpt.convert(tensors, tmp_path / "m.keras", like=base)
    assert carried(path) == carried(base)
    assert_same(ckpt.load(path), new)


def test_tensors_get_their_lists_back_from_a_like(tmp_path):
    base = KERAS / "keras2_model.h5"
    path = ckpt.convert(ckpt.convert(base, tmp_path / "m.npz"), tmp_path / "m.h5", like=base)
    assert attributes(path) == attributes(base)


def test_an_archive_is_not_replaced_by_its_weights(tmp_path):
    path = repacked(tmp_path / "m.keras")
    with pytest.raises(ckpt.InvalidArgumentError, match="holds only its weights"):
        ckpt.convert(path, path, format="hdf5", overwrite=True)


def test_shards_are_not_written(tmp_path):
    for file in KERAS.glob("sharded*"):
        shutil.copy(file, tmp_path)
    path = tmp_path / "sharded.weights.json"
    with pytest.raises(ckpt.InvalidArgumentError, match="lists keras shards"):
        ckpt.convert(path, path, overwrite=True)
    with pytest.raises(ckpt.InvalidArgumentError, match=r"sharded weights.*\.weights\.h5"):
        ckpt.convert(path, tmp_path / "other.weights.json")


def test_an_optimizer_under_another_name_is_stripped(tmp_path):
    weights = {"layers/a/vars/0": np.ones(2), "opt/vars/0": np.ones(2)}
    state = {"d_optimizer/vars/0": np.int64(3), "d_optimizer/vars/1": np.ones(2)}
    path = ckpt.save(tmp_path / "m.weights.h5", weights | state)
    ckpt.convert(path, path, strip_optimizer=True, overwrite=True)
    assert_same(ckpt.load(path), weights)


def test_a_config_that_is_not_of_keras_pairs_nothing(tmp_path):
    tensors = {"layers/a/vars/0": np.ones(2), "optimizer/vars/0": np.int64(3)}
    with zipfile.ZipFile(path := tmp_path / "m.keras", "w") as archive:
        archive.write(ckpt.save(tmp_path / WEIGHTS, tensors), WEIGHTS)
        archive.writestr("config.json", json.dumps({"compile_config": {"optimizer": {}}}))
    with pytest.raises(ckpt.InvalidArgumentError, match=r"config\.json is not laid out"):
        ckpt.convert(path, tmp_path / "out.keras", use_ema=True)


@pytest.mark.parametrize(
    ("lost", "add"),
    [
        ("links", lambda file: file.update(v=file["w"])),
        ("links", lambda file: file.update(v=h5py.SoftLink("/w"))),
        ("named types", lambda file: file.update(t=np.dtype("f4"))),
        ("references", lambda file: file.attrs.update(a=file["w"].ref)),
        ("references", lambda file: file["w"].attrs.update(a=file.ref)),
        ("named dtype", lambda file: file["w"].attrs.update(dtype="volts")),
        ("variable length", lambda file: file.update(s="text")),
        ("resizable", lambda file: file.create_dataset("r", (1,), "f4", maxshape=(None,))),
        ("enumerations", lambda file: file.create_dataset("e", (1,), h5py.enum_dtype({"a": 0}))),
        ("not UTF-8", lambda file: file.create_group(b"\xff")),
    ],
)
def test_what_an_hdf5_file_would_lose(tmp_path, lost, add):
    with h5py.File(path := tmp_path / "m.h5", "w") as file:
        file["w"] = np.ones(2)
        add(file)
    assert_kept(path, lost)


def test_a_further_member_of_a_torch_file(tmp_path):
    members = members_of("zip.pt") | {"m/data.pkl": pickle.dumps({"a": 1}, 2)}
    assert_kept(written(tmp_path / "m.pt", zipped(members | {"m/extra/card": b"x"})), "extra/card")


def test_the_comment_of_an_npz(tmp_path):
    np.savez(path := tmp_path / "m.npz", w=np.ones(2))
    with zipfile.ZipFile(path, "a") as archive:
        archive.comment = b"trained on Tuesday"
    assert_kept(path, "comment")
