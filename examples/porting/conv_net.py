"""Keras 2's Conv2D, BatchNormalization, Flatten and Dense, for the same in `nn.Sequential`."""

import numpy as np

import ckpt

CONV, NORM, DENSE = (f"layer_with_weights-{number}" for number in range(3))
NAMES = [(f"^{CONV}/", "0."), (f"^{NORM}/", "1."), (f"^{DENSE}/", "4.")]
NAMES += [("kernel|gamma", "weight"), ("beta", "bias"), ("moving", "running"), ("variance", "var")]


def port(src, dst, model):
    with ckpt.open(src, include="layer_with_weights-*") as c:
        channels = c.info(f"{CONV}/kernel").shape[-1]
        kernel = f"{DENSE}/kernel"
        inputs, outputs = c.info(kernel).shape
        # Keras flattens with the channels last, and PyTorch with the channels first.
        c = c.reshape({kernel: (-1, channels, outputs)})
        c = c.transpose({kernel: (2, 1, 0), f"{CONV}/kernel": (3, 2, 0, 1)})
        c = c.reshape({kernel: (outputs, inputs)}) | {f"{NORM}/num_batches_tracked": np.array(0)}
        return ckpt.convert(c, dst, strip_suffixes=True, rename=NAMES, like=model.state_dict())
