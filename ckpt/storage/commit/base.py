"""What the two ways of committing share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import ExitStack, contextmanager, suppress
from typing import Protocol

from ckpt.errors import ResourceExhaustedError, UnimplementedError
from ckpt.fs.abandoning import stop_if_abandoned
from ckpt.fs.location import Location, NewFile
from ckpt.storage.commit.layout import Layout
from ckpt.storage.commit.single_file import check_replaceable
from ckpt.storage.options import SaveOptions


def can_rename(folder: Location) -> bool:
    """The rule that chooses between committing by rename and by claim."""
    return folder.fs.capabilities.atomic_rename


def can_share(file: Location, folder: Location) -> bool:
    """Whether `Commit.share` may work. Only trying tells whether a disk has hard links."""
    by_copy = folder.fs.capabilities.server_side_copy
    return file.same_store(folder) and (can_rename(folder) or by_copy)


@contextmanager
def locked(folder: Location) -> Iterator[bool]:
    """Keeps other writers from naming or deleting files in the folder. Gives whether it can."""
    with ExitStack() as held:
        alone = False
        if can_rename(folder):  # writers that claim take no lock
            with suppress(UnimplementedError):
                held.enter_context(folder.lock())
                alone = True
        yield alone


class Manifest(Protocol):
    """A new manifest, complete but for the names of its shards."""

    def encode(self, names: list[str], /) -> bytes: ...


class WideningManifest(ABC):
    """What a `Manifest` adds if the only other names for its shards are those of more shards."""

    @abstractmethod
    def widen(self, commit: Commit) -> None:
        """Add one shard."""

    @abstractmethod
    def bridge(self, shards: Sequence[Location], links: Sequence[Location]) -> bytes | None:
        """Give the shards these second names, and return a manifest for them. None if it cannot.

        That manifest is committed first, which frees the usual names.
        """


class Commit(ABC):
    """New shards on their way to a checkpoint. It ends with `publish`, or else with `abort`."""

    #: The shard count, if it had to be fixed before writing.
    fixed_count: int | None = None

    def __init__(self, layout: Layout, options: SaveOptions) -> None:
        self.layout, self.options, self.folder = layout, options, layout.folder
        #: The shards so far, wherever they are for now.
        self.shards: list[Location] = []
        self._writing: list[NewFile] = []
        self._check_replaceable()
        self.folder.make_dirs(durable=options.durable)

    def __enter__(self) -> Commit:
        return self

    def __exit__(self, *exception: object) -> None:
        self.abort()

    def add_shard(self, size_hint: int | None = None) -> NewFile:
        """Finish the shard before, and start the next."""
        return self.add_shards([size_hint])[0]

    def add_shards(self, size_hints: Sequence[int | None]) -> list[NewFile]:
        """`add_shard` for several, which may then be written at once."""
        self._finish_shards()
        for size_hint in size_hints:
            self._create_shard(size_hint)
        return list(self._writing)

    @abstractmethod
    def adopt(self, file: Location, *, may_link: bool) -> None:
        """Take a copy of a finished file as the next shard, or a hard link if that is allowed."""

    @abstractmethod
    def share(self, file: Location) -> None:
        """`adopt` without sending the file's bytes, or else raise `UnimplementedError`."""

    @abstractmethod
    def publish(self, manifest: Manifest) -> None:
        """Make the shards and their manifest the checkpoint. After a failure, call `abort`."""

    def abort(self) -> None:
        """Delete whatever no manifest names. Never raises."""
        for file in self._writing:
            file.abort()

    @abstractmethod
    def _create_shard(self, size_hint: int | None) -> None:
        """Add a file to `_writing`."""

    def _finish_shards(self) -> None:
        for file in self._writing:
            file.commit()
        self._writing = []
        stop_if_abandoned()  # every `publish` comes by here before it changes anything

    def _check_replaceable(self) -> None:
        if self.layout.single:
            check_replaceable(self.layout.single, self.options)
        check_replaceable(self.layout.manifest, self.options, known_as=self.layout.path)

    def _choose_names(
        self, count: int, in_use: Set[str], reserve: Callable[[list[Location]], bool]
    ) -> list[str]:
        """The first free group that `reserve` gets hold of."""
        for names in self.layout.candidates(count):
            if in_use.isdisjoint(names) and reserve([self.folder / name for name in names]):
                return names
        raise ResourceExhaustedError(f"{self.layout.path}: no names are free for {count} shards")

    def _widen(self, manifest: Manifest, count: int) -> None:
        while len(self.shards) < count:
            assert isinstance(manifest, WideningManifest)
            manifest.widen(self)
            self._finish_shards()

    def _delete_single(self) -> None:
        """Delete the single file, which hides the new manifest from readers."""
        if self.layout.single and self.layout.is_hidden():
            self.layout.single.delete(missing_ok=True)
            self._sync()

    def _sync(self) -> None:
        if self.options.durable:
            self.folder.sync()
