"""A flag does what it says, or is refused."""

import os
from pathlib import Path

import numpy as np
import pytest

import ckpt
from ckpt.formats import Contents, Format, StoredTensor
from ckpt.fs.backends.memory import MemoryFileSystem
from tests.edits.helpers import VALUE


@pytest.fixture
def two_formats(run):
    """`run/m-1.two` and `run/m-2.two` fit the formats one and other, whose keys tell them apart."""
    for name in "one", "other":
        ckpt.formats.register(
            Format(
                name=name,
                suffixes=[".two"],
                detect=lambda file: file.name.endswith(".two"),
                open=lambda file, key=name: Contents({key: StoredTensor(file, 0, "uint8", [4])}),
            )
        )
    os.mkdir("run")
    for step in 1, 2:
        Path(f"run/m-{step}.two").write_bytes(bytes([step] * 4))
    yield "run/m-1.two"
    for name in "one", "other":
        ckpt.formats.unregister(name)


@pytest.mark.parametrize("verb", ["inspect", "verify"])
def test_format_says_which_of_two_is_meant(run, two_formats, verb):
    assert "fits the formats one, other" in run(verb, two_formats).err
    for name in "one", "other":
        assert getattr(ckpt, verb)(two_formats, format=name).format == name
        assert run(verb, two_formats, "--format", name, "--json").json["format"] == name


def test_format_reaches_values_and_every_step(run, two_formats):
    assert run("inspect", two_formats, "other", "--format", "other").rows[1] == "[1 1 1 1]"
    assert run("inspect", "run", "--all_tensors", "--format", "one").rows[1] == "[2 2 2 2]"
    reports = run("verify", "run", "--all-steps", "--format", "one", "--json").json
    assert [(each["format"], each["ok"]) for each in reports] == [("one", True)] * 2


@pytest.mark.parametrize("verb", ["inspect", "verify"])
def test_a_wrong_format_fails_and_an_unknown_one_is_misuse(run, model, verb):
    wrong, unknown = run(verb, "m", "--format", "npz"), run(verb, "m", "--format", "nzp")
    assert (wrong.code, "has the format bundle, not npz" in wrong.err) == (1, True)
    assert (unknown.code, "choose from bundle, dcp" in unknown.err) == (2, True)


@pytest.mark.parametrize(
    ("words", "ignored"),
    [
        *(
            ("inspect m global_step", flag)
            for flag in ["--include *", "--exclude *", "--raw", "--real-names", "--all_tensors"]
        ),
        ("inspect --file_name m --tensor_name global_step", "--all_tensor_names"),
        *(
            ("inspect m --all_tensors", flag)
            for flag in ["--tree", "--depth 1", "--stats", "--sort size", "--top 1", "--slices"]
        ),
        ("inspect m --all_tensors", "--real-names"),
        ("inspect m", "--full"),
        ("inspect m global_step --stats", "--full"),
        ("inspect m --slices", "--tree"),
        *(
            (f"{command} --json", flag)
            for command in ["inspect m", "diff m m"]
            for flag in ["--tree", "--depth 1"]
        ),
    ],
)
def test_a_flag_that_would_do_nothing_is_misuse(run, model, words, ignored):
    assert run(*words.split()).code == 0
    refused = run(*words.split(), *ignored.split())
    assert (refused.code, refused.out) == (2, "")
    assert ignored.split()[0] in refused.err.splitlines()[-1]


def test_raw_names_reach_the_json(run):
    ckpt.save("m", {"w" + VALUE: np.ones(1)}, format="bundle")
    for flags, name in ([], "w"), (["--raw"], "w" + VALUE):
        assert run("inspect", "m", "--json", *flags).json["tensors"][0]["name"] == name


@pytest.mark.heavy
def test_the_page_is_written_with_the_storage_options(run, model):
    pytest.importorskip("matplotlib")
    ckpt.save("n", model)
    given = []

    def factory(url, **options):
        given.append(options)
        return MemoryFileSystem()

    ckpt.fs.register("pages", factory)
    try:
        done = run("history", "m", "n", "--html", "pages://a/run.html", "--storage-option", "k=v")
    finally:
        ckpt.fs.unregister("pages")
    assert (done.code, given) == (0, [{"k": "v"}])
