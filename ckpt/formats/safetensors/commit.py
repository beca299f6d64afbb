"""Replacing a safetensors checkpoint, so that a reader finds wholly the old or wholly the new.

    model.safetensors                       the checkpoint, if it exists; otherwise
    model.safetensors.index.json            the list of
    model-00001-of-00002.safetensors        its shards, or where those names are in use
    model-00001-of-00002-1.safetensors

New shards take free names, then the list is swapped, then what was replaced is deleted. The only
files ever deleted are named like shards, and either were listed or say that ckpt wrote them.
"""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import NamedTuple

from ckpt import errors
from ckpt.formats.bundle.claim import Claim, is_mark, sweep_group
from ckpt.formats.folders import is_file
from ckpt.formats.probe import LIST_ENDING
from ckpt.formats.safetensors.header import encode_shard_list, read_shard_list, shard_owner
from ckpt.fs.contract import WriteOptions
from ckpt.fs.location import Location, NewFile
from ckpt.storage.options import SaveOptions
from ckpt.storage.single_file import new_file, prepare, taken
from ckpt.storage.temp_files import Staging, is_litter
from ckpt.storage.versioned_files import VersionedFile

_SUFFIX = ".safetensors"


class Part(NamedTuple):
    """One file, ready to be written."""

    names: list[str]
    data_size: int
    file_size: int
    write: Callable[[NewFile], None]


class _Live(NamedTuple):
    """The list that is in place: its version, None if there is none, and its shards."""

    version: str | None
    shards: frozenset[str]


class _Files:
    """The files of one checkpoint."""

    def __init__(self, single: Location) -> None:
        self.single, self.folder, self.list = single, single.parent, single.with_ending(LIST_ENDING)
        name = single.name
        self._stem = name[: -len(_SUFFIX)] if name.lower().endswith(_SUFFIX) else name
        self.is_shard = re.compile(rf"{re.escape(self._stem)}-\d+-of-\d+(-\d+)?{_SUFFIX}").fullmatch

    def refuse_if_taken(self, options: SaveOptions) -> None:
        for file in () if options.overwrite else (self.single, self.list):
            if is_file(file):
                raise taken(file)

    def live(self) -> _Live:
        try:
            with closing(VersionedFile(self.list)) as snapshot:
                with suppress(errors.DataLossError):
                    return _Live(snapshot.version, frozenset(read_shard_list(snapshot).values()))
                return _Live(snapshot.version, frozenset())
        except (errors.PathNotFoundError, errors.InvalidArgumentError):  # the name is too long
            return _Live(None, frozenset())

    def listing(self) -> list[str]:
        """The names of the files that look like shards."""
        with suppress(errors.PathNotFoundError):
            return list(filter(self.is_shard, self.folder.children()))
        return []

    def free_names(self, count: int, in_use: frozenset[str]) -> Iterator[list[str]]:
        for round in itertools.count():
            ending = f"-of-{count:05}{f'-{round}' if round else ''}{_SUFFIX}"
            names = [f"{self._stem}-{number:05}{ending}" for number in range(1, count + 1)]
            if in_use.isdisjoint(names):
                yield names

    def delete(self, names: Sequence[str] | frozenset[str]) -> None:
        """The first shard last, as it may be a claim. What resists is left to a sweep."""
        for name in sorted(filter(self.is_shard, names), reverse=True):
            with suppress(errors.Error):
                (self.folder / name).delete()

    def sweep(self, options: SaveOptions, locked: bool) -> list[str]:
        """Delete what dead writers left, and return the listing from before that."""
        listing = self.listing()
        with suppress(errors.Error):
            unlisted = set(listing) - self.live().shards if listing else set()
            if not locked:
                self._sweep_by_age(unlisted)
            elif dead := [name for name in unlisted if self._is_ours(self.folder / name)]:
                self.sync(options)  # a dead writer's list may not be safe yet
                self.delete(dead)
        return listing

    def _sweep_by_age(self, names: set[str]) -> None:
        groups = defaultdict(list)
        for name in sorted(names):
            first = f"{self._stem}-00001-of-{name.rpartition('-of-')[2]}"
            groups[first].append(self.folder / name)
        for first, group in groups.items():
            if is_litter(group[0]) and all(map(self._is_ours, group)):
                sweep_group(self.folder / first, group)

    def _is_ours(self, file: Location) -> bool:
        with suppress(errors.Error):
            return not file.stat().size or is_mark(file) or shard_owner(file) == self.single.name
        return False

    def lock(self, held: ExitStack) -> bool:
        """Keep other writers out until `held` closes, if the storage can."""
        with suppress(errors.UnimplementedError):
            if self.folder.fs.capabilities.atomic_rename:
                held.enter_context(self.folder.lock())
                return True
        return False

    def retire(self, file: Location, options: SaveOptions) -> None:
        """Delete the file, for good, before the shards that depend on that."""
        file.delete(missing_ok=True)
        self.sync(options)

    def sync(self, options: SaveOptions) -> None:
        if options.durable:
            self.folder.sync()


