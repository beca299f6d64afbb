"""The values of a pickle as a source: its tensors stay in their files, and the rest in memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ckpt.core.composite import Composite
from ckpt.core.limits import MAX_FILL_BYTES, refuse_inflated
from ckpt.core.source import Source, SourceInfo, TensorInfo, ties_among
from ckpt.core.tree.containers import Place, Unwrap
from ckpt.core.tree.flatten import flatten
from ckpt.core.tree.module_versions import versions_of
from ckpt.core.tree.nodes import NUMPY, Branch, Leaf
from ckpt.core.tree.role import Role
from ckpt.core.tree.value import Tree
from ckpt.errors import DataLossError, Error, InvalidArgumentError, UnimplementedError
from ckpt.formats.common.permuted import PermutedSource
from ckpt.formats.torch.parameter_names import ParameterNames
from ckpt.formats.torch.storages import StoredTensor
from ckpt.formats.torch.unpickle import Unsupported
from ckpt.formats.torch.values import Parts
from ckpt.frameworks.in_memory import InMemory
from ckpt.storage.reading.checksums import CRC32
from ckpt.storage.reading.extents import Columns, Extent
from ckpt.storage.reading.small_reads import NO_ROW, table_of
from ckpt.storage.versioned_files import FileSet

#: The name that a tree has for the type.
COUNTER = "counter"


def damaged(name: str, cause: object, advice: str = "") -> Error:
    if isinstance(cause, Unsupported):
        return UnimplementedError(f"{name} cannot be read: {cause}")
    return DataLossError(
        f"{name} is damaged or cut short: {cause}; copy or download it again{advice}"
    )


def note_counter(place: Place) -> None:
    if type(place.value) is Counter and place.parent:
        place.types = (COUNTER,)


def _note_facts(names: ParameterNames, place: Place) -> None:
    """A learned scalar looks like a setting, but for its class. An optimizer may list it too."""
    note_counter(place)
    names.note(place)
    if type(place.value) is Parts and place.parent:
        place.types = (place.value.type_name,)
    elif isinstance(place.value, np.ndarray | np.generic):
        place.types = (NUMPY,)
    is_learned = type(value := place.value) is StoredTensor and value.is_parameter
    if is_learned and value.info.size == 1 and "param_groups" not in place.route:
        place.roles = Role.WEIGHT


def as_nested(saved: Any) -> Any:
    """A value that was saved outside any container needs a key."""
    return saved if isinstance(saved, dict | list | tuple) else {"tensor": saved}


def leaves_of(nested: Any, name: str, unwrap: Unwrap | None = None) -> tuple[dict[str, Any], Tree]:
    """The leaves by key, less the tensors whose storage is lost, and their tree."""
    names = ParameterNames()
    try:
        leaves, tree = flattened(nested, unwrap or partial(_note_facts, names), StoredTensor)
    except InvalidArgumentError as error:
        raise UnimplementedError(f"{name} cannot be given keys: {error}") from None
    names.finish(leaves)
    kept = {key: leaf for key, leaf in leaves.items() if not _is_lost(leaf)}
    return kept, tree if len(kept) == len(leaves) else tree.select(kept)


def flattened(nested: Any, unwrap: Unwrap, tensor: type) -> tuple[dict[str, Any], Tree]:
    """`flatten`. The usual file is one state dict of the type `tensor`, which needs no walk."""
    is_named = isinstance(nested, dict) and {*map(type, nested)} == {str}
    if not is_named or {*map(type, nested.values())} != {tensor}:
        return flatten(nested, unwrap)
    if versions := versions_of(nested):
        return nested, Tree(Branch("dict", {key: Leaf("array", key) for key in nested}, versions))
    return nested, Tree()


def _is_lost(leaf: Any) -> bool:
    return type(leaf) is StoredTensor and leaf.storage is not None and leaf.storage.place is None


def _has_values(info: TensorInfo) -> bool:
    return info.size > 0 and not info.unreadable


def source_of(
    about: SourceInfo,
    files: FileSet,
    leaves: Mapping[str, Any],
    verify: bool,
    beside: Source | None = None,
) -> Source:
    """A source of the leaves. `beside` serves those of them whose keys it has."""
    elsewhere = beside.infos() if beside else {}
    tensors = {key: leaf for key, leaf in leaves.items() if type(leaf) is StoredTensor}
    stored = _Tensors(about, files, tensors, verify)
    if len(tensors) == len(leaves):
        return stored
    rest = {key: leaves[key] for key in leaves if key not in tensors and key not in elsewhere}
    try:
        inputs = [stored, InMemory(rest), *([beside] if beside else [])]
    except InvalidArgumentError as error:
        raise UnimplementedError(
            f"{about.name} has a value that ckpt cannot hold: {error}"
        ) from None
    homes = {key: (source, key) for source in inputs for key in source.infos()}
    return Composite(about, inputs, {key: homes[key] for key in leaves})


class _Tensors(PermutedSource):
    """Extents are made on first use: small tensors need none, and one of a large job has a
    thousand."""

    def __init__(
        self, about: SourceInfo, files: FileSet, tensors: Mapping[str, StoredTensor], verify: bool
    ) -> None:
        infos = {key: tensor.info for key, tensor in tensors.items()}
        super().__init__(about, files, infos, verify=verify)
        self._tensors = tensors
        self._places = {
            key: place
            for key, tensor in tensors.items()
            if tensor.storage and (place := tensor.storage.place) and _has_values(tensor.info)
        }
        self._made: dict[str, list[Extent]] = {}
        if (shown := sum([infos[key].nbytes for key in self._places])) > MAX_FILL_BYTES:
            stored = sum(size for _, _, size in {self.extents(key)[0][:3] for key in self._places})
            refuse_inflated(about.name, shown, stored)

    def extents(self, key: str) -> Sequence[Extent]:
        if key not in self._made:
            self._made[key] = self._placed(key, self._tensors[key])
        return self._made[key]

    def _placed(self, key: str, tensor: StoredTensor) -> list[Extent]:
        if tensor.pieces is None:
            return [tensor.extent(self._places[key], self.verify)] if key in self._places else []
        shape = tensor.info.shape
        return [
            piece.extent(place, self.verify)._replace(box=None if box.shape == shape else box)
            for box, piece in tensor.pieces
            if piece.storage and (place := piece.storage.place)
        ]

    def columns(self, keys: Sequence[str]) -> Columns:
        places = [self._places.get(key) for key in keys]
        if len(with_crc := {place.has_crc for place in places if place}) != 1:
            return super().columns(keys)
        rows = [
            (place.file, place.offset, place.member.size, place.member.crc)
            if place and tensor.is_plain(place)
            else NO_ROW
            for tensor, place in zip(map(self._tensors.__getitem__, keys), places, strict=True)
        ]
        return Columns(table_of(rows, len(NO_ROW)), CRC32 if True in with_crc else None)

    def ties(self) -> Mapping[str, str]:
        tensors, sharers = self._tensors, Counter([place.offset for place in self._places.values()])
        shared = (key for key, place in self._places.items() if sharers[place.offset] > 1)
        whole = ties_among(
            (key, (self.extents(key)[0]._replace(codec=None), self._infos[key], tensors[key].signs))
            for key in shared
        )
        pieces = ((key, id(one.pieces)) for key, one in tensors.items() if one.pieces is not None)
        return whole | ties_among(pieces)
