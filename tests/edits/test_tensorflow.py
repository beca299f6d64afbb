"""What `convert` writes, restored by TensorFlow itself."""

import numpy as np
import pytest

import ckpt
from tests.support import assert_same

pytestmark = pytest.mark.heavy


def network(tf, names=("w", "b"), value=0.0):
    net = tf.Module()
    for number, name in enumerate(names):
        setattr(net, name, tf.Variable(tf.fill([3, 2], value * (number + 1))))
    return net


def train(tf, optimizer, variables):
    optimizer.apply_gradients([(tf.ones_like(variable), variable) for variable in variables])


@pytest.fixture(params=["slots", "variables"])
def new_optimizer(request, tf):
    keras2 = pytest.importorskip("tf_keras", reason="needs Keras 2: pip install tf_keras")
    return (keras2.optimizers.legacy if request.param == "slots" else keras2.optimizers).Adam


@pytest.fixture
def trained(tf, new_optimizer, tmp_path):
    net, optimizer = network(tf, value=1.5), new_optimizer()
    train(tf, optimizer, [net.w, net.b])
    return tf.train.Checkpoint(net=net, opt=optimizer).save(str(tmp_path / "in")), net, optimizer


@pytest.mark.parametrize(
    "rename",
    [
        [("^net/", "model/"), ("/w/", "/weight/")],
        [("^net/", "model/"), ("/w$", "/weight")],
        {"net/w": "model/weight", "net/b": "model/b"},
    ],
)
def test_renamed(tf, trained, new_optimizer, rename, tmp_path):
    path, net, optimizer = trained
    out = ckpt.convert(path, tmp_path / "out", rename=rename)
    fresh, fresh_optimizer = network(tf, ("weight", "b")), new_optimizer()
    for _ in range(3):
        train(tf, fresh_optimizer, [fresh.weight, fresh.b])
    tf.train.Checkpoint(model=fresh, opt=fresh_optimizer).restore(out).assert_consumed()
    assert_same(fresh.weight.numpy(), net.w.numpy())
    assert_same(fresh.b.numpy(), net.b.numpy())
    for restored, saved in zip(fresh_optimizer.variables(), optimizer.variables(), strict=True):
        assert_same(restored.numpy(), saved.numpy())


def test_swapped_names_swap_the_values(tf, trained, tmp_path):
    path, net, _ = trained
    swap = {"net/w": "net/b", "net/b": "net/w"}
    out = ckpt.convert(path, tmp_path / "out", rename=swap, strip_optimizer=True)
    fresh = network(tf)
    tf.train.Checkpoint(net=fresh).restore(out).assert_consumed()
    assert_same([fresh.w.numpy(), fresh.b.numpy()], [net.b.numpy(), net.w.numpy()])


@pytest.mark.parametrize("edit", [{"strip_optimizer": True}, {"include": ["net/[wb]", "save_c*"]}])
def test_stripped_in_place(tf, trained, edit):
    path, net, _ = trained
    ckpt.convert(path, path, overwrite=True, **edit)
    assert len(tf.train.list_variables(path)) == 4
    fresh = network(tf)
    tf.train.Checkpoint(net=fresh).restore(path).assert_consumed()
    assert_same([fresh.w.numpy(), fresh.b.numpy()], [net.w.numpy(), net.b.numpy()])


def test_a_dropped_weight_is_noticed(tf, trained, tmp_path):
    out = ckpt.convert(trained[0], tmp_path / "out", exclude="net/b", strip_optimizer=True)
    status = tf.train.Checkpoint(net=network(tf)).restore(out).expect_partial()
    with pytest.raises(AssertionError, match="not bound to checkpointed values"):
        status.assert_existing_objects_matched()


def test_stripping_a_keras_3_optimizer_keeps_the_weights_stored_under_it(tf, tmp_path):
    keras = pytest.importorskip("keras", reason="needs Keras 3")

    def model():
        return keras.Sequential([keras.Input((3,)), keras.layers.Dense(4), keras.layers.Dense(2)])

    net, optimizer = model(), keras.optimizers.Adam()
    train(tf, optimizer, net.trainable_variables)
    path = tf.train.Checkpoint(net=net, optimizer=optimizer).save(str(tmp_path / "in"))
    out = ckpt.convert(path, tmp_path / "out", strip_optimizer=True)
    assert len(ckpt.open(out)) == 6
    fresh = model()
    tf.train.Checkpoint(net=fresh).restore(out).assert_existing_objects_matched().expect_partial()
    assert_same(fresh(np.ones((1, 3))).numpy(), net(np.ones((1, 3))).numpy())


def test_cast_transposed_and_partitioned(tf, tmp_path):
    array = np.arange(20.0).reshape(4, 5)
    edits = {"cast": "float32", "transpose": {"w": (1, 0)}, "partition": {"w": (3, 1)}}
    out = ckpt.convert(ckpt.save(tmp_path / "in", {"w": array}), tmp_path / "out", **edits)
    assert_same(tf.train.load_variable(out, "w"), array.T.astype(np.float32))
