"""The recipes in examples/porting, and surgery on what TensorFlow then restores."""

import importlib
import subprocess
import sys

import numpy as np
import pytest

import ckpt
from tests.support import ROOT, assert_same


def recipe(name):
    assert len((ROOT / f"examples/porting/{name}.py").read_text().splitlines()) < 25
    return importlib.import_module(f"examples.porting.{name}")


@pytest.fixture
def keras2(tf):
    return pytest.importorskip("tf_keras", reason="needs Keras 2: pip install tf_keras")


def ported(name, layers, inputs, model, keras2, torch, folder):
    """The output of a Keras model with random weights, which are then loaded into `model`."""
    random = np.random.default_rng(0)
    original = keras2.Sequential([keras2.Input(inputs.shape[1:]), *layers])
    for weight in original.weights:
        least = 0.5 if "variance" in weight.name else -0.5
        weight.assign(random.uniform(least, least + 1, weight.shape))
    original.save_weights(folder / "keras")
    model.load_state_dict(torch.load(recipe(name).port(folder / "keras", folder / "m.pt", model)))
    model.eval().requires_grad_(False)
    return original(inputs).numpy()


@pytest.mark.heavy
def test_a_conv_net_with_batch_norm(keras2, torch, tmp_path):
    k, nn = keras2.layers, torch.nn
    images = np.random.default_rng(1).standard_normal((2, 7, 6, 3), "f4")
    layers = [k.Conv2D(4, (3, 2)), k.BatchNormalization(), k.ReLU(), k.Flatten(), k.Dense(5)]
    model = nn.Sequential(
        nn.Conv2d(3, 4, (3, 2)), nn.BatchNorm2d(4, 1e-3), nn.ReLU(), nn.Flatten(), nn.Linear(100, 5)
    )
    wanted = ported("conv_net", layers, images, model, keras2, torch, tmp_path)
    np.testing.assert_allclose(model(torch.tensor(images).permute(0, 3, 1, 2)), wanted, 0, 1e-5)


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_recurrent_layer(keras2, torch, tmp_path, kind):
    inputs = np.random.default_rng(1).standard_normal((2, 6, 3), "f4")
    layer = getattr(keras2.layers, kind)(4, return_sequences=True)
    model = getattr(torch.nn, kind)(3, 4, batch_first=True)
    wanted = ported(kind.lower(), [layer], inputs, model, keras2, torch, tmp_path)
    np.testing.assert_allclose(model(torch.tensor(inputs))[0], wanted, 0, 1e-5)


def bert_in_tensorflow(tf, tokens, width, heads, layers):
    """The network of the BERT paper, under the names of its published checkpoints."""
    random = np.random.default_rng(0)

    def variable(name, *shape):
        return tf.compat.v1.Variable(0.3 * random.standard_normal(shape, "f4"), name=f"bert/{name}")

    def dense(name, x, size):
        return x @ variable(f"{name}/kernel", x.shape[-1], size) + variable(f"{name}/bias", size)

    def norm(name, x):
        mean, variance = tf.nn.moments(x, [-1], keepdims=True)
        gamma, beta = (variable(f"{name}/LayerNorm/{each}", width) for each in ("gamma", "beta"))
        return (x - mean) / tf.sqrt(variance + 1e-12) * gamma + beta

    x = tf.gather(variable("embeddings/word_embeddings", 20, width), tokens)
    x += variable("embeddings/position_embeddings", 8, width)[: len(tokens)]
    x = norm("embeddings", x + variable("embeddings/token_type_embeddings", 2, width)[0])
    for at in (f"encoder/layer_{layer}" for layer in range(layers)):
        q, k, v = (
            tf.reshape(dense(f"{at}/attention/self/{each}", x, width), [len(tokens), heads, -1])
            for each in ("query", "key", "value")
        )
        scores = tf.nn.softmax(tf.einsum("ihd,jhd->hij", q, k) / (width / heads) ** 0.5)
        mixed = tf.reshape(tf.einsum("hij,jhd->ihd", scores, v), x.shape)
        x = norm(f"{at}/attention/output", x + dense(f"{at}/attention/output/dense", mixed, width))
        hidden = tf.nn.gelu(dense(f"{at}/intermediate/dense", x, 3 * width))
        x = norm(f"{at}/output", x + dense(f"{at}/output/dense", hidden, width))
    return x, tf.tanh(dense("pooler/dense", x[:1], width))


