"""Run by `test_jax.py` on four devices, in one process and in two."""

import math
import sys
import time
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import core, nnx, struct
from flax.training.train_state import TrainState
from jax.experimental.multihost_utils import sync_global_devices
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import ckpt
from fixtures import make_frozen_types as frozen
from tests.frameworks.launching import join
from tests.variables.helpers import damage

TABLE = np.arange(8 * 12, dtype="f4").reshape(8, 12)


def sharding(mesh_shape, *spec):
    return NamedSharding(
        Mesh(np.reshape(jax.devices(), mesh_shape), ("a", "b")), PartitionSpec(*spec)
    )


def placed(array, how):
    return jax.make_array_from_callback(array.shape, how, array.__getitem__)


def abstract(array, how):
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=how)


def assert_holds(array, expected, how):
    assert array.sharding.is_equivalent_to(how, array.ndim) and array.dtype == expected.dtype
    for shard in array.addressable_shards:
        assert np.array_equal(shard.data, expected[shard.index])


def assert_equal(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert jnp.asarray(ours).dtype == jnp.asarray(theirs).dtype, (ours, theirs)
        assert jnp.all(ours == theirs), (ours, theirs)


@struct.dataclass
class Config:
    scale: object
    act: object = struct.field(pytree_node=False)


@jax.tree_util.register_pytree_node_class
class Opaque:
    def __init__(self, first, second):
        self.parts = first, second

    def tree_flatten(self):
        return self.parts, None

    @classmethod
    def tree_unflatten(cls, _, parts):
        return cls(*parts)


def train_states_and_other_pytrees(folder):
    tx = optax.MultiSteps(optax.inject_hyperparams(optax.sgd)(0.1, 0.5), 2)

    def fresh(seed):
        params = core.freeze({"w": jax.random.normal(jax.random.key(seed), (3,), jnp.bfloat16)})
        state = TrainState.create(apply_fn=abs, params=params, tx=tx)
        keys = jax.random.split(jax.random.key(seed, impl="rbg"))
        return state, Config(jnp.float32(seed), abs), Opaque(jnp.full(2, seed), None), keys

    state, *others = fresh(1)
    untrained = ckpt.save(folder / "untrained", (state, *others))
    trained = (jax.jit(lambda s: s.apply_gradients(grads=s.params))(state), *others)
    path = ckpt.save(folder / "trained", trained)
    assert {"0/params/w", "0/opt_state/acc_grads/w", "1/scale", "2/0"} < ckpt.open(path).keys()
    for like in (fresh(2), jax.eval_shape(fresh, 2)):
        assert_equal(ckpt.load_tree(path, like=like), trained)
        assert_equal(ckpt.load_tree(untrained, like=like), fresh(1))
    into = list(fresh(2))
    ckpt.restore(path, into)
    assert_equal(tuple(into), trained)
    with pytest.raises(ckpt.InvalidArgumentError, match=r"load_tree\(like=\)"):
        ckpt.restore(path, fresh(2))
    assert_equal(ckpt.load_tree(path, native=True)[3], trained[3])
    assert ckpt.load_tree(path)[3].dtype == np.uint32


def nnx_objects(folder):
    def fresh(seed):
        rngs = nnx.Rngs(seed)
        layers = nnx.Linear(2, 2, rngs=rngs), nnx.BatchNorm(2, rngs=rngs)
        model = nnx.Sequential(*layers, nnx.Dropout(0.5, rngs=rngs))
        return {"model": model, "optimizer": nnx.Optimizer(model, optax.adam(1), wrt=nnx.Param)}

    old = fresh(1)
    gradients = nnx.grad(lambda model: model(jnp.eye(2)).sum())(old["model"])
    old["optimizer"].update(old["model"], gradients)
    path, new = ckpt.save(folder / "nnx", old), fresh(2)
    model = new["model"]
    ckpt.restore(path, new)
    assert new["model"] is model
    like = nnx.eval_shape(lambda: fresh(3))
    for found in (new, ckpt.load_tree(path, like=like)):
        assert_equal(nnx.state(found), nnx.state(old))
    state = nnx.state(fresh(4)["model"])
    ckpt.restore(ckpt.save(folder / "state", nnx.state(model)), state)
    assert_equal(state, nnx.state(model))


def what_jax_would_get_wrong(folder):
    path = ckpt.save(folder / "wide", {"x": np.float64([1e-60])})
    with pytest.raises(ckpt.InvalidArgumentError, match="jax_enable_x64"):
        ckpt.load_tree(path, like={"x": jax.ShapeDtypeStruct((1,), np.float64)})
    with pytest.raises(ckpt.InvalidArgumentError, match="has no values"):
        ckpt.save(path, {"x": jax.ShapeDtypeStruct((1,), np.float32)})
    (gone := jnp.ones(2)).delete()
    with pytest.raises(ckpt.InvalidArgumentError, match=r"'x'.*donating"):
        ckpt.save(path, {"x": gone})


def the_frozen_notes(folder):
    loaded = ckpt.load_tree(frozen.PATH, include="frameworks/jax/*", native=True)
    assert repr(loaded["frameworks"]["jax"]) == repr([jnp.ones(2), jax.random.key(7)])


def donation(folder):
    how = sharding((2, 2), "a")
    bump = jax.jit(lambda x: x + 1, donate_argnums=0)
    large = np.arange(1 << 18, dtype="f4")
    saving = ckpt.save_async(folder / "donated", {"x": (x := placed(large, how))})
    bump(x).block_until_ready()
    loaded = ckpt.load_tree(saving.result(), like={"x": abstract(large, how)})
    assert_holds(bump(loaded["x"]), large + 1, how)  # replicas must not share what is donated


def eval_shape_under_a_mesh(folder):
    path = ckpt.save(folder / "explicit", [TABLE])
    with jax.set_mesh(jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Explicit,))):
        like = jax.eval_shape(lambda: [jnp.zeros((8, 12), out_sharding=PartitionSpec("x"))])
        (loaded,) = ckpt.load_tree(path, like=like)
    assert loaded.addressable_shards[1].data.tolist() == TABLE[2:4].tolist()


