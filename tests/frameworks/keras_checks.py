"""Keras's objects and its callback. test_keras.py runs these on each backend, in a process each."""

import inspect
import os
import signal

import keras
import numpy as np
import pytest
from keras import layers

import ckpt
from ckpt.compat import train
from ckpt.frameworks.objects import tracking
from ckpt.integrations.keras import ManagerCheckpoint, internals
from tests.support import assert_same_tree

X = np.random.default_rng(0).normal(size=(24, 3)).astype("float32")
Y = X[:, :2] * 2


class Block(layers.Layer):
    """It keeps layers in a list and a dict, and a weight under no name."""

    def __init__(self):
        super().__init__()
        self.listed = [layers.Dense(3), layers.Dropout(0.3)]
        self.named = {"a/b": layers.Dense(3, trainable=False), "again": self.listed[0]}

    def build(self, shape):
        self.add_weight((3,), "random_normal")

    def call(self, x):
        x = self.listed[1](self.listed[0](x + self.weights[0]))
        return self.named["again"](self.named["a/b"](x))


def new_model(seed, optimizer=None, *, built=True, **compiling):
    keras.utils.set_random_seed(seed)
    parts = [layers.Dense(3), layers.BatchNormalization(), Block(), layers.Dense(2)]
    model = keras.Sequential(parts)
    if built:
        model(X)
    model.compile(optimizer or keras.optimizers.Adam(0.05, use_ema=True), "mse", **compiling)
    return model


def values(*objects):
    return [variable.numpy() for each in objects for variable in each.variables]


def all_of(model):
    return values(model, model.optimizer)


def scaled():
    return keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(), dynamic_growth_steps=1)


@pytest.fixture(scope="module")
def trained():
    model = new_model(0, scaled())
    model.fit(X, Y, batch_size=12, verbose=0)
    return model


def test_a_model_with_other_layer_names_and_a_new_optimizer_is_restored(trained, tmp_path):
    ckpt.save(tmp_path / "m", {"model": trained})
    ckpt.restore(tmp_path / "m", {"model": (fresh := new_model(1, scaled()))})
    assert_same_tree(all_of(fresh), all_of(trained))
    assert {"model/layers/0/kernel", "model/layers/2/listed/1/seed_generator/state"} < set(
        ckpt.open(tmp_path / "m")
    )
    fresh = new_model(2, scaled())
    before = values(fresh)
    tree = ckpt.load_tree(tmp_path / "m", like={"model": fresh})
    assert_same_tree(tree["model"]["layers"]["3"]["bias"], trained.layers[3].bias.numpy())
    assert tree["model"]["optimizer"]["_iterations"] == trained.optimizer._iterations.numpy()
    assert_same_tree(values(fresh), before)


def test_a_model_is_restored_under_another_name(trained, tmp_path):
    path, fresh = ckpt.save(tmp_path / "m", {"old": trained}), new_model(1, scaled())
    ckpt.restore(path, {"new": fresh}, rename=lambda key: key.replace("old/", "new/"))
    assert_same_tree(all_of(fresh), all_of(trained))


def test_another_optimizers_moments_of_the_same_shape_are_refused(tmp_path):
    old = new_model(0, keras.optimizers.SGD(momentum=0.9))
    old.optimizer.build(old.trainable_variables)
    path, new = ckpt.save(tmp_path / "m", [old]), new_model(1, keras.optimizers.RMSprop())
    before = all_of(new)
    with pytest.raises(ckpt.InvalidArgumentError, match="was SGD and is RMSprop"):
        ckpt.restore(path, [new])
    assert_same_tree(all_of(new), before)
    ckpt.restore(path, [new], exclude="0/optimizer/*")
    assert_same_tree(values(new), values(old))
    path = ckpt.save(tmp_path / "m", [keras.optimizers.Adam(0.5)])
    ckpt.restore(path, [decaying := keras.optimizers.AdamW()])
    assert decaying.learning_rate == 0.5


