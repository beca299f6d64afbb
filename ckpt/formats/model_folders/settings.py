"""The settings in a Hugging Face folder that decide what its weights compute.

Each version of a library spells them in its own way, so they are brought to one form first.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from ckpt.formats.common.json_files import read_json
from ckpt.formats.finding.naming import ADAPTER_CONFIG, CONFIG
from ckpt.formats.finding.parts import MODULES
from ckpt.fs.location import Location

Fields = dict[str, Any]

#: The files that say how a model of sentence-transformers is put together.
OF_MODULES = MODULES, "sentence_bert_config.json", "config_sentence_transformers.json"
SETTINGS_FILES = (
    *(CONFIG, ADAPTER_CONFIG, "scheduler_config.json", "preprocessor_config.json"),
    *OF_MODULES,
)
#: The fields that say what each number in a weight stands for.
OF_WEIGHTS = "lora_alpha", "alpha_pattern", "use_rslora", "trainable_token_indices", "id2label"

#: The fields that saving or training changes, and that no output depends on.
_INCIDENTAL = re.compile(
    r"^_|dtype$|version$|_token_id$|drop|processor_(type|class)$|extractor_type$"
    r"|^(use_cache|architectures|problem_type|revision|label2id|gradient_checkpointing"
    r"|base_model_name_or_path|inference_mode|init_lora_weights|target_modules|modules_to_save"
    r"|auto_map|auto_mapping|task_specific_params)$"
)
#: A null turns most features off. For these fields, the library works out a value in its place.
_DERIVED = re.compile(r"(_dim|_inner|_size|_heads|_layers|_types|_fn_name|_length)$")
#: An absent key in these says as much as a present one.
_COMPARED_WHOLE = "alpha_pattern", "trainable_token_indices", "id2label", "prompts"
#: What a file means by leaving a field out. Other defaults depend on the model's class.
_DEFAULTS = {"prediction_type": "epsilon", "id2label": None, "trainable_token_indices": None}
_POOLING_FLAG = re.compile(r"pooling_mode_(\w+?)(?:_token|(?<!len)_tokens)?")


def differing_settings(ours: Location, theirs: Location) -> list[str]:
    """The fields in which the second file would make another model than the first does."""
    if ours.name == MODULES:
        return ["modules"] * (_modules(ours) != _modules(theirs))
    return list(_differing(read_json(ours), read_json(theirs)))


def _modules(file: Location) -> list[str]:
    modules = (each for each in read_json(file, list) if isinstance(each, dict))
    return [str(each.get("type")).rpartition(".")[2] for each in modules]


def _differing(ours: Fields, theirs: Fields) -> Iterator[str]:
    """Only the fields that both state count, since versions differ in which defaults they write."""
    ours, theirs = _in_one_form(ours), _in_one_form(theirs)
    for name in sorted(ours.keys() & theirs.keys()):
        mine, other = ours[name], theirs[name]
        is_open = None in (mine, other) and _DERIVED.search(name)
        # Labels may get their names from the other file, but must not lose them.
        if _INCIDENTAL.search(name) or is_open or not (mine or (other and name != "id2label")):
            continue
        if isinstance(mine, dict) and isinstance(other, dict) and name not in _COMPARED_WHOLE:
            yield from (f"{name}.{inner}" for inner in _differing(mine, other))
        elif mine != other:
            yield name


def _in_one_form(stored: Fields) -> Fields:
    fields = _DEFAULTS | stored
    if all(str(label).startswith("LABEL_") for label in _mapping(fields["id2label"]).values()):
        fields["id2label"] = None
    if fields.get("use_sliding_window") is False:
        fields["sliding_window"] = None
    if "prompts" in fields:
        prompts = _mapping(stored["prompts"])
        fields["prompts"] = {name: text for name, text in prompts.items() if text}
    for name in {"size", "crop_size"}.intersection(fields):
        fields[name] = set(map(str, _mapping(stored[name]).values())) or {str(stored[name])}
    if flags := [match for name in stored if (match := _POOLING_FLAG.fullmatch(name))]:
        modes = [flag[1] for flag in flags if stored[flag[0]]]
        fields["pooling_mode"] = modes[0] if len(modes) == 1 else modes
    if not {"rope_parameters", "rope_scaling", "rope_theta"}.isdisjoint(stored):
        new, old = (fields.pop(name, None) for name in ("rope_parameters", "rope_scaling"))
        rope = _mapping(_mapping(new).get("full_attention", new or old))
        fields |= {f"rope_{name.removeprefix('rope_')}": value for name, value in rope.items()}
        fields.setdefault("rope_type", "default")
    return fields


def _mapping(value: object) -> Fields:
    return value if isinstance(value, dict) else {}