def commit_single(target: Location, part: Part, options: SaveOptions) -> None:
    files = _Files(target)
    with new_file(target, options, part.file_size) as file:
        part.write(file)
    with ExitStack() as held, suppress(errors.PermissionDeniedError):  # to list, or to delete
        locked = files.lock(held)
        # Unless a writer of shards has come since, and deleted the single file in its turn.
        if (live := files.live()).version is not None and target.exists():
            files.retire(files.list, options)
            files.delete(live.shards)
        files.sweep(options, locked)


def commit_shards(target: Location, parts: Sequence[Part], options: SaveOptions) -> None:
    files = _Files(target)
    prepare(target, options)
    with ExitStack() as held:
        lockable = files.lock(held)
    (_by_renaming if lockable else _by_claiming)(files, parts, options)


def _by_renaming(files: _Files, parts: Sequence[Part], options: SaveOptions) -> None:
    scratch = WriteOptions(durable=options.durable, scratch=True)
    with closing(Staging(files.folder)) as staging, ExitStack() as held:
        drafts = [_write(staging.new_file(), part, scratch) for part in parts]
        files.lock(held)
        files.refuse_if_taken(options)
        files.sweep(options, locked=True)
        live = files.live()
        names = next(files.free_names(len(parts), live.shards.union(files.listing())))
        (draft_list := staging.new_file()).write_bytes(_shard_list(parts, names), scratch)
        try:
            for draft, name in zip(drafts, names, strict=True):
                draft.rename(files.folder / name)
            files.sync(options)
            draft_list.rename(files.list)
            files.sync(options)
            _retire_single(files, options)
        except BaseException:
            with suppress(errors.Error):
                if is_file(files.single):  # which is still the checkpoint, and hides the list
                    files.retire(files.list, options)
            files.sweep(options, locked=True)
            raise
        files.delete(live.shards)


def _by_claiming(files: _Files, parts: Sequence[Part], options: SaveOptions) -> None:
    listing, live = files.sweep(options, locked=False), files.live()
    if live.version is not None and not options.overwrite:
        raise taken(files.list)
    for names in files.free_names(len(parts), live.shards.union(listing)):
        with suppress(errors.AlreadyExistsError):
            claim = Claim([files.folder / name for name in names])
            break
    try:
        for part, shard in zip(parts, claim.files, strict=True):
            with shard.create(WriteOptions(part.file_size, options.durable)) as file:
                part.write(file)
                claim.confirm()
        claim.publish(
            files.list,
            _shard_list(parts, names),
            version=live.version,
            replaced=[files.folder / name for name in sorted(filter(files.is_shard, live.shards))],
            durable=options.durable,
        )
    except errors.AlreadyExistsError as error:
        if not options.overwrite:
            raise taken(files.list) from error
        raise errors.AbortedError(
            f"{files.list}: another writer saved first; save again to replace that"
        ) from error
    finally:
        claim.release()
    # If this fails the shards stay: without a lock, another writer may yet delete the single file.
    _retire_single(files, options)


def _retire_single(files: _Files, options: SaveOptions) -> None:
    if is_file(files.single):
        files.retire(files.single, options)


def _write(file: Location, part: Part, options: WriteOptions) -> Location:
    with file.create(replace(options, size_hint=part.file_size)) as new:
        part.write(new)
    return file


def _shard_list(parts: Sequence[Part], names: Sequence[str]) -> bytes:
    files = {key: name for part, name in zip(parts, names, strict=True) for key in part.names}
    return encode_shard_list(files, sum(part.data_size for part in parts))
