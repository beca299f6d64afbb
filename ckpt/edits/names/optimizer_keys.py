"""Telling weights from optimizer state and moving averages, by their names alone.

Keras's own `use_ema=True` stores its averages as unnamed optimizer variables, which cannot be
recognised.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping

from ckpt.core.keys import OBJECT_GRAPH_KEY, OPTIMIZER_SLOT, VALUE_SUFFIX, readable_name
from ckpt.core.source import TensorInfo

_OPTIMIZER = (
    r"(?:Lazy|Proximal|Cond)?(?:Adam(?:W|ax|WeightDecay)?|AdaMax|Nadam|Adagrad(?:DA)?|Adadelta"
    r"|Adafactor|Ftrl|Momentum|MomentumW|RMS[Pp]rop|SGDW?|LAMB|Lamb|LARS|Lion|RAdam|RectifiedAdam)"
    r"(?:Optimizer)?(?:_\d+)?"
)
# TF1 puts a slot under its variable's name, at times behind the scope of the training op.
_TF1_SLOT = re.compile(rf"(.+)(?:/{_OPTIMIZER}|/lamb_[mv]|_slot_(?:m|v[rc]?))", re.S)
_NAMED_AFTER = re.compile(r"(.+)/(?:adam_[mv]|adafactor_(?:m|v[rc]?))", re.S)
_BOOKKEEPING = re.compile(
    r"(?:^|[/._])(?:steps?|epochs?|iter|iterations?|count|counter|lr|learning_rate|eps|epsilon"
    r"|loss|loss_scale|score|num_batches_tracked|num_updates|n_averaged)(?::0)?$"
)
# Keras in graph mode puts a slot under the optimizer's name.
_GRAPH_MODE = re.compile(rf"(training(?:_\d+)?/)?{_OPTIMIZER}/(.+)", re.S)
_SETTINGS = re.compile(r"iter(ations?)?|lr|learning_rate|decay|beta_[12]|momentum|rho|epsilon")
# Names that no weight has.
_CERTAIN = re.compile(
    r"(?:^|/)beta[12]_power(?:_\d+)?$"
    r"|./(?:adam_[mv]|adafactor_(?:m|v[rc]?))$"
    r"|(?:^|[/.])(?:optimizer(?:s|_\d+|_weights|_state|_states|_state_dict)?|opt_state)[/.]"
    r"|[/.]state[/.].+[/.](?:exp_avg|exp_avg_sq|max_exp_avg_sq|momentum_buffer|square_avg)$"
)
# Pairs of keys that show an optimizer under any other name: Keras's old and new, PyTorch's.
_TELLTALES = [
    ("/iter", "/decay"),
    ("/iter", "/learning_rate"),
    ("/_iterations", "/_learning_rate"),
    ("/_iterations", "/_variables/1"),
    ("/_iterations", "/_variables/2"),
    ("/param_groups/0/lr", "/param_groups/0/params/0"),
]
_EMA = re.compile(
    rf"(.+)/ExponentialMovingAverage({re.escape(VALUE_SUFFIX)})?"
    rf"|(.+){re.escape(OPTIMIZER_SLOT)}.+/(?:average|ExponentialMovingAverage)"
    rf"({re.escape(VALUE_SUFFIX)})",
    re.S,
)


def roles_of(keys: Collection[str]) -> dict[str, str]:
    """What each key holds, unless that is a weight."""
    roles = dict.fromkeys(optimizer_state(keys), "optimizer")
    roles |= dict.fromkeys(moving_averages(keys), "moving average")
    return roles | {OBJECT_GRAPH_KEY: "bookkeeping"}


def moving_averages(keys: Collection[str]) -> dict[str, str]:
    """Each key that holds a moving average, with the key of the weight that it follows."""
    found = (_EMA.fullmatch(key) for key in keys if "verage" in key)
    return {match[0]: "".join(filter(None, match.groups())) for match in found if match}


def followers(keys: Collection[str]) -> dict[str, str]:
    """Each slot or moving average that is named after its variable, with the variable's key."""
    found = {}
    for key in keys:
        if OPTIMIZER_SLOT in key:
            stems = [key.partition(OPTIMIZER_SLOT)[0] + VALUE_SUFFIX]
        elif match := _TF1_SLOT.fullmatch(key) or _NAMED_AFTER.fullmatch(key):
            stems = [match[1].split("/", scopes)[-1] for scopes in range(4)]
        elif match := _GRAPH_MODE.fullmatch(key):
            stems = [match[2].rpartition("/")[0]]
        else:
            continue
        if variable := next((stem for stem in stems if stem in keys), None):
            found[key] = variable
    return found | {key: weight for key, weight in moving_averages(keys).items() if weight in keys}


def slots_of(
    infos: Mapping[str, TensorInfo], variables: Collection[str], among: Iterable[str]
) -> tuple[dict[str, str], list[str]]:
    """For an edit of these variables' shapes: the slots that can have it too, with their variable.

    Also the state that may need it, but has another shape or does not say whose it is.
    """
    if not variables:
        return {}, []
    owners, state = followers(infos), optimizer_state(infos)
    shapes = {infos[key].shape for key in variables if key not in state} - {()}
    following, behind = {}, []
    for key in among:
        owner, shape = owners.get(key, ""), infos[key].shape
        if owner in variables and shape == infos[owner].shape:
            following[key] = owner
        elif (owner in variables and shape) or (not owner and key in state and shape in shapes):
            behind.append(key)
    return following, behind


def bookkeeping(scalars: Collection[str], keys: Collection[str]) -> set[str]:
    """The scalars that count steps or steer the training, and so are not weights."""
    if not scalars:
        return set()
    state, slots = optimizer_state(keys), followers(keys)
    return {
        key
        for key in scalars
        if (key in state and key not in slots) or _BOOKKEEPING.search(readable_name(key))
    }


def optimizer_state(keys: Collection[str]) -> set[str]:
    """The keys that only training needs. Step counters and moving averages are not among them."""
    paths = {key: key.removesuffix(VALUE_SUFFIX).removesuffix(":0") for key in keys}
    known = set(paths.values())
    roots = _optimizer_roots(known)
    kept = {OBJECT_GRAPH_KEY, *moving_averages(keys)}
    return {key for key, path in paths.items() if key not in kept and _is_state(path, known, roots)}


def _is_state(path: str, known: set[str], roots: tuple[str, ...]) -> bool:
    if OPTIMIZER_SLOT in path:
        return True
    # Keras 3 optimizers list the model's own weights, which TensorFlow then saves under that list.
    if "/_trainable_variables/" in path:
        return False
    if path.startswith(roots) or _CERTAIN.search(path):
        return True
    if match := _TF1_SLOT.fullmatch(path):
        return _ends_in_known(match[1], known)
    if match := _GRAPH_MODE.fullmatch(path):
        return bool(match[1] or _SETTINGS.fullmatch(match[2])) or (
            match[2].rpartition("/")[0] in known
        )
    return False


def _ends_in_known(path: str, known: set[str]) -> bool:
    return any(path.split("/", scopes)[-1] in known for scopes in range(4))


def _optimizer_roots(paths: set[str]) -> tuple[str, ...]:
    """Where optimizers keep their own variables, each with a closing slash."""
    slots = (path.partition(OPTIMIZER_SLOT)[2] for path in paths)
    roots = {slot.rpartition("/")[0] for slot in slots}
    for one, other in _TELLTALES:
        candidates = (path.removesuffix(one) for path in paths if path.endswith(one))
        roots |= {root for root in candidates if root + other in paths}
    return tuple(f"{root}/" for root in roots if root)
