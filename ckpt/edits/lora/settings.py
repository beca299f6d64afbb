"""What `adapter_config.json` says about the arithmetic."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

from ckpt.errors import DataLossError, UnimplementedError

_APPLIED = {
    *("peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora"),
    *("fan_in_fan_out", "modules_to_save", "trainable_token_indices", "task_type", "auto_mapping"),
}
#: These choose layers or steer the training, and the adapter's tensors show all that came of them.
_WITHOUT_EFFECT = {
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("lora_bias", "ensure_weight_tying", "lora_dropout", "inference_mode", "runtime_config"),
    *("base_model_name_or_path", "revision", "peft_version", "megatron_core", "qalora_group_size"),
    *("eva_config", "corda_config", "astra_config", "loftq_config", "lora_ga_config"),
}
#: The initialisations that leave the base as it is.
_PLAIN_STARTS = True, False, "gaussian", "eva", "orthogonal", "mica", "nora"

USE_PEFT = "merge it with PEFT's merge_and_unload"


class Settings:
    """Refuses a config with anything that may change the result and is not known."""

    def __init__(self, name: str, fields: Mapping[str, Any]) -> None:
        self._name, self._fields = name, fields
        if (kind := fields.get("peft_type")) != "LORA":
            raise UnimplementedError(f"{name}: peft_type is {kind!r}, not 'LORA'; {USE_PEFT}")
        if (start := fields.get("init_lora_weights", True)) not in _PLAIN_STARTS:
            raise UnimplementedError(
                f"{name}: with init_lora_weights={start!r} the adapter may belong to a changed "
                "base; have PEFT save it with path_initial_model_for_weight_conversion=, or "
                f"{USE_PEFT}"
            )
        for field in sorted(fields.keys() - _APPLIED - _WITHOUT_EFFECT - {"init_lora_weights"}):
            if fields[field]:
                raise UnimplementedError(
                    f"{name}: cannot merge with {field}={fields[field]!r:.60}; {USE_PEFT}"
                )
        self.use_dora = bool(fields.get("use_dora"))
        self.fan_in_fan_out = bool(fields.get("fan_in_fan_out"))
        self.task = self._field("task_type", str)
        self.model_class = str(self._field("auto_mapping", dict).get("base_model_class", ""))
        self._copied = self._field("modules_to_save", list)

    def rank(self, layer: str) -> float:
        return self._number("r", "rank_pattern", layer)

    def scale(self, layer: str) -> float:
        rank, alpha = self.rank(layer), self._number("lora_alpha", "alpha_pattern", layer)
        return alpha / (math.sqrt(rank) if self._fields.get("use_rslora") else rank)

    def targets(self, layer: str) -> bool:
        """PEFT ignores the tensors of a layer that a list of `target_modules` leaves out."""
        names = self._fields.get("target_modules")
        if not (names and isinstance(names, list)) or self._fields.get("ensure_weight_tying"):
            return True
        return any(f".{name}." in f".{layer}." for name in names)

    def is_copied(self, name: str) -> bool:
        """Whether a tensor is of `modules_to_save`, whose modules are trained as copies."""
        return any(f".{module}." in f".{name}" for module in self._copied)

    def tokens(self, layer: str) -> Any:
        """The rows of an embedding that were trained."""
        given = self._fields.get("trainable_token_indices")
        if not isinstance(given, dict):
            return given
        return next((given[end] for end in given if f".{layer}".endswith(f".{end}")), None)

    def _number(self, field: str, patterns: str, layer: str) -> float:
        """The first pattern that matches whole words at the end of the layer's name counts."""
        number = self._fields.get(field, 8)
        for pattern, value in self._field(patterns, dict).items():
            try:
                if pattern == layer or re.fullmatch(rf"(?:.*\.)?(?:{pattern})", layer):
                    number = value
                    break
            except re.error as error:
                raise DataLossError(f"{self._name}: {pattern!r} in {patterns}: {error}") from None
        if type(number) not in (int, float) or not math.isfinite(number):
            raise DataLossError(f"{self._name}: {field} for {layer!r} is {number!r}, not a number")
        return float(number)

    def _field(self, field: str, kind: type) -> Any:
        if not isinstance(value := self._fields.get(field) or kind(), kind):
            raise DataLossError(f"{self._name}: {field} is {value!r:.60}, not a {kind.__name__}")
        return value
