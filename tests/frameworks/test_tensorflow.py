"""TensorFlow's and Keras's objects, both ways with `tf.train.Checkpoint`."""

from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest

import ckpt
from ckpt.compat import train
from tests.support import assert_same, assert_same_tree

pytestmark = pytest.mark.heavy

X = np.random.default_rng(0).normal(size=(4, 3)).astype("float32")


def module(tf, seed):
    """Lists, dicts, a shared variable, a cycle, odd dtypes and a generator."""
    net, inner = tf.Module(), tf.Module()
    inner.w, inner.parent = tf.Variable(X + seed), net
    net.listed = [inner, (tf.Variable(f"text {seed}"),)]
    net.named = {"a/b.c": tf.Variable(seed, dtype=tf.bfloat16), "shared": inner.w}
    net.random = tf.random.Generator.from_seed(seed)
    step = tf.Variable(seed)
    variables = [inner.w, net.listed[1][0], net.named["a/b.c"], net.random.state, step]
    return {"nets": {"a/b": net}, "step": step}, lambda: variables


def keras_model(tf, seed, *, trained):
    """TensorFlow reaches the layer in the list only through the optimizer."""
    import keras

    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.listed = [keras.layers.Dense(3), keras.layers.Dropout(0.5)]
            self.head = keras.Sequential([keras.layers.BatchNormalization(), keras.layers.Dense(3)])

        def call(self, x):
            return self.head(self.listed[1](self.listed[0](x)))

    keras.utils.set_random_seed(seed)
    model = Net()
    model(X)
    model.compile(keras.optimizers.Adam(use_ema=True), "mse", run_eagerly=True)
    if trained:
        model.train_on_batch(X, X)
    return {"model": model}, lambda: [*model.weights, *model.optimizer.variables]


def old_keras_model(tf, seed, *, trained, legacy):
    import tf_keras

    tf_keras.utils.set_random_seed(seed)
    model = tf_keras.Sequential([tf_keras.layers.Dense(3, input_shape=(3,))])
    optimizer = (tf_keras.optimizers.legacy if legacy else tf_keras.optimizers).Adam()
    scaling = tf_keras.mixed_precision.LossScaleOptimizer(optimizer, initial_scale=2.0**seed)
    model.compile(scaling, "mse", run_eagerly=True)
    if trained:
        model.train_on_batch(X, X)
    state = {"model": model, "optimizer": scaling}
    return state, lambda: [*model.weights, *optimizer.variables(), scaling.loss_scale]


STATES = {
    "module": lambda tf, seed, trained: module(tf, seed),
    "keras": keras_model,
    "tf_keras": lambda *given, trained: old_keras_model(*given, trained=trained, legacy=False),
    "slots": lambda *given, trained: old_keras_model(*given, trained=trained, legacy=True),
}


def with_manager(tf, path, state):
    return ckpt.CheckpointManager(path, object_graph=True).save(1, state)


WRITERS = {
    "tensorflow": lambda tf, path, state: tf.train.Checkpoint(**state).save(path),
    "compat": lambda tf, path, state: train.Checkpoint(**state).save(path),
    "graph": lambda tf, path, state: ckpt.save(path, state, object_graph=True),
    "manager": with_manager,
    "plain": lambda tf, path, state: ckpt.save(path, state),
}
READERS = {
    "tensorflow": lambda tf, path, s: tf.train.Checkpoint(**s).restore(path).assert_consumed(),
    "compat": lambda tf, path, state: train.Checkpoint(**state).restore(path).assert_consumed(),
    "restore": lambda tf, path, state: ckpt.restore(path, state),
}


