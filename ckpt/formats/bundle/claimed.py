"""Committing a bundle without rename, as on an object store.

The writer claims a shard count that nobody uses, by creating shard 0 only if it is absent. It
writes the shards under their final names, and puts the index only if that is unchanged.
"""

from __future__ import annotations

from contextlib import suppress

from ckpt.core.limits import MAX_SHARDS
from ckpt.errors import AbortedError, AlreadyExistsError, Error, ResourceExhaustedError
from ckpt.formats.bundle.claim import Claim, sweep_group
from ckpt.formats.bundle.commit import Commit, live_index
from ckpt.formats.bundle.file_names import (
    delete_group,
    index_file,
    shard_file,
    shard_files,
    shards_by_count,
)
from ckpt.formats.bundle.index_builder import Catalog
from ckpt.fs.contract import WriteOptions
from ckpt.fs.location import Location, NewFile
from ckpt.fs.temp_names import temporary_name
from ckpt.storage.temp_files import sweep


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
        self._live_count = self._live.num_shards if self._live else 0
        self._avoided = {self._live_count}
        self._temporary = prefix.parent / temporary_name()
        self._drafts: list[Location] = []
        self._claim: Claim | None = None
        self._sweep()
        if num_shards is not None:
            self._claim_count(num_shards)

    def add_shard(self, size_hint: int | None = None) -> NewFile:
        return self._next_name().create(WriteOptions(size_hint, self.durable))

    def finish_shard(self, file: NewFile) -> None:
        if self._claim:
            self._claim.confirm()
        file.commit()

    def adopt(self, file: Location, *, expendable: bool) -> None:
        if file != (name := self._next_name()):  # a worker writes straight to its shard's name
            file.copy(name)

    def publish(self, catalog: Catalog) -> None:
        claim = self._claim or self._claim_late()
        while len(self.shards) < len(claim.files):
            self._widen(catalog)
        try:
            claim.publish(
                index_file(self.prefix),
                catalog.encode(len(claim.files)),
                version=self._live.version if self._live else None,
                replaced=shard_files(self.prefix, self._live_count or 0),
                durable=self.durable,
            )
        except (AlreadyExistsError, AbortedError) as error:
            if isinstance(error, AlreadyExistsError) and not self.overwrite:
                raise self._exists() from error
            raise AbortedError(
                f"{self.prefix} was not saved: another writer got in the way ({error})"
            ) from error

    def abort(self) -> None:
        if self._claim:
            self._claim.release()
        self._delete_drafts()

    def _next_name(self) -> Location:
        if self._claim:
            self._claim.confirm()
            self.shards.append(self._claim.files[len(self.shards)])
        else:
            self._drafts.append(self._temporary.with_ending(f"-{len(self.shards)}"))
            self.shards.append(self._drafts[-1])
        return self.shards[-1]

    def _sweep(self) -> None:
        with suppress(Error):  # listing may be forbidden where writing is not
            names = self.prefix.parent.children()
            sweep(self.prefix.parent, names)
            for count, shards in shards_by_count(self.prefix, names).items():
                unused = self._live_count not in (None, count)
                if unused and sweep_group(shard_file(self.prefix, 0, count), shards):
                    self._avoided.add(count)

    def _claim_count(self, at_least: int) -> Claim:
        for count in range(at_least, MAX_SHARDS + 1):
            if count not in self._avoided:
                with suppress(AlreadyExistsError):
                    self._claim, self.fixed_count = Claim(shard_files(self.prefix, count)), count
                    return self._claim
        raise ResourceExhaustedError(f"{self.prefix}: a bundle has at most {MAX_SHARDS} shards")

    def _claim_late(self) -> Claim:
        claim, self.shards = self._claim_count(len(self._drafts)), []
        for draft in self._drafts:
            self.adopt(draft, expendable=True)
        self._delete_drafts()
        return claim

    def _delete_drafts(self) -> None:
        drafts, self._drafts = self._drafts, []
        with suppress(Error):
            delete_group(drafts)
