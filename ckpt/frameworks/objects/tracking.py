"""What the objects of TensorFlow and Keras hold, with the private names that this takes.

An object has two sets of children. Its own are ckpt's: they reach all its state, by names that are
the same in any process and on any backend. Those that `tf.train.Checkpoint` follows leave out a
Keras 3 layer's lists, metrics and seed generators, and lead from an optimizer to the weights.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ckpt.core.tree.containers import children
from ckpt.frameworks.tensorflow import Learned, is_a

LAYER, MODEL = "keras.Layer", "keras.Trainer"
#: Keras 3's state that TensorFlow does not save.
UNFOLLOWED = ("keras.Metric", "keras.SeedGenerator", "ckpt.Learned")
#: The part of it that a model computes its results without.
OPTIONAL = ("keras.Metric", "keras.SeedGenerator")
_KERAS = ("keras.KerasSaveable", "keras.BaseOptimizer", "keras.SeedGenerator")
_VARIABLES = ("tensorflow.Variable", "keras.Variable", "ckpt.Learned", "ckpt.Waiting")
_GENERATORS = ("numpy.Generator", "numpy.RandomState", "random.Random")
#: The weights that an optimizer trains, which are their model's to name.
TRAINED = "_trainable_variables"
#: A layer's lists of all that it holds, with the names that they are saved under.
_LISTS = {
    "_layers": "layers",
    TRAINED: "weights",
    "_non_trainable_variables": "buffers",
    "_seed_generators": "seed_generators",
    "_metrics": "metrics",
}
#: Second routes to the same state, and the metrics that `compile` makes, which each epoch resets.
_PASSED = (
    *("_self_", "_functional", "_operations", "_compile", "_loss_tracker", "_jax_state"),
    *("_torch_params", "_modules", "_parameters", "_buffers", "_ckpt_", "ddp_model"),
)
#: What a lookup layer works with while it adapts. The outcome is saved as `Learned`.
_ADAPTING = ("token_counts", "token_document_counts", "num_documents", "idf_weights")
WAITING, _LEARNED = "_ckpt_waiting", "_ckpt_learned"
#: What the Nadam of Keras 2 makes as it is built, and leaves out of its list.
UNLISTED = "_u_product"
_BASES = ("Optimizer", "OptimizerV2", "BaseOptimizer", "_BaseOptimizer")
V1 = "tensorflow.Optimizer"


class Waiting(np.ndarray):
    """Restored values for a variable that an optimizer has yet to make."""


class _Optimizer(NamedTuple):
    """The names by which one kind of optimizer lists its variables, and makes them."""

    listed: str
    build: str
    built: str


_OPTIMIZERS = {
    "keras.BaseOptimizer": _Optimizer("_variables", "build", "built"),
    "tf_keras._BaseOptimizer": _Optimizer("_variables", "build", "_built"),
    "tf_keras.OptimizerV2": _Optimizer("_weights", "_create_all_weights", "_slots"),
    V1: _Optimizer("_weights", "_create_slots", "_slots"),
}


def is_variable(value: object) -> bool:
    return is_a(value, *_VARIABLES) or hasattr(type(value), "__ckpt_value__")


def is_tracked(value: object) -> bool:
    """Whether a value is an object of TensorFlow or Keras, and no variable or plain container."""
    if is_a(value, "tensorflow.TrackableDataStructure") or is_variable(value):
        return False
    return is_a(value, *_KERAS) or hasattr(type(value), "_trackable_children")


def unwrapped(value: Any) -> Any:
    """The object that is saved in the place of a wrapper, such as Keras 2's for loss scaling."""
    return value._trackable if is_a(value, "tensorflow.DelegatingTrackableMixin") else value


def saves_itself(value: object) -> bool:
    """Whether a tracked object has state outside any variable, as an iterator or a table has."""
    if is_a(value, *_KERAS):
        return False
    internals = sys.modules["tensorflow"].__internal__.tracking
    return bool(internals.saveable_objects_from_trackable(value))


def optimizer_names(value: object) -> _Optimizer | None:
    names = next((names for kind, names in _OPTIMIZERS.items() if is_a(value, kind)), None)
    return names if names and (names.listed in vars(value) or is_a(value, V1)) else None


def optimizer_kind(optimizer: Any) -> str:
    """The class that decides what its moments mean: the first below those of all optimizers."""
    names = [each.__name__ for each in type(optimizer).__mro__]
    base = next(at for at, name in enumerate(names) if name in _BASES)
    return names[max(base - 1, 0)]


