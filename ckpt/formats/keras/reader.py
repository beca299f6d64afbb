"""Keras 3's two containers of HDF5 files: the `.keras` zip, and sharded weights."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

from ckpt.core.parsing import malformed_as
from ckpt.core.source import Source
from ckpt.errors import DataLossError, UnimplementedError
from ckpt.formats.common.shard_sets import listed_shards, open_shards
from ckpt.formats.hdf5.plain import open_hdf5
from ckpt.formats.hdf5.reader import Hdf5Source
from ckpt.formats.hdf5.session import Window
from ckpt.fs.resolving.resolve import inside_archive
from ckpt.fs.zip_members import Member
from ckpt.storage.options import ReadOptions
from ckpt.storage.versioned_files import VersionedFile
from ckpt.storage.zip import damaged_member, match_crcs, read_directory

_WEIGHTS = "model.weights.h5"


def open_keras(file: VersionedFile, options: ReadOptions) -> Source:
    """An archive, or the plain HDF5 file that ckpt writes for Keras."""
    return (_open_archive if file.head.startswith(b"PK") else open_hdf5)(file, options)


def _open_archive(file: VersionedFile, options: ReadOptions) -> Source:
    """The weights of a `.keras` file. Its configuration, which can name code, is never read."""
    member = _weights_of(file)
    with file.reading(), malformed_as(partial(damaged_member, file, member)):
        start = member.data_offset(file.file.read)
    if not member.is_stored:  # only if another tool packed it again
        with closing(file):
            return _open_packed(file, member, options)
    window = Window(file, str(file.location), start, member.size)
    return _Archived(window, options, unchecked=member if options.verify else None)


def _weights_of(file: VersionedFile) -> Member:
    members = {member.name: member for member in read_directory(file).members}
    if _WEIGHTS not in members:
        raise UnimplementedError(
            f"{file.location} has no {_WEIGHTS}, the only form of weights that ckpt reads from a "
            "Keras archive; load it in Keras and save it again"
        )
    if members[_WEIGHTS].is_encrypted:
        raise UnimplementedError(f"{file.location} is encrypted; unzip it and open its {_WEIGHTS}")
    return members[_WEIGHTS]


def _open_packed(file: VersionedFile, member: Member, options: ReadOptions) -> Source:
    """HDF5 needs to seek, so it reads the temporary copy that the zip filesystem makes."""
    with ExitStack() as on_failure, file.reading():
        weights = VersionedFile(inside_archive(file.location, "zip") / _WEIGHTS)
        on_failure.callback(weights.close)
        weights.file.read(max(member.size - 1, 0), 1)  # unpacks all, and so checks the CRC
        source = _Archived(Window(weights, str(file.location)), options, unchecked=None)
        on_failure.pop_all()
    return source


class _Archived(Hdf5Source):
    """The zip has one CRC for all weights, so the first read checks all of `unchecked`."""

    def __init__(self, window: Window, options: ReadOptions, unchecked: Member | None) -> None:
        super().__init__(window, options)
        self.about = replace(self.about, format="keras", checksummed=options.verify)
        self._unchecked, self._intact = unchecked, True
        self._locks: dict[int, threading.Lock] = {}  # by process: a fork may copy one that is held

    def check(self, keys: Sequence[str]) -> None:
        super().check(keys)
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if self._unchecked and keys:
                self._intact = match_crcs(self.files, [self._unchecked])
                self._unchecked = None
        if keys and not self._intact:
            raise DataLossError(
                f"{self.name}: the checksum of its {_WEIGHTS} does not match, so {keys[0]!r} or "
                "another weight is damaged; restore it from a copy, or take the values as they "
                "are with verify=False"
            )


def open_keras_shards(listing: VersionedFile, options: ReadOptions) -> Source:
    """`X.weights.json` and the files `X_00000.weights.h5`... beside it."""
    with closing(listing):
        return open_shards(listing, listed_shards(listing), open_hdf5, options, "keras")
