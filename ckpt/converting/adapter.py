"""`convert(lora=...)`: what a merge takes from the folders of an adapter and of its base."""

from __future__ import annotations

from ckpt.core.keys import some
from ckpt.core.source import Source
from ckpt.edits.lora.merge import with_lora
from ckpt.errors import InvalidArgumentError
from ckpt.formats.common.json_files import read_json
from ckpt.formats.common.probe import is_file
from ckpt.formats.finding.joined import Joined
from ckpt.formats.finding.naming import ADAPTER_CONFIG
from ckpt.formats.finding.parts import MODULES
from ckpt.formats.model_folders.hugging_face import (
    VOCABULARIES,
    config_beside,
    is_adapter,
    needed_by,
)
from ckpt.formats.origins import folder_of
from ckpt.fs.location import Location
from ckpt.fs.operations.trees import files_below
from ckpt.saving.folder_edit import Intent

_TOKENIZER_CONFIG = "tokenizer_config.json"
_TEMPLATE, _MORE_TEMPLATES = "chat_template.jinja", "additional_chat_templates"
_TOKENIZER = (
    *VOCABULARIES,
    *(_TOKENIZER_CONFIG, _TEMPLATE, "special_tokens_map.json", "added_tokens.json", "merges.txt"),
)
_OF_MODULES = MODULES, "sentence_bert_config.json", "config_sentence_transformers.json"


def merge_adapter(base: Source, given: Source, earlier: Intent) -> tuple[Source, Intent]:
    """`given` is an adapter's weights, or the parts of a folder that has one."""
    adapter = given
    if isinstance(given, Joined):
        parts = list(filter(is_adapter, given.sources))
        if len(parts := [part for part in parts if not part.subfolder] or parts) != 1:
            held = f"the adapters {some(part.name for part in parts)}" if parts else "no adapter"
            raise InvalidArgumentError(
                f"{given.parts.folder} holds {held}; name the folder of one in lora= (--lora)"
            )
        adapter = given.sources[parts[0]]
    if not (folder := folder_of(adapter)) or not is_file(settings := folder / ADAPTER_CONFIG):
        raise InvalidArgumentError(
            f"{adapter.name} has no {ADAPTER_CONFIG} beside it, so nothing says how it is merged; "
            "give the folder that PEFT's save_pretrained wrote"
        )
    merged = with_lora(
        base, adapter, read_json(settings), {**config_beside(base), **earlier.settings}
    )
    return merged.source, Intent(
        merged=earlier.merged | merged.changed,
        settings={**earlier.settings, **merged.config},
        files={**earlier.files, **_own_files(folder, folder_of(base))},
    )


def _own_files(adapter: Location, base: Location | None) -> dict[str, Location | None]:
    """An adapter's tokenizer and modules, with None for each file that would outrank them.

    They may have more tokens, another chat template, another pooling or a trained last layer.
    """
    names = [name for name in (*_TOKENIZER, *_OF_MODULES) if is_file(adapter / name)]
    modules = read_json(adapter / MODULES, list) if MODULES in names else []
    for subfolder in _MORE_TEMPLATES, *needed_by(MODULES, modules):
        names += files_below(adapter, subfolder)
    unwanted = [VOCABULARIES[0]] if set(names).intersection(VOCABULARIES) else []
    settings = read_json(adapter / _TOKENIZER_CONFIG) if _TOKENIZER_CONFIG in names else {}
    if _TEMPLATE in names or settings.get("chat_template"):
        unwanted += [_TEMPLATE, *(files_below(base, _MORE_TEMPLATES) if base else ())]
    return {**dict.fromkeys(unwanted), **{name: adapter / name for name in names}}
