"""Changing many files of a folder at once, from a draft that lies in it.

1. The draft gets the new files, and then a record of the swap. That record is the commit point.
2. The old manifests are deleted, so that no other program loads a mixture.
3. The other old files are deleted, and the other new ones are linked or copied into place.
4. The new manifests follow. The record is deleted, and then the draft.

While the record exists, ckpt reads the folder as it will be, and any writer first repeats 2 to 4.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from ckpt.core.parsing import dump_json, parse_json
from ckpt.errors import Error, FailedPreconditionError, PathNotFoundError, PermissionDeniedError
from ckpt.fs.contract import WriteOptions
from ckpt.fs.location import Location
from ckpt.fs.operations.compare import same_content
from ckpt.fs.operations.permissions import access_to, narrow
from ckpt.fs.operations.trees import delete_tree
from ckpt.fs.overlaid import overlaid
from ckpt.fs.temp_names import is_draft_folder
from ckpt.storage.commit.base import locked
from ckpt.storage.commit.by_rename import inherit_permissions, try_to_link
from ckpt.storage.commit.numbered_shards import lies_inside
from ckpt.storage.commit.temp_files import sweep

RECORD = ".ckpt-swap"

_FIELDS = "new", "old", "manifests", "blocked"
_PLACEHOLDER = b"ckpt is replacing this file. If it was killed: ckpt convert DIR DIR/ --force\n"


@dataclass(frozen=True)
class Swap:
    """Names are relative to the folder, and to the draft alike."""

    draft: Location
    new: Sequence[str]
    old: Sequence[str]
    #: The names that make a library load the folder, in the order in which they may appear.
    manifests: Sequence[str]
    #: The old manifests in whose absence a library would load other weights. A placeholder that
    #: does not load stands in for each meanwhile.
    blocked: Sequence[str] = ()

    @property
    def folder(self) -> Location:
        return self.draft.parent

    def outcome(self) -> Location:
        """The folder as it will be, to read from."""
        return overlaid(self.folder, self.draft, self.new, self.old)

    def commit(self, durable: bool) -> None:
        if durable:
            _sync_above(self.folder, [f"{self.draft.name}/{name}" for name in self.new])
        record = dump_json({name: list(getattr(self, name)) for name in _FIELDS}, "the record")
        (self.draft / RECORD).write_bytes(record.encode(), WriteOptions(durable=durable))

    def finish(self, durable: bool) -> None:
        try:
            with locked(self.folder):  # which holds Ctrl-C back too
                self._exchange(durable)
                (self.draft / RECORD).delete(missing_ok=True)
                if durable:
                    self.draft.sync()
        except Error as error:
            raise type(error)(
                f"{error}. ckpt reads the new model in {self.folder}, and the next write to that "
                "folder puts its files in place"
            ) from error
        with suppress(Error):  # the next write tries again
            delete_tree(self.draft)
            for parent in {(self.folder / name).parent for name in self.manifests}:
                sweep(parent)  # of a writer that was killed as it put a file there

    def is_overtaken(self) -> bool:
        """Whether another program has written one of the names since, which must then stay."""
        since = (self.draft / RECORD).stat().mtime_ns
        return any(
            (found := (self.folder / name).find())
            and found.mtime_ns > since
            and not (found.size == len(_PLACEHOLDER) and name in self.blocked)
            and not (name in self.new and same_content(self.draft / name, self.folder / name))
            for name in {*self.new, *self.old, *self.manifests}
        )

    def _exchange(self, durable: bool) -> None:
        def delete(names: Collection[str]) -> None:
            for name in names:
                (self.folder / name).delete(missing_ok=True)
            if durable:
                _sync_above(self.folder, names)

        if {*self.old} <= {*self.new} and len(self.new) == 1:  # one file needs no gap
            self._put(self.new, durable)
            return
        for name in reversed(self.manifests):
            if name in self.blocked:
                (self.folder / name).write_bytes(_PLACEHOLDER, WriteOptions(durable=durable))
            elif name in self.old or name in self.new:
                delete([name])
        delete([name for name in self.old if name not in self.manifests])
        self._put([name for name in self.new if name not in self.manifests], durable)
        for name in filter(self.new.__contains__, self.manifests):
            self._put([name], durable)
        delete([name for name in self.blocked if name not in self.new])

    def _put(self, names: Collection[str], durable: bool) -> None:
        for name in names:
            file, target = self.draft / name, self.folder / name
            _make_like(target.parent, file.parent)
            # A link needs a free name, so it is made in the draft and then renamed.
            (link := self.draft / f"{RECORD}-link").delete(missing_ok=True)
            if try_to_link(file, link):
                link.rename(target)
            else:
                copy_in(file, target, durable)
                inherit_permissions(file, target)
        if durable:
            _sync_above(self.folder, names)


def unfinished_swap(folder: Location, listing: Iterable[str]) -> Swap | None:
    """The swap that has committed in a folder, if it is under way or its writer was killed."""
    for name in sorted(filter(is_draft_folder, listing)):
        # A draft is private until it commits, and may be finished and deleted at any time.
        with suppress(PathNotFoundError, PermissionDeniedError, FailedPreconditionError):
            if (swap := _recorded(folder / name)) and not swap.is_overtaken():
                return swap
    return None


def copy_in(file: Location, target: Location, durable: bool) -> None:
    file.copy(target)
    if durable:
        target.sync()


def _recorded(draft: Location) -> Swap | None:
    with suppress(ValueError, KeyError, TypeError):
        record = parse_json((draft / RECORD).read_bytes())
        lists = [list(record[name]) for name in _FIELDS]
        is_inside = all(lies_inside(draft.parent, name) for names in lists for name in names)
        return Swap(draft, *lists) if is_inside else None
    return None


def _make_like(folder: Location, drafted: Location) -> None:
    if folder.fs.capabilities.directories and not folder.exists():
        _make_like(folder.parent, drafted.parent)
        folder.make_dirs()
        narrow(folder, access_to(drafted))


def _sync_above(folder: Location, names: Iterable[str]) -> None:
    """Sync the folders that lead to these files, the deepest first."""
    steps = [name.split("/") for name in names]
    above = {"/".join(each[:count]) for each in steps for count in range(len(each))}
    for path in sorted(above, reverse=True):
        with suppress(PathNotFoundError):
            (folder / path if path else folder).sync()
