"""Writes that run behind the caller: one after another for each path, and all before exit."""

from __future__ import annotations

import atexit
import os
import threading
from collections import deque
from collections.abc import Callable

from ckpt.fs.location import Location

#: A queued write, which must not raise.
_Write = Callable[[], None]


def _call_before_pools_stop(hook: Callable[[], None]) -> bool:
    """Have `hook` called as the process exits. False if the exit has already begun.

    Writers and cloud clients need thread pools, which Python stops before it joins threads or runs
    `atexit`. Nothing public runs sooner, so this uses the private list of hooks that stops them.
    """
    try:
        # The last hook to be added runs first, so the pools must have added theirs.
        import concurrent.futures.thread  # noqa: F401

        getattr(threading, "_register_atexit", atexit.register)(hook)
    except RuntimeError:
        return False
    return True


class _Queues:
    """A thread for each path with work to do. An executor would keep its threads for ever."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed = threading.Condition()
        self._jobs: dict[str, deque[_Write]] = {}
        self._workers: dict[str, threading.Thread] = {}
        self._exit_waits = False
        self._exiting = False

    def submit(self, target: Location, job: _Write) -> None:
        """Run `job` after the earlier ones for `target`. During exit, this thread may run it."""
        with self._changed:
            self._make_exit_wait()
            if target.url in self._jobs:
                self._jobs[target.url].append(job)
                return
            if not self._exiting:
                worker = threading.Thread(target=self._drain, args=[target.url], name="ckpt-save")
                worker.start()  # it needs the lock, so it starts after the next line
                self._jobs[target.url], self._workers[target.url] = deque([job]), worker
                return
        job()

    def wait_for(self, target: Location) -> None:
        """Wait for the jobs on this path, unless the caller is one of them."""
        with self._changed:
            if self._workers.get(target.url) is not threading.current_thread():
                self._changed.wait_for(lambda: target.url not in self._jobs)

    def _drain(self, url: str) -> None:
        while True:
            with self._changed:
                if not self._jobs[url]:
                    del self._jobs[url], self._workers[url]
                    self._changed.notify_all()
                    return
                job = self._jobs[url].popleft()
            job()

    def _make_exit_wait(self) -> None:
        if not self._exit_waits:
            self._exit_waits = True
            self._exiting = not _call_before_pools_stop(self._finish)

    def _finish(self) -> None:
        with self._changed:
            self._exiting = True
            self._changed.wait_for(lambda: not self._jobs)


_QUEUES = _Queues()
submit, wait_for = _QUEUES.submit, _QUEUES.wait_for

if hasattr(os, "register_at_fork"):  # a child has none of the threads, so none of their work
    os.register_at_fork(after_in_child=_QUEUES.reset)
