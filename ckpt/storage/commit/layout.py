"""What the commit knows of a format: which files make up a checkpoint, and which are unused."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Set
from contextlib import closing, suppress
from typing import NamedTuple

from ckpt.errors import (
    DataLossError,
    Error,
    PathNotFoundError,
    PermissionDeniedError,
    UnimplementedError,
)
from ckpt.fs.location import Location
from ckpt.storage.commit.claim import delete_group, sweep_group
from ckpt.storage.commit.temp_files import is_litter
from ckpt.storage.versioned_files import VersionedFile


class Live(NamedTuple):
    """The manifest that is in place."""

    #: The manifest's version, or None if there is no manifest.
    version: str | None
    #: The files that it names.
    names: frozenset[str] = frozenset()
    #: A manifest that is not readable may name any file.
    readable: bool = True


class Layout(ABC):
    """The files of one checkpoint. Their names are relative to the manifest's folder.

    The names for one save's shards form a group. A format supplies the first four methods.
    """

    #: One file that holds the whole checkpoint, if the format has that form. While it exists,
    #: readers ignore the manifest.
    single: Location | None = None
    #: Whether a new manifest may go on naming files of the one that it replaces.
    reuses_files = False

    def __init__(self, path: Location, manifest: Location) -> None:
        """`path` is what the user calls the checkpoint."""
        self.path, self.manifest, self.folder = path, manifest, manifest.parent

    @abstractmethod
    def named(self, manifest: VersionedFile) -> Iterable[str]:
        """The files that go when this manifest goes. `DataLossError` if it cannot be read."""

    @abstractmethod
    def candidates(self, count: int) -> Iterator[list[str]]:
        """Groups of names for `count` shards, the usual one first.

        Only a format with a `WideningManifest` may offer more names than there are shards.
        """

    @abstractmethod
    def first_of_group(self, name: str) -> str | None:
        """The first name in the group of `name`. None if no shard of this checkpoint has it."""

    def is_own(self, file: Location) -> bool:
        """Whether ckpt wrote this file, which has a shard's name, for this checkpoint."""
        return True

    def refuse_foreign_manifest(self) -> None:
        """Raise if the manifest, which cannot be read, is not damaged but another program's."""
        return

    def live(self) -> Live:
        try:
            with closing(VersionedFile(self.manifest)) as manifest:
                try:
                    return Live(manifest.version, frozenset(self.named(manifest)))
                except (DataLossError, UnimplementedError):
                    return Live(manifest.version, readable=False)
        except PathNotFoundError:
            return Live(None)

    def to_replace(self) -> Live:
        """`live`, for a writer that is about to put its own manifest there."""
        live = self.live()
        if not live.readable:
            with suppress(PermissionDeniedError):  # a grant to write need not allow listing
                self.refuse_foreign_manifest()
        return live

    def listing(self) -> set[str]:
        """The files that have a shard's name."""
        with suppress(PathNotFoundError):
            return set(filter(self.first_of_group, self.folder.children()))
        return set()

    def groups(self, names: Iterable[str]) -> Iterator[tuple[Location | None, list[Location]]]:
        """Each group's first name, with its files in order. A file of no group comes alone."""
        groups = defaultdict(list)
        for name in sorted(names):
            if first := self.first_of_group(name):
                groups[first].append(self.folder / name)
            else:
                yield None, [self.folder / name]
        for first, files in groups.items():
            yield self.folder / first, files

    def is_hidden(self) -> bool:
        """Whether the single file exists."""
        found = self.single.find() if self.single else None
        return found is not None and not found.is_dir

    def delete_hidden_manifest(self, *, durable: bool) -> frozenset[str]:
        """Delete the manifest if the single file hides it, and return the files that it named."""
        live = self.live()
        if live.version is None or not self.is_hidden():
            return frozenset()
        self.manifest.delete(missing_ok=True)
        if durable:
            self.folder.sync()
        return live.names

    def delete_unused(
        self, live: Live, listing: Set[str], spent: Set[str], *, alone: bool, sync: bool
    ) -> set[str]:
        """Delete what `live` does not name: the `spent` files, and dead writers' in `listing`.

        A caller that is `alone` holds the folder's lock, so every other writer with shards here is
        dead. Otherwise only age tells. With `sync`, the manifest is first made safe, since its
        writer may have died before that and a power cut could bring the old one back.

        Returns the names that are still in use, or that other writers may be deleting too.
        """
        in_use = {*live.names, *listing}
        if not live.readable:
            return in_use
        unused, unknown = set(spent - live.names), listing - live.names - spent
        if alone:
            unused.update(name for name in unknown if self.is_own(self.folder / name))
        else:
            self._sweep_by_age(unknown, live)
        if unused and sync:
            self.folder.sync()
        for _, files in self.groups(unused):
            with suppress(Error):  # a later save tries again
                delete_group(files)
                in_use -= {file.name for file in files}
        return in_use

    def _sweep_by_age(self, names: Set[str], live: Live) -> None:
        for first, files in self.groups(names):
            with suppress(Error):
                if not first or first.name in live.names or not is_litter(files[0]):
                    continue
                if all(map(self.is_own, files)):
                    sweep_group(first, files)
