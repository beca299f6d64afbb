"""Writing a Hugging Face folder: each file is rewritten, copied, left alone or left out."""

import json
import os
import random
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

import ckpt
from ckpt.fs.operations.permissions import access_to
from tests.api.folders import (
    CONFIG,
    files_in,
    identities,
    pipeline,
    sentence_model,
    trainer_step,
    values_in,
    weights,
    write,
    write_shards,
)

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    old = os.umask(0o022)
    yield
    os.umask(old)


def left_out_by(*paths, **how):
    plans = []
    ckpt.convert(*paths, on_plan=plans.append, **how)
    return set(plans[0].files_left_out)


def dtypes_in(path):
    loaded = ckpt.load(path, parts=True, include="*/b")
    return {key[:-2]: value.dtype.name for key, value in loaded.items()}


def mode(path):
    return Path(path).stat().st_mode & 0o777


def test_a_cast_reaches_the_model_and_its_config_and_all_else_is_copied():
    trainer_step("m")
    write({"m/model.fp16.safetensors": 1, "m/tf_model.h5": "x", "m/checkpoint-5/config.json": {}})
    write({"m/.git/HEAD": "", "m/logs/.env": ""})
    assert left_out_by("m", "out/", cast="bfloat16", max_shard_size=160) == {"checkpoint-5"}
    before, after = files_in("m"), files_in("out")
    shards = {f"model-0000{n}-of-00002.safetensors" for n in (1, 2)}
    changed = {name for name in after if after[name] != before.get(name)}
    assert changed == {*shards, "model.safetensors.index.json", "config.json"}
    gone = {"model.safetensors", ".git/HEAD", "logs/.env", "checkpoint-5/config.json"}
    assert before.keys() - after.keys() == gone
    config = json.loads(after["config.json"])
    assert (config["torch_dtype"], config["text"]["dtype"]) == ("bfloat16", "bfloat16")
    assert ckpt.diff("m", "out", ignore_dtypes=True).equal
    with ckpt.open("out") as result:
        assert result.metadata == {"format": "pt"}


def test_strip_optimizer_leaves_out_the_training_state_and_in_place_only_the_optimizer():
    trainer_step("m")
    state = {"optimizer.pt", "scheduler.pt", "trainer_state.json"}
    assert left_out_by("m", "out/", strip_optimizer=True) == state
    assert files_in("out").keys() == files_in("m").keys() - state
    before = files_in("m").keys()
    ckpt.convert("m", "m/", strip_optimizer=True, overwrite=True)
    assert files_in("m").keys() == before - {"optimizer.pt"}


def test_other_values_take_no_copy_of_the_old_ones_along(caplog):
    trainer_step("m")
    copies = {"model.fp16.safetensors": 0, "pytorch_model.bin": 0, "onnx/model.onnx": "x"}
    others = {"voices/a.pt": 1, "codec/model.safetensors": 1, "reward_model.bin": 1, "vad.onnx": ""}
    write({f"m/{name}": content for name, content in (copies | others).items()})
    write({"new.npz": 5})
    assert left_out_by("m", "out/", overlay="new.npz") == copies.keys()
    assert files_in("out").keys() == files_in("m").keys() - copies.keys()
    with caplog.at_level("INFO", "ckpt"):
        ckpt.convert("m", "m/", overlay="new.npz", overwrite=True)
    assert all(name in caplog.messages[-1] and name in files_in("m") for name in copies)


@pytest.mark.parametrize("dst", ["out/", "m/"])
@pytest.mark.parametrize("make", [pipeline, sentence_model])
def test_a_cast_reaches_every_component(make, dst):
    make("m")
    names, values = files_in("m").keys(), values_in("m", parts=True)
    ckpt.convert("m", dst, cast="half", overwrite=True)
    assert (files_in(dst).keys(), values_in(dst, parts=True)) == (names, values)
    assert set(dtypes_in(dst).values()) == {"float16"}


def test_an_edit_of_one_part_leaves_the_others_to_the_inode():
    pipeline("m")
    before = identities("m")
    with ckpt.open("m") as whole:
        ckpt.convert(whole.replace({"vae/b": np.full(64, 7, "f4")}), "m/", overwrite=True)
    assert values_in("m") == {"unet": 0, "vae": 7}
    after = identities("m")
    assert [n for n in before if before[n] != after[n]] == [
        "vae/diffusion_pytorch_model.safetensors"
    ]


