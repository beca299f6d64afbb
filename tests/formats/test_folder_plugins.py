"""Plugins whose checkpoints are folders: claiming them, and writing them."""

import hashlib
import json
import logging
import os
import re
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

import ckpt
from ckpt import errors
from ckpt.formats import Contents, FolderClaim, Format, StoredTensor
from ckpt.fs.resolving.resolve import resolve
from ckpt.fs.temp_names import shell_name
from ckpt.testing import FormatConformance
from tests.support import Store, assert_same

pytestmark = pytest.mark.filterwarnings("error")

OLD = {"a": np.zeros(3, "f4"), "b": np.zeros(2, "f4")}
NEW = {"a": np.ones(3, "f4")}


def open_tree(file):
    header = json.loads(file.read(4))
    tensors = {
        key: StoredTensor(file.beside(f"arrays/{number}/data"), 0, dtype, shape)
        for number, (key, dtype, shape) in enumerate(header["rows"])
    }
    return Contents(tensors, header["metadata"])


def write_tree(tensors):
    rows = [(key, info.dtype.name, info.shape) for key, info in tensors.infos.items()]
    files = {f"arrays/{n}/data": tensors.chunks([key]) for n, key in enumerate(tensors.infos)}
    header = json.dumps({"rows": rows, "metadata": tensors.metadata})
    return files | {"TREE": [b"TREE", header.encode()]}


#: A folder for each tensor, as Orbax has.
TREE = Format(
    name="tree",
    suffixes=[".tree"],
    detect=lambda file: file.read(0, 4) == b"TREE",
    open=open_tree,
    claim=lambda folder: FolderClaim("TREE") if "TREE" in folder.names else None,
    write_folder=write_tree,
)

MODEL, OPTIM = "mp_rank_00_model_states.pt", "zero_pp_rank_{}_mp_rank_00_optim_states.pt"


def claim_zero(folder):
    if "latest" in folder.names:
        tag = folder.read("latest").decode().strip()
        return FolderClaim(latest=tag) if claim_zero(folder.below(tag)) else None
    ranks = sorted(name for name in folder.names if name.endswith("_optim_states.pt"))
    if not ranks:
        return None
    if MODEL not in folder.names:
        return FolderClaim(fault=ckpt.DataLossError(f"{folder} lacks {MODEL}"))
    return FolderClaim(MODEL, parts={"optimizer": ranks[0]}, committed="busy" not in folder.names)


def open_zero(file):
    """Each rank has two of the master weights, which are the last bytes of its file."""
    ranks = [file.beside(OPTIM.format(rank)) for rank in (0, 1)]
    halves = [StoredTensor(rank, rank.size - 8, "float32", [2]) for rank in ranks]
    return Contents(dict(zip("ab", halves, strict=True)))


#: Laid out as DeepSpeed's is. Each of its files is one that a built-in format is certain of.
ZERO = Format(name="zero", detect=lambda file: False, open=open_zero, claim=claim_zero)


def save_zero(folder, step):
    ckpt.save(f"{folder}/{MODEL}", {"module": np.zeros(0)}, format="safetensors")
    for rank in 0, 1:
        masters = {"flat": np.full(2, step + rank / 2, "f4")}
        ckpt.save(f"{folder}/{OPTIM.format(rank)}", masters, format="safetensors")
    return folder


def step_of(path):
    with ckpt.open(path) as opened:
        assert (opened.format, opened["b"][0] - opened["a"][0]) == ("zero", 0.5)
        return opened["a"][0]


@pytest.fixture(autouse=True)
def register():
    names = set()

    def register(format, **changes):
        ckpt.formats.register(format := replace(format, **changes), replace=True)
        names.add(format.name)

    register(TREE)
    register(ZERO)
    yield register
    for name in names:
        ckpt.formats.unregister(name)


@pytest.fixture(params=["disk", "memory", "object store"])
def top(request, tmp_path):
    if request.param == "object store":
        return Store().url
    return (
        str(tmp_path) if request.param == "disk" else f"memory://{tmp_path.parent}/{tmp_path.name}"
    )


def put(path, data=b"mine"):
    resolve(path).parent.make_dirs()
    resolve(path).write_bytes(data)


def contents(folder):
    paths = (f"{at}/{name}" for at, _, names in ckpt.fs.walk(folder) for name in names)
    return {path.removeprefix(f"{folder}/"): resolve(path).read_bytes() for path in paths}


