"""`with_lora`: which tensor of an adapter does what to which of its base."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Set
from typing import Any, NamedTuple

import numpy as np

from ckpt.core.composite import Composite, Home, are_equal
from ckpt.core.geometry import Shape
from ckpt.core.keys import some
from ckpt.core.source import Source, SourceInfo, TensorInfo
from ckpt.core.tree.role import Role
from ckpt.edits.lora.model import EMBEDDING, TASK_HEAD, Model, Tie
from ckpt.edits.lora.names import StoredNames
from ckpt.edits.lora.settings import USE_PEFT, Settings
from ckpt.edits.lora.view import Adapted, LowRank, NewRows, Recipe, before_merges
from ckpt.edits.names.roles import roles_of
from ckpt.edits.surgery.overlay import with_overlay
from ckpt.errors import InvalidArgumentError, UnimplementedError

_PART = re.compile(
    r"(?P<layer>.+)\.(?P<part>lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]"
    r"|lora_magnitude_vector|trainable_tokens_delta)(?:\.weight)?"
)
#: The words that PEFT's wrappers add to a name.
_WRAPPERS = re.compile(r"^base_model\.model\.|\.(?:base_layer|token_adapter)(?=\.)")
_COPY_OR_ORIGINAL = re.compile(r"\.(?:modules_to_save(?:\.default)?|original_module)(?=\.)")
_OTHER_BASE = "give the base that the adapter was trained on"


class Merged(NamedTuple):
    source: Source
    #: The keys that were changed or added.
    changed: set[str]
    #: The top-level fields of `config.json` to set.
    config: dict[str, Any]


class _Layer(NamedTuple):
    name: str
    #: The adapter's key for each part, such as `lora_A.weight`.
    parts: dict[str, str]


def with_lora(
    base: Source,
    adapter: Source,
    settings: Mapping[str, Any],
    base_config: Mapping[str, Any],
    edited: Set[str] = frozenset(),
) -> Merged:
    """A view of the base with the adapter merged. It must not undo what was done to `edited`."""
    known = Settings(adapter.name, settings)
    if quantized := roles_of(base).having(Role.QUANTIZED):
        raise _quantized(base, min(quantized))
    if not adapter.infos():
        raise InvalidArgumentError(f"{adapter.name} has no tensors; save the adapter again")
    adapter.check(list(adapter.infos()))
    return _Merge(base, adapter, known, Model(base, base_config, known)).result(edited)


class _Merge:
    def __init__(self, base: Source, adapter: Source, settings: Settings, model: Model) -> None:
        self._base, self._adapter, self._settings, self._model = base, adapter, settings, model
        self._names = StoredNames(base)
        #: By the base's key: whole tensors that replace it and all that is tied to it, whole
        #: tensors that replace it alone, and the layers that change it.
        self._saved: dict[str, Home] = {}
        self._copies: dict[str, Home] = {}
        self._layers: dict[str, _Layer] = {}
        #: By the same keys: the values that each result starts from, and what is done to them.
        self._starts: dict[str, Home] = {}
        self._changes: dict[str, LowRank | NewRows] = {}

    def result(self, edited: Set[str]) -> Merged:
        base, stored = self._base, self._base.infos()
        self._sort_out()
        ties = self._model.ties({*self._saved, *self._copies, *self._layers})
        self._find_starts(ties)
        self._spare(edited)
        self._find_changes()
        untied = any([self._is_broken(tie) for tie in ties])  # noqa: C419  # each may refuse
        for tie in () if untied else ties:
            self._keep(tie)
        replaced = {key: home for key, home in self._starts.items() if home != (base, key)}
        about = SourceInfo(self._adapter.name, self._adapter.about.format)
        start, _ = with_overlay(base, Composite(about, [base, self._adapter], replaced))
        changed = {*replaced, *self._changes}
        config = self._model.config_for({key: start.infos()[key].shape for key in changed}, untied)

        floats = [info for info in stored.values() if info.dtype.kind == "float"]
        main, recipes = max(floats, key=lambda info: info.size, default=None), {}
        for key in changed:
            own, change = start.infos()[key], self._changes.get(key)
            dtype = (stored.get(key) or (own.dtype.kind == "float" and main) or own).dtype
            if (change or dtype != own.dtype) and (dtype.kind != "float" or dtype.itemsize < 2):
                raise _quantized(base, key)
            if change or dtype != own.dtype:
                recipes[key] = Recipe(dtype, change)
        return Merged(Adapted(start, self._adapter, recipes), changed, config)

    def _sort_out(self) -> None:
        layers: dict[str, dict[str, str]] = defaultdict(dict)
        keys = {key: _WRAPPERS.sub("", key) for key in self._adapter.infos()}
        # Beside a resized embedding, PEFT saves a copied module again, and its original too.
        copied = {_COPY_OR_ORIGINAL.sub("", n) for n in keys.values() if ".modules_to_save." in n}
        for key, wrapped in keys.items():
            name = _COPY_OR_ORIGINAL.sub("", wrapped)
            if match := _PART.fullmatch(wrapped):
                if (other := layers[match["layer"]].setdefault(match["part"], key)) != key:
                    raise self._unused(other, key)
            elif ".lora_" in name:
                raise self._unused(key)
            else:
                is_copy = name in copied or self._settings.is_copied(name) or TASK_HEAD.match(name)
                kind = self._copies if is_copy and ".original_module." not in key else self._saved
                first = kind.setdefault(self._names.key_of(name), (self._adapter, key))
                if not are_equal(first, (self._adapter, key)):
                    raise self._unused(first[1], key)
        for name, parts in layers.items():
            # PyTorch's `MultiheadAttention` has no `weight`.
            plain, fused = (self._names.key_of(f"{name}.{x}weight") for x in ("", "in_proj_"))
            self._layers[fused if fused in self._base.infos() else plain] = _Layer(name, parts)
            if bias := parts.pop("lora_B.bias", None):
                self._layers[self._names.key_of(f"{name}.bias")] = _Layer(name, {"bias": bias})

    def _find_starts(self, ties: list[Tie]) -> None:
        base, stored = self._base, self._base.infos()
        starts = {key: (base, key) for key in self._layers if key in stored}
        starts |= {key: home for key, home in self._saved.items() if key in stored}
        for keys, _ in ties:
            saved = [self._saved[key] for key in keys if key in self._saved]
            if not all(are_equal(saved[0], home) for home in saved[1:]):
                raise InvalidArgumentError(
                    f"{self._adapter.name} has different values for {some(keys)}, which "
                    f"{base.name} ties; {_OTHER_BASE}"
                )
            starts |= dict.fromkeys(keys, saved[0] if saved else (base, keys[0]))
        # A new module lies beside the base's. One inside them has a name that was not recognised.
        old = {key.partition(".")[0] for key in [*stored, *(n for n, _ in self._layers.values())]}
        for key, home in self._copies.items():
            if (
                key in stored
                or key in starts
                or key.partition(".")[0] not in old
                or "pooler." in key
            ):
                starts[key] = home
        if missing := {*self._saved, *self._copies, *self._layers} - starts.keys():
            raise InvalidArgumentError(
                f"{self._adapter.name} changes {some(sorted(missing), 3)}, which {base.name} "
                f"lacks; {_OTHER_BASE}. If transformers renames them as it loads, {USE_PEFT}"
            )
        self._starts = starts

    def _spare(self, edited: Set[str]) -> None:
        """Beside an embedding's adapter, PEFT saves the embedding as it was before any merge."""
        base, originals, saved = self._base, {}, set(self._saved.values())
        for key in sorted(edited & self._starts.keys()):
            if are_equal(start := self._starts[key], (base, key)):
                continue
            if start not in saved or not are_equal(start, before_merges(base, key)):
                raise InvalidArgumentError(
                    f"{self._adapter.name} replaces {key!r}, which an overlay or an earlier "
                    "adapter has changed; if that change is to be lost, convert once for each"
                )
            originals[start] = base, key
        self._starts = {key: originals.get(start, start) for key, start in self._starts.items()}

    def _find_changes(self) -> None:
        infos, shown = self._adapter.infos(), {self._settings.fan_in_fan_out}
        for key, (_, parts) in self._layers.items():
            shape = self._start(key).shape
            if "lora_B.weight" in parts and len(shape) == 2 and shape[0] != shape[1]:
                shown.add(infos[parts["lora_B.weight"]].shape[:1] != shape[:1])
        for key, layer in self._layers.items():
            if key in self._copies:
                raise self._unused(self._copies[key][1], *layer.parts.values())
            if "trainable_tokens_delta" in layer.parts:
                self._changes[key] = self._new_rows(key, layer)
            else:
                self._changes[key] = self._low_rank(key, layer, shown)

    def _new_rows(self, key: str, layer: _Layer) -> NewRows:
        rows, shape = self._settings.tokens(layer.name), self._start(key).shape
        if not isinstance(rows, list) or len(shape) != 2:
            raise self._unused(*layer.parts.values())
        if any(type(row) is not int or not 0 <= row < shape[0] for row in rows):
            raise InvalidArgumentError(
                f"{self._adapter.name}: trainable_token_indices are not all among the "
                f"{shape[0]} rows of {key!r}; resize the base's vocabulary first"
            )
        (values,) = self._parts(key, layer, {"trainable_tokens_delta": (len(rows), shape[1])})
        return NewRows(tuple(rows), values)

    def _low_rank(self, key: str, layer: _Layer, shown: set[bool]) -> LowRank:
        """`shown` has the layouts that the config and the oblong layers show: transposed or not."""
        (name, parts), shape, settings = layer, self._start(key).shape, self._settings
        rank = int(settings.rank(name))
        if rank < 1 or not settings.targets(name) or (settings.use_dora and "bias" in parts):
            raise self._unused(*parts.values())
        if "bias" in parts:
            return LowRank(None, self._parts(key, layer, {"bias": shape})[0], settings.scale(name))
        is_embedding = "lora_embedding_A" in parts
        a, b = (f"lora_embedding_{x}" if is_embedding else f"lora_{x}.weight" for x in "AB")
        if len(shape) < 2 or not parts.keys() >= {a, b}:
            raise self._unused(*parts.values())
        a_shape, b_shape = (self._adapter.infos()[parts[each]].shape for each in (a, b))
        if is_embedding or len(shape) > 2 or shape[0] != shape[1]:
            is_transposed = is_embedding or (len(shape) == 2 and b_shape[:1] == shape[1:])
        elif (told := self._model.is_transposed(name)) is not None or len(shown) == 1:
            is_transposed = settings.fan_in_fan_out if told is None else told
        else:
            raise UnimplementedError(
                f"{self._adapter.name}: fan_in_fan_out is wrong for some layers, and nothing tells "
                f"whether the square {key!r} is transposed; {USE_PEFT}"
            )
        outputs, *inputs = shape[::-1] if is_transposed else shape
        kernel = (1,) * (len(shape) - 2)
        if kernel and len(b_shape) > 2 and a_shape[:1] == (rank,) != b_shape[1:2]:
            raise UnimplementedError(
                f"{self._adapter.name}: the adapter of {name!r} mixes the groups of that "
                "convolution, so no weight can stand for it; load it with PEFT, unmerged"
            )
        wanted = {a: (rank, *inputs), b: (outputs, rank, *kernel)}
        if settings.use_dora:
            wanted["lora_magnitude_vector"] = (1, outputs, *kernel) if kernel else (outputs,)
        a, b, *magnitude = self._parts(key, layer, wanted)
        return LowRank(a, b, settings.scale(name), is_transposed, *magnitude)

    def _parts(self, key: str, layer: _Layer, wanted: Mapping[str, Shape]) -> list[str]:
        """The keys of a layer's parts, which must be just these and have these shapes."""
        if layer.parts.keys() != wanted.keys():
            raise self._unused(*layer.parts.values())
        for part, shape in wanted.items():
            info = self._adapter.infos()[layer.parts[part]]
            if info.shape != shape or info.dtype.kind != "float":
                raise InvalidArgumentError(
                    f"{self._adapter.name}: {layer.parts[part]!r} is {info.dtype} {info.shape}, "
                    f"but its config and {key!r} of {self._base.name} need floats of {shape}; "
                    f"{_OTHER_BASE}"
                )
        return [layer.parts[part] for part in wanted]

    def _is_broken(self, tie: Tie) -> bool:
        first, *others = tie.keys
        changes = self._changes
        # PEFT gives the trained tokens of an embedding to the layers that are tied to it.
        for key in filter(EMBEDDING.search, tie.keys):
            for other in tie.keys if isinstance(changes.get(key), NewRows) else ():
                if other in self._copies or isinstance(changes.get(other), LowRank):
                    raise self._unused(*self._layers[key].parts.values())
                changes.setdefault(other, changes[key])
        if all(self._end_alike(first, key) for key in others):
            return False
        if not tie.can_break:
            raise UnimplementedError(
                f"{self._adapter.name} sets {first!r} apart from the layers that share it in "
                f"{self._base.name}, and ckpt knows no config that unties them; load it with PEFT, "
                "unmerged"
            )
        return True

    def _keep(self, tie: Tie) -> None:
        """Only the stored keys of a tie are written, and all from the same values."""
        first, *others = tie.keys
        for key in others:
            del self._starts[key]
            change = self._changes.pop(key, None)
            if key in self._base.infos() and (change or self._starts[first] != (self._base, first)):
                self._starts[key] = self._starts[first]
                self._changes |= {key: self._changes[first]} if change else {}

    def _end_alike(self, key: str, other: str) -> bool:
        ours, theirs = self._changes.get(key), self._changes.get(other)
        if isinstance(ours, LowRank) and isinstance(theirs, LowRank) and not ours.magnitude:
            factors = ours.factors(self._adapter), theirs.factors(self._adapter)
            theirs = ours if all(map(np.array_equal, *factors)) else theirs
        elif isinstance(ours, NewRows) and isinstance(theirs, NewRows) and ours.rows == theirs.rows:
            values = (self._adapter, ours.values), (self._adapter, theirs.values)
            theirs = ours if are_equal(*values) else theirs
        return ours == theirs and are_equal(self._starts[key], self._starts[other])

    def _start(self, key: str) -> TensorInfo:
        source, there = self._starts[key]
        return source.infos()[there]

    def _unused(self, *keys: str) -> UnimplementedError:
        return UnimplementedError(
            f"{self._adapter.name}: cannot merge {some(keys)}: with this config, that is no "
            f"LoRA layer that ckpt knows; {USE_PEFT}"
        )


def _quantized(base: Source, key: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{base.name}: {key!r} is quantized, and an adapter merges only into floats; add "
        "dequantize=True (--dequantize), or give the unquantized base"
    )