def listed_variables(optimizer: Any) -> list[Any]:
    """All that an optimizer has made. Slots come last, by name and then as their weights came."""
    names, attributes = optimizer_names(optimizer), vars(optimizer)
    assert names is not None
    slots = [slot for _, _, slot in sorted(slots_of(optimizer), key=lambda each: each[1])]
    if is_a(optimizer, V1):
        others = sorted(optimizer._non_slot_dict.items(), key=lambda item: item[0][0])
        return [*(variable for _, variable in others), *slots]
    known = set(map(id, slots))
    listed = [each for each in attributes[names.listed] if id(each) not in known]
    is_unlisted = UNLISTED in attributes and counts_products(optimizer)
    return [*listed, *([attributes[UNLISTED]] if is_unlisted else []), *slots]


def own_children(holder: Any) -> dict[str, Any]:
    """The children that hold state."""
    if not is_tracked(holder):
        return _holding(() if is_leaf(holder) else items_of(holder) or _loose_variables(holder))
    if is_a(holder, *_KERAS):
        found = _keras_children(holder)
    else:
        attributes = sorted(vars(holder).items())
        untracked = (each for each in attributes if not is_a(each[1], "tensorflow.Trackable"))
        found = _holding(each for each in untracked if children(each[1]) is None)
        found = followed_children(holder) | found
    if names := optimizer_names(holder):
        return _optimizer_children(holder, names, found)
    return found


def followed_children(holder: Any) -> dict[str, Any]:
    """The children that TensorFlow follows, or would follow if it were Keras's backend."""
    pairs: Iterable[tuple[Any, Any]]
    if not is_tracked(holder):
        pairs = own_children(holder).items()
    elif hasattr(holder, "_trackable_children"):
        pairs = holder._trackable_children().items()
        if is_unbuilt(holder):  # an optimizer of Keras 2 would give these children for ever
            vars(holder).pop("_coalesced_children", None)
    else:
        unlisted = _LISTS if is_a(holder, LAYER) else ()
        pairs = (
            (name, child)
            for name, child in _attributes(holder).items()
            if name in ("_functional", "_operations") or not name.startswith((*_PASSED, *unlisted))
            if not is_a(child, "keras.TrackedList", "keras.TrackedDict", "keras.TrackedOrderedDict")
        )
    found = _holding(each for each in pairs if not _is_adapting(holder, each[0]))
    found = {
        name: each for name, each in found.items() if is_followed(each) and not _is_plain(each)
    }
    if (names := optimizer_names(holder)) and names.listed == "_variables" and waiting(holder):
        found[names.listed] = _all_listed(holder)
    return found


def is_followed(value: object) -> bool:
    return not is_a(value, *UNFOLLOWED, "torch.Tensor") and not _is_other_state(value)


def slots_of(optimizer: Any) -> list[tuple[Any, str, Any]]:
    """For each slot of a legacy optimizer: its variable's identifier, its name, and the slot."""
    slots = vars(optimizer).get("_slots", {}) if is_tracked(optimizer) else {}
    found = [(key, name, slot) for key, named in slots.items() for name, slot in named.items()]
    return [(key, name, slot) for name, key, slot in found] if is_a(optimizer, V1) else found


def slot_identifier(variable: Any) -> Any:
    return getattr(variable, "_unique_id", None)


def is_buffer(variable: Any, holder: Any) -> bool:
    """Whether a variable was not made to be trained. A frozen layer's weights were."""
    if is_a(holder, LAYER) and is_a(variable, "keras.Variable"):
        return any(variable is each for each in holder._non_trainable_variables)
    return not getattr(variable, "trainable", False)


def is_unbuilt(holder: Any) -> bool:
    if names := optimizer_names(holder):
        return not getattr(holder, names.built, False)
    return is_a(holder, LAYER) and not holder.built


def prepare(holder: Any) -> None:
    """Have an object's variables hold its state. While `fit` runs on JAX, a model's do not."""
    if is_a(holder, MODEL) and (sync := getattr(holder, "state_sync", None)):
        sync()
    elif is_a(holder, "tf_keras.OptimizerV2") and optimizer_names(holder):
        _ = holder.iterations
        holder._create_hypers()


def counts_products(holder: object) -> bool:
    """The Nadam of Keras 2 compares a count of its calls, in Python, with its step."""
    return is_a(holder, "tf_keras.Nadam") and is_a(holder, "tf_keras._BaseOptimizer")


def trained_by(optimizer: Any) -> list[Any]:
    """The weights that an optimizer was built for, if it lists them."""
    return list(vars(optimizer).get(TRAINED, ())) if optimizer_names(optimizer) else []


def waiting(optimizer: Any) -> list[Waiting]:
    return list(vars(optimizer).get(WAITING, ()))


