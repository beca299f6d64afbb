"""Edited files must load in the real Keras, and give the outputs of the edited model."""

import numpy as np
import pytest

import ckpt

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]

RNG = np.random.default_rng(0)
X = RNG.normal(size=(2, 3, 4)).astype("float32")


@pytest.fixture
def keras(tf):
    return pytest.importorskip("keras", reason="needs Keras 3: pip install keras")


@pytest.fixture(params=["keras", "tf_keras"])
def either(tf, request):
    return pytest.importorskip(request.param)


def trained(k, optimizer, *layers):
    layers = layers or [k.layers.Dense(4), k.layers.BatchNormalization(), k.layers.Dense(4)]
    return stepped(k.Sequential([k.Input(X.shape[1:]), *layers]), optimizer)


def stepped(model, optimizer):
    """The optimizer takes steps with made-up gradients, which spares tracing the model."""
    import tensorflow as tf

    model.compile(optimizer, None)
    weights = model.trainable_variables
    for _ in range(4):
        gradients = [tf.constant(RNG.normal(size=each.shape), "float32") for each in weights]
        model.optimizer.apply_gradients(zip(gradients, weights, strict=True))
    return model


def assert_loads_as(k, path, model, **tolerance):
    if str(path).endswith(".weights.h5"):
        (loaded := k.models.clone_model(model)).load_weights(str(path))
    else:
        loaded = k.models.load_model(str(path))
    for ours, theirs in zip(loaded.get_weights(), model.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, **tolerance)
    np.testing.assert_allclose(loaded(X), model(X), **tolerance)
    return loaded


def saved(model, path):
    (model.save_weights if path.name.endswith(".weights.h5") else model.save)(str(path))
    return path


@pytest.mark.parametrize("suffix", [".keras", ".h5", ".weights.h5"])
def test_edited_models_load(either, tmp_path, suffix):
    model = trained(either, either.optimizers.Adam())
    path, out = saved(model, tmp_path / f"m{suffix}"), tmp_path / f"out{suffix}"
    weights = model.get_weights()

    ckpt.convert(path, out, strip_optimizer=True)
    assert len(ckpt.load(out)) == len(weights)
    assert_loads_as(either, out, model)
    ckpt.convert(out, out, cast="float16", overwrite=True)
    assert_loads_as(either, out, model, atol=0.01)

    with ckpt.open(out) as stripped, ckpt.open(path) as c:
        tripled = ckpt.save(tmp_path / f"b{suffix}", c)
        new = ckpt.save(tmp_path / "new.npz", {key: 3 * c[key] for key in stripped})
    ckpt.convert(tripled, tripled, overlay=new, overwrite=True)
    model.set_weights([3 * each for each in weights])
    assert_loads_as(either, tripled, model)
    mean = ckpt.average([path, tripled], tmp_path / f"mean{suffix}")
    model.set_weights([2 * each for each in weights])
    loaded = assert_loads_as(either, mean, model, atol=1e-5)
    if suffix != ".weights.h5":
        assert int(loaded.optimizer.iterations.numpy()) == 4

    last = max(key for key in ckpt.load(path) if "optimizer" in key)
    with pytest.raises(ckpt.InvalidArgumentError, match="Keras would not load"):
        ckpt.convert(path, out, exclude=last, overwrite=True)


def test_bfloat16_is_for_keras_3(either, tmp_path):
    model = trained(either, either.optimizers.SGD())
    path = saved(model, tmp_path / "m.keras")
    if either.__name__ == "tf_keras":
        with pytest.raises(ckpt.InvalidArgumentError, match="Keras 2 has no dtype"):
            ckpt.convert(path, path, cast="bfloat16", overwrite=True)
    else:
        ckpt.convert(path, path, cast="bfloat16", overwrite=True)
        assert_loads_as(either, path, model, atol=0.05)


def test_a_vocabulary_comes_from_the_like(keras, tmp_path):
    words = keras.layers.StringLookup()
    words.adapt(["a", "b", "b"])
    model = keras.Sequential(
        [keras.Input((1,), dtype="string"), words, keras.layers.Embedding(3, 1)]
    )
    base = saved(stepped(model, "adam"), tmp_path / "base.keras")
    tensors = {"layers/embedding/vars/0": np.float32([[0], [1], [2]])}
    out = ckpt.convert(ckpt.save(tmp_path / "t.npz", tensors), tmp_path / "m.keras", like=base)
    found = keras.models.load_model(out)(keras.ops.convert_to_tensor([["a"], ["b"]]))
    assert np.ravel(found).tolist() == [2, 1]


