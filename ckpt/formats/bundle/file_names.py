"""The names of a bundle's files, and deleting them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress

from ckpt.core.threads import for_each
from ckpt.errors import PathNotFoundError, UnimplementedError
from ckpt.fs.location import Location

_SHARD = re.compile(r"(.*)\.data-([0-9]{5})-of-([0-9]{5})", re.DOTALL)
_OTHER = re.compile(r"(.*)\.(?:index|meta)", re.DOTALL)


def index_file(prefix: Location) -> Location:
    return prefix.with_ending(".index")


def shard_file(prefix: Location, number: int, count: int) -> Location:
    return prefix.with_ending(f".data-{number:05d}-of-{count:05d}")


def shard_files(prefix: Location, count: int) -> list[Location]:
    return [shard_file(prefix, number, count) for number in range(count)]


def prefix_of(name: str) -> str | None:
    """The prefix in the name of an index, a shard or a `.meta` file."""
    match = _SHARD.fullmatch(name) or _OTHER.fullmatch(name)
    return match[1] if match else None


def shards_by_count(prefix: Location, names: Iterable[str]) -> dict[int, list[Location]]:
    """The prefix's shards in a listing of its folder, in order, by the count in their names."""
    found, folder, start = defaultdict(list), prefix.parent, prefix.name
    for name in sorted(name for name in names if name.startswith(start)):
        if (match := _SHARD.fullmatch(name)) and match[1] == start:
            found[int(match[3])].append(folder / name)
    return dict(found)


def locked(folder: Location) -> AbstractContextManager[object]:
    """Keeps other writers from naming or deleting bundles in the folder, if the storage can."""
    try:
        return folder.lock()
    except UnimplementedError:
        return nullcontext()


def delete_bundle(*prefixes: Location, durable: bool = True) -> None:
    """Delete the indexes first, so that no reader finds one without its data."""
    by_folder = defaultdict(list)
    for prefix in prefixes:
        by_folder[prefix.parent].append(prefix)
    for folder, inside in by_folder.items():
        with suppress(PathNotFoundError), locked(folder):
            _delete([index_file(prefix) for prefix in inside])
            if durable:
                folder.sync()
            names = defaultdict(list)
            for name in folder.children():
                names[prefix_of(name)].append(name)
            for prefix in inside:
                for shards in shards_by_count(prefix, names[prefix.name]).values():
                    delete_group(shards)


def delete_group(files: Sequence[Location]) -> None:
    """On an object store the first file is the claim on the others, so it goes after they have."""
    _delete(files[1:])
    _delete(files[:1])


def _delete(files: Sequence[Location]) -> None:
    if files:
        store = files[0].fs.capabilities
        threads = store.concurrency if store.thread_safe and not store.atomic_rename else 1
        for_each(lambda file: file.delete(missing_ok=True), files, threads)
