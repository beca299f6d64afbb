"""DeepSpeed's ZeRO, whose ranks each keep a part of some flat vectors, one for each group.

    model file        module, param_shapes [{name: shape} for each group], shared_params,
                      frozen_param_shapes, frozen_param_fragments
    optimizer file    optimizer_state_dict: partition_count, the float32 weights' vectors, and the
                      state of an optimizer whose parameters are those vectors

Under stages 1 and 2 the ranks' vectors follow one another, and so do the parameters in them. Under
stage 3 each rank has an equal share of every parameter, at the same place in its own vector.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from itertools import accumulate
from typing import Any

from ckpt.core.collector import collector_paused
from ckpt.core.geometry import Shape, whole
from ckpt.core.keys import some
from ckpt.core.source import Source
from ckpt.errors import DataLossError, Error
from ckpt.formats.common.rank_names import (
    ENGINE,
    OPTIMIZER,
    ZERO_MODELS,
    ZERO_OPTIMIZER,
    members_of,
    rank_of,
)
from ckpt.formats.torch.partial import ZERO_2_WEIGHTS, ZERO_3_WEIGHTS, is_emptied
from ckpt.formats.torch.storages import StoredTensor, described, unreadable
from ckpt.formats.trainers import unjoinable
from ckpt.formats.trainers.flat import Run, unflattened
from ckpt.formats.trainers.saved_ranks import SavedRanks
from ckpt.frameworks.objects.torch_modules import plain_name
from ckpt.storage.options import ReadOptions
from ckpt.storage.versioned_files import VersionedFile

Shapes = Mapping[str, Shape]

#: The most that each rank adds to a group of stages 1 and 2, in order to align it.
_MOST_PADDING = 16
#: The fields that only say how the tensors are cut, or that the model or the optimizer shows.
_OF_THE_MODEL = {"param_shapes", "frozen_param_shapes", "frozen_param_fragments", "shared_params"}
_OF_THE_OPTIMIZER = {ZERO_2_WEIGHTS, ZERO_3_WEIGHTS, "base_optimizer_state", "optimizer_state_dict"}
_OF_THE_OPTIMIZER |= {"param_slice_mappings", "param_alignment_paddings", "group_paddings"}


def open_zero(manifest: VersionedFile, options: ReadOptions) -> Source:
    return _open(manifest, options, _Zero.model, "")


def open_zero_part(manifest: VersionedFile, options: ReadOptions) -> Source:
    """The optimizer is known by its first file, and the engine by the model's."""
    if ZERO_OPTIMIZER.fullmatch(manifest.location.name):
        return _open(manifest, options, _Zero.optimizer, f"/{OPTIMIZER}")
    return _open(manifest, options, _Zero.engine, f"/{ENGINE}")


@collector_paused()
def _open(
    manifest: VersionedFile, options: ReadOptions, part: Callable[[_Zero], Any], ending: str
) -> Source:
    folder = manifest.location.parent
    with _expecting(folder):
        zero = _Zero(manifest, options)
        nested = part(zero)
    return zero.saved.source(nested, f"{folder}{ending}", "zero")


@contextmanager
def _expecting(folder: object) -> Iterator[None]:
    """The files have matched their checksums, so a field that is amiss is no sign of damage."""
    try:
        yield
    except Error:
        raise
    except (ValueError, TypeError, LookupError, AttributeError) as cause:
        layout = f"a layout that is not known ({type(cause).__name__}: {str(cause)[:200]})"
        raise unjoinable(folder, layout) from None


