"""A request that runs on an asynchronous client's own thread, while its caller waits on another.

`asyncio.run_coroutine_threadsafe` gives a future whose lock both threads take. Ctrl-C can leave
that lock held, and a signal handler can run while it is. Either stops the client's thread, and with
it every request of the process. Here the threads share no such lock, and only the client's thread
touches the coroutine.
"""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from typing import Any, Generic, TypeVar

from ckpt.errors import UnavailableError
from ckpt.threads import Latch

T = TypeVar("T")


class Request(Generic[T]):
    #: The request's task. The client's thread sets it before it starts any later request.
    task: asyncio.Task[T]

    def __init__(self, coroutine: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop) -> None:
        self._coroutine, self._loop = coroutine, loop
        self.ended = Latch()
        try:
            loop.call_soon_threadsafe(self._begin)
        except BaseException:  # Ctrl-C, before or after the client's thread got it
            self.cancel()
            raise

    def result(self) -> T:
        self.ended.wait()
        if self.task.cancelled():
            raise UnavailableError("the request was cancelled")
        return self.task.result()

    def cancel(self) -> None:
        if not self.ended.is_set:
            self._loop.call_soon_threadsafe(self._cancel)

    def _begin(self) -> None:
        self.task = self._loop.create_task(self._coroutine)
        self.task.add_done_callback(self._end)

    def _cancel(self) -> None:
        if hasattr(self, "task"):
            self.task.cancel()
        else:
            self._coroutine.close()

    def _end(self, task: asyncio.Task[T]) -> None:
        if not task.cancelled():
            task.exception()  # or asyncio would log an error that no caller asked for
        self.ended.set()
