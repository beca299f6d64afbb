"""Train a small network with Flax and optax. Kill it, and run it again on any number of devices.

    python examples/flax_regression.py FOLDER
    JAX_NUM_CPU_DEVICES=4 python examples/flax_regression.py FOLDER --steps 400

The weights and the moments are split among all devices, and are gathered for each step. Under a
cluster's launcher, add --distributed. The lines for checkpoints are marked.
"""

import argparse

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training import train_state
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import ckpt


class Network(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dropout(0.1, deterministic=False)(nn.relu(nn.Dense(64)(x)))
        return nn.Dense(16)(x)


class TrainState(train_state.TrainState):
    key: jax.Array


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save-every", type=int, default=20)
    parser.add_argument("--distributed", action="store_true")
    arguments = parser.parse_args()
    if arguments.distributed:
        jax.distributed.initialize()

    mesh = Mesh(np.array(jax.devices()), ("devices",))
    whole, split = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in ([], ["devices"]))
    network, adam = Network(), optax.adamw(optax.cosine_decay_schedule(1e-2, 1000))

    def create():
        params = network.init(jax.random.key(0), np.zeros((1, 16), "float32"))
        return TrainState.create(
            apply_fn=network.apply, params=params, tx=adam, key=jax.random.key(1)
        )

    def train(state):
        state = jax.lax.with_sharding_constraint(state, whole)
        key, data_key, dropout_key = jax.random.split(state.key, 3)
        x = jax.random.normal(data_key, (32, 16))

        def loss_of(params):
            return ((state.apply_fn(params, x, rngs=dropout_key) - abs(x)) ** 2).mean()

        loss, gradients = jax.value_and_grad(loss_of)(state.params)
        state = state.apply_gradients(grads=gradients, key=key)
        return jax.lax.with_sharding_constraint(state, whole), loss

    shardings = jax.tree.map(lambda leaf: split if leaf.ndim else whole, jax.eval_shape(create))
    state = jax.jit(create, out_shardings=shardings)()
    train = jax.jit(train, out_shardings=(shardings, whole), donate_argnums=0)

    with ckpt.CheckpointManager(arguments.folder) as manager:  # checkpoints
        done, state = manager.load_tree(like=state) or (0, state)  # checkpoints
        for step in range(done + 1, arguments.steps + 1):
            state, loss = train(state)
            if step % arguments.save_every == 0:
                manager.save_async(step, state)  # checkpoints
                print(f"step {step}: loss {float(loss):.4f}")


if __name__ == "__main__":
    main()