def finalized(model):
    before = model.get_weights()
    model.optimizer.finalize_variable_values(model.trainable_variables)
    assert not all(map(np.array_equal, before, model.get_weights()))
    return model


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ["Adadelta", "Adagrad", "Adamax", "AdamW", "Ftrl", "Lamb"]),
        *((name, {}) for name in ["Lion", "Nadam", "RMSprop", "SGD"]),
        ("SGD", {"momentum": 0.9, "gradient_accumulation_steps": 2}),
        ("Adam", {"amsgrad": True}),
        ("RMSprop", {"momentum": 0.9, "centered": True}),
    ],
)
def test_the_averages_of_each_optimizer(keras, tmp_path, name, options):
    model = trained(keras, getattr(keras.optimizers, name)(use_ema=True, **options))
    path = saved(model, tmp_path / "m.keras")
    ckpt.convert(path, path, use_ema=True, overwrite=True)
    loaded = assert_loads_as(keras, path, finalized(model))
    for ours, theirs in zip(loaded.optimizer.variables, model.optimizer.variables, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_the_averages_of_a_nested_model_with_frozen_layers(keras, tmp_path):
    layers = keras.layers
    x = inputs = keras.Input(X.shape[1:])
    x = keras.Sequential([layers.Dense(4, trainable=False), layers.Dense(4), layers.PReLU()])(x)
    x = layers.MultiHeadAttention(2, 2)(x, x) + layers.Normalization()(x)
    x = layers.Bidirectional(layers.GRU(2, return_sequences=True))(x)
    x = (shared := layers.Dense(4))(layers.BatchNormalization()(shared(x)))
    rate = keras.optimizers.schedules.CosineDecay(0.1, 10)
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(rate, use_ema=True))
    model = stepped(keras.Model(inputs, layers.LSTM(4)(x)), optimizer)
    path = saved(model, tmp_path / "m.keras")
    ckpt.convert(path, path, use_ema=True, strip_optimizer=True, overwrite=True)
    assert not [key for key in ckpt.load(path) if "optimizer" in key]
    assert_loads_as(keras, path, finalized(model))


def test_named_averages(either, tmp_path):
    model = trained(either, either.optimizers.Adam(use_ema=True))
    path = saved(model, tmp_path / "m.h5")
    ckpt.convert(path, path, use_ema=True, overwrite=True)
    assert_loads_as(either, path, finalized(model))


def test_the_averages_of_a_state_tree(keras, tmp_path):
    model = trained(
        keras, keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.1, use_ema=True))
    )
    path = ckpt.save(tmp_path / "m", model.get_state_tree())
    tree = ckpt.load_tree(ckpt.convert(path, tmp_path / "out", use_ema=True, strip_optimizer=True))
    assert "optimizer_variables" not in tree
    raw, averaged = model.get_weights(), finalized(model).get_weights()
    model.set_weights(raw)
    model.set_state_tree(tree)
    assert all(map(np.array_equal, model.get_weights(), averaged))


def test_averages_that_are_not_certain_are_refused(keras, tmp_path):
    def refused(model, cause, name="m.keras"):
        with pytest.raises(ckpt.Error, match=cause):
            ckpt.convert(saved(model, tmp_path / name), tmp_path / "out.npz", use_ema=True)

    def averaging():
        return keras.optimizers.SGD(momentum=0.9, use_ema=True)

    refused(trained(keras, keras.optimizers.SGD(momentum=0.9)), "holds no moving averages")
    refused(model := trained(keras, averaging()), "does not say whether", "m.weights.h5")
    model.layers[0].trainable = False
    refused(model, "not built for the 4 weights")
    model.compile(averaging())
    model.optimizer.build(model.trainable_variables)
    refused(model, "taken no step")
    cells = keras.layers.RNN([keras.layers.GRUCell(4), keras.layers.GRUCell(4)])
    refused(trained(keras, averaging(), cells), "not on record")
    first, second = keras.layers.Dense(4), keras.layers.Dense(4, trainable=False)
    model = trained(keras, averaging(), first, second)
    first.trainable, second.trainable = False, True
    refused(model, "more like the frozen")