def values(variables):
    return [np.asarray(each.numpy()) for each in variables()]


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("kind", STATES)
def test_each_restores_what_any_wrote(tf, tmp_path, kind, writer):
    state, expected = STATES[kind](tf, 1, trained=True)
    path = WRITERS[writer](tf, str(tmp_path / "ckpt"), state)
    for reader in ["restore"] if writer == "plain" else READERS:
        # Only ckpt builds an optimizer that is new.
        fresh, variables = STATES[kind](tf, 2, trained=reader == "tensorflow")
        READERS[reader](tf, path, fresh)
        assert_same_tree(values(variables), values(expected))


def test_filters_go_by_ckpts_names_in_tensorflows_checkpoint(tf, tmp_path):
    saved, _ = keras_model(tf, 1, trained=True)
    fresh, _ = keras_model(tf, 2, trained=False)
    old, new, before = saved["model"], fresh["model"], fresh["model"].head.get_weights()
    path = tf.train.Checkpoint(**saved).write(str(tmp_path / "ckpt"))
    ckpt.restore(path, fresh, exclude=["model/optimizer/*", "model/head/*"])
    assert_same_tree(new.listed[0].get_weights(), old.listed[0].get_weights())
    assert_same_tree(new.head.get_weights(), before)


def test_weights_are_not_matched_by_their_place_in_the_optimizer(tf, tmp_path):
    import keras

    def frozen_at(number):
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3), keras.layers.Dense(3)])
        model.layers[number].trainable = False
        model.compile("adam", "mse")
        model.optimizer.build(model.trainable_variables)
        return model

    old, new = frozen_at(0), frozen_at(1)
    path = tf.train.Checkpoint(model=old).write(str(tmp_path / "ckpt"))
    with pytest.raises(ckpt.InvalidArgumentError, match="moments of other weights"):
        train.Checkpoint(model=new).read(path)
    with pytest.raises(ckpt.InvalidArgumentError, match="for_other_weights"):
        ckpt.restore(path, {"model": new})
    ckpt.restore(path, {"model": new}, exclude="model/optimizer/*")
    assert_same_tree(new.get_weights(), old.get_weights())


def test_weights_that_tensorflow_left_out_are_missed(tf, tmp_path):
    state, _ = keras_model(tf, 1, trained=False)
    path = tf.train.Checkpoint(**state).write(str(tmp_path / "ckpt"))
    with pytest.raises(ckpt.InvalidArgumentError, match="model/listed/0/kernel"):
        ckpt.restore(path, state)
    with pytest.raises(AssertionError, match="model/listed/0/kernel"):
        train.Checkpoint(**state).read(path).assert_existing_objects_matched()


def test_an_edited_step_is_still_one_for_tensorflow(tf, tmp_path):
    state, expected = keras_model(tf, 1, trained=True)
    path = ckpt.save(tmp_path / "ckpt", state, object_graph=True)
    path = ckpt.save(tmp_path / "again", ckpt.open(path), object_graph=True)
    ckpt.convert(path, tmp_path / "renamed", rename=lambda key: key.replace("model/", "net/"))
    fresh, variables = keras_model(tf, 2, trained=True)
    tf.train.Checkpoint(net=fresh["model"]).restore(str(tmp_path / "renamed")).assert_consumed()
    assert_same_tree(values(variables), values(expected))


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize(
    ("writer", "reader"), [("tensorflow", "compat"), ("compat", "compat"), ("plain", "restore")]
)
def test_a_loop_resumes_with_variables_that_its_first_step_makes(
    tf, tmp_path, writer, reader, legacy
):
    import keras
    import tf_keras

    class Lazy(tf.Module):
        def __init__(self):
            self.ws = []

        def __call__(self):
            if not self.ws:
                self.ws.append(tf.Variable(X))
                self.b = tf.Variable(1.0)
            return tf.reduce_sum(self.ws[0] ** 2) * self.b

    def new():
        net, optimizer = Lazy(), (tf_keras.optimizers.legacy if legacy else keras.optimizers).Adam()

        @tf.function(autograph=False)
        def step():
            with tf.GradientTape() as tape:
                loss = net()
            optimizer.apply_gradients(zip(tape.gradient(loss, net.variables), net.variables))  # noqa: B905

        return {"net": net, "optimizer": optimizer}, step

    (state, step), (fresh, fresh_step) = new(), new()
    step()
    path = WRITERS[writer](tf, str(tmp_path / "ckpt"), state)
    if reader == "compat":
        status = train.Checkpoint(**fresh).restore(path)
    else:
        fresh["net"]()
        ckpt.restore(path, fresh)
    step()
    fresh_step()
    if reader == "compat":
        status.assert_consumed()
    assert_same(*(ckpt.load(ckpt.save(tmp_path / "end", each)) for each in (fresh, state)))


