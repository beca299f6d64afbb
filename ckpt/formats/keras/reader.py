"""Keras 3's two containers of HDF5 files: the `.keras` zip, and sharded weights."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

from ckpt.core.limits import MAX_HEADER_BYTES
from ckpt.core.parsing import malformed_as, parse_json
from ckpt.core.source import CHUNK_BYTES, Source
from ckpt.errors import DataLossError, UnimplementedError
from ckpt.formats.common.shard_sets import listed_shards, open_shards
from ckpt.formats.hdf5.plain import open_hdf5
from ckpt.formats.hdf5.reader import Hdf5Source
from ckpt.formats.hdf5.session import Window
from ckpt.formats.keras.averages import averages_by_position
from ckpt.fs.resolving.resolve import inside_archive
from ckpt.fs.trailing import check_trailing
from ckpt.fs.zip_directory import ZipDirectory
from ckpt.fs.zip_members import Member
from ckpt.storage.options import ReadOptions
from ckpt.storage.versioned_files import VersionedFile
from ckpt.storage.zip import MemberStream, damaged_member, match_crcs, read_directory

_WEIGHTS = "model.weights.h5"


def open_keras(file: VersionedFile, options: ReadOptions) -> Source:
    """An archive, or the plain HDF5 file that ckpt writes for Keras."""
    return (_open_archive if file.head.startswith(b"PK") else open_hdf5)(file, options)


def _open_archive(file: VersionedFile, options: ReadOptions) -> Source:
    """The weights of a `.keras` file. Its configuration can name code, which is never run."""
    directory = read_directory(file)
    check_trailing(file.location, file.file.read, directory.end, file.size)
    member = _weights_of(file, directory)
    with file.reading(), malformed_as(partial(damaged_member, file, member)):
        start = member.data_offset(file.file.read)
    if not member.is_stored:  # only if another tool packed it again
        return _open_packed(file, directory, member, options)
    window = Window(file, str(file.location), start, member.size)
    return Archived(file, directory, member, window, options)


def _weights_of(file: VersionedFile, directory: ZipDirectory) -> Member:
    members = {member.name: member for member in directory.members}
    if _WEIGHTS not in members:
        raise UnimplementedError(
            f"{file.location} has no {_WEIGHTS}, the only form of weights that ckpt reads from a "
            "Keras archive; load it in Keras and save it again"
        )
    if members[_WEIGHTS].is_encrypted:
        raise UnimplementedError(f"{file.location} is encrypted; unzip it and open its {_WEIGHTS}")
    return members[_WEIGHTS]


def _open_packed(
    file: VersionedFile, directory: ZipDirectory, member: Member, options: ReadOptions
) -> Source:
    """HDF5 needs to seek, so it reads the temporary copy that the zip filesystem makes."""
    with ExitStack() as on_failure, file.reading():
        weights = VersionedFile(inside_archive(file.location, "zip") / _WEIGHTS)
        on_failure.callback(weights.close)
        weights.file.read(max(member.size - 1, 0), 1)  # unpacks all, and so checks the CRC
        source = Archived(file, directory, member, Window(weights, str(file.location)), options)
        on_failure.pop_all()
    return source


class Archived(Hdf5Source):
    """An archive's weights. The zip has one CRC for them, so the first read checks them all."""

    def __init__(
        self,
        file: VersionedFile,
        directory: ZipDirectory,
        weights: Member,
        window: Window,
        options: ReadOptions,
    ) -> None:
        super().__init__(window, options)
        self.about = replace(self.about, format="keras", checksummed=options.verify)
        self.members, self.comment, self.weights = directory.members, directory.comment, weights
        self._file, self._verifies_members = file, options.verify
        self._unchecked = weights if options.verify and weights.is_stored else None
        self._intact = True
        self._locks: dict[int, threading.Lock] = {}  # by process: a fork may copy one that is held

    def content(self, member: Member) -> Iterator[bytes]:
        """The bytes of a member that is stored or deflated. Its CRC is checked at their end."""
        file, read = self._file, self._file.file.read
        with file.reading(), malformed_as(partial(damaged_member, file, member)):
            stream = MemberStream(member, read, member.data_offset(read), self._verifies_members)
            while stream.left:
                yield stream.read(min(stream.left, CHUNK_BYTES))
            stream.finish()

    def settings(self, name: str) -> dict[str, Any]:
        """The JSON object in a member, or an empty one if there is none to read."""
        found = [each for each in self.members if each.name == name]
        if not found or found[-1].size > MAX_HEADER_BYTES:
            return {}
        with malformed_as(partial(damaged_member, self._file, found[-1])):
            value = parse_json(b"".join(self.content(found[-1])))
        return value if isinstance(value, dict) else {}

    def unnamed_averages(self) -> Mapping[str, str]:
        return averages_by_position(self, self.settings("config.json"))

    def close(self) -> None:
        super().close()
        self._file.close()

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
