"""Fitting a step to a model's folder, on arrays that are named as the libraries name them."""

import ml_dtypes
import numpy as np
import pytest

import ckpt
from ckpt.api.checkpoint import as_source
from ckpt.converting.release import UNUSED, fit_to, matches

MODEL, LORA = {"model_type": "any"}, {"peft_type": "LORA"}
RANDOM = np.random.default_rng(0)
BODY = ["h.0.attn.weight", "h.0.mlp.weight", "ln.0.weight"]


def weight(*shape, dtype="f4"):
    return RANDOM.normal(size=shape or (2, 3)).astype(dtype)


def weights(*keys, under=""):
    return {under + key: weight() for key in keys}


def fit(step, like, config=MODEL, **options):
    return fit_to(as_source(step), as_source(like), config, **options)


def arrays(fitted):
    keys = list(fitted.source.infos())
    return dict(zip(keys, fitted.source.load(keys), strict=True))


def refusal(*args, **options):
    with pytest.raises(ckpt.FailedPreconditionError) as caught:
        fit(*args, **options)
    return str(caught.value)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("module._orig_mod.h.{}.weight", "h.{}.weight"),
        ("h.{}._fsdp_wrapped_module._checkpoint_wrapped_module.weight", "h.{}.weight"),
        ("state_dict/net.transformer.h.{}.weight", "h.{}.weight"),
        ("h.{}.weight", "bert.h.{}.weight"),
        ("encoder.h.{}.weight", "bert.h.{}.weight"),
        ("h.{}.LayerNorm.bias", "h.{}.LayerNorm.beta"),
        ("h.{}.parametrizations.weight.original1", "h.{}.weight_v"),
        ("model.language_model.h.{}.weight", "language_model.model.h.{}.weight"),
    ],
)
def test_names_are_bridged(ours, theirs):
    step = weights(*map(ours.format, range(3)))
    fitted = fit(step, weights(*map(theirs.format, range(3))))
    assert fitted.origins == {theirs.format(n): ours.format(n) for n in range(3)}
    np.testing.assert_equal(arrays(fitted), {new: step[old] for new, old in fitted.origins.items()})


def test_a_head_is_found_beside_its_base_model():
    step = weights(*BODY, under="transformer.") | weights("score.weight")
    assert fit(step, weights(*BODY, "score.weight")).origins["score.weight"] == "score.weight"


def test_one_tensor_does_not_serve_both_the_base_model_and_the_head():
    like = weights(*BODY, under="bert.") | weights(BODY[0])
    assert f"missing: '{BODY[0]}'" in refusal(weights(*BODY), like)


def test_towers_are_not_confused():
    like = weights(*BODY, under="text_model.") | weights(*BODY, under="vision_model.")
    assert "missing: 'vision_model.h.0" in refusal(weights(*BODY, under="text_model."), like)


def test_training_state_is_left_out_and_other_weights_are_refused():
    optimizer = {"state": {0: {"exp_avg": weight()}}, "param_groups": [{"lr": 0.1}]}
    step = {"model": weights(*BODY), "optimizer": optimizer, "epoch": 3, "rng": np.ones(9, "u1")}
    fitted = fit(step | {"best": weight(1)}, weights(*BODY))
    assert fitted.dropped["optimizer/state/0/exp_avg"] == "optimizer state"
    assert fitted.dropped["rng"] == fitted.dropped["best"] == "training state"
    assert not fitted.source.about.tree.root("")
    error = refusal(step | {"probe": weights("weight")}, weights(*BODY))
    assert "not in the target: 'probe/weight'" in error
    assert "--subtree" in error


@pytest.mark.parametrize("partial", [False, True])
def test_two_models_are_refused_unless_they_are_equal(partial):
    student, like = weights(*BODY), weights(*BODY)
    copy = {key: array.copy() for key, array in student.items()}
    assert len(fit({"student": student, "teacher": copy}, like, partial=partial).dropped) == 3
    copy[BODY[-1]] += 1
    assert "--subtree" in refusal({"student": student, "teacher": copy}, like, partial=partial)


def test_the_head_of_a_second_model_is_not_taken_for_an_untied_one():
    step = {name: weights(*BODY, "wte.weight") for name in ("ema", "model")}
    for model in step.values():
        model["lm_head.weight"] = model["wte.weight"]
    assert "more than one model" in refusal(step, weights(*BODY, "wte.weight"))


def test_floats_get_the_dtypes_of_the_folder():
    like = {"a.weight": weight(dtype="f2"), "b.weight": weight(dtype="f8")}
    for kept, dtypes in ((), ["f2", "f8"]), (like, ["f4", "f4"]), ([*like][:1], ["f4", "f8"]):
        fitted = fit(weights(*like), like, keep_dtypes=kept)
        assert [array.dtype for array in arrays(fitted).values()] == dtypes


def test_a_head_is_dropped_only_if_it_equals_the_embedding():
    like, step = weights(*BODY, "wte.weight"), weights(*BODY, "wte.weight")
    step["lm_head.weight"] = step["wte.weight"].copy()
    assert fit(step, like).dropped == {"lm_head.weight": "tied to 'wte.weight'"}
    step["lm_head.weight"][-1, -1] += 1
    assert "tie_word_embeddings=False" in refusal(step, like)


