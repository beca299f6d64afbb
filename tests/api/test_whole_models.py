"""A folder in and a folder out, without the frameworks."""

import json
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import ckpt
from tests.api.folders import CONFIG, files_in, weights, write
from tests.support import FIXTURES

BIAS = "bias/.ATTRIBUTES/VARIABLE_VALUE"
WEIGHTS = weights(1)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield


@pytest.fixture
def saved_model():
    shutil.copytree(FIXTURES / "models/saved_model", "sm")
    write({"sm/assets/words.txt": "a", "sm/assets.extra/x/warmup": "b", "sm/fingerprint.pb": "c"})


@pytest.fixture
def hub_model():
    write({"hf/config.json": json.dumps(CONFIG), "hf/vocab.txt": "a", "hf/README.md": "b"})
    ckpt.save("hf/model.safetensors", WEIGHTS)


@pytest.mark.parametrize("dst", ["out/", "sm/", "sm/assets/", "new/er/."])
def test_a_saved_model_keeps_its_graph_and_assets(saved_model, dst):
    before = files_in("sm")
    with ckpt.open("sm") as model:
        assert ckpt.convert(model.replace({"bias": [7, 8, 9]}), dst, overwrite=True) == dst
    assert ckpt.load(dst)[BIAS].tolist() == [7, 8, 9]
    after = files_in(dst)
    same = {name for name in before if after.get(name) == before[name]}
    assets = set() if dst == "sm/assets/" else {"assets/words.txt"}
    assert same >= {"saved_model.pb", "assets.extra/x/warmup", *assets}
    assert "fingerprint.pb" not in after
    assert not [name for name in after if ".ckpt-" in name]


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda c: c.cast("half"), "has the dtype float16, where the graph has float32"),
        (lambda c: c.take("bias", [0, 1]), r"has the shape \(2,\), where the graph has \(3,\)"),
        (lambda c: c.rename({"bias": "b"}), "'bias/.* is missing"),
        (lambda c: c.select("bias"), "OBJECT_GRAPH' is missing"),
        (lambda c: c | {"more": np.ones(1)}, "'more/.* is no variable of the graph"),
    ],
)
@pytest.mark.parametrize("dry_run", [False, True])
def test_an_edit_that_the_graph_would_not_take_is_refused(saved_model, edit, reason, dry_run):
    with ckpt.open("sm") as model, pytest.raises(ckpt.InvalidArgumentError, match=reason):
        ckpt.convert(edit(model), "out/", dry_run=dry_run)
    assert not Path("out").exists()


def test_a_graph_as_text_still_guards_its_variables(saved_model):
    Path("sm/saved_model.pb").rename("sm/saved_model.pbtxt")
    with pytest.raises(ckpt.InvalidArgumentError, match="has the dtype float16"):
        ckpt.convert("sm", "out/", cast="half")
    assert "saved_model.pbtxt" in files_in(ckpt.convert("sm", "out/"))


@pytest.mark.parametrize(
    ("bias", "reason"),
    [
        ({}, "is missing"),
        ({BIAS: np.ones(3)}, "has the dtype float64, where the graph has float32"),
        ({BIAS: np.ones(2, "f4")}, "has the shape (2,), where the graph has (3,)"),
    ],
)
def test_verify_checks_the_variables_against_the_graph(saved_model, bias, reason):
    assert ckpt.verify("sm").ok
    Path("sm/saved_model.pb").rename("graph")
    tensors = ckpt.load("sm/variables/variables", exclude="bias") | bias
    ckpt.save("sm/variables/variables", tensors, format="bundle")
    Path("graph").rename("sm/saved_model.pb")
    (fault,) = ckpt.verify("sm").faults
    assert (fault.key, fault.kind) == (BIAS, "graph")
    assert fault.message.endswith(reason)
    assert ckpt.verify("sm", include="*GRAPH").ok


def test_verify_tells_of_a_graph_that_it_cannot_read(saved_model):
    graph = Path("sm/saved_model.pb")
    graph.write_bytes(graph.read_bytes()[:100])
    assert [(fault.key, fault.kind) for fault in ckpt.verify("sm").faults] == [(None, "graph")]
    graph.rename("sm/saved_model.pbtxt")
    report = ckpt.verify("sm")
    assert report.ok and "not checked against the graph" in report.unchecked[0].message


def test_files_that_only_look_like_parts_of_a_model_stay(saved_model):
    write({"site/assets/logo.png": ""})
    assert "assets/logo.png" in files_in(ckpt.convert("sm", "site/", overwrite=True))


@pytest.mark.parametrize("dst", ["out/", "hf/"])
def test_a_failed_write_changes_nothing(hub_model, dst):
    before = files_in(".")
    with ckpt.open("hf") as model, pytest.raises(ckpt.OutOfRangeError):
        ckpt.convert(model.replace({"b": lambda b: b * 1e9}), dst, cast="half", overwrite=True)
    assert files_in(".") == before
    assert not Path("out").exists()


def test_there_and_back_through_a_remote_store(saved_model, hub_model, tmp_path):
    for name in "sm", "hf":
        remote = f"memory://{tmp_path.name}/{name}/"
        for _ in range(2):
            ckpt.convert(name, remote, overwrite=True)
        back = files_in(ckpt.convert(remote, f"{name}2/"))
        assert back.keys() == files_in(name).keys() - {"fingerprint.pb"}
        assert ckpt.diff(name, f"{name}2", constants=True).equal


@pytest.mark.parametrize("option", ["constants", "parts"])
def test_constants_go_into_a_folder_only_with_their_graph(saved_model, option):
    with pytest.raises(ckpt.InvalidArgumentError, match=f"constants cannot be edited.*--{option}"):
        ckpt.convert("sm", "out/", **{option: True})
    assert not Path("out").exists()


def test_what_makes_no_folder_is_refused(saved_model, hub_model):
    ckpt.save("plain/model.safetensors", WEIGHTS)
    write({"file": ""})
    with pytest.raises(ckpt.InvalidArgumentError, match=r"names a folder.*is neither"):
        ckpt.convert("plain", "out/")
    with pytest.raises(ckpt.InvalidArgumentError, match="weights are bundle, not npz"):
        ckpt.convert("sm", "out/", format="npz")
    with ThreadPoolExecutor() as pool, pytest.raises(ckpt.InvalidArgumentError, match="executor"):
        ckpt.convert("sm", "out/", executor=pool)
    with pytest.raises(ckpt.FailedPreconditionError, match="is a file"):
        ckpt.convert("hf", "file/")
    write({"hf/config.json": "{"})
    with pytest.raises(ckpt.DataLossError, match=r"config\.json is not valid JSON"):
        ckpt.convert("hf", "out/", cast="half")
    assert not Path("out").exists()