def test_a_claimed_folder_opens_and_names_its_other_parts(top, caplog):
    with caplog.at_level(logging.INFO, "ckpt"):
        assert step_of(save_zero(f"{top}/global_step3", 3)) == 3
    assert "not its other parts, 'optimizer'" in caplog.text
    assert step_of(top) == 3
    assert list(ckpt.load(f"{top}/global_step3/{OPTIM.format(0)}")) == ["flat"]


def test_claimed_folders_are_the_steps_of_a_run(top):
    for step in 9, 10, 11:
        save_zero(f"{top}/run/global_step{step}", step)
    assert step_of(f"{top}/run") == 11
    put(f"{top}/run/latest", b"global_step10")
    assert step_of(f"{top}/run") == step_of(top) == 10
    steps = ckpt.history(f"{top}/run").steps
    assert [(s.step, s.abandoned) for s in steps] == [(9, False), (10, False), (11, True)]
    assert ckpt.load(ckpt.average(f"{top}/run", f"{top}/mean", last=2))["a"][0] == 9.5


def test_a_claimed_run_inside_each_step_of_a_trainer(tmp_path):
    for step in 1, 2:
        save_zero(f"{tmp_path}/checkpoint-{step}/global_step{step}", step)
        put(f"{tmp_path}/checkpoint-{step}/latest", b"global_step%d" % step)
        ckpt.save(f"{tmp_path}/checkpoint-{step}/scheduler.pt", NEW)
    assert (step_of(tmp_path), ckpt.inspect(tmp_path).steps) == (2, (1, 2))


def test_a_step_that_its_format_calls_unfinished_does_not_count(tmp_path):
    for step in 1, 2, 3, 4:
        save_zero(f"{tmp_path}/global_step{step}", step)
    for step in 2, 4:
        put(f"{tmp_path}/global_step{step}/busy")
    assert (step_of(tmp_path), ckpt.inspect(tmp_path).steps) == (3, (1, 3))


def test_a_step_that_its_format_calls_damaged_is_reported(tmp_path):
    for step in 1, 2:
        save_zero(f"{tmp_path}/global_step{step}", step)
    (tmp_path / "global_step2" / MODEL).unlink()
    with pytest.raises(errors.DataLossError, match=f"global_step2 lacks {MODEL}"):
        ckpt.load(tmp_path)


def test_parts_of_which_none_is_the_model_all_open(register, tmp_path):
    parts = {"vae": "vae", "unet": "unet"}
    register(ZERO, claim=lambda f: FolderClaim(parts=parts) if "vae" in f.names else None)
    for name in parts:
        ckpt.save(tmp_path / name / "m.npz", NEW)
    assert_same(
        ckpt.load(tmp_path), {f"{name}/{key}": NEW[key] for name in sorted(parts) for key in NEW}
    )


def test_a_greedy_claim_leaves_the_built_in_formats_alone(register, tmp_path):
    register(ZERO, claim=lambda folder: pytest.fail(f"it was asked about {folder}"))
    ckpt.CheckpointManager(tmp_path / "run").save(1, NEW)
    ckpt.save(tmp_path / "hub/model.safetensors", NEW)
    put(f"{tmp_path}/hub/config.json", b"{}")
    for name in "run", "hub":
        assert_same(ckpt.load(tmp_path / name), NEW)


def test_two_claims_are_an_error_until_a_format_is_named(register, tmp_path):
    ckpt.save(tmp_path, NEW, format="tree")
    register(TREE, name="other")
    with pytest.raises(errors.FailedPreconditionError, match=r"tree, other.*format="):
        ckpt.open(tmp_path)
    assert ckpt.open(tmp_path, format="other").format == "other"


@pytest.mark.parametrize("claim", [lambda folder: 1 / 0, lambda folder: FolderClaim("../m.npz")])
def test_a_faulty_claim_leaves_the_choice_to_the_user(register, tmp_path, claim):
    register(ZERO, claim=claim)
    ckpt.save(tmp_path / "m.npz", NEW)
    with pytest.raises(errors.FailedPreconditionError, match="the plugin zero failed"):
        ckpt.load(tmp_path)
    assert_same(ckpt.load(tmp_path / "m.npz"), NEW)
    assert_same(ckpt.load(tmp_path, format="npz"), NEW)


def test_a_folder_that_lacks_a_tensor_is_not_committed(register, tmp_path):
    ckpt.save(tmp_path, NEW, format="tree")
    register(TREE, write_folder=lambda tensors: {"part": [b"no values"]})
    with pytest.raises(errors.InvalidArgumentError, match="did not read all of 'w'"):
        ckpt.save(tmp_path, {"w": np.ones(3, "f4")}, format="tree")
    assert_same(ckpt.load(tmp_path), NEW)


