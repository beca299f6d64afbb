"""Merging adapters without the frameworks: the arithmetic, partial reads, and what is refused."""

import json
import warnings
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import ckpt
from ckpt.api.checkpoint import as_source
from ckpt.core.computing import engine
from ckpt.edits.lora.merge import with_lora

SETTINGS = {"peft_type": "LORA", "r": 2, "lora_alpha": 3}
CAUSAL = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 6}


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, "f4")


def layer(name, outputs, inputs):
    return {f"{name}.lora_A.weight": noise(2, inputs), f"{name}.lora_B.weight": noise(outputs, 2)}


def embedding(name, rows, width):
    return {f"{name}.lora_embedding_A": noise(2, rows), f"{name}.lora_embedding_B": noise(width, 2)}


def merge(base, adapter, config=None, **settings):
    adapter = {f"base_model.model.{key}": value for key, value in adapter.items()}
    return with_lora(as_source(base), as_source(adapter), SETTINGS | settings, config or {})


def values(merged, key):
    return merged.source.load([key])[0]


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("kind", ["linear", "transposed", "convolution"])
def test_any_region_and_any_chunks(kind, use_dora, monkeypatch):
    monkeypatch.setattr(engine, "BLOCK_ELEMENTS", 500)
    monkeypatch.setattr(engine, "_CHUNK_BYTES", 400)
    inputs, kernel = ((15, 10), (1,)) if kind == "convolution" else ((150,), ())
    weight, a, b = noise(21, *inputs), noise(2, *inputs), noise(21, 2, *kernel)
    adapter = {"x.lora_A.weight": a, "x.lora_B.weight": b}
    wanted = weight.reshape(21, -1) + 1.5 * b.reshape(21, 2).astype("f8") @ a.reshape(2, -1)
    if use_dora:
        adapter["x.lora_magnitude_vector"] = noise(21).reshape((1, 21, 1) if kernel else -1)
        wanted *= (noise(21) / np.linalg.norm(wanted, axis=1))[:, None]
    wanted = wanted.reshape(weight.shape)
    if kind == "transposed":
        weight, wanted = weight.T.copy(), wanted.T
    source = merge({"x.weight": weight}, adapter, use_dora=use_dora).source
    merged = ckpt.Checkpoint(source)
    for index in np.s_[:], np.s_[3:19:5, 2:], np.s_[20, ..., 7], np.s_[::-2], np.s_[4:4]:
        np.testing.assert_allclose(merged.read("x.weight", index), wanted[index], atol=1e-5)
    for size in 7, 1000:
        chunks = [chunk.ravel() for _, chunk in source.chunks("x.weight", size)]
        np.testing.assert_allclose(np.concatenate(chunks), wanted.ravel(), atol=1e-5)


def test_trained_tokens_in_a_region():
    adapter = {"e.token_adapter.trainable_tokens_delta": noise(2, 4)}
    merged = merge({"e.weight": noise(6, 4)}, adapter, trainable_token_indices=[5, 2]).source
    wanted = noise(6, 4)
    wanted[[5, 2]] = noise(2, 4)
    part = np.s_[1::2, 1:3]
    np.testing.assert_array_equal(ckpt.Checkpoint(merged).read("e.weight", part), wanted[part])


def test_the_sum_is_rounded_once():
    # Rounded first, the update would be half a step, and the sum would stay at the even 1.
    update = np.full((1, 1), 2**-8 + 2**-20, "f4")
    adapter = {"x.lora_A.weight": np.ones((1, 2), "f4"), "x.lora_B.weight": update}
    merged = merge({"x.weight": np.ones((1, 2), ml_dtypes.bfloat16)}, adapter, r=1, lora_alpha=1)
    assert values(merged, "x.weight").dtype == ml_dtypes.bfloat16
    assert values(merged, "x.weight").tolist() == [[1 + 2**-7] * 2]


def test_saved_modules_take_the_dtype_of_the_base():
    base = {"x.weight": noise(3, 4).astype("f2"), "n.weight": np.ones(3, "f2")}
    merged = merge(base, {"n.weight": noise(3), "score.weight": noise(1, 3)}, modules_to_save=["n"])
    assert merged.changed == {"n.weight", "score.weight"}
    assert {info.dtype.name for info in merged.source.infos().values()} == {"float16"}
    assert merged.config == {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}


def test_an_overflow_is_an_error():
    merged = merge({"x.weight": np.ones((3, 4), "f2")}, layer("x", 3, 4), lora_alpha=1e9)
    with pytest.raises(ckpt.OutOfRangeError, match="float16 cannot hold"):
        values(merged, "x.weight")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
        ({"init_lora_weights": "olora"}, "olora"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"target_parameters": ["w"]}, "target_parameters"),
        ({"of_the_future": 1}, "of_the_future"),
        ({"lora_alpha": "8"}, "lora_alpha .* not a number"),
        ({"rank_pattern": {"(": 2}}, "in rank_pattern"),
        ({"modules_to_save": "x"}, "not a list"),
        ({"r": 3}, r"need floats of \(3, 4\)"),
        ({"r": 0}, "cannot merge"),
        ({"target_modules": ["y"]}, "cannot merge"),
        ({"use_dora": True}, "cannot merge"),
    ],
)
def test_settings_that_are_refused(settings, words):
    base = {"x.weight": noise(3, 4)}
    assert merge(base, layer("x", 3, 4), of_the_future=None).changed == {"x.weight"}
    with pytest.raises(ckpt.Error, match=words):
        merge(base, layer("x", 3, 4), **settings)


