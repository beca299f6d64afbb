"""Models saved by the real Keras 2 must give the same outputs in the real Keras 3."""

import warnings

import numpy as np
import pytest

import ckpt

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]

RNG = np.random.default_rng(0)
VECTORS = RNG.normal(size=(2, 4)).astype("float32")
SEQUENCES = RNG.normal(size=(2, 3, 4)).astype("float32")
IMAGES = RNG.normal(size=(2, 6, 6, 2)).astype("float32")
TOKENS = RNG.integers(0, 7, (2, 3)).astype("int32")


@pytest.fixture(scope="module")
def keras2(tf):
    return pytest.importorskip("tf_keras", reason="needs Keras 2: pip install tf_keras")


@pytest.fixture(scope="module")
def keras3(tf):
    return pytest.importorskip("keras", reason="needs Keras 3: pip install keras")


def chain(k, x, *layers):
    return k.Sequential([k.Input(x.shape[1:], dtype=x.dtype.name), *layers]), x


def dense(k):
    # Over ten layers of one shape: only their numbers tell them apart.
    return chain(k, VECTORS, *(k.layers.Dense(4, activation="tanh") for _ in range(12)))


def convolution(k):
    return chain(
        k,
        IMAGES,
        k.layers.Conv2D(2, 3, padding="same"),
        k.layers.BatchNormalization(),
        k.layers.PReLU(),
        k.layers.DepthwiseConv2D(1),
        k.layers.SeparableConv2D(2, 1),
        k.layers.Conv2DTranspose(2, 2, use_bias=False),
        k.layers.GroupNormalization(1),
        k.layers.BatchNormalization(scale=False),
        k.layers.Dropout(0.5),
    )


def recurrent(k):
    return chain(
        k,
        TOKENS,
        k.layers.Embedding(7, 4),
        k.layers.LSTM(4, return_sequences=True),
        k.layers.GRU(4, return_sequences=True),
        k.layers.Bidirectional(k.layers.LSTM(2, return_sequences=True)),
        k.layers.TimeDistributed(k.layers.Dense(4)),
        k.layers.RNN([k.layers.SimpleRNNCell(4), k.layers.SimpleRNNCell(4)]),
    )


def attention(k):
    x = k.Input((3, 4))
    y = k.layers.MultiHeadAttention(2, 2, dropout=0.1)(x, x)
    y = k.layers.LayerNormalization()(x + y)
    y = k.layers.AdditiveAttention()([y, x])
    y = k.layers.Attention(use_scale=True)([y, x])
    return k.Model(x, k.layers.Normalization()(y)), SEQUENCES


def nested(k):
    inner = chain(k, VECTORS, k.layers.BatchNormalization(), k.layers.Dense(4))[0]
    x = k.Input((4,))
    middle = k.Model(x, k.layers.BatchNormalization()(inner(k.layers.Dense(4)(x))))
    return chain(k, VECTORS, k.layers.Dense(4), middle, k.layers.Dense(4))


def branches(k):
    """With a layer that is used twice, and that a nested model shares."""
    x, shared = k.Input((4,)), k.layers.Dense(4)
    left = k.layers.Dense(4)(shared(shared(x)))
    right = chain(k, VECTORS, k.layers.Dense(4), shared)[0](k.layers.Dense(4)(x))
    return k.Model(x, k.layers.Concatenate()([right, left, k.layers.Dense(4)(x)])), VECTORS


def custom_layers(k):
    class Affine(k.layers.Layer):
        def build(self, shape):
            self.w = self.add_weight(name="w", shape=(4, 4))
            self.b = self.add_weight(name="b", shape=(4,))

        def call(self, x):
            return x @ self.w + self.b

    class Block(k.layers.Layer):
        """Its attributes lie at different depths, and its own weight comes last."""

        def __init__(self):
            super().__init__()
            self.mix = k.Sequential([k.layers.Dense(4), k.layers.Dense(4)])
            self.attend = k.layers.MultiHeadAttention(1, 4)
            self.out = k.layers.Dense(4)
            self.norm = k.layers.LayerNormalization()
            self.position = self.add_weight(name="position", shape=(3, 4))

        def call(self, x):
            x = self.mix(x + self.position)
            return self.norm(self.out(self.attend(x, x)))

    return chain(k, SEQUENCES, Affine(), Block())


