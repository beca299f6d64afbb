"""Locks by `flock`, taken so that they hold on NFS and SMB too.

NFS passes a lock to the server only for a regular file that is open for writing, and SMB refuses
to read or write a locked file through another descriptor. So ckpt locks only empty files. A
folder's lock is such a file inside it, which also leaves the folder itself to the user's `flock`.

filelock and its kin do not fit. Sweeps need to try a lock without creating its file, and a mount
without locks must be reported, not given a lock file that would outlive a killed holder.
"""

from __future__ import annotations

import errno
import io
import logging
import os
import stat
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from time import monotonic, sleep

from ckpt.errors import AbortedError, FailedPreconditionError, UnimplementedError
from ckpt.fs.backends.local import system
from ckpt.fs.temp_names import FOLDER_LOCK
from ckpt.signals import HeldSignals

_NO_LOCKS = system.UNSUPPORTED | {errno.ENOLCK, errno.EBADF}
_LONG_WAIT_SECONDS = 10.0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.001, 0.02


def lock(path: str, *, wait: bool) -> ExitStack:
    """Lock a file or a folder, by polling: a blocked call could not warn of a long wait."""
    if system.fcntl is None:
        raise UnimplementedError("this system has no locks")
    take = _take_folder if stat.S_ISDIR(os.stat(path).st_mode) else _take_file
    started, patience, pause = monotonic(), _LONG_WAIT_SECONDS, _SHORTEST_PAUSE
    while True:
        try:
            return take(path)
        except _Replaced:
            continue
        except _Busy as busy:
            if not wait:
                raise AbortedError("another writer holds the lock") from None
            if busy.by_this_thread:
                raise FailedPreconditionError(
                    "this thread holds the lock already, and would wait for itself; a signal "
                    "handler should set a flag, and leave the saving to the training loop"
                ) from None
            if (waited := monotonic() - started) > patience:
                patience *= 4
                logging.getLogger("ckpt").warning(
                    "waiting for another writer to unlock %s (%d s so far)", busy.path, waited
                )
        sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)


class _Busy(Exception):
    def __init__(self, path: str, by_this_thread: bool) -> None:
        self.path, self.by_this_thread = path, by_this_thread


class _Replaced(Exception):
    """The file's last holder deleted it, so its lock no longer counts."""


def _take_file(path: str) -> ExitStack:
    with ExitStack() as held:
        held.enter_context(_LockFile.open(path)).take()
        return held.pop_all()


def _take_folder(folder: str) -> ExitStack:
    """A folder's lock is held briefly, so signals wait: a handler that saves finds it free."""
    path = os.path.join(folder, FOLDER_LOCK)
    with ExitStack() as held:
        held.enter_context(HeldSignals())
        file = held.enter_context(_LockFile.open(path, os.O_CREAT))
        with suppress(OSError):  # for others who may write to the folder
            os.fchmod(file.fileno(), 0o666)
        try:
            file.take()
        except UnimplementedError:
            file.delete()
            raise
        held.callback(file.delete)  # while it is still locked
        return held.pop_all()


class _LockFile(io.FileIO):
    """An open lock file. Closing or dropping the file frees the lock."""

    #: Which file the thread has locked, or is about to.
    _claim: tuple[int, int, int] | None = None

    @classmethod
    def open(cls, path: str, flags: int = 0) -> _LockFile:
        def opener(path: str, _: int) -> int:
            try:
                return os.open(path, os.O_RDWR | flags | (os.O_NOFOLLOW if flags else 0), 0o666)
            except PermissionError as refusal:
                try:
                    return os.open(path, os.O_RDONLY)  # another user's file; enough on a local disk
                except FileNotFoundError:
                    raise refusal from None

        while True:
            forks = _OPEN.forks
            _OPEN.add(file := cls(path, opener=opener))
            if not _OPEN.forked_since(forks):
                return file
            file.close()  # a child may have a copy that it does not know to close

    def take(self) -> None:
        found = os.fstat(self.fileno())
        claim = threading.get_ident(), found.st_dev, found.st_ino
        by_this_thread = any(file._claim == claim for file in _OPEN)
        self._claim = claim
        try:
            self._flock()
            # Opening makes NFS ask its server, where `stat` may answer from a cache.
            with io.FileIO(self.name, opener=os.open) as named:
                is_current = os.path.samestat(found, os.fstat(named.fileno()))
        except BlockingIOError:
            raise _Busy(str(self.name), by_this_thread) from None
        except OSError as error:
            if error.errno in _NO_LOCKS:
                raise UnimplementedError(f"cannot lock: {error.strerror}") from error
            if error.errno not in (errno.ENOENT, errno.ESTALE):
                raise
            is_current = False
        if not is_current:
            raise _Replaced

    def _flock(self) -> None:
        try:
            system.fcntl.flock(self.fileno(), system.fcntl.LOCK_EX | system.fcntl.LOCK_NB)
        except PermissionError as error:
            if error.errno != errno.EACCES:
                raise
            raise BlockingIOError from None  # SMB's word for a lock that another machine holds

    def delete(self) -> None:
        if not self.closed:  # a forked child has closed its copy already
            with suppress(OSError):  # left to the next holder
                os.unlink(self.name)

    def __exit__(self, *exception: object) -> None:
        if not self.closed:
            with suppress(OSError):  # a newly forked child may still have its copy
                system.fcntl.flock(self.fileno(), system.fcntl.LOCK_UN)
        self.close()

    def __del__(self) -> None:
        self.close()


class _OpenFiles:
    """The open lock files. A forked child closes them, or would hold its parent's locks."""

    def __init__(self) -> None:
        self._files: set[weakref.ref[_LockFile]] = set()
        #: The threads that are forking now, and how many forks have ended.
        self._forking: set[int] = set()
        self.forks = 0
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=lambda: self._forking.add(threading.get_ident()),
                after_in_parent=self._end_fork,
                after_in_child=self._close_all,
            )

    def add(self, file: _LockFile) -> None:
        self._files.add(weakref.ref(file, self._files.discard))

    def __iter__(self) -> Iterator[_LockFile]:
        files = (reference() for reference in self._files.copy())  # other threads add files
        return (file for file in files if file and not file.closed)

    def forked_since(self, forks: int) -> bool:
        return bool(self._forking - {threading.get_ident()}) or self.forks != forks

    def _end_fork(self) -> None:
        self.forks += 1
        self._forking.discard(threading.get_ident())

    def _close_all(self) -> None:
        self._forking.clear()
        for file in self:
            file.close()


_OPEN = _OpenFiles()
