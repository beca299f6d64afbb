"""Committing a manifest and shards that are named by their number.

STEM-00001-of-00002.SUFFIX      the usual names; or where those are in use
STEM-00001-of-00002-1.SUFFIX    and so on
"""

from __future__ import annotations

import itertools
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from ckpt.fs.location import Location, NewFile
from ckpt.storage.commit.begin import begin_commit
from ckpt.storage.commit.layout import Layout
from ckpt.storage.inner_names import require_inside
from ckpt.storage.options import SaveOptions
from ckpt.storage.versioned_files import VersionedFile

#: A shard's size, if it is known, and the function that writes it.
NewShard = tuple[int | None, Callable[[NewFile], object]]


def commit_numbered(
    manifest: Location,
    shards: Sequence[NewShard],
    encode: Callable[[list[str]], bytes],
    named: Callable[[VersionedFile], Iterable[str]],
    suffix: str,
    options: SaveOptions,
) -> None:
    """Replace `manifest` and its files. The shards' names begin with the manifest's own.

    `encode` gives the manifest's bytes for the shards' names. `named` gives the files that a
    manifest names, relative to its folder, or raises `DataLossError`. What the old manifest named
    is deleted last, unless it lies outside the folder or the new one names it too.
    """
    commit_shards(_NamedAfterManifest(manifest, suffix, named), shards, encode, options)


def commit_shards(
    layout: Layout,
    shards: Sequence[NewShard],
    encode: Callable[[list[str]], bytes],
    options: SaveOptions,
) -> None:
    with begin_commit(layout, options, len(shards)) as commit:
        for size_hint, write in shards:
            write(commit.add_shard(size_hint))
        commit.publish(_Manifest(encode))


class _Manifest(NamedTuple):
    encode: Callable[[list[str]], bytes]


class NumberedLayout(Layout):
    def __init__(self, path: Location, manifest: Location, stem: str, suffix: str) -> None:
        super().__init__(path, manifest)
        self._stem, self._suffix = stem, suffix
        self._shard = re.compile(rf"{re.escape(stem)}-\d+(-of-\d+(?:-\d+)?{re.escape(suffix)})")

    def candidates(self, count: int) -> Iterator[list[str]]:
        return (self._names(count, attempt) for attempt in itertools.count())

    def _names(self, count: int, attempt: int) -> list[str]:
        ending = f"-of-{count:05}{f'-{attempt}' if attempt else ''}{self._suffix}"
        return [f"{self._stem}-{number:05}{ending}" for number in range(1, count + 1)]

    def first_of_group(self, name: str) -> str | None:
        match = self._shard.fullmatch(name)
        return f"{self._stem}-00001{match[1]}" if match else None


class _NamedAfterManifest(NumberedLayout):
    """No other tool names files this way, so a name alone shows that ckpt wrote the file."""

    reuses_files = True

    def __init__(
        self, manifest: Location, suffix: str, named: Callable[[VersionedFile], Iterable[str]]
    ) -> None:
        super().__init__(manifest, manifest, manifest.name, suffix)
        self._named = named

    def named(self, manifest: VersionedFile) -> Iterable[str]:
        return filter(self._is_beside_manifest, map(posixpath.normpath, self._named(manifest)))

    def candidates(self, count: int) -> Iterator[list[str]]:
        """Each save has names of its own, so no two have the same manifest.

        A store's version may be a hash of the contents. A reader of an earlier save would then
        take a later one's shards for its own, and has no checksums to tell it otherwise.
        """
        while True:
            yield self._names(count, 1 + int.from_bytes(os.urandom(5), "big"))

    def is_own(self, file: Location) -> bool:
        return bool(re.match(r"-[0-9]{5,}-of-[0-9]{5}", file.name.removeprefix(self._stem)))

    def _is_beside_manifest(self, name: str) -> bool:
        """Whether it is another file in the manifest's folder or below."""
        return lies_inside(self.folder, name) and name.casefold() != self.manifest.name.casefold()


def lies_inside(folder: Location, name: str) -> bool:
    """Whether a file is in the folder or below it, and is not reached through a linked folder."""
    try:
        steps = require_inside(name).split("/")
    except ValueError:
        return False
    parents = itertools.accumulate(steps[:-1], posixpath.join)
    return not any((folder / parent).is_link() for parent in parents)
