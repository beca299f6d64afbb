"""How checkpoints lay out an averaged copy of a model, and which tensor each average follows."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from ckpt.core.keys import shared_start
from ckpt.core.source import Infos, Source
from ckpt.core.tree.role import Role

#: The word comes before the check of what precedes it, which makes a search much faster.
_AVERAGED_MODEL = re.compile(r"(?:ema|EMA|swa)(?<![^/._]...)(?<!non....)(?<!no_...)(?:_\w+)?[/.]")
#: torch_ema and diffusers list the averages in the order of the model's parameters.
_LISTED = re.compile(r"(.*\bshadow_params/)\d+", re.S)
#: With more, `ema` is the name of a layer. Each copy costs a pass over the keys.
_MOST_COPIES = 16
_OUTSIDE_MODELS = Role.OPTIMIZER_STATE, Role.COUNTER, Role.SETTING
#: Keras 3's name for an average, and Keras 2's.
_KERAS_AVERAGE = re.compile(r".*/([^/]+)_average|.*?/average/(.+)", re.S)
_KERAS_WEIGHT = re.compile(r"(?:^|/)(?:model_weights/[^/]+|trainable_variables)/(.+)", re.S)


def averaged_copies(
    source: Source, roles: Mapping[str, Role], saved_order: Sequence[str]
) -> tuple[dict[str, str], list[str]]:
    """The tensors of each averaged copy, with the key that each follows, and those of no model.

    `saved_order` has the keys as the program that saved them had them, if that is known.
    """
    infos = source.infos()
    copies, originals = _apart(infos, roles)
    pairs: dict[str, str] = {}
    unpaired = []
    for place, keys in copies.items() if len(copies) <= _MOST_COPIES else ():
        if _LISTED.fullmatch(keys[0]):
            found = _by_position(source, place, _parameters(source, roles, saved_order))
        else:
            found = _by_name(source, keys, originals)
        pairs |= found
        unpaired += [] if found else keys
    return pairs, unpaired


def _apart(infos: Infos, roles: Mapping[str, Role]) -> tuple[dict[str, list[str]], Infos]:
    """The keys of each copy by its place, and the tensors of all other models."""
    # PyTorch's `AveragedModel` keeps its count beside the copy, and ema-pytorch a flag beside both.
    counted, flagged = (
        tuple(key.removesuffix(name) for key in infos if key.endswith(name))
        for name in ("n_averaged", "initted")
    )
    flagged = tuple(place for place in flagged if f"{place}step" in infos)
    copies, originals = defaultdict(list), {}
    for key, role in roles.items():
        if role in _OUTSIDE_MODELS or "collected_params/" in key:
            continue
        start = len(next(filter(key.startswith, flagged))) if key.startswith(flagged) else 0
        if "shadow_params/" in key and (listed := _LISTED.fullmatch(key)):
            copies[listed[1]].append(key)
        elif key.startswith(counted):
            copies[next(filter(key.startswith, counted))].append(key)
        elif named := _AVERAGED_MODEL.search(key, start):
            copies[key[: named.end()]].append(key)
        elif role is Role.MOVING_AVERAGE:
            copies[key.partition("/")[0]].append(key)
        else:
            originals[key] = infos[key]
    return copies, originals


def _by_name(source: Source, keys: list[str], originals: Infos) -> dict[str, str]:
    """Nothing, unless just one model has all the copy's tensors, by name and by shape."""
    infos = source.infos()
    shared = shared_start(keys)
    home = shared[: max(shared.rfind("/"), shared.rfind(".")) + 1]
    names = [key.removeprefix(home) for key in keys]
    # LitEma keeps the averages as buffers, whose names cannot have dots.
    is_dotless = f"{home}num_updates" in infos and not any("." in name for name in names)
    models = {}
    for place in _places_of(max(names, key=len), originals, is_dotless):
        model = [place + name for name in names]
        if is_dotless:
            inside = (key for key in originals if key.startswith(place))
            spelled = _unique((key[len(place) :].replace(".", ""), key) for key in inside)
            model = [spelled.get(name, "") for name in names]
        pairs = dict(zip(keys, model, strict=True))
        if all(b in originals and infos[a].shape == infos[b].shape for a, b in pairs.items()):
            models[place] = pairs
    ties = source.ties() if len(models) > 1 else {}  # a model that was saved twice is one
    if len({tuple(ties.get(key, key) for key in each.values()) for each in models.values()}) != 1:
        return {}
    place, pairs = next(iter(models.items()))
    # What passed for a counter or a setting, such as `num_batches_tracked`, is the model's too.
    others = {key: place + key[len(home) :] for key in infos if place and key.startswith(home)}
    return {key: twin for key, twin in others.items() if twin in infos} | pairs


