"""One rank's part in a save: say what it holds, write what it is given, wait for the commit."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np

from ckpt.api.begin import Block, write_part
from ckpt.api.progress import Metered, Progress, reporting
from ckpt.api.save_queue import wait_for
from ckpt.core.dtypes import as_dtype
from ckpt.core.geometry import Box, whole
from ckpt.core.metadata import checked_metadata
from ckpt.core.source import TensorInfo
from ckpt.core.tree import flatten
from ckpt.distributed.assign_writers import Holding, joint_structure, share_out
from ckpt.distributed.dtensor import is_dtensor, local_part
from ckpt.distributed.process_group import Team
from ckpt.errors import InvalidArgumentError
from ckpt.formats.bundle.entries import Header
from ckpt.formats.bundle.parts.coordinator import Coordinator
from ckpt.formats.bundle.parts.part_writer import Part, Ticket
from ckpt.frameworks.in_memory import InMemory
from ckpt.frameworks.values import Value, as_value, info_of
from ckpt.fs.location import Location


class _Orders(NamedTuple):
    """A ticket less its places: each rank goes by its own path, and no credential travels."""

    token: bytes
    num_parts: int
    names: str | int
    number: int
    keys: set[str]


class RankSaving:
    """`recording` gives what the first rank holds around the save, such as a manager's step."""

    def __init__(
        self,
        team: Team,
        locate: Callable[[], Location],
        *,
        overwrite: bool,
        durable: bool,
        metadata: Mapping[str, str] | None,
        progress: Progress,
        recording: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self._team, self._locate, self._recording = team, locate, recording
        self._overwrite, self._durable = overwrite, durable
        self._metadata, self._progress = metadata, progress
        self._values: dict[str, Value] = {}
        self._blocks: dict[str, Block] = {}

    def run(self, state: object) -> None:
        with self._team.held:
            orders = self._team.step(lambda: self._describe(state), self._begin)
            self._team.agree(lambda: self._write(orders), self._commit)

    def _describe(self, state: object) -> tuple[str, Holding]:
        self._prefix = self._locate()
        leaves, tree = flatten(state)
        tensors: dict[str, tuple[TensorInfo, Box | None]] = {}
        for key, leaf in leaves.items():
            info, value, box = _held(key, leaf)
            tensors[key] = TensorInfo(info.dtype, info.shape), box
            if value is not None and box is not None:
                self._values[key], self._blocks[key] = value, Block(key, info.shape, box)
        return self._prefix.name, Holding(tensors, tree.to_json())

    def _begin(self, described: list[tuple[str, Holding]]) -> list[_Orders | None]:
        if other := next((name for name, _ in described if name != self._prefix.name), None):
            raise InvalidArgumentError(
                f"{self._prefix} was not saved: another rank names {other!r}; all give one path"
            )
        holdings = [holding for _, holding in described]
        shares = share_out(holdings, str(self._prefix))
        writers = [rank for rank, keys in enumerate(shares) if keys] or [0]
        header = Header(
            metadata=checked_metadata(self._metadata), structure=joint_structure(holdings)
        )
        wait_for(self._prefix)
        self._team.held.enter_context(self._recording())
        self._coordinator = Coordinator(
            self._prefix, len(writers), header, overwrite=self._overwrite, durable=self._durable
        )
        self._team.held.callback(self._coordinator.abort)
        ticket = self._coordinator.ticket
        names = ticket.names if isinstance(ticket.names, int) else ticket.names.name
        orders: list[_Orders | None] = [None] * len(shares)
        for number, rank in enumerate(writers):
            orders[rank] = _Orders(ticket.token, len(writers), names, number, shares[rank])
        return orders

    def _write(self, orders: _Orders | None) -> Part | None:
        if orders is None:
            return None
        token, num_parts, names, number, keys = orders
        place = names if isinstance(names, int) else self._prefix.parent / names
        ticket = Ticket(self._prefix, token, num_parts, self._durable, place)
        blocks = {key: block for key, block in self._blocks.items() if key in keys}
        source = InMemory({key: self._values[key] for key in blocks})
        total = sum(info.nbytes for info in source.infos().values())
        with reporting(self._progress, "writing", total) as advance:
            return write_part(ticket, number, Metered(source, advance), blocks)

    def _commit(self, parts: list[Part | None]) -> None:
        self._coordinator.commit(filter(None, parts))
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
