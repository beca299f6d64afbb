"""`fit_to`: a training step's tensors, as the folder of a model or an adapter stores them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple, TypeVar

from ckpt.converting.counterparts import (
    ADAPTER_PART,
    ADAPTER_TYPES,
    counterparts,
    with_experts_apart,
)
from ckpt.converting.like import refuse_differences
from ckpt.core.composite import Composite
from ckpt.core.keys import shared_start, some
from ckpt.core.source import Infos, Source, TensorInfo
from ckpt.core.tree.role import Role
from ckpt.core.tree.value import Tree
from ckpt.edits.cast import cast
from ckpt.edits.names.empty_weights import is_ungathered
from ckpt.edits.names.roles import roles_of
from ckpt.errors import FailedPreconditionError
from ckpt.storage.digests import digest_of

_Trait = TypeVar("_Trait")

#: Why a partial fit leaves out a weight. The caller must see that another component takes it.
UNUSED = "not in this component"
FROZEN_BASE = "part of the base model"

#: The buffers that no training changes, and that only some versions of a library store.
_CONSTANT = re.compile(
    r"(?:^|[./])(?:position_ids|token_type_ids|(?:original_)?inv_freq|masked_bias|causal_mask"
    r"|relative_position_index|_float_tensor|num_batches_tracked)$"
)
#: Heads and embeddings are all that is worth comparing where no tie was recorded.
_HEAD = re.compile(r"(?:head|proj_out|decoder|vocab_projector|output_projection)\.weight$")
_EMBEDDING = re.compile(r"(?:embed\w*|shared|wte)\.weight$")
_HEAD_BIAS = re.compile(r"(?:lm_head|decoder|predictions)\.bias$")
#: Weights that published folders store, though these classes have no place for them.
_SPARE = {
    r"For(MaskedLM|TokenClassification|QuestionAnswering)\b": r"\.(pooler|seq_relationship)\.",
    r"T5": r"\.EncDecAttention\.relative_attention_bias\.",
}
#: Weights that these classes load, though their published folders lack them.
_OPTIONAL = {r"Wav2Vec2|Hubert|WavLM": r"masked_spec_embed$", r"Marian": r"\.embed_positions\."}
#: Where PEFT keeps a module as it was, beside the copy that it trains.
UNUSED_COPY = ".original_module."
_BASE_WEIGHT = re.compile(r"\.base_layer\.(?!bias)\w+$")
_LORA_FACTOR = re.compile(r"\.lora_(embedding_)?A\.")

_CHOOSE = "name one with subtree= (--subtree), or take the averages with use_ema= (--use-ema)"
_UNTIE = (
    "If they are to differ, give a folder whose model was saved with tie_word_embeddings=False."
)


class Fitted(NamedTuple):
    source: Source
    #: The step's key behind each new one. A constant that comes from the folder has none.
    origins: dict[str, str]
    #: The step's keys that are left out, each with the reason.
    dropped: dict[str, str]


def matches(source: Source, like: Source, config: Mapping[str, Any], component: str = "") -> int:
    """How many of the folder's tensors the step has, by name and shape. No values are read."""
    wanted = like.infos()
    found = with_experts_apart(source, wanted)[0].infos()
    pairs = counterparts(found, wanted, "peft_type" in config, component).keys
    return sum(found[keys[0]].shape == wanted[key].shape for key, keys in pairs.items())


