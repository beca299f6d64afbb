"""Whether the weights of one model mean the same among the files of another."""

from __future__ import annotations

from posixpath import join

from ckpt.core.keys import some
from ckpt.errors import FailedPreconditionError
from ckpt.formats.common.json_files import read_json
from ckpt.formats.model_folders.comparing import paired_models
from ckpt.formats.model_folders.folder import ModelFolder
from ckpt.formats.model_folders.hugging_face import HuggingFaceFolder
from ckpt.formats.model_folders.settings import OF_WEIGHTS, SETTINGS_FILES, differing_settings
from ckpt.formats.model_folders.tokenizer_files import VOCABULARIES
from ckpt.fs.location import Location
from ckpt.fs.operations.compare import same_content


def refuse_other_meanings(
    a: ModelFolder | None, b: ModelFolder | None, advice: str, *, configs: bool, below: str = ""
) -> None:
    """Raise if they differ in tokens, labels or an adapter's scale, or with `configs` any setting.

    The first may stand for the component of the second that is in the subfolder `below`.
    """
    if (pair := paired_models(a, b)) is None:
        return
    for name in sorted(name for name in pair[0].carried if join(below, name) in pair[1].carried):
        ours, theirs = pair[0].folder / name, pair[1].folder / join(below, name)
        if isinstance(a, HuggingFaceFolder):
            what = _difference(ours, theirs, configs)
        else:
            is_other = name.startswith("assets/") and not same_content(ours, theirs)
            what = "their tokens" * is_other
        if what:
            raise FailedPreconditionError(f"{ours} and {theirs} differ in {what}; {advice}")


def _difference(ours: Location, theirs: Location, configs: bool) -> str:
    if ours.name not in (*VOCABULARIES, *SETTINGS_FILES) or same_content(ours, theirs):
        return ""
    if ours.name in SETTINGS_FILES:
        return some([f for f in differing_settings(ours, theirs) if configs or f in OF_WEIGHTS])
    if ours.name == VOCABULARIES[0]:
        return "their tokens" * (_tokens(ours) != _tokens(theirs))
    is_same = ours.name.endswith(".json") and read_json(ours) == read_json(theirs)
    return "" if is_same else "their tokens"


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
