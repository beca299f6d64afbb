"""Keras 2's LSTM, for `nn.LSTM`. Their gates are in the same order, but PyTorch has two biases."""

import numpy as np

import ckpt

CELL = "layer_with_weights-0/cell"
NAMES = [(f"^{CELL}/", ""), ("^kernel", "weight_ih"), ("^recurrent_kernel", "weight_hh")]
NAMES += [("^bias$", "bias_ih"), ("$", "_l0")]


def port(src, dst, model):
    with ckpt.open(src, include=f"{CELL}/*") as c:
        c = c.transpose({"*kernel": (1, 0)}) | {f"{CELL}/bias_hh": np.zeros_like(c[f"{CELL}/bias"])}
        return ckpt.convert(c, dst, strip_suffixes=True, rename=NAMES, like=model.state_dict())