def fit_to(
    source: Source,
    like: Source,
    config: Mapping[str, Any],
    *,
    keep_dtypes: Container[str] = (),
    partial: bool = False,
    component: str = "",
) -> Fitted:
    """`like` has the folder's weights, and `config` is its model's or its adapter's.

    Floats get the dtypes of `like`, but for the keys in `keep_dtypes`.
    With `partial`, weights that have no place in `like` are dropped as `UNUSED`, and not refused.
    `component` is what the step may call this one, such as "text_encoder" or "2".
    """
    is_adapter = "peft_type" in config
    step, stacks = with_experts_apart(source, like.infos())
    found, wanted = step.infos(), dict(like.infos())
    pairs, inside = counterparts(found, wanted, is_adapter, component)
    origins = {key: keys[0] for key, keys in pairs.items()}
    rest = set(found).difference(*pairs.values())
    for key in origins if is_ungathered(like) else ():  # it still has the names and the dtypes
        wanted[key] = replace(wanted[key], shape=found[origins[key]].shape)
    for key in _listed(_OPTIONAL, config, rest & inside):
        name, neighbour = _beside(key, origins)
        origins[name], wanted[name] = key, replace(found[key], dtype=wanted[neighbour].dtype)
    for key in _listed(_SPARE, config, wanted.keys() - origins.keys()):
        del wanted[key]

    values = _Values(step)
    dropped = {key: f"a copy of {keys[0]!r}" for keys in pairs.values() for key in keys[1:]}
    dropped |= _not_weights(source, rest, shared_start(origins.values()).rpartition("/")[0])
    if is_adapter:
        dropped |= dict.fromkeys(_frozen_base(step, inside, rest), FROZEN_BASE)
    rest -= dropped.keys()
    if "model_type" in config:
        origins |= _tied_keys(values, _Values(like), origins, rest, _ties_head(config))
    taken = set(origins.values())
    dropped |= _tied_copies(values, rest - taken, origins)
    extra = {key: found[key] for key in rest - taken - dropped.keys()}
    if partial:
        dropped, extra = dropped | dict.fromkeys(extra, UNUSED), {}

    constants = {key: (like, key) for key, info in wanted.items() if _is_constant(key, info)}
    homes = constants | {key: (step, origin) for key, origin in origins.items()}
    about = replace(source.about, tree=Tree(), simplified=())
    result: Source = Composite(about, [step, like], homes)

    codes, infos = roles_of(like).having(Role.QUANTIZED), dict(result.infos())
    floats = {
        key for key in infos.keys() - codes if _is_float(infos[key]) and _is_float(wanted[key])
    }
    infos |= {key: replace(infos[key], dtype=wanted[key].dtype) for key in {*floats, *constants}}
    lacks_codes = any(key not in infos or infos[key].dtype != wanted[key].dtype for key in codes)
    if infos.keys() == wanted.keys():  # a few stray matches make no model
        _refuse_other_models(values, pairs.values())
    advice = _advice(source, config, infos, wanted, extra, lacks_codes)
    refuse_differences(like.name, infos, wanted, extra, advice)
    origins = {key: stacks.get(origin, origin) for key, origin in origins.items()}
    floats = {key for key in floats if origins.get(key) not in keep_dtypes}
    by_dtype = _grouped(floats, lambda key: wanted[key].dtype)
    return Fitted(
        cast(result, [(set(keys).__contains__, to) for to, keys in by_dtype.items()]),
        origins,
        {
            stacks.get(key, key): dropped[key]
            for key in found
            if key in dropped and key not in taken
        },
    )


class _Values:
    """Compares a source's tensors. Each is read at most once."""

    def __init__(self, source: Source) -> None:
        self.source, self.infos, self.ties = source, source.infos(), source.ties()
        self.digest = cache(self._digest)

    def are_equal(self, one: str, other: str) -> bool:
        one, other = self.ties.get(one, one), self.ties.get(other, other)
        return one == other or self.digest(one) == self.digest(other)

    def twins(self, keys: Iterable[str]) -> Iterator[list[str]]:
        """The groups of equal tensors among the keys."""
        for alike in _grouped(keys, lambda key: self.infos[key].shape).values():
            groups = _grouped(alike, self.digest).values() if len(alike) > 1 else ()
            yield from (group for group in groups if len(group) > 1)

    def _digest(self, key: str) -> Hashable:
        if not (info := self.infos[key]).dtype.is_numeric:
            return key
        return info.dtype, info.shape, digest_of(self.source, key)


def _grouped(keys: Iterable[str], trait: Callable[[str], _Trait]) -> dict[_Trait, list[str]]:
    groups = defaultdict(list)
    for key in keys:
        groups[trait(key)].append(key)
    return groups