def test_parts_lets_an_edit_reach_a_variant_or_the_optimizer():
    trainer_step("m")
    write_shards("m", 1, variant="ema")
    rules = {"model.ema/*": "half", "optimizer/state/*": "bfloat16"}
    ckpt.convert("m", "out/", parts=True, cast=rules)
    assert files_in("out").keys() >= {"model.safetensors.index.ema.json", "optimizer.pt"}
    assert dtypes_in("out") == {"model": "float32", "model.ema": "float16"}
    state = ckpt.load_tree("out/optimizer.pt")
    assert (state["state"][0]["exp_avg"].dtype, state["param_groups"]) == (
        "bfloat16",
        [{"lr": 0.1}],
    )
    assert left_out_by("m", "less/", parts=True, exclude="model.ema/*") == {
        name for name in files_in("m") if "ema" in name
    }


@pytest.mark.parametrize("name", ["model.safetensors.index.fp16.json", "adapter_model.safetensors"])
def test_a_part_that_is_named_is_written_under_its_own_name(name):
    write({"m/config.json": CONFIG, "m/model.safetensors": 1, "m/adapter_config.json": {"r": 1}})
    write({"m/adapter_model.safetensors": 2})
    write_shards("m", 2, variant="fp16")
    with ckpt.open(f"m/{name}") as part:
        edited = part.replace({"b": np.full(64, 7, "f4")})
        ckpt.convert(edited, "alone/", max_shard_size=256 if "index" in name else None)
        ckpt.convert(edited, "m/", overwrite=True)
    assert sorted(values_in("m", parts=True).values()) == [1, 2, 7]
    assert name in files_in("alone") and list(values_in("alone", parts=True).values()) == [7]
    assert len([each for each in files_in("alone") if "config" in each]) == 1


def test_the_form_of_the_weights_stays_unless_another_is_asked_for():
    write({"m/config.json": CONFIG})
    ckpt.save("m/model.safetensors", {key: np.ones(999) for key in "ab"}, max_shard_size=8000)
    assert files_in(ckpt.convert("m", "out/")).keys() == files_in("m").keys()
    assert files_in("out")["config.json"] == files_in("m")["config.json"]
    for how in {"format": "torch"}, {"cast": "half"}:
        ckpt.convert("out", "out/", overwrite=True, **how)
        assert files_in("out").keys() == {"config.json", "pytorch_model.bin"}
    write({"n/config.json": {"transformers_weights": "own.safetensors"}, "n/own.safetensors": 2})
    assert files_in(ckpt.convert("n", "n2/", cast="half")).keys() == files_in("n").keys()


@pytest.mark.parametrize(
    "edit", [{"exclude": "b"}, {"rename": {"b": "c"}}, {"overlay": "more.npz", "allow_new": True}]
)
def test_an_edit_that_the_config_would_not_describe_is_refused(edit):
    trainer_step("m")
    ckpt.save("more.npz", {"z": np.ones(1)})
    with pytest.raises(ckpt.InvalidArgumentError, match=r"config\.json would no longer describe"):
        ckpt.convert("m", "out/", **edit)
    assert not Path("out").exists()
    assert "optimizer.pt" in left_out_by("m", "out/", format="safetensors", **edit)


def test_the_config_follows_a_new_vocabulary():
    write({"m/config.json": {"vocab_size": 64}, "m/model.safetensors": 1})
    with ckpt.open("m") as model:
        with pytest.raises(ckpt.InvalidArgumentError, match="reshapes 'a'"):
            ckpt.convert(model.take("a", [0, 1]), "out/")
        ckpt.convert(model.take(["a", "b"], [0, 1]), "out/")
    assert json.loads(files_in("out")["config.json"]) == {"vocab_size": 2}


def test_a_pipeline_keeps_its_components():
    pipeline("m")
    with pytest.raises(ckpt.InvalidArgumentError, match="without its part 'vae'"):
        ckpt.convert("m", "out/", exclude="vae/*")
    with pytest.raises(ckpt.InvalidArgumentError, match="in none of its parts"):
        ckpt.convert("m", "out/", subtree="vae")


