"""The chunks of `SerializationFormat.SAFETENSORS`. A `.distcp` file then has the values that are no
tensors, and after them one whole safetensors file."""

from __future__ import annotations

from ckpt.core.geometry import Box
from ckpt.core.source import TensorInfo
from ckpt.errors import PathNotFoundError
from ckpt.formats.dcp.metadata import Piece
from ckpt.formats.safetensors.header import parse_header
from ckpt.formats.safetensors.rank_shards import starts_in
from ckpt.storage.ranges import reader_of
from ckpt.storage.reading.extents import Extent
from ckpt.storage.versioned_files import FileSet

_Chunks = dict[str, tuple[Box, TensorInfo, Extent]]


class EmbeddedSafetensors:
    def __init__(self, files: FileSet) -> None:
        self._files = files
        self._headers: dict[tuple[int, int], _Chunks] = {}

    def extent(self, name: str, box: Box, info: TensorInfo, piece: Piece) -> Extent:
        """Raises ValueError."""
        if piece[:2] not in self._headers:
            self._headers[piece[:2]] = self._chunks_at(*piece[:2])
        found = self._headers[piece[:2]].get(name)
        if found is None or found[:2] != (box, info):
            raise ValueError(f"its safetensors lack the {info.dtype} {box} that is listed")
        return found[2]

    def _chunks_at(self, file: int, start: int) -> _Chunks:
        whole, (location,) = reader_of(self._files, file), self._files.parts(file)

        def read(offset: int, size: int) -> bytes:
            return whole(start + offset, size)

        try:
            size = self._files.size(file) - start
        except PathNotFoundError:
            raise ValueError("the file is missing") from None
        header = parse_header(read(0, 8), read, size, location, verify=False)
        starts = starts_in(header)
        rows = zip(header.keys, header.infos, header.places.tolist(), strict=True)
        return {
            name: (Box(starts[name], info.shape), info, Extent(file, start + offset, size))
            for name, info, (offset, size) in rows
        }