def _listed(
    table: Mapping[str, str], config: Mapping[str, Any], keys: Collection[str]
) -> list[str]:
    """The keys that a table gives for the config's class."""
    classes = str(config.get("architectures"))
    patterns = [re.compile(table[each]) for each in table if re.search(each, classes)]
    return [key for pattern in patterns for key in filter(pattern.search, keys)]


def _beside(key: str, origins: Mapping[str, str]) -> tuple[str, str]:
    """The folder's name for a key of the step, and the nearest of its keys, which shows that."""
    shared = {name: len(shared_start([key, old])) for name, old in origins.items()}
    tails = {name: origins[name][cut:] for name, cut in shared.items()}
    nearest = max(origins, key=lambda name: (name.endswith(tails[name]), shared[name]))
    return nearest.removesuffix(tails[nearest]) + key[shared[nearest] :], nearest


def _frozen_base(step: Source, inside: Collection[str], rest: Iterable[str]) -> list[str]:
    """A step that has only what was trained has no base, even if it has the embeddings."""
    names = sorted({part[2] for part in map(ADAPTER_PART.search, inside) if part and part[2]})
    if len(names) > 1:
        raise FailedPreconditionError(
            f"{step.name} holds the adapters {some(names)}; leave out all but one, as "
            f"exclude='*.{names[-1]}*' (--exclude) does"
        )
    based = {key[: part.start()] for key in inside if (part := _BASE_WEIGHT.search(key))}
    adapted = {key[: part.start()] for key in inside if (part := _LORA_FACTOR.search(key))}
    if not (names and based and adapted <= based):
        return [key for key in rest if key in inside and UNUSED_COPY in key]
    return [key for key in rest if key in inside and not ADAPTER_PART.search(key)]


def _refuse_other_models(step: _Values, rivals: Iterable[list[str]]) -> None:
    for first, *others in rivals:
        if other := next((key for key in others if not step.are_equal(first, key)), None):
            raise FailedPreconditionError(
                f"{step.source.name} holds more than one model, as {first!r} and {other!r} "
                f"differ; {_CHOOSE}"
            )


def _not_weights(source: Source, keys: Iterable[str], container: str) -> dict[str, str]:
    """Those of the keys that no model needs. `container` is where the model's state dict lies."""
    roles, reasons = roles_of(source), {}
    for key in filter(roles.by_key.__contains__, keys):
        role, info = roles.by_key[key], source.infos()[key]
        is_weight = info.dtype.kind == "float" and info.size > 1 and role is not Role.BUFFER
        if key in roles.optimizer:
            reasons[key] = "optimizer state"
        elif _is_constant(key, info) and roles.recorded.get(key) is not Role.WEIGHT:
            reasons[key] = "a constant that the model makes itself"
        elif role in (Role.COUNTER, Role.SETTING) or not (is_weight or key.startswith(container)):
            reasons[key] = "training state"
    return reasons


def _is_constant(key: str, info: TensorInfo) -> bool:
    is_causal_mask = len(info.shape) == 4 and key.endswith(("attn.bias", "attention.bias"))
    return is_causal_mask or bool(_CONSTANT.search(key))


def _is_float(info: TensorInfo) -> bool:
    """A float of one byte is a code, which means nothing without its scale."""
    return info.dtype.kind == "float" and info.dtype.itemsize > 1


def _often_tied(infos: Infos) -> list[str]:
    def is_table(key: str) -> bool:
        return len(infos[key].shape) == 2 and bool(_HEAD.search(key) or _EMBEDDING.search(key))

    return [key for key in infos if is_table(key) or _HEAD_BIAS.search(key)]


def _ties_head(config: Mapping[str, Any]) -> bool:
    """Whether the config lets its model tie the head. Most leave that to a default."""
    text = config.get("text_config")
    default = text.get("tie_word_embeddings", True) if isinstance(text, dict) else True
    return bool(config.get("tie_word_embeddings", default))


