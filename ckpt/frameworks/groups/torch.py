"""A process group of torch.distributed as a `Group`, with connections of its own on the CPU.

The job's own collectives are no place to wait for storage, since NCCL's timeout ends the process.
"""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from ckpt.core.group import Group
from ckpt.errors import InvalidArgumentError

_Result = TypeVar("_Result")
_Answer = TypeVar("_Answer")

#: How long a rank that has joined a call may read or write. One that dies is noticed without this.
_STORAGE_PATIENCE = timedelta(hours=4)
#: The timeouts of a job that has set none: NCCL's, and that of the other backends.
_DEFAULT_TIMEOUTS = timedelta(minutes=10), timedelta(minutes=30)
#: The tags of the calls that block, and of no message at all. Each background save has a later one.
_BLOCKING, _UNUSED = 0, 1


class TorchGroup(Group):
    """Without an initialized process group, this process is a group of one."""

    alone = False

    def __init__(self, group: Any) -> None:
        super().__init__()
        self._group, self._tag = group, _BLOCKING
        #: Whether all ranks are known to have made the call.
        self._has_met = False
        self._known_link: _Link | None = None
        if dist.is_available() and dist.is_initialized():
            self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
            if self.rank < 0:
                raise InvalidArgumentError("this rank is not in `group`; call only on its members")
            self.global_rank = dist.get_rank()

    def gather(self, value: Any) -> list[Any]:
        if self.rank:
            self._send(value, 0)
            return []
        return [value, *map(self._receive, range(1, self.size))]

    def scatter(self, values: list[Any] | None) -> Any:
        if values is None:
            return self._receive(0)
        for rank, value in enumerate(values[1:], 1):
            self._send(value, rank)
        return values[0]

    def behind(self, wait_for_saves: Callable[[], object]) -> Group:
        twin = TorchGroup(self._group)
        if self.size > 1:
            twin._tag, twin._has_met = next(twin._link().tags), True
        return twin

    def _step(
        self, work: Callable[[], _Result], decide: Callable[[list[_Result]], Sequence[_Answer]]
    ) -> _Answer:
        """The ranks first meet with no work to do, so that one that never calls is soon missed."""
        if not self._has_met:
            super()._step(lambda: None, lambda nones: nones)
            self._has_met = True
        return super()._step(work, decide)

    def _link(self) -> _Link:
        if self._known_link is None:
            if (group := self._group or dist.group.WORLD) not in _LINKS:
                with self._reaching():
                    _LINKS[group] = _Link(group)
            self._known_link = _LINKS[group]
        return self._known_link

    def _send(self, value: Any, rank: int) -> None:
        data, send = pickle.dumps(value), self._link().gloo.send
        for message in bytearray(len(data).to_bytes(8, "little")), bytearray(data):
            self._transfer(send, message, rank)

    def _receive(self, rank: int) -> Any:
        receive = self._link().gloo.recv
        self._transfer(receive, size := bytearray(8), rank)
        self._transfer(receive, data := bytearray(int.from_bytes(size, "little")), rank)
        return pickle.loads(data)

    def _transfer(self, call: Callable[..., Any], message: bytearray, rank: int) -> None:
        link, timeout = self._link(), self._patience()
        with self._reaching():
            try:
                call([torch.frombuffer(message, dtype=torch.uint8)], rank, self._tag).wait(timeout)
            except RuntimeError:
                link.hang_up()
                raise

    def _patience(self) -> timedelta:
        """A background save that nobody waits for goes by the job's timeout, if that was set."""
        timeout = self._link().timeout
        if not self._has_met or (self._tag != _BLOCKING and timeout not in _DEFAULT_TIMEOUTS):
            return timeout
        return max(timeout, _STORAGE_PATIENCE)


class _Link:
    """A gloo group that torch.distributed does not know of. The store's name is private.

    `new_group` needs a call from the ranks outside `group` too, and `destroy_process_group` would
    end such a group under a save in flight.
    """

    def __init__(self, group: Any) -> None:
        store = dist.PrefixStore("ckpt", dist.distributed_c10d._get_process_group_store(group))
        self.timeout, self.tags = timeout_of(group), itertools.count(_UNUSED + 1)
        self.gloo: Any = dist.ProcessGroupGloo(store, group.rank(), group.size(), self.timeout)

    def hang_up(self) -> None:
        """Stop the other ranks from waiting for this one. Only a timeout makes gloo disconnect."""
        nothing = [torch.empty(1, device="cpu")]
        for rank in set(range(self.gloo.size())) - {self.gloo.rank()}:
            with suppress(RuntimeError):
                self.gloo.recv(nothing, rank, _UNUSED).wait(timedelta(milliseconds=1))


_LINKS: WeakKeyDictionary[Any, _Link] = WeakKeyDictionary()


def timeout_of(group: Any) -> timedelta:
    """How long the job lets a group's collectives wait. PyTorch has no public way to ask."""
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    timeout: timedelta = getattr(options, "_timeout", dist.default_pg_timeout)  # MPI has none
    return timeout