def test_another_export_replaces_the_model_and_deletes_nothing_else():
    trainer_step("m", 1)
    write_shards("out", 9)
    write({"out/config.json": {}, "out/chat_template.jinja": "x", "out/model.fp16.safetensors": 9})
    write({"out/vocab.txt": "a", "out/tokenizer.json": "{}"})
    before = identities("out")
    with pytest.raises(ckpt.AlreadyExistsError):
        ckpt.convert("m", "out/")
    assert identities("out") == before
    ckpt.convert("m", "out/", overwrite=True)
    assert values_in("out", parts=True) == {"model": 1, "model.fp16": 9}
    stayed = {name for name, _ in before.items() & identities("out").items()}
    assert stayed == {
        "chat_template.jinja",
        "model.fp16.safetensors",
        "vocab.txt",
        "tokenizer.json",
    }
    assert not [name for name in files_in("out") if "-of-" in name or "index" in name]
    write({"m/vocab.txt": "b"})
    with pytest.raises(ckpt.FailedPreconditionError, match=r"'tokenizer\.json', 'chat_template"):
        ckpt.convert("m", "out/", overwrite=True)


@pytest.mark.parametrize("home", ["", "tokenizer/"])
@pytest.mark.parametrize("stale", ["chat_template.jinja", "special_tokens_map.json"])
def test_what_is_left_of_an_earlier_tokenizer_does_not_override_the_new(home, stale):
    trainer_step("m")
    write({f"m/{home}tokenizer_config.json": {"eos_token": "new"}})
    write({f"out/{home}tokenizer_config.json": {}, f"out/{home}{stale}": "{}"})
    with pytest.raises(ckpt.FailedPreconditionError, match=stale):
        ckpt.convert("m", "out/", overwrite=True)
    Path("out", home, stale).unlink()
    assert files_in(ckpt.convert("m", "out/", overwrite=True)) == files_in("m") | {
        "model.safetensors": files_in("out")["model.safetensors"]
    }


@pytest.mark.parametrize("job", ["like", "lora", "overlay", "average"])
def test_weights_are_as_private_as_any_that_went_into_them(job):
    for folder in "base", "own":
        ckpt.save(f"{folder}/model.safetensors", {"fc.weight": np.ones((2, 3), "f4")})
        write({f"{folder}/config.json": CONFIG})
    ckpt.save("step", {"fc.weight": np.ones((2, 3), "f4")})
    private = [f"{lora_in('adapter')}/adapter_model.safetensors", "own/model.safetensors"]
    for name in *private, "step.data-00000-of-00001":
        Path(name).chmod(0o600)
    if job == "average":
        ckpt.average(["own", "base"], "out/")
    elif job == "like":
        ckpt.convert("step", "out/", like="base")
    else:
        ckpt.convert("base", "out/", **{job: "adapter" if job == "lora" else "own"})
    assert (mode("out/model.safetensors"), mode("out/config.json")) == (0o600, 0o644)


@pytest.mark.parametrize(
    ("was", "cast", "dtype"),
    [
        ("float32", {"big": "float16"}, "float32"),
        ("bfloat16", {"big": "float16"}, "bfloat16"),
        ("bfloat16", {"big": "float16", "small": "float32"}, "float32"),
        ("bfloat16", {"small": "float32"}, "bfloat16"),
        ("float32", {"big": "float16", "small": "float16"}, "float16"),
    ],
)
def test_the_dtype_of_the_config_narrows_no_weight_that_a_cast_spared(was, cast, dtype):
    sizes = {"big": 99, "small": 9, "inv_freq": 9}
    ckpt.save("m/model.safetensors", {key: np.ones(size, was) for key, size in sizes.items()})
    write({"m/config.json": {"dtype": was}})
    config = files_in(ckpt.convert("m", "out/", cast=cast))["config.json"]
    assert json.loads(config) == {"dtype": dtype}