def _places_of(name: str, keys: Collection[str], is_dotless: bool) -> Iterable[str]:
    """The prefixes under which the keys have this name."""
    for key in keys:
        if key.endswith(name):
            if (place := key.removesuffix(name))[-1:] in ("", "/", "."):
                yield place
        elif is_dotless and key.replace(".", "").endswith(name):
            starts = (match.end() for match in re.finditer(r"^|[/.]", key))
            yield from (key[:at] for at in starts if key[at:].replace(".", "") == name)


def _parameters(
    source: Source, roles: Mapping[str, Role], saved_order: Sequence[str]
) -> Iterable[list[str]]:
    """For each state dict, what may be its parameters. A tied one counts once."""
    infos, ties = source.infos(), source.ties()
    models = defaultdict[str, dict[str, str]](dict)
    for key in saved_order:
        is_listed = "shadow_params/" in key or "collected_params/" in key
        is_state = is_listed or roles[key] in (Role.BUFFER, Role.OPTIMIZER_STATE)
        if infos[key].dtype.kind in ("float", "complex") and not is_state:
            models[key.rpartition("/")[0]].setdefault(ties.get(key, key), key)
    return [list(model.values()) for model in models.values()]


def _by_position(source: Source, place: str, models: Iterable[list[str]]) -> dict[str, str]:
    """Nothing, unless just one model has the list's shapes in order, and no more of them."""
    infos = source.infos()
    averages: list[str] = []
    while (key := f"{place}{len(averages)}") in infos:
        averages.append(key)
    shapes = [infos[key].shape for key in averages]
    wanted = set(shapes)
    alike = ([key for key in model if infos[key].shape in wanted] for model in models)
    fitting = [model for model in alike if [infos[key].shape for key in model] == shapes]
    return dict(zip(averages, fitting[0], strict=True)) if len(fitting) == 1 else {}


def lasting_averages(keys: Collection[str], optimizer: Collection[str]) -> dict[str, str | None]:
    """The averages that a loader expects in their place, with the key that each follows, if known.

    Keras's belong to its optimizer. MMEngine and Lightning's `WeightAveraging` save theirs as the
    `state_dict`, and put the trained weights aside.
    """
    found: dict[str, str | None] = {}
    marks = {
        "ema_state_dict/steps": "ema_state_dict/module.",
        "averaging_state/n_averaged": "current_model_state/",
    }
    for mark, aside in marks.items():
        for top in [key.removesuffix(mark) for key in keys if key.endswith(mark)]:
            trained = (key for key in keys if key.startswith(top + aside))
            found |= {f"{top}state_dict/{key.removeprefix(top + aside)}": key for key in trained}
    found = {average: weight for average, weight in found.items() if average in keys}
    weights = (match for match in map(_KERAS_WEIGHT.search, keys) if match)
    named = _unique((match[1].replace("/", "_"), match.string) for match in weights)
    for match in map(_KERAS_AVERAGE.fullmatch, optimizer if named else ()):
        if match:
            found[match[0]] = named.get((match[1] or match[2]).replace("/", "_")) or None
    return found


def _unique(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Each name's key, or "" if several have that name."""
    found: dict[str, str] = {}
    for name, key in pairs:
        found[name] = "" if name in found else key
    return found