def test_an_optimizer_by_itself_keeps_its_moments_until_it_is_built(trained, tmp_path):
    path = ckpt.save(tmp_path / "a", {"opt": trained.optimizer})
    ckpt.restore(path, {"opt": (first := scaled())})
    ckpt.restore(ckpt.save(tmp_path / "c", {"n": 1}), {"opt": first, "n": 0}, include="n")
    assert ckpt.diff(path, ckpt.save(tmp_path / "b", {"opt": first})).equal
    first.build(trained.trainable_variables)
    assert_same_tree(values(first), values(trained.optimizer))
    ckpt.restore(path, {"opt": (second := scaled())})
    with pytest.raises(ckpt.InvalidArgumentError, match="moments for other variables"):
        second.build(trained.trainable_variables[::-1])


def test_moments_are_kept_from_other_layers_of_the_same_shape(tmp_path):
    def frozen_at(number):
        model = keras.Sequential([keras.Input((3,)), layers.Dense(3), layers.Dense(3)])
        model.layers[number].trainable = False
        model.compile("adam", "mse")
        return model

    old, new = frozen_at(0), frozen_at(1)
    old.optimizer.build(old.trainable_variables)
    path, before = ckpt.save(tmp_path / "m", [old]), values(new)
    with pytest.raises(ckpt.InvalidArgumentError, match="'layers/0/kernel' was frozen"):
        ckpt.restore(path, [new])
    assert_same_tree(values(new), before)
    ckpt.restore(path, [new], exclude="0/optimizer/*")
    assert_same_tree(values(new), values(old))


def test_a_background_save_has_the_values_of_its_call(tmp_path):
    ones, dtypes = np.ones(99_999), ("bfloat16", "int32")
    state = {name: keras.Variable(ones, dtype=name, trainable=False) for name in dtypes}
    state["mean"] = keras.metrics.Mean()
    state["mean"].update_state([1, 3])
    saving = ckpt.save_async(tmp_path / "m", state)
    for name in dtypes:
        state[name].assign_add(state[name])
    state["mean"].reset_state()
    ckpt.restore(saving.result(), state)
    assert [float(state[name].numpy().max()) for name in dtypes] == [1, 1]
    assert float(state["mean"].result()) == 2


def test_what_layers_have_adapted_to_is_restored(tmp_path):
    def new():
        return [layers.Normalization(), layers.Discretization(num_bins=3), layers.IntegerLookup()]

    adapted, fresh, batches = new(), new(), [X + 5, X, np.int64([7, 9, 9])]
    for layer, batch in zip(adapted, batches, strict=True):
        layer.adapt(batch)
    fresh[0].build(X.shape)
    ckpt.restore(ckpt.save(tmp_path / "m", adapted), fresh)
    for *pair, batch in zip(fresh, adapted, batches, strict=True):
        assert_same_tree(*(keras.ops.convert_to_numpy(layer(batch)) for layer in pair))


def test_a_model_that_is_not_built_is_refused_or_else_restored_as_it_is_built(trained, tmp_path):
    path = train.Checkpoint(model=trained).save(tmp_path / "m")
    fresh = new_model(1, scaled(), built=False)
    for call in ckpt.save, ckpt.restore:
        with pytest.raises(ckpt.InvalidArgumentError, match="Sequential is not built"):
            call(path, fresh)
    checkpoint = train.Checkpoint(model=fresh)
    status = checkpoint.restore(path)
    with pytest.raises(ckpt.FailedPreconditionError, match="Sequential is not built"):
        checkpoint.save(tmp_path / "m")
    fresh(X)
    with pytest.raises(ckpt.FailedPreconditionError, match="only once it is built"):
        checkpoint.save(tmp_path / "m")
    fresh.optimizer.build(fresh.trainable_variables)
    assert_same_tree(all_of(fresh), all_of(trained))
    status.assert_consumed()


def test_edits_know_the_roles(trained, tmp_path):
    path = ckpt.save(tmp_path / "m", {"net": trained})
    ckpt.convert(path, tmp_path / "half", strip_optimizer=True, cast="float16")
    half = ckpt.load(tmp_path / "half")
    assert len(half) == len(trained.variables)
    assert half["net/layers/2/named/a/b/kernel"].dtype == "float16"
    other = ckpt.save(tmp_path / "other", {"net": new_model(1, scaled())}, object_graph=True)
    fresh = new_model(2, scaled())
    ckpt.restore(other, {"net": fresh})
    assert_same_tree(values(fresh), values(new_model(1)))