def test_a_variant_does_not_pass_for_shards_that_have_lost_their_list():
    write_shards("m", 1)
    write({"m/config.json": CONFIG, "m/model.fp16.safetensors": 2})
    Path("m/model.safetensors.index.json").unlink()
    assert "index.json is missing" in ckpt.verify("m").faults[0].message
    with pytest.raises(ckpt.DataLossError, match=r"index\.json is missing"):
        ckpt.load("m")


def test_numbered_components_are_no_steps():
    pipeline("m", components=["text_encoder_2", "text_encoder_3"])
    assert ckpt.verify("m").steps == ()
    with pytest.raises(ckpt.FailedPreconditionError, match="does not hold 2 numbered steps"):
        ckpt.average("m", "mean/", last=2)


def test_nothing_is_more_readable_than_it_was():
    trainer_step("m")
    write({"m/secret.env": "x", "m/logs/a.txt": "x", "m/run.sh": "x"})
    modes = {"secret.env": 0o600, "logs": 0o700, "run.sh": 0o775, "model.safetensors": 0o640}
    modes |= {"config.json": 0o600, "": 0o750}
    for name, each in modes.items():
        Path("m", name).chmod(each)
    ckpt.convert("m", "out/", cast="half")
    assert {name: mode(f"out/{name}") for name in modes} == modes
    Path("out/vocab.txt").write_text("old")
    for name in "model.safetensors", "vocab.txt":
        Path("out", name).chmod(0o600)
    ckpt.convert("m", "out/", max_shard_size=256, overwrite=True)
    assert {mode(path) for path in [*Path("out").glob("model*"), "out/vocab.txt"]} == {0o600}


def test_links_are_not_written_through():
    pipeline("common")
    pipeline("m", components=["unet"])
    write({"m/model_index.json": {"unet": [], "vae": []}})
    os.symlink("../common/vae", "m/vae")
    os.symlink("../common", "m/data")
    os.symlink("nowhere", "m/broken")
    os.mkfifo("m/pipe")
    before = identities(".")
    with pytest.raises(ckpt.FailedPreconditionError, match="lies in a linked one"):
        ckpt.convert("m", "m/", cast="half", overwrite=True)
    assert identities(".") == before
    assert left_out_by("m", "out/", cast="half") == {"data", "broken"}
    assert values_in("out") == {"unet": 0, "vae": 1}


def test_an_edit_does_not_undo_one_that_came_first():
    trainer_step("m")
    with ckpt.open("m") as first:
        ckpt.convert("m", "m/", cast="half", overwrite=True)
        with pytest.raises(ckpt.AbortedError):
            ckpt.convert(first, "m/", overwrite=True)


@pytest.mark.parametrize("make", [trainer_step, pipeline, sentence_model])
def test_the_mean_of_folders_is_a_folder(make):
    for step, value in (9, 2), (10, 6):
        make(f"run/checkpoint-{step}", value)
    ckpt.average("run", "mean/", last=2)
    newest = values_in("run", parts=True)
    assert values_in("mean", parts=True) == {name: value - 2 for name, value in newest.items()}
    assert files_in("mean").keys() == files_in("run/checkpoint-10").keys()


def test_a_merged_model_has_no_adapter_beside_it_and_takes_its_tokenizer():
    ckpt.save("m/model.safetensors", {"fc.weight": np.ones((2, 3), "f4")})
    write({"m/config.json": CONFIG, "m/tokenizer.json": "old", "m/LICENSE": "x"})
    factors = {"fc.lora_A.weight": np.ones((1, 3), "f4"), "fc.lora_B.weight": np.ones((2, 1), "f4")}
    for folder in "m", "adapter":
        ckpt.save(f"{folder}/adapter_model.safetensors", factors)
        write({f"{folder}/adapter_config.json": {"peft_type": "LORA", "r": 1, "lora_alpha": 2}})
    write({"adapter/vocab.txt": "new", "adapter/README.md": "x"})
    ckpt.convert("m", "own/", lora="m")
    assert files_in("own").keys() == {
        "model.safetensors",
        "config.json",
        "tokenizer.json",
        "LICENSE",
    }
    assert (ckpt.load("own")["fc.weight"] == 3).all()
    ckpt.convert("m", "out/", lora="adapter")
    assert files_in("out").keys() == {"model.safetensors", "config.json", "vocab.txt", "LICENSE"}
    with pytest.raises(ckpt.FailedPreconditionError, match="would apply to the new model"):
        ckpt.convert("m", "m/", lora="m", overwrite=True)
    with pytest.raises(ckpt.InvalidArgumentError, match="holds no adapter"):
        ckpt.convert("m", "no/", lora="own")


