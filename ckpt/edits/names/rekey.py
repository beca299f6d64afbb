"""Edits of the keys alone: dropping, renaming, and putting one tensor in another's place."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from ckpt.caching import cached_property
from ckpt.core.composite import Composite
from ckpt.core.keys import ATTRIBUTES, OBJECT_GRAPH_KEY, VALUE_SUFFIX, encode_key, some
from ckpt.core.selection import Patterns
from ckpt.core.source import Advance, Request, Source, TensorInfo, has_object_graph, unobserved
from ckpt.edits.names.optimizer_keys import followers
from ckpt.edits.names.real_names import select_in
from ckpt.edits.names.roles import roles_of
from ckpt.edits.names.rules import refusal
from ckpt.edits.settled import Settled, narrowed
from ckpt.errors import DataLossError, InvalidArgumentError


def selected(source: Source, include: Patterns, exclude: Patterns) -> Source:
    if include is None and exclude is None:
        return source
    keys = select_in(source, include, exclude)
    return rekeyed(source, {key: key for key in keys})


def orphans(source: Source, include: Patterns, exclude: Patterns) -> dict[str, str]:
    """The slots and moving averages that stay though their variable is excluded, each with it.

    An averaged copy of a model may outlive all its weights, but must not lose only some.
    """
    if not exclude:
        return {}
    variables, averages = followers(source.infos()), roles_of(source).averages
    included = select_in(source, include, None)
    kept = set(select_in(source, None, exclude)).intersection(included)
    excluded = set(included) - kept
    copies = {key: averages[key] for key in kept.intersection(averages) - variables.keys()}
    if not kept.isdisjoint(copies.values()):
        refuse_averages(source, [key for key, weight in copies.items() if weight in excluded])
    return {key: owner for key, owner in variables.items() if key in kept and owner in excluded}


def refuse_averages(source: Source, left: Collection[str]) -> None:
    if left:
        raise InvalidArgumentError(
            f"{source.name}: {some(sorted(left))} would stay although the variables that they "
            "follow are excluded; exclude them too, or keep them by choosing with include="
        )


def without(source: Source, keys: Collection[str]) -> Source:
    if not keys:
        return source
    return rekeyed(source, {key: key for key in source.infos() if key not in keys})


def rekeyed(source: Source, new_keys: Mapping[str, str], *, salvaged: bool = False) -> Source:
    """The tensors in `new_keys`, under the names it gives. The tree and the object graph follow.

    The graph is dropped if it cannot describe the new names. With `salvaged` it may name tensors
    that the source does not list.
    """
    inputs = [source]
    homes = {new: (source, old) for new, old in _origins(source, new_keys).items()}
    if new_keys.get(OBJECT_GRAPH_KEY) == OBJECT_GRAPH_KEY and has_object_graph(source):
        fates = {key: new_keys.get(key) for key in source.infos() if in_graph(key)}
        # With no variable left the graph itself is what was asked for, so it stays as it is.
        if any(fates.values()) and (salvaged or any(old != new for old, new in fates.items())):
            graph = _RewrittenGraph(source, fates)
            if graph.exists():
                inputs.append(graph)
                homes[OBJECT_GRAPH_KEY] = graph, OBJECT_GRAPH_KEY
            else:
                del homes[OBJECT_GRAPH_KEY]
    about = source.about
    if len(new_keys) < len(source.infos()) or any(old != new for old, new in new_keys.items()):
        about = replace(about, tree=about.tree.rename(new_keys))
    return Composite(about, inputs, homes)


def in_graph(key: str) -> bool:
    """Whether an object graph can name this key."""
    return ATTRIBUTES in key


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


class _RewrittenGraph(Source):
    """The object graph alone, rewritten when it is first read. It is listed with its old size.

    `fates` has the new key of each variable, or None if it is dropped.
    """

    def __init__(self, original: Source, fates: Mapping[str, str | None]) -> None:
        earlier = original.homes[OBJECT_GRAPH_KEY][0] if isinstance(original, Settled) else None
        if isinstance(earlier, _RewrittenGraph):  # a chain of renames rewrites it once
            original = earlier._original
            fates = {old: new and fates.get(new) for old, new in earlier._fates.items()}
        self._original: Source = narrowed(original, [OBJECT_GRAPH_KEY])
        self._fates: Mapping[str, str | None] = fates
        self.about, self.inputs = self._original.about, [self._original]

    def infos(self) -> Mapping[str, TensorInfo]:
        return {OBJECT_GRAPH_KEY: self._original.infos()[OBJECT_GRAPH_KEY]}

    def check(self, keys: Sequence[str]) -> None:
        self._original.check(keys)

    def fill(self, requests: Sequence[Request], advance: Advance = unobserved) -> None:
        for request in requests:
            request.out[()] = self._graph or b""
            advance(request.out.nbytes)

    def exists(self) -> bool:
        """Whether any graph can describe the new keys.

        It is read only where the names cannot tell, as for the tensors of a hash table.
        """
        moved = {old: new for old, new in self._fates.items() if new and new != old}
        if not all(map(in_graph, moved.values())):
            return False
        plain = (old.endswith(VALUE_SUFFIX) and new.isascii() for old, new in moved.items())
        return all(plain) or self._graph is not None

    @cached_property
    def _graph(self) -> bytes | None:
        from ckpt.tensorflow.object_graph_rewrite import rewrite_graph

        stored: bytes = self._original.borrow([OBJECT_GRAPH_KEY])[0].item()
        try:
            return rewrite_graph(stored, self._fates, always=True)
        except DataLossError:
            return stored  # it does not parse, so it can mislead no reader
