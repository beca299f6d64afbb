"""NNX's variables and pure dicts, and weak types, on one device."""

import numpy as np
import pytest

import ckpt
from tests.support import assert_same

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def jax():
    return pytest.importorskip("jax")


@pytest.fixture(scope="module")
def nnx(jax):
    return pytest.importorskip("flax.nnx")


@pytest.fixture(scope="module")
def trained(jax, nnx):
    """Gives a model with statistics and random streams, and its optimizer, after `seed` steps."""
    import optax

    def make(seed):
        rngs = nnx.Rngs(seed)
        layers = nnx.Linear(2, 2, rngs=rngs), nnx.BatchNorm(2, rngs=rngs)
        model = nnx.Sequential(*layers, nnx.Dropout(0.5, rngs=rngs))
        optimizer = nnx.Optimizer(model, optax.adam(1), wrt=nnx.Param)
        for _ in range(seed):
            optimizer.update(model, nnx.grad(lambda model: model(np.eye(2)).sum())(model))
        return {"model": model, "optimizer": optimizer}

    return make


def pure(nnx, objects):
    return {name: nnx.to_pure_dict(nnx.state(each)) for name, each in objects.items()}


def assert_equal(jax, found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert ours.dtype == theirs.dtype and (ours == theirs).all()


@pytest.mark.parametrize("hold", [lambda v: {"w": v}, lambda v: (v,), lambda v: v])
def test_a_variable_is_restored_for_its_module(nnx, tmp_path, hold):
    old, new = (nnx.Linear(2, 3, rngs=nnx.Rngs(seed)) for seed in (0, 1))
    path, before = ckpt.save(tmp_path / "m", hold(old.kernel)), new.kernel[...]
    ckpt.load_tree(path, like=hold(new.kernel))
    assert new.kernel[...] is before
    assert ckpt.restore(path, hold(new.kernel)).ok
    assert_same(new.kernel[...], old.kernel[...])


def test_a_state_restores_the_module_that_it_came_from(jax, nnx, trained, tmp_path):
    old, new = trained(1), trained(0)
    path = ckpt.save(tmp_path / "m", old)
    ckpt.restore(path, {name: nnx.state(each) for name, each in new.items()})
    assert_equal(jax, pure(nnx, new), pure(nnx, old))


@pytest.mark.parametrize("order", [1, -1])
def test_one_variable_at_several_places_is_a_tie(nnx, tmp_path, order):
    def state(model, others):
        places = {"model": model, "same": nnx.state(model), "average": nnx.state(others)}
        return dict(list(places.items())[::order])

    old, other, new = (nnx.Linear(2, 3, rngs=nnx.Rngs(seed)) for seed in range(3))
    before = new.kernel[...]
    with pytest.raises(ckpt.InvalidArgumentError, match=r"(?s)different values.*average/kernel"):
        ckpt.restore(ckpt.save(tmp_path / "unequal", state(old, other)), state(new, new))
    assert new.kernel[...] is before
    ckpt.restore(ckpt.save(tmp_path / "equal", state(old, old)), tied := state(new, new))
    assert_same(new.kernel[...], old.kernel[...])
    assert tied["same"]["kernel"] is tied["average"]["kernel"] is new.kernel


@pytest.mark.parametrize("writer", ["ckpt", "orbax"])
def test_objects_and_states_take_a_pure_dict(jax, nnx, trained, tmp_path, writer):
    expected, path = pure(nnx, trained(1)), tmp_path / "pure"
    if writer == "ckpt":
        ckpt.save(path, expected)
    else:
        with pytest.importorskip("orbax.checkpoint").StandardCheckpointer() as checkpointer:
            checkpointer.save(path, expected)
    objects, states = trained(0), {name: nnx.state(each) for name, each in trained(0).items()}
    assert ckpt.restore(path, objects).ok and ckpt.restore(path, states).ok
    for found in objects, states, ckpt.load_tree(path, like=nnx.eval_shape(lambda: trained(0))):
        assert_equal(jax, pure(nnx, found), expected)


def test_a_pure_dict_takes_the_step_of_objects(jax, nnx, trained, tmp_path):
    path, into = ckpt.save(tmp_path / "m", old := trained(1)), pure(nnx, trained(0))
    assert_equal(jax, ckpt.load_tree(path, like=into), pure(nnx, old))
    assert ckpt.restore(path, into).ok
    assert_equal(jax, into, pure(nnx, old))


def test_a_value_with_more_beside_it_is_no_variable(tmp_path):
    path = ckpt.save(tmp_path / "m", {"n": 1, "loss": {"value": 1.0, "more": {"count": 2}}})
    assert ckpt.restore(path, {"n": 0, "loss": 0.0}, strict=False).missing == ("loss",)


def test_weak_types_come_back_as_they_were_saved(jax, tmp_path):
    weak, strong = jax.numpy.full(2, 0.5), jax.numpy.full(2, 0.5, "float32")
    path = ckpt.save(tmp_path / "m", {"weak": weak, "strong": strong})
    found = [ckpt.load_tree(path, native=True)]
    for leaf in weak, strong:
        into = {"weak": leaf, "strong": leaf}
        found += [ckpt.load_tree(path, like=like) for like in (into, jax.eval_shape(dict, into))]
        ckpt.restore(path, into)
        found.append(into)
    for tree in found:
        assert (tree["weak"].weak_type, tree["strong"].weak_type) == (True, False)
        assert tree["weak"].tolist() == [0.5, 0.5] and not tree["weak"].committed
    assert not ckpt.load_tree(path, native=True, cast="bf16")["weak"].weak_type
    assert type(ckpt.load_tree(path)["weak"]) is np.ndarray


def test_without_a_note_the_target_says_what_is_weak(jax, tmp_path):
    path = ckpt.save(tmp_path / "m", {"step": 3, "rate": np.float32(0.5), "w": np.float32(1)})
    like = {"step": jax.numpy.asarray(0), "rate": jax.numpy.asarray(0.0), "w": jax.numpy.ones(())}
    loaded = ckpt.load_tree(path, like=like)
    assert [each.weak_type for each in loaded.values()] == [True, True, False]


def test_a_module_with_tuples_for_names(jax, nnx, tmp_path):
    def make(seed):
        return nnx.SpectralNorm(nnx.Linear(4, 4, rngs=nnx.Rngs(seed)), rngs=nnx.Rngs(seed))

    old, new, batch = make(0), make(1), np.ones((2, 4), np.float32)
    old(batch)
    assert ckpt.restore(ckpt.save(tmp_path / "m", old), new).ok
    assert np.array_equal(new(batch), old(batch))


@pytest.mark.parametrize("is_weak", [False, True])
def test_a_pure_dicts_weak_type_reaches_the_module(jax, nnx, tmp_path, is_weak):
    values = {False: jax.numpy.float32(0.25), True: jax.numpy.asarray(0.5)}
    old, new = (nnx.Dict(rate=nnx.Param(values[each])) for each in (is_weak, not is_weak))
    ckpt.restore(ckpt.save(tmp_path / "m", nnx.to_pure_dict(nnx.state(old))), new)
    assert new.rate.get_value().weak_type == is_weak
