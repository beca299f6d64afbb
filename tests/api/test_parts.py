"""Reading a folder whole: `open`, `verify` and `diff`."""

import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import ckpt
from tests.api.folders import (
    CONFIG,
    pipeline,
    sentence_model,
    trainer_step,
    values_in,
    weights,
    write,
    write_shards,
)
from tests.support import FIXTURES

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_model_opens_and_parts_gives_the_others_by_name():
    trainer_step("m", 1)
    write({"m/adapter_config.json": {}, "m/adapter_model.safetensors": 2})
    write({"m/other/adapter_config.json": {}, "m/other/adapter_model.bin": 3})
    write(
        {"m/model.non_ema.safetensors": 4, "m/pytorch_model.bin": 9, "m/best/model.safetensors": 9}
    )
    write_shards("m", 5, variant="fp16")
    assert values_in("m") == {"": 1}
    parts = {"model": 1, "adapter": 2, "other": 3, "model.non_ema": 4, "model.fp16": 5}
    assert values_in("m", parts=True) == parts
    with ckpt.open("m", parts=True) as whole:
        tree = ckpt.load_tree(pickle.loads(pickle.dumps(whole)))
    assert tree["optimizer"]["param_groups"] == [{"lr": 0.1}]
    assert tree["scheduler"] == {"last_epoch": 1} and tree["model.fp16"].keys() == {"a", "b"}
    assert ckpt.inspect("m", parts=True).nbytes_by_role["optimizer"] >= 4000


def test_a_lone_checkpoint_is_one_part_with_no_name():
    write({"m.npz": 1})
    assert values_in("m.npz", parts=True) == {"": 1}


def test_where_no_part_is_plainly_the_model_all_open():
    pipeline("two", 1)
    write({"two/unlisted/config.json": {}, "two/unlisted/model.safetensors": 9})
    assert values_in("two") == {"unet": 1, "vae": 2}
    pipeline("one", 1, ["unet"])
    assert (values_in("one"), values_in("one", parts=True)) == ({"": 1}, {"unet": 1})
    write({"gan/model.safetensors": 1, "gan/model_1.safetensors": 2, "gan/random_states_0.pkl": 3})
    assert values_in("gan") == {"model": 1, "model_1": 2, "random_states_0": 3}
    sentence_model("st", 1)
    assert (values_in("st"), values_in("st", parts=True)) == ({"": 1}, {"model": 1, "2_Dense": 2})


def test_adapters_without_a_base_are_the_model():
    for name, value in ("two", 2), ("three", 3):
        write({f"p/{name}/adapter_config.json": {}, f"p/{name}/adapter_model.safetensors": value})
    assert values_in(ckpt.convert("p", "out/", cast="half")) == {"two": 2, "three": 3}
    sentence_model("st", 1)
    os.rename("st/model.safetensors", "st/adapter_model.safetensors")
    assert values_in("st") == {"": 1}


@pytest.mark.parametrize("name", ["model_{}", "model.{}", "model.step-{}"])
def test_numbered_weights_beside_a_config_are_steps(name):
    write({f"m/{name.format(n)}.safetensors": n for n in (2, 10)} | {"m/config.json": {}})
    assert (values_in("m"), ckpt.inspect("m").steps) == ({"": 10}, (2, 10))


def test_the_weights_are_those_that_the_library_would_load():
    for folder, stem in ("transformers", "model"), ("diffusers", "diffusion_pytorch_model"):
        write_shards(folder, 2, stem)
        write({"one.safetensors": 1, f"{folder}/config.json": {}})
        os.rename("one.safetensors", f"{folder}/{stem}.safetensors")
    assert (values_in("transformers"), values_in("diffusers")) == ({"": 1}, {"": 2})
    assert values_in("diffusers", format="safetensors") == {"": 2}
    write({"named/config.json": {"transformers_weights": "w/own.safetensors"}})
    write({"named/model.safetensors": 1})
    with pytest.raises(ckpt.DataLossError, match=r"own\.safetensors is missing"):
        ckpt.load("named")
    write({"named/w/own.safetensors": 2})
    assert values_in("named") == {"": 2}
    write({"named/config.json": {"transformers_weights": "../one.safetensors"}})
    with pytest.raises(ckpt.DataLossError, match="is not a file in its folder"):
        ckpt.load("named")
    write({"variant/config.json": {}})
    write_shards("variant", 3, variant="fp16")
    assert values_in("variant") == {"": 3}


def test_a_pipeline_that_has_lost_a_component_is_no_bare_model():
    pipeline("p")
    os.remove("p/vae/diffusion_pytorch_model.safetensors")
    with pytest.raises(ckpt.DataLossError, match="vae has a config but no weights"):
        ckpt.load("p")
    assert not ckpt.verify("p").ok


@pytest.mark.parametrize(("make", "name"), [(pipeline, "vae"), (sentence_model, "1_Pooling")])
def test_verify_misses_a_component_that_is_listed(make, name):
    make("m")
    assert ckpt.verify("m").ok
    shutil.rmtree(f"m/{name}")
    assert f"needs '{name}'" in ckpt.verify("m").faults[0].message


