"""The commit that format plugins use, here with a manifest that is a JSON list of names."""

import json
import os

import pytest

import ckpt
from ckpt.fs.resolving.resolve import resolve
from ckpt.storage.commit.numbered_shards import commit_numbered
from ckpt.storage.options import SaveOptions


@pytest.fixture(params=["rename", "claim"])
def folder(request, tmp_path, tune):
    tune(atomic_rename=request.param == "rename")
    (tmp_path / "model").mkdir()
    return tmp_path / "model"


def named(manifest):
    try:
        return json.loads(manifest.file.read(0, manifest.size))
    except ValueError:
        raise ckpt.DataLossError("not a manifest") from None


def save(folder, *contents, keep=(), named=named, **options):
    shards = [(len(data), lambda file, data=data: file.write(data)) for data in contents]

    def encode(names):
        return json.dumps([*names, *keep]).encode()

    manifest = resolve(folder / "m.json")
    commit_numbered(manifest, shards, encode, named, ".bin", SaveOptions(**options))


def load(folder):
    return [(folder / name).read_bytes() for name in listed(folder)]


def plant(folder, manifest, *names):
    (folder / "m.json").write_text(manifest)
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(b"theirs")


def listed(folder):
    return json.loads((folder / "m.json").read_text())


def test_no_two_saves_share_a_name(folder):
    used = set()
    for version in range(3):
        contents = [b"a%d" % version, b"b%d" % version]
        save(folder, *contents)
        assert load(folder) == contents
        assert sorted(os.listdir(folder)) == ["m.json", *listed(folder)]
        used.update(listed(folder))
    assert len(used) == 6


def test_a_manifest_without_shards(folder):
    for contents in [], [b"a"], []:
        save(folder, *contents)
        assert load(folder) == contents
        assert len(os.listdir(folder)) == 1 + len(contents)


def test_what_the_old_manifest_named_goes_unless_the_new_one_names_it(folder):
    old = ["./group1.bin", "weights/group2.bin", "kept.bin", "missing/group3.bin", "m.json"]
    plant(folder, json.dumps(old), *old[:3], "unlisted.bin", "m.json-1-of-2.bin")
    save(folder, b"new", keep=["kept.bin"])
    assert load(folder) == [b"new", b"theirs"]
    left = {path.name for path in folder.rglob("*.bin")} - {listed(folder)[0]}
    assert left == {"kept.bin", "unlisted.bin", "m.json-1-of-2.bin"}


def test_an_earlier_shard_can_stay_in_use(folder):
    save(folder, b"a", b"b")
    save(folder, b"c", keep=listed(folder)[:1])
    assert load(folder) == [b"c", b"a"]
    assert len(os.listdir(folder)) == 3


def test_new_shards_stay_even_if_the_plugin_overlooks_them(folder):
    save(folder, b"a", named=lambda manifest: [])
    assert load(folder) == [b"a"]


def test_nothing_outside_the_folder_is_deleted(folder):
    outside = folder.parent / "precious.bin"
    (folder / "link").symlink_to(folder.parent)
    names = ["../precious.bin", str(outside), "link/precious.bin", "a/../../precious.bin", "", "\0"]
    plant(folder, json.dumps(names), "../precious.bin")
    save(folder, b"new")
    assert (load(folder), outside.read_bytes()) == ([b"new"], b"theirs")


def test_the_files_of_an_unreadable_manifest_are_left(folder):
    plant(folder, '["group1.bin"', "group1.bin")
    save(folder, b"new")
    assert (load(folder), (folder / "group1.bin").read_bytes()) == ([b"new"], b"theirs")


def test_a_failed_save_over_an_unreadable_manifest_deletes_no_shard(folder):
    plant(folder, "damaged", "m.json-00001-of-00001.bin")
    with pytest.raises(TypeError):
        save(folder, b"new", keep=[object()])
    assert (folder / "m.json-00001-of-00001.bin").read_bytes() == b"theirs"


@pytest.mark.parametrize(
    ("arguments", "error"),
    [({"overwrite": False}, ckpt.AlreadyExistsError), ({"keep": [object()]}, TypeError)],
)
def test_a_failure_leaves_the_old_version_and_no_litter(folder, arguments, error):
    save(folder, b"old")
    with pytest.raises(error):
        save(folder, b"a", b"b", **arguments)
    assert (load(folder), len(os.listdir(folder))) == ([b"old"], 2)
