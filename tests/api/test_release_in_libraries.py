"""From a step to a release, which the real library loads and runs."""

import copy

import pytest

import ckpt
from ckpt.api.opening import opened
from ckpt.converting.release import fit_to

pytestmark = pytest.mark.heavy

SIZES = {"vocab_size": 20, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SIZES | {"intermediate_size": 8, "num_key_value_heads": 2}
VISION = SIZES | {"intermediate_size": 8, "image_size": 4, "patch_size": 2}
MODELS = {
    "GPT2LMHeadModel": SIZES,
    "BertForMaskedLM": TEXT,
    "T5ForConditionalGeneration": SIZES | {"d_ff": 8, "d_kv": 4, "num_decoder_layers": 1},
    "MixtralForCausalLM": TEXT,
    "Qwen3MoeForCausalLM": TEXT | {"num_experts": 8, "moe_intermediate_size": 8},
    "ViTForImageClassification": VISION,
    "LlavaForConditionalGeneration": {
        "text_config": TEXT | {"model_type": "llama"},
        "vision_config": VISION | {"model_type": "clip_vision_model"},
    },
}


@pytest.fixture(autouse=True)
def _offline(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def build(torch):
    transformers = pytest.importorskip("transformers")

    def build(name, **settings):
        kind = getattr(transformers, name)
        return kind(kind.config_class(**copy.deepcopy(MODELS.get(name, TEXT) | settings))).eval()

    return build


@pytest.fixture
def train(torch):
    def train(model):
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter) if parameter.requires_grad else None
        optimizer.step()
        return optimizer

    return train


def assert_same_outputs(model, loaded):
    import torch

    inputs = {"input_ids": torch.tensor([[1, 2, 3]])}
    if model.main_input_name == "pixel_values":
        inputs = {"pixel_values": torch.randn(1, 3, 4, 4)}
    elif model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    torch.testing.assert_close(loaded.eval()(**inputs)[0], model.eval()(**inputs)[0])


def assert_released(model):
    import torch

    loaded, report = type(model).from_pretrained("release", output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert_same_outputs(model, loaded)


@pytest.mark.parametrize("name", MODELS)
def test_the_step_of_a_manager(build, train, name):
    (model := build(name)).save_pretrained("base")
    with ckpt.CheckpointManager("run") as manager:
        manager.save(1, {"model": model, "optimizer": train(model)})
    ckpt.convert("run", "release/", subtree="model", like="base")
    assert_released(model)


@pytest.mark.filterwarnings("ignore:.*(distributed is disabled|TypedStorage|torch.jit)")
@pytest.mark.parametrize("writer", ["torch", "dcp", "safetensors"])
def test_the_steps_of_other_writers(torch, build, train, writer):
    from safetensors.torch import save_model
    from torch.distributed import checkpoint
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = build("GPT2LMHeadModel")
    model.transformer.save_pretrained("base")  # as the published folder, without the prefix
    optimizer, wrapped = train(model), copy.deepcopy(model)
    wrapped.transformer.h[0] = checkpoint_wrapper(wrapped.transformer.h[0])
    task = torch.nn.ModuleDict({"model": torch.nn.DataParallel(wrapped)})
    weights = dict(task.named_parameters(remove_duplicate=False))
    state = {"state_dict": weights, "optimizer_states": [optimizer.state_dict()], "epoch": 1}
    if writer == "torch":
        torch.save(state, step := "step.ckpt")
    elif writer == "dcp":
        checkpoint.save(state, checkpoint_id=(step := "step"), no_dist=True)
    else:
        save_model(model, step := "step.safetensors")
    ckpt.convert(step, "release/", like="base")
    assert_released(model)


def test_the_release_has_the_dtype_of_the_base(torch, build, train):
    model = build("LlamaForCausalLM")
    copy.deepcopy(model).bfloat16().save_pretrained("base")
    ckpt.save("step", {"model": model, "optimizer": train(model)})
    ckpt.convert("step", "release/", subtree="model", like="base")
    loaded = type(model).from_pretrained("release", dtype="auto")
    torch.testing.assert_close(loaded.state_dict(), model.bfloat16().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("base", "trained", "settings"),
    [
        ("BertForMaskedLM", "BertForSequenceClassification", {}),
        ("GPT2LMHeadModel", "GPT2LMHeadModel", {"vocab_size": 24}),
        ("GPT2LMHeadModel", "GPT2LMHeadModel", {"tie_word_embeddings": False}),
        ("GraniteMoeForCausalLM", "GraniteMoeForCausalLM", {}),
    ],
)
def test_the_advice_of_a_refusal_works(tmp_path, build, train, base, trained, settings):
    build(base).save_pretrained("base")
    model = build(trained, **settings)
    ckpt.save("step", {"model": model, "optimizer": train(model)})
    with pytest.raises(ckpt.FailedPreconditionError, match="save_original_format=False"):
        ckpt.convert("step", "release/", subtree="model", like="base")
    assert not (tmp_path / "release").exists()
    build(trained, **settings).save_pretrained("untrained", save_original_format=False)
    ckpt.convert("step", "release/", subtree="model", like="untrained")
    assert_released(model)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "settings",
    [
        {"use_dora": True, "bias": "all"},
        {"target_modules": ["embed_tokens", "q_proj"], "modules_to_save": ["norm"]},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"trainable_token_indices": [1, 2]},
    ],
)
def test_an_adapter(build, train, settings):
    peft = pytest.importorskip("peft")
    base = build("LlamaForCausalLM", attention_bias=True)
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**settings), "mine")
    model.save_pretrained("adapters", save_embedding_layers="modules_to_save" in settings)
    ckpt.save("step", {"model": model, "optimizer": train(model)})
    base.save_pretrained("base")
    with pytest.raises(ckpt.FailedPreconditionError, match="--lora"):
        ckpt.convert("step", "release/", subtree="model", like="base")
    ckpt.convert("step", "release/", subtree="model", like="adapters/mine")
    assert_same_outputs(model, peft.PeftModel.from_pretrained(base, "release"))


def test_a_diffusers_model(torch, train):
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.AutoencoderKL(block_out_channels=[8], norm_num_groups=2)
    model.save_pretrained("base")
    ckpt.save("step", {"vae": model, "optimizer": train(model)})
    ckpt.convert("step", "release/", like="base")
    loaded, image = type(model).from_pretrained("release"), torch.randn(1, 3, 4, 4)
    torch.testing.assert_close(loaded(image).sample, model(image).sample)


def test_the_modules_of_a_sentence_transformer(torch, build, train):
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer.modules import Dense
    from transformers import BertTokenizer

    build("BertModel").save_pretrained("bert")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "word"]
    BertTokenizer(vocab={word: at for at, word in enumerate(words)}).save_pretrained("bert")
    model = library.SentenceTransformer("bert", device="cpu")
    model.extend([Dense(16, 16), Dense(16, 16)])
    model.save("base", create_model_card=False)
    model.save("release", create_model_card=False)
    ckpt.save("step", {"model": model, "optimizer": train(model)})
    for component, folder in ("0", "."), ("2", "2_Dense"), ("3", "3_Dense"):
        name = f"{folder}/model.safetensors"
        with opened("step") as step, opened(f"base/{name}") as like:
            fitted = fit_to(step, like, {}, partial=True, component=component)
            ckpt.save(f"release/{name}", ckpt.Checkpoint(fitted.source), overwrite=True)
    loaded = library.SentenceTransformer("release", device="cpu")
    torch.testing.assert_close(loaded.encode("word"), model.encode("word"))
