"""`compat.train.Checkpoint` and its manager, by themselves and beside TensorFlow's."""

import copy
import gc
import runpy
from types import SimpleNamespace

import numpy as np
import pytest

import ckpt
from ckpt.compat import train
from tests.support import ROOT, assert_same


def variable(value, make=ckpt.Variable):
    return make(np.float32(value))


def model(library, make, offset):
    """Nested objects, a list, a dict with odd keys, a shared variable and a cycle."""
    shared = variable(offset, make)
    layers = [library.Checkpoint(w=variable([offset + n] * 2, make)) for n in range(2)]
    root = library.Checkpoint(layers=layers, named={"a/b.c": shared}, shared=shared)
    layers[0].parent = root
    return root


@pytest.fixture
def saved(tmp_path):
    root = model(train, ckpt.Variable, 10)
    root.optimizer = train.Module()
    root.optimizer.add_slot(root.layers[1].w, "m", 7)
    return root.save(tmp_path / "ckpt")


def test_saves_are_counted_across_restores(saved, tmp_path):
    root = model(train, ckpt.Variable, 0)
    root.restore(train.latest_checkpoint(tmp_path)).expect_partial()
    assert (saved, root.save(tmp_path / "ckpt")) == (f"{tmp_path}/ckpt-1", f"{tmp_path}/ckpt-2")
    assert train.latest_checkpoint(tmp_path) == f"{tmp_path}/ckpt-2"


def test_variables_are_restored_as_they_are_attached(saved):
    root = train.Checkpoint()
    status = root.restore(saved)
    with pytest.raises(AssertionError, match="none of the variables"):
        status.assert_nontrivial_match()
    root.optimizer, root.layers = train.Module(), [train.Module()]
    slot = root.optimizer.add_slot(w := variable([0, 0]), "m")
    root.layers[0].w = variable([0, 0])
    status.assert_existing_objects_matched()
    with pytest.raises(AssertionError, match="nothing took 'layers/1/w'"):
        status.assert_consumed()
    root.layers.append(SimpleNamespace(w=w))
    root.shared = variable(0)
    assert [root.layers[0].w[0], w[0], slot[0], root.shared] == [10, 11, 7, 10]
    status.assert_consumed()
    root.shared.assign(3)
    root.extra = variable(0)
    with pytest.raises(AssertionError, match="no value for 'extra'"):
        status.assert_consumed()
    assert root.shared == 3
    assert copy.deepcopy(root).layers[1].w[0] == 11


def test_unused_values_are_logged_unless_expected(saved, caplog):
    gc.collect()
    caplog.clear()
    train.Checkpoint(shared=variable(0)).restore(saved).expect_partial()
    gc.collect()
    assert not caplog.text
    train.Checkpoint(shared=variable(0)).restore(saved)
    gc.collect()
    assert "nothing took 'layers/0/w'" in caplog.text


@pytest.fixture
def renamed(tmp_path):
    """A restore that misses `net.new`, which was saved as `net.old`."""
    net = train.Checkpoint(old=variable([7, 7]), same=variable(1))
    path = train.Checkpoint(net=net).save(tmp_path / "ckpt")
    net = train.Checkpoint(new=variable([0, 0]), same=variable(0))
    return net, train.Checkpoint(net=net).restore(path)


@pytest.mark.parametrize(
    "use",
    [
        "net.new + 1",
        "net.new.gather([0])",
        "net.new.assign_add([1, 1])",
        "ckpt.ops.resource_apply_gradient_descent(net.new.handle, 1, [1, 1])",
        "net.write(tmp_path / 'again')",
    ],
)
def test_a_variable_that_a_restore_missed_cannot_be_used(renamed, tmp_path, use):
    net, _ = renamed
    with pytest.raises(ckpt.FailedPreconditionError, match=r"no 'new'.*'net/old'.*expect_partial"):
        exec(use)
    assert net.same == 1