class _Zero:
    def __init__(self, manifest: VersionedFile, options: ReadOptions) -> None:
        self._folder = folder = manifest.location.parent
        listing = folder.children()
        optimizers, models = members_of(OPTIMIZER, listing), members_of(ENGINE, listing)
        if not models or not optimizers:
            raise DataLossError(f"{folder} lacks DeepSpeed's model file or its optimizer files")
        if models[0] == ZERO_MODELS[0]:  # only frozen parameters need the other ranks' files
            later = (models[0].replace("0", str(rank), 1) for rank in range(1, len(optimizers)))
            models += filter(set(listing).__contains__, later)
        self.saved = SavedRanks(manifest, [folder / name for name in optimizers + models], options)
        self._ranks = [
            each["optimizer_state_dict"] for each in self.saved.values[: len(optimizers)]
        ]
        self._models = self.saved.values[len(optimizers) :]
        self._is_stage_3 = ZERO_3_WEIGHTS in self._ranks[0]
        self._refuse_other_layouts()
        self._refuse_miscount(optimizers)
        self._groups = [_shapes(group) for group in self._models[0]["param_shapes"]]
        self._refuse_two_saves()

    def model(self) -> Any:
        """The module's state dict, with its parameters as the optimizer has them."""
        first, field = self._models[0], ZERO_3_WEIGHTS if self._is_stage_3 else ZERO_2_WEIGHTS
        if any(len(rank[field]) != len(self._groups) for rank in self._ranks):
            raise ValueError("its groups of parameters are not those of its vectors")
        found = self._frozen() if self._is_stage_3 else {}
        for number in range(len(self._groups)):
            found |= self._cut_up(number, [rank[field][number] for rank in self._ranks])
        module = copy(first["module"])
        names = {plain_name(name): name for name in module}
        found = {names.get(plain_name(name), name): tensor for name, tensor in found.items()}
        shared = first.get("shared_params") or {}
        for alias, owner in _ties(module, shared, set(found)):
            found.setdefault(alias, found[owner])
        if self._is_stage_3:
            emptied = {name for name, value in module.items() if is_emptied(value)}
            for name in emptied.difference(found, first.get("buffer_names") or ()):
                if shared.get(name, name) in first["module"]:
                    module[name] = unreadable("ZeRO 3 has stored no values for it")
                else:  # it is tied to a frozen parameter that the job chose to leave out
                    del module[name]
        module.update(found)
        return module

    def optimizer(self) -> dict[str, Any]:
        """The optimizer's state dict under the parameters' names, as `get_state_dict` has it."""
        inner = [self._inner(rank) for rank in self._ranks]
        state: dict[str, dict[str, Any]] = {}
        for number, slots in inner[0]["state"].items():
            for slot, value in slots.items():
                values = [rank["state"][number][slot] for rank in inner]
                for name, own in self._slots(number, slot, value, values).items():
                    state.setdefault(name, {})[slot] = own
        groups = [
            group | {"params": [name for n in group["params"] for name in self._groups[n]]}
            for group in inner[0]["param_groups"]
        ]
        return {"state": state, "param_groups": groups}

    def engine(self) -> dict[str, Any]:
        """All else, such as the scheduler, the client's state, and a module that is not emptied."""
        shown = _OF_THE_MODEL | ({"module"} if self._is_stage_3 else set())
        own = {name: value for name, value in self._models[0].items() if name not in shown}
        rest = {name: v for name, v in self._ranks[0].items() if name not in _OF_THE_OPTIMIZER}
        return own | {"optimizer": rest}

    def _inner(self, rank: dict[str, Any]) -> dict[str, Any]:
        """An elastic checkpoint keeps only a list of states, without the groups' settings."""
        inner = rank["optimizer_state_dict" if self._is_stage_3 else "base_optimizer_state"]
        if isinstance(inner, dict):
            return inner
        groups = [{"params": [number]} for number in range(len(inner))]
        return {"state": dict(enumerate(inner)), "param_groups": groups}

    def _slots(self, group: int, slot: str, first: Any, values: list[Any]) -> Mapping[str, Any]:
        if type(first) is not StoredTensor:
            return dict.fromkeys(self._groups[group], first)
        if slot == "step" or not first.info.shape:
            # Each parameter counts its own steps, so these must not be tied.
            box = whole(first.info.shape)
            return {n: StoredTensor(first.info, pieces=[(box, first)]) for n in self._groups[group]}
        try:
            return self._cut_up(group, values)
        except ValueError:
            why = "it is optimizer state without a value for each of its parameter's"
            return dict.fromkeys(self._groups[group], unreadable(why))

    def _cut_up(self, group: int, vectors: list[Any]) -> dict[str, StoredTensor]:
        """Raises ValueError if the vectors are not as long as the group's parameters need."""
        if self._is_stage_3:
            return _side_by_side(self._groups[group], vectors)
        paddings = self._ranks[0].get("param_alignment_paddings")
        return _end_to_end(self._groups[group], vectors, paddings[group] if paddings else None)

    def _frozen(self) -> dict[str, StoredTensor]:
        shapes = _shapes(self._models[0].get("frozen_param_shapes") or {})
        found: dict[str, StoredTensor] = {}
        if shapes and len(self._models) < len(self._ranks):
            raise self._only_part(len(self._models), len(self._ranks), "*_model_states.pt")
        for name, shape in shapes.items():
            fragments = [model["frozen_param_fragments"][name] for model in self._models]
            found |= _side_by_side({name: shape}, fragments)
        return found

    def _refuse_other_layouts(self) -> None:
        if self._models[0].get("mp_world_size", 1) != 1:
            raise unjoinable(self._folder, "tensor or pipeline parallelism")
        if self._ranks[0].get("ds_zero_partition_groups"):
            raise unjoinable(self._folder, "groups of ranks that each split their own parameters")

    def _refuse_miscount(self, names: list[str]) -> None:
        stated = [rank["partition_count"] for rank in self._ranks]
        counts = {n for each in stated for n in (each if isinstance(each, list) else [each])}
        ranks = [rank_of(name.partition("_mp_rank")[0]) for name in names]
        if len(counts) > 1 or len(ranks) > max(counts) or len(set(ranks)) < len(ranks):
            raise self._of_two_saves(f"{len(ranks)} files state {some(map(str, counts))} ranks")
        if ranks != list(range(min(max(counts), len(ranks) + 1))):
            raise self._only_part(len(ranks), max(counts), "*_optim_states.pt")

    def _refuse_two_saves(self) -> None:
        states = (self._inner(rank)["state"].values() for rank in self._ranks)
        first, *others = ([slots.get("step") for slots in state] for state in states)
        if not all(self.saved.are_same(first, other) for other in others):
            raise self._of_two_saves("their optimizers have taken other counts of steps")
        if len({model.get("global_steps") for model in self._models}) > 1:
            raise self._of_two_saves("they are of other steps")

    def _only_part(self, found: int, count: int, pattern: str) -> DataLossError:
        return DataLossError(
            f"{self._folder} is only a part of a ZeRO checkpoint: it has {found} of the {count} "
            f"files {pattern}. Copy the others too; each machine may have written its own"
        )

    def _of_two_saves(self, cause: str) -> DataLossError:
        return DataLossError(f"the files in {self._folder} come from different saves: {cause}")


