"""A marker is a file whose lock shows that its writer is alive, so that no clean-up takes it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack

from ckpt.errors import PathNotFoundError, UnimplementedError
from ckpt.fs.location import Location


def hold_marker(make: Callable[[], Location], held: ExitStack) -> bool:
    """Lock the marker that `make` gives, until `held` closes. False if the storage has no locks.

    A clean-up may delete the marker before it is locked. Then `make` is called again.
    """
    while True:
        marker = make()
        with ExitStack() as attempt:
            try:
                attempt.enter_context(marker.lock())
            except UnimplementedError:
                return False
            except PathNotFoundError:
                continue
            if marker.exists():
                held.enter_context(attempt.pop_all())
                return True
