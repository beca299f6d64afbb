"""Writes that run behind the caller: one after another for each path, and all before exit."""

from __future__ import annotations

import atexit
import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from ckpt.fs.location import Location

#: Must not raise.
Job = Callable[[], None]


class _Queues:
    """A thread for each path with work to do. An executor would keep its threads for ever."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed = threading.Condition()
        self._jobs: dict[str, deque[Job]] = {}
        self._workers: dict[str, threading.Thread] = {}
        self._exit_waits = False
        self._exiting = False

    def submit(self, target: Location, job: Job) -> None:
        with self._changed:
            self._make_exit_wait()
            if target.url in self._jobs:
                self._jobs[target.url].append(job)
                return
            if not self._exiting:
                worker = threading.Thread(target=self._drain, args=[target.url], name="ckpt-save")
                worker.start()  # it waits for the lock
                self._jobs[target.url], self._workers[target.url] = deque([job]), worker
                return
        job()

    def wait_for(self, target: Location) -> None:
        """Wait for the jobs on this path. Their own callbacks cannot, and so do not."""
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
        # Python stops its thread pools, which writers and cloud clients need, before it joins
        # threads or runs `atexit`. Only a hook of the pools' kind, added after theirs, runs sooner.
        if not self._exit_waits:
            self._exit_waits = self._exiting = True
            with suppress(RuntimeError):  # exit has begun
                import concurrent.futures.thread  # noqa: F401

                getattr(threading, "_register_atexit", atexit.register)(self._finish)
                self._exiting = False

    def _finish(self) -> None:
        with self._changed:
            self._exiting = True
            self._changed.wait_for(lambda: not self._jobs)


_QUEUES = _Queues()
submit, wait_for = _QUEUES.submit, _QUEUES.wait_for

if hasattr(os, "register_at_fork"):  # a child has none of the threads, so none of their work
    os.register_at_fork(after_in_child=_QUEUES.reset)
