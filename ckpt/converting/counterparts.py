"""Which tensor of a training step stands for each one that a model's folder stores.

A name is a key without what wrappers and libraries add to it. The model lies under one prefix of
the step's names, and the folder's may have a prefix of their own, as `bert.` is.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import product
from typing import NamedTuple

from ckpt.core.composite import Composite
from ckpt.core.geometry import Box
from ckpt.core.source import Infos, Source
from ckpt.edits.names.spellings import PLAIN, RENAMED, Spelling, spelled, spelling_of
from ckpt.edits.surgery.derived import Derived, DerivedSource, Stored
from ckpt.edits.surgery.parts import parts_of
from ckpt.edits.surgery.shapes import Reshaped

#: The kinds of PEFT adapter whose file is a part of the state dict.
ADAPTER_TYPES = "LORA", "ADALORA", "IA3", "LOHA", "LOKR", "OFT", "BOFT", "VERA", "TRAINABLE_TOKENS"
#: A part of such an adapter. In a live model, the adapter's name follows.
ADAPTER_PART = re.compile(
    r"(\.(?:modules_to_save|trainable_tokens_delta|ia3_l|(?:lora|hada|lokr|b?oft|vera)_\w+))"
    r"(?:\.(?!(?:weight|bias)$)([^.]+))?"
)
_ADAPTER = spelling_of(
    (ADAPTER_PART.pattern, r"\1"),
    (r"\.modules_to_save(?=\.)|\.base_layer(?=\.(weight|bias)$)", ""),
    (r"(\.lora_magnitude_vector)\.weight$", r"\1"),
)
_ONE_EXPERT = re.compile(r"\.experts\.\d+\.")
_FUSED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up|up|down)_proj")


class Counterparts(NamedTuple):
    #: For each key of the folder that the step has, all the step's keys that may be it.
    keys: dict[str, list[str]]
    #: The step's keys under the model's prefix.
    inside: set[str]


def counterparts(found: Infos, wanted: Infos, is_adapter: bool, component: str) -> Counterparts:
    """Of prefixes that fit equally well, one with `component` in it is taken, or else all."""
    plain = [*PLAIN, *(_ADAPTER if is_adapter else ())]
    best = _paired(found, wanted, plain, component)
    if len(best.keys) < len(wanted):
        renamed = _paired(found, wanted, [*plain, *RENAMED], component)
        best = max(best, renamed, key=lambda each: len(each.keys))
    return best


def with_experts_apart(source: Source, wanted: Infos) -> tuple[Source, dict[str, str]]:
    """transformers stacks a layer's experts on load, each with its gate's rows above the others.

    If the folder stores them apart, so does the result. Also gives the stack of each new key.
    """
    if not any(map(_ONE_EXPERT.search, wanted)) or any(map(_FUSED_EXPERTS.fullmatch, wanted)):
        return source, {}
    pieces, stacks = dict[str, Derived](), dict[str, str]()
    for key, info in source.infos().items():
        if (fused := _FUSED_EXPERTS.fullmatch(key)) and len(info.shape) == 3:
            (count, rows, columns), layers = info.shape, fused[2].split("_")
            if rows % len(layers):
                continue
            shape = rows // len(layers), columns
            boxes = {
                f"{fused[1]}.{expert}.{layer}_proj.weight": Box(
                    (expert, at * shape[0], 0), (1, *shape)
                )
                for expert, (at, layer) in product(range(count), enumerate(layers))
            }
            for name, part in zip(
                boxes, parts_of(Stored(source, key), [*boxes.values()]), strict=True
            ):
                pieces[name], stacks[name] = Reshaped(part, shape), key
    apart, gone = DerivedSource(source.about, pieces), set(stacks.values())
    homes = {
        key: (each, key) for each in (source, apart) for key in each.infos() if key not in gone
    }
    return Composite(source.about, [source, apart], homes), stacks


def _paired(found: Infos, wanted: Infos, spelling: Spelling, component: str) -> Counterparts:
    ours = _by_name(found, spelling)
    # A name that several tensors share says nothing, but PEFT may store one tensor twice.
    theirs = {
        key: name
        for name, keys in _by_name(wanted, spelling).items()
        if len({key.replace(".modules_to_save.", ".") for key in keys}) == 1
        for key in keys
    }
    ends = defaultdict(list)
    for key, name in theirs.items():
        ends[name].append(("", key))
        # A bare `.weight` would fit any layer.
        if name.count(".") > 2:
            cut = name.index(".", 1)
            ends[name[cut:]].append((name[:cut], key))

    names, shapes = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for name, keys in ours.items():
        for cut in (dot.start() for dot in re.finditer(r"\.", name)):
            for own, key in ends.get(name[cut:], ()):
                if not (own and name[:cut].endswith(own)):
                    names[name[:cut], own] += 1
                    shapes[name[:cut], own] += found[keys[0]].shape == wanted[key].shape
    scores = {
        (prefix, own): (count, not own, f".{component}." in f"{prefix}.", shapes[prefix, own])
        for (prefix, own), count in names.items()
    }
    top = max(scores.values(), default=None)
    places = [place for place, score in scores.items() if score == top]

    pairs: dict[str, list[str]] = {}
    for prefix, own in places:
        for key, name in theirs.items():
            within = prefix + name.removeprefix(own) if name.startswith(f"{own}.") else ""
            beside = prefix and prefix.rpartition(".")[0] + name  # a head, by its base model
            if keys := ours.get(within) or ours.get(beside, []):
                pairs[key] = list(dict.fromkeys([*pairs.get(key, ()), *keys]))
    prefixes = tuple(f"{prefix}." for prefix, _ in places)
    inside = {key for name, keys in ours.items() if name.startswith(prefixes) for key in keys}
    return Counterparts(pairs, inside)


def _by_name(keys: Iterable[str], spelling: Spelling) -> dict[str, list[str]]:
    by_name = defaultdict(list)
    for key in keys:
        by_name[spelled(key, spelling)].append(key)
    return by_name