@pytest.mark.parametrize(
    "answer",
    [
        "status.expect_partial()",
        "status.assert_nontrivial_match()",
        "net.new.assign([0, 0])",
        "net.old = variable([0, 0])",
    ],
)
def test_a_missed_variable_can_be_used_once_that_is_meant(renamed, answer):
    net, status = renamed
    exec(answer, globals(), {"net": net, "status": status})
    assert net.new.numpy().tolist() == [0, 0]


def test_a_later_variable_under_another_name_is_missed_too(saved):
    root = train.Checkpoint(layers=[train.Module()])
    root.restore(saved)
    root.layers[0].kernel = ckpt.PartitionedVariable(np.zeros(2), 2)
    with pytest.raises(ckpt.FailedPreconditionError, match="no 'kernel'"):
        root.layers[0].kernel.numpy()


def test_a_new_variable_needs_no_word_if_its_object_lacks_nothing(saved):
    root = model(train, ckpt.Variable, 0)
    root.layers[1].bias = variable(3)
    root.restore(saved)
    assert root.layers[1].bias == 3


def test_what_cannot_work_is_refused(saved):
    with pytest.raises(ValueError, match="shared"):
        train.Checkpoint(shared=variable([1, 2])).restore(saved)
    with pytest.raises(ValueError, match="step= is a int"):
        train.Checkpoint(step=3)
    with pytest.raises(AssertionError, match="no checkpoint"):
        train.Checkpoint().restore(None).assert_consumed()
    with pytest.raises(ckpt.NotFoundError):
        train.Checkpoint().restore(f"{saved}0")


@pytest.mark.heavy
def test_state_outside_variables_is_not_passed_over(tf, torch, saved, tmp_path):
    net, batches = torch.nn.Linear(1, 1), iter(tf.data.Dataset.range(3))
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)
    others = net, net.weight, torch.optim.Adam(net.parameters()), np.random.default_rng(0)
    for other in *others, batches, table:
        refused = pytest.raises(
            ckpt.InvalidArgumentError, match=f"'it' is a {type(other).__name__}"
        )
        with refused:
            train.Checkpoint(it=other)
        for holder in tf.Module(), train.Module():
            holder.w, holder.it = tf.Variable(1.0), other
            with refused:
                train.Checkpoint(net=holder).write(tmp_path / "lost")
            with refused:
                train.Checkpoint(layers=[holder]).restore(saved)
    assert not list(tmp_path.glob("lost*"))


def test_a_save_of_nothing_pushes_no_step_out(saved, tmp_path):
    with pytest.raises(ckpt.InvalidArgumentError, match="net/w= is a ndarray"):
        train.Checkpoint(net={"w": np.ones(2)})
    empty = train.Checkpoint(net=train.Module())
    with pytest.raises(ckpt.FailedPreconditionError, match="holds no variables"):
        train.CheckpointManager(empty, tmp_path, 1).save()
    with pytest.raises(ckpt.FailedPreconditionError, match="holds no variables"):
        empty.save(tmp_path / "ckpt")
    assert (train.latest_checkpoint(tmp_path), empty.save_counter) == (saved, 0)


def test_a_variable_takes_another_width_only_if_nothing_is_lost(tmp_path):
    stored = {"n": ckpt.Variable(np.int32(5)), "x": variable(0.1)}
    path = train.Checkpoint(**stored).save(tmp_path / "ckpt")
    wide = train.Checkpoint(n=ckpt.Variable(0), x=ckpt.Variable(np.float64(0)))
    wide.restore(path).assert_consumed()
    assert (wide.n, wide.x) == (5, np.float32(0.1))
    for wrong in np.float16(0), np.int32(0), np.zeros(2, np.float32):
        with pytest.raises(ckpt.InvalidArgumentError, match="x: saved float32") as caught:
            train.Checkpoint(x=ckpt.Variable(wrong)).restore(path)
        assert "=" not in str(caught.value)


