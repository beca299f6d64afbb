"""How each framework lays out optimizer state and moving averages, for `roles_of`."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import accumulate

from ckpt.core.keys import OBJECT_GRAPH_KEY, OPTIMIZER_SLOT, VALUE_SUFFIX
from ckpt.core.source import TensorInfo

_OPTIMIZER = (
    r"(?:Lazy|Proximal|Cond)?(?:Adam(?:W|ax|WeightDecay)?|AdaMax|Nadam|Adagrad(?:DA)?|Adadelta"
    r"|Adafactor|Ftrl|Momentum|MomentumW|RMS[Pp]rop|SGDW?|LAMB|Lamb|LARS|Lion|RAdam|RectifiedAdam)"
    r"(?:Optimizer)?(?:_\d+)?"
)
# TF1 puts a slot under its variable's name, at times behind the scope of the training op.
_TF1_SLOT = re.compile(rf"(.+)(?:/{_OPTIMIZER}|/lamb_[mv]|_slot_(?:m|v[rc]?))", re.S)
_NAMED_AFTER = re.compile(r"(.+)/(?:adam_[mv]|adafactor_(?:m|v[rc]?))", re.S)
# Keras in graph mode puts a slot under the optimizer's name.
_GRAPH_MODE = re.compile(rf"(training(?:_\d+)?/)?{_OPTIMIZER}/(.+)", re.S)
_SETTINGS = re.compile(r"iter(ations?)?|lr|learning_rate|decay|beta_[12]|momentum|rho|epsilon")
_TORCH_MOMENT = r"[/.](?:exp_avg|exp_avg_sq|max_exp_avg_sq|momentum_buffer|square_avg)$"
#: In an optimizer, the state for one weight. A scalar's has only its name to show that.
MOMENT = re.compile(rf"{_TORCH_MOMENT}|(?:^|/)(?:mu|nu|trace)/(?!value$)")
#: Keras 3 optimizers list the model's own weights, which TensorFlow then saves under that list.
LISTED_WEIGHTS = "/_trainable_variables/"
# Names that no weight has. In `flax.optim`, an optimizer's `target` is the model.
_CERTAIN = re.compile(
    r"(?:^|/)beta[12]_power(?:_\d+)?$"
    r"|./(?:adam_[mv]|adafactor_(?:m|v[rc]?))$"
    r"|(?:^|[/.])optimizer(?:s|_\d+|_weights|_variables|_state|_states|_state_dict)?[/.](?!target/)"
    r"|(?:^|[/._])opt_state[/.]"
    rf"|[/.]state[/.].+{_TORCH_MOMENT}"
)
# A PyTorch module may be called `optimizer` too. It has a `weight`, and none of the words below.
_MODULE = re.compile(r"((?:.*[/.])?optimizer(?:s|_\d+)?\.)(?:[^/]+\.)?weight(?:_[ih]h\w*)?", re.S)
_STATE_WORD = re.compile(r"\b(?:state|step|count|lr|(?:exp_avg|moment|master|param)\w*)\b")
_KERAS_ITERATION = re.compile(r"((?:.*/)?(?:\w*_)?opt(?:im|imizer)?(?:_\w*)?/)vars/0", re.S)
_FLAX_OPTIM = re.compile(r"((?:.*/)?state/)param_states/", re.S)
# Pairs of keys that show an optimizer under any other name: Keras's, and those of Optax's states.
_TELLTALES = [
    ("/iter", "/decay"),
    ("/iter", "/learning_rate"),
    ("/_iterations", "/_learning_rate"),
    ("/_iterations", "/_variables/1"),
    ("/_iterations", "/_variables/2"),
    ("/estim_lr", "/numerator_weighted"),
    ("/weight_sum", "/max_lr"),
    ("/notfinite_count", "/total_notfinite"),
    ("/count_m2", "/count"),
    ("/barf", "/lb"),
]
# Likewise for PyTorch's schedulers and scaler, and Flax's scaler.
_SCHEDULE_TELLTALES = [
    ("/last_epoch", "/_last_lr/0"),
    ("/_growth_tracker", "/scale"),
    ("/fin_steps", "/scale"),
]
_PARAM_GROUPS = re.compile(r"(.*[/.]|)param_groups[/.]\d+[/.]params\b", re.S)
# The fields of Optax's named tuples. Those of the second list tell only as a link of a chain.
_OPTAX_STATES = [
    {"count", "mu", "nu"},
    {"count", "mu", "nu", "nu_max"},
    {"count", "v_row", "v_col", "v"},
    {"count", "hyperparams"},
    {"mini_step", "gradient_step", "acc_grads"},
]
_OPTAX_LINKS = [{"count", "mu"}, {"nu"}, {"trace"}, {"sum_of_squares"}, {"e_g", "e_x"}]
_OPTAX_WRAPPED = {"inner_state", "inner_opt_state", "hyperparams_states", "skip_state"}
_OPTAX_FIELD = re.compile(r"/(?:count|mini_step|nu|trace|sum_of_squares|e_g)(?:/|$)")
_EMA = re.compile(
    rf"(.+)/ExponentialMovingAverage({re.escape(VALUE_SUFFIX)})?"
    rf"|(.+){re.escape(OPTIMIZER_SLOT)}.+/(?:average|ExponentialMovingAverage)"
    rf"({re.escape(VALUE_SUFFIX)})",
    re.S,
)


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


def containers_above(key: str) -> list[str]:
    """The containers that hold a key, from the top down, each with a closing slash but the top."""
    return list(accumulate((f"{name}/" for name in key.split("/")[:-1]), initial=""))


def schedules(keys: Collection[str]) -> list[str]:
    """The keys of learning rate schedulers and loss scalers."""
    roots = _roots_with(_SCHEDULE_TELLTALES, set(keys))
    return [key for key in keys if key.startswith(roots)] if roots else []


def optimizer_state(keys: Collection[str]) -> set[str]:
    """The keys that only training needs. Step counters and moving averages are not among them."""
    paths = {key: key.removesuffix(VALUE_SUFFIX).removesuffix(":0") for key in keys}
    known = set(paths.values())
    roots = _optimizer_roots(known)
    kept = {OBJECT_GRAPH_KEY, *moving_averages(keys), *_in_modules(keys)}
    return {key for key, path in paths.items() if key not in kept and _is_state(path, known, roots)}


def keras_optimizers(infos: Mapping[str, TensorInfo]) -> list[str]:
    """The variables of optimizers such as a GAN's `d_optimizer`, whose first counts the steps."""
    firsts = (_KERAS_ITERATION.fullmatch(key) for key in infos if key.endswith("/vars/0"))
    counts = (match for match in firsts if match and not infos[match[0]].shape)
    roots = tuple(match[1] for match in counts if infos[match[0]].dtype.kind == "int")
    return [key for key in infos if key.startswith(roots)] if roots else []


