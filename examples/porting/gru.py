"""Keras 2's GRU, for `nn.GRU`. Keras has the update gate first, and PyTorch the reset gate."""

import numpy as np

import ckpt

CELL = "layer_with_weights-0/cell"
NAMES = [(f"^{CELL}/", ""), ("^kernel", "weight_ih"), ("^recurrent_kernel", "weight_hh")]
NAMES += [("$", "_l0")]


def port(src, dst, model):
    with ckpt.open(src, include=f"{CELL}/*") as c:
        update, reset, new = np.arange(c.info(f"{CELL}/kernel").shape[1]).reshape(3, -1)
        c = c.take(f"{CELL}/*", np.concatenate([reset, update, new]), axis=1)
        c = c.unstack(f"{CELL}/bias", into=[f"{CELL}/bias_ih", f"{CELL}/bias_hh"])
        c = c.transpose({"*kernel": (1, 0)})
        return ckpt.convert(c, dst, strip_suffixes=True, rename=NAMES, like=model.state_dict())
