"""What transformers makes of a base: its ties, its layers' layout, and its config."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ckpt.core.composite import are_equal
from ckpt.core.geometry import Shape
from ckpt.core.keys import some
from ckpt.core.source import Source
from ckpt.edits.lora.settings import USE_PEFT, Settings
from ckpt.errors import InvalidArgumentError, UnimplementedError

EMBEDDING = re.compile(
    r"(?:^|\.)(?:embed_tokens|wte|w|shared|embed_in|tokens_embed|(?:word_|tok_)?embeddings?)\.weight$"
)
TASK_HEAD = re.compile(r"(?:pre_)?classifier\.|score\.|classification_head\.|qa_outputs\.")
_OUTPUT = re.compile(
    r"(?:(?:^|\.)(?:lm_head(?:\.decoder|\.out_proj)?|predictions(?:\.decoder)?)"
    r"|^(?:proj_out|vocab_projector|output_projection|embed_out|generator_lm_head|decoder))"
    r"\.(?:weight|bias)$|^final_logits_bias$"
)
#: A tied output layer is not stored. With these embeddings it is `lm_head`, unless listed below.
_WITH_LM_HEAD = re.compile(r"(?:embed_tokens|wte|^(?:transformer\.)?word_embeddings)\.weight$")
_OUTPUTS = {
    **dict.fromkeys(["biogpt", "trocr"], "output_projection.weight"),
    **dict.fromkeys(["roberta", "xlm-roberta"], "lm_head.decoder.weight"),
    "bert": "cls.predictions.decoder.weight",
    "distilbert": "vocab_projector.weight",
    "modernbert": "decoder.weight",
    "whisper": "proj_out.weight",
}
#: These have further ties, or another output layer, under the config's one switch.
_NEVER_UNTIED = "blt", "csm", "kosmos-2", "zamba", "zamba2"
#: Stands in a tie for the tensors whose names are not known.
_UNKNOWN = "the other layers of the vocabulary"
_CLASSES = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
_TIE = "tie_word_embeddings"


class Tie(NamedTuple):
    """Keys of one tensor. The first is stored, and the others need not be."""

    keys: list[str]
    #: Whether the config can set them apart.
    can_break: bool


class Model:
    def __init__(self, base: Source, config: Mapping[str, Any], settings: Settings) -> None:
        self._base, self._infos, self._config, self._settings = base, base.infos(), config, settings
        self._text = text if isinstance(text := config.get("text_config"), dict) else {}
        self._class = settings.model_class or str((config.get("architectures") or [""])[0])
        self._predicts_tokens = bool(
            re.search("_LM|LM$|LMHead|Generation|PreTraining", settings.task or self._class)
        )
        self._is_stock = "model_type" in config and "auto_map" not in config
        self._fused = {
            info.shape[0] < info.shape[1]
            for key, info in self._infos.items()
            if key.endswith("c_attn.weight") and len(info.shape) == 2
        }

    def is_transposed(self, layer: str) -> bool | None:
        """Whether a square layer is GPT-2's `Conv1D`, where its name and its neighbours tell."""
        if not re.search(r"(?:^|\.)(?:c_attn|q_attn|c_proj|c_fc)$", layer):
            return False if self._is_stock else None
        return next(iter(self._fused)) if len(self._fused) == 1 else None

    def ties(self, touched: Collection[str]) -> list[Tie]:
        """The ties that matter to an adapter which changes these keys."""
        stored = defaultdict(list)
        for key, first in self._base.ties().items():
            stored[first].append(key)
        ties = self._vocabulary_ties(touched)
        known = {key for tie in ties for key in tie.keys}
        others = (Tie([first, *rest], False) for first, rest in stored.items())
        return ties + [
            tie
            for tie in others
            if any(key in touched for key in tie.keys)
            and known.isdisjoint(tie.keys)
            and not (self._config.get(_TIE) is False and any(map(EMBEDDING.search, tie.keys)))
        ]

    def _vocabulary_ties(self, touched: Collection[str]) -> list[Tie]:
        keys = [*self._infos, *(key for key in touched if key not in self._infos)]
        inputs, outputs = (list(filter(each.search, keys)) for each in (EMBEDDING, _OUTPUT))
        if not inputs or inputs[0] not in self._infos or {*inputs, *outputs}.isdisjoint(touched):
            return []
        first, kind = inputs[0], self._config.get("model_type", "")
        # An encoder's and a decoder's embeddings may be left out too, and T5's switch also scales.
        has_others = self._config.get("is_encoder_decoder") and kind != "whisper"
        has_others = has_others or kind in _NEVER_UNTIED
        weights = [key for key in outputs if key.endswith(".weight")]
        if not (self._config.get(_TIE, self._text.get(_TIE, True)) or self._text.get(_TIE)):
            weights = []
        elif not weights and self._predicts_tokens:
            usual = "lm_head.weight" if self._is_stock and _WITH_LM_HEAD.search(first) else None
            weights = [_OUTPUTS.get(kind, usual) or _UNKNOWN]
        tied = self._equal([*inputs, *weights])
        if len(self._equal(inputs)) < len(inputs) and not self._infos.keys() >= set(weights):
            raise UnimplementedError(
                f"{self._base.name}: cannot tell which of {some(inputs)} the output layer shares; "
                f"{USE_PEFT}"
            )
        can_break = not has_others and _UNKNOWN not in tied
        ties = [Tie([*tied, _UNKNOWN] if has_others and _UNKNOWN not in tied else tied, can_break)]
        # BERT's kind also ties the output layer's bias to one in the module around it.
        for around in (key.removesuffix(".decoder.weight") for key in weights):
            biases = [f"{around}.bias", f"{around}.decoder.bias"]
            biases.sort(key=lambda key: key not in self._infos)
            if biases[0] in self._infos:
                ties.append(Tie(self._equal(biases), can_break))
        return ties

    def _equal(self, keys: list[str]) -> list[str]:
        """The keys that are not stored with other values than the first."""
        base, first = self._base, (self._base, keys[0])
        return [key for key in keys if key not in self._infos or are_equal(first, (base, key))]

    def config_for(self, shapes: Mapping[str, Shape], untied: bool) -> dict[str, Any]:
        """The fields to set for changed tensors of these shapes. Refuses what would not load."""
        fields: dict[str, Any] = {_TIE: False} if untied else {}
        old = {key: info.shape for key, info in self._infos.items()}
        resized = {key for key in shapes if key in old and shapes[key] != old[key]}
        if embedding := next(filter(EMBEDDING.search, sorted(resized)), None):
            fields["vocab_size"] = shapes[embedding][0]
            words = {key for key in old if EMBEDDING.search(key) or _OUTPUT.search(key)}
            words = {key for key in words if old[embedding][0] in old[key]}
            fits = {k for k in words & resized if shapes[k] == (shapes[embedding][0], *old[k][1:])}
            if self._predicts_tokens and (stale := words - resized):
                raise InvalidArgumentError(
                    f"{self._base.name}: the adapter resizes {embedding!r} but lacks "
                    f"{some(sorted(stale))}; resize the base's vocabulary first"
                )
            resized -= fits
        if misfit := next((key for key in sorted(resized) if not TASK_HEAD.match(key)), None):
            raise InvalidArgumentError(
                f"{self._base.name}: {misfit!r} is {old[misfit]}, but {shapes[misfit]} in the "
                "adapter; give the base that it was trained on"
            )
        if self._text and fields:
            fields["text_config"] = self._text | fields
            if "vocab_size" not in self._config:
                fields.pop("vocab_size", None)
        return fields | self._head_fields(shapes)

    def _head_fields(self, shapes: Mapping[str, Shape]) -> dict[str, Any]:
        layers = [key for key in shapes if TASK_HEAD.match(key) and len(shapes[key]) == 2]
        if not layers:
            return {}
        # A head's last layer sorts last: `out_proj` follows `dense`.
        count = shapes[max(layers, key=lambda key: (not key.startswith("pre_"), key))][0]
        fields: dict[str, Any] = {}
        if count != (len(self._config.get("id2label") or ()) or self._config.get("num_labels", 2)):
            labels = {f"LABEL_{number}": number for number in range(count)}
            fields = {
                "id2label": {str(n): label for label, n in labels.items()},
                "label2id": labels,
            }
            stale = {"num_labels": count, "problem_type": None}
            fields |= {name: value for name, value in stale.items() if name in self._config}
        name = self._class
        is_new = not self._infos.keys() >= set(layers) or name.endswith(tuple(_CLASSES.values()))
        if name and is_new and self._settings.task in _CLASSES:
            name = re.sub(r"(?:For[A-Z]\w*|(?:LMHead)?Model)$", "", name)
            name += _CLASSES[self._settings.task]
        if name and [name] != self._config.get("architectures"):
            fields["architectures"] = [name]
        return fields
