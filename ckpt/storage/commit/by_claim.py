"""Committing without rename, as on an object store.

The writer claims a group of names that nobody uses, writes the shards under them, and puts the
manifest only if that is unchanged.
"""

from __future__ import annotations

from contextlib import suppress

from ckpt.errors import AbortedError, AlreadyExistsError, Error
from ckpt.fs.contract import WriteOptions
from ckpt.fs.location import Location
from ckpt.fs.temp_names import temporary_name
from ckpt.storage.commit.base import Commit, Manifest
from ckpt.storage.commit.claim import Claim, ReplacedGroup, delete_group
from ckpt.storage.commit.layout import Layout
from ckpt.storage.commit.single_file import taken
from ckpt.storage.commit.temp_files import sweep
from ckpt.storage.options import SaveOptions


class ClaimCommit(Commit):
    """Without `num_shards`, shards get temporary names and are copied once the count is known."""

    def __init__(self, layout: Layout, options: SaveOptions, num_shards: int | None) -> None:
        super().__init__(layout, options)
        self._live = layout.to_replace()
        if self._live.version is not None and not options.overwrite:
            raise taken(layout.path)
        self._in_use = self._sweep() if options.tidy else set(self._live.names)
        self._temporary = self.folder / temporary_name()
        self._drafts: list[Location] = []
        self.claim: Claim | None = None
        if num_shards is not None:
            self._choose_names(num_shards, self._in_use, self._reserve)

    def adopt(self, file: Location, *, may_link: bool) -> None:
        self._finish_shards()
        file.copy(self._next_name())

    def share(self, file: Location) -> None:
        self._finish_shards()
        file.copy_within(self._next_name())

    def publish(self, manifest: Manifest) -> None:
        self._finish_shards()
        claim = self.claim or self._claim_late()
        self._widen(manifest, len(claim.files))
        data = manifest.encode([file.name for file in claim.files])
        replaced = [ReplacedGroup(*group) for group in self.layout.groups(self._live.names)]
        try:
            claim.publish(self.layout.manifest, data, self._live.version, self.options.durable)
        except (AlreadyExistsError, AbortedError) as error:
            if isinstance(error, AlreadyExistsError) and not self.options.overwrite:
                raise taken(self.layout.path) from error
            raise AbortedError(
                f"{self.layout.path} was not saved: another writer got in the way ({error})"
            ) from error
        with suppress(Error):  # a later save sweeps what is left
            self._delete_replaced(replaced)
        # If this fails the shards stay, since another writer may yet delete the single file.
        self._delete_single()

    def abort(self) -> None:
        super().abort()
        if self.claim:
            self.claim.release()
        self._delete_drafts()

    def _create_shard(self, size_hint: int | None) -> None:
        options = WriteOptions(size_hint, self.options.durable)
        self._writing.append(self._next_name().create(options, gather=True))

    def _finish_shards(self) -> None:
        if self.claim:
            self.claim.confirm()
        super()._finish_shards()

    def _next_name(self) -> Location:
        if self.claim:
            self.shards.append(self.claim.files[len(self.shards)])
        else:
            self._drafts.append(self._temporary.with_ending(f"-{len(self.shards)}"))
            self.shards.append(self._drafts[-1])
        return self.shards[-1]

    def _sweep(self) -> set[str]:
        """Delete what dead writers left, and return the names not to claim."""
        try:
            names = self.folder.children()
        except Error:  # listing may be forbidden where writing is not
            return set(self._live.names)
        sweep(self.folder, names)
        listing = set(filter(self.layout.first_of_group, names))
        return self.layout.delete_unused(self._live, listing, set(), alone=False, sync=False)

    def _reserve(self, files: list[Location]) -> bool:
        with suppress(AlreadyExistsError):
            self.claim, self.fixed_count = Claim(files), len(files)
        return self.claim is not None

    def _claim_late(self) -> Claim:
        self._choose_names(len(self._drafts), self._in_use, self._reserve)
        assert self.claim is not None
        self.shards = []
        for draft in self._drafts:
            self.adopt(draft, may_link=True)
        self._delete_drafts()
        return self.claim

    def _delete_drafts(self) -> None:
        drafts, self._drafts = self._drafts, []
        with suppress(Error):
            delete_group(drafts)

    def _delete_replaced(self, replaced: list[ReplacedGroup]) -> None:
        kept: set[Location] = set()
        if replaced and self.layout.reuses_files:
            if not (live := self.layout.live()).readable:
                return
            kept = {self.folder / name for name in live.names}
        for group in replaced:
            with suppress(Error):
                group.delete(kept)