class TestTree(FormatConformance):
    format, file_name, dtypes = "tree", "step", ("float32", "bfloat16")


def convert(path, tensors, **options):
    return ckpt.convert(ckpt.save("memory://source/m.npz", tensors), path, **options)


WRITES = {
    "save": ckpt.save,
    "save_async": lambda *given, **options: ckpt.save_async(*given, **options).result(),
    "convert": convert,
}


@pytest.mark.parametrize("name", ["step/", "step"])
@pytest.mark.parametrize("call", WRITES)
def test_a_write_replaces_the_old_checkpoint_and_nothing_else(top, call, name):
    write, path, folder = WRITES[call], f"{top}/{name}", f"{top}/step"
    put(f"{folder}/notes.txt")
    assert_same(ckpt.load(write(path, OLD, format="tree", overwrite=False)), OLD)
    for other in "arrays/mine", "extra.npz":
        put(f"{folder}/{other}")
    before = contents(folder)
    with pytest.raises(errors.AlreadyExistsError):
        write(path, NEW, format="tree", overwrite=False)
    assert contents(folder) == before
    assert_same(ckpt.load(write(path, NEW, format="tree", overwrite=True)), NEW)
    assert contents(folder).keys() == before.keys() - {"arrays/1/data"}
    assert not resolve(f"{folder}/arrays/1").exists()


@pytest.mark.parametrize("name", ["step/", "step"])
def test_an_edit_in_place_keeps_the_format(top, name):
    path = ckpt.save(f"{top}/{name}", OLD, format="tree")
    ckpt.convert(path, path, cast="half", exclude="b", overwrite=True)
    assert_same(ckpt.load(path, format="tree"), {"a": np.zeros(3, "f2")})
    assert contents(top).keys() == {"step/TREE", "step/arrays/0/data"}
    with pytest.raises(errors.InvalidArgumentError, match="one file of a tree folder"):
        ckpt.convert(f"{top}/step/TREE", f"{top}/step/TREE", overwrite=True)


def test_the_format_comes_from_the_suffix_the_source_or_the_old_folder(top):
    source = ckpt.save(f"{top}/m.tree/", OLD)
    assert_same(ckpt.load(copy := ckpt.convert(source, f"{top}/copy/"), format="tree"), OLD)
    assert_same(ckpt.load(ckpt.save(copy, NEW), format="tree"), NEW)
    with pytest.raises(errors.InvalidArgumentError, match="names a folder"):
        ckpt.save(f"{top}/new/", NEW)


@pytest.mark.parametrize(
    "names",
    [
        ["arrays/0/data"],
        ["arrays"],
        ["TREE/inside"],
        ["TREE", "arrays/0/data"],
        [".metadata", "__0_0.distcp"],
        ["model.safetensors", "config.json"],
        ["m.index", "m.data-00000-of-00001"],
        [MODEL, OPTIM.format(0)],
    ],
    ids=str,
)
def test_what_is_not_the_old_checkpoints_is_never_replaced(top, names):
    for name in names:
        put(f"{top}/step/{name}")
    with pytest.raises(errors.FailedPreconditionError):
        ckpt.save(f"{top}/step/", NEW, format="tree")
    assert contents(f"{top}/step") == dict.fromkeys(names, b"mine")


def test_nothing_is_deleted_through_a_linked_folder(tmp_path):
    ckpt.save(tmp_path / "step", OLD, format="tree")
    (tmp_path / "step/arrays/1").rename(tmp_path / "shared")
    (tmp_path / "step/arrays/1").symlink_to(tmp_path / "shared")
    with pytest.raises(errors.FailedPreconditionError, match="linked"):
        ckpt.save(tmp_path / "step", OLD, format="tree")
    ckpt.save(tmp_path / "step", NEW, format="tree")
    assert os.listdir(tmp_path / "shared") == ["data"]


def test_a_bundle_of_the_same_name_stays(top):
    ckpt.save(f"{top}/step", OLD)
    with pytest.raises(errors.InvalidArgumentError, match="add a slash"):
        ckpt.save(f"{top}/step", NEW, format="tree")
    assert_same(ckpt.load(ckpt.save(f"{top}/step/", NEW, format="tree")), NEW)
    assert_same(ckpt.load(f"{top}/step.index", format="bundle"), OLD)


def test_a_damaged_checkpoint_is_replaced(top):
    ckpt.save(f"{top}/step/", OLD, format="tree")
    put(f"{top}/step/TREE", b"TREE garbage")
    assert_same(ckpt.load(ckpt.save(f"{top}/step/", NEW, format="tree")), NEW)


