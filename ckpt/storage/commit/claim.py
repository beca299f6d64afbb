"""Owning a group of file names on storage that has neither locks nor rename.

Whoever creates the first file of a group owns them all, until that file is deleted or a day old.
Only the owner writes or deletes them, and never after it has let go: a later save may have them.
"""

from __future__ import annotations

import os
import time
from collections.abc import Sequence, Set
from contextlib import suppress

from ckpt.errors import AbortedError, AlreadyExistsError, Error, PathNotFoundError, UnavailableError
from ckpt.fs.contract import Stat, WriteOptions
from ckpt.fs.location import Location
from ckpt.storage.commit.temp_files import LITTER_AGE_SECONDS, is_litter
from ckpt.storage.threads import thread_count
from ckpt.threads import for_each

#: A claim ends an hour before others may sweep its files, to allow for their clocks.
CLAIM_SECONDS = LITTER_AGE_SECONDS - 3600

#: What a first file begins with until its data replaces it.
_MARK = b"claimed by ckpt "

#: A put may have landed in spite of these, since a client's retry conflicts with its first attempt.
_UNSURE = (UnavailableError, AbortedError, AlreadyExistsError)


class Claim:
    """A writer's hold on a group of names. Raises `AlreadyExistsError` if another has them."""

    def __init__(self, files: Sequence[Location]) -> None:
        self.files = files
        self._since = time.time()
        if files:
            _mark(files[0], None)
        self._may_delete = True

    def confirm(self) -> None:
        """Raise if the claim has expired. Call it before a file is committed."""
        if self.files and self._has_expired():
            raise AbortedError(
                f"{self.files[0]}: the save took so long that it lost its names; save again"
            )

    def publish(self, manifest: Location, data: bytes, version: str | None, durable: bool) -> None:
        """Put the manifest that names the files, if the one in place is still `version`.

        If another writer came first, this raises `AlreadyExistsError` or `AbortedError`.
        """
        own = self._first()
        self.confirm()
        if self.files and own is None:
            raise AbortedError(f"{self.files[0]} was deleted during the save; save again")
        self._may_delete = False  # until there is proof that the files are not live
        try:
            manifest.write_bytes(data, WriteOptions(None, durable, version is None, version))
        except Error as error:
            now = manifest.find()
            may_yet_land = isinstance(error, _UNSURE) and (now.version if now else None) == version
            if not _begins_with(manifest, data):
                # If it landed and was replaced since, the names may be another save's by now.
                self._may_delete = not may_yet_land and self._first() == own
                raise

    def release(self) -> None:
        """Delete the files, unless a manifest may name them. Never raises."""
        may_delete, self._may_delete = self._may_delete, False
        if may_delete and not self._has_expired():
            with suppress(Error):
                delete_group(self.files)

    def _first(self) -> Stat | None:
        return self.files[0].find() if self.files else None

    def _has_expired(self) -> bool:
        return time.time() - self._since > CLAIM_SECONDS


class ReplacedGroup:
    """Files of a manifest that is about to be replaced. Make it before the swap.

    After the swap other writers may sweep an old group and claim its names again, so the first
    file is looked at while it is sure to be the old manifest's.
    """

    def __init__(self, first: Location | None, files: Sequence[Location]) -> None:
        self._first, self._files = first, files
        self._seen = first.find() if first and first in files else None

    def delete(self, kept: Set[Location]) -> None:
        files = [file for file in self._files if file not in kept]
        seen = self._seen
        too_young_to_sweep = seen and not 0 < seen.mtime_ns / 1e9 < time.time() - CLAIM_SECONDS
        if too_young_to_sweep or self._first not in files:
            delete_group(files)
        else:
            _take_and_delete(files, seen)


def delete_group(files: Sequence[Location]) -> None:
    """The first file is the claim on the others, so it goes after they have."""
    delete_all(files[1:])
    delete_all(files[:1])


def delete_all(files: Sequence[Location]) -> None:
    """Delete files: side by side on an object store, where each is a request."""
    if files:
        threads = 1 if files[0].fs.capabilities.atomic_rename else thread_count(files[0])
        for_each(lambda file: file.delete(missing_ok=True), files, threads)


def sweep_group(first: Location, present: Sequence[Location]) -> None:
    """Delete a group that no manifest names, if its files' age shows that its owner is dead."""
    seen = first.find()
    if all(map(is_litter, present)) and (first in present or not seen):
        _take_and_delete([first, *(file for file in present if file != first)], seen)


def _take_and_delete(files: Sequence[Location], seen: Stat | None) -> None:
    """Of the writers that find an old group, only the one that replaces its first file goes on."""
    _mark(files[0], seen)
    delete_group(files)


def _mark(first: Location, seen: Stat | None) -> None:
    """Take a first file by writing a mark to it. Marks differ, as a version may be a hash."""
    conditions = WriteOptions(None, False, seen is None, seen.version if seen else None)
    mark = _MARK + os.urandom(8).hex().encode()
    try:
        first.write_bytes(mark, conditions)
    except _UNSURE:
        if not _begins_with(first, mark):
            raise


def is_mark(file: Location) -> bool:
    return _begins_with(file, _MARK)


def _begins_with(file: Location, data: bytes) -> bool:
    with suppress(PathNotFoundError, AbortedError), file.open() as opened:
        return opened.read(0, len(data)) == data
    return False
