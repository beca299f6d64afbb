"""Keras 3's two containers of HDF5 files: the `.keras` zip, and sharded weights."""

from __future__ import annotations

import os
import threading
import zlib
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

from ckpt.core.limits import MAX_HEADER_BYTES
from ckpt.core.parsing import malformed_as, parse_json
from ckpt.core.source import Source
from ckpt.errors import DataLossError, UnimplementedError
from ckpt.formats.hdf5.plain import open_hdf5
from ckpt.formats.hdf5.reader import Hdf5Source
from ckpt.formats.hdf5.session import Window
from ckpt.formats.shard_sets import open_shards
from ckpt.fs.location import Location
from ckpt.fs.resolve import inside_archive
from ckpt.fs.zip_members import Member
from ckpt.storage.options import ReadOptions
from ckpt.storage.versioned_files import VersionedFile
from ckpt.storage.zip import damaged_member, read_directory

_WEIGHTS = "model.weights.h5"
_STEP = 8 << 20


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
            return _open_packed(file, member, options.verify)
    window = Window(file, str(file.location)).part(start, member.size)
    return _Archived(window, options.verify, member.crc if options.verify else None)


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


def _open_packed(file: VersionedFile, member: Member, verify: bool) -> Source:
    """HDF5 needs to seek, so it reads the temporary copy that the zip filesystem makes."""
    with ExitStack() as on_failure, file.reading():
        weights = VersionedFile(inside_archive(file.location, "zip") / _WEIGHTS)
        on_failure.callback(weights.close)
        weights.file.read(max(member.size - 1, 0), 1)  # unpacks all, and so checks the CRC
        source = _Archived(Window(weights, str(file.location)), verify, crc=None)
        on_failure.pop_all()
    return source


class _Archived(Hdf5Source):
    """The zip has one CRC for all weights, so the first read checks all, if given that `crc`."""

    def __init__(self, window: Window, verify: bool, crc: int | None) -> None:
        super().__init__(window, verify)
        self.about = replace(self.about, format="keras", checksummed=verify)
        self._crc = crc
        self._intact = True if crc is None else None
        self._locks: dict[int, threading.Lock] = {}  # by process: a fork may copy one that is held

    def check(self, keys: Sequence[str]) -> None:
        super().check(keys)
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if self._intact is None and keys:
                with self._window.snapshot.reading():
                    intact = self._checksum() == self._crc
                self._intact = intact
        if keys and not self._intact:
            raise DataLossError(
                f"{self.name}: the checksum of its {_WEIGHTS} does not match, so {keys[0]!r} or "
                "another weight is damaged; restore it from a copy, or take the values as they "
                "are with verify=False"
            )

    def _checksum(self) -> int:
        crc, buffer = 0, memoryview(bytearray(min(_STEP, self._window.size)))
        for offset in range(0, self._window.size, _STEP):
            crc = zlib.crc32(buffer[: self._window.read_into(offset, buffer)], crc)
        return crc


def open_keras_shards(listing: VersionedFile, options: ReadOptions) -> Source:
    """`X.weights.json` and the files `X_00000.weights.h5`... beside it."""
    with closing(listing):
        names = _shard_names(listing.location)
    return open_shards(listing.location, "keras", names, lambda shard: open_hdf5(shard, options))


def _shard_names(location: Location) -> set[str]:
    with location.open() as file:
        size = file.stat().size
        text = file.read(0, size) if size <= MAX_HEADER_BYTES else b""
    try:
        entries = parse_json(text)["weight_map"].values()
        names = {name for item in entries for name in ([item] if isinstance(item, str) else item)}
        odd = [name for name in names if name.strip(".") == "" or {*name} & {*"/\\\0"}]
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise DataLossError(
            f"{location} is not a list of Keras shards: it must be JSON whose 'weight_map' gives "
            f"file names ({str(error)[:200]}); restore it from a copy"
        ) from None
    if odd:
        raise DataLossError(f"{location} names the shard {odd[0]!r}, which is not a file beside it")
    return names