def test_a_folder_that_stores_both_tied_weights():
    like, untied = weights(*BODY, "wte.weight"), MODEL | {"tie_word_embeddings": False}
    like["lm_head.weight"] = like["wte.weight"].copy()
    headless, apart = weights(*BODY, "wte.weight"), weights(*like)
    assert fit(headless, like).origins["lm_head.weight"] == "wte.weight"
    assert "missing: 'lm_head.weight'" in refusal(headless, like, untied)
    assert "tie_word_embeddings=False" in refusal(apart, like)
    assert fit(apart, like, untied).origins["lm_head.weight"] == "lm_head.weight"


def test_a_step_that_has_tied_weights_under_the_name_of_the_head():
    step, like = weights(*BODY, "lm_head.weight"), weights(*BODY, "wte.weight")
    assert fit(step, like).origins["wte.weight"] == "lm_head.weight"
    assert "missing" in refusal(step, like, MODEL | {"tie_word_embeddings": False})


def test_only_constants_come_from_the_folder():
    like = weights(*BODY) | {"e.position_ids": np.arange(4), "h.0.attn.bias": weight(1, 1, 2, 2)}
    fitted = fit(weights(*BODY) | {"rope.inv_freq": weight(4)}, like)
    assert (list(fitted.origins), list(fitted.dropped)) == (BODY, ["rope.inv_freq"])
    np.testing.assert_equal(arrays(fitted)["h.0.attn.bias"], like["h.0.attn.bias"])
    for key in "bn.running_mean", "h.1.attn.bias":
        assert f"missing: {key!r}" in refusal(weights(*BODY), like | {key: weight(2)})
        assert f"not in the target: {key!r}" in refusal(weights(*BODY, key), like)


def test_a_pooler_may_be_absent_only_where_the_class_has_none():
    like = weights(*BODY, "pooler.dense.weight", under="bert.")
    fitted = fit(weights(*BODY), like, MODEL | {"architectures": ["BertForMaskedLM"]})
    assert len(arrays(fitted)) == len(BODY)
    classifier = MODEL | {"architectures": ["BertForSequenceClassification"]}
    assert "missing: 'bert.pooler" in refusal(weights(*BODY), like, classifier)


def test_a_weight_that_published_folders_lack_is_kept():
    step = weights(*BODY, "masked_spec_embed", under="net.")
    config = MODEL | {"architectures": ["Wav2Vec2ForCTC"]}
    fitted = fit(step, weights(*BODY, under="wav2vec2."), config)
    assert fitted.origins["wav2vec2.masked_spec_embed"] == "net.masked_spec_embed"


def test_a_quantized_folder_needs_codes_and_scales():
    like = {"a.weight": weight(dtype=ml_dtypes.float8_e4m3fn), "a.weight_scale": weight(2, 1)}
    np.testing.assert_equal(arrays(fit(like, like)), like)
    for step in weights("a.weight"), like | weights("a.weight"):
        assert "quantized" in refusal(step, like)


def test_stacked_experts_are_taken_apart():
    names = [f"h.block_sparse_moe.experts.{n}.w{m}.weight" for n in range(2) for m in (1, 3)]
    stack = weight(2, 4, 3)
    fitted = fit({"h.mlp.experts.gate_up_proj": stack}, weights(*names))
    np.testing.assert_equal(arrays(fitted), dict(zip(names, stack.reshape(4, 2, 3), strict=True)))
    assert set(fitted.origins.values()) == {"h.mlp.experts.gate_up_proj"}


def test_components_are_fitted_one_at_a_time():
    dense = weights("linear.weight")
    step = weights(*BODY, under="0.auto_model.") | weights("2.linear.weight", "3.linear.weight")
    fitted = fit(step, dense, {}, partial=True, component="3")
    assert fitted.origins == {"linear.weight": "3.linear.weight"}
    assert fitted.dropped == dict.fromkeys(step.keys() - {"3.linear.weight"}, UNUSED)
    assert "more than one model" in refusal(step, dense, {}, partial=True)
    body = as_source(weights(*BODY, under="0.auto_model."))
    assert [matches(body, as_source(like), {}) for like in (weights(*BODY), dense)] == [3, 0]


def test_adapters():
    under = "base_model.model."
    like = weights("q.lora_A.weight", "v.lora_A.weight", under=under)
    trained = weights("q.lora_A.one.weight", "v.lora_A.one.weight", under=under)
    base = weights("q.base_layer.weight", "v.base_layer.weight", "head.weight", under=under)
    assert fit(trained | base, like, LORA).dropped.keys() == base.keys()
    for key in "k.lora_A.one.weight", "head.modules_to_save.one.weight":
        assert key in refusal(trained | base | weights(key, under=under), like, LORA)
    assert "head.weight" in refusal(trained | weights("head.weight", under=under), like, LORA)
    mixed = weights("q.lora_A.one.weight", "v.lora_A.two.weight", under=under)
    assert "adapters 'one', 'two'" in refusal(mixed, like, LORA)
    assert "--lora" in refusal(trained | base, weights("q.weight", "v.weight", "head.weight"))
    assert "P_TUNING" in refusal(base, weights("prompt_embeddings"), {"peft_type": "P_TUNING"})
