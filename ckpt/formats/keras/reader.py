"""Keras 3's two containers of HDF5 files: the `.keras` zip, and sharded weights."""

from __future__ import annotations

import os
import tempfile
import threading
import weakref
import zipfile
import zlib
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import IO

from ckpt.core.limits import MAX_HEADER_BYTES
from ckpt.core.parsing import parse_json
from ckpt.core.source import Source
from ckpt.errors import DataLossError, Error, UnimplementedError
from ckpt.formats.hdf5.plain import open_hdf5
from ckpt.formats.hdf5.reader import Hdf5Source
from ckpt.formats.hdf5.session import Window
from ckpt.formats.shard_sets import open_shards
from ckpt.fs.contract import WriteOptions
from ckpt.fs.location import Location
from ckpt.fs.resolve import resolve
from ckpt.storage.options import ReadOptions
from ckpt.storage.versioned_files import VersionedFile

_WEIGHTS = "model.weights.h5"
_STEP = 8 << 20


def open_keras(file: VersionedFile, options: ReadOptions) -> Source:
    """An archive, or the plain HDF5 file that ckpt writes for Keras."""
    return (_open_archive if file.head.startswith(b"PK") else open_hdf5)(file, options)


def _open_archive(snapshot: VersionedFile, options: ReadOptions) -> Source:
    """The weights of a `.keras` file. Its configuration, which can name code, is never read."""
    name, verify = str(snapshot.location), options.verify
    with ExitStack() as on_failure:
        on_failure.callback(snapshot.close)
        with snapshot.lend("a Keras archive") as stream, zipfile.ZipFile(stream) as archive:
            member = _weights_of(archive, name)
            if member.compress_type != zipfile.ZIP_STORED:  # only if another tool packed it again
                with archive.open(member) as packed:
                    return _Unpacked(packed, name, verify)
            with archive.open(member):  # which checks the member's own header, and passes it
                start = stream.tell()
            if start + member.file_size > snapshot.size:
                raise zipfile.BadZipFile(f"{_WEIGHTS} reaches past the end of the file")
        window = Window(snapshot, name).part(start, member.file_size)
        source = _Archived(window, verify, member.CRC)
        on_failure.pop_all()
    return source


def _weights_of(archive: zipfile.ZipFile, name: str) -> zipfile.ZipInfo:
    members = {member.filename: member for member in archive.infolist()}
    if _WEIGHTS not in members:
        raise UnimplementedError(
            f"{name} has no {_WEIGHTS}, the only form of weights that ckpt reads from a Keras "
            "archive; load it in Keras and save it again"
        )
    if members[_WEIGHTS].flag_bits & 1:
        raise UnimplementedError(f"{name} is encrypted; unzip it and open its {_WEIGHTS}")
    return members[_WEIGHTS]


class _Archived(Hdf5Source):
    """Read in place. The zip has one checksum for all weights, so the first read checks all."""

    def __init__(self, window: Window, verify: bool, crc: int) -> None:
        super().__init__(window, verify)
        self.about = replace(self.about, format="keras", checksummed=verify)
        self._crc = crc
        self._intact = None if verify else True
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


class _Unpacked(Hdf5Source):
    """HDF5 needs to seek, so compressed weights go to a temporary file, checked on the way."""

    def __init__(self, packed: IO[bytes], name: str, verify: bool) -> None:
        descriptor, path = tempfile.mkstemp(".h5")
        os.close(descriptor)
        spool = resolve(path)
        self._delete = weakref.finalize(self, _delete, spool, os.getpid())
        with ExitStack() as on_failure:
            on_failure.callback(self._delete)
            with spool.create(WriteOptions(durable=False)) as copy:
                while data := packed.read(_STEP):
                    copy.write(data)
            snapshot = on_failure.enter_context(closing(VersionedFile(spool)))
            super().__init__(Window(snapshot, name), verify)
            on_failure.pop_all()
        self.about = replace(self.about, format="keras", checksummed=verify)

    def close(self) -> None:
        super().close()
        self._delete()


def _delete(spool: Location, owner: int) -> None:
    if os.getpid() == owner:
        with suppress(Error):
            spool.delete()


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
