"""A job on a mesh that saves with ckpt, and resumes with Orbax alone from its converted step.

`python -m tests.formats.jax_resuming FOLDER`, with four devices.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax.training.train_state import TrainState
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import ckpt

MESH = Mesh(np.array(jax.devices()[:4]), "rows")
OPTIMIZER = optax.chain(
    optax.masked(optax.clip(1.0), {"w": True, "b": False}),
    optax.inject_hyperparams(optax.adamw)(0.1),
)


def placed(tree):
    def place(leaf):
        rows = PartitionSpec("rows") if jnp.ndim(leaf) == 2 else PartitionSpec()
        return jax.device_put(leaf, NamedSharding(MESH, rows))

    return jax.tree.map(place, tree)


def begin(seed):
    params = {"w": np.full((8, 3), seed, "f4"), "b": np.full(3, seed, jnp.bfloat16)}
    train = TrainState.create(apply_fn=None, params=params, tx=OPTIMIZER)
    return placed({"train": train, "key": jax.random.key(seed, impl="rbg")})


@jax.jit
def step(state):
    key, noise = jax.random.split(state["key"])
    x = jax.random.normal(noise, (8,))
    grads = jax.grad(lambda p: jnp.square(x @ p["w"] + p["b"]).sum())(state["train"].params)
    return {"train": state["train"].apply_gradients(grads=grads), "key": key}


def bits(state):
    leaves = jax.tree.leaves(state | {"key": jax.random.key_data(state["key"])})
    return [(leaf.dtype, np.asarray(leaf).tobytes()) for leaf in leaves]


def main(folder):
    state, target = (placed(step(begin(seed))) for seed in (1, 2))
    ckpt.save(folder / "step", state)
    for place in "bare", "run/1", "run/2/default":
        ckpt.convert(folder / "step", folder / place, format="orbax")
    abstract = jax.tree.map(ocp.utils.to_shape_dtype_struct, target)
    with ocp.StandardCheckpointer() as bare, ocp.CheckpointManager(folder / "run") as manager:
        assert list(manager.all_steps()) == [1, 2]
        resumed = [bare.restore(folder / "bare", each) for each in (target, abstract)]
        resumed += [manager.restore(n, args=ocp.args.StandardRestore(target)) for n in (1, 2)]
    for each in resumed:
        assert each["train"].params["w"].sharding == target["train"].params["w"].sharding
        assert bits(step(each)) == bits(step(state))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
