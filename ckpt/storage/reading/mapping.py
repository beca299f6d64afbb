"""Tensors as views of their files' own pages."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from ckpt.core.dtypes import Array
from ckpt.core.source import TensorInfo
from ckpt.fs.private_pages import is_privately_mapped
from ckpt.storage.reading.checksums import Checksum, Tally
from ckpt.storage.reading.extents import Extent
from ckpt.storage.versioned_files import FileSet, spare_maps
from ckpt.threads import cores, for_each

_SHARE_BYTES = 8 << 20


def mapped(
    files: FileSet, tensors: Sequence[tuple[TensorInfo, Extent]]
) -> Iterator[tuple[int, Array, memoryview]]:
    """The number, array and whole piece of each plain tensor that can be mapped.

    No two arrays share memory, since a program may write to them: a tensor that overlaps another
    in the file comes from a further map. What a short file lacks is left to the ordinary read.
    """
    starts = [extent.offset + extent.first * info.dtype.itemsize for info, extent in tensors]
    #: For each file its maps, with where the last tensor of each ends.
    maps: dict[int, list[memoryview | None]] = defaultdict(list)
    ends: dict[int, list[int]] = defaultdict(list)
    spare = spare_maps()
    for number in sorted(range(len(tensors)), key=starts.__getitem__):
        (info, extent), start = tensors[number], starts[number]
        own, stops = maps[extent.file], ends[extent.file]
        free = next((at for at, stop in enumerate(stops) if stop <= start), len(stops))
        if free == len(stops):
            if not spare:
                continue
            spare -= 1
            memory = files.map(extent.file)
            own.append(memory and (memory if is_privately_mapped(memory) else memory.toreadonly()))
            stops.append(0)
        if (memory := own[free]) and extent.offset + extent.size <= len(memory):
            stops[free] = start + info.nbytes
            array = np.frombuffer(memory, info.dtype.dtype, info.size, start).reshape(info.shape)
            yield number, array, memory[extent.offset : extent.offset + extent.size]


def first_mismatch(pieces: Mapping[int, tuple[Checksum, memoryview]]) -> int | None:
    """The number of the first piece that fails its checksum. Large ones are summed on all cores."""
    tallies, shares = {}, []
    for number, (checksum, data) in pieces.items():
        if checksum.in_parts and len(data) >= _SHARE_BYTES // 32:
            tallies[number] = tally = Tally(checksum, len(data))
            shares += [partial(_add, tally, data, at) for at in range(0, len(data), _SHARE_BYTES)]
    for_each(lambda share: share(), shares, cores())
    for number, (checksum, data) in pieces.items():
        if not (tallies[number].settle() if number in tallies else checksum.matches(data)):
            return number
    return None


def _add(tally: Tally, data: memoryview, at: int) -> None:
    tally.sums.extend(tally.summed([], at, data[at : at + _SHARE_BYTES]))
