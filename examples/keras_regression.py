"""Train with Keras, on any backend. Kill it at any time, and run it again to carry on.

    KERAS_BACKEND=jax python examples/keras_regression.py FOLDER

The lines for checkpoints are marked.
"""

import argparse

import keras
import numpy as np

from ckpt.integrations.keras import ManagerCheckpoint  # checkpoints

BATCHES, BATCH_SIZE = 4, 16


def train(folder, steps, save_every):
    keras.utils.set_random_seed(0)
    inputs = np.random.randn(BATCHES * BATCH_SIZE, 8).astype("float32")
    layers = [keras.layers.Dense(32, "relu"), keras.layers.Dropout(0.1), keras.layers.Dense(1)]
    model = keras.Sequential(layers)
    model.compile(keras.optimizers.AdamW(0.01), "mse")
    callbacks = [keras.callbacks.ReduceLROnPlateau("loss", patience=2)]
    callbacks.append(ManagerCheckpoint(folder, every_n_train_steps=save_every))  # checkpoints
    model.fit(inputs, inputs.sum(1), BATCH_SIZE, steps // BATCHES, callbacks=callbacks)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save-every", type=int, default=20)
    train(**vars(parser.parse_args()))
