"""Joining the files of ranks whose tensors state their own cut."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from copy import copy
from typing import Any

from ckpt.core.collector import collector_paused
from ckpt.core.geometry import Box, whole
from ckpt.core.source import Source
from ckpt.core.tiling import Gap, cover_fault
from ckpt.errors import DataLossError, FailedPreconditionError
from ckpt.formats.common import rank_names
from ckpt.formats.torch.cuts import Cut
from ckpt.formats.torch.source import as_nested
from ckpt.formats.torch.storages import Piece, StoredTensor
from ckpt.formats.trainers.saved_ranks import SavedRanks, tensors_in
from ckpt.formats.trainers.shards import join_shards
from ckpt.formats.trainers.zero import open_zero_part
from ckpt.fs.location import Location
from ckpt.storage.options import ReadOptions
from ckpt.storage.versioned_files import VersionedFile

#: By rank, what each of those that have anything at some place of the nesting has there.
_Held = dict[int, Any]


def open_ranks(manifest: VersionedFile, options: ReadOptions) -> Source:
    if rank_names.is_zero(manifest.location.name):
        return open_zero_part(manifest, options)
    files = rank_names.set_of(manifest.location) or [manifest.location]
    return join_files(manifest, files, options)


@collector_paused()
def join_files(manifest: VersionedFile, files: Sequence[Location], options: ReadOptions) -> Source:
    """The manifest is the first of the files."""
    pattern = rank_names.pattern_of(manifest.location.name)
    name = f"{manifest.location.parent}/{pattern}"
    if pattern.endswith(".safetensors"):
        return join_shards(name, manifest, files, options)
    saved = SavedRanks(manifest, files, options)
    cuts = [cut for value in saved.values for cut in _cuts_in(value)]
    if not cuts and len(files) > 1 and not rank_names.is_state(pattern):
        raise FailedPreconditionError(
            f"{name} are ranks that do not say how they join; give the axes to `ckpt join`"
        )
    count = max(rank_names.world_size_in(pattern), *(cut.ranks for cut in cuts), 0)
    if count and count != len(files):
        raise _miscounted(name, files, count)
    joined = _Joiner(name, saved).joined(dict(enumerate(saved.values)), "")
    return saved.source(as_nested(joined), name, "ranks")


class _Joiner:
    def __init__(self, name: str, saved: SavedRanks) -> None:
        self._name, self._saved = name, saved
        #: The pieces of each tensor, by where they lie, so that tied weights get the very same.
        self._pieces: dict[tuple[Any, ...], list[Piece]] = {}

    def joined(self, held: _Held, key: str) -> Any:
        """What differs between the ranks and states no cut is kept for each of them."""
        first, *others = values = list(held.values())
        if all(isinstance(value, dict) for value in values):
            joined = copy(first)
            for name in {name: None for value in values for name in value}:
                below = {rank: value[name] for rank, value in held.items() if name in value}
                joined[name] = self.joined(below, f"{key}/{name}")
            return joined
        if any(_cuts_in(first)) or any(_cuts_in(others)):
            if all(map(_is_cut, values)):
                return self._tensor(values, key[1:])
            if not all(isinstance(v, list | tuple) and len(v) == len(first) for v in values):
                raise self._of_two_saves(f"only some of them have cut {key[1:]!r}")
            return type(first)(
                self.joined({rank: value[at] for rank, value in held.items()}, f"{key}/{at}")
                for at in range(len(first))
            )
        if all(self._saved.are_same(first, other) for other in others):
            return first
        return {f"rank_{rank}": value for rank, value in held.items()}

    def _tensor(self, tensors: list[StoredTensor], key: str) -> StoredTensor:
        if unreadable := next((tensor for tensor in tensors if tensor.info.unreadable), None):
            return unreadable
        info, views = tensors[0].info, dict[Box, StoredTensor]()
        for tensor in tensors:
            if tensor.info != info:
                raise self._of_two_saves(f"they differ in the dtype or the shape of {key!r}")
            for box, view in tensor.pieces or ():
                first = views.setdefault(box, view)
                if first is not view and not self._saved.are_same(first, view):
                    raise self._of_two_saves(f"two of them have other values for {box} of {key!r}")
        if isinstance(fault := cover_fault(list(views), whole(info.shape)), Gap):
            raise DataLossError(
                f"{self._name} are only a part of a checkpoint: {fault} of {key!r}; "
                "copy the other ranks' files too"
            )
        if fault:
            raise self._of_two_saves(f"in {key!r}, {fault}")
        places = tuple((box, *_place_of(view)) for box, view in views.items())
        pieces = list(views.items())
        joined = StoredTensor(
            info, pieces=self._pieces.setdefault(places, pieces) if pieces else pieces
        )
        joined.is_parameter = tensors[0].is_parameter
        return joined

    def _of_two_saves(self, cause: str) -> DataLossError:
        return DataLossError(
            f"{self._name} do not fit together: {cause}. They come from different saves, or the "
            "job has cut the model in a further way that they do not state"
        )


def _is_cut(value: Any) -> bool:
    return type(value) is StoredTensor and value.pieces is not None


def _cuts_in(value: Any) -> Iterator[Cut]:
    return (tensor.pieces for tensor in tensors_in(value) if isinstance(tensor.pieces, Cut))


def _place_of(view: StoredTensor) -> tuple[Any, ...]:
    assert view.storage and view.storage.place
    return *view.storage.place[:2], view.first, view.strides, view.info, view.signs


def _miscounted(name: str, files: Sequence[Location], count: int) -> DataLossError:
    found = {rank_names.rank_of(file.name) for file in files}
    if len(files) > count:
        return DataLossError(
            f"{name} are {len(files)} files, of a job with {count} ranks, so some come from "
            "another save; move those away"
        )
    absent = next(rank for rank in range(count) if rank not in found)
    return DataLossError(
        f"{name} are only a part of a checkpoint: {len(files)} of its {count} ranks. Copy the "
        f"others too, such as rank {absent}"
    )