def test_on_torch_a_wrapped_module_keeps_its_buffers(tmp_path):
    import torch

    old, new = (layers.TorchModuleWrapper(torch.nn.BatchNorm1d(3)) for _ in range(2))
    old.module(torch.tensor(X))
    ckpt.restore(ckpt.save(tmp_path / "m", old), new)
    assert torch.equal(new.module.running_mean, old.module.running_mean)


def test_on_torch_a_layer_keeps_its_own_parameters_and_buffers(tmp_path):
    import torch

    def new(value):
        layer = layers.Dense(2)
        layer.build((1, 3))
        layer.gain = torch.nn.Parameter(torch.tensor(value))
        layer.register_buffer("shift", torch.tensor(value))
        layer.register_buffer("cache", torch.tensor(value), persistent=False)
        return layer

    ckpt.restore(ckpt.save(tmp_path / "m", new(1.0)), fresh := new(2.0))
    assert (fresh.gain, fresh.shift, fresh.cache) == (1, 1, 2)


def test_on_torch_a_layer_is_trained_by_pytorchs_optimizer(tmp_path):
    import torch

    def new(seed):
        model = new_model(seed)
        weights = [each.value for each in model.trainable_weights]
        return {"model": model, "optimizer": torch.optim.Adam(weights)}

    def step(state):
        state["optimizer"].zero_grad()
        state["model"](X).square().sum().backward()
        state["optimizer"].step()

    step(old := new(0))
    ckpt.restore(ckpt.save(tmp_path / "m", old), fresh := new(1))
    step(old)
    step(fresh)
    assert_same_tree(values(fresh["model"]), values(old["model"]))


class Batches(keras.utils.PyDataset):
    """It shuffles itself after each epoch."""

    def __init__(self):
        super().__init__()
        self.order, self.shuffling = np.arange(24), np.random.default_rng(0)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        rows = self.order[index * 6 :][:6]
        return X[rows], Y[rows]

    def on_epoch_end(self):
        self.shuffling.shuffle(self.order)


def stream():
    choosing = np.random.default_rng(0)
    while True:
        rows = choosing.integers(24, size=6)
        yield X[rows], Y[rows]


class Signal(keras.callbacks.Callback):
    """It sends SIGTERM in the batch of this number, and counts the batches."""

    def __init__(self, at=None):
        super().__init__()
        self.at, self.count = at, 0

    def on_train_batch_begin(self, batch, logs=None):
        self.count += 1
        if self.count == self.at:
            os.kill(os.getpid(), signal.SIGTERM)


def fit(manager, stop, data):
    """The run has a falling rate, and stops early with its best weights."""
    model = new_model(0, built=False, metrics=["mae"])
    callbacks = [
        ManagerCheckpoint(manager),
        keras.callbacks.LearningRateScheduler(lambda _, rate: rate * 0.9),
        keras.callbacks.ReduceLROnPlateau("mae", patience=2, mode="max"),
        keras.callbacks.EarlyStopping("mae", patience=3, mode="max", restore_best_weights=True),
        stop,
    ]
    model.fit(**data(), epochs=9, callbacks=callbacks, verbose=0)
    return all_of(model)


@pytest.mark.parametrize(
    ("data", "batch"),
    [
        pytest.param(lambda: {"x": X, "y": Y, "batch_size": 6}, 10, id="in an epoch"),
        pytest.param(lambda: {"x": Batches()}, 8, id="at its end"),
        pytest.param(lambda: {"x": stream(), "steps_per_epoch": 4}, 7, id="in a stream"),
    ],
)
def test_a_signal_saves_and_the_run_goes_on_to_the_same_bits(tmp_path, data, batch):
    unbroken = ckpt.CheckpointManager(tmp_path / "unbroken")
    expected = fit(unbroken, whole := Signal(), data)
    manager = ckpt.CheckpointManager(tmp_path / "broken", 1, keep_best=1, best_metric="mae")
    with pytest.raises(SystemExit):
        fit(manager, Signal(batch), data)
    assert (manager.latest, signal.getsignal(signal.SIGTERM)) == (batch, signal.SIG_DFL)
    assert_same_tree(fit(manager, rest := Signal(), data), expected)
    assert batch + rest.count == whole.count == manager.latest < 9 * 4
    assert manager.metrics(manager.best) == unbroken.metrics(manager.best)
    assert_same_tree(fit(manager, none := Signal(), data), expected)
    assert none.count == 0


