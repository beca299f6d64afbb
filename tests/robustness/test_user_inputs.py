"""The paths and the damage that users bring get the same answer from Python and the command."""

import json
import os
import re
import shutil
import sys

import numpy as np
import pytest

import ckpt
from ckpt.tensorflow.slice_keys import slice_key
from tests.cli.conftest import run  # noqa: F401
from tests.robustness import forging as f
from tests.support import FIXTURES, Store, assert_same

RIGHT = {"a": np.array([1, 2]), "b": np.array([3, 4])}
WRONG = {"a": np.array([0, 0]), "b": np.array([0, 0])}
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00ff\nsize 32\n"


@pytest.fixture
def command(run, tmp_path, monkeypatch):  # noqa: F811
    """The working folder and the home hold `run`, whose latest step is not its highest."""
    monkeypatch.setenv("HOME", str(tmp_path))
    for step, tensors in (9, WRONG), (10, RIGHT), (11, WRONG):
        save(f"run/m-{step}", tensors)
    write("run/checkpoint", b'model_checkpoint_path: "m-10"\n')
    return run


def save(path, tensors=RIGHT, **options):
    return ckpt.save(path, tensors, durable=False, **options)


def write(path, data):
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    with open(path, "wb") as file:
        file.write(data)


def flip(path, at):
    with open(path, "r+b") as file:
        byte = file.read()[at]
        file.seek(at)
        file.write(bytes([byte ^ 1]))


def state(text):
    return lambda: write("run/checkpoint", text)


def saved_model():
    save("model/variables/variables")
    write("model/saved_model.pb", b"\x08\x01")


def no_state():
    os.remove("run/checkpoint")
    save("run/m-100")


def copied():
    write("run/checkpoint", b'model_checkpoint_path: "%b/run/m-10"' % os.getcwdb())
    shutil.copytree("run", "copy")
    save("run/m-10", WRONG)


def escaped():
    save("run/é")
    write("run/checkpoint", b'\xef\xbb\xbf# mine\r\nmodel_checkpoint_path: "\\303\\251"\r\n')


def renamed(name, new):
    return lambda: os.rename(save(name), new)


def nothing():
    pass


ODD_NAMES = ["r[1]/ckpt-3", "a b/m", "#1", "why?", "100%25", "a::b", "模型"]

#: The path that a user types, and what makes the files.
PATHS = [
    ("run/m-10.index", nothing),
    (f"run/m-10{f.DATA}", nothing),
    ("run/m-10.meta", lambda: write("run/m-10.meta", b"\n\x02graph")),
    *((path, nothing) for path in ["run", "run/", "run/checkpoint", "~/run", "file://{}/run"]),
    ("run/checkpoint.txt", lambda: os.rename("run/checkpoint", "run/checkpoint.txt")),
    ("run/checkpoint", lambda: (save("run/checkpoint"), save("run/m-10", WRONG))),
    *((f"model{end}", saved_model) for end in ["", "/saved_model.pb", "/variables/"]),
    ("one", lambda: save("one/m")),
    ("run", no_state),
    ("run", state(b'model_checkpoint_path: "/gone/run/m-10"')),
    ("run", state(rb'model_checkpoint_path: "C:\\Users\\me\\run\\m-10"')),
    ("run", state(b'model_checkpoint_path: "run/m-10"')),
    ("run", escaped),
    ("copy", copied),
    *((name, lambda name=name: save(name)) for name in ODD_NAMES),
    ("packed.zip", lambda: shutil.make_archive("packed", "zip", ".", "run")),
    ("packed.tar.gz", lambda: shutil.make_archive("packed", "gztar", ".", "run")),
    ("MODEL.H5", lambda: save("MODEL.H5")),
    ("model.bin", renamed("m.safetensors", "model.bin")),
]


def assert_opens(command, path, expected, options=None):
    flags = [f"--storage-option={name}={json.dumps(v)}" for name, v in (options or {}).items()]
    assert_same(ckpt.load(path, storage_options=options), expected)
    assert len(command("inspect", path, "--json", *flags).json["tensors"]) == len(expected)
    assert command("verify", path, *flags).code == 0
    assert command("convert", path, "out.npz", "--force", *flags).code == 0
    assert_same(dict(np.load("out.npz")), expected)


@pytest.mark.parametrize(("path", "make"), PATHS, ids=[path for path, _ in PATHS])
def test_paths(command, tmp_path, path, make):
    make()
    assert_opens(command, path.format(tmp_path), RIGHT)


@pytest.mark.parametrize("ending", ["-00000-of-00002", "-?????-of-00002"])
def test_a_v1_set(command, ending):
    expected = dict(np.load(FIXTURES / "v1/sharded.expected.npz"))
    assert_opens(command, f"{FIXTURES}/v1/sharded/model.ckpt{ending}", expected)


@pytest.mark.heavy
@pytest.mark.parametrize("scheme", ["s3a", "S3"])
def test_spellings_of_s3(command, s3, scheme):
    save(f"{s3.url}/m", storage_options=s3.options)
    assert_opens(command, f"{scheme}{s3.url.removeprefix('s3')}/m", RIGHT, s3.options)


INDEX, DATA = "run/m-10.index", f"run/m-10{f.DATA}"
SHARD = "run/m-10.data-00001-of-00002"
IMPOSTORS = {"git lfs pull": LFS, "HTML page": b"<!DOCTYPE html>", "empty": b"", "zeros": bytes(99)}