def test_an_edit_in_place_deletes_no_weights_that_it_did_not_read():
    """transformers leaves an older single file beside newer shards, and loads the single file."""
    write_shards("m", 2)
    write({"one.safetensors": 1, "m/config.json": CONFIG, "m/model-00001-of-00009.safetensors": 3})
    os.rename("one.safetensors", "m/model.safetensors")
    shards = {
        name: each for name, each in identities("m").items() if "-of-" in name or "index" in name
    }
    with pytest.raises(ckpt.FailedPreconditionError, match="does not load"):
        ckpt.convert("m", "m/", max_shard_size=256, overwrite=True)
    ckpt.convert("m", "m/", cast="half", overwrite=True)
    assert shards.items() < identities("m").items()
    assert left_out_by("m", "out/", max_shard_size=128) == shards.keys()
    assert values_in("out") == {"": 1}


def test_a_run_is_not_edited_in_place():
    trainer_step("run/checkpoint-5")
    with pytest.raises(
        ckpt.InvalidArgumentError, match=r"only leads to the model in .*checkpoint-5"
    ):
        ckpt.convert("run", "run/", cast="half", overwrite=True)


def test_a_model_is_not_put_under_the_adapter_of_an_earlier_export():
    trainer_step("m")
    write({"out/adapter_config.json": {}, "out/adapter_model.safetensors": 1})
    with pytest.raises(ckpt.FailedPreconditionError, match="holds an adapter"):
        ckpt.convert("m", "out/", overwrite=True)


def test_a_variant_is_averaged_only_if_all_have_it():
    for name, value in ("a", 2), ("b", 4):
        trainer_step(name, value)
        write({f"{name}/model.ema.safetensors": value + 4})
    write({"b/model.fp16.safetensors": 4})
    assert values_in(ckpt.average(["a", "b"], "mean/"), parts=True) == {"model": 3, "model.ema": 7}


def test_a_linked_folder_that_the_library_loads_goes_along():
    pipeline("m")
    os.rename("m/scheduler", "common")
    os.symlink("../common", "m/scheduler")
    assert "scheduler/scheduler_config.json" in files_in(ckpt.convert("m", "out/"))


def test_what_only_a_group_may_read_is_not_given_to_another(monkeypatch):
    trainer_step("m")
    Path("m/vocab.txt").chmod(0o640)

    def of_another_group(place):
        access = access_to(place)
        return access and access._replace(group=access.group + 1)

    monkeypatch.setattr("ckpt.saving.model_destination.access_to", of_another_group)
    monkeypatch.setattr(os, "chown", Mock(side_effect=PermissionError))
    ckpt.convert("m", "out/")
    assert (mode("out/vocab.txt"), mode("out/config.json")) == (0o600, 0o644)


def test_metadata_is_not_removed_from_only_some_weights():
    trainer_step("m")
    for name in "model", "model.fp16":
        ckpt.save(f"m/{name}.safetensors", weights(), metadata={"key": "hunter2"})
    with pytest.raises(ckpt.InvalidArgumentError, match="--parts"):
        ckpt.convert("m", "out/", metadata={"key": None})
    ckpt.convert("m", "out/", metadata={"key": None}, parts=True)
    assert b"hunter2" not in b"".join(files_in("out").values())


def lora_in(folder, value=1.0, **files):
    factors = {
        "fc.lora_A.weight": np.ones((1, 3), "f4"),
        "fc.lora_B.weight": np.full((2, 1), value, "f4"),
    }
    ckpt.save(f"{folder}/adapter_model.safetensors", factors)
    files["adapter_config.json"] = {"peft_type": "LORA", "r": 1, "lora_alpha": 1}
    write({f"{folder}/{name}": content for name, content in files.items()})
    return folder


