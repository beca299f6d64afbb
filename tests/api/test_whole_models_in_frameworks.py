"""The folders that `convert` writes, loaded by the libraries that they are for."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest

import ckpt

pytestmark = pytest.mark.heavy


def test_tensorflow_serves_an_edited_keras_export(tf, tmp_path):
    import keras

    layers = [keras.layers.Dense(3, name="hidden"), keras.layers.Dense(2, name="head")]
    model, x = keras.Sequential([keras.Input((4,)), *layers], name="net"), np.ones((1, 4), "f4")
    for name in "export", "again":
        model.export(str(tmp_path / name), verbose=False)
    assert ckpt.diff(tmp_path / "export", tmp_path / "again").equal

    with ckpt.open(tmp_path / "export") as stored:
        edited = stored.replace({"net/head/kernel": lambda w: 2 * w, "net/head/bias": [1, -1]})
        out = ckpt.convert(edited, f"{tmp_path}/edited/")
    (served,) = tf.saved_model.load(out).signatures["serving_default"](tf.constant(x)).values()
    np.testing.assert_allclose(served, 2 * model(x) + [1, -1], atol=1e-5)
    assert ckpt.verify(out).ok
    changed = ckpt.diff(tmp_path / "export", out).real_names.values()
    assert sorted(changed) == ["net/head/bias", "net/head/kernel"]


def test_assets_tables_and_open_shapes_survive_an_edit(tf, tmp_path):
    (words := tmp_path / "words.txt").write_text("a\nb\n")
    module = tf.Module()
    module.words = tf.lookup.StaticHashTable(
        tf.lookup.TextFileInitializer(str(words), tf.string, -2, tf.int64, -1), -1
    )
    module.offsets = tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, 0.0)
    module.offsets.insert(["b"], [0.5])
    module.rows = tf.Variable([1.0], shape=[None], name="scores")
    module.score = tf.function(
        lambda word: tf.gather(module.rows, module.words[word]) + module.offsets.lookup(word),
        input_signature=[tf.TensorSpec([], tf.string)],
    )
    tf.saved_model.save(module, str(tmp_path / "in"))
    words.unlink()
    ckpt.save(tmp_path / "new.npz", {"scores": np.float32([3, 4])})
    out = ckpt.convert(tmp_path / "in", f"{tmp_path}/out/", overlay=tmp_path / "new.npz")
    assert tf.saved_model.load(out).score("b") == 4.5
    assert ckpt.verify(out).ok


def test_a_session_serves_an_edited_tensorflow_1_model(tf, tmp_path):
    v1 = tf.compat.v1
    with v1.Session(graph=tf.Graph()) as session:
        w = v1.get_variable("w", [4], partitioner=v1.fixed_size_partitioner(2))
        total = tf.reduce_sum(w) + v1.get_variable("b", [], use_resource=False)
        session.run(v1.global_variables_initializer())
        builder = v1.saved_model.Builder(str(tmp_path / "in"))
        builder.add_meta_graph_and_variables(session, ["serve"])
        builder.save()
    with ckpt.open(tmp_path / "in") as stored:
        out = ckpt.convert(stored.replace({"w": [1, 2, 3, 4], "b": 5}), f"{tmp_path}/out/")
        with pytest.raises(ckpt.InvalidArgumentError, match=r"where the graph has \(4,\)"):
            ckpt.convert(stored.take("w", [0, 1]), f"{tmp_path}/short/")
    assert ckpt.verify(out).ok
    with v1.Session(graph=tf.Graph()) as session:
        v1.saved_model.load(session, ["serve"], out)
        assert session.run(total.name) == 15


def test_from_pretrained_loads_a_cast_and_resharded_folder(torch, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=16, n_positions=4, n_embd=8, n_layer=1, n_head=1)
    model = transformers.GPT2LMHeadModel(config)
    model.save_pretrained(tmp_path / "in")
    tokenizer = transformers.GPT2Tokenizer(vocab={"a": 0, "b": 1, "ab": 2}, merges=[("a", "b")])
    tokenizer.save_pretrained(tmp_path / "in")

    out = ckpt.convert(tmp_path / "in", f"{tmp_path}/out/", cast="bfloat16", max_shard_size=1000)
    assert len(list((tmp_path / "out").glob("model-*.safetensors"))) > 1
    loaded = transformers.AutoModelForCausalLM.from_pretrained(out, dtype="auto")
    assert loaded.dtype == loaded.config.dtype == torch.bfloat16
    torch.testing.assert_close(loaded.state_dict(), model.bfloat16().state_dict(), rtol=0, atol=0)
    assert transformers.AutoTokenizer.from_pretrained(out)("aba").input_ids == [2, 0]


@pytest.fixture
def offline(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.chdir(tmp_path)


def tiny_llama(torch, seed=0):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(seed)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))


def assert_same_weights(torch, ours, theirs):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


def test_transformers_loads_each_variant_after_edits_in_place(torch, offline):
    model, half, x = tiny_llama(torch), tiny_llama(torch, 1).half(), torch.tensor([[1, 2, 3]])
    model.save_pretrained("m")
    half.save_pretrained("variant", variant="fp16", max_shard_size="2KB")
    for file in Path("variant").glob("model*"):
        file.rename(Path("m", file.name))
    with ckpt.open("m/model.safetensors.index.fp16.json") as variant:
        ckpt.convert(variant.replace({"lm_head.weight": lambda w: 2 * w}), "m/", overwrite=True)
    ckpt.convert("m", "m/", cast="bfloat16", overwrite=True)
    assert_same_weights(torch, model.from_pretrained("m", dtype="auto"), model.bfloat16())
    edited = model.from_pretrained("m", variant="fp16", dtype=torch.float16)
    torch.testing.assert_close(edited(x).logits, 2 * half(x).logits, atol=2e-3, rtol=0)


def test_a_trainer_resumes_from_a_copy_of_its_step_and_loads_the_mean(torch, offline):
    transformers = pytest.importorskip("transformers")
    data = [{"input_ids": [n, 2, 3], "labels": [n, 2, 3]} for n in range(8)]

    def train(folder, **how):
        settings = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2}
        arguments = transformers.TrainingArguments(folder, use_cpu=True, report_to=[], **settings)
        trainer = transformers.Trainer(tiny_llama(torch), arguments, train_dataset=data)
        trainer.train(**how)
        return trainer.model

    model = train("run")
    report = ckpt.verify("run")
    assert report.ok and {"model", "optimizer", "scheduler", "rng_state"} <= set(report.parts)
    assert ckpt.diff("run/checkpoint-2", ckpt.convert("run/checkpoint-2", "copy/")).equal
    assert_same_weights(torch, train("again", resume_from_checkpoint="copy"), model)
    mean = model.from_pretrained(ckpt.average("run", "mean/", last=2, strip_optimizer=True))
    earlier = model.from_pretrained("run/checkpoint-2")
    torch.testing.assert_close(
        mean.lm_head.weight, (earlier.lm_head.weight + model.lm_head.weight) / 2
    )


def test_accelerate_loads_a_cast_step_of_two_models(torch, offline):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    models = [torch.nn.Linear(4, 4), torch.nn.Linear(4, 2)]
    accelerator.prepare(*models, torch.optim.Adam(models[0].parameters()))
    accelerator.save_state("step")
    wanted = [model.weight.detach().half().float() for model in models]
    assert ckpt.verify("step").ok
    accelerator.load_state(ckpt.convert("step", "half/", cast="float16"))
    torch.testing.assert_close([model.weight for model in models], wanted, rtol=0, atol=0)


def tiny_pipeline(torch, seed=0):
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(seed)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    small = {"block_out_channels": [8], "norm_num_groups": 2}
    unet = diffusers.UNet2DModel(sample_size=4, layers_per_block=1, **blocks, **small)
    return diffusers.LDMPipeline(diffusers.VQModel(**small), unet, diffusers.DDIMScheduler())


def picture(torch, pipeline):
    pipeline.set_progress_bar_config(disable=True)
    return pipeline(generator=torch.manual_seed(0), num_inference_steps=2, output_type="np").images


@pytest.mark.parametrize("dst", ["out/", "p/"])
def test_diffusers_draws_the_same_from_a_cast_pipeline(torch, offline, dst):
    pipeline = tiny_pipeline(torch)
    tiny_pipeline(torch, 1).save_pretrained("p")
    pipeline.save_pretrained("p", max_shard_size="8KB")  # which leaves the older single files
    assert ckpt.verify("p").ok
    ckpt.convert("p", dst, cast="float16", overwrite=True)
    loaded = pipeline.from_pretrained(dst).to(torch.float32)
    for name in "unet", "vqvae":
        assert_same_weights(torch, getattr(loaded, name), getattr(pipeline, name).half().float())
    np.testing.assert_array_equal(picture(torch, loaded), picture(torch, pipeline))


def tiny_sentence_model(torch, seed=0):
    transformers = pytest.importorskip("transformers")
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer

    torch.manual_seed(seed)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(words), num_hidden_layers=1, **sizes)
    transformers.BertModel(config).save_pretrained(f"bert-{seed}")
    tokenizer = transformers.BertTokenizer(vocab={word: at for at, word in enumerate(words)})
    tokenizer.save_pretrained(f"bert-{seed}")
    modules = [Transformer(f"bert-{seed}"), Pooling(8), Dense(8, 4)]
    return library.SentenceTransformer(modules=modules, device="cpu")


def test_sentence_transformers_embeds_with_the_mean_of_two_models(torch, offline):
    a, b = (tiny_sentence_model(torch, seed) for seed in (0, 1))
    a.save("a", create_model_card=False)
    b.save("b", create_model_card=False)
    mean = type(a)(ckpt.average(["a", "b"], "mean/"), device="cpu")
    a.load_state_dict({key: (w + b.state_dict()[key]) / 2 for key, w in a.state_dict().items()})
    np.testing.assert_allclose(mean.encode(["a b"]), a.encode(["a b"]), atol=1e-6)
    half = type(a)(ckpt.convert("mean", "half/", cast="bfloat16"), device="cpu")
    assert {weight.dtype for weight in half.parameters()} == {torch.bfloat16}
    np.testing.assert_allclose(half.encode(["a b"]), a.encode(["a b"]), atol=0.03)


def test_a_step_of_a_sentence_model_becomes_a_release(torch, offline):
    tiny_sentence_model(torch).save("base", create_model_card=False)
    tuned = tiny_sentence_model(torch, 1)
    ckpt.save("step", {"model": tuned, "optimizer": torch.optim.Adam(tuned.parameters())})
    loaded = type(tuned)(ckpt.convert("step", "release/", like="base"), device="cpu")
    np.testing.assert_array_equal(loaded.encode(["a b"]), tuned.encode(["a b"]))


def test_a_sentence_models_adapter_is_released_and_merged_with_its_last_layer(torch, offline):
    peft = pytest.importorskip("peft")
    tiny_sentence_model(torch).save("base", create_model_card=False)
    model = type(tiny_sentence_model(torch))("base", device="cpu")
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["value"], init_lora_weights=False))
    model.save("template", create_model_card=False)
    for weight in filter(lambda each: each.requires_grad, model.parameters()):
        weight.data += torch.randn_like(weight)
    ckpt.convert(ckpt.save("step", {"model": model}), "adapter/", like="template")
    for base in "base", "bert-0":
        merged = type(model)(ckpt.convert(base, f"{base}-merged/", lora="adapter"), device="cpu")
        np.testing.assert_allclose(merged.encode(["a b"]), model.encode(["a b"]), atol=1e-5)


def test_keras_weights_keep_to_their_vocabulary_and_their_codes(tf, offline):
    import keras

    words = keras.layers.TextVectorization(output_sequence_length=2)
    layers = [words, keras.layers.Embedding(5, 2), keras.layers.Dense(2)]
    for name, vocabulary in ("a", ["a", "b", "c"]), ("b", ["c", "b", "a"]):
        words.set_vocabulary(vocabulary)
        keras.Sequential([keras.Input((1,), dtype="string"), *layers]).save(f"{name}.keras")
    with pytest.raises(ckpt.FailedPreconditionError, match="their tokens"):
        ckpt.convert("a.keras", "out.keras", like="b.keras")
    with pytest.raises(ckpt.FailedPreconditionError, match="their tokens"):
        ckpt.convert("a.keras", "out.keras", overlay="b.keras")
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
    model.quantize("int8")
    model.save("int8.keras")
    with pytest.raises(ckpt.UnimplementedError, match="schemes of Keras"):
        ckpt.open("int8.keras", dequantize=True)


def test_a_step_of_a_unet_becomes_a_pipeline(torch, offline):
    pipeline = tiny_pipeline(torch)
    pipeline.save_pretrained("base")
    pipeline.unet = tiny_pipeline(torch, 1).unet
    ckpt.CheckpointManager("run").save(7, {"model": pipeline.unet, "step": 7})
    loaded = pipeline.from_pretrained(ckpt.convert("run", "release/", like="base"))
    np.testing.assert_array_equal(picture(torch, loaded), picture(torch, pipeline))


def test_diff_tells_two_keras_models_by_their_vocabulary(tf, offline):
    import keras

    words = keras.layers.TextVectorization(output_sequence_length=2)
    words.adapt(["a b c"])
    model = keras.Sequential(
        [keras.Input((1,), dtype="string"), words, keras.layers.Embedding(5, 2)]
    )
    model.save("a.keras")
    keras.models.load_model("a.keras").save("again.keras")
    words.set_vocabulary(["a", "c", "b"])
    model.save("b.keras")
    assert ckpt.diff("a.keras", "again.keras").equal
    files = ckpt.diff("a.keras", "b.keras").files
    assert {(Path(name).name, how) for name, how in files.items()} == {
        ("vocabulary.txt", "differs")
    }


def test_a_saved_model_differs_by_an_op_and_fails_without_an_asset(tf, offline):
    Path("words.txt").write_text("a")
    for name, alpha in ("a", 0.1), ("again", 0.1), ("b", 0.2):
        module = tf.Module()
        module.w, module.words = tf.Variable([1.0]), tf.saved_model.Asset("words.txt")
        module.f = tf.function(partial(tf.nn.leaky_relu, module.w, alpha), input_signature=[])
        tf.saved_model.save(module, name)
    assert ckpt.diff("a", "again").equal and ckpt.verify("a").ok
    assert ckpt.diff("a", "b").files == {"saved_model.pb": "differs"}
    Path("a/assets/words.txt").unlink()
    assert "assets/words.txt" in ckpt.verify("a").faults[0].message


def test_a_hidden_asset_goes_along(tf, offline):
    Path(".words").write_text("a")
    module = tf.Module()
    module.w, module.words = tf.Variable([1.0]), tf.saved_model.Asset(".words")
    tf.saved_model.save(module, "m")
    Path("m/assets/.DS_Store").touch()
    loaded = tf.saved_model.load(ckpt.convert("m", "out/"))
    assert tf.io.read_file(loaded.words.asset_path) == b"a" and ckpt.verify("out").ok
    assert not Path("out/assets/.DS_Store").exists()


@pytest.mark.parametrize("ending", ["/", ".keras"])
def test_keras_layers_are_not_swapped_for_their_positions(tf, offline, ending):
    import keras

    for name, order in ("a", "xy"), ("b", "yx"), ("c", "pq"):
        layers = [keras.layers.Dense(2, name=each) for each in order]
        model = keras.Sequential([keras.Input((2,)), *layers], name="net")
        (model.export if ending == "/" else model.save)(name + ending)
    for option in "overlay", "like":
        with pytest.raises(ckpt.InvalidArgumentError, match="under the key"):
            ckpt.convert(f"a{ending}", f"out{ending}", **{option: f"b{ending}"})
    out = ckpt.convert(f"a{ending}", f"out{ending}", overlay=f"c{ending}")
    assert not ckpt.diff(out, f"c{ending}", include="*var*").differences


def test_a_sentence_model_of_an_earlier_version_lends_its_files_only_if_it_pools_alike(
    torch, offline
):
    for name in "step", "base":
        tiny_sentence_model(torch).save(name, create_model_card=False)
    pooling = Path("base/1_Pooling/config.json")
    old = '{"word_embedding_dimension": 8, "pooling_mode_%s": true}'
    pooling.write_text(old % "cls_token")
    with pytest.raises(ckpt.FailedPreconditionError, match="pooling_mode"):
        ckpt.convert("step", "release/", like="base")
    pooling.write_text(old % "mean_tokens")
    model = tiny_sentence_model(torch)
    loaded = type(model)(ckpt.convert("step", "release/", like="base"), device="cpu")
    np.testing.assert_array_equal(loaded.encode(["a b"]), model.encode(["a b"]))
