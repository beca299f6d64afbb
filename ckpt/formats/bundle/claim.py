"""Owning a group of file names on storage that has neither locks nor rename.

Whoever creates the first file of a group owns them all, until that file is deleted or a day old.
Only an owner writes or deletes, since the names may be a later save's as soon as it lets go.
"""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from contextlib import suppress

from ckpt.errors import AbortedError, AlreadyExistsError, Error, PathNotFoundError, UnavailableError
from ckpt.formats.bundle.file_names import delete_group
from ckpt.fs.contract import Stat, WriteOptions
from ckpt.fs.location import Location
from ckpt.storage.temp_files import LITTER_AGE_SECONDS, is_litter

#: An hour short of the age at which others may sweep the files, to allow for their clocks.
CLAIM_SECONDS = LITTER_AGE_SECONDS - 3600

#: What a first file begins with until its data replaces it.
_MARK = b"claimed by ckpt "

#: A put may land in spite of these: a client that retries makes a conflict of its first attempt.
_UNSURE = (UnavailableError, AbortedError, AlreadyExistsError)


class Claim:
    """Raises `AlreadyExistsError` if the names are another's."""

    def __init__(self, files: Sequence[Location]) -> None:
        self.files = files
        self._since = time.time()
        _mark(files[0], None)
        self._may_delete = True

    def confirm(self) -> None:
        """Call before a file is committed."""
        if self._has_expired():
            raise AbortedError(
                f"{self.files[0]}: the save took so long that it lost its names; save again"
            )

    def publish(
        self,
        index: Location,
        data: bytes,
        *,
        version: str | None,
        replaced: Sequence[Location],
        durable: bool,
    ) -> None:
        """Put the index that names the files, if it is still `version`, and delete the old group.

        If another writer came first, this raises `AlreadyExistsError` or `AbortedError`.
        """
        old = replaced[0].find() if replaced else None
        own = self.files[0].find()
        self.confirm()
        if own is None:
            raise AbortedError(f"{self.files[0]} was deleted during the save; save again")
        self._may_delete = False  # until there is proof that the files are not live
        try:
            index.write_bytes(data, WriteOptions(None, durable, version is None, version))
        except Error as error:
            now = index.find()
            may_yet_land = isinstance(error, _UNSURE) and (now.version if now else None) == version
            if not _begins_with(index, data):
                # It may have landed and been replaced, and then the names were let go.
                self._may_delete = not may_yet_land and self.files[0].find() == own
                raise
        with suppress(Error):  # a later save sweeps what is left
            if old and not 0 < old.mtime_ns / 1e9 < time.time() - CLAIM_SECONDS:
                delete_group(replaced)
            elif replaced:
                _take_and_delete(replaced, old)

    def release(self) -> None:
        """Delete the files, unless an index may name them. Never raises."""
        may_delete, self._may_delete = self._may_delete, False
        if may_delete and not self._has_expired():
            with suppress(Error):
                delete_group(self.files)

    def _has_expired(self) -> bool:
        return time.time() - self._since > CLAIM_SECONDS


def sweep_group(first: Location, present: Sequence[Location]) -> bool:
    """Delete a group that no index names, if its files' age shows that its owner is dead.

    Returns whether it does: other writers may be sweeping it too, so it is best not claimed now.
    """
    seen = first.find()
    if not all(map(is_litter, present)) or (seen and first not in present):
        return False
    with suppress(Error):
        _take_and_delete([first, *(file for file in present if file != first)], seen)
    return True


def _take_and_delete(files: Sequence[Location], seen: Stat | None) -> None:
    """Of the writers that find an old group, only the one that replaces its first file goes on."""
    _mark(files[0], seen)
    delete_group(files)


def _mark(first: Location, seen: Stat | None) -> None:
    """Each mark differs, as a version may be a hash of the contents."""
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
