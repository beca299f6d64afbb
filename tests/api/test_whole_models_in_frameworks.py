"""The folders that `convert` writes, loaded by TensorFlow and by transformers."""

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
