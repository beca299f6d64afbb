"""The errors ckpt raises: TensorFlow's status codes, each also the builtin one would catch."""

from typing import Any

__all__ = [
    "AbortedError",
    "AlreadyExistsError",
    "DataLossError",
    "Error",
    "FailedPreconditionError",
    "InvalidArgumentError",
    "KeyNotFoundError",
    "NotFoundError",
    "OutOfRangeError",
    "PathNotFoundError",
    "PermissionDeniedError",
    "ResourceExhaustedError",
    "UnavailableError",
    "UnimplementedError",
]


class Error(Exception):
    """Base of every error that ckpt raises."""

    #: From `ckpt.fs.delete_tree`: how many files and how many folders remain.
    left: tuple[int, int] | None = None
    #: From a restore: the arrays and tensors that may have been changed before it failed.
    overwritten: tuple[str, ...] = ()

    def __str__(self) -> str:
        # KeyError would quote the message, and OSError would prefix it with an errno.
        return Exception.__str__(self)


class NotFoundError(Error, LookupError):
    """Something that was asked for does not exist."""


class PathNotFoundError(NotFoundError, FileNotFoundError):
    """There is no such file, folder or checkpoint."""

    # Not LookupError's, which refuses this class when Dask's tblib unpickles it.
    def __new__(cls, *arguments: object) -> "PathNotFoundError":
        return FileNotFoundError.__new__(cls, *arguments)


class KeyNotFoundError(NotFoundError, KeyError):
    """The checkpoint has no such tensor."""


class AlreadyExistsError(Error, FileExistsError):
    """The name is taken, and replacing it was not asked for."""


class FailedPreconditionError(Error, OSError, RuntimeError):
    """The thing is in the wrong state or of the wrong kind, such as a folder in place of a file."""


class InvalidArgumentError(Error, ValueError, TypeError):
    """The request is wrong whatever the state of the storage."""

    #: From a restore into a tree that does not fit: the `RestoreReport`.
    report: Any = None


class OutOfRangeError(Error, IndexError):
    """An index or an offset lies past the end."""

    #: From `ckpt.fs.RandomAccessFile.read`: those of the bytes asked for that exist.
    data: bytes = b""


class DataLossError(Error, OSError, ValueError):
    """Stored data is damaged, cut short or missing a part."""

    #: A text that is equal in all the errors of one fault, such as a missing shard. Else None.
    _shared_cause: str | None = None
    #: True of a fault that costs no tensor, such as bytes after the last.
    _loses_nothing = False


class UnimplementedError(Error, NotImplementedError):
    """The format or the filesystem cannot do this."""


class ResourceExhaustedError(Error, OSError):
    """Disk space, a quota, memory or one of ckpt's own limits ran out."""


class PermissionDeniedError(Error, PermissionError):
    """The storage refused access."""


class UnavailableError(Error, ConnectionError):
    """The storage failed or could not be reached. Trying again may work."""


class AbortedError(Error, RuntimeError):
    """Another writer got in the way. Starting again from the top may work."""
