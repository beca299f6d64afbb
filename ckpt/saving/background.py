"""A save that runs behind its caller, and the slot that lets one such save be in flight.

The ranks of a group agree on whether to save, and copy their values, within the call. All the rest
runs in the background over `Group.behind`, so that it never mixes with the loop's own collectives.
"""

from __future__ import annotations

import logging
import math
import os
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Literal, get_args

from ckpt.core.group import Group
from ckpt.core.source import Source
from ckpt.errors import AbortedError, Error, FailedPreconditionError, InvalidArgumentError
from ckpt.fs.abandoning import abandoned_by, stop_if_abandoned
from ckpt.fs.location import Location
from ckpt.saving import exit_status
from ckpt.saving.capture import Buffer, capture
from ckpt.saving.save import Save
from ckpt.saving.save_queue import wait_for_all
from ckpt.signals import HeldSignals
from ckpt.threads import Latch

IfBusy = Literal["wait", "skip", "replace"]

_GLANCE_SECONDS = 0.005


class PreemptedSince:
    """Once the process is told to stop, a save replaces the one in flight without waiting."""

    #: The saves that began before this time are stale.
    stale_before = -math.inf

    @classmethod
    def begin(cls) -> None:
        cls.stale_before = math.inf

    @classmethod
    def end(cls) -> None:
        cls.stale_before = min(cls.stale_before, time.monotonic())


class BackgroundSave(Future[str]):
    """A save's future. It lets go of `write`, and so of the values, before it tells of the end."""

    def __init__(
        self, target: Location, write: Callable[[], str], group: Group | None = None
    ) -> None:
        super().__init__()
        self._group = group or Group()
        #: Whether other processes wait for `write`, which is then called whatever happens.
        self._is_joint = self._group.size > 1
        self._target, self._held = target, [write]
        self._abandoned = threading.Event()
        self._began, self._process = time.monotonic(), os.getpid()
        self._thread: threading.Thread | None = None
        #: Whether the outcome has reached a caller.
        self.heard = False
        #: What went wrong, once the save has failed.
        self.complaint = ""
        self._ended = ended = Latch()
        self.add_done_callback(lambda _: ended.set())

    @property
    def in_flight(self) -> bool:
        """Whether this process's save is queued or running, and has not been abandoned."""
        return self._process == os.getpid() and not self.is_abandoned and not self.done()

    @property
    def is_abandoned(self) -> bool:
        return self._abandoned.is_set()

    @property
    def is_stale(self) -> bool:
        return self._began < PreemptedSince.stale_before

    @property
    def is_unheard(self) -> bool:
        """Whether the save has failed, and no caller has been told."""
        return bool(self.complaint) and not self.heard

    def abandon(self) -> None:
        """Make the save fail soon, unless it is committing. Its buffer may be reused at once."""
        if self.in_flight:
            self._abandoned.set()

    def cancel(self) -> bool:
        return not self._is_joint and super().cancel()

    def join(self, *, until_stale: bool) -> None:
        """Wait until the save ends, unless this is the thread that runs it."""
        while self.in_flight and self._thread is not threading.current_thread():
            if until_stale and self.is_stale:
                return
            time.sleep(_GLANCE_SECONDS)  # a signal's handler could not wake a wait on a lock

    def run(self) -> None:
        if not self.set_running_or_notify_cancel():
            self._held.clear()
            return
        self._thread = threading.current_thread()
        try:
            with abandoned_by(self._abandoned):
                if not self._is_joint:
                    stop_if_abandoned()
                path = self._held.pop()()
        except BaseException as error:
            self._held.clear()
            traceback.clear_frames(error.__traceback__)
            if self._is_abandoned_by_any_rank():
                self.heard = True
                self.set_exception(AbortedError(f"{self._target} gave way to a later save"))
                return
            self.complaint = f"background save to {self._target} failed: {error}"
            logging.getLogger("ckpt").error("%s", self.complaint)
            exit_status.note(self)
            self.set_exception(error)
        else:
            self.set_result(path)

    def _is_abandoned_by_any_rank(self) -> bool:
        """A rank may fail on another's abandoning, before it reaches the call that abandons."""
        with suppress(Error):
            if self._group.connected and self._group.agree(self._abandoned.is_set, any):
                self._abandoned.set()
        return self.is_abandoned

    def result(self, timeout: float | None = None) -> str:
        self.exception(timeout)
        with HeldSignals():
            return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if self._is_a_parents:
            raise FailedPreconditionError(
                f"the save to {self._target} began before a fork; only the parent can wait for it"
            )
        self._ended.wait(timeout)
        with HeldSignals():  # Ctrl-C could leave the future's lock held, and the save stuck on it
            error = super().exception(0)
        self.heard = True
        return error

    def done(self) -> bool:
        with HeldSignals():
            return not self._is_a_parents and super().done()

    @property
    def _is_a_parents(self) -> bool:
        return self._process != os.getpid() and not self._ended.is_set

    def outcome(self) -> str:
        """`result`, for ckpt's own use: the caller has still not heard the outcome."""
        return super().result()


