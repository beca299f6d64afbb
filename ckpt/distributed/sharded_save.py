"""One rank's part in a save: say what it holds, write what it is given, wait for the commit."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from ckpt.api.begin import PlacelessPlan, Slice, begin_at, write_part
from ckpt.api.destination import Destination
from ckpt.api.progress import Metered, Progress, reporting
from ckpt.core.geometry import Box
from ckpt.core.group import Group
from ckpt.core.metadata import checked_metadata
from ckpt.core.source import TensorInfo
from ckpt.core.tree.value import Tree
from ckpt.distributed.assign_writers import Holding, joint_tree, share_out
from ckpt.errors import InvalidArgumentError
from ckpt.formats.bundle.parts.part_writer import Part
from ckpt.frameworks.in_memory import InMemory
from ckpt.frameworks.state import flatten_state
from ckpt.frameworks.tensor import Value
from ckpt.frameworks.values import local_values


class _Orders(NamedTuple):
    """What one rank is to write."""

    plan: PlacelessPlan
    number: int
    slices: set[tuple[str, Box]]


class RankSaving:
    """A save by all the ranks of a group.

    Each rank calls `locate` within the save, so that a refusal on one is raised on all. The first
    rank enters `recording()` before the save and leaves it after the commit: a manager's `writing`.
    """

    def __init__(
        self,
        group: Group,
        locate: Callable[[], Destination],
        *,
        metadata: Mapping[str, str] | None,
        progress: Progress,
        recording: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self._group, self._locate, self._recording = group, locate, recording
        self._metadata, self._progress = metadata, progress
        self._local: list[tuple[Slice, Value]] = []

    def run(self, state: object) -> None:
        with self._group.held:
            orders = self._group.step(lambda: self._describe(state), self._begin)
            self._group.agree(lambda: self._write(orders), self._commit)

    def _describe(self, state: object) -> tuple[str, Holding]:
        self._target = self._locate()
        leaves, tree = flatten_state(state)
        tensors: dict[str, tuple[TensorInfo, list[Box]]] = {}
        for key, leaf in leaves.items():
            info, values = local_values(key, leaf)
            tensors[key] = info, list(values)
            self._local += [(Slice(key, info.shape, box), value) for box, value in values.items()]
        # As JSON, which the first rank compares far sooner than it could unpickle every tree.
        return self._target.location.name, Holding(tensors, Tree.from_json(tree.to_json()))

    def _begin(self, described: list[tuple[str, Holding]]) -> list[_Orders | None]:
        prefix = self._target.location
        if other := next((name for name, _ in described if name != prefix.name), None):
            raise InvalidArgumentError(
                f"{prefix} was not saved: another rank names {other!r}; all give one path"
            )
        holdings = [holding for _, holding in described]
        shares = share_out(holdings, str(prefix))
        writers = [rank for rank, share in enumerate(shares) if share] or [0]
        notes = checked_metadata(self._metadata)
        structure = joint_tree(holdings, str(prefix)).to_json()
        held = self._group.held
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
        slices, values = {}, {}
        for each, value in self._local:
            if (each.key, each.box) in orders.slices:
                name = f"{each.key} {each.box}"
                slices[name], values[name] = each, value
        source = InMemory(values)
        total = sum(info.nbytes for info in source.infos().values())
        with reporting(self._progress, "writing", total) as advance:
            return write_part(plan, orders.number, Metered(source, advance), slices)

    def _commit(self, parts: list[Part | None]) -> None:
        self._plan.commit(filter(None, parts))
        self._group.held.close()  # now, so that every rank hears if recording the step fails