def test_several_adapters_are_merged_and_rounded_once():
    ckpt.save("m/model.safetensors", {"fc.weight": np.ones((2, 3), "bfloat16")})
    write({"m/config.json": CONFIG})
    ckpt.convert("m", "out/", lora=[lora_in("a", 2**-10), lora_in("b", 2**-12)], cast="float32")
    assert (ckpt.load("out")["fc.weight"] == 1 + 2**-10 + 2**-12).all()


def test_an_adapter_is_merged_into_the_overlaid_weights():
    ckpt.save("m/model.safetensors", {"fc.weight": np.ones((2, 3), "f4")})
    write({"m/config.json": CONFIG})
    ckpt.save("new.npz", {"fc.weight": np.full((2, 3), 5, "f4")})
    merged = ckpt.load(ckpt.convert("m", "out/", overlay="new.npz", lora=lora_in("a")))
    assert (merged["fc.weight"] == 6).all()


def test_an_adapters_chat_template_is_not_outranked():
    ckpt.save("m/model.safetensors", {"fc.weight": np.ones((2, 3), "f4")})
    write(
        {
            "m/config.json": CONFIG,
            "m/chat_template.jinja": "base",
            "m/additional_chat_templates/t.jinja": "base",
        }
    )
    write({"m/special_tokens_map.json": {}})
    lora_in("plain", **{"vocab.txt": "a", "tokenizer_config.json": {}})
    lora_in("chat", **{"vocab.txt": "a", "tokenizer_config.json": {"chat_template": "own"}})
    assert files_in(ckpt.convert("m", "out/", lora="plain"))["chat_template.jinja"] == b"base"
    assert "special_tokens_map.json" not in files_in("out")
    with pytest.raises(ckpt.FailedPreconditionError, match="would override this model's tokenizer"):
        ckpt.convert("m", "out/", lora="chat", overwrite=True)
    assert not [
        name for name in files_in(ckpt.convert("m", "new/", lora="chat")) if "jinja" in name
    ]


def test_only_what_its_library_loads_from_shards_is_sharded():
    sentence_model("m")
    names = files_in(ckpt.convert("m", "out/", max_shard_size=256)).keys()
    assert {"model.safetensors.index.json", "2_Dense/model.safetensors"} <= names
    Path("m/config.json").unlink()  # as a static embedding has none
    with pytest.raises(ckpt.InvalidArgumentError, match="only as one file"):
        ckpt.convert("m", "static/", max_shard_size=256)


def test_a_cast_of_some_tensors_leaves_the_others_the_dtype_of_the_template():
    trainer_step("base")
    ckpt.save("step.npz", {key: value.astype("f8") for key, value in weights().items()})
    loaded = ckpt.load(ckpt.convert("step.npz", "out/", like="base", cast={"a": "float64"}))
    assert (loaded["a"].dtype, loaded["b"].dtype) == ("f8", "f4")


def test_an_adapter_is_not_released_without_the_base_weights_that_were_trained():
    model = {"fc.base_layer.weight": np.ones((2, 3)), "norm.weight": np.ones(7)}
    model |= {
        "fc.lora_A.default.weight": np.ones((1, 3)),
        "fc.lora_B.default.weight": np.ones((2, 1)),
    }
    state = {at: {"exp_avg": each} for at, each in enumerate([*model.values()][1:])}
    ckpt.save("step.pt", {"model": model, "optimizer": {"state": state, "param_groups": []}})
    with pytest.raises(ckpt.FailedPreconditionError, match=r"trained weights.*'norm\.weight'"):
        ckpt.convert("step.pt", "out/", subtree="model", like=lora_in("a"))
    ckpt.convert("step.pt", "out/", subtree="model", like="a", exclude="norm.weight")


def test_a_release_takes_the_files_of_its_template_but_none_of_its_weights():
    trainer_step("base")
    write({"base/model.fp16.safetensors": 0, "base/pytorch_model.bin": 0})
    write({"base/adapter_config.json": {}, "base/adapter_model.safetensors": 0})
    ckpt.save("step.pt", {"model": {f"module.{k}": v for k, v in weights(3).items()}, "step": 1})
    plans = []
    ckpt.convert("step.pt", "out/", like="base", metadata={"by": "me"}, on_plan=plans.append)
    assert files_in("out").keys() == {"config.json", "vocab.txt", "model.safetensors"}
    assert (values_in("out"), ckpt.inspect("out").metadata["by"]) == ({"": 3}, "me")
    assert {(t.key, t.source_key) for t in plans[0].tensors} == {
        (k, f"model/module.{k}") for k in "ab"
    }
    assert plans[0].dropped.keys() == {"step"}


