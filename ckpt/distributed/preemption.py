"""`Preemption`: a signal to any one process makes all of them stop at the same step."""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from importlib import import_module

import numpy as np

from ckpt.errors import FailedPreconditionError, InvalidArgumentError
from ckpt.saving.background import PreemptedSince

#: Gives, for each of a few numbers, the largest that any process has.
_Largest = Callable[[list[int]], list[int]]


class Preemption:
    """Turns signals into a question that the training loop asks between steps.

        with ckpt.Preemption() as preemption:
            for step in range(start, end):
                train()
                if preemption.requested(step):
                    manager.save(step, state)
                    break

    After the signal, a manager's save abandons the one in flight instead of waiting for it.

    Under torch.distributed or jax.distributed, every process enters it and asks at the same steps.
    They then compare notes on every `every`th step, which makes each wait for the slowest.
    """

    def __init__(self, signals: Iterable[int] = (signal.SIGTERM,), *, every: int = 1) -> None:
        if not isinstance(every, int) or every < 1:
            raise InvalidArgumentError(f"every must be a whole number from 1, not {every!r}")
        self._signals, self._every = tuple(signals), every
        self._signalled = self._agreed = False
        self._held: ExitStack | None = None
        self._largest: _Largest | None = None

    def __enter__(self) -> Preemption:
        if threading.current_thread() is not threading.main_thread():
            raise FailedPreconditionError(
                "only the main thread gets signals; enter Preemption there"
            )
        with ExitStack() as held:
            held.callback(PreemptedSince.end)
            for number in self._signals:
                before = signal.signal(number, self._note)
                held.callback(signal.signal, number, signal.SIG_DFL if before is None else before)
            self._largest = _over_torch(held) or _over_jax()
            self._held = held.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        held, self._held = self._held, None
        if held:
            held.close()

    def requested(self, step: int) -> bool:
        """Whether to save this step and stop. All processes get the same answer."""
        if self._held is None:
            raise FailedPreconditionError("signals are noted only inside `with Preemption()`")
        if self._largest is None:
            return self._signalled
        if not self._agreed and int(step) % self._every == 0:
            signalled, last, first = self._largest([self._signalled, int(step), -int(step)])
            if last != -first:
                raise InvalidArgumentError(
                    f"the processes ask at steps from {-first} to {last}; all must ask at the same"
                )
            if signalled:
                self._agreed = True
                PreemptedSince.begin()
        return self._agreed

    def _note(self, number: int, frame: object) -> None:
        self._signalled = True
        if self._largest is None:  # several processes must all change course at one step
            PreemptedSince.begin()


def _over_torch(held: ExitStack) -> _Largest | None:
    """On the CPU and in a group of its own, so that it stays out of the job's own collectives."""
    torch, dist = sys.modules.get("torch"), sys.modules.get("torch.distributed")
    if not (torch and dist and dist.is_available() and dist.is_initialized()):
        return None
    group = dist.new_group(backend="gloo")
    held.callback(lambda: dist.is_initialized() and dist.destroy_process_group(group))

    def largest(numbers: list[int]) -> list[int]:
        tensor = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group)
        return list(tensor.tolist())

    return largest


def _over_jax() -> _Largest | None:
    jax = sys.modules.get("jax")
    if not (jax and jax.distributed.is_initialized()):
        return None
    gather = import_module("jax.experimental.multihost_utils").process_allgather
    return lambda numbers: list(gather(np.array(numbers, np.int32)).max(axis=0).tolist())
