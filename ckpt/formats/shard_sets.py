"""One checkpoint made of several whole files, as Keras and Transformers write them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing

from ckpt.core.composite import Composite
from ckpt.core.keys import natural_order
from ckpt.core.source import Source, SourceInfo
from ckpt.errors import DataLossError, PathNotFoundError
from ckpt.formats.safetensors.header import read_shard_list
from ckpt.fs.location import Location
from ckpt.storage.versioned_files import VersionedFile


def listed_files(listing: VersionedFile) -> list[Location]:
    names = sorted(set(read_shard_list(listing).values()))
    return [listing.location.parent / name for name in names]


def open_shards(
    listing: Location,
    format: str,
    names: Iterable[str],
    open_one: Callable[[VersionedFile], Source],
) -> Source:
    """The files that `listing` names, which lie beside it."""
    with ExitStack() as on_failure:
        shards = []
        for name in sorted(set(names), key=natural_order):
            try:
                file = on_failure.enter_context(closing(VersionedFile(listing.parent / name)))
            except PathNotFoundError:
                raise DataLossError(
                    f"{listing}: its shard {name!r} is missing; put it beside this file, or open "
                    "the other shards one by one"
                ) from None
            shards.append(open_one(file))
            on_failure.callback(shards[-1].close)
        source = _joined(str(listing), format, shards)
        on_failure.pop_all()
    return source


def _joined(name: str, format: str, shards: Sequence[Source]) -> Source:
    homes: dict[str, Source] = {}
    for shard in shards:
        for key in shard.infos():
            if (other := homes.setdefault(key, shard)) is not shard:
                raise DataLossError(
                    f"{name}: {key!r} is in both {other.name} and {shard.name}, so they are "
                    "from different saves; copy them again"
                )
    checksummed = all(shard.about.checksummed for shard in shards)
    return Composite.joining(SourceInfo(name, format, checksummed=checksummed), shards)
