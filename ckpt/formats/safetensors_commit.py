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
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import NamedTuple

from ckpt import errors
from ckpt.formats.folders import is_file
from ckpt.formats.options import SaveOptions
from ckpt.formats.output import new_file, prepare, taken
from ckpt.formats.safetensors_header import encode_shard_list, read_shard_list, shard_owner
from ckpt.formats.snapshot import Snapshot
from ckpt.fs.base import WriteOptions
from ckpt.fs.location import Location, NewFile
from ckpt.fs.staging import LITTER_AGE_SECONDS, Staging, is_litter

LIST_ENDING = ".index.json"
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
            with closing(Snapshot(self.list)) as snapshot:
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

    def free_names(self, count: int, live: _Live) -> Iterator[list[str]]:
        in_use = live.shards.union(self.listing())
        for round in itertools.count():
            ending = f"-of-{count:05}{f'-{round}' if round else ''}{_SUFFIX}"
            names = [f"{self._stem}-{number:05}{ending}" for number in range(1, count + 1)]
            if in_use.isdisjoint(names):
                yield names

    def delete(self, names: Sequence[str] | frozenset[str]) -> None:
        """The first shard last: it is the claim on the others. What resists is left to a sweep."""
        for name in sorted(filter(self.is_shard, names), reverse=True):
            with suppress(errors.Error):
                (self.folder / name).delete()

    def sweep(self, options: SaveOptions, locked: bool) -> None:
        """Delete what dead writers left. Without a lock, only age tells those from live ones."""
        with suppress(errors.Error):
            files = [self.folder / name for name in self.listing()]
            dead = {file.name for file in files if locked or is_litter(file)}
            unlisted = dead and dead - self.live().shards
            if litter := [name for name in unlisted if self._is_ours(self.folder / name)]:
                self.sync(options)  # a killed writer may have swapped the list without syncing
                self.delete(litter)

    def _is_ours(self, file: Location) -> bool:
        with suppress(errors.Error):
            return not file.stat().size or shard_owner(file) == self.single.name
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
        names = next(files.free_names(len(parts), live))
        (draft_list := staging.new_file()).write_bytes(_shard_list(parts, names), scratch)
        try:
            for draft, name in zip(drafts, names, strict=True):
                draft.rename(files.folder / name)
            files.sync(options)
            draft_list.rename(files.list)
        except BaseException:
            files.sweep(options, locked=True)
            raise
        files.sync(options)
        _finish(files, live, options)


def _by_claiming(files: _Files, parts: Sequence[Part], options: SaveOptions) -> None:
    plain = WriteOptions(durable=options.durable)
    files.sweep(options, locked=False)
    live, began = files.live(), time.time()
    if live.version is not None and not options.overwrite:
        raise taken(files.list)
    for names in files.free_names(len(parts), live):
        with suppress(errors.AlreadyExistsError):
            (files.folder / names[0]).write_bytes(b"", replace(plain, exclusive=True))
            break
    try:
        for part, name in zip(parts, names, strict=True):
            _write(files.folder / name, part, plain)
        if time.time() - began > LITTER_AGE_SECONDS / 2:
            raise errors.AbortedError(f"{files.list}: the save took so long that it may be swept")
    except BaseException:
        files.delete(names)
        raise
    unchanged = replace(plain, exclusive=live.version is None, if_version=live.version)
    try:
        files.list.write_bytes(_shard_list(parts, names), unchanged)
    except errors.Error as error:
        if files.live().shards != set(names):  # a put can succeed and still report a failure
            conflict = isinstance(error, errors.AlreadyExistsError | errors.AbortedError)
            if not isinstance(error, errors.UnavailableError):  # or it may yet arrive
                files.delete(names)
            if conflict and options.overwrite:
                raise errors.AbortedError(
                    f"{files.list}: another writer saved first; save again to replace that"
                ) from error
            raise
    _finish(files, live, options)


def _finish(files: _Files, replaced: _Live, options: SaveOptions) -> None:
    if is_file(files.single):
        files.retire(files.single, options)
    files.delete(replaced.shards)


def _write(file: Location, part: Part, options: WriteOptions) -> Location:
    with file.create(replace(options, size_hint=part.file_size)) as new:
        part.write(new)
    return file


def _shard_list(parts: Sequence[Part], names: Sequence[str]) -> bytes:
    files = {key: name for part, name in zip(parts, names, strict=True) for key in part.names}
    return encode_shard_list(files, sum(part.data_size for part in parts))
