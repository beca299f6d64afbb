"""Telling a bundle's index from a V1 file, and from another program's index."""

from __future__ import annotations

import re
from contextlib import closing, suppress

from ckpt.errors import FailedPreconditionError, PathNotFoundError
from ckpt.formats.bundle.file_names import index_file, shards_by_count
from ckpt.formats.common.probe import Probe, is_file
from ckpt.fs.location import Location
from ckpt.storage.versioned_files import VersionedFile
from ckpt.tensorflow.table import MAGIC as TABLE_MAGIC

#: A table's first entry has the empty key. Its value's first tag tells V1 from a bundle.
_FIRST_ENTRY = re.compile(rb"\x00\x00[\x80-\xff]{0,9}[\x00-\x7f]([\x08\x0a])")
BUNDLE_TAG, V1_TAG = b"\x08", b"\x0a"


def first_tag(file: Probe) -> bytes | None:
    entry = _FIRST_ENTRY.match(file.head)
    return entry[1] if entry else None


def is_index(file: Probe) -> bool:
    return first_tag(file) == BUNDLE_TAG and file.ends_with(TABLE_MAGIC)


def owns_index(prefix: Location) -> bool | None:
    """Whether a prefix's index is a bundle's, even a damaged one. None if there is no index."""
    with suppress(PathNotFoundError), closing(VersionedFile(index_file(prefix))) as index:
        if not index.size or is_index(Probe(index)):
            return True
        return bool(shards_by_count(prefix, prefix.parent.children()))
    return None


def refuse_foreign_index(prefix: Location) -> None:
    if is_file(index_file(prefix)) and owns_index(prefix) is False:
        raise FailedPreconditionError(
            f"{index_file(prefix)} is not a checkpoint's index, and a bundle with this prefix "
            "would replace it; move it, or choose another name"
        )
