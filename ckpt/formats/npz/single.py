"""Reading an npy file: one array, or several where `np.save` was given one open file again."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ckpt.core.limits import MAX_ENTRIES
from ckpt.core.parsing import malformed_as
from ckpt.core.source import Source, SourceInfo, TensorInfo
from ckpt.errors import DataLossError, Error
from ckpt.formats.common.cursor import Cursor
from ckpt.formats.common.permuted import PermutedSource
from ckpt.formats.common.probe import Probe
from ckpt.formats.npz import npy
from ckpt.fs.trailing import check_trailing
from ckpt.storage.options import ReadOptions
from ckpt.storage.pages import Pages
from ckpt.storage.reading.diagnose import ADVICE
from ckpt.storage.reading.extents import Elements, Extent, StoredBytes, Streamed
from ckpt.storage.versioned_files import FileSet, VersionedFile

_HEADER_BYTES = 128  # the usual header, which is then one read


def open_npy(file: VersionedFile, options: ReadOptions) -> Source:
    """The keys are those that `np.savez` gives to arrays without names. A lone dict has its own."""
    keys: list[Any] = []
    pickled: dict[Any, Any] = {}
    infos: dict[str, TensorInfo] = {}
    extents: dict[str, list[Extent]] = {}
    faults: list[Error] = []
    probe, start, simplified = Probe(file), 0, set[str]()

    def damaged(cause: ValueError) -> DataLossError:
        problem = f"{file.location}: the array at offset {start} is damaged: {cause}"
        return DataLossError(problem + ADVICE if keys else problem)

    try:
        with file.reading(), malformed_as(damaged):
            while not keys or probe.has_at(start, npy.MAGIC):
                if len(keys) == MAX_ENTRIES:
                    raise ValueError(f"it is over the limit of {MAX_ENTRIES} arrays")
                stream = _PlainStream(file.file.read, start, file.size, _HEADER_BYTES)
                layout, key = npy.read_header(stream), f"arr_{len(keys)}"
                if layout.stored.hasobject:
                    from ckpt.formats.npz.pickled import pickled_at  # slow to import

                    pickled[key], stop = pickled_at(Pages.of_file(file), stream.at)
                    keys.append(key)
                    start = stop or file.size
                    continue
                keys.append(key)
                infos[key] = layout.info
                if not layout.info.dtype.is_numeric:
                    infos[key] = replace(layout.info, _object_bytes=layout.size)
                extents[key] = [_extent(layout, start, stream.at)]
                start = stream.at + layout.size
            simplified = check_trailing(file.location, file.file.read, start, file.size)
    except DataLossError as fault:
        if not (options.salvage and keys):
            raise
        faults.append(fault)
    about = SourceInfo(str(file.location), "npy", faults=faults, simplified=simplified)
    arrays = PermutedSource(about, FileSet(file), infos, extents)
    if not pickled:
        return arrays
    from ckpt.formats.npz.pickled import with_pickled

    if len(keys) == 1 and isinstance(only := pickled[keys[0]], dict):
        return with_pickled(arrays, only, only)
    return with_pickled(arrays, keys, pickled)


def _extent(layout: npy.Layout, header: int, data: int) -> Extent:
    if layout.info.dtype.is_numeric:
        return Extent(0, data, layout.size, strides=layout.strides, big_endian=layout.big_endian)
    size = data - header + layout.size
    return Extent(0, header, size, strides=layout.strides, codec=Streamed(_strings))


def _strings(stored: StoredBytes) -> Elements:
    return npy.ArrayElements(_PlainStream(stored.read, 0, stored.size, _HEADER_BYTES))


class _PlainStream(Cursor):
    """An `npy.Stream` of bytes that are neither compressed nor checksummed."""

    def read_into(self, buffer: memoryview) -> None:
        buffer[:] = self.read(len(buffer))

    def finish(self) -> None:
        """There is no checksum."""