def test_a_release_replaces_the_component_that_the_step_names():
    pipeline("base")
    ckpt.save("step.pt", weights(7))
    with pytest.raises(ckpt.FailedPreconditionError, match="'unet', 'vae' alike"):
        ckpt.convert("step.pt", "out/", like="base")
    assert values_in(ckpt.convert("step.pt", "out/", like="base", rename=[("^", "vae.")])) == {
        "unet": 0,
        "vae": 7,
    }
    ckpt.save("more.pt", {"vae": weights(7), "critic": {"w": np.ones(3)}})
    with pytest.raises(ckpt.FailedPreconditionError, match="has a place for 'critic/w'"):
        ckpt.convert("more.pt", "other/", like="base")


@pytest.mark.parametrize("name", ["m.safetensors", "m.ckpt", "m.h5", "m.npz", "m.pt"])
def test_a_metadata_entry_is_removed(name):
    ckpt.save(name, weights(), metadata={"secret": "hunter2", "kept": "x"})
    with pytest.raises(ckpt.KeyNotFoundError, match="no metadata 'secrte'"):
        ckpt.convert(name, name, metadata={"secrte": None}, overwrite=True)
    ckpt.convert(name, name, metadata={"secret": None}, overwrite=True)
    assert ckpt.inspect(name).metadata.keys() - {"format"} == {"kept"}
    assert b"hunter2" not in b"".join(files_in(".").values())


def test_metadata_is_set_and_removed_in_every_component():
    pipeline("m")
    ckpt.convert("m", "m/", metadata={"by": "me", "vae/only": "x"}, overwrite=True)
    assert ckpt.inspect("m/vae").metadata == {"format": "pt", "by": "me", "only": "x"}
    ckpt.convert("m", "m/", metadata={"by": None}, overwrite=True)
    assert ckpt.inspect("m").metadata.keys() == {"unet/format", "vae/format", "vae/only"}


STRAYS = ["README.md", "tokenizer.json", "train.log", "runs/a/events", "data/x.npz", "latest"]
STRAYS += ["notes.bin", ".git/HEAD", "logs/.env", "onnx/model.onnx", "checkpoint-5/optimizer.pt"]


def random_folder(chance, folder):
    """Gives the files of each set of weights, by the name of its part, with the number it holds."""
    make = chance.choice([trainer_step, pipeline, sentence_model])
    make(folder)
    parts = {}
    for file in sorted(Path(folder).rglob("*model.safetensors")):
        home, stem = file.parent, file.name.partition(".")[0]
        name = "model" if home == Path(folder) else home.name
        file.unlink()
        for variant in ["", *chance.sample(["fp16", "ema"], chance.randrange(3))]:
            before, value = files_in(folder).keys(), chance.randrange(10)
            if name != "2_Dense" and chance.random() < 0.4:
                write_shards(home, value, stem, variant)
            else:
                write({home / ".".join(filter(None, [stem, variant, "safetensors"])): value})
            parts[f"{name}.{variant}".rstrip(".")] = files_in(folder).keys() - before, value
    if make is not pipeline and chance.random() < 0.4:
        write({f"{folder}/adapter_config.json": {}, f"{folder}/adapter_model.safetensors": 3})
    for name in chance.sample(STRAYS, chance.randrange(6)):
        write({f"{folder}/{name}": {"any": chance.random()}})
        Path(folder, name).chmod(chance.choice([0o600, 0o640, 0o644, 0o755]))
    return parts


_SEEDS = [pytest.param(seed, marks=[pytest.mark.long] * (seed >= 40)) for seed in range(1000)]


