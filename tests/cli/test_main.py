"""The manners that all commands share."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import click
import numpy as np
import pytest
from ckpt_cli import options
from ckpt_cli.main import main
from click.testing import CliRunner

import ckpt
from ckpt.formats import Contents, Format, StoredTensor

COMMAND = [sys.executable, "-m", "ckpt_cli"]


@pytest.mark.parametrize("name", ["", "inspect", "convert", "verify", "diff", "average"])
def test_help_has_examples_and_fits(run, name):
    done = run(*name.split(), "--help")
    assert (done.code, "Examples:" in done.out) == (0, True)
    assert max(map(len, done.out.splitlines())) <= 80


def test_exit_codes(run):
    assert run("--version").out.startswith("ckpt 0")
    missing = run("inspect", "absent")
    assert (missing.code, missing.out, missing.err[:7]) == (1, "", "error: ")
    assert run("inspect").code == 2
    mistyped = run("inspcet")
    assert (mistyped.code, "Did you mean 'inspect'" in mistyped.err) == (2, True)


def test_a_bug_shows_no_traceback(run, monkeypatch):
    monkeypatch.setattr("ckpt.api.verify.verify", lambda *path, **settings: 1 / 0)
    done = run("verify", "m")
    assert (done.code, done.err.count("\n"), "CKPT_TRACEBACK" in done.err) == (1, 1, True)


def test_keys_never_steer_the_terminal(run):
    key = "[red]a\x1b]0;x\x07\n\x9b\u202e\udcff"
    ckpt.save("m", {key: np.array([np.nan, 1]), "b": 1}, metadata={"note": "\x1b[2J"})
    ckpt.save("o", {"b": 1})
    shown = r"[red]a\x1b]0;x\x07\n\x9b\u202e\udcff"
    for words in [
        *(["inspect", "m", *flags] for flags in ([], ["--tree"], ["--stats"], [shown], ["[red"])),
        ["verify", "m", "--finite"],
        ["diff", "m", "o"],
        ["convert", "m", "c", "--dry-run"],
        ["average", "m", "o", "-o", "c"],
    ]:
        _, out, err = run(*words, terminal=True)
        assert shown in out + err
        assert (out + err).replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("pair", "value"),
    [
        ("anon=true", True),
        ("anon=False", False),
        ("port=2222", 2222),
        ('client_kwargs={"region_name": "x"}', {"region_name": "x"}),
        ("endpoint_url=http://127.0.0.1:1/?a=b", "http://127.0.0.1:1/?a=b"),
        ("secret=1234567890", "1234567890"),
        ("password=1e5", "1e5"),
        ("key=007", "007"),
        ('token={"a": 1}', {"a": 1}),
    ],
)
def test_storage_options(pair, value):
    command = click.command()(options.storage_options(lambda storage_options: storage_options))
    assert command(["--storage-option", pair], standalone_mode=False) == {pair.split("=")[0]: value}


@pytest.mark.heavy
def test_between_stores(run, model, s3):
    def flags(flag):
        return [f"--{flag}={name}={value}" for name, value in s3.options.items()]

    assert run("convert", "m", f"{s3.url}/m", *flags("dst-storage-option")).code == 0
    assert run("convert", f"{s3.url}/m", f"{s3.url}/o.npz", *flags("storage-option")).code == 0
    assert run("diff", "m", f"{s3.url}/o.npz", *flags("storage-option")).code == 0


def test_completion():
    settings = {"_CKPT_COMPLETE": "bash_complete", "COMP_WORDS": "ckpt convert --strip-o"}
    done = subprocess.run(
        COMMAND, env=os.environ | settings | {"COMP_CWORD": "2"}, capture_output=True
    )
    assert done.stdout.split() == [b"plain,--strip-optimizer"]


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("inspect m layer_", ["layer_2/kernel", "layer_2/kernel/Adam", "layer_10/kernel"]),
        ("convert m out --exclude g", ["global_step"]),
        ("diff m m --include layer_1", ["layer_10/kernel"]),
        ("inspect absent layer_", []),
        ("convert m out --format sa", ["safetensors"]),
        ("convert m out --format o", ["orbax"]),
        ("inspect m --format o", ["onnx", "orbax"]),
        ("verify m --format sa", ["safetensors"]),
        ("inspect m --format npz layer_", []),
        ("convert m out --format npz --exclude g", ["global_step"]),
        ("convert m out --cast bf", ["bfloat16"]),
        ("convert m out --cast */kernel=bf", ["*/kernel=bfloat16"]),
    ],
)
def test_completion_of_keys_formats_and_dtypes(model, tmp_path, monkeypatch, typed, offered):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("_CKPT_COMPLETE", "bash_complete")
    monkeypatch.setenv("COMP_WORDS", f"ckpt {typed}")
    monkeypatch.setenv("COMP_CWORD", str(len(typed.split())))
    assert CliRunner().invoke(main, prog_name="ckpt").output.split() == [
        f"plain,{word}" for word in offered
    ]


def test_a_listing_imports_little(model, tmp_path):
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "inspect", tmp_path / "m"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "numpy" in loaded
    assert not loaded & {"tensorflow", "torch", "fsspec", "h5py", "ml_dtypes", "rich"}


@pytest.mark.parametrize(("name", "paths"), [("inspect", 1), ("verify", 1), ("diff", 2)])
def test_safetensors_need_no_other_formats_libraries(tmp_path, name, paths):
    path = ckpt.save(tmp_path / "m.safetensors", {"w": np.ones(2)})
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], name, *[path] * paths]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert not loaded & {"zipfile", "numkong", "fsspec", "h5py", "rich"}


def test_a_closed_pipe_is_quiet(tmp_path):
    ckpt.save(tmp_path / "m", {f"w{number}": np.ones(1) for number in range(9000)})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, "inspect", tmp_path / "m"], **pipes) as child:
        child.stdout.readline()
        child.stdout.close()
        assert (child.stderr.read(), child.wait()) == (b"", 141)


def test_a_closed_stdout_changes_no_outcome(tmp_path):
    ckpt.save(tmp_path / "m", {"w": np.ones(1)})
    command = ["sh", "-c", '"$@" >&-', "sh", *COMMAND, "verify", tmp_path / "m"]
    result = subprocess.run(command, capture_output=True)
    assert (result.stderr, result.returncode) == (b"", 0)


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_is_quiet_and_leaves_nothing(run, number, code):
    files_at_signal = []

    def decode(data):
        files_at_signal.extend(os.listdir())
        signal.raise_signal(number)

    def listed(file):
        return Contents({"w": StoredTensor(file, 0, "uint8", [8], size=8, decode=decode)})

    Path("m").write_bytes(b"signals!")
    ckpt.formats.register(Format(name="signals", detect=lambda file: True, open=listed))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert run("convert", "m", "out") == (code, "", "")
    finally:
        signal.signal(signal.SIGINT, handler)
        ckpt.formats.unregister("signals")
    assert len(files_at_signal) > 1
    assert os.listdir() == ["m"]


def test_listing_a_folder_does_not_load_numpy(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "ckpt_cli", "fs", "ls", tmp_path]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "ckpt.fs.backends.local" in imports and "numpy" not in imports


def test_help_does_not_load_numpy():
    command = [sys.executable, "-X", "importtime", "-m", "ckpt_cli", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "click" in imports and "numpy" not in imports
