"""`Listing`: the tensors that a walk through a model has found so far."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ckpt.core.dtypes import DType, unknown_dtype
from ckpt.core.geometry import Shape
from ckpt.core.limits import MAX_ENTRIES, MAX_HEADER_BYTES
from ckpt.core.parsing import malformed_as
from ckpt.core.source import Source, SourceInfo, TensorInfo, shape_fault
from ckpt.core.tree.nodes import Branch, Leaf
from ckpt.core.tree.role import Role
from ckpt.core.tree.value import Tree
from ckpt.edits.dequantize import Quantization, dequantized
from ckpt.errors import DataLossError, Error, ResourceExhaustedError
from ckpt.storage.options import ReadOptions
from ckpt.storage.reading.diagnose import ADVICE
from ckpt.storage.reading.extent_reader import ExtentSource
from ckpt.storage.reading.extents import Extent
from ckpt.storage.versioned_files import FileNumbers, FileSet, VersionedFile

#: A tensor's description, and where it lies unless it is unreadable.
Stored = tuple[TensorInfo, Extent | None]

#: The faults that are kept. A ruined file could have one for every few bytes.
_MOST_FAULTS = 1000


def described(dtype: DType, shape: Shape, object_bytes: int = 0) -> TensorInfo:
    """Raises ValueError."""
    if fault := shape_fault(shape, dtype):
        raise ValueError(fault)
    why = f"it has the dtype {dtype.name!r}, which ckpt lacks" if dtype.kind == "unknown" else None
    return TensorInfo(dtype, shape, (), 0 if dtype.is_numeric else object_bytes, why)


def dtype_numbered(code: int) -> DType:
    return unknown_dtype(f"type {code}")


def unreadable(info: TensorInfo, why: str) -> Stored:
    return replace(info, unreadable=why), None


class Listing:
    def __init__(self, file: VersionedFile, format: str, what: str, options: ReadOptions) -> None:
        """`what` finishes "the file is ..."."""
        self.infos: dict[str, TensorInfo] = {}
        self.metadata: dict[str, str] = {}
        #: For each quantized tensor, how its values follow from it, or else why ckpt cannot say.
        self.quantized: dict[str, Quantization | str] = {}
        #: The tensors that are of use only to dequantize others.
        self.parameters: set[str] = set()
        self.faults: dict[str, Error] = {}
        self._file, self._format, self._what, self._options = file, format, what, options
        self._extents: dict[str, list[Extent]] = {}
        self.files = FileNumbers(file.location)
        self._repeats: Counter[str] = Counter()
        self._name_bytes = 0

    def add(self, name: str, tensor: Stored) -> str:
        """Returns the tensor's key: the name, with `#2`, `#3` and so on where that repeats."""
        self._name_bytes += len(name)
        if len(self.infos) >= MAX_ENTRIES or self._name_bytes > MAX_HEADER_BYTES:
            raise ResourceExhaustedError(
                f"{self._file.location} is over the limit of {MAX_ENTRIES} tensors, "
                f"or of {MAX_HEADER_BYTES} bytes for their names"
            )
        key = name = name or "unnamed"
        while key in self.infos:
            self._repeats[name] += 1
            key = f"{name}#{self._repeats[name] + 1}"
        self.infos[key], extent = tensor
        self._extents[key] = [extent] if extent else []
        return key

    @contextmanager
    def parsing(self, name: str | None = None) -> Iterator[None]:
        """Around the whole walk, and around each part of it that damage can be confined to.

        It explains a ValueError. Under salvage the damage is noted, and passed over.
        """

        def damaged(cause: ValueError) -> DataLossError:
            where = "" if name is None else f" at {name[:200]!r}"
            return DataLossError(
                f"{self._file.location} is {self._what} that is damaged or cut short{where}: "
                f"{cause}{ADVICE}"
            )

        try:
            with malformed_as(damaged):
                yield
        except DataLossError as fault:
            if not self._options.salvage:
                self._file.confirm()
                raise
            if len(self.faults) < _MOST_FAULTS:
                self.faults.setdefault(str(fault), fault)

    def source(self, files: FileSet | None = None) -> Source:
        self._file.confirm()
        known = {}
        for key, how in self.quantized.items() if self._options.dequantize else ():
            if isinstance(how, str):
                why = f"{how}, so it can be had only without --dequantize (dequantize=)"
                self.infos[key] = replace(self.infos[key], unreadable=why)
            elif not self.infos[key].unreadable:
                known[key] = how
        faults = list(self.faults.values())
        tree = Tree() if self._options.dequantize else self._tree()
        about = SourceInfo(
            str(self._file.location), self._format, self.metadata, tree, faults=faults
        )
        files = files or FileSet(self._file, self.files.locations)
        source = ExtentSource(about, files, self.infos, self._extents)
        applied = self.parameters.intersection(key for how in known.values() for key in how.inputs)
        return dequantized(source, known, applied) if known else source

    def _tree(self) -> Tree:
        """Only the graph tells codes and scales, which a cast must leave alone."""
        roles = dict.fromkeys([*self.quantized, *self.parameters], Role.QUANTIZED)
        leaves = ((key, Leaf("array", key, role=roles.get(key))) for key in self.infos)
        return Tree(Branch("dict", dict(leaves))) if roles else Tree()
