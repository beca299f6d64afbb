"""The files of a safetensors checkpoint, as the commit sees them.

    model.safetensors                       the checkpoint, if it exists; otherwise
    model.safetensors.index.json            the list of
    model-00001-of-00002.safetensors        its shards

Other tools use the same names. So the only shards ever deleted are named like these, and either
were listed or say in their header that ckpt wrote them.
"""

from __future__ import annotations

import posixpath
from collections.abc import Iterable
from contextlib import suppress

from ckpt.errors import Error
from ckpt.formats.common.probe import LIST_ENDING
from ckpt.formats.common.shard_sets import read_weight_map
from ckpt.formats.safetensors.header import shard_owner
from ckpt.fs.location import Location
from ckpt.storage.commit.claim import is_mark
from ckpt.storage.commit.numbered_shards import NumberedLayout
from ckpt.storage.versioned_files import VersionedFile

_SUFFIX = ".safetensors"


class SafetensorsLayout(NumberedLayout):
    def __init__(self, single: Location) -> None:
        name = single.name
        stem = name[: -len(_SUFFIX)] if name.lower().endswith(_SUFFIX) else name
        super().__init__(single, single.with_ending(LIST_ENDING), stem, _SUFFIX)
        self.single = single

    def named(self, manifest: VersionedFile) -> Iterable[str]:
        names = map(posixpath.normpath, read_weight_map(manifest))
        return filter(self.first_of_group, names)

    def is_own(self, file: Location) -> bool:
        with suppress(Error):
            return not file.stat().size or is_mark(file) or shard_owner(file) == self.path.name
        return False