@pytest.mark.parametrize(
    ("adapter", "words"),
    [
        ({}, "has no tensors"),
        ({"x.lora_A.weight": noise(2, 4)}, "cannot merge .*x.lora_A"),
        ({"x.lora_E": noise(2)}, "cannot merge .*x.lora_E"),
        (layer("x", 3, 4) | {"x.lora_magnitude_vector": noise(3)}, "cannot merge .*magnitude"),
        (layer("x", 3, 4) | {"x.lora_B.bias": noise(3)}, "changes 'x.bias'"),
        (layer("x", 3, 4) | {"x.lora_A.weight": noise(0)}, "need floats"),
        (layer("x", 5, 4), "need floats"),
        (layer("y", 3, 4), "changes 'y.weight'"),
        (layer("fc.q", 3, 4), "may mean 'one.fc.q.weight', 'two.fc.q.weight'"),
        (layer("one.fc.q", 3, 4) | layer("model.one.fc.q", 3, 4), "may mean 'one.fc.q.weight'"),
        (layer("codes", 3, 4), "dequantize"),
        ({"stray": noise(2)}, "changes 'stray'"),
        ({"one.renamed.norm.weight": noise(2)}, "changes 'one.renamed.norm.weight'"),
        ({"x.base_layer.weight": noise(5, 4)}, r"is \(3, 4\), but \(5, 4\)"),
        ({"x.token_adapter.trainable_tokens_delta": noise(1, 4)}, "among the 3 rows"),
    ],
)
def test_tensors_that_are_refused(adapter, words):
    base = {f"{name}.weight": noise(3, 4) for name in ("x", "one.fc.q", "two.fc.q")}
    base["codes.weight"] = np.ones((3, 4), "i1")
    with pytest.raises(ckpt.Error, match=words):
        merge(base, adapter, modules_to_save=["norm"], trainable_token_indices=[3])


def test_a_quantized_base_is_refused():
    base = {"x.weight": noise(3, 4), "y.weight": np.ones((3, 4), "i1"), "y.weight_scale": noise(3)}
    with pytest.raises(ckpt.InvalidArgumentError, match="--dequantize"):
        merge(base, layer("x", 3, 4))


def test_a_square_layer_follows_the_flag_unless_that_is_shown_wrong():
    base, square = {"x.weight": np.zeros((3, 3), "f4"), "y.weight": noise(3, 4)}, layer("x", 3, 3)
    update = 1.5 * noise(3, 2) @ noise(2, 3)
    for config, wanted in ({}, update.T), ({"model_type": "llama"}, update):
        merged = merge(base, square, config, fan_in_fan_out=True)
        np.testing.assert_allclose(values(merged, "x.weight"), wanted, atol=1e-6)
    with pytest.raises(ckpt.UnimplementedError, match=r"whether the square 'x.weight'"):
        merge(base, square | layer("y", 3, 4), fan_in_fan_out=True)


def test_an_embedding_is_untied_only_from_an_output_layer_of_known_name():
    base, adapter = {"embed_tokens.weight": noise(6, 4)}, embedding("model.embed_tokens", 6, 4)
    merged = merge(base, adapter, CAUSAL)
    assert merged.config == {"tie_word_embeddings": False}
    np.testing.assert_array_equal(values(merged, "lm_head.weight"), noise(6, 4))
    with pytest.raises(ckpt.UnimplementedError, match="apart from the layers"):
        merge(base, adapter, CAUSAL | {"auto_map": {}})


def test_another_tie_is_not_broken():
    weight = noise(3, 4)
    with pytest.raises(ckpt.UnimplementedError, match=r"sets 'x\.weight' apart"):
        merge({"x.weight": weight, "y.weight": weight}, layer("y", 3, 4))


def test_a_vocabulary_is_resized_everywhere_or_not_at_all():
    base = {"embed_tokens.weight": noise(6, 4), "lm_head.weight": -noise(6, 4)}
    with pytest.raises(ckpt.InvalidArgumentError, match=r"but lacks 'lm_head.weight'"):
        merge(base, {"embed_tokens.weight": noise(7, 4)}, CAUSAL)


def test_convert_writes_the_weights_and_the_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ckpt.save("base/model.safetensors", {"model.embed_tokens.weight": noise(6, 4)})
    ckpt.save("adapter/adapter_model.safetensors", layer("base_model.model.lm_head", 6, 4))
    Path("base/config.json").write_text(json.dumps(CAUSAL))
    Path("adapter/adapter_config.json").write_text(json.dumps(SETTINGS))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        merged = ckpt.load(ckpt.convert("base", "merged/", lora="adapter"))
    wanted = noise(6, 4) + 1.5 * noise(6, 2) @ noise(2, 4)
    np.testing.assert_allclose(merged["lm_head.weight"], wanted, atol=1e-6)
    np.testing.assert_array_equal(merged["model.embed_tokens.weight"], noise(6, 4))
    assert json.loads(Path("merged/config.json").read_text())["tie_word_embeddings"] is False