def _in_modules(keys: Collection[str]) -> Iterator[str]:
    named = [key for key in keys if "optimizer" in key]
    for module in {match[1] for match in map(_MODULE.fullmatch, named) if match}:
        below = [key for key in named if key.startswith(module)]
        if not any(_STATE_WORD.search(key, len(module)) for key in below):
            yield from below


def _is_state(path: str, known: set[str], roots: tuple[str, ...]) -> bool:
    if OPTIMIZER_SLOT in path:
        return True
    if LISTED_WEIGHTS in path:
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
    found = {f"{root}/" for root in roots if root} | _optax_roots(paths)
    found |= {m[1] for p in paths if "param_states" in p and (m := _FLAX_OPTIM.match(p))}
    for match in filter(None, (_PARAM_GROUPS.match(p) for p in paths if "param_groups" in p)):
        # At the top, a model may lie beside them too.
        found |= {match[1]} if match[1] else {"state/", "state.", "param_groups"}
    return (*found, *_roots_with(_TELLTALES, paths))


def _roots_with(telltales: list[tuple[str, str]], paths: set[str]) -> tuple[str, ...]:
    roots, endings = set(), tuple(one for one, _ in telltales)
    likely = [path for path in paths if path.endswith(endings)]
    for one, other in telltales:
        candidates = (path.removesuffix(one) for path in likely if path.endswith(one))
        roots |= {root for root in candidates if root + other in paths}
    return tuple(f"{root}/" for root in roots if root)


def _optax_roots(paths: set[str]) -> set[str]:
    """The containers that have just the fields of one of Optax's states."""
    if not any(_OPTAX_FIELD.search(f"/{path}") for path in paths):
        return set()
    fields = defaultdict(set)
    for path in paths:
        for container, name in zip(containers_above(path), path.split("/"), strict=True):
            fields[container].add(name)
    chains = {root: link[1] for root in fields if (link := re.fullmatch(r"(.*/|)\d+/", root))}
    roots = {root for root, names in fields.items() if names - _OPTAX_WRAPPED in _OPTAX_STATES}
    roots |= {root for root in chains if fields[root] in _OPTAX_LINKS}
    known = {chains[root] for root in roots if root in chains}
    # A schedule's count, or an average of the updates, in the same chain.
    return roots | {
        root for root in chains if chains[root] in known and fields[root] <= {"count", "ema"}
    }
