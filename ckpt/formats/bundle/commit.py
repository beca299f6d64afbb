"""What the two ways of committing a bundle share.

In both, the swap of the index is the only commit point, and no file that the live index names is
ever altered. Shard names hold the shard count, so another count gives new data names of its own.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

from ckpt.core.source import CHUNK_BYTES
from ckpt.errors import (
    AlreadyExistsError,
    DataLossError,
    PathNotFoundError,
    UnimplementedError,
)
from ckpt.formats.bundle.file_names import index_file
from ckpt.formats.bundle.index_builder import Catalog
from ckpt.formats.bundle.index_reader import Index
from ckpt.fs.location import Location, NewFile


class Live(NamedTuple):
    """The index in place. The count is None if it cannot be read."""

    version: str
    num_shards: int | None


def live_index(prefix: Location) -> Live | None:
    try:
        with index_file(prefix).open() as file:
            try:
                index = Index(file)
            except (DataLossError, UnimplementedError):
                return Live(file.stat().version, None)
            return Live(index.table.version, index.header.num_shards)
    except PathNotFoundError:
        return None


class Commit(ABC):
    """New shards on their way to a prefix. It ends with `publish` or `abort`."""

    #: The shard count, if it had to be fixed before writing.
    fixed_count: int | None = None

    def __init__(self, prefix: Location, overwrite: bool, durable: bool) -> None:
        self.prefix, self.overwrite, self.durable = prefix, overwrite, durable
        #: The shards so far, wherever they are for now.
        self.shards: list[Location] = []

    @abstractmethod
    def add_shard(self, size_hint: int | None = None) -> NewFile:
        """Start the next shard. The caller hands it to `finish_shard`."""

    def finish_shard(self, file: NewFile) -> None:
        file.commit()

    @abstractmethod
    def adopt(self, file: Location, *, expendable: bool) -> None:
        """Take a finished file as the next shard. An `expendable` one may be moved."""

    @abstractmethod
    def publish(self, catalog: Catalog) -> None:
        """Make the shards and their index the checkpoint. After a failure, call `abort`."""

    @abstractmethod
    def abort(self) -> None:
        """Delete whatever no index names. Never raises."""

    def _refuse_to_replace(self) -> None:
        if not self.overwrite and index_file(self.prefix).exists():
            raise self._exists()

    def _exists(self) -> AlreadyExistsError:
        return AlreadyExistsError(
            f"{self.prefix} already exists; to replace it pass overwrite=True, or --force"
        )

    def _widen(self, catalog: Catalog) -> None:
        """Add a shard, for the sake of the count.

        TensorFlow's merge destroys a bundle with an unused shard, so the smallest piece moves in.
        """
        key = catalog.movable()
        if key is None:
            return self.add_shard(0).commit()
        piece = catalog.piece(key)
        with self.shards[piece.file].open() as source, self.add_shard(piece.size) as shard:
            for at in range(0, piece.size, CHUNK_BYTES):
                shard.write(source.read(piece.offset + at, min(CHUNK_BYTES, piece.size - at)))
            self.finish_shard(shard)
        return catalog.move(key, piece._replace(file=len(self.shards) - 1, offset=0))
