"""Committing where rename is atomic.

Shards are written under temporary names. Then, with the folder locked, they take their final names
and the manifest follows. On storage without locks, the final names are claimed first.
"""

from __future__ import annotations

import warnings
from contextlib import suppress

from ckpt.errors import AlreadyExistsError, Error, PathNotFoundError, UnimplementedError
from ckpt.fs.contract import WriteOptions
from ckpt.fs.location import Location
from ckpt.storage.commit.base import Commit, Manifest, WideningManifest, locked
from ckpt.storage.commit.claim import Claim
from ckpt.storage.commit.layout import Layout, Live
from ckpt.storage.commit.temp_files import Staging, sweep
from ckpt.storage.options import SaveOptions


class RenameCommit(Commit):
    def __init__(self, layout: Layout, options: SaveOptions) -> None:
        super().__init__(layout, options)
        self._alone = False
        #: Names of the old manifest's files and of ours. Those that end up unused are deleted.
        self._spent: set[str] = set()
        self._published = frozenset[str]()
        if options.tidy:
            sweep(self.folder)  # first, as the space may be needed
        self._old_manifest, self._old_shard = self._files_replaced()
        self.staging = Staging(self.folder)

    def adopt(self, file: Location, *, may_link: bool) -> None:
        """Link or copy a file, and never move it: a crash would then lose the only copy."""
        self._finish_shards()
        staged = self.staging.new_file()
        if not (may_link and try_to_link(file, staged)):
            file.copy(staged)
        inherit_permissions(self._old_shard, staged)
        if self.options.durable:
            staged.sync()
        self.shards.append(staged)

    def share(self, file: Location) -> None:
        self._finish_shards()
        file.link(staged := self.staging.new_file())
        if self.options.durable:  # the save that wrote it may not have been
            staged.sync()
        self.shards.append(staged)

    def publish(self, manifest: Manifest) -> None:
        self._finish_shards()
        with locked(self.folder) as self._alone:
            if not self.options.overwrite:
                self._check_replaceable()
            live = self.layout.to_replace()
            in_use = self._delete_unused(live, sync=True)
            if self._alone:
                self._spent |= live.names
            finished = False
            try:
                finished = self._replace(manifest, in_use)
            finally:
                # A first save leaves nothing, and has tidied the folder under this same lock.
                is_first = self._alone and live.version is None and not in_use
                if not (finished and is_first):
                    with suppress(Error):  # the next save tries again
                        self._tidy(finished)
        self.staging.close()

    def abort(self) -> None:
        super().abort()
        self.staging.close()

    def _create_shard(self, size_hint: int | None) -> None:
        self.shards.append(self.staging.new_file())
        options = WriteOptions(size_hint, self.options.durable, scratch=True)
        self._writing.append(self.shards[-1].create(options, gather=True))
        inherit_permissions(self._old_shard, self.shards[-1])

    def _files_replaced(self) -> tuple[Location | None, Location | None]:
        """The old files whose permissions the new manifest and the new shards take."""
        if self.layout.is_hidden():
            return self.layout.single, self.layout.single
        if not self.layout.manifest.exists():
            return None, None
        shard = min(self.layout.listing(), default=self.layout.manifest.name)
        return self.layout.manifest, self.folder / shard

    def _replace(self, manifest: Manifest, in_use: set[str]) -> bool:
        """Commit. Returns False if the new version is safe, but the last steps failed."""
        names = self._choose_names(len(self.shards), in_use, self._reserve)
        if not self._bridge(manifest, names):
            self._widen(manifest, len(names))
            self._put_in_place(manifest, names)
            return True
        try:
            self._put_in_place(manifest, next(self.layout.candidates(len(self.shards))))
        except Error as error:
            warnings.warn(f"{self.layout.path} is saved, but not tidied up: {error}", stacklevel=2)
            return False
        return True

    def _reserve(self, files: list[Location]) -> bool:
        if not self._alone:
            try:
                Claim(files)
            except AlreadyExistsError:
                return False
        self._spent.update(file.name for file in files)
        return True

    def _bridge(self, manifest: Manifest, names: list[str]) -> bool:
        """Whether the shards were committed by hard links, which spares adding any."""
        if len(names) == len(self.shards) or not isinstance(manifest, WideningManifest):
            return False
        data = manifest.bridge(self.shards, [self.folder / name for name in names])
        if data is not None:
            self._swap(self._stage(data))
        return data is not None

    def _put_in_place(self, manifest: Manifest, names: list[str]) -> None:
        staged = self._stage(manifest.encode(names))
        self._spent.update(names)
        for shard, name in zip(self.shards, names, strict=True):
            shard.rename(self.folder / name)
        self._swap(staged)
        self._delete_single()
        self._published = frozenset(names)

    def _stage(self, data: bytes) -> Location:
        file = self.staging.new_file()
        file.write_bytes(data, WriteOptions(durable=self.options.durable, scratch=True))
        inherit_permissions(self._old_manifest, file)
        return file

    def _swap(self, staged: Location) -> None:
        """The shards' names must be safe before the manifest's, and that before old shards go."""
        self._sync()
        if not self._alone:  # another writer may have committed meanwhile
            self._spent |= self.layout.live().names
        staged.rename(self.layout.manifest)
        self.staging.forget(staged)
        self._sync()

    def _tidy(self, finished: bool) -> None:
        # Without the lock, another writer may yet delete the single file and need our manifest.
        if not finished and self._alone and self.layout.single:
            self.layout.delete_hidden_manifest(durable=self.options.durable)
        live = self.layout.live()
        # The new shards stay even if a faulty layout overlooks them in its own manifest.
        self._delete_unused(live._replace(names=live.names | self._published), sync=not finished)

    def _delete_unused(self, live: Live, *, sync: bool) -> set[str]:
        listing = self.layout.listing() if self.options.tidy else set()
        sync = sync and self.options.durable
        return self.layout.delete_unused(live, listing, self._spent, alone=self._alone, sync=sync)


def inherit_permissions(old: Location | None, new: Location) -> None:
    """Give a new file the old one's permissions, so that a private checkpoint stays private."""
    if old:
        with suppress(PathNotFoundError):
            old.copy_permissions(new)


def try_to_link(file: Location, name: Location) -> bool:
    with suppress(UnimplementedError):
        if file.same_store(name):
            file.link(name)
            return True
    return False
