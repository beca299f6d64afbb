"""The files of a Hugging Face tokenizer, and which of them are loaded in place of others."""

from __future__ import annotations

import posixpath
from collections.abc import Collection

from ckpt.formats.common.json_files import read_json
from ckpt.formats.common.probe import is_file
from ckpt.fs.location import Location
from ckpt.fs.operations.trees import files_below

#: The first is loaded in place of the others.
VOCABULARIES = "tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model", "spiece.model"
MORE_TEMPLATES = "additional_chat_templates"
_SETTINGS, _TEMPLATE = "tokenizer_config.json", "chat_template.jinja"
#: Earlier versions of transformers wrote these, and they still override the settings.
_TOKENS = "special_tokens_map.json", "added_tokens.json"
_FILES = (*VOCABULARIES, _SETTINGS, _TEMPLATE, *_TOKENS, "merges.txt")


def is_of_tokenizer(name: str) -> bool:
    return posixpath.basename(name) in _FILES


def tokenizer_in(folder: Location) -> list[str]:
    names = [name for name in _FILES if is_file(folder / name)]
    return names + files_below(folder, MORE_TEMPLATES)


def has_template(folder: Location) -> bool:
    settings = read_json(folder / _SETTINGS) if is_file(folder / _SETTINGS) else {}
    return bool(settings.get("chat_template")) or is_file(folder / _TEMPLATE)


def outranking(own: Collection[str], folder: Location, *, templates: bool) -> list[str]:
    """The names that must not be in a folder, or they would override a tokenizer's `own` files.

    Chat templates count only with `templates`.
    """
    rivals = [VOCABULARIES[0]] if set(own).intersection(VOCABULARIES) else []
    rivals += _TOKENS if rivals or _SETTINGS in own else ()
    rivals += [_TEMPLATE, *files_below(folder, MORE_TEMPLATES)] if templates else ()
    return [name for name in rivals if name not in own]
