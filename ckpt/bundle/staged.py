"""Committing a bundle where rename is atomic.

Shards and index are written under temporary names. Then, with the folder locked, the shards take
their names and the index follows. If the live bundle has as many shards, those names are in use,
so a bridge goes first: the same data, hard-linked as a bundle with one shard more.
"""

from __future__ import annotations

import warnings
from contextlib import ExitStack, suppress

from ckpt.bundle.catalog import Catalog
from ckpt.bundle.commit import Commit, live_index
from ckpt.bundle.files import index_file, shard_file, shards_by_count
from ckpt.errors import Error, UnimplementedError
from ckpt.fs.base import WriteOptions
from ckpt.fs.location import Location, NewFile
from ckpt.fs.staging import Staging, sweep


class StagedCommit(Commit):
    def __init__(self, prefix: Location, overwrite: bool, durable: bool) -> None:
        super().__init__(prefix, overwrite, durable)
        self._refuse_to_replace()
        self._folder = prefix.parent
        self._folder.make_dirs(durable=durable)
        sweep(self._folder)  # first, as the space may be needed
        self._staging = Staging(self._folder)
        #: Files that got final names, by shard count.
        self._placed: dict[int, list[Location]] = {}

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
        with ExitStack() as held:
            with suppress(UnimplementedError):
                held.enter_context(self._folder.lock())
            self._refuse_to_replace()
            live = live_index(self.prefix)
            held.callback(self._remove_unused)
            bridged = False
            if live and live.num_shards == len(self.shards):
                bridged = self._bridge(catalog)
                if not bridged:
                    self._widen(catalog)
                    index = self._stage(catalog.encode(len(self.shards)))
            try:
                self._swap_in(index)
            except Error as error:
                if not bridged or live_index(self.prefix) is None:
                    raise
                warnings.warn(f"{self.prefix} is saved, but not tidied up: {error}", stacklevel=2)
            else:
                self._placed.clear()
                self._remove_replaced()
        self._staging.close()

    def abort(self) -> None:
        self._staging.close()

    def _stage(self, index: bytes) -> Location:
        file = self._staging.new_file()
        file.write_bytes(index, WriteOptions(durable=self.durable, scratch=True))
        return file

    def _name_for(self, number: int, count: int) -> Location:
        file = shard_file(self.prefix, number, count)
        self._placed.setdefault(count, []).append(file)
        return file

    def _bridge(self, catalog: Catalog) -> bool:
        """Commit the new data under the next count up. False if there are no hard links."""
        last = len(self.shards) - 1
        try:
            for number, shard in enumerate([*self.shards, self.shards[last]]):
                link = self._name_for(number, last + 2)
                link.delete(missing_ok=True)
                shard.link(link)
        except UnimplementedError:
            return False
        key = next(
            (key for key in reversed(catalog.stored) if catalog.piece(key).file == last), b""
        )
        moved = {key: catalog.piece(key)._replace(file=last + 1)} if key else {}
        self._switch_to(self._stage(catalog.encode(last + 2, moved)))
        return True

    def _swap_in(self, index: Location) -> None:
        for number, shard in enumerate(self.shards):
            shard.rename(self._name_for(number, len(self.shards)))
        self._switch_to(index)

    def _switch_to(self, index: Location) -> None:
        """The data's names must be safe before the index's, and that before old data goes."""
        if self.durable:
            self._folder.sync()
        index.rename(index_file(self.prefix))
        if self.durable:
            self._folder.sync()

    def _remove_replaced(self) -> None:
        with suppress(Error):  # the next save tries again
            for count, shards in shards_by_count(self.prefix, self._folder.children()).items():
                for shard in shards if count != len(self.shards) else ():
                    shard.delete(missing_ok=True)

    def _remove_unused(self) -> None:
        """After a failure, take back the shards that no index came to name."""
        with suppress(Error):
            if self._placed and (live := live_index(self.prefix)):
                self._placed.pop(live.num_shards or 0, None)
            if self._placed and self.durable:
                self._folder.sync()
            for shards in self._placed.values():
                for shard in shards:
                    shard.delete(missing_ok=True)
