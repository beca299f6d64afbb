"""The names of a bundle's files, and deleting them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

from ckpt.errors import PathNotFoundError
from ckpt.fs.location import Location
from ckpt.storage.commit.base import locked as locked
from ckpt.storage.commit.claim import delete_all, delete_group

_SHARD = re.compile(r"(.*)\.data-([0-9]{5})-of-([0-9]{5})", re.DOTALL)
_OTHER = re.compile(r"(.*)\.(?:index|meta)", re.DOTALL)


def index_file(prefix: Location) -> Location:
    return prefix.with_ending(".index")


def shard_name(prefix: str, number: int, count: int) -> str:
    return f"{prefix}.data-{number:05d}-of-{count:05d}"


def shard_file(prefix: Location, number: int, count: int) -> Location:
    return prefix.with_ending(shard_name("", number, count))


def shard_files(prefix: Location, count: int) -> list[Location]:
    return [shard_file(prefix, number, count) for number in range(count)]


def prefix_of(name: str) -> str | None:
    """The prefix in the name of an index, a shard or a `.meta` file."""
    match = _SHARD.fullmatch(name) or _OTHER.fullmatch(name)
    return match[1] if match else None


def is_shard(name: str) -> bool:
    return _SHARD.fullmatch(name) is not None


def shard_count(prefix: str, name: str) -> int | None:
    """The count in `name`, if that is the name of one of the prefix's shards."""
    match = _SHARD.fullmatch(name) if name.startswith(prefix) else None
    return int(match[3]) if match and match[1] == prefix else None


def shards_by_count(prefix: Location, names: Iterable[str]) -> dict[int, list[Location]]:
    """The prefix's shards in a listing of its folder, in order, by the count in their names."""
    found, folder, start = defaultdict(list), prefix.parent, prefix.name
    for name in sorted(names):
        if (count := shard_count(start, name)) is not None:
            found[count].append(folder / name)
    return dict(found)


def delete_bundle(*prefixes: Location, durable: bool = True, shards: Iterable[str] = ()) -> None:
    """Delete the indexes first, so that no reader finds one without its data.

    The names of the `shards`, if they are known, spare it listing the folder.
    """
    by_folder = defaultdict(list)
    for prefix in prefixes:
        by_folder[prefix.parent].append(prefix)
    for folder, inside in by_folder.items():
        with suppress(PathNotFoundError), locked(folder):
            delete_all([index_file(prefix) for prefix in inside])
            if durable:
                folder.sync()
            names = defaultdict(list)
            for name in shards or folder.children():
                names[prefix_of(name)].append(name)
            for prefix in inside:
                for group in shards_by_count(prefix, names[prefix.name]).values():
                    delete_group(group)