@pytest.mark.parametrize(
    "name",
    [
        *("model.safetensors", "optimizer.pt", "scheduler.pt", "trainer_state.json", "config.json"),
        *("model.fp16.safetensors", "adapter_model.safetensors", "pytorch_model.bin", "x/ema.pt"),
    ],
)
def test_verify_finds_any_file_that_is_cut(name):
    trainer_step("run/checkpoint-2")
    others = {
        "model.fp16.safetensors": 1,
        "adapter_model.safetensors": 2,
        "adapter_config.json": {},
    }
    others |= {"pytorch_model.bin": 3, "x/ema.pt": 4}
    write({f"run/checkpoint-2/{each}": content for each, content in others.items()})
    report = ckpt.verify("run")
    assert report.ok and report.unread == ("vocab.txt",)
    assert set(report.parts) == {"model", "model.fp16", "adapter", "optimizer", "scheduler"}
    file = Path("run/checkpoint-2", name)
    os.truncate(file, file.stat().st_size // 2)
    faults = ckpt.verify("run").faults
    assert faults and all(name in fault.message for fault in faults)


def test_verify_finds_an_adapter_without_weights():
    write({"m/config.json": {}, "m/model.safetensors": 1, "m/adapter_config.json": {}})
    assert "no adapter's weights" in ckpt.verify("m").faults[0].message


def test_verify_finds_a_config_that_is_a_broken_link():
    write({"m/model.safetensors": 1})
    os.symlink("../blobs/0", "m/config.json")
    assert "is a link to nothing" in ckpt.verify("m").faults[0].message


def test_verify_checks_every_member_of_a_keras_archive():
    archive = next((FIXTURES / "keras").glob("*.keras"))
    assert ckpt.verify(archive).ok
    Path("m.keras").write_bytes(archive.read_bytes().replace(b'"class_name"', b'"class_nbme"', 1))
    assert "config.json" in ckpt.verify("m.keras").faults[0].message


def test_diff_compares_every_part_and_file():
    for name in "ab":
        trainer_step(name)
    assert ckpt.diff("a", "b").equal
    Path("b/config.json").write_text("\ufeff" + json.dumps(CONFIG, indent=4, sort_keys=True))
    assert ckpt.diff("a", "b").equal
    write({"b/vocab.txt": "b", "a/notes/x.txt": "", "b/.git/HEAD": "", "b/trainer_state.json": {}})
    ckpt.save("b/scheduler.pt", {"last_epoch": 7})
    report = ckpt.diff("a", "b")
    files = {"notes/x.txt": "only in A", "vocab.txt": "differs"}
    assert report.files == files | {"trainer_state.json": "differs"}
    assert [each.key for each in report.differences] == ["scheduler/last_epoch"]
    report = ckpt.diff("a", "b", strip_optimizer=True)
    assert (report.files, report.differences, report.equal) == (files, (), False)
    assert ckpt.diff("a", "b", exclude=["*.txt", "*.json", "scheduler/*"]).equal
    assert ckpt.diff("a", "b", include="a").equal
    assert ckpt.diff("a", "b", include="vocab.txt").files == {"vocab.txt": "differs"}


def test_diff_with_a_lone_checkpoint_says_what_it_did_not_compare():
    trainer_step("m")
    report = ckpt.diff("m", ckpt.save("w.npz", weights()))
    assert report.equal and {"optimizer", "config.json"} < set(report.not_compared)
    assert ckpt.diff("m/model.safetensors", "w.npz").not_compared == ()


def test_diff_sees_the_ops_of_a_saved_model():
    for name in "ab":
        shutil.copytree(FIXTURES / "models/saved_model", name)
    graph = Path("b/saved_model.pb")
    graph.write_bytes(graph.read_bytes().replace(b"\x12\x05AddV2", b"\x12\x05Atan2"))
    assert ckpt.diff("a", "b").files == {"saved_model.pb": "differs"}


@pytest.mark.parametrize("order", [1, -1])
def test_a_step_lines_up_with_its_base(order):
    """The base has keys that the subtree and the rename would fit by chance."""
    base = {"model.w": np.zeros(2), "head.w": np.ones(2)}
    ckpt.save("base.npz", base)
    model = {f"model.{key}": value for key, value in base.items()} | {"model.head.w": np.zeros(2)}
    ckpt.save("step.pt", {"model": model, "step": 3})
    sides = ("step.pt", "base.npz")[::order]
    report = ckpt.diff(*sides, subtree="model", rename=[(r"^model\.", "")])
    assert (report.compared, [each.key for each in report.differences]) == (2, ["head.w"])
    assert not (report.only_in_a or report.only_in_b)
    assert ckpt.diff("step.pt", "step.pt", subtree="model").compared == 2
    with pytest.raises(ckpt.KeyNotFoundError, match="nothing below 'modle'"):
        ckpt.diff(*sides, subtree="modle")
