"""One checkpoint made of several whole files, as Keras and Transformers write them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack

from ckpt.core.dtypes import Array
from ckpt.core.keys import natural_order
from ckpt.core.source import Advance, Chunk, Request, Source, TensorInfo, unobserved
from ckpt.errors import DataLossError, PathNotFoundError
from ckpt.fs.location import Location


def open_shards(
    listing: Location, format: str, names: Iterable[str], open_one: Callable[[Location], Source]
) -> Source:
    """The files that `listing` names, which lie beside it."""
    with ExitStack() as on_failure:
        shards = []
        for name in sorted(set(names), key=natural_order):
            try:
                shards.append(open_one(listing.parent / name))
            except PathNotFoundError:
                raise DataLossError(
                    f"{listing}: its shard {name!r} is missing; put it beside this file, or open "
                    "the other shards one by one"
                ) from None
            on_failure.callback(shards[-1].close)
        source = _Shards(str(listing), format, shards)
        on_failure.pop_all()
    return source


class _Shards(Source):
    def __init__(self, name: str, format: str, shards: Sequence[Source]) -> None:
        self.name, self.format, self._shards = name, format, shards
        self.checksummed = all(shard.checksummed for shard in shards)
        self._homes: dict[str, Source] = {}
        for shard in shards:
            for key in shard.order():
                if (other := self._homes.setdefault(key, shard)) is not shard:
                    raise DataLossError(
                        f"{name}: {key!r} is in both {other.name} and {shard.name}, so they are "
                        "from different saves; copy them again"
                    )
        self._infos = {key: shard.infos()[key] for key, shard in self._homes.items()}

    def infos(self) -> Mapping[str, TensorInfo]:
        return self._infos

    def check(self, keys: Sequence[str]) -> None:
        for key in keys:
            self._homes[key].check([key])

    def fill(self, requests: Sequence[Request], advance: Advance = unobserved) -> None:
        by_shard = defaultdict(list)
        for request in requests:
            by_shard[self._homes[request.key]].append(request)
        for shard, its_requests in by_shard.items():
            shard.fill(its_requests, advance)

    def chunks(self, key: str, max_elements: int) -> Iterator[Chunk]:
        return self._homes[key].chunks(key, max_elements)

    def map(self, key: str) -> Array | None:
        return self._homes[key].map(key)

    def close(self) -> None:
        for shard in self._shards:
            shard.close()