class SaveSlot:
    """Holds one save in flight and one buffer for its values, so that copies never pile up."""

    def __init__(self) -> None:
        self.last: BackgroundSave | None = None
        #: Earlier saves that failed while the process was pre-empted, and have yet to be raised.
        self._failed: list[BackgroundSave] = []
        #: The buffer, with the save that used it last. A list, so that only one thread can take it.
        self._spare: list[tuple[Buffer, BackgroundSave | None]] = []

    def __reduce__(self) -> tuple[type[SaveSlot], tuple[()]]:
        return SaveSlot, ()  # saves stay with their process

    def skips(self, if_busy: IfBusy) -> bool:
        if if_busy not in get_args(IfBusy):
            raise InvalidArgumentError(
                f"if_busy must be 'wait', 'skip' or 'replace', not {if_busy!r}"
            )
        last = self.last
        return if_busy == "skip" and last is not None and last.in_flight and not last.is_stale

    def make_way(self, if_busy: IfBusy, spare_last: bool = False) -> None:
        """Wait for the last save or abandon it. If it failed unheard of, raise its error."""
        if (last := self.last) is None:
            return
        if spare_last or if_busy != "replace":
            last.join(until_stale=not spare_last)
        if if_busy == "replace" or last.is_stale:
            last.abandon()
        if not last.is_stale:  # an old failure must not stop what may be the last save
            self.raise_unheard()
        elif last.is_unheard:
            self._failed.append(last)

    def start(
        self, group: Group, prepare: Callable[[], Save], if_busy: IfBusy
    ) -> BackgroundSave | None:
        """Capture a save's values and queue its write. If any rank skips it or fails, all do."""
        behind, prepared = group.behind(wait_for_all), list[Save]()

        def skip_or_prepare() -> bool:
            if not self.skips(if_busy):
                prepared.append(prepare())
            return not prepared

        # A bad call is refused in this round, before it can cost the save in flight.
        if group.agree(skip_or_prepare, any):
            return None
        save = prepared.pop()
        buffer = group.together(partial(self._capture, save, if_busy, save.spares_last(group)))
        saving = BackgroundSave(save.target.location, partial(save.write, behind), behind)
        with HeldSignals():  # or the save could be in flight for ever
            save.submit(saving.run)
            self.last, self._spare = saving, [(buffer, saving)]
        return saving

    def raise_unheard(self) -> None:
        ended, self._failed = self._failed, []
        if (last := self.last) and last.done():
            self.last = None
            ended.append(last)
        if failed := [each for each in ended if each.is_unheard and each.exception()]:
            failed[-1].result()

    def reserve(self, source: Source) -> None:
        """Get a buffer ready for a save of such a source, unless there is one."""
        if not self._spare and not (self.last and self.last.in_flight):
            (buffer := Buffer()).prepare(source)
            self._spare = [(buffer, None)]

    def release(self) -> None:
        """Give the buffer's memory back, once no save needs it."""
        spare, self._spare = self._spare, []
        for buffer, _ in spare:
            buffer.stop_preparing()

    def _capture(self, save: Save, if_busy: IfBusy, spare_last: bool) -> Buffer:
        self.make_way(if_busy, spare_last)
        save.make_way()
        capture(save.source, buffer := self._free_buffer())
        return buffer

    def _free_buffer(self) -> Buffer:
        with suppress(IndexError):
            buffer, user = self._spare.pop()
            if not (user and user.in_flight):
                return buffer
        return Buffer()