class Noisy(Batches):
    """Its order and its noise come from one generator."""

    def __init__(self, generator):
        super().__init__()
        self.shuffling = generator

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + self.shuffling.normal(size=x.shape).astype("float32"), y


def drawn():
    while True:
        rows = np.random.randint(24, size=6)
        yield X[rows], Y[rows]


def shuffled():
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(24, seed=1).batch(6)


def small_fit(folder, stop, data, *callbacks, steps_per_execution=1, **saving):
    keras.utils.set_random_seed(0)
    parts = [keras.Input((3,)), layers.Dense(3), layers.Dropout(0.2), layers.Dense(2)]
    model = keras.Sequential(parts)
    model.compile("sgd", "mse", steps_per_execution=steps_per_execution)
    callbacks = [ManagerCheckpoint(folder, **saving), stop, *callbacks]
    options = {"epochs": 4, "shuffle": False, "verbose": 0} | data()
    history = model.fit(**options, callbacks=callbacks).history
    return all_of(model), {name: each[-1] for name, each in history.items()}


def assert_resumes(tmp_path, at, data, callbacks=tuple, **options):
    expected = small_fit(tmp_path / "unbroken", Signal(), data, *callbacks(), **options)
    with pytest.raises(SystemExit):
        small_fit(tmp_path / "broken", Signal(at), data, *callbacks(), **options)
    resumed = small_fit(tmp_path / "broken", Signal(), data, *callbacks(), **options)
    assert_same_tree(resumed, expected)


def arrays():
    return {"x": X, "y": Y, "batch_size": 6, "shuffle": True}


DATA = {
    "own noise": lambda: {"x": Noisy(np.random.default_rng(0))},
    "generator": lambda: {"x": drawn(), "steps_per_epoch": 4},
    "tf.data": lambda: {"x": shuffled(), "validation_data": shuffled(), "validation_steps": 1},
}


@pytest.mark.filterwarnings("error:the .* data is not")
@pytest.mark.parametrize("kind", DATA)
def test_seeded_data_goes_on_as_it_would_have(tmp_path, kind):
    assert_resumes(tmp_path, 10, DATA[kind])


@pytest.mark.filterwarnings("error:the .* data is not")
def test_data_shares_a_generator_with_the_validation_and_a_callback(tmp_path):
    def data():
        return {"x": Noisy(np.random), "validation_data": Noisy(np.random)}

    def callbacks():
        return [keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: np.random.rand())]

    assert_resumes(tmp_path, 10, data, callbacks)


@pytest.mark.filterwarnings("error:the .* data is not")
def test_executions_need_not_divide_the_epoch(tmp_path):
    assert_resumes(tmp_path, 5, arrays, steps_per_execution=3)


def test_other_data_is_told_of_and_another_batch_size_in_an_epoch_is_refused(tmp_path):
    with pytest.raises(SystemExit):
        small_fit(tmp_path, Signal(6), arrays)
    with pytest.raises(ckpt.InvalidArgumentError, match="batch_size=6 and not 3"):
        small_fit(tmp_path, Signal(), lambda: arrays() | {"batch_size": 3})
    with pytest.warns(UserWarning, match="training data is not what this run had read"):
        small_fit(tmp_path, rest := Signal(), lambda: arrays() | {"x": X[::-1]})
    assert rest.count == 10


