"""A process group of torch.distributed as a `Group`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from ckpt.core.group import Group
from ckpt.errors import InvalidArgumentError, UnavailableError


class TorchGroup(Group):
    """Without an initialized process group, this process is a group of one."""

    def __init__(self, group: Any) -> None:
        super().__init__()
        self._group = group
        if dist.is_available() and dist.is_initialized():
            self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
            if self.rank < 0:
                raise InvalidArgumentError("this rank is not in `group`; call only on its members")
            self.global_rank = dist.get_rank()
            self._leader = dist.get_process_group_ranks(group or dist.group.WORLD)[0]

    def gather(self, value: Any) -> list[Any]:
        values = [None] * self.size
        self._collective(dist.gather_object, value, None if self.rank else values)
        return values

    def scatter(self, values: list[Any] | None) -> Any:
        received = [None]
        self._collective(dist.scatter_object_list, received, values)
        return received[0]

    def _collective(self, call: Callable[..., object], *lists: object) -> None:
        try:
            call(*lists, self._leader, self._group)
        except RuntimeError as error:
            self.connected = False
            raise UnavailableError(
                f"a rank died or did not call in time, so the checkpoint was given up: {error}"
            ) from error
