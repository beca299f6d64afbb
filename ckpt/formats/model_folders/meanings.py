"""Whether the weights of one model mean the same among the files of another."""

from __future__ import annotations

import re
from collections.abc import Iterator
from posixpath import basename

from ckpt.core.keys import some
from ckpt.errors import FailedPreconditionError
from ckpt.formats.common.json_files import read_json
from ckpt.formats.finding.naming import ADAPTER_CONFIG, CONFIG
from ckpt.formats.model_folders.comparing import Pair, paired_models
from ckpt.formats.model_folders.folder import ModelFolder
from ckpt.formats.model_folders.hugging_face import VOCABULARIES, HuggingFaceFolder
from ckpt.fs.location import Location

#: The fields that saving or training changes, and that no output depends on.
_INCIDENTAL = re.compile(
    r"^_|dtype$|version$|_token_id$|drop|^(use_cache|architectures|problem_type|revision"
    r"|gradient_checkpointing|base_model_name_or_path|inference_mode|init_lora_weights"
    r"|target_modules|modules_to_save|auto_map|auto_mapping|task_specific_params)$"
)
_SCALING = "lora_alpha", "alpha_pattern", "use_rslora"


def refuse_other_meanings(
    a: ModelFolder | None, b: ModelFolder | None, advice: str, *, configs: bool
) -> None:
    """Raise if their tokens or their adapters' scales differ, or with `configs` any setting."""
    if (pair := paired_models(a, b)) is None:
        return
    for name in sorted(pair[0].carried & pair[1].carried):
        if what := _difference(pair, name, configs):
            ours, theirs = (model.folder / name for model in pair)
            raise FailedPreconditionError(f"{ours} and {theirs} differ in {what}; {advice}")


def _difference(pair: Pair, name: str, configs: bool) -> str | None:
    ours, theirs = (model.folder / name for model in pair)
    if name.startswith("assets/") or basename(name) in VOCABULARIES:
        if pair[0].is_same(name, pair[1], ()):
            return None
        is_same = basename(name) == VOCABULARIES[0] and _tokens(ours) == _tokens(theirs)
        return None if is_same or _is_no_vocabulary(pair[0], name) else "their tokens"
    is_config = configs and isinstance(pair[0], HuggingFaceFolder) and basename(name) == CONFIG
    if is_config or basename(name) == ADAPTER_CONFIG:
        fields = _differing_fields(read_json(ours), read_json(theirs))
        return some([field for field in fields if configs or field in _SCALING]) or None
    return None


def _is_no_vocabulary(model: ModelFolder, name: str) -> bool:
    """A Hugging Face folder's assets are the pictures of its README."""
    return name.startswith("assets/") and isinstance(model, HuggingFaceFolder)


def _tokens(file: Location) -> tuple[object, object]:
    """The rest of the file changes whenever another version of the library saves it."""
    fields = read_json(file)
    added = [token for token in fields.get("added_tokens") or () if isinstance(token, dict)]
    vocabulary = model.get("vocab") if isinstance(model := fields.get("model"), dict) else None
    if isinstance(vocabulary, list):  # with scores, whose last digits may differ
        vocabulary = [
            entry[0] if isinstance(entry, list) and entry else entry for entry in vocabulary
        ]
    known = set(map(str, vocabulary)) if isinstance(vocabulary, list | dict) else set()
    beyond = (token for token in added if str(token.get("content")) not in known)
    return vocabulary, [(token.get("id"), token.get("content")) for token in beyond]


def _differing_fields(ours: dict[str, object], theirs: dict[str, object]) -> Iterator[str]:
    """Only the fields that both state count, since versions differ in which defaults they write."""
    for name in sorted(ours.keys() & theirs.keys()):
        mine, other = ours[name], theirs[name]
        if _INCIDENTAL.search(name) or mine is None or other is None:
            continue
        if isinstance(mine, dict) and isinstance(other, dict) and name != "alpha_pattern":
            yield from (f"{name}.{inner}" for inner in _differing_fields(mine, other))
        elif mine != other:
            yield name
