"""How checkpoints lay out buffers and averaged models, for `roles_of`."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Mapping

from ckpt.core.keys import readable_name
from ckpt.core.source import TensorInfo
from ckpt.core.tree.role import Role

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
#: The word comes before the check of what precedes it, which makes a search much faster.
_AVERAGED_MODEL = re.compile(r"(?:ema|EMA|swa)(?<![^/._]...)(?<!non....)(?<!no_...)(?:_\w+)?[/.]")
#: With more, `ema` is the name of a layer. Each copy costs a pass over the keys.
_MOST_COPIES = 16


def is_buffer(key: str, info: TensorInfo) -> bool:
    name = readable_name(key).removesuffix(":0")
    return (
        name.endswith(_BUFFER_ENDINGS)
        or name.startswith(_LIGHTNING_STATE)
        or (len(info.shape) == 4 and name.endswith(".bias"))  # a causal mask, as GPT-2 has
        or bool(_BUFFER_PLACE.search(f"/{name}"))
    )


def averaged_copies(infos: Mapping[str, TensorInfo], roles: Mapping[str, Role]) -> dict[str, str]:
    """The tensors of each averaged copy of a model, with the key of the one that each follows."""
    # PyTorch's `AveragedModel` keeps its count beside the copy.
    counted = tuple(key.removesuffix("n_averaged") for key in infos if key.endswith("n_averaged"))
    copies, originals = defaultdict(list), {}
    outside_models = Role.OPTIMIZER_STATE, Role.COUNTER, Role.SETTING
    for key, role in roles.items():
        if role in outside_models:
            continue
        if key.startswith(counted):
            copies[next(filter(key.startswith, counted))].append(key)
        elif named := _AVERAGED_MODEL.search(key):
            copies[key[: named.end()]].append(key)
        elif role is Role.MOVING_AVERAGE:
            copies[key.partition("/")[0]].append(key)
        else:
            originals[key] = infos[key]
    pairs: dict[str, str] = {}
    for keys in copies.values() if len(copies) <= _MOST_COPIES else ():
        pairs |= _paired({key: infos[key] for key in keys}, originals)
    return pairs


def _paired(copy: Mapping[str, TensorInfo], originals: Mapping[str, TensorInfo]) -> dict[str, str]:
    """Nothing, unless just one place has all the copy's tensors, by name and by shape."""
    shared = os.path.commonprefix(list(copy))  # noqa: RUF071  # keys are no paths
    start = max(shared.rfind("/"), shared.rfind(".")) + 1
    shapes = {key[start:]: info.shape for key, info in copy.items()}
    first = next(iter(shapes))
    places = [
        place
        for place in (key.removesuffix(first) for key in originals if key.endswith(first))
        if place[-1:] in ("", "/", ".")
        and all(place + n in originals and originals[place + n].shape == shapes[n] for n in shapes)
    ]
    return {key: places[0] + key[start:] for key in copy} if len(places) == 1 else {}
