"""How checkpoints lay out buffers, for `roles_of`."""

from __future__ import annotations

import re

from ckpt.core.keys import readable_name
from ckpt.core.source import TensorInfo

_BUFFER_ENDINGS = (
    *("running_mean", "running_var", "moving_mean", "moving_variance", "mask", ".pe"),
    *("inv_freq", "freqs", "freqs_cis", "freqs_cos", "freqs_sin", "_cached"),
)
#: Where Flax, Keras and Lightning keep what is not trained.
_BUFFER_PLACE = re.compile(
    r"/(?:(?:batch_stats|non_trainable_variables|metrics_variables)/"
    r"|batch_normalization(?:_\d+)?/vars/[23]$)"
)
_LIGHTNING_STATE = "callbacks/", "loops/", "hyper_parameters/"


def is_buffer(key: str, info: TensorInfo) -> bool:
    name = readable_name(key).removesuffix(":0")
    return (
        name.endswith(_BUFFER_ENDINGS)
        or name.startswith(_LIGHTNING_STATE)
        or (len(info.shape) == 4 and name.endswith(".bias"))  # a causal mask, as GPT-2 has
        or bool(_BUFFER_PLACE.search(f"/{name}"))
    )
