"""The system calls that differ between platforms and mounts."""

from __future__ import annotations

import errno
import functools
import os
import stat
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from ckpt.errors import PermissionDeniedError, UnimplementedError
from ckpt.fs.contract import Stat

try:
    import fcntl as fcntl
except ImportError:  # Windows
    fcntl = None  # type: ignore[assignment]

UNSUPPORTED = {errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL}
MOST_PER_CALL = 1 << 30  # macOS refuses transfers of 2 GiB
#: Windows neither replaces nor deletes a file that anyone has open.
OPEN_FILES_STAY = os.name == "nt"
_PATIENCE_SECONDS = 5.0


def describe(result: os.stat_result) -> Stat:
    version = f"{result.st_ino}:{result.st_mtime_ns}:{result.st_size}"
    return Stat(result.st_size, stat.S_ISDIR(result.st_mode), result.st_mtime_ns, version)


def fsync(descriptor: int) -> None:
    # On macOS, `fsync` leaves the bytes in the drive's cache, to be written in any order.
    if full := getattr(fcntl, "F_FULLFSYNC", None):
        try:
            fcntl.fcntl(descriptor, full)
            return
        except OSError as error:
            if error.errno not in UNSUPPORTED | {errno.ENOTTY}:
                raise
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise


def drop_cached(path: str) -> None:
    """Make the next reads of a file reach the disk, where the system allows it."""
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError), open(path, "rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def reserve(descriptor: int, size: int) -> None:
    """Set space aside, where the filesystem itself can."""
    if sys.platform == "linux" and (code := _fallocate()(descriptor, size)):
        if code not in UNSUPPORTED | {errno.EINTR}:
            raise OSError(code, os.strerror(code))


@functools.cache
def _fallocate() -> Callable[[int, int], int]:
    """The C library's `fallocate`, as a function that gives an error's number or 0.

    `os.posix_fallocate` will not do: on a mount without the call, glibc writes to every block.
    """
    import ctypes

    libc = ctypes.CDLL(None, use_errno=True)
    call = getattr(libc, "fallocate64", None) or libc.fallocate  # musl has only the second
    call.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]
    return lambda descriptor, size: ctypes.get_errno() if call(descriptor, 0, 0, size) else 0


def replace(source: str, target: str) -> None:
    try:
        _when_closed(lambda: os.replace(source, target), target)
    except OSError as error:
        if error.errno not in UNSUPPORTED - {errno.EINVAL}:
            raise
        raise UnimplementedError(
            f"this mount cannot rename files ({error.strerror}), which a safe write needs; "
            "if it stands for a bucket, use the bucket's URL"
        ) from error


def unlink(path: str) -> None:
    _when_closed(lambda: os.unlink(path), path)


def _when_closed(change: Callable[[], None], path: str) -> None:
    """Retry `change` where an open file blocks it, so that readers can finish their read."""
    if not OPEN_FILES_STAY:
        return change()
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with suppress(PermissionError):
            return change()
        time.sleep(0.01)
    raise PermissionDeniedError(f"{path} is read-only, or a program has it open or mapped")


def copy_permissions(source: str, target: str) -> None:
    old = os.stat(source)
    if hasattr(os, "chown"):
        with suppress(OSError):  # only a group's members may give a file to it
            os.chown(target, -1, old.st_gid)
            os.chown(target, old.st_uid, -1)  # and only root to another user
    with suppress(OSError):  # some mounts have no permissions
        os.chmod(target, old.st_mode & 0o777)