def shards_are_written_once_and_read_onto_any_mesh(folder):
    rows, everywhere = sharding((2, 2), "a"), sharding((2, 2))
    keys = jax.random.split(jax.random.key(0), 4)
    data = np.asarray(jax.random.key_data(keys))
    state = {"rows": placed(TABLE, rows), "copies": placed(-TABLE, everywhere), "step": 3}
    state |= {"keys": jax.random.wrap_key_data(placed(data, rows))}
    state |= {"empty": placed(TABLE[:, :0], rows)}
    path = ckpt.save(folder / "sharded", state)
    with ckpt.open(path) as saved:
        assert [shape for _, shape in saved.info("rows").slices] == [(4, 12)] * 2
    stored = b"".join(file.read_bytes() for file in folder.glob("sharded.data*"))
    assert stored.count(TABLE[4:].tobytes()) == stored.count((-TABLE).tobytes()) == 1
    for how in (sharding((1, 4), None, "b"), sharding((2, 2), "b", "a"), everywhere):
        like = {"rows": abstract(TABLE, how), "copies": placed(TABLE * 0, how), "step": 0}
        like |= {"keys": abstract(keys, rows), "empty": abstract(TABLE[:, :0], how)}
        loaded = ckpt.load_tree(path, like=like)
        assert_holds(loaded["rows"], TABLE, how)
        assert_holds(loaded["copies"], -TABLE, how)
        assert_holds(jax.random.key_data(loaded["keys"]), data, rows)
        assert loaded["step"] == 3 and loaded["empty"].shape == (8, 0)


def sharded_arrays_stay_weak(folder):
    how = sharding((2, 2), "a")
    weak = jax.jit(lambda: jnp.full((8, 12), 0.5), out_shardings=how)()
    path = ckpt.save(folder / "weak", [weak])
    for like in weak, jax.ShapeDtypeStruct((8, 12), "f4", sharding=how, weak_type=True):
        (loaded,) = ckpt.load_tree(path, like=[like])
        assert loaded.weak_type
        assert_holds(loaded, np.full((8, 12), 0.5, "f4"), how)
    if not jax.process_index():  # a process may restore its own shards without the others
        assert ckpt.load_tree(path, like=[weak])[0].addressable_shards[0].data[0, 0] == 0.5


def a_process_reads_only_its_shards(folder):
    how, totals = sharding((2, 2), "a"), []
    path = ckpt.save(folder / "rows", [placed(TABLE, how)])
    ckpt.load_tree(path, like=[abstract(TABLE, how)], progress=lambda done, _: totals.append(done))
    assert totals[-1] == TABLE.nbytes // jax.process_count()


