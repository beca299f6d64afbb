"""Merged adapters, beside PEFT's own merge and beside the outputs of the unmerged model."""

import copy
import json
import warnings
from pathlib import Path

import pytest

import ckpt

pytestmark = pytest.mark.heavy

TEXT = {
    "vocab_size": 40,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
VISION = {**TEXT, "image_size": 8, "patch_size": 4}
SEQ2SEQ = {"vocab_size": 40, "d_model": 16, "num_layers": 1, "num_heads": 2, "d_kv": 4, "d_ff": 24}
GPT = {"vocab_size": 40, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 8}
MODELS = {
    "llama": ("LlamaForCausalLM", {**TEXT, "attention_bias": True, "tie_word_embeddings": False}),
    "tied": ("LlamaForCausalLM", {**TEXT, "tie_word_embeddings": True}),
    "gpt2": ("GPT2LMHeadModel", GPT),
    "bigcode": ("GPTBigCodeForCausalLM", GPT),
    "neox": ("GPTNeoXForCausalLM", TEXT),
    "bert": ("BertForMaskedLM", TEXT),
    "roberta": ("RobertaForMaskedLM", TEXT),
    "t5": ("T5ForConditionalGeneration", SEQ2SEQ),
    "vit": ("ViTForImageClassification", VISION),
    "llava": (
        "LlavaForConditionalGeneration",
        {
            "text_config": {"model_type": "llama", **TEXT, "tie_word_embeddings": True},
            "vision_config": {"model_type": "clip_vision_model", **VISION},
            "tie_word_embeddings": True,
        },
    ),
}


@pytest.fixture(autouse=True)
def _libraries(tmp_path, monkeypatch):
    global torch, peft, transformers
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.chdir(tmp_path)
    torch, peft, transformers = map(pytest.importorskip, ["torch", "peft", "transformers"])
    torch.manual_seed(0)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        yield


def shake(parameters):
    for parameter in parameters:
        parameter.add_(0.1 * torch.randn_like(parameter))


def save_base(kind):
    name, fields = MODELS[kind]
    model_class = getattr(transformers, name)
    model = model_class(model_class.config_class(**copy.deepcopy(fields)))
    shake(model.parameters())
    model.save_pretrained("base")
    return model_class


def trained(model, **settings):
    settings = {"r": 4, "lora_alpha": 6, **settings}
    model = peft.get_peft_model(model, peft.LoraConfig(**settings)).eval()
    shake(each for each in model.parameters() if each.requires_grad)
    model.save_pretrained("adapter")
    return model


def outputs(model):
    if model.config.model_type == "vit":
        return model(pixel_values=torch.linspace(-1, 1, 192).reshape(1, 3, 8, 8)).logits
    tokens = torch.tensor([[3, 9, 39, 5, 7]])
    extra = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    return model(input_ids=tokens, **extra).logits


def merged_like(model):
    """The merged model, which must load whole and give this one's outputs."""
    ckpt.convert("base", "merged/", lora="adapter", durable=False)
    (name,) = config()["architectures"]
    merged, report = getattr(transformers, name).from_pretrained("merged", output_loading_info=True)
    assert not report["missing_keys"]
    torch.testing.assert_close(outputs(merged), outputs(model), rtol=1e-4, atol=1e-4)
    return merged


def config():
    return json.loads(Path("merged/config.json").read_text())


ALL = {"target_modules": "all-linear"}
Q = {"target_modules": ["q_proj"]}
PATTERNS = {
    "rank_pattern": {"proj": 7, "1.self_attn.q_proj": 2, "q_proj": 3, r"^model.*0.*up_proj": 5},
    "alpha_pattern": {"[kv]_proj": 20, "down_proj": 1.5},
}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", ALL | PATTERNS),
        ("llama", ALL | PATTERNS | {"use_rslora": True}),
        ("llama", {"target_modules": ["q_proj", "up_proj", "embed_tokens"], "use_dora": True}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
        ("llama", Q | {"lora_bias": True, "bias": "lora_only"}),
        ("llama", Q | {"modules_to_save": ["norm", "o_proj", "lm_head"], "bias": "all"}),
        ("llama", Q | {"trainable_token_indices": {"embed_tokens": [9, 3], "lm_head": [1]}}),
        ("llama", Q | {"init_lora_weights": "orthogonal"}),
        ("llama", Q | {"init_lora_weights": "mica"}),
        ("tied", Q | {"trainable_token_indices": [9, 3]}),
        ("gpt2", ALL),
        ("gpt2", ALL | {"use_dora": True}),
        ("bigcode", ALL | {"fan_in_fan_out": True}),
        ("neox", {"target_modules": ["dense", "lm_head"]}),
        ("bert", {"target_modules": ["query", "dense"], "bias": "all"}),
        ("t5", ALL),
        ("vit", ALL | {"modules_to_save": ["classifier"]}),
        ("vit", {"target_modules": ["projection"], "use_dora": True}),
        ("llava", ALL),
    ],
)
def test_a_merge_is_pefts(kind, settings):
    model = trained(save_base(kind).from_pretrained("base"), **settings)
    merged = merged_like(model)
    torch.testing.assert_close(merged.state_dict(), model.merge_and_unload().state_dict())
    assert config() == json.loads(Path("base/config.json").read_text())


