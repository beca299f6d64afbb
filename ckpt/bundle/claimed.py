"""Committing a bundle without rename, as on an object store.

The writer claims a shard count that nobody uses, by creating an empty shard 0 only if it is absent.
It writes the shards under their final names, and puts the index only if that is unchanged.
"""

from __future__ import annotations

import time
from contextlib import suppress

from ckpt.bundle.catalog import Catalog
from ckpt.bundle.commit import Commit, live_index
from ckpt.bundle.files import index_file, shard_file, shards_by_count
from ckpt.core.limits import MAX_SHARDS
from ckpt.core.parallel import for_each
from ckpt.errors import (
    AbortedError,
    AlreadyExistsError,
    Error,
    PathNotFoundError,
    ResourceExhaustedError,
    UnavailableError,
)
from ckpt.fs.base import WriteOptions
from ckpt.fs.location import Location, NewFile
from ckpt.fs.names import temporary_name
from ckpt.fs.staging import LITTER_AGE_SECONDS, is_litter, sweep

#: An hour short of the age at which others may sweep the shards, to allow for their clocks.
CLAIM_SECONDS = LITTER_AGE_SECONDS - 3600


class ClaimedCommit(Commit):
    """Without `num_shards`, shards get temporary names and are copied once the count is known."""

    def __init__(
        self, prefix: Location, overwrite: bool, durable: bool, num_shards: int | None
    ) -> None:
        super().__init__(prefix, overwrite, durable)
        prefix.parent.make_dirs(durable=durable)
        self._live = live_index(prefix)
        if self._live and not overwrite:
            raise self._exists()
        self._started = time.time()
        self._temporary = prefix.parent / temporary_name()
        #: Ours to delete on failure, in this order reversed.
        self._own: list[Location] = []
        self._sweep()
        if num_shards is not None:
            self._claim(num_shards)

    def add_shard(self, size_hint: int | None = None) -> NewFile:
        return self._next_name().create(WriteOptions(size_hint, self.durable))

    def adopt(self, file: Location, *, expendable: bool) -> None:
        file.copy(self._next_name())

    def publish(self, catalog: Catalog) -> None:
        if self.fixed_count is None:
            self._claim_late()
        assert self.fixed_count is not None
        while len(self.shards) < self.fixed_count:
            self._widen(catalog)
        if time.time() - self._started > CLAIM_SECONDS:
            self._own.clear()  # they may have been swept, and the names claimed anew
            raise AbortedError(f"{self.prefix} was not saved: writing took too long; save again")
        self._put_index(catalog.encode(self.fixed_count))
        if self._live and (count := self._live.num_shards):
            self._delete([shard_file(self.prefix, number, count) for number in range(count)])

    def abort(self) -> None:
        own, self._own = self._own, []
        self._delete(own)

    def _next_name(self) -> Location:
        if self.fixed_count is None:
            file = self._temporary.with_ending(f"-{len(self.shards)}")
        else:
            file = shard_file(self.prefix, len(self.shards), self.fixed_count)
        self.shards.append(file)
        if self._own[:1] != [file]:
            self._own.append(file)
        return file

    def _sweep(self) -> None:
        """A dead writer's shards look like a live one's, so only their age tells."""
        with suppress(Error):  # listing may be forbidden where writing is not
            names = self.prefix.parent.children()
            sweep(self.prefix.parent, names)
            live_count = self._live.num_shards if self._live else 0
            for count, shards in shards_by_count(self.prefix, names).items():
                if live_count not in (None, count) and all(map(is_litter, shards)):
                    self._delete(shards[::-1])

    def _claim(self, at_least: int) -> None:
        for count in range(at_least, MAX_SHARDS + 1):
            if self._live and count == self._live.num_shards:
                continue
            claim = shard_file(self.prefix, 0, count)
            with suppress(AlreadyExistsError):
                claim.write_bytes(b"", WriteOptions(durable=False, exclusive=True))
                self.fixed_count = count
                self._own.insert(0, claim)
                return
        raise ResourceExhaustedError(f"{self.prefix}: a bundle has at most {MAX_SHARDS} shards")

    def _claim_late(self) -> None:
        drafts, self.shards = self.shards, []
        self._claim(len(drafts))
        for draft in drafts:
            self.adopt(draft, expendable=True)
            draft.delete()

    def _put_index(self, data: bytes) -> None:
        index, version = index_file(self.prefix), self._live.version if self._live else None
        # From here the shards may be live. They are ours again only on proof that they are not.
        own, self._own = self._own, []
        try:
            options = WriteOptions(None, self.durable, self._live is None, version)
            index.write_bytes(data, options)
        except Error as error:
            with suppress(PathNotFoundError):
                if index.read_bytes() == data:  # only the answer was lost
                    return
            live = live_index(self.prefix)
            may_yet_land = isinstance(error, UnavailableError) and live == self._live
            if not may_yet_land and not (live and live.num_shards == self.fixed_count):
                self._own = own
            if isinstance(error, AlreadyExistsError) and not self.overwrite:
                raise self._exists() from error
            if isinstance(error, AlreadyExistsError | AbortedError):
                raise AbortedError(
                    f"{self.prefix} was not saved: another writer saved there meanwhile"
                ) from error
            raise

    def _delete(self, files: list[Location]) -> None:
        """The first file is the claim on the others, so it goes last, and only if they did."""
        store = self.prefix.fs.capabilities
        with suppress(Error):
            for group in files[1:], files[:1]:
                threads = store.concurrency if store.thread_safe else 1
                for_each(lambda file: file.delete(missing_ok=True), group, threads)
