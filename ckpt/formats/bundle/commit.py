"""A bundle's part in the commit.

Its shards' names hold their count and nothing else that may vary. So when the live bundle has as
many shards as the new one, the only free names are those of a bundle with more.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ckpt.core.limits import MAX_SHARDS
from ckpt.core.source import CHUNK_BYTES
from ckpt.errors import UnimplementedError
from ckpt.formats.bundle.detection import refuse_foreign_index
from ckpt.formats.bundle.file_names import index_file, shard_count, shard_name
from ckpt.formats.bundle.index_builder import IndexBuilder
from ckpt.formats.bundle.index_reader import Index
from ckpt.fs.location import Location
from ckpt.storage.commit.base import Commit, WideningManifest
from ckpt.storage.commit.layout import Layout
from ckpt.storage.versioned_files import VersionedFile


class BundleLayout(Layout):
    def __init__(self, prefix: Location) -> None:
        super().__init__(prefix, index_file(prefix))
        self._name = prefix.name

    def named(self, manifest: VersionedFile) -> list[str]:
        return self._shard_names(Index(manifest.file).header.num_shards)

    def candidates(self, count: int) -> Iterator[list[str]]:
        return map(self._shard_names, range(count, MAX_SHARDS + 1))

    def first_of_group(self, name: str) -> str | None:
        count = shard_count(self._name, name)
        return None if count is None else shard_name(self._name, 0, count)

    def refuse_foreign_manifest(self) -> None:
        refuse_foreign_index(self.path)

    def _shard_names(self, count: int) -> list[str]:
        return [shard_name(self._name, number, count) for number in range(count)]


class NewIndex(WideningManifest):
    """TensorFlow's merge destroys a bundle with an unused shard, so an added one gets a piece."""

    def __init__(self, builder: IndexBuilder) -> None:
        self.builder = builder

    def encode(self, names: list[str]) -> bytes:
        return self.builder.encode(len(names))

    def widen(self, commit: Commit) -> None:
        key = self.builder.smallest_movable()
        if key is None:
            commit.add_shard(0)
            return
        piece = self.builder.piece(key)
        with commit.shards[piece.file].open() as source:
            shard = commit.add_shard(piece.size)
            for at in range(0, piece.size, CHUNK_BYTES):
                shard.write(source.read(piece.offset + at, min(CHUNK_BYTES, piece.size - at)))
        self.builder.move(key, piece._replace(file=len(commit.shards) - 1, offset=0))

    def bridge(self, shards: Sequence[Location], links: Sequence[Location]) -> bytes | None:
        """The spare names are links to the last shard, and one piece is read through the first."""
        last = len(shards) - 1
        try:
            for number, link in enumerate(links):
                link.delete(missing_ok=True)
                shards[min(number, last)].link(link)
        except UnimplementedError:
            return None
        for key in reversed(list(self.builder.stored)):
            if (piece := self.builder.piece(key)).file == last:
                return self.builder.encode(len(links), {key: piece._replace(file=last + 1)})
        return self.builder.encode(len(links))
