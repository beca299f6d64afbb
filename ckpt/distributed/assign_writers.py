"""Deciding which rank writes what, from what each one holds."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ckpt.core.geometry import Box, whole
from ckpt.core.source import TensorInfo
from ckpt.core.tiling import cover_fault
from ckpt.core.tree import Tree
from ckpt.errors import InvalidArgumentError


class Holding(NamedTuple):
    """What one rank has of the state."""

    #: Each tensor's full dtype and shape, with the box that is here, if any.
    tensors: dict[str, tuple[TensorInfo, Box | None]]
    structure: str | None


def share_out(holdings: Sequence[Holding], where: str) -> list[set[str]]:
    """The keys for each rank to write. A box that several hold goes to the one with least to do."""
    infos: dict[str, tuple[TensorInfo, int]] = {}
    holders: dict[str, dict[Box, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, holding in enumerate(holdings):
        for key, (info, box) in holding.tensors.items():
            first, first_rank = infos.setdefault(key, (info, rank))
            if info != first:
                raise InvalidArgumentError(
                    f"{where} was not saved: {key!r} is {first.dtype} {first.shape} on rank "
                    f"{first_rank}, but {info.dtype} {info.shape} on rank {rank}. Give what "
                    "differs between ranks a name for each, or make it a DTensor"
                )
            if box is not None and (all(box.shape) or not info.size):
                holders[key][box].append(rank)

    jobs = []
    for key, (info, _) in infos.items():
        if fault := cover_fault(list(holders[key]), whole(info.shape)):
            raise InvalidArgumentError(
                f"{where} was not saved: {key!r} of shape {info.shape}: {fault}. Every rank of its "
                "mesh must be in `group`, and shard it in the same way"
            )
        for box, ranks in holders[key].items():
            jobs.append((math.prod(box.shape) * (info.dtype.itemsize or 1), key, ranks))

    shares, loads = [set[str]() for _ in holdings], [0] * len(holdings)
    # What only one rank can write comes first, and the rest evens the loads out.
    for size, key, ranks in sorted(jobs, key=lambda job: (len(job[2]) > 1, -job[0])):
        rank = min(ranks, key=loads.__getitem__)
        shares[rank].add(key)
        loads[rank] += size
    return shares


def joint_structure(holdings: Sequence[Holding]) -> str | None:
    """The nesting of all ranks' trees in one, as the stages of a pipeline have other keys each."""
    if len({holding.structure for holding in holdings}) == 1:
        return holdings[0].structure
    joint = Tree()
    for holding in holdings:
        joint = joint.merge(Tree.from_json(holding.structure).listing(holding.tensors), "the state")
    return joint.to_json()