def test_a_layer_that_a_callback_froze_stays_so(tmp_path):
    class Freeze(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 1 and keras.backend.backend() != "jax":  # there Keras itself would fail
                self.model.layers[0].trainable = False

    assert_resumes(tmp_path, 10, arrays, lambda: [Freeze()])


def test_the_files_of_other_callbacks_are_as_in_an_unbroken_run(tmp_path):
    def run(name, stop):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        pattern = folder / "{epoch}-{batch}.weights.h5"
        log = keras.callbacks.CSVLogger(folder / "log.csv")
        weights = keras.callbacks.ModelCheckpoint(pattern, save_weights_only=True, save_freq=3)
        small_fit(folder / "run", stop, arrays, log, weights)
        return sorted(os.listdir(folder)), (folder / "log.csv").read_text()

    expected = run("unbroken", Signal())
    with pytest.raises(SystemExit):
        run("broken", Signal(7))
    assert run("broken", Signal()) == run("broken", Signal()) == expected


def test_a_best_epoch_is_saved_between_intervals_and_batches_are_counted_exactly(tmp_path):
    def data():
        return {"x": shuffled().filter(lambda *_: True)}  # of unknown length

    score = keras.callbacks.LambdaCallback(on_epoch_end=lambda at, logs: logs.update(s=abs(at - 1)))
    stopping = keras.callbacks.EarlyStopping("s", patience=9, mode="min", restore_best_weights=True)
    manager = ckpt.CheckpointManager(tmp_path, 1, keep_best=1, best_metric="s", best_mode="min")
    small_fit(manager, Signal(), data, score, stopping, every_n_train_steps=11)
    assert (list(manager.steps), manager.best) == ([8, 16], 8)
    ckpt.convert(manager.path(16), tmp_path / "half" / "m", cast="float16", strip_optimizer=True)
    halved = {key for key, each in ckpt.load(tmp_path / "half" / "m").items() if each.dtype == "f2"}
    assert len(halved) == 4  # the best weights do not pass for weights


def test_a_finished_run_with_swapped_averages_ends_with_them_and_can_go_on(tmp_path):
    def run(epochs, *callbacks):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((3,)), layers.Dense(2)])
        model.compile(keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.9), "mse")
        swapping = keras.callbacks.SwapEMAWeights(swap_on_epoch=True)
        model.fit(X, Y, 6, epochs, verbose=0, callbacks=[swapping, *callbacks])
        return all_of(model)

    for epochs in 2, 2, 4:
        assert_same_tree(run(epochs, ManagerCheckpoint(tmp_path)), run(epochs))


def test_a_fit_that_failed_leaves_the_signal_to_the_next(tmp_path):
    failing = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        small_fit(tmp_path, failing, arrays)
    with pytest.raises(SystemExit):
        small_fit(tmp_path, Signal(2), arrays)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_keras_has_the_private_names_that_ckpt_uses():
    """A name that is only written to, or read with a default, would go amiss in silence."""
    model, seen = new_model(0), []

    def look(logs):
        fit = internals.Fit()
        seen.append((fit.data.layout, fit.data.is_arrays, bool(fit.validation())))
        raise KeyboardInterrupt

    looking = keras.callbacks.LambdaCallback(on_train_begin=look)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, Y, 6, validation_split=0.25, callbacks=[looking], verbose=0)
    assert seen == [
        ({"batch_size": 6, "steps_per_epoch": 3, "steps_per_execution": 1}, True, False)
    ]
    source = inspect.getsource(type(model).fit)
    for name in "self._initial_epoch or", "self._eval_epoch_iterator", "val_sample_weight":
        assert name in source
    for kind, names in internals._CALLBACK_STATE.items():
        source = "".join(map(inspect.getsource, kind.__mro__[:-1]))
        assert [name for name in names if f"self.{name} = " not in source] == []
    adapter = keras.src.trainers.data_adapters.get_data_adapter(Batches())
    assert adapter.enqueuer is None
    assert vars(model).keys() >= {*tracking._LISTS, "_loss_tracker"}
    assert vars(model.optimizer).keys() >= {tracking.TRAINED, "_variables", "_iterations", "built"}
    assert tracking.optimizer_kind(keras.optimizers.AdamW()) == "Adam"


def test_a_run_goes_on_from_the_step_before_a_damaged_one(tmp_path):
    def run(stop):
        model = new_model(0, keras.optimizers.SGD(momentum=0.5), run_eagerly=True)
        model.fit(X, Y, 24, 3, callbacks=[ManagerCheckpoint(tmp_path), stop], verbose=0)
        return all_of(model)

    expected = run(Signal())
    (data,) = tmp_path.glob("ckpt-3.data*")
    data.write_bytes(bytes(data.stat().st_size))
    with pytest.warns(Warning, match="3"):
        assert_same_tree(run(rest := Signal()), expected)
    assert rest.count == 1


def test_a_signal_after_a_failed_fit_reaches_the_programs_handler(trained, tmp_path):
    heard = []
    before = signal.signal(signal.SIGTERM, lambda *_: heard.append(True))
    failing = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: 1 / 0)
    try:
        with pytest.raises(ZeroDivisionError):
            trained.fit(X, Y, callbacks=[ManagerCheckpoint(tmp_path), failing], verbose=0)
        os.kill(os.getpid(), signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert heard
