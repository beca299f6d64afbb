"""The ranks of a process group, taking each step together or all raising."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from ckpt.errors import AbortedError, Error, InvalidArgumentError, UnavailableError

_Result = TypeVar("_Result")
_Answer = TypeVar("_Answer")


class _Failure(NamedTuple):
    """An error as it travels. The exception itself might not pickle."""

    kind: type[Error]
    message: str


class Team:
    """Without an initialized process group, this process is a team of one."""

    def __init__(self, group: Any) -> None:
        self._group, self.rank, self.size, self._leader = group, 0, 1, 0
        if dist.is_available() and dist.is_initialized():
            self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
            if self.rank < 0:
                raise InvalidArgumentError("this rank is not in `group`; call only on its members")
            self._leader = dist.get_process_group_ranks(group or dist.group.WORLD)[0]
        #: Unwound after a failure before the others hear of it, as a launcher then kills all.
        self.held = ExitStack()
        #: False once a collective has failed, after which another might hang.
        self.connected = True

    def step(
        self, work: Callable[[], _Result], decide: Callable[[list[_Result]], Sequence[_Answer]]
    ) -> _Answer:
        """Every rank works. From their results, the first decides on an answer for each."""
        try:
            return self._step(work, decide)
        except BaseException as error:
            self._unwind(error)
            raise

    def agree(
        self, work: Callable[[], _Result], decide: Callable[[list[_Result]], _Answer]
    ) -> _Answer:
        """A `step` with one answer for all."""
        return self.step(work, lambda results: [decide(results)] * self.size)

    def _step(
        self, work: Callable[[], _Result], decide: Callable[[list[_Result]], Sequence[_Answer]]
    ) -> _Answer:
        if self.size == 1:
            return decide([work()])[0]
        own: BaseException | None = None
        result: bytes | _Failure
        try:
            result = pickle.dumps(work())
        except BaseException as error:
            own, result = error, self._describe(error)

        results: list[Any] = [None] * self.size
        answers: list[Any] | None = None
        self._collective(dist.gather_object, result, None if self.rank else results)
        if not self.rank:
            failure = next((each for each in results if isinstance(each, _Failure)), None)
            try:
                if not failure:
                    answers = list(map(pickle.dumps, decide(list(map(pickle.loads, results)))))
            except BaseException as error:
                own, failure = error, self._describe(error)
            if failure:
                answers = [failure] * self.size
                self._unwind(own or failure.kind(failure.message))
        received: list[Any] = [None]
        self._collective(dist.scatter_object_list, received, answers)

        if own:
            raise own
        if isinstance(received[0], _Failure):
            raise received[0].kind(received[0].message)
        answer: _Answer = pickle.loads(received[0])
        return answer

    def _unwind(self, error: BaseException) -> None:
        self.held.__exit__(type(error), error, error.__traceback__)

    def _describe(self, error: BaseException) -> _Failure:
        rank = dist.get_rank()
        if isinstance(error, Error):
            kind = next(each for each in type(error).__mro__ if each.__module__ == Error.__module__)
            return _Failure(kind, f"on rank {rank}: {error}")
        return _Failure(AbortedError, f"rank {rank} failed with {error!r}")

    def _collective(self, call: Callable[..., object], *lists: object) -> None:
        try:
            call(*lists, self._leader, self._group)
        except RuntimeError as error:
            self.connected = False
            raise UnavailableError(
                f"a rank died or did not call in time, so the checkpoint was given up: {error}"
            ) from error
