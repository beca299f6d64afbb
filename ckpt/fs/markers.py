"""A marker is a file whose lock shows that its writer is alive, so that no clean-up takes it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, suppress

from ckpt.errors import AlreadyExistsError, Error, PathNotFoundError, UnimplementedError
from ckpt.fs.contract import WriteOptions
from ckpt.fs.location import Location
from ckpt.fs.temp_names import lock_name

_EMPTY = WriteOptions(durable=False, exclusive=True, scratch=True)


def hold_marker(make: Callable[[], Location], held: ExitStack, *, wait: bool = True) -> bool:
    """Lock the marker that `make` gives, until `held` closes. False if the storage has no locks.

    A clean-up may delete the marker before it is locked. Then `make` is called again.
    """
    while True:
        marker = make()
        with ExitStack() as attempt:
            try:
                attempt.enter_context(marker.lock(wait=wait))
            except UnimplementedError:
                return False
            except PathNotFoundError:
                continue
            if marker.exists():
                held.enter_context(attempt.pop_all())
                return True


def hold_name(place: Location, held: ExitStack, *, wait: bool = True) -> bool:
    """Lock a name, which need not be a file's, until `held` closes. False if there are no locks."""
    if not place.fs.capabilities.atomic_rename:  # a commit by claim takes no lock
        return False
    marker = place.parent / lock_name(place.name)

    def make() -> Location:
        with suppress(AlreadyExistsError):
            marker.write_bytes(b"", _EMPTY)
        return marker

    def remove() -> None:
        with suppress(Error):  # left to a sweep
            marker.delete()

    locked = hold_marker(make, held, wait=wait)
    held.callback(remove)  # while it is still locked
    return locked