def subclassed(k):
    class Net(k.Model):
        def __init__(self):
            super().__init__()
            self.stem = k.Sequential([k.layers.Dense(4), k.layers.BatchNormalization()])
            self.blocks = [k.layers.Dense(4) for _ in range(11)]
            self.head = k.layers.Dense(4)
            self.tracker = k.metrics.Mean()
            self.temperature = self.add_weight(name="temperature", shape=())

        def call(self, x):
            x = self.stem(x)
            for block in self.blocks:
                x = block(x)
            return self.head(x) * self.temperature

    return Net(), VECTORS


def with_dict(k):
    class Heads(k.Model):
        def __init__(self):
            super().__init__()
            self.heads = {"b": k.layers.Dense(4), "a": k.layers.Dense(4)}

        def call(self, x):
            return self.heads["a"](self.heads["b"](x))

    return Heads(), VECTORS


def randomized(model, x):
    model(x)
    rng = np.random.default_rng(1)
    for weight in model.weights:
        low = 0.5 if "variance" in weight.name else -0.8
        weight.assign(rng.uniform(low, 0.9, weight.shape).astype(weight.dtype.as_numpy_dtype))
    for layer in model.layers:
        layer.finalize_state()  # Normalization keeps copies
    return model


def assert_moves_to_keras3(keras3, build, model, saved, **edits):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        path = ckpt.convert(saved, f"{saved}.h5", format="keras", **edits)
    new, x = build(keras3)
    before = np.asarray(new(x))
    new.load_weights(path)
    expected = np.asarray(model(x), "float32")
    assert not np.allclose(before, expected, atol=1e-3)
    np.testing.assert_allclose(np.asarray(new(x), "float32"), expected, rtol=1e-4, atol=1e-5)
    return " ".join(str(warning.message) for warning in caught)


MODELS = [dense, convolution, recurrent, attention, nested, branches, custom_layers, subclassed]


@pytest.mark.parametrize("build", [*MODELS, with_dict])
def test_saved_weights(keras2, keras3, tmp_path, build):
    model = randomized(*build(keras2))
    model.save_weights(tmp_path / "w")
    said = assert_moves_to_keras3(keras3, build, model, tmp_path / "w")
    assert ("nothing frozen" in said) == (build not in (dense, convolution, attention, with_dict))
    assert ("does not record" in said) == (build in (custom_layers, subclassed))


@pytest.mark.parametrize("build", [nested, attention, custom_layers, subclassed])
def test_saved_model(keras2, keras3, tmp_path, build):
    model = randomized(*build(keras2))
    model.save(tmp_path / "saved")
    assert_moves_to_keras3(keras3, build, model, tmp_path / "saved")


@pytest.mark.parametrize("edits", [{}, {"strip_optimizer": True}])
@pytest.mark.parametrize("legacy", [False, True])
def test_optimizer_state(keras2, keras3, tmp_path, legacy, edits):
    model, x = custom_layers(keras2)
    optimizers = keras2.optimizers.legacy if legacy else keras2.optimizers
    randomized(model, x).compile(optimizers.Adam(), "mse", ["mae"], run_eagerly=True)
    model.train_on_batch(x, x)
    model.save_weights(tmp_path / "w")
    said = assert_moves_to_keras3(keras3, custom_layers, model, tmp_path / "w", **edits)
    assert edits or "does not record" not in said  # the optimizer shows what is trainable