@pytest.mark.parametrize(
    "files", [{"data": [b"x"]}, {"TREE": [b"x"], "../out": [b"x"]}], ids=["unclaimed", "outside"]
)
def test_a_faulty_writer_changes_nothing(register, top, files):
    ckpt.save(f"{top}/old/", OLD, format="tree")
    before = contents(top)
    register(TREE, write_folder=lambda tensors: files)
    for name in "old", "new":
        with pytest.raises(errors.InvalidArgumentError):
            ckpt.save(f"{top}/{name}/", NEW, format="tree")
    assert contents(top) == before


@pytest.mark.parametrize("name", ["step-{}/", "step-{}.tree"])
def test_a_step_is_not_seen_until_it_is_whole(top, name):
    ckpt.save(f"{top}/{name.format(1)}", OLD, format="tree")
    seen = []

    def look(done, total):
        seen.append((ckpt.inspect(top).steps, len(ckpt.load(top))))

    ckpt.save(f"{top}/{name.format(2)}", OLD | {"c": NEW["a"]}, format="tree", progress=look)
    assert set(seen) == {((1,), 2)}
    assert ckpt.inspect(top).steps == (1, 2)


@pytest.mark.parametrize("replaces", [False, True])
def test_a_store_that_fails_for_good_leaves_no_mixture_and_the_next_save_works(replaces):
    outcomes, new = set(), {key: array + 1 for key, array in OLD.items()}
    for allowed in range(1000):
        store, writes = Store(), []
        path = f"{store.url}/step/"
        if replaces:
            ckpt.save(path, OLD, format="tree")

        def fail(action, name, writes=writes, allowed=allowed):
            writes += [name] * (action in ("put", "delete"))
            if len(writes) > allowed:
                raise PermissionError(13, "denied")

        store.before = fail
        try:
            ckpt.save(path, new, format="tree")
            break
        except errors.PermissionDeniedError:
            store.before = lambda action, name: None
        with suppress(errors.PathNotFoundError if not replaces else ()):
            outcomes.add(tuple(float(array[0]) for array in ckpt.load(path).values()))
        assert_same(ckpt.load(ckpt.save(path, new, format="tree")), new)
        assert not [name for name in store.names() if re.search(r"/\.ckpt", name)]
    assert allowed > 5
    assert outcomes - {(1, 1)} == ({(0, 0)} if replaces else set())


def test_a_reader_notices_a_save_with_the_very_same_manifest():
    class Hashing(Store):
        def _stat(self, path):
            stat = super()._stat(path)
            data = b"" if stat.is_dir else self.files[path][0]
            return replace(stat, version=hashlib.sha256(data).hexdigest())

    path = ckpt.save(f"{Hashing().url}/step/", OLD, format="tree")
    with ckpt.open(path) as opened:
        ckpt.save(path, {key: array + 1 for key, array in OLD.items()})
        with pytest.raises(errors.AbortedError):
            opened["b"]


@pytest.mark.parametrize("step", ["step-1/", "step-1/model.safetensors", "step-1.pt"])
def test_a_write_hides_no_run(top, step):
    ckpt.save(f"{top}/run/{step}", OLD, format="tree" if step.endswith("/") else None)
    with pytest.raises(ckpt.FailedPreconditionError, match="holds a run"):
        ckpt.save(f"{top}/run/", NEW, format="tree")
    assert_same(ckpt.load(f"{top}/run"), OLD)


def test_a_checkpoint_that_grows_replaces_no_file_of_the_users(tmp_path):
    ckpt.save(f"{tmp_path}/large/", OLD, format="tree")
    ckpt.save(f"{tmp_path}/m/", NEW, format="tree")
    (name,) = contents(f"{tmp_path}/large").keys() - contents(f"{tmp_path}/m").keys()
    put(f"{tmp_path}/m/{name}")
    before = contents(f"{tmp_path}/m")
    with pytest.raises(ckpt.FailedPreconditionError, match="is no file of a tree"):
        ckpt.save(f"{tmp_path}/m/", OLD, format="tree")
    assert contents(f"{tmp_path}/m") == before


def test_a_new_folder_on_a_disk_appears_only_when_it_is_whole(tmp_path, register):
    seen = []

    def write_and_look(*arguments):
        seen.append((tmp_path / "100").exists())
        return write_tree(*arguments)

    register(TREE, write_folder=write_and_look)
    (tmp_path / shell_name("100") / "100").mkdir(parents=True)  # as a killed write leaves it
    ckpt.save(tmp_path / "100", {"w": np.ones(2, "f4")}, format="tree")
    assert seen == [False]
    assert [file.name for file in tmp_path.iterdir()] == ["100"]
