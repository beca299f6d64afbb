"""Holding signals back for a moment, so that no handler finds a change half made.

Python runs a handler between any two steps of the main thread. Blocking the signal does not stop
that, since another thread would receive it, so the handlers are swapped instead.
"""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from types import FrameType

#: What people and schedulers send to stop a job. Asking after every signal would be slow.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
#: What `signal` wraps. The wrappers look each handler up in an enum, which would take longer than
#: the update of a small variable.
_plain = import_module("_signal")


class HeldSignals:
    """A `with` block whose signals, Ctrl-C among them, are handled at its end. It must not wait."""

    def __init__(self) -> None:
        self._handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
        self._arrived: dict[int, FrameType | None] = {}
        #: The id of the process that holds the signals back. A forked child holds none.
        self._holder: int | None = None

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if callable(handler := _plain.getsignal(number)):
                    self._handlers[number] = handler
                    _plain.signal(number, self._receive)
            self._holder = os.getpid()

    def __exit__(self, *exception: object) -> None:
        try:
            for number, handler in self._handlers.items():
                _plain.signal(number, handler)
        finally:
            self._holder = None
            if self._arrived:
                self._deliver()

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self._holder == os.getpid():
            self._arrived[number] = frame
        else:  # pass the signal on, in case one cut the swapping of handlers short
            self._handlers[number](number, frame)

    def _deliver(self) -> None:
        with ExitStack() as handlers:  # each runs, even if one before it raises
            while self._arrived:
                number, frame = self._arrived.popitem()
                handlers.callback(self._handlers[number], number, frame)