OLD_OPTIMIZERS = {
    "v1": lambda tf, old: tf.compat.v1.train.AdamOptimizer(0.1),
    "legacy": lambda tf, old: old.legacy.Adam(0.1),
    "nadam": lambda tf, old: old.Nadam(0.1),
}


def old_loop(tf, kind):
    """The step takes the weights in another order than the checkpoint has them in."""
    import tf_keras

    a, b, optimizer = (
        tf.Variable(X),
        tf.Variable(-2 * X),
        OLD_OPTIMIZERS[kind](tf, tf_keras.optimizers),
    )

    def step():
        optimizer.apply_gradients([(b * b, b), (a + 1, a)])
        return [a.numpy(), b.numpy()]

    return {"a": a, "b": b, "optimizer": optimizer}, step


@pytest.mark.parametrize("writer", ["tensorflow", "compat", "graph", "plain"])
@pytest.mark.parametrize("kind", OLD_OPTIMIZERS)
def test_an_old_optimizer_that_is_new_and_apart_goes_on(tf, tmp_path, kind, writer):
    state, step = old_loop(tf, kind)
    step(), step()
    path = WRITERS[writer](tf, str(tmp_path / "ckpt"), state)
    expected, end = step(), ckpt.save(tmp_path / "end", state)
    readers = {"restore": lambda state: ckpt.restore(path, state)}
    if writer != "plain":
        readers["compat"] = lambda state: train.Checkpoint(**state).restore(path)
    if writer != "plain" and kind != "nadam":  # TensorFlow does not resume that to the same bits
        readers["tensorflow"] = lambda state: tf.train.Checkpoint(**state).restore(path)
    for name, read in readers.items():
        fresh, fresh_step = old_loop(tf, kind)
        _status = read(fresh)
        assert_same_tree(fresh_step(), expected)
        if name != "tensorflow":
            assert ckpt.diff(end, ckpt.save(tmp_path / "again", fresh)).equal


def test_slots_of_unknown_order_are_not_saved_by_position(tf, tmp_path):
    state, step = old_loop(tf, "legacy")
    step()
    fresh, _ = old_loop(tf, "legacy")
    ckpt.restore(tf.train.Checkpoint(**state).save(str(tmp_path / "ckpt")), fresh)
    with pytest.raises(ckpt.InvalidArgumentError, match="take a step first"):
        ckpt.save(tmp_path / "again", fresh)


def test_a_compiled_nadam_goes_on_to_the_same_bits(tf, tmp_path):
    import tf_keras

    old, new = (tf_keras.Sequential([tf_keras.layers.Dense(3, input_shape=(3,))]) for _ in "ab")
    for model in old, new:
        model.compile("nadam", "mse")
    old.train_on_batch(X, X)
    ckpt.restore(ckpt.save(tmp_path / "ckpt", old), new)
    for model in old, new:
        model.train_on_batch(X, X)
    assert_same_tree(new.get_weights(), old.get_weights())


