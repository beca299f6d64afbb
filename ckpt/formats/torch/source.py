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
from ckpt.storage.reading.extents import Extent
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
        leaves, tree = _flattened(nested, unwrap or partial(_note_facts, names))
    except InvalidArgumentError as error:
        raise UnimplementedError(f"{name} cannot be given keys: {error}") from None
    names.finish(leaves)
    kept = {key: leaf for key, leaf in leaves.items() if not _is_lost(leaf)}
    return kept, tree if len(kept) == len(leaves) else tree.select(kept)


def _flattened(nested: Any, unwrap: Unwrap) -> tuple[dict[str, Any], Tree]:
    """The usual file is one state dict, which needs no walk."""
    is_named = isinstance(nested, dict) and {*map(type, nested)} == {str}
    if not is_named or {*map(type, nested.values())} != {StoredTensor}:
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
    def __init__(
        self, about: SourceInfo, files: FileSet, tensors: Mapping[str, StoredTensor], verify: bool
    ) -> None:
        infos = {key: tensor.info for key, tensor in tensors.items()}
        extents: dict[str, tuple[Extent]] = {}
        for key, tensor in tensors.items():
            if tensor.storage and tensor.storage.place and _has_values(tensor.info):
                extents[key] = (tensor.extent(tensor.storage.place, verify),)
        super().__init__(about, files, infos, extents, verify=verify)
        self._signs = {key: tensor.signs for key, tensor in tensors.items() if tensor.signs}
        self._pieces = {key: one.pieces for key, one in tensors.items() if one.pieces is not None}
        self._joined: dict[str, list[Extent]] = {}
        if (shown := sum(infos[key].nbytes for key in extents)) > MAX_FILL_BYTES:
            stored = sum(size for _, _, size in {extent[:3] for (extent,) in extents.values()})
            refuse_inflated(about.name, shown, stored)

    def extents(self, key: str) -> Sequence[Extent]:
        """A tensor of a large job has a thousand pieces, so they are placed on first use."""
        if key not in self._pieces:
            return super().extents(key)
        if key not in self._joined:
            shape = self._infos[key].shape
            self._joined[key] = [
                piece.extent(place, self.verify)._replace(box=None if box.shape == shape else box)
                for box, piece in self._pieces[key]
                if piece.storage and (place := piece.storage.place)
            ]
        return self._joined[key]

    def ties(self) -> Mapping[str, str]:
        whole = ties_among(
            (key, (extent._replace(codec=None), self._infos[key], self._signs.get(key)))
            for key, (extent,) in self._extents.items()
        )
        return whole | ties_among((key, id(pieces)) for key, pieces in self._pieces.items())
