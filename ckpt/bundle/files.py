"""The names of a bundle's files."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable

from ckpt.fs.location import Location

_SHARD = re.compile(r"(.*)\.data-([0-9]{5})-of-([0-9]{5})", re.DOTALL)
_OTHER = re.compile(r"(.*)\.(?:index|meta)", re.DOTALL)


def index_file(prefix: Location) -> Location:
    return prefix.with_ending(".index")


def shard_file(prefix: Location, number: int, count: int) -> Location:
    return prefix.with_ending(f".data-{number:05d}-of-{count:05d}")


def prefix_of(name: str) -> str | None:
    """The prefix in the name of an index, a shard or a `.meta` file."""
    match = _SHARD.fullmatch(name) or _OTHER.fullmatch(name)
    return match[1] if match else None


def shards_by_count(prefix: Location, names: Iterable[str]) -> dict[int, list[Location]]:
    """The prefix's shards in a listing of its folder, by the count in their names.

    Shard 0 comes last, the order for deleting: on an object store it is the claim on the others.
    """
    found = defaultdict(list)
    for name in sorted(names, reverse=True):
        if (match := _SHARD.fullmatch(name)) and match[1] == prefix.name:
            found[int(match[3])].append(prefix.parent / name)
    return dict(found)


def delete_bundle(prefix: Location) -> None:
    """Delete the index first, so that no reader finds one without its data."""
    index_file(prefix).delete(missing_ok=True)
    if (folder := prefix.parent).exists():
        folder.sync()
        for shards in shards_by_count(prefix, folder.children()).values():
            for shard in shards:
                shard.delete(missing_ok=True)
