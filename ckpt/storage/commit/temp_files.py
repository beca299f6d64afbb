"""Files written under temporary names to be renamed later, and sweeping up after dead writers."""

from __future__ import annotations

import itertools
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack, suppress

from ckpt.errors import Error, PathNotFoundError, UnimplementedError
from ckpt.fs.contract import WriteOptions
from ckpt.fs.location import Location
from ckpt.fs.markers import hold_marker
from ckpt.fs.temp_names import marker_of, staged_name, temporary_name

#: Where no lock can tell a dead writer from a live one, its files are litter after this long.
LITTER_AGE_SECONDS = 24 * 3600


class Staging:
    """Hands out temporary names in a folder. One locked marker shields them all from `sweep`."""

    def __init__(self, folder: Location) -> None:
        self._held = ExitStack()
        self._files: list[Location] = []
        self._numbers = itertools.count()
        try:
            hold_marker(lambda: self._new_marker(folder), self._held)
        except BaseException:
            self.close()
            raise

    def _new_marker(self, folder: Location) -> Location:
        self.marker = folder / temporary_name()
        self._files = [self.marker]
        self.marker.write_bytes(b"", WriteOptions(durable=False, scratch=True))
        return self.marker

    def new_file(self) -> Location:
        self._files.append(staged_file(self.marker, next(self._numbers)))
        return self._files[-1]

    def forget(self, file: Location) -> None:
        """Spare `close` the attempt to delete a file that is known to be gone."""
        self._files.remove(file)

    def close(self) -> None:
        """Delete whatever was not renamed away. What cannot be deleted is left to a sweep."""
        with self._held:
            while self._files:  # the marker goes last
                with suppress(Error):
                    self._files.pop().delete()


def staged_file(marker: Location, number: int) -> Location:
    """The name that a `Staging` hands out as its `number`th, counted from 0."""
    return marker.parent / staged_name(marker.name, number)


def sweep(folder: Location, names: Iterable[str] | None = None) -> None:
    """Delete the temporary files of dead writers in `folder`, whose listing may be passed in."""
    groups = defaultdict(list)
    for name in folder.children() if names is None else names:
        if marker := marker_of(name):
            groups[marker].append(folder / name)
    for marker, files in groups.items():
        with suppress(Error), ExitStack() as held:
            try:
                held.enter_context((folder / marker).lock(wait=False))
            except PathNotFoundError:  # by now its name may be another writer's lock
                files = [file for file in files if file.name != marker]
            except UnimplementedError:
                if not all(map(is_litter, files)):
                    continue
            for file in sorted(files, key=lambda file: file.name, reverse=True):
                file.delete(missing_ok=True)


def is_litter(file: Location) -> bool:
    """Whether the file is too old to be a live writer's. One of unknown age never is."""
    modified = file.stat().mtime_ns / 1e9
    return 0 < modified < time.time() - LITTER_AGE_SECONDS