def sharded(then):
    return lambda: (save("run/m-10", max_shard_size=16), then())


def large_index():
    save("run/m-10", {f"{number:05}/{'weights/' * 3}": np.int8(1) for number in range(12_000)})
    flip(INDEX, 300_000)


def sliced(*spans):
    items = {b"": f.header(), b"x": f.entry(f.UINT8, [4], slices=[[span] for span in spans])}
    items |= {slice_key(b"x", [span]): f.entry(f.UINT8, span[1:], span[1]) for span in spans}
    return lambda: write(INDEX, f.table(items))


def unrelated():
    os.remove("run/checkpoint")
    save("run/best")


#: The path, what damages it, the error, and what its message says.
DAMAGE = {
    **{
        f"{words} as {file[9:14]}": (
            "run",
            lambda file=file, data=data: write(file, data),
            ckpt.DataLossError,
            f"{file} .*{words}",
        )
        for words, data in IMPOSTORS.items()
        for file in (INDEX, DATA)
    },
    "cut short": (
        "run",
        lambda: os.truncate(DATA, 20),
        ckpt.DataLossError,
        f"{DATA} is cut short.* 20 bytes of the 32.*survive: 'a'.*--salvage",
    ),
    "shard missing": (
        "run",
        sharded(lambda: os.remove(SHARD)),
        ckpt.DataLossError,
        f"{SHARD} is missing; put it back",
    ),
    "flipped data": (
        "run",
        lambda: flip(DATA, 20),
        ckpt.DataLossError,
        f"{DATA}.*'b'.*offset 16.*--salvage",
    ),
    "flipped index": ("run", large_index, ckpt.DataLossError, f"{INDEX}.*block 2.*--salvage"),
    "gap": ("run", sliced((0, 1), (3, 1)), ckpt.DataLossError, r"m-10.*no slice covers \[1:3\]"),
    "overlap": ("run", sliced((0, 3), (2, 2)), ckpt.DataLossError, r"\[0:3\] and \[2:4\] overlap"),
    "gap in V1": (FIXTURES / "v1/gap", nothing, ckpt.DataLossError, r"covers \[2:4, 0:2\]"),
    "no telling": ("run", unrelated, ckpt.FailedPreconditionError, "'best', 'm-9'"),
    "Orbax": (
        "orbax",
        lambda: write("orbax/5/_CHECKPOINT_METADATA", b"{}"),
        ckpt.DataLossError,
        "_CHECKPOINT_METADATA is damaged.*no items",
    ),
    "cut T5X": (
        "t5x",
        lambda: write("t5x/checkpoint", b"\x81\xa6params\x81"),
        ckpt.DataLossError,
        "checkpoint.*cut short",
    ),
    "cut graph": (
        "m.pb",
        lambda: write("m.pb", b"\n\x2f\n\x05input\x12\x0bPlaceholder"),
        ckpt.DataLossError,
        "m.pb .*graph that is damaged or cut short",
    ),
    "unknown scheme": ("nope://b/m", nothing, ckpt.UnimplementedError, "nope://.*file.*s3"),
}


def assert_refused(command, path, kind, message):
    with pytest.raises(kind, match=message):
        ckpt.load(path)
    for words in ["inspect", path, "--stats"], ["verify", path], ["convert", path, "out.npz"]:
        code, out, err = command(*words)
        assert code == 1 and re.search(message, " ".join((out + err).split())), (words, out, err)
    assert not os.path.exists("out.npz")


@pytest.mark.parametrize("name", DAMAGE)
def test_damage(command, name):
    path, make, kind, message = DAMAGE[name]
    make()
    assert_refused(command, path, kind, message)


@pytest.mark.parametrize("name", ["cut short", "shard missing", "flipped data"])
def test_the_rest_still_reads(command, name):
    DAMAGE[name][1]()
    assert_same(ckpt.open("run")["a"], RIGHT["a"])
    assert command("inspect", "run", "a", "--json").json["tensors"][0]["values"] == [1, 2]
    assert command("convert", "run", "kept", "--salvage").code == 0
    assert_same(ckpt.load("kept"), {"a": RIGHT["a"]})


def test_a_damaged_newest_step_is_passed_by_a_manager_and_reported_by_the_command(command):
    manager = ckpt.CheckpointManager("job", durable=False)
    for step, tensors in (1, RIGHT), (2, WRONG):
        manager.save(step, tensors)
    os.truncate(f"job/ckpt-2{f.DATA}", 20)
    assert_refused(command, "job", ckpt.DataLossError, "ckpt-2.*cut short")
    with pytest.warns(RuntimeWarning, match="ckpt-2"):
        step, tree = manager.load_tree()
    assert step == 1
    assert_same(tree, RIGHT)


def test_a_missing_library_is_named(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "dropboxdrivefs", None)
    assert_refused(command, "dropbox://b/m", ckpt.UnimplementedError, "dropbox")


@pytest.mark.parametrize(
    ("failure", "kind"),
    [
        (PermissionError(13, "403 Forbidden"), ckpt.PermissionDeniedError),
        (ConnectionError("503 Slow Down"), ckpt.UnavailableError),
    ],
    ids=["403", "503"],
)
def test_a_failing_store_is_not_a_missing_checkpoint(command, failure, kind):
    def fail(action, path):
        raise failure

    store = Store()
    store.before = fail
    assert_refused(command, f"{store.url}/run", kind, failure.args[-1])
