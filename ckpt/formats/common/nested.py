"""`NestedSource`: containers of stored arrays and plain values, as a source with its tree."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ckpt.caching import cached_property
from ckpt.core.dtypes import BY_NAME, STRING, as_dtype, object_array, unknown_dtype
from ckpt.core.limits import MAX_EXPANSION, MAX_FILL_BYTES, MAX_NESTING, refuse_inflated
from ckpt.core.parsing import malformed_as
from ckpt.core.progress import total_bytes
from ckpt.core.source import CHUNK_BYTES, Source, SourceInfo, TensorInfo, shape_fault
from ckpt.core.tree.nodes import NONE, Branch, Leaf, Node
from ckpt.core.tree.value import Tree
from ckpt.errors import DataLossError, Error
from ckpt.formats.common.notes import Notes
from ckpt.formats.common.spelled import unspelled
from ckpt.storage.options import ReadOptions
from ckpt.storage.reading.extent_reader import ExtentSource
from ckpt.storage.reading.extents import Decoded, Extent
from ckpt.storage.threads import each
from ckpt.storage.versioned_files import FileNumbers, FileSet, VersionedFile

#: Stands in for what salvage leaves out.
LOST = object()


@dataclass(frozen=True)
class StoredArray:
    info: TensorInfo
    #: Called when the array is first read, as it may cost requests. Raises ValueError.
    locate: Callable[[], Sequence[Extent]] = tuple
    #: As in `Leaf`.
    kind: str = "array"
    types: tuple[str, ...] = ()


def described(dtype: Any, shape: Any) -> TensorInfo:
    """From what a file says. Raises ValueError."""
    if not isinstance(dtype, str) or not isinstance(shape, list | tuple):
        raise ValueError("an array lacks its dtype or its shape")
    if any(type(size) is not int for size in shape):
        raise ValueError("an array's shape is not a list of whole numbers")
    known = BY_NAME.get(dtype)
    if fault := shape_fault(shape, known or STRING):
        raise ValueError(fault)
    if known is None or not known.is_numeric:
        why = f"ckpt cannot read its dtype {dtype[:40]!r}"
        return TensorInfo(unknown_dtype(dtype[:40]), tuple(shape), unreadable=why)
    return TensorInfo(known, tuple(shape))


def unreadable(why: str) -> StoredArray:
    return StoredArray(TensorInfo(unknown_dtype("unknown"), (), unreadable=why))


class NestedSource(ExtentSource):
    """A reader makes this source, numbers its files with it, and ends with `holding`."""

    def __init__(self, manifest: VersionedFile, format: str, options: ReadOptions) -> None:
        numbers, lock = FileNumbers(manifest.location), threading.Lock()
        self._arrays: dict[str, StoredArray] = {}
        self._located: dict[str, Sequence[Extent]] = {}
        faults: list[Error] = []
        noted: set[str] = set()
        self._faults = faults
        self.salvage = options.salvage
        #: What ckpt's writer noted of the whole content, if the reader finds that.
        self.notes: Notes | None = None
        about = SourceInfo(str(manifest.location), format)
        files = FileSet(manifest, numbers.locations.__getitem__)
        super().__init__(about, files, verify=options.verify)

        def note_trailing(file: object) -> None:
            """Raises ValueError, except under salvage."""
            message = f"{file} has bytes after its end"
            if not options.salvage:
                raise ValueError(message)
            fault = DataLossError(message)
            fault._loses_nothing = True
            with lock:
                if message not in noted:
                    noted.add(message)
                    faults.append(fault)

        #: These two are not methods: the arrays keep them, and a cycle would keep the files open.
        self.number_of, self.note_trailing = numbers.number_of, note_trailing

    @contextmanager
    def parsing(self, what: object) -> Iterator[None]:
        """Explains a parser's ValueError. Under salvage the damage is noted, and passed over."""
        try:
            with malformed_as(lambda cause: self._damaged(what, cause)):
                yield
        except DataLossError as fault:
            if not self.salvage:
                raise
            self._faults.append(fault)

    def holding(self, nested: Any) -> Source:
        """Take dicts, lists and tuples of `StoredArray`s and Python values as the content."""
        with malformed_as(lambda cause: self._damaged(self.name, cause)):
            root = self._node(nested, ())
        assert isinstance(root, Branch)
        self._infos = {key: array.info for key, array in self._arrays.items()}
        self.about = SourceInfo(self.name, self.about.format, {}, Tree(root), False, self._faults)
        return self if self.notes is None else unspelled(self, self.notes)

    def extents(self, key: str) -> Sequence[Extent]:
        if key not in self._located:
            extents, size = self._locate(key), self._infos[key].nbytes
            # Locating every array costs requests, so it waits until one is mostly not stored.
            is_hollow = size > max(CHUNK_BYTES, MAX_EXPANSION * sum(one.size for one in extents))
            if is_hollow and (declared := total_bytes(self)) > MAX_FILL_BYTES:
                refuse_inflated(self.name, declared, self._stored_bytes)
            self._located[key] = extents
        return self._located[key]

    def check(self, keys: Sequence[str]) -> None:
        if not self.files.pinned:  # far away, one request after another would add up
            each(self.extents, keys, self.files.location)
        super().check(keys)

    def _locate(self, key: str) -> Sequence[Extent]:
        self.files.require_open()
        with malformed_as(lambda cause: self._damaged(f"{self.name}: {key!r}", cause)):
            return self._arrays[key].locate()

    @cached_property
    def _stored_bytes(self) -> int:
        def size_of(key: str) -> int:
            with suppress(DataLossError):
                return sum(extent.size for extent in self._locate(key))
            return 0

        return sum(each(size_of, list(self._arrays), self.files.location))

    def _damaged(self, what: object, cause: ValueError) -> DataLossError:
        self.files.confirm()
        return DataLossError(
            f"{what} is damaged or cut short: {cause}. "
            "Copy it again; or `ckpt convert --salvage` keeps the intact tensors"
        )

    def _node(self, value: Any, route: tuple[str, ...]) -> Node:
        if len(route) > MAX_NESTING:
            raise ValueError(f"it is nested over {MAX_NESTING} deep")
        if isinstance(value, dict):
            kept = ((name, child) for name, child in value.items() if child is not LOST)
            return Branch("dict", {n: self._node(child, (*route, str(n))) for n, child in kept})
        if isinstance(value, list | tuple):
            items = (self._node(child, (*route, str(n))) for n, child in enumerate(value))
            return Branch(type(value).__name__, dict(enumerate(items)))
        if value is None or value is LOST:
            return NONE
        key = "/".join(route)
        if key in self._arrays:
            raise ValueError(f"two of its values have the key {key!r}")
        array = self._arrays[key] = value if isinstance(value, StoredArray) else _setting(value)
        return Leaf(array.kind, key, array.types)


def _setting(value: object) -> StoredArray:
    """A value that was parsed with the nesting, so its extent has no bytes."""
    if isinstance(value, str | bytes):
        data = value.encode("utf-8", "surrogateescape") if isinstance(value, str) else value
        array, info = object_array([data], ()), TensorInfo(STRING, (), (), len(data))
    elif (array := np.array(value)).dtype.hasobject:  # an integer of over 64 bits
        return replace(_setting(str(value)), kind="int")
    else:
        info = TensorInfo(as_dtype(array.dtype), ())
    extents = [Extent(0, 0, 0, codec=Decoded(lambda _: array))]
    return StoredArray(info, lambda: extents, type(value).__name__)