@pytest.mark.parametrize("build", [dense, subclassed])
def test_training_checkpoint(tf, keras2, keras3, tmp_path, build):
    model = randomized(*build(keras2))
    optimizer = keras2.optimizers.Adam()
    optimizer.build(model.trainable_weights)
    saved = tf.train.Checkpoint(net=model, opt=optimizer, step=tf.Variable(3)).save(tmp_path / "c")
    assert_moves_to_keras3(keras3, build, model, saved)


@pytest.mark.parametrize("saved_model", [False, True])
def test_layers_frozen_when_saved(keras2, keras3, tmp_path, saved_model):
    model = randomized(*nested(keras2))
    model.layers[0].trainable = model.layers[1].layers[2].trainable = False
    (model.save if saved_model else model.save_weights)(tmp_path / "w")
    assert_moves_to_keras3(keras3, nested, model, tmp_path / "w")


def test_bfloat16(keras2, keras3, tmp_path):
    def build(k):
        return chain(
            k, np.eye(4, dtype="float32"), k.layers.Dense(4, None, False, dtype="bfloat16")
        )

    model = randomized(*build(keras2))
    model.save_weights(tmp_path / "w")
    assert_moves_to_keras3(keras3, build, model, tmp_path / "w")


def twins(k):
    class Shift(k.layers.Layer):
        def build(self, shape):
            self.fixed = self.add_weight(name="fixed", shape=(4,), trainable=False)
            self.learnt = self.add_weight(name="learnt", shape=(4,))

        def call(self, x):
            return x * self.fixed + self.learnt

    return chain(k, VECTORS, Shift())


def test_weights_that_could_be_swapped_unnoticed(keras2, keras3, tmp_path):
    model = randomized(*twins(keras2))
    model.save_weights(tmp_path / "w")
    with pytest.raises(ckpt.InvalidArgumentError, match=r"cannot be known.*/fixed' is trainable"):
        ckpt.convert(tmp_path / "w", tmp_path / "w.h5", format="keras")
    assert not (tmp_path / "w.h5").exists()
    model.save(tmp_path / "saved")  # which does record it
    assert_moves_to_keras3(keras3, twins, model, tmp_path / "saved")


def test_lists_filled_in_turn_are_refused(keras2, tmp_path):
    class Net(keras2.Model):
        def __init__(self):
            super().__init__()
            self.ups, self.downs = [], []
            for _ in range(2):
                self.ups.append(keras2.layers.Dense(4))
                self.downs.append(keras2.layers.Dense(4))

        def call(self, x):
            return sum(layer(x) for layer in [*self.ups, *self.downs])

    randomized(Net(), VECTORS).save_weights(tmp_path / "w")
    with pytest.raises(ckpt.InvalidArgumentError, match="'ups/1' was added before 'downs/0'"):
        ckpt.convert(tmp_path / "w", tmp_path / "w.h5", format="keras")


def test_lookup_tables_are_refused_until_left_out(keras2, keras3, tmp_path):
    def build(k):
        lookup = k.layers.IntegerLookup(vocabulary=[3, 1, 2] if k is keras3 else None)
        return chain(k, TOKENS.astype("int64"), lookup, k.layers.Embedding(4, 2))

    model = build(keras2)[0]
    model.layers[0].adapt([3, 3, 3, 1, 1, 2])
    model.layers[1].set_weights([RNG.normal(size=(4, 2))])
    model.save_weights(tmp_path / "w")
    with pytest.raises(ckpt.InvalidArgumentError, match=r"(?s)table-keys.*vocabulary.*--exclude"):
        ckpt.convert(tmp_path / "w", tmp_path / "refused.h5", format="keras")
    assert_moves_to_keras3(keras3, build, model, tmp_path / "w", skip_unsupported=True)


def test_keras_2_loads_it_too(keras2, tmp_path):
    model = randomized(*nested(keras2))
    model.save_weights(tmp_path / "w")
    other = nested(keras2)[0]
    other.load_weights(ckpt.convert(tmp_path / "w", tmp_path / "w.h5", format="keras"))
    np.testing.assert_array_equal(other(VECTORS), model(VECTORS))
