"""`convert(lora=...)`: what a merge takes from the folders of an adapter and of its base."""

from __future__ import annotations

from typing import NamedTuple

from ckpt.core.keys import some
from ckpt.core.source import Source
from ckpt.edits.lora.merge import Merged, with_lora
from ckpt.errors import InvalidArgumentError
from ckpt.formats.common.json_files import read_json
from ckpt.formats.common.probe import is_file
from ckpt.formats.finding.joined import Joined
from ckpt.formats.finding.parts import ADAPTER_CONFIG
from ckpt.formats.model_folders.hugging_face import config_beside, is_adapter, tokenizer_in
from ckpt.formats.origins import origins_of
from ckpt.fs.location import Location


class Merge(NamedTuple):
    merged: Merged
    #: The adapter's own tokenizer, which may have more tokens or another chat template.
    files: dict[str, Location | None]


def merge_adapter(base: Source, given: Source) -> Merge:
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
    folders = [origin.location.parent for origin in origins_of(adapter)[:1]]
    if not folders or not is_file(settings := folders[0] / ADAPTER_CONFIG):
        raise InvalidArgumentError(
            f"{adapter.name} has no {ADAPTER_CONFIG} beside it, so nothing says how it is merged; "
            "give the folder that PEFT's save_pretrained wrote"
        )
    merged = with_lora(base, adapter, read_json(settings), config_beside(base))
    return Merge(merged, tokenizer_in(folders[0]))