def test_a_checkpoint_without_a_graph_is_matched_by_its_keys(tmp_path):
    path = ckpt.save(tmp_path / "m.safetensors", {"net": {"w": np.float32(4)}})
    net = {"w": variable(0)}
    train.Checkpoint(net=net).restore(path).assert_consumed()
    assert net["w"] == 4


@pytest.mark.heavy
@pytest.mark.parametrize("rooted", [False, True])
def test_tensorflow_writes_the_same_and_each_restores_the_other(tf, tmp_path, rooted):
    def made(library, make, offset):
        root = model(library, make, offset)
        return library.Checkpoint(root, more=variable(offset, make)) if rooted else root

    sides = [(train, ckpt.Variable), (tf.train, tf.Variable)]
    paths = [made(*side, 10).save(tmp_path / f"{n}/ckpt") for n, side in enumerate(sides)]
    assert_same(*(ckpt.load(path, exclude="_CHECK*") for path in paths))
    for side, path in zip(sides, paths[::-1], strict=True):
        root = made(*side, 0)
        root.restore(path).assert_consumed()
        assert ckpt.diff(root.write(tmp_path / "again"), path).equal


@pytest.mark.heavy
def test_the_manager_acts_as_tensorflows(tf, tmp_path, monkeypatch):
    def story(library, make, update_state):
        (folder := tmp_path / library.__name__).mkdir()
        monkeypatch.chdir(folder)
        for _ in range(2):
            root = library.Checkpoint(step=(step := make(np.int64(0))))
            options = {"step_counter": step, "checkpoint_interval": 2, "checkpoint_name": "m"}
            manager = library.CheckpointManager(root, "run", 2, **options)
            yield manager.restore_or_initialize()
            for _ in range(5):
                step.assign_add(1)
                yield manager.save()
            yield manager.save(70 + int(step), check_interval=False), manager.checkpoints
        update_state("run", "run/m-5", ["run/m-4"], all_model_checkpoint_timestamps=[1.0, 2.0])
        yield (folder / "run/checkpoint").read_text()

    theirs = list(story(tf.train, tf.Variable, tf.compat.v1.train.update_checkpoint_state))
    assert list(story(train, ckpt.Variable, train.update_checkpoint_state)) == theirs


def run_in_tensorflow(tf, example, directory, steps):
    """The example, with TensorFlow's variables, gradients, Adam and manager."""
    settings = {name.replace("beta", "beta_"): value for name, value in example["ADAM"].items()}
    settings["learning_rate"] = settings.pop("lr")
    adam = pytest.importorskip("tf_keras").optimizers.legacy.Adam(**settings)
    net = {name: tf.Variable(values) for name, values in example["first_weights"]().items()}
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(net=net, adam=adam), directory, 3)
    manager.checkpoint.restore(manager.latest_checkpoint).expect_partial()
    while int(adam.iterations) < steps:
        points, labels = example["rings"](int(adam.iterations))
        with tf.GradientTape() as tape:
            scores = tf.nn.relu(points @ net["w1"] + net["b1"]) @ net["w2"] + net["b2"]
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, scores))
        variables = list(net.values())
        adam.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
    manager.save(steps)


@pytest.mark.heavy
@pytest.mark.filterwarnings("error:step .* gets no object graph")
def test_the_example_and_tensorflow_finish_each_others_run(tf, tmp_path):
    pytest.importorskip("autograd")
    example = runpy.run_path(ROOT / "examples/numpy_classifier.py")
    assert example["run"](tmp_path / "unbroken", 100) > 0.95
    example["run"](tmp_path / "ours first", 50)
    run_in_tensorflow(tf, example, tmp_path / "ours first", 100)
    run_in_tensorflow(tf, example, tmp_path / "theirs first", 50)
    example["run"](tmp_path / "theirs first", 100)
    for name in ("ours first", "theirs first"):  # Keras keeps its settings in float32
        report = ckpt.diff(tmp_path / name, tmp_path / "unbroken", atol=1e-3, include="net/*")
        assert (report.equal, report.compared) == (True, 12)
