"""Writing NumPy's npz, uncompressed, in one pass."""

from __future__ import annotations

import math
import zipfile
import zlib
from collections.abc import Iterable
from typing import Any, cast

from ckpt.core.dtypes import bytes_of
from ckpt.core.limits import MAX_HEADER_BYTES
from ckpt.core.source import Chunk, Source, TensorInfo, stream
from ckpt.errors import ResourceExhaustedError
from ckpt.formats.notes import Notes, stand_ins
from ckpt.formats.npz import npy
from ckpt.formats.npz.reader import POINTER, SUFFIX
from ckpt.fs.location import Location, NewFile
from ckpt.storage.options import SaveOptions
from ckpt.storage.single_file import new_file

_EMPTY_ZIP = b"PK\x05\x06" + bytes(18)
_RECORD_BYTES = 80  # the most that a member takes in the directory, beside its name
_MAX_FIELD_BYTES = 0xFFFF  # of a zip's comment, or a member's name
_MAX_STRING_BYTES = (1 << 31) - 9  # NumPy's limit for an element, less room for its length


def unsupported(source: Source) -> dict[str, str]:
    return {
        key: "strings of 2 GiB or more in one tensor"
        for key, info in source.infos().items()
        if not info.dtype.is_numeric and info.nbytes > _MAX_STRING_BYTES
    }


def write_npz(source: Source, target: Location, options: SaveOptions) -> None:
    infos = source.infos()
    names = stand_ins(infos, _is_safe_name)
    if sum(len(names.get(key, key).encode()) + _RECORD_BYTES for key in infos) > MAX_HEADER_BYTES:
        raise ResourceExhaustedError(
            f"{target}: its directory would be over the limit of {MAX_HEADER_BYTES} bytes; "
            "save so many tensors as a bundle"
        )
    notes = Notes(
        dict(source.about.metadata), source.about.tree.to_json(), {v: k for k, v in names.items()}
    )
    size_hint = sum(info.nbytes + 2 * len(key) + 256 for key, info in infos.items())
    with new_file(target, options, size_hint) as file:
        sink = _Sink(file)
        with zipfile.ZipFile(cast(Any, sink), "w") as archive:
            try:
                for key, info, chunks in stream(source):
                    _add(archive, names.get(key, key) + SUFFIX, info, chunks)
                if notes:
                    _add_notes(archive, sink, notes.encode().encode())
            except BaseException:
                sink.abandoned = True
                raise


def _is_safe_name(key: str) -> bool:
    """Whether a zip can hold the name, and unpacking it stays inside the folder."""
    try:
        fits = len(key.encode()) + len(SUFFIX) <= _MAX_FIELD_BYTES
    except UnicodeEncodeError:
        return False
    leaves_folder = key.startswith("/") or key[1:3] == ":/" or ".." in key.split("/")
    return fits and not leaves_folder and "\0" not in key and "\\" not in key


def _add(archive: zipfile.ZipFile, name: str, info: TensorInfo, chunks: Iterable[Chunk]) -> None:
    blocks: Iterable[bytes | memoryview]
    if info.dtype.is_numeric:
        stored, blocks = npy.stored_dtype(info.dtype), (bytes_of(array) for _, array in chunks)
    else:
        ((_, array),) = chunks
        stored, blocks = npy.encode_objects(array, info.dtype)
    header = npy.encode_header(stored, info.shape)
    entry = zipfile.ZipInfo(name)
    entry.file_size = len(header) + math.prod(info.shape) * stored.itemsize  # decides on Zip64
    with archive.open(entry, "w") as member:
        member.write(header)
        for block in blocks:
            member.write(block)


def _add_notes(archive: zipfile.ZipFile, sink: _Sink, text: bytes) -> None:
    if len(text) > _MAX_FIELD_BYTES:
        if not sink.tell():  # NumPy knows a zip by its first bytes
            sink.write(_EMPTY_ZIP)
        comment = POINTER.format(sink.tell(), len(text), zlib.crc32(text)).encode()
        sink.write(text)
        archive.start_dir, text = sink.tell(), comment
    archive.comment = text


class _Sink:
    """The file that `zipfile` writes. Where it cannot seek, a member's CRC follows its data."""

    def __init__(self, file: NewFile) -> None:
        self._file, self._position = file, 0
        #: After a failure `zipfile` still writes its directory, which must not hide that failure.
        self.abandoned = False

    def write(self, data: bytes | memoryview) -> int:
        if self.abandoned:
            return len(data)
        self.abandoned = True  # unless this write succeeds
        if self._file.seekable:
            self._file.write_at(self._position, data)
        else:
            self._file.write(data)
        self.abandoned = False
        self._position += len(data)
        return len(data)

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        if not self._file.seekable:
            raise OSError("cannot seek")
        self._position = position

    def flush(self) -> None:
        """Nothing is held back."""
