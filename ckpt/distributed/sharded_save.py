"""One rank's part in a save: say what it holds, write what it is given, wait for the commit."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import NamedTuple

from ckpt.api.base import sharing
from ckpt.api.begin import PlacelessPlan, Slice, begin_at, write_part
from ckpt.api.destination import Destination
from ckpt.api.progress import Metered, Progress, reporting
from ckpt.core.geometry import Box
from ckpt.core.group import Group
from ckpt.core.metadata import checked_metadata
from ckpt.core.source import TensorInfo
from ckpt.core.tree.value import Tree
from ckpt.distributed.assign_writers import Holding, joint_tree, share_out
from ckpt.distributed.sharing import (
    Boxes,
    Comparison,
    Findings,
    Heir,
    compare,
    joint_ties,
    left_to_write,
    local_ties,
)
from ckpt.errors import InvalidArgumentError
from ckpt.formats.bundle.incremental.inheritance import Inheritance, NotShared
from ckpt.formats.bundle.parts.part_writer import Part
from ckpt.frameworks.in_memory import InMemory
from ckpt.frameworks.state import flatten_state
from ckpt.frameworks.tensor import Value
from ckpt.frameworks.values import local_values
from ckpt.storage.options import Incremental


class _Orders(NamedTuple):
    """What one rank is to write."""

    plan: PlacelessPlan
    number: int
    slices: Boxes
    #: The pieces of those that the base supplies.
    inherited: Boxes


class RankSaving:
    """A save by all the ranks of a group.

    Each rank calls `locate` within the save, so that a refusal on one is raised on all. The first
    rank enters `recording()` before the save and leaves it after the commit: a manager's `writing`.
    Within that it enters `saving()`, if there is one, for a destination that names a base.
    """

    def __init__(
        self,
        group: Group,
        locate: Callable[[], Destination],
        *,
        metadata: Mapping[str, str] | None,
        progress: Progress,
        recording: Callable[[], AbstractContextManager[object]] = nullcontext,
        saving: Callable[[], AbstractContextManager[Destination]] | None = None,
    ) -> None:
        self._group, self._locate, self._recording = group, locate, recording
        self._metadata, self._progress, self._saving = metadata, progress, saving
        self._local: list[tuple[Slice, Value]] = []

    def run(self, state: object) -> None:
        with self._group.held:
            word = self._group.step(lambda: self._describe(state), self._begin)
            if isinstance(word, Comparison):
                orders = self._group.step(partial(self._compare, word), self._begin_sharing)
            else:
                orders = word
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
        holding = Holding(tensors, Tree.from_json(tree.to_json()), local_ties(self._local))
        return self._target.location.name, holding

    def _begin(self, described: list[tuple[str, Holding]]) -> Sequence[_Orders | Comparison | None]:
        prefix = self._target.location
        if other := next((name for name, _ in described if name != prefix.name), None):
            raise InvalidArgumentError(
                f"{prefix} was not saved: another rank names {other!r}; all give one path"
            )
        holdings = [holding for _, holding in described]
        self._ties = joint_ties(holdings)
        self._shares = share_out(holdings, str(prefix), self._ties)
        self._notes = checked_metadata(self._metadata)
        self._structure = joint_tree(holdings, str(prefix)).to_json()
        held = self._group.held
        held.enter_context(self._recording())
        if self._saving:
            self._target = held.enter_context(self._saving())
        if heir := Heir.of(self._target, held):
            self._heir = heir
            return list(map(heir.orders, self._shares))
        return self._begin_in_full()

    def _compare(self, orders: Comparison) -> Findings:
        return compare(orders, *self._share(orders.slices), self._incremental_target())

    def _begin_sharing(self, findings: list[Findings]) -> list[_Orders | None]:
        inheritance, inherited = self._heir.choose(findings)
        writers = [rank for rank, own in enumerate(findings) if own.pieces > len(inherited[rank])]
        with suppress(NotShared):
            return self._begin_parts(writers, inheritance, inherited)
        return self._begin_in_full()

    def _begin_in_full(self) -> list[_Orders | None]:
        writers = [rank for rank, share in enumerate(self._shares) if share]
        return self._begin_parts(writers, None, [set() for _ in self._shares])

    def _begin_parts(
        self, writers: list[int], inheritance: Inheritance | None, inherited: list[Boxes]
    ) -> list[_Orders | None]:
        writers = writers or [0]
        plan = begin_at(
            self._target, len(writers), self._notes, self._structure, self._ties, inheritance
        )
        self._plan = self._group.held.enter_context(plan)
        orders: list[_Orders | None] = [None] * len(self._shares)
        for number, rank in enumerate(writers):
            orders[rank] = _Orders(
                PlacelessPlan.of(plan), number, self._shares[rank], inherited[rank]
            )
        return orders

    def _write(self, orders: _Orders | None) -> Part | None:
        if orders is None:
            return None
        target = self._incremental_target() if orders.plan.summing.hashes else self._target
        source, slices = self._share(orders.slices)
        forms = left_to_write(source, slices, orders.inherited, target)
        total = sum(form.nbytes for form in forms.values())
        with reporting(self._progress, "writing", total) as advance:
            metered = Metered(source, advance)
            return write_part(orders.plan.at(target), orders.number, metered, slices, forms)

    def _incremental_target(self) -> Destination:
        """Only the first rank need know that a save is incremental."""
        return sharing(self._target, self._target.options.incremental or Incremental())

    def _share(self, wanted: Boxes) -> tuple[InMemory, dict[str, Slice]]:
        slices, values = {}, {}
        for each, value in self._local:
            if (each.key, each.box) in wanted:
                name = f"{each.key} {each.box}"
                slices[name], values[name] = each, value
        return InMemory(values), slices

    def _commit(self, parts: list[Part | None]) -> None:
        self._plan.commit(filter(None, parts))
        self._group.held.close()  # now, so that every rank hears if recording the step fails