@pytest.mark.parametrize("seed", _SEEDS)
def test_every_file_is_rewritten_from_what_was_read_or_untouched(seed):
    chance = random.Random(seed)
    parts, dst = random_folder(chance, "m"), chance.choice(["m", "new", "earlier"])
    earlier = random_folder(chance, dst) if dst == "earlier" else parts if dst == "m" else {}
    components = [name for name in parts if "." not in name]
    edited = chance.sample(components, chance.randrange(len(components) + 1))
    how = {"max_shard_size": chance.choice([None, None, 256]), "overwrite": True, "durable": False}
    source, there, content = identities("m"), identities(dst), files_in("m")

    with ckpt.open("m", parts=True) as whole:
        view = whole.replace({f"{name}/b": lambda b: b + 20 for name in edited}) if edited else "m"
        cast = None if edited else chance.choice([None, "float16", "bfloat16"])
        try:
            left_out = left_out_by(view, f"{dst}/", cast=cast, **how)
        except ckpt.FailedPreconditionError:  # a file that stays would be loaded over the model
            assert "tokenizer.json" in there and dst == "earlier" and identities(dst) == there
            return

    now, written = identities(dst), files_in(dst)
    stale = [name for name in parts if name.partition(".")[0] in edited and "." in name]
    taken = parts.keys() - (stale if dst != "m" else ())
    for name in taken:
        subfolder = Path(min(parts[name][0])).parent
        found = values_in(Path(dst, subfolder), parts=True)
        own = ".".join(["model", *name.split(".")[1:]])
        assert found[own] == parts[name][1] + 20 * (name in edited), name
    reformed = components if cast or how["max_shard_size"] or not edited else edited
    configs = {str(Path(min(parts[name][0])).with_name("config.json")) for name in reformed if cast}
    rewritten = configs.union(*(parts[name][0] for name in reformed))
    replaced = configs.union(
        *(earlier[name][0] for name in earlier.keys() & (reformed if dst == "m" else taken))
    )

    assert dst == "m" or identities("m") == source
    hidden = {name for name in source if "/." in f"/{name}"}
    others = {name for name in source if name.startswith("checkpoint-5/")}
    copied = set() if dst == "m" else source.keys() - rewritten - hidden - others - left_out
    assert left_out <= {"checkpoint-5", "onnx/model.onnx"}.union(*(parts[n][0] for n in stale))
    for name in copied:
        assert written[name] == content[name], name
        assert now[name][3] & ~source[name][3] & 0o077 == 0, name
    for name in there.keys() - replaced - copied:
        assert now[name] == there[name], name
    assert all("model" in name for name in now.keys() - there.keys() - copied - configs)


def _step_with_named_moments():
    trainer_step("step")
    state = {name: {"exp_avg": values} for name, values in weights().items()}
    optimizer = {"state": state, "param_groups": [{"params": ["a", "b"]}]}
    ckpt.save("step/optimizer.pt", optimizer, durable=False)


@pytest.mark.parametrize("destination", ["out/", "step/"])
@pytest.mark.parametrize("parts", [False, True])
def test_swapped_weights_do_not_keep_each_others_moments(destination, parts):
    _step_with_named_moments()
    start, before = "model/" * parts, files_in(".")
    swap = {f"{start}a": f"{start}b", f"{start}b": f"{start}a"}
    with pytest.raises(ckpt.errors.InvalidArgumentError, match=r"own state in optimizer\.pt"):
        ckpt.convert("step", destination, rename=swap, parts=parts, overwrite=True)
    assert files_in(".") == before
    ckpt.convert(
        "step", destination, rename=swap, parts=parts, overwrite=True, strip_optimizer=True
    )
    assert ckpt.load(destination)["b"].tolist() == weights()["a"].tolist()
    assert not Path(destination, "optimizer.pt").exists()


def test_moments_may_be_swapped_along_with_their_weights():
    _step_with_named_moments()
    places = ["model/{}", "optimizer/state/{}/exp_avg"]
    swap = {each.format(old): each.format(new) for each in places for old, new in ["ab", "ba"]}
    ckpt.convert("step", "out/", rename=swap, parts=True)
    optimizer = ckpt.load_tree("out/optimizer.pt")
    assert optimizer["param_groups"][0]["params"] == ["a", "b"]
    for name, values in ckpt.load("out").items():
        assert optimizer["state"][name]["exp_avg"].tolist() == values.tolist()
