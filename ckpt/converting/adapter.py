"""`convert(lora=...)`: what a merge takes from the folders of an adapter and of its base."""

from __future__ import annotations

from collections.abc import Set

from ckpt.core.keys import some
from ckpt.core.source import Source
from ckpt.edits.lora.merge import with_lora
from ckpt.edits.names.empty_weights import refuse_ungathered
from ckpt.errors import InvalidArgumentError
from ckpt.formats.common.json_files import read_json
from ckpt.formats.common.probe import is_file
from ckpt.formats.finding.joined import Joined
from ckpt.formats.finding.naming import ADAPTER_CONFIG
from ckpt.formats.finding.parts import MODULES
from ckpt.formats.model_folders.hugging_face import config_beside, is_adapter, needed_by
from ckpt.formats.model_folders.settings import OF_MODULES
from ckpt.formats.model_folders.tokenizer_files import has_template, outranking, tokenizer_in
from ckpt.formats.origins import folder_of
from ckpt.fs.location import Location
from ckpt.fs.operations.trees import files_below
from ckpt.saving.folder_edit import Intent


def merge_adapter(
    base: Source, given: Source, earlier: Intent, overlaid: Set[str]
) -> tuple[Source, Intent]:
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
    refuse_ungathered(adapter)
    config = {**config_beside(base), **earlier.settings}
    merged = with_lora(base, adapter, read_json(settings), config, earlier.merged | overlaid)
    return merged.source, Intent(
        merged=earlier.merged | merged.changed,
        settings={**earlier.settings, **merged.config},
        files={**earlier.files, **_own_files(folder, folder_of(base))},
    )


def _own_files(adapter: Location, base: Location | None) -> dict[str, Location | None]:
    """An adapter's tokenizer and modules, with None for each file that would outrank them.

    They may have more tokens, another chat template, another pooling or a trained last layer.
    """
    names = [*tokenizer_in(adapter), *(name for name in OF_MODULES if is_file(adapter / name))]
    modules = read_json(adapter / MODULES, list) if MODULES in names else []
    for subfolder in needed_by(MODULES, modules):
        names += files_below(adapter, subfolder)
    unwanted = outranking(names, base or adapter, templates=has_template(adapter))
    return {**dict.fromkeys(unwanted), **{name: adapter / name for name in names}}