@pytest.mark.parametrize("vocabulary", [40, 44])
@pytest.mark.parametrize(
    ("kind", "settings", "stays_tied"),
    [
        ("tied", Q, True),
        ("tied", {"target_modules": ["embed_tokens"]}, False),
        ("tied", {"target_modules": ["lm_head"]}, False),
        ("tied", {"target_modules": ["embed_tokens", "lm_head"]}, False),
        ("tied", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ("tied", Q | {"modules_to_save": ["embed_tokens"]}, False),
        ("tied", Q | {"modules_to_save": ["lm_head"]}, False),
        ("tied", Q | {"modules_to_save": ["embed_tokens", "lm_head"]}, False),
        ("tied", Q | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ("tied", Q | {"trainable_token_indices": [39, 3]}, True),
        ("tied", Q | {"trainable_token_indices": {"embed_tokens": [3], "lm_head": [5]}}, False),
        ("gpt2", {"target_modules": ["c_proj", "lm_head"]}, False),  # the flag ends up false
        ("gpt2", {"target_modules": ["wte"]}, False),
        ("bert", {"target_modules": ["word_embeddings"]}, False),
        ("roberta", {"target_modules": ["query"], "modules_to_save": ["lm_head"]}, False),
        ("t5", {"target_modules": ["q"]}, True),
    ],
)
def test_tied_embeddings(kind, settings, stays_tied, vocabulary):
    model = save_base(kind).from_pretrained("base")
    model.resize_token_embeddings(vocabulary, mean_resizing=False)
    merged = merged_like(trained(model, **settings))
    assert merged.config.vocab_size == vocabulary
    assert config()["tie_word_embeddings"] == stays_tied
    assert (merged.get_input_embeddings().weight is merged.get_output_embeddings().weight) == (
        stays_tied
    )


def test_a_nested_config_is_untied_and_resized():
    model = save_base("llava").from_pretrained("base")
    model.resize_token_embeddings(44, mean_resizing=False)
    merged = merged_like(trained(model, target_modules=["embed_tokens"]))
    assert not merged.config.tie_word_embeddings


@pytest.mark.parametrize("settings", [{"target_modules": ["lm_head"]}, Q | {"bias": "all"}])
def test_a_base_that_stores_both_tied_tensors(settings):
    model = save_base("tied").from_pretrained("base")
    Path("base/model.safetensors").unlink()
    torch.save(model.state_dict(), "base/pytorch_model.bin")
    model.resize_token_embeddings(44, mean_resizing=False)
    merged_like(trained(model, **settings))
    assert config()["tie_word_embeddings"] == ("bias" in settings)


@pytest.mark.parametrize("module", ["lm_head", "embed_tokens", "shared"])
def test_t5_cannot_be_untied(module):
    trained(save_base("t5").from_pretrained("base"), target_modules=[module])
    with pytest.raises(ckpt.UnimplementedError, match=r"sets 'shared\.weight' apart"):
        ckpt.convert("base", "merged/", lora="adapter")


@pytest.mark.parametrize(
    ("kind", "head", "task", "targets"),
    [
        ("tied", "SequenceClassification", "SEQ_CLS", ["embed_tokens"]),
        ("roberta", "SequenceClassification", "SEQ_CLS", ["query"]),
        ("bert", "TokenClassification", "TOKEN_CLS", ["query"]),
        ("bert", "TokenClassification", None, ["query"]),
    ],
)
def test_a_new_head(kind, head, task, targets):
    save_base(kind)
    model = getattr(transformers, f"AutoModelFor{head}").from_pretrained("base", num_labels=5)
    saved = None if task else ["classifier"]
    adapted = trained(model, task_type=task, target_modules=targets, modules_to_save=saved)
    assert type(merged_like(adapted)) is type(model)
    assert config()["tie_word_embeddings"]


@pytest.mark.parametrize(
    ("kind", "old_names", "settings"),
    [
        ("gpt2", [(r"^transformer\.", "")], {"target_modules": ["c_proj", "wte"]}),
        (
            "bert",
            [(r"Norm\.weight", "Norm.gamma"), (r"Norm\.bias", "Norm.beta")],
            {"target_modules": ["query"], "modules_to_save": ["LayerNorm"]},
        ),
    ],
)
def test_a_base_with_older_names(kind, old_names, settings):
    model_class, weights = save_base(kind), "base/model.safetensors"
    for rule in old_names:
        ckpt.convert(weights, weights, rename=[rule], overwrite=True)
    merged_like(trained(model_class.from_pretrained("base"), **settings))


def plain_model(layer, **settings):
    model = torch.nn.Sequential(layer)
    ckpt.save("base.safetensors", model.state_dict())
    return trained(model, target_modules=["0"], **settings)


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize(("axes", "kernel"), [(1, 3), (2, 1), (2, (3, 2)), (3, 2)])
def test_convolutions(axes, kernel, use_dora):
    layer = getattr(torch.nn, f"Conv{axes}d")(4, 6, kernel, stride=2)
    model = plain_model(copy.deepcopy(layer), use_dora=use_dora, lora_bias=not use_dora)
    ckpt.convert("base.safetensors", "merged.pt", lora="adapter")
    merged, inputs = torch.nn.Sequential(layer), torch.randn(2, 4, *[5] * axes)
    merged.load_state_dict(torch.load("merged.pt"))
    torch.testing.assert_close(merged(inputs), model(inputs))
    torch.testing.assert_close(merged.state_dict(), model.merge_and_unload().state_dict())


def test_a_grouped_convolution_has_no_merged_form():
    plain_model(torch.nn.Conv2d(4, 6, 3, groups=2))
    with pytest.raises(ckpt.UnimplementedError, match="mixes the groups"):
        ckpt.convert("base.safetensors", "merged.pt", lora="adapter")


def test_multihead_attention():
    model = plain_model(torch.nn.MultiheadAttention(8, 2))
    ckpt.convert("base.safetensors", "merged.pt", lora="adapter")
    torch.testing.assert_close(torch.load("merged.pt"), model.merge_and_unload().state_dict())


@pytest.mark.parametrize("kind", ["llama", "tied"])
@pytest.mark.parametrize("target", ["embed_tokens", "lm_head"])
def test_a_second_adapter_does_not_undo_the_first(kind, target):
    model_class = save_base(kind)
    for name in "first", "second":
        trained(model_class.from_pretrained("base"), target_modules=[target, "q_proj"])
        Path("adapter").rename(name)
    both = peft.PeftModel.from_pretrained(model_class.from_pretrained("base"), "first", "first")
    both.load_adapter("second", "second")
    both.base_model.set_adapter(["first", "second"])
    merged = model_class.from_pretrained(ckpt.convert("base", "merged/", lora=["first", "second"]))
    torch.testing.assert_close(outputs(merged), outputs(both.eval()), rtol=1e-4, atol=1e-4)

    trained(model_class.from_pretrained("base"), **Q, modules_to_save=[target])
    with pytest.raises(ckpt.InvalidArgumentError, match="an earlier adapter has changed"):
        ckpt.convert("base", "lost/", lora=["first", "adapter"])


def test_a_head_of_one_output_replaces_a_classifier():
    model_class = transformers.BertForSequenceClassification
    settings = transformers.BertConfig(**TEXT, problem_type="single_label_classification")
    model_class(settings).save_pretrained("base")
    new = {"config": transformers.BertConfig(**TEXT, num_labels=1), "ignore_mismatched_sizes": True}
    merged_like(trained(model_class.from_pretrained("base", **new), task_type="SEQ_CLS"))