def test_tensorflows_checkpoint_is_refused_for_other_moments_and_for_what_it_lacks(tf, tmp_path):
    import keras

    def new(optimizer, data):
        (bins := keras.layers.Discretization(num_bins=3)).adapt(data)
        model = keras.Sequential([keras.Input((3,)), bins, keras.layers.Embedding(3, 1)])
        model.compile(optimizer, "mse")
        model.optimizer.build(model.trainable_variables)
        return model

    old = new(keras.optimizers.SGD(momentum=0.9), X)
    path = tf.train.Checkpoint(m=old).write(str(tmp_path / "ckpt"))
    same = new(keras.optimizers.SGD(momentum=0.9), X + 1)
    with pytest.raises(ckpt.InvalidArgumentError, match="m/layers/0/learned"):
        ckpt.restore(path, {"m": same})
    ckpt.restore(path, {"m": same}, exclude="*/learned")
    assert_same_tree(same.get_weights(), old.get_weights())
    with pytest.raises(ckpt.InvalidArgumentError, match="other_weights_or_optimizer"):
        ckpt.restore(path, {"m": new("rmsprop", X)}, exclude="*/learned")
    with pytest.raises(ckpt.InvalidArgumentError, match="another optimizer"):
        train.Checkpoint(m=new("rmsprop", X)).read(path)


@pytest.mark.parametrize(("writer", "reader"), [("plain", "restore"), ("compat", "compat")])
def test_variables_in_holders_that_tensorflow_passes_over_are_saved(tf, tmp_path, writer, reader):
    def new(value):
        net = tf.Module()
        net.w, net.queue = tf.Variable(value), deque([tf.Variable(value)])
        net.helper = SimpleNamespace(listed=[tf.Variable(value)])
        net.averages = tf.train.ExponentialMovingAverage(0.9)
        net.averages.apply([net.w])
        return net

    path = WRITERS[writer](tf, str(tmp_path / "ckpt"), {"net": new(1.0)})
    READERS[reader](tf, path, {"net": (net := new(2.0))})
    assert (net.queue[0], net.helper.listed[0], net.averages.average(net.w)) == (1, 1, 1)


def test_a_background_save_is_a_snapshot_and_a_restore_spares_earlier_reads(tf, tmp_path):
    state = {"w": tf.Variable(np.ones((999, 99), np.float32))}
    saving = ckpt.save_async(tmp_path / "ckpt", state)
    earlier = state["w"].assign_add(state["w"]).read_value()
    ckpt.restore(saving.result(), state)
    assert (np.max(state["w"]), np.min(earlier)) == (1, 2)


@pytest.mark.parametrize("writer", ["compat", "graph"])
def test_state_that_tensorflow_passes_over_is_saved_beside_its_graph(tf, tmp_path, writer):
    import keras

    def new(value):
        net = tf.Module()
        net.w, net.means = tf.Variable(value), [keras.metrics.Mean()]
        net.helper = SimpleNamespace(w=tf.Variable(value))
        net.means[0].update_state(value)
        return net

    path = WRITERS[writer](tf, str(tmp_path / "ckpt"), {"net": new(1.0)})
    for name, read in READERS.items():
        read(tf, path, {"net": (net := new(2.0))})
        rest = 2 if name == "tensorflow" else 1
        assert (net.w, net.helper.w, net.means[0].result()) == (1, rest, rest)


def test_what_cannot_be_saved_is_named(tf, tmp_path):
    net = tf.Module()
    with pytest.raises(ckpt.InvalidArgumentError, match=r"'net'.*has no variables"):
        ckpt.save(tmp_path / "ckpt", {"net": net})
    with pytest.raises(ckpt.FailedPreconditionError, match=r"'net'.*has no variables"):
        train.Checkpoint(net=net, step=tf.Variable(0)).save(tmp_path / "ckpt")
    net.w, net.batches = tf.Variable(1.0), iter(tf.data.Dataset.range(3))
    with pytest.raises(ckpt.InvalidArgumentError, match=r"OwnedIterator; keep 'batches' out"):
        ckpt.save(tmp_path / "ckpt", {"net": net})
    assert not list(tmp_path.iterdir())
