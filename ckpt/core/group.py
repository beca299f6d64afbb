"""`Group`: processes that take each step together, or all raise."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, TypeVar

from ckpt.errors import AbortedError, Error, UnavailableError

_Result = TypeVar("_Result")
_Answer = TypeVar("_Answer")


class _Failure(NamedTuple):
    """An error as it travels. The exception itself might not pickle."""

    kind: type[Error]
    message: str


class Group:
    """This process alone. A group of several sets its numbers, and has its own two collectives."""

    rank, size = 0, 1
    #: Whether the call named no group, and so knows nothing of any other process of its job.
    alone = True
    #: For messages: this process's number in the whole job, of which the group may be a part.
    global_rank = 0
    #: False once a collective has failed, after which another might hang.
    connected = True

    def __init__(self) -> None:
        #: What a failure must undo before the other ranks hear of it, as a launcher then kills all.
        self.held = ExitStack()

    def gather(self, value: Any) -> list[Any]:
        """On the first rank, every rank's value in order."""
        return [value]

    def scatter(self, values: list[Any] | None) -> Any:
        """This rank's item of the list that the first rank gives."""
        assert values is not None
        return values[0]

    def behind(self, wait_for_saves: Callable[[], object]) -> Group:
        """The same ranks for one background save, whose messages mix with no others.

        Every rank must ask at the same point of its program. A group whose connections end with
        its job calls `wait_for_saves` before they do.
        """
        return Group()

    def step(
        self, work: Callable[[], _Result], decide: Callable[[list[_Result]], Sequence[_Answer]]
    ) -> _Answer:
        """Every rank works. From their results, the first decides on an answer for each."""
        try:
            return decide([work()])[0] if self.size == 1 else self._step(work, decide)
        except BaseException as error:
            self._unwind(error)
            raise

    def agree(
        self, work: Callable[[], _Result], decide: Callable[[list[_Result]], _Answer]
    ) -> _Answer:
        """A `step` with one answer for all."""
        return self.step(work, lambda results: [decide(results)] * self.size)

    def together(self, work: Callable[[], _Result]) -> _Result:
        """This rank's own result, once every rank has done the work."""
        own: list[_Result] = []
        self.agree(lambda: own.append(work()), lambda _: None)
        return own.pop()

    def _step(
        self, work: Callable[[], _Result], decide: Callable[[list[_Result]], Sequence[_Answer]]
    ) -> _Answer:
        own: BaseException | None = None
        result: bytes | _Failure
        try:
            result = pickle.dumps(work())
        except BaseException as error:
            own, result = error, self._describe(error)

        results = self.gather(result)
        answers: list[Any] | None = None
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
        received = self.scatter(answers)

        if own:
            raise own
        if isinstance(received, _Failure):
            raise received.kind(received.message)
        answer: _Answer = pickle.loads(received)
        return answer

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        """Around a collective. PyTorch and JAX both raise RuntimeError if it fails."""
        try:
            yield
        except RuntimeError as error:
            self.connected = False
            raise UnavailableError(
                f"a rank died or did not call in time, so the checkpoint was given up: {error}"
            ) from error

    def _unwind(self, error: BaseException) -> None:
        self.held.__exit__(type(error), error, error.__traceback__)

    def _describe(self, error: BaseException) -> _Failure:
        if isinstance(error, Error):
            kind = next(each for each in type(error).__mro__ if each.__module__ == Error.__module__)
            return _Failure(kind, f"on rank {self.global_rank}: {error}")
        return _Failure(AbortedError, f"rank {self.global_rank} failed with {error!r}")
