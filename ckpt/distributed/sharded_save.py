"""One rank's part in a save: say what it holds, write what it is given, wait for the commit."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np

from ckpt.api.begin import PlacelessPlan, Slice, begin_at, write_part
from ckpt.api.destination import Destination
from ckpt.api.progress import Metered, Progress, reporting
from ckpt.core.dtypes import as_dtype
from ckpt.core.geometry import Box, whole
from ckpt.core.metadata import checked_metadata
from ckpt.core.source import TensorInfo
from ckpt.core.tree import flatten
from ckpt.distributed.assign_writers import Holding, joint_structure, share_out
from ckpt.distributed.dtensor import is_dtensor, local_part
from ckpt.distributed.process_group import Team
from ckpt.errors import InvalidArgumentError
from ckpt.formats.bundle.parts.part_writer import Part
from ckpt.frameworks.in_memory import InMemory
from ckpt.frameworks.values import Value, as_value, info_of


class _Orders(NamedTuple):
    """What one rank is to write."""

    plan: PlacelessPlan
    number: int
    keys: set[str]


class RankSaving:
    """A save by all the ranks of a team.

    Each rank calls `locate` within the save, so that a refusal on one is raised on all. The first
    rank enters `recording()` before the save and leaves it after the commit: a manager's `writing`.
    """

    def __init__(
        self,
        team: Team,
        locate: Callable[[], Destination],
        *,
        metadata: Mapping[str, str] | None,
        progress: Progress,
        recording: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self._team, self._locate, self._recording = team, locate, recording
        self._metadata, self._progress = metadata, progress
        self._values: dict[str, Value] = {}
        self._slices: dict[str, Slice] = {}

    def run(self, state: object) -> None:
        with self._team.held:
            orders = self._team.step(lambda: self._describe(state), self._begin)
            self._team.agree(lambda: self._write(orders), self._commit)

    def _describe(self, state: object) -> tuple[str, Holding]:
        self._target = self._locate()
        leaves, tree = flatten(state)
        tensors: dict[str, tuple[TensorInfo, Box | None]] = {}
        for key, leaf in leaves.items():
            info, value, box = _held(key, leaf)
            tensors[key] = TensorInfo(info.dtype, info.shape), box
            if value is not None and box is not None:
                self._values[key], self._slices[key] = value, Slice(key, info.shape, box)
        return self._target.location.name, Holding(tensors, tree.to_json())

    def _begin(self, described: list[tuple[str, Holding]]) -> list[_Orders | None]:
        prefix = self._target.location
        if other := next((name for name, _ in described if name != prefix.name), None):
            raise InvalidArgumentError(
                f"{prefix} was not saved: another rank names {other!r}; all give one path"
            )
        holdings = [holding for _, holding in described]
        shares = share_out(holdings, str(prefix))
        writers = [rank for rank, keys in enumerate(shares) if keys] or [0]
        notes, structure = checked_metadata(self._metadata), joint_structure(holdings)
        held = self._team.held
        held.enter_context(self._recording())
        self._plan = held.enter_context(begin_at(self._target, len(writers), notes, structure))
        orders: list[_Orders | None] = [None] * len(shares)
        for number, rank in enumerate(writers):
            orders[rank] = _Orders(PlacelessPlan.of(self._plan), number, shares[rank])
        return orders

    def _write(self, orders: _Orders | None) -> Part | None:
        if orders is None:
            return None
        plan = orders.plan.at(self._target)
        slices = {key: each for key, each in self._slices.items() if key in orders.keys}
        source = InMemory({key: self._values[key] for key in slices})
        total = sum(info.nbytes for info in source.infos().values())
        with reporting(self._progress, "writing", total) as advance:
            return write_part(plan, orders.number, Metered(source, advance), slices)

    def _commit(self, parts: list[Part | None]) -> None:
        self._plan.commit(filter(None, parts))
        self._team.held.close()  # now, so that every rank hears if recording the step fails


def _held(key: str, leaf: object) -> tuple[TensorInfo, Value | None, Box | None]:
    """The whole tensor's description, and what this rank has of it."""
    if not is_dtensor(leaf):
        value = as_value(key, leaf)
        return info_of(value), value, whole(info_of(value).shape)
    try:
        info = TensorInfo(as_dtype(leaf.dtype), tuple(leaf.shape))  # type: ignore[attr-defined]
        part = local_part(leaf)
    except TypeError as error:
        raise InvalidArgumentError(f"cannot save {key!r}: {error}") from None
    if not info.size:
        return info, np.empty(info.shape, info.dtype.dtype), whole(info.shape)
    return (info, None, None) if part is None else (info, as_value(key, part[0]), part[1])
