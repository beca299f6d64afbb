"""Committing a bundle where rename is atomic.

Shards and index are written under temporary names. Then, with the folder locked, the shards take
their names and the index follows. If the live bundle has as many shards, those names are in use,
so a bridge goes first: the same data, hard-linked as a bundle with one shard more.
"""

from __future__ import annotations

import warnings
from contextlib import suppress

from ckpt.errors import Error, UnimplementedError
from ckpt.formats.bundle.commit import Commit, live_index
from ckpt.formats.bundle.file_names import (
    delete_group,
    index_file,
    locked,
    shard_file,
    shards_by_count,
)
from ckpt.formats.bundle.index_builder import Catalog
from ckpt.fs.contract import WriteOptions
from ckpt.fs.location import Location, NewFile
from ckpt.storage.temp_files import Staging, sweep


class StagedCommit(Commit):
    def __init__(self, prefix: Location, overwrite: bool, durable: bool) -> None:
        super().__init__(prefix, overwrite, durable)
        self._refuse_to_replace()
        self._folder = prefix.parent
        self._folder.make_dirs(durable=durable)
        sweep(self._folder)  # first, as the space may be needed
        self._staging = Staging(self._folder)

    def add_shard(self, size_hint: int | None = None) -> NewFile:
        self.shards.append(self._staging.new_file())
        return self.shards[-1].create(WriteOptions(size_hint, self.durable, scratch=True))

    def adopt(self, file: Location, *, expendable: bool) -> None:
        staged = self._staging.new_file()
        # Without links it is copied: a crash after a move would lose the only copy.
        try:
            if not (expendable and file.same_store(staged)):
                raise UnimplementedError
            file.link(staged)
        except UnimplementedError:
            file.copy(staged)
        if self.durable:
            staged.sync()
        self.shards.append(staged)

    def publish(self, catalog: Catalog) -> None:
        index = self._stage(catalog.encode(len(self.shards)))
        with locked(self._folder):
            self._refuse_to_replace()
            in_use, synced = self._remove_unused(synced=False), False
            try:
                synced = self._replace(catalog, index, len(self.shards) in in_use)
            finally:
                with suppress(Error):  # the next save tries again
                    self._remove_unused(synced=synced)
        self._staging.close()

    def abort(self) -> None:
        self._staging.close()

    def _stage(self, index: bytes) -> Location:
        file = self._staging.new_file()
        file.write_bytes(index, WriteOptions(durable=self.durable, scratch=True))
        return file

    def _replace(self, catalog: Catalog, index: Location, names_in_use: bool) -> bool:
        """Commit. Returns False if the new version is safe, but the last steps failed."""
        bridged = names_in_use and self._bridge(catalog)
        if names_in_use and not bridged:
            self._widen(catalog)
            index = self._stage(catalog.encode(len(self.shards)))
        try:
            for number, shard in enumerate(self.shards):
                shard.rename(shard_file(self.prefix, number, len(self.shards)))
            self._switch_to(index)
        except Error as error:
            if not bridged:
                raise
            warnings.warn(f"{self.prefix} is saved, but not tidied up: {error}", stacklevel=2)
            return False
        return True

    def _bridge(self, catalog: Catalog) -> bool:
        """Commit the new data under the next count up. False if there are no hard links."""
        last = len(self.shards) - 1
        try:
            for number, shard in enumerate([*self.shards, self.shards[last]]):
                link = shard_file(self.prefix, number, last + 2)
                link.delete(missing_ok=True)
                shard.link(link)
        except UnimplementedError:
            return False
        in_last = (key for key in reversed(list(catalog.stored)) if catalog.piece(key).file == last)
        key = next(in_last, b"")
        moved = {key: catalog.piece(key)._replace(file=last + 1)} if key else {}
        self._switch_to(self._stage(catalog.encode(last + 2, moved)))
        return True

    def _switch_to(self, index: Location) -> None:
        """The data's names must be safe before the index's, and that before old data goes."""
        if self.durable:
            self._folder.sync()
        index.rename(index_file(self.prefix))
        if self.durable:
            self._folder.sync()

    def _remove_unused(self, *, synced: bool) -> set[int]:
        """Delete the shards that the index does not name, and return the counts that it may."""
        live = live_index(self.prefix)
        groups = shards_by_count(self.prefix, self._folder.children())
        if live and live.num_shards is None:
            return set(groups)
        count = live.num_shards if live else None
        groups.pop(count or 0, None)
        # A save that died or failed may not have synced its index, and the old one could return.
        if groups and self.durable and not synced:
            self._folder.sync()
        for shards in groups.values():
            with suppress(Error):
                delete_group(shards)
        return {count} if count else set()