def _keras_children(holder: Any) -> dict[str, Any]:
    attributes, is_layer = _attributes(holder), is_a(holder, LAYER)
    lists = {name: attributes.pop(old, ()) for old, name in _LISTS.items()} if is_layer else {}
    if is_a(holder, "keras.Sequential"):
        lists["layers"] = holder.layers  # an input layer is added when it is built
    if is_a(holder, "keras.TorchModuleWrapper"):  # its parameters are among the weights
        buffers = {f"module.{name}": each for name, each in holder.module.named_buffers()}
        return _holding(lists.items()) | buffers
    names = (
        n for n in sorted(attributes) if not (n.startswith(_PASSED) or _is_adapting(holder, n))
    )
    found = _holding((name, attributes[name]) for name in names)
    if is_a(holder, "torch.Module"):
        tensors = {**holder._parameters, **holder._buffers}.items()
        passing = holder._non_persistent_buffers_set
        found |= {name: each for name, each in tensors if each is not None and name not in passing}
    if not optimizer_names(holder):
        found = {_public(name, found): child for name, child in found.items()}
    if learned := _learned(holder):
        found["learned"] = learned
    return found | {f"_{n}" if n in found else n: v for n, v in _holding(lists.items()).items()}


def _optimizer_children(holder: Any, names: _Optimizer, found: dict[str, Any]) -> dict[str, Any]:
    """Variables go by their place in the list, since their other names may not exist yet."""
    listed = _all_listed(holder)
    known = set(map(id, listed))

    def is_listed(value: Any) -> bool:
        if is_tracked(value) or (pairs := children(value)) is None:
            return value is None or id(value) in known
        return all(is_listed(item) for _, item in pairs)

    return {
        name: child
        for name, child in found.items()
        if name in ("_iterations", "iter", "_learning_rate")
        or not (name == TRAINED or is_listed(child))
    } | {names.listed: listed}


def _all_listed(optimizer: Any) -> list[Any]:
    return [*listed_variables(optimizer), *waiting(optimizer)]


def _attributes(holder: Any) -> dict[str, Any]:
    """On PyTorch, a layer keeps its inner layers apart."""
    return {**vars(holder), **vars(holder).get("_modules", {})}


def _public(name: str, taken: dict[str, Any]) -> str:
    plain = name.removeprefix("_")
    return name if plain in taken or not plain else plain


def _holding(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    return {str(name): unwrapped(child) for name, child in pairs if _holds_state(child)}


def _holds_state(value: Any, within: tuple[int, ...] = ()) -> bool:
    if value is None or isinstance(value, str | int | float) or id(value) in within:
        return False
    if is_a(value, "tensorflow.Trackable") or is_tracked(value) or is_leaf(value):
        return True
    pairs = items_of(value) or _loose_variables(value)
    return any(_holds_state(item, (*within, id(value))) for _, item in pairs)


def _is_plain(value: object) -> bool:
    return not (is_tracked(value) or is_leaf(value)) and children(value) is None


def items_of(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """A container's items, even if TensorFlow does not take it for one. None for all else."""
    if is_a(value, "tensorflow.ExponentialMovingAverage"):
        return list(enumerate(value._averages.values()))
    return list(enumerate(value)) if isinstance(value, deque) else children(value)


def _loose_variables(value: object) -> list[tuple[str, Any]]:
    """The variables on a plain object of the program's, which neither framework would save."""
    if str(type(value).__module__).startswith(("keras.", "tf_keras.", "tensorflow.", "builtins")):
        return []
    return [each for each in getattr(value, "__dict__", {}).items() if _has_variable(each[1])]


def _has_variable(value: object, within: tuple[int, ...] = ()) -> bool:
    """Whether it is a variable, or containers lead to one."""
    if isinstance(value, str | int | float) or id(value) in within:
        return False
    items = (item for _, item in items_of(value) or ())
    return is_variable(value) or any(_has_variable(item, (*within, id(value))) for item in items)


def is_leaf(value: object) -> bool:
    return is_variable(value) or is_a(value, "torch.Parameter") or _is_other_state(value)


def _is_other_state(value: object) -> bool:
    """Whether it is an object of another library that ckpt can save."""
    is_stateful = hasattr(type(value), "load_state_dict") or is_a(value, *_GENERATORS)
    return is_stateful and not is_tracked(value)


def _is_adapting(holder: object, name: str) -> bool:
    return name in _ADAPTING and is_a(holder, "keras.IndexLookup")


def _learned(layer: Any) -> Learned | None:
    """What `adapt` finds out. Where that was given as an argument, it is no state."""
    if is_a(layer, "keras.IndexLookup") and not layer._has_input_vocabulary:
        learned = Learned(partial(_vocabulary, layer), lambda saved: layer.set_vocabulary(**saved))
    elif is_a(layer, "keras.Discretization") and layer.num_bins is not None:
        learned = Learned(lambda: layer.bin_boundaries, partial(setattr, layer, "bin_boundaries"))
    else:
        return None
    kept: Learned = vars(layer).setdefault(_LEARNED, learned)
    return kept


def _vocabulary(layer: Any) -> dict[str, Any]:
    words = [w.item() if isinstance(w, np.generic) else w for w in layer.get_vocabulary()]
    if (weights := getattr(layer, "idf_weights_const", None)) is None:
        return {"vocabulary": words}
    return {"vocabulary": words, "idf_weights": weights.numpy().tolist()}