def _tied_keys(
    step: _Values, like: _Values, origins: Mapping[str, str], rest: Iterable[str], ties_head: bool
) -> dict[str, str]:
    """Origins for the folder's keys that the step has only under a name that is tied to them."""
    keys = [key for key in _often_tied(like.infos) if ties_head or not _HEAD.search(key)]
    more: dict[str, str] = {}
    for twins in like.twins(keys):
        given = [origins[key] for key in twins if key in origins]
        # Two embeddings may only have started out equal, but a head is tied to one of them.
        for head in filter(_HEAD.search, given if len(given) > 1 else ()):
            if not any(step.are_equal(head, key) for key in given if key != head):
                raise FailedPreconditionError(
                    f"{like.source.name} ties {some(twins)}, which differ in {step.source.name}. "
                    + _UNTIE
                )
        absent = [key for key in twins if key not in origins]
        if absent and given and all(step.are_equal(given[0], key) for key in given):
            more |= dict.fromkeys(absent, given[0])
    # A safetensors file has one name for tied weights, and the step may have kept the head's.
    heads = [key for key in rest if key.endswith("lm_head.weight")]
    absent = [key for key in keys if key not in origins and key not in more]
    if ties_head and len(absent) == len(heads) == 1 and not any(map(_HEAD.search, keys)):
        more[absent[0]] = heads[0]
    return more


def _tied_copies(
    step: _Values, rest: Collection[str], origins: Mapping[str, str]
) -> dict[str, str]:
    """Those of `rest` whose values the result has already, with the reason."""
    kept = {step.ties.get(origin, origin): key for key, origin in origins.items()}
    tied = {key: kept[first] for key in rest if (first := step.ties.get(key, key)) in kept}
    shapes = {step.infos[key].shape for key in _often_tied(step.infos)}
    doubtful = {key for key in rest if key not in tied and step.infos[key].shape in shapes}
    shapes = {step.infos[key].shape for key in doubtful}
    alike = [key for key in kept if step.infos[key].shape in shapes]
    for first, *others in step.twins([*alike, *sorted(doubtful)]):
        if first in kept:
            tied |= dict.fromkeys(doubtful.intersection(others), kept[first])
    return {key: f"tied to {twin!r}" for key, twin in tied.items()}


def _advice(
    source: Source,
    config: Mapping[str, Any],
    found: Infos,
    wanted: Infos,
    extra: Infos,
    lacks_codes: bool,
) -> Iterator[str]:
    if "peft_type" not in config and any(map(ADAPTER_PART.search, source.infos())):
        yield (
            f"{source.name} holds a PEFT adapter. Export it with the adapter's folder as like= "
            "(--like), and then merge it into the base with lora= (--lora)."
        )
        return
    if config.get("peft_type", "LORA") not in ADAPTER_TYPES:
        yield (
            f"ckpt does not know how PEFT saves a {config['peft_type']} adapter; restore the step "
            "into the model, and call its save_pretrained()."
        )
        return
    if lacks_codes:
        yield "The target is quantized, and ckpt does not quantize; give the unquantized folder."
        return
    if "peft_type" in config and extra and not any(map(ADAPTER_PART.search, extra)):
        yield (
            "The adapter has no place for these, which may have been trained or have started at "
            "random. If its base has them as they are, leave them out with exclude= (--exclude)."
        )
    shapes = {found[key].shape for key in _often_tied(found)}
    if extra and all(_HEAD.search(key) and extra[key].shape in shapes for key in extra):
        yield f"{some(extra)} and the embedding differ, so they cannot be tied. {_UNTIE}"
    elif extra and found.keys() == wanted.keys():
        yield (
            f"If {source.name} holds several models, {_CHOOSE}. "
            "Leave out what is no part of the model with exclude= (--exclude)."
        )
    option = ", save_original_format=False" if "model_type" in config else ""
    yield (
        "If the trained model has another head, vocabulary, rank or layout than the target, build "
        f"it, call its save_pretrained(FOLDER{option}) once, trained or not, and give that folder, "
        "with its tokenizer, as like= (--like)."
    )
