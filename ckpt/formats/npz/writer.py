"""Writing NumPy's npz, uncompressed, in one pass."""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Iterable
from dataclasses import replace

from ckpt.core.dtypes import bytes_of
from ckpt.core.limits import MAX_HEADER_BYTES
from ckpt.core.source import Chunk, Source, TensorInfo, stream
from ckpt.errors import ResourceExhaustedError
from ckpt.formats.common.notes import BEFORE_CRCS, BLANK_CRC, Notes, sealed, stand_ins
from ckpt.formats.npz import npy
from ckpt.formats.npz.reader import POINTER, SUFFIX
from ckpt.fs.location import Location
from ckpt.storage.block_sums import copier_for
from ckpt.storage.commit.single_file import new_file
from ckpt.storage.options import SaveOptions
from ckpt.storage.zip_writer import MAX_FIELD_BYTES, ZipWriter

_EMPTY_ZIP = b"PK\x05\x06" + bytes(18)
_RECORD_BYTES = 80  # the most that a member takes in the directory, beside its name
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
    notes.ties = dict(source.ties())
    size_hint = sum(info.nbytes + 2 * len(key) + 256 for key, info in infos.items())
    with new_file(target, options, size_hint) as file:
        archive = ZipWriter(file, copier_for(source))
        for key, info, chunks in stream(source):
            _add(archive, names.get(key, key) + SUFFIX, info, chunks)
        archive.finish(_comment_for(notes, archive) if notes else b"")


def _is_safe_name(key: str) -> bool:
    """Whether a zip can hold the name, and unpacking it stays inside the folder."""
    try:
        fits = len(key.encode()) + len(SUFFIX) <= MAX_FIELD_BYTES
    except UnicodeEncodeError:
        return False
    leaves_folder = key.startswith("/") or key[1:3] == ":/" or ".." in key.split("/")
    return fits and not leaves_folder and "\0" not in key and "\\" not in key


def _add(archive: ZipWriter, name: str, info: TensorInfo, chunks: Iterable[Chunk]) -> None:
    elements: Iterable[bytes | memoryview]
    if info.dtype.is_numeric:
        stored, elements = npy.stored_dtype(info.dtype), (bytes_of(array) for _, array in chunks)
    else:
        ((_, array),) = chunks
        stored, elements = npy.encode_objects(array, info.dtype)
    header = npy.encode_header(stored, info.shape)
    size = len(header) + math.prod(info.shape) * stored.itemsize
    archive.add(name, size, itertools.chain([header], elements))


def _comment_for(notes: Notes, archive: ZipWriter) -> bytes:
    """The notes, or where they lie once they are written to the archive."""
    text = sealed(replace(notes, crcs=BLANK_CRC).encode().encode(), len(BEFORE_CRCS))
    if len(text) <= MAX_FIELD_BYTES:
        return text
    if not archive.position:  # NumPy knows a zip by its first bytes
        archive.write(_EMPTY_ZIP)
    pointer = POINTER.format(archive.position, len(text), zlib.crc32(text))
    archive.write(text)
    return pointer.encode()
