"""Edits of the keys alone: dropping, renaming, and putting one tensor in another's place."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property

from ckpt.core.composite import Composite
from ckpt.core.keys import ATTRIBUTES, OBJECT_GRAPH_KEY, VALUE_SUFFIX, encode_key, some
from ckpt.core.selection import Patterns, select
from ckpt.core.source import (
    Chunk,
    Request,
    Source,
    cut,
    has_object_graph,
)
from ckpt.edits.optimizer_keys import moving_averages
from ckpt.edits.rules import refusal
from ckpt.edits.view import Edited
from ckpt.errors import DataLossError, InvalidArgumentError, KeyNotFoundError


def selected(source: Source, include: Patterns, exclude: Patterns) -> Source:
    if include is None and exclude is None:
        return source
    keys = select(source.infos(), include, exclude, source.name)
    return rekeyed(source, {key: key for key in keys})


def without(source: Source, keys: Collection[str]) -> Source:
    if not keys:
        return source
    return rekeyed(source, {key: key for key in source.infos() if key not in keys})


def rekeyed(source: Source, new_keys: Mapping[str, str], *, salvaged: bool = False) -> Source:
    """The tensors in `new_keys`, under the names it gives, with the object graph made to match.

    The graph is dropped if it cannot describe the new names. With `salvaged` it may name tensors
    that the source does not list.
    """
    origins = _origins(source, new_keys)
    if new_keys.get(OBJECT_GRAPH_KEY) == OBJECT_GRAPH_KEY and has_object_graph(source):
        fates = {key: new_keys.get(key) for key in source.infos() if in_graph(key)}
        moved = {old: new for old, new in fates.items() if new not in (old, None)}
        # With no variable left the graph itself is what was asked for, so it stays as it is.
        if any(fates.values()) and (salvaged or any(old != new for old, new in fates.items())):
            source = regraphed = _Regraphed(source, fates)
            if not regraphed.can_describe(moved):
                del origins[OBJECT_GRAPH_KEY]
    return _redirected(source, origins)


def in_graph(key: str) -> bool:
    """Whether an object graph can name this key."""
    return ATTRIBUTES in key


def with_moving_averages(source: Source) -> tuple[Source, dict[str, str]]:
    """Each weight replaced by its moving average, and the key that each weight now comes from."""
    infos = source.infos()
    averages = moving_averages(infos)
    if not averages:
        raise KeyNotFoundError(
            f"{source.name} holds no moving averages (keys that end in /ExponentialMovingAverage, "
            "or optimizer slots named 'average'); drop --use-ema (use_ema=)"
        )
    promoted: dict[str, str] = {}
    misfits = {}
    for average, weight in averages.items():
        if weight in promoted:
            misfits[average] = f"{promoted[weight]!r} follows the same weight"
        elif weight in infos and infos[weight].shape != infos[average].shape:
            misfits[average] = f"its shape is not that of {weight!r}"
        promoted[weight] = average
    if misfits:
        raise refusal(source, "promote", misfits, "Choose with --exclude and --rename instead.")
    swapped = _redirected(source, {key: key for key in infos} | promoted)
    return without(swapped, averages), promoted


def _origins(source: Source, new_keys: Mapping[str, str]) -> dict[str, str]:
    for old, new in new_keys.items():
        if new != old:
            try:
                encode_key(new)
            except InvalidArgumentError as error:
                raise InvalidArgumentError(
                    f"{source.name}: cannot rename {old!r}: {error}"
                ) from None
    origins = {new: old for old, new in new_keys.items()}
    if len(origins) < len(new_keys):
        claims = defaultdict(list)
        for old, new in new_keys.items():
            claims[new].append(old)
        clashes = {new: f"from {some(olds)}" for new, olds in claims.items() if len(olds) > 1}
        raise refusal(
            source, "rename, as these names would collide", clashes, "Rename or exclude the others."
        )
    return origins


def _redirected(source: Source, origins: Mapping[str, str]) -> Source:
    """Each key shows the tensor that `origins` names for it."""
    return Composite(source.about, [source], {key: (source, old) for key, old in origins.items()})


class _Regraphed(Edited):
    """Rewrites the object graph when it is first read. Its listed size stays the old one."""

    def __init__(self, inner: Source, fates: Mapping[str, str | None]) -> None:
        super().__init__(inner, {OBJECT_GRAPH_KEY: inner.infos()[OBJECT_GRAPH_KEY]})
        self._fates = fates

    def can_describe(self, moved: Mapping[str, str]) -> bool:
        """Reads the graph only where the names cannot tell, as for the parts of a hash table."""
        if not all(map(in_graph, moved.values())):
            return False
        plain = (old.endswith(VALUE_SUFFIX) and new.isascii() for old, new in moved.items())
        return all(plain) or self._graph is not None

    @cached_property
    def _graph(self) -> bytes | None:
        from ckpt.tensorflow.object_graph_rewrite import rewrite_graph

        stored: bytes = self.inner.borrow([OBJECT_GRAPH_KEY])[0].item()
        try:
            # Saying that a key is gone forces a rewrite, which drops all that are not listed.
            return rewrite_graph(stored, {**self._fates, "": None})
        except DataLossError:
            return stored  # it does not parse, so it can mislead no reader

    def fill_changed(self, requests: Sequence[Request]) -> None:
        for request in requests:
            request.out[()] = self._graph or b""

    def chunks_of_changed(self, key: str, max_elements: int) -> Iterator[Chunk]:
        return cut(self.load([key])[0], max_elements)