def _shapes(listed: Mapping[str, Any]) -> Shapes:
    return {name: described("uint8", shape).shape for name, shape in listed.items()}


def _ties(
    module: Mapping[str, Any], shared: Mapping[str, str], owners: Collection[str]
) -> Iterator[tuple[str, str]]:
    """Each further name of a parameter, with its first.

    `shared` goes by addresses, which empty tensors share, and omits a module that has two names.
    """
    names = {plain_name(name): name for name in module}
    tensors = {name: one for name, one in module.items() if type(one) is StoredTensor}
    for pair in shared.items():
        alias, owner = (names.get(plain_name(name), "") for name in pair)
        if alias in tensors and owner in owners and tensors[alias].info == tensors[owner].info:
            yield alias, owner
    views = defaultdict(list)
    for name, tensor in tensors.items():
        if tensor.storage:
            views[tensor.storage.key, tensor.first, tensor.strides, tensor.info].append(name)
    for alike in views.values():
        if len(owned := [name for name in alike if name in owners]) == 1:
            yield from ((name, owned[0]) for name in alike)


def _lengths(vectors: Sequence[StoredTensor]) -> list[int]:
    for vector in vectors:
        is_flat = len(vector.info.shape) == 1 and (vector.info.size < 2 or vector.strides == (1,))
        if not (is_flat and vector.storage and vector.info.dtype == vectors[0].info.dtype):
            raise ValueError("a rank's part is not a plain vector")
    return [vector.info.size for vector in vectors]


def _side_by_side(shapes: Shapes, vectors: Sequence[StoredTensor]) -> dict[str, StoredTensor]:
    found, at, lengths = {}, 0, set(_lengths(vectors))
    for name, shape in shapes.items():
        size = math.prod(shape)
        share = -(-size // len(vectors))
        starts = range(0, size, share or 1)
        runs = [Run(v, at, min(share, size - n)) for n, v in zip(starts, vectors, strict=False)]
        found[name], at = unflattened(shape, runs, vectors[0]), at + share
    if lengths != {at}:
        raise ValueError(f"its parameters take {at} values of vectors that have {max(lengths)}")
    return found


def _end_to_end(
    shapes: Shapes, vectors: Sequence[StoredTensor], paddings: Sequence[int] | None
) -> dict[str, StoredTensor]:
    found, at, starts = {}, 0, [0, *accumulate(_lengths(vectors))]
    for (name, shape), padding in zip(shapes.items(), paddings or [0] * len(shapes), strict=True):
        runs, stop = [], at + math.prod(shape)
        if stop > starts[-1] or padding < 0:
            raise ValueError(f"its vectors end before {name!r} does")
        while at < stop:
            rank = bisect_right(starts, at) - 1
            runs.append(Run(vectors[rank], at - starts[rank], min(stop, starts[rank + 1]) - at))
            at += runs[-1].length
        found[name], at = unflattened(shape, runs, vectors[0]), stop + padding
    if starts[-1] - at > _MOST_PADDING * len(vectors):
        raise ValueError(f"its parameters take {at} values of vectors that have {starts[-1]}")
    return found
