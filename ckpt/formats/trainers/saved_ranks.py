"""`SavedRanks`: the `torch.save` files of a job's ranks, whose tensors make up one source."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ckpt.core.composite import are_equal
from ckpt.core.limits import refuse_inflated
from ckpt.core.progress import total_bytes
from ckpt.core.source import Source, SourceInfo
from ckpt.core.tree.containers import leaves_in
from ckpt.formats.common.shard_sets import examine_shards
from ckpt.formats.torch.reader import Saved, read_saved
from ckpt.formats.torch.source import leaves_of, source_of
from ckpt.formats.torch.storages import StoredTensor
from ckpt.fs.location import Location
from ckpt.storage.options import ReadOptions
from ckpt.storage.versioned_files import FileSet, VersionedFile


class SavedRanks:
    """Each tensor may need every rank, so a file that cannot be opened is not salvaged."""

    def __init__(
        self, manifest: VersionedFile, files: Sequence[Location], options: ReadOptions
    ) -> None:
        self._verify, options = options.verify, replace(options, salvage=False)

        def read(file: VersionedFile) -> tuple[Saved, int]:
            # A `FileSet` closes the file that it is given, and the manifest is still needed.
            own = VersionedFile(file.location) if file is manifest else file
            return read_saved(own, FileSet(own), options), own.size

        self._files, found, _ = examine_shards(manifest, dict.fromkeys(files, ()), read, options)
        self._saved = [saved for saved, _ in found]
        self._stored_bytes = sum(size for _, size in found)
        #: What each file holds, in the order of `files`.
        self.values = [saved.value for saved in self._saved]
        for number, value in enumerate(self.values):
            for tensor in tensors_in(value):
                for view in (tensor, *(piece for _, piece in tensor.pieces or ())):
                    if view.storage and view.storage.place:
                        view.storage.place = view.storage.place._replace(file=number)

    def source(self, nested: Any, name: str, format: str) -> Source:
        """A source of any nesting of these files' values."""
        leaves, tree = leaves_of(nested, name)
        checked = self._verify and all(saved.has_crcs for saved in self._saved)
        about = SourceInfo(name, format, {}, tree, checked, (), ["the files of many ranks"])
        source = source_of(about, self._files, leaves, self._verify)
        refuse_inflated(name, total_bytes(source), self._stored_bytes)
        return source

    def are_same(self, one: Any, other: Any) -> bool:
        """Whether two ranks have the same value."""
        if type(one) is not type(other):
            return False
        if isinstance(one, dict):
            return self.are_same(list(one.items()), list(other.items()))
        if isinstance(one, list | tuple):
            return len(one) == len(other) and all(map(self.are_same, one, other))
        if type(one) is StoredTensor:
            return one.info == other.info and self._are_same_tensor(one, other)
        if isinstance(one, np.ndarray | np.generic):
            return (one.dtype, one.shape, one.tobytes()) == (
                other.dtype,
                other.shape,
                other.tobytes(),
            )
        return repr(one) == repr(other)  # NaN equals itself here

    def _are_same_tensor(self, one: StoredTensor, other: StoredTensor) -> bool:
        """Equal checksums of equal views tell without a read."""
        if one.info.unreadable or not one.info.size:
            return True
        if (identity := _identity(one)) and identity == _identity(other):
            return True
        about = SourceInfo(str(self._files.location.parent), "torch")
        both = source_of(about, self._files, {"one": one, "other": other}, self._verify)
        return are_equal((both, "one"), (both, "other"))


def tensors_in(value: Any) -> Iterator[StoredTensor]:
    return (leaf for leaf in leaves_in(value) if type(leaf) is StoredTensor)


def _identity(view: StoredTensor) -> tuple[Any, ...]:
    place = view.storage and view.storage.place
    if not place or not place.has_crc:
        return ()
    return place.member.crc, place.member.size, view.first, view.strides, view.signs