def all_go_back_from_a_damaged_step(folder):
    manager, how = ckpt.CheckpointManager(folder / "run"), sharding((2, 2), "a")
    like = {"w": abstract(TABLE, how)}
    assert manager.load_tree(like=like) is None
    manager.save(1, {"w": placed(TABLE, how)}, metrics={"loss": 0.5})
    manager.save_async(2, {"w": placed(TABLE + math.pi, how)}).result()
    if not jax.process_index():
        damage(manager.path(2), (TABLE + math.pi)[4:])  # which only the last process reads
    sync_global_devices("damaged")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        step, loaded = manager.load_tree(like=like)
        assert step == manager.restore(like) == 1 and manager.metrics(1) == {"loss": 0.5}
    assert_holds(loaded["w"], TABLE, how)
    assert_holds(like["w"], TABLE, how)


def an_error_in_one_process_is_raised_in_all(folder):
    state = {"w": placed(TABLE, sharding((2, 2), "a")), "odd": abs if jax.process_index() else 0}
    with pytest.raises(ckpt.InvalidArgumentError, match="cannot save 'odd'"):
        ckpt.save(folder / "refused", state)
    with pytest.raises(ckpt.UnimplementedError, match="without the format npz"):
        ckpt.save(folder / "refused.npz", state)
    assert not list(folder.glob("refused*"))


def replicas_alone_need_no_other_process(folder):
    state = {"w": placed(TABLE, sharding((2, 2)))}
    if not jax.process_index():
        ckpt.save(folder / "alone", state)
    together = ckpt.distributed.jax.save(folder / "together", state)
    assert ckpt.diff(folder / "alone", together).equal


def background_saves_beside_collectives(folder):
    how = sharding((2, 2), "a")
    bump = jax.jit(lambda x: x + 1 + 0 * x.sum(), donate_argnums=0)
    x = placed(TABLE, how)
    with ckpt.CheckpointManager(folder / "behind", None) as manager:
        for step in range(8):
            manager.save_async(step, {"x": x})
            x = bump(x)
            sync_global_devices(f"step {step}")
    for step in range(8):
        assert ckpt.load(manager.path(step))["x"].tolist() == (TABLE + step).tolist()


def each_process_gets_its_own_value(folder):
    own = jax.process_index()
    path = ckpt.save(folder / "own", {"n": ckpt.distributed.PerRank(10 + own)})
    ckpt.restore(path, state := {"n": ckpt.distributed.PerRank(0)})
    assert state["n"].value == ckpt.load_tree(path, like=state)["n"].value == 10 + own


def a_process_takes_no_others_generators(folder):
    np.random.seed(own := jax.process_index())
    if not own:
        ckpt.save(folder / "generators", {"rng": ckpt.RandomState()})
    sync_global_devices("saved")
    state, flat = {"rng": ckpt.RandomState()}, ckpt.load(folder / "generators")
    if own:
        with pytest.raises(ckpt.InvalidArgumentError, match=r"ckpt\.distributed\.jax"):
            ckpt.save(folder / "generators", state)
        for saved in folder / "generators", ckpt.save(folder / "flat", flat):
            with pytest.raises(ckpt.InvalidArgumentError, match="rng/rank_1"):
                ckpt.restore(saved, state)
    assert ckpt.restore(folder / "generators", state, exclude="rng/rank_1/*").ok
    assert np.random.rand() == np.random.RandomState(own).rand()


def the_end_of_the_job_waits_for_a_background_save(folder):
    state = {"x": placed(TABLE, sharding((2, 2), "a"))}
    saving = ckpt.save_async(folder / "last", state, progress=lambda *_: time.sleep(0.3))
    jax.distributed.shutdown()
    assert ckpt.load(saving.result())["x"].tolist() == TABLE.tolist()


ALONE = [
    train_states_and_other_pytrees,
    nnx_objects,
    what_jax_would_get_wrong,
    the_frozen_notes,
    donation,
    eval_shape_under_a_mesh,
]
TOGETHER = [
    an_error_in_one_process_is_raised_in_all,
    replicas_alone_need_no_other_process,
    background_saves_beside_collectives,
    each_process_gets_its_own_value,
    a_process_takes_no_others_generators,
]
EITHER = [
    shards_are_written_once_and_read_onto_any_mesh,
    sharded_arrays_stay_weak,
    a_process_reads_only_its_shards,
    all_go_back_from_a_damaged_step,
    the_end_of_the_job_waits_for_a_background_save,
]

if __name__ == "__main__":
    join()
    for check in [*(ALONE if jax.process_count() == 1 else TOGETHER), *EITHER]:
        check(Path(sys.argv[1]))
    print("all passed")
