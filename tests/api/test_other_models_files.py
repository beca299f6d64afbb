"""Weights do not go among files under which they would mean something else."""

import json
from contextlib import nullcontext
from pathlib import Path

import pytest

import ckpt
from tests.api.folders import files_in, pipeline, trainer_step, values_in, write

LABELS = {"id2label": {"0": "no", "1": "yes"}}
UNNAMED = {"id2label": {"0": "LABEL_0", "1": "LABEL_1"}}
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}
OLD_POOLING = {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}
PROMPTS = "config_sentence_transformers.json"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def refused_for(difference):
    error = ckpt.FailedPreconditionError
    return pytest.raises(error, match=f"differ in .*{difference}") if difference else nullcontext()


def two_models(name, ours, theirs):
    for folder, content in ("step", ours), ("base", theirs):
        trainer_step(folder)
        write({f"{folder}/{name}": content})


def tokens(*words, **more):
    return {"model": {"vocab": {word: at for at, word in enumerate(words)}}, **more}


@pytest.mark.parametrize(
    ("name", "ours", "theirs", "difference"),
    [
        ("config.json", {"text": {"eps": 1}}, {"text": {"eps": 2}}, "text.eps"),
        ("config.json", {"use_cache": False, "new": 1}, {"use_cache": True}, None),
        ("config.json", ROPE, {"rope_theta": 10000, "rope_scaling": None}, None),
        ("config.json", ROPE, {"rope_theta": 5e5}, "rope_theta"),
        ("config.json", ROPE, {"rope_theta": 1e4, "rope_scaling": {"type": "yarn"}}, "rope_type"),
        ("config.json", {"sliding_window": 4}, {"sliding_window": None}, "sliding_window"),
        ("config.json", {"head_dim": 4, "flag": None}, {"head_dim": None, "flag": False}, None),
        ("config.json", LABELS, {}, "id2label"),
        ("config.json", UNNAMED, LABELS, None),
        ("1_Pooling/config.json", {"pooling_mode": "mean"}, OLD_POOLING, None),
        ("1_Pooling/config.json", {"pooling_mode": "cls"}, OLD_POOLING, "pooling_mode"),
        ("modules.json", [{"type": "new.Pooling"}], [{"type": "old.Pooling"}], None),
        ("modules.json", [{"type": "Normalize"}], [], "modules"),
        (PROMPTS, {"prompts": {"query": ""}}, {"prompts": {}}, None),
        (PROMPTS, {"prompts": {"query": "q: "}}, {"prompts": {}}, "prompts"),
        (PROMPTS, {"default_prompt_name": "query"}, {"default_prompt_name": None}, "default"),
        ("scheduler/scheduler_config.json", {"prediction_type": "v_prediction"}, {}, "prediction"),
        ("preprocessor_config.json", {"size": {"height": 8, "width": 8}}, {"size": 8}, None),
        ("preprocessor_config.json", {"image_mean": [0]}, {"image_mean": [1]}, "image_mean"),
        ("tokenizer.json", tokens("a"), tokens("b"), "their tokens"),
        ("tokenizer.json", tokens("a", padding=1), tokens("a"), None),
    ],
)
def test_a_template_does_not_override_what_a_steps_own_files_say(name, ours, theirs, difference):
    two_models(name, ours, theirs)
    with refused_for(difference):
        ckpt.convert("step", "out/", like="base")
    ckpt.convert("step/model.safetensors", "weights/", like="base")
    assert json.loads(files_in("weights")[name]) == theirs


def test_one_component_is_compared_with_its_place_in_a_pipeline():
    pipeline("base")
    pipeline("step", 5)
    write({"base/vae/config.json": {"act_fn": "silu"}, "step/vae/config.json": {"act_fn": "relu"}})
    with refused_for("act_fn"):
        ckpt.convert("step/vae", "out/", like="base", rename=[("^", "vae.")])
    write({"base/vae/config.json": {"act_fn": "relu"}})
    ckpt.convert("step/vae", "out/", like="base", rename=[("^", "vae.")])
    assert values_in("out") == {"unet": 0, "vae": 6}


def test_a_release_lists_the_files_of_the_step_that_it_goes_without():
    two_models("README.md", "a", "b")
    own = {"adapter_config.json": {}, "adapter_model.safetensors": 1, "chat_template.jinja": "x"}
    write({f"step/{name}": content for name, content in own.items()})
    plans = []
    ckpt.convert("step", "out/", like="base", on_plan=plans.append)
    paths = [Path(name) for name in plans[0].files_left_out]
    assert {path.name for path in paths if path.parent.name == "step"} == own.keys()
    with pytest.raises(ckpt.InvalidArgumentError, match="is the source"):
        ckpt.convert("step", "step/", like="base", overwrite=True)


@pytest.mark.parametrize(
    ("name", "ours", "theirs", "difference"),
    [
        ("vocab.txt", "a", "b", "their tokens"),
        ("config.json", LABELS, {"id2label": {"0": "yes", "1": "no"}}, "id2label"),
        ("config.json", LABELS | {"eps": 1}, LABELS | {"eps": 2}, None),
        ("adapter_config.json", {"lora_alpha": 4}, {"lora_alpha": 32}, "lora_alpha"),
        ("adapter_config.json", *({"trainable_token_indices": [n]} for n in (1, 2)), "token_ind"),
    ],
)
def test_weights_that_stand_for_other_things_are_not_mixed(name, ours, theirs, difference):
    two_models(name, ours, theirs)
    for destination in "mean/", "mean.safetensors":
        with refused_for(difference):
            ckpt.average(["step", "base"], destination)
    with refused_for(difference):
        ckpt.convert("base", "out/", overlay="step")
    assert values_in(ckpt.convert("base", "new/", overlay="step/model.safetensors")) == {"": 0}
