"""Pairing the averages of an optimizer with `use_ema=True` with the weights in a `.keras` file.

The optimizer's variables are numbered and have no names:

    iteration | learning rate, unless a schedule | an average for each trainable weight | slots

The model's configuration tells which weights train, and in what order. That is believed only if it
accounts for every variable of the optimizer.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import islice
from typing import Any

from ckpt.core.dtypes import Array
from ckpt.core.keys import natural_order, some
from ckpt.core.source import Source, TensorInfo
from ckpt.edits.names.optimizer_keys import containers_above
from ckpt.errors import InvalidArgumentError

#: How many slots each optimizer keeps for a weight, and the options that each add one.
_SLOTS = {
    "SGD": 0,
    **dict.fromkeys(["Adagrad", "Lion", "RMSprop"], 1),
    **dict.fromkeys(["Adadelta", "Adam", "Adamax", "AdamW", "Ftrl", "Lamb", "Nadam"], 2),
}
_SLOT_OPTIONS = "momentum", "centered", "amsgrad", "gradient_accumulation_steps"
#: The layers inside Keras's own, in the order of their weights. A file has them sorted by name.
_INNER_LAYERS = {
    "MultiHeadAttention": ["query_dense", "key_dense", "value_dense", "output_dense"],
    "Bidirectional": ["forward_layer", "backward_layer"],
}
#: The layers whose last weights are statistics, with the count of those.
_STATISTICS = {"BatchNormalization": 2, "Normalization": 3}
_SAMPLE_SIZE = 1024
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])")


def averages_by_position(file: Source, model: Mapping[str, Any]) -> dict[str, str]:
    """Each average with its weight, given the content of `config.json`."""
    try:
        pairs = _paired(file.infos(), model)
        _check_frozen(file, pairs)
        return pairs
    except (LookupError, TypeError, AttributeError):
        cause = "its config.json is not laid out as Keras 3's"
    except ValueError as error:
        cause = str(error)
    raise InvalidArgumentError(
        f"{file.name}: cannot tell which weight each moving average follows: {cause}. Load it in "
        "Keras, and call model.optimizer.finalize_variable_values(model.trainable_variables)"
    )


def _paired(infos: Mapping[str, TensorInfo], model: Mapping[str, Any]) -> dict[str, str]:
    below = defaultdict(list)
    for key in sorted(infos, key=natural_order):
        for group in containers_above(key):
            below[group].append(key)
    state = below["optimizer/inner_optimizer/vars/"] or below["optimizer/vars/"]
    optimizer = (model.get("compile_config") or {}).get("optimizer")
    if not state or not isinstance(optimizer, dict):
        return {}
    optimizer = optimizer["config"].get("inner_optimizer", optimizer)
    kind, options = optimizer["class_name"], optimizer["config"]
    if not options.get("use_ema"):
        return {}
    if kind not in _SLOTS or "is_legacy_optimizer" in options:  # only Keras 2 has that option
        raise ValueError(f"ckpt does not know the variables of its optimizer, {kind}")

    layers = list(_trained_layers(model, "", below))
    count = sum(len(weights) for weights, _ in layers)
    first = 1 if isinstance(options["learning_rate"], dict) else 2
    for_each = 1 + _SLOTS[kind] + sum(bool(options.get(name)) for name in _SLOT_OPTIONS)
    if len(state) != first + count * for_each + (kind == "Nadam"):  # it has one more scalar
        raise ValueError(f"its optimizer was not built for the {count} weights that seem to train")
    averages, pairs = iter(state[first:]), dict[str, str]()
    for weights, is_ordered in layers:
        own = list(islice(averages, len(weights)))
        if not is_ordered:
            if len({infos[key].shape for key in weights}) < len(weights):
                raise ValueError(f"the order of {some(weights, 3)} is not on record")
            own, weights = (
                sorted(keys, key=lambda key: infos[key].shape) for keys in (own, weights)
            )
        pairs.update(zip(own, weights, strict=True))
    return pairs


def _check_frozen(file: Source, pairs: Mapping[str, str]) -> None:
    """If one layer was frozen after `compile` and its like thawed, only the values show that."""
    infos, trained, frozen = file.infos(), set(pairs.values()), defaultdict(list)
    for key, info in infos.items():
        is_kernel = len(info.shape) > 1 and info.size and not key.startswith("optimizer/")
        if is_kernel and key not in trained:
            frozen[info.shape].append(key)

    @cache
    def sample(key: str) -> Array:
        return next(file.chunks(key, _SAMPLE_SIZE))[1].astype(float)

    for average, weight in pairs.items():
        if (rivals := frozen.get(infos[weight].shape)) and sample(average).any():
            gaps = {key: abs(sample(key) - sample(average)).sum() for key in (weight, *rivals)}
            if (nearest := min(gaps, key=gaps.__getitem__)) != weight:
                raise ValueError(f"the one for {weight!r} looks more like the frozen {nearest!r}")


def _trained_layers(
    layer: Mapping[str, Any], path: str, below: Mapping[str, Sequence[str]]
) -> Iterator[tuple[Sequence[str], bool]]:
    """Each layer's trainable weights, and whether they are known to be in the optimizer's order."""
    kind, settings = layer["class_name"], layer["config"]
    if kind in ("Functional", "Sequential"):
        seen = Counter[str]()
        for inner in settings["layers"]:
            if ".ops" not in (inner.get("module") or ""):  # an operation is no layer
                name = _WORD_START.sub("_", inner["class_name"]).lower()
                number = f"_{seen[name]}" if seen[name] else ""
                seen[name] += 1
                yield from _trained_layers(inner, f"{path}layers/{name}{number}/", below)
    elif kind in _INNER_LAYERS and settings.get("trainable", True):
        for name in _INNER_LAYERS[kind]:
            yield below[f"{path}{name}/"], True
    elif settings.get("trainable", True):
        keys = [key for key in below[path] if not key.startswith("optimizer/")]
        keys = keys[: max(0, len(keys) - _STATISTICS.get(kind, 0))]
        places = [key.rpartition("/") for key in keys]
        yield keys, all(group == places[0][0] and name.isdigit() for group, _, name in places)