@pytest.mark.heavy
def test_bert(tf, torch, tmp_path):
    transformers, tokens = pytest.importorskip("transformers"), [3, 19, 0, 7, 7]
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        outputs = bert_in_tensorflow(tf, tokens, width=8, heads=2, layers=2)
        for extra in "cls/predictions/output_bias", "bert/pooler/dense/bias/adam_m":
            tf.compat.v1.Variable(np.ones(8, "f4"), name=extra)
        session.run(tf.compat.v1.global_variables_initializer())
        wanted = session.run(outputs)
        path = tf.compat.v1.train.Saver().save(session, str(tmp_path / "bert_model.ckpt"))
    sizes = {"hidden_size": 8, "intermediate_size": 24, "max_position_embeddings": 8}
    config = transformers.BertConfig(
        vocab_size=20, num_hidden_layers=2, num_attention_heads=2, **sizes
    )
    model = transformers.BertModel(config).eval().requires_grad_(False)
    model.load_state_dict(torch.load(recipe("bert").port(path, tmp_path / "bert.pt", model)))
    found = model(torch.tensor([tokens]))
    np.testing.assert_allclose(found.last_hidden_state[0], wanted[0], 0, 1e-5)
    np.testing.assert_allclose(found.pooler_output, wanted[1], 0, 1e-5)


@pytest.mark.heavy
def test_a_vocabulary_grows_as_in_warm_start(tf, tmp_path):
    v1, old, new = tf.compat.v1, list("abcdefg"), list("gxaydcbzef")
    for name, words in {"old": old, "new": new}.items():
        (tmp_path / name).write_text("\n".join(words) + "\n")

    def table(words, initializer):
        parts = v1.fixed_size_partitioner(3)
        return v1.get_variable("emb", (len(words), 4), initializer=initializer, partitioner=parts)

    with tf.Graph().as_default(), v1.Session() as session:
        table(old, v1.random_normal_initializer(seed=0))
        session.run(v1.global_variables_initializer())
        path = v1.train.Saver().save(session, str(tmp_path / "before"))
    grown = recipe("vocabulary").grow(path, tmp_path / "after", "emb", old, new, fill=0.25)
    with tf.Graph().as_default(), v1.Session() as session:
        embedding = table(new, v1.zeros_initializer())
        files = str(tmp_path / "new"), len(new), 0, str(tmp_path / "old")
        info = v1.train.VocabInfo(*files, backup_initializer=lambda shape: tf.fill(shape, 0.25))
        v1.train.warm_start(path, var_name_to_vocab_info={"emb": info})
        session.run(v1.global_variables_initializer())
        wanted = session.run(list(embedding))
        session.run([part.assign(part * 0) for part in embedding])
        v1.train.Saver().restore(session, grown)
        for found, part in zip(session.run(list(embedding)), wanted, strict=True):
            assert_same(found, part)
    assert [box.shape for box in ckpt.open(grown).info("emb").slices] == [p.shape for p in wanted]


@pytest.mark.heavy
def test_tensorflow_restores_objects_and_slots_after_surgery(tf, keras2, tmp_path):
    def trained(**shapes):
        net, optimizer = tf.Module(), keras2.optimizers.legacy.Adam()
        for name, shape in shapes.items():
            setattr(net, name, tf.Variable(tf.random.normal(shape)))
        optimizer.apply_gradients([(tf.random.normal(v.shape), v) for v in net.variables])
        return tf.train.Checkpoint(net=net, opt=optimizer)

    before = trained(qk=[3, 4], a=[2], b=[2])
    with ckpt.open(before.save(str(tmp_path / "before"))) as c:
        c = c.split("net/qk", ["net/q", "net/k"], axis=1).stack(["net/a", "net/b"], "net/ab")
        path = ckpt.save(tmp_path / "after", c | {"net/gain": np.float32(3)})
    after = trained(q=[3, 2], k=[3, 2], ab=[2, 2])
    after.net.gain = tf.Variable(0.0)
    after.restore(path).assert_consumed()
    assert after.net.gain.numpy() == 3
    for get in lambda _, v: v.numpy(), lambda root, v: root.opt.get_slot(v, "v").numpy():
        assert_same(get(after, after.net.k), get(before, before.net.qk)[:, 2:])
        assert_same(get(after, after.net.ab)[1], get(before, before.net.b))


GROW = """
import sys, numpy as np
from examples.porting.vocabulary import grow
words = np.random.default_rng(0).permutation(int(sys.argv[1]) + 1000).tolist()
grow(sys.argv[2], sys.argv[3], "emb", range(int(sys.argv[1])), words, fill=-1)
print(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
"""


@pytest.mark.long
def test_a_vocabulary_of_2_gb_is_shuffled_in_300_mb(tmp_path):
    count = 1 << 19
    table = np.broadcast_to(np.arange(count, dtype="f4")[:, None], (count, 1024))
    paths = ckpt.save(tmp_path / "old", {"emb": table}, durable=False), tmp_path / "new"
    command = [sys.executable, "-c", GROW, str(count), *paths]
    peak = int(subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout) * 1024
    print(f"{peak / 1e6:.0f} MB")
    assert peak < 300e6
    rows = np.random.default_rng(0).permutation(count + 1000)
    for (start, _), chunk in ckpt.open(paths[1]).chunks("emb"):
        wanted = rows[start : start + len(chunk), None]
        assert (chunk == np.where(wanted < count, wanted, -1)).all()
