"""The processes of a jax.distributed job as a `Group`."""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import jax

from ckpt.core.group import Group
from ckpt.frameworks.jax import is_job_of_many

_PATIENCE_MS = 30 * 60_000  # as torch.distributed's
#: Every process counts its collectives, and all make them in one order.
_COLLECTIVES = itertools.count()


def _job() -> Any:
    """The job's state, with its key-value store: the one private name of JAX's that ckpt uses.

    JAX's public collectives run on the devices, and compile a program for each size of message.
    """
    from jax._src.distributed import global_state

    return global_state


class JaxGroup(Group):
    """Without jax.distributed, this process is a group of one."""

    alone = False

    def __init__(self, channel: str = "ckpt", numbers: Iterator[int] = _COLLECTIVES) -> None:
        super().__init__()
        self._channel, self._numbers = channel, numbers
        if is_job_of_many():
            self.rank = self.global_rank = jax.process_index()
            self.size = jax.process_count()

    def gather(self, value: Any) -> list[Any]:
        name = self._next_name()
        if self.rank:
            self._put(f"{name}/{self.rank}", value)
            return []
        return [value, *(self._take(f"{name}/{rank}") for rank in range(1, self.size))]

    def scatter(self, values: list[Any] | None) -> Any:
        name = self._next_name()
        if values is None:
            return self._take(f"{name}/{self.rank}")
        for rank, value in enumerate(values[1:], 1):
            self._put(f"{name}/{rank}", value)
        return values[0]

    def behind(self, wait_for_saves: Callable[[], object]) -> Group:
        """JAX's `shutdown` would cut the save off from the store, so it is made to wait."""
        if self.size > 1 and "shutdown" not in vars(job := _job()):
            shutdown = job.shutdown
            job.shutdown = lambda: (wait_for_saves(), shutdown())
        return JaxGroup(self._next_name(), itertools.count())

    def _next_name(self) -> str:
        return f"{self._channel}/{next(self._numbers)}"

    def _put(self, key: str, value: Any) -> None:
        with self._reaching():
            _job().client.key_value_set_bytes(key, pickle.dumps(value))

    def _take(self, key: str) -> Any:
        with self._reaching():
            data = _job().client.blocking_key_value_get_bytes(key, _PATIENCE_MS)
            _job().client.key_value_delete(key)
        return pickle.loads(data)
