"""One checkpoint's tensors over another's, and new values for single tensors."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import numpy as np

from ckpt.core.composite import Composite, Home
from ckpt.core.dtypes import Array
from ckpt.core.keys import OBJECT_GRAPH_KEY, VALUE_SUFFIX, aliases, readable_name, some
from ckpt.core.source import Source, has_object_graph
from ckpt.core.tree.flatten import flatten
from ckpt.core.tree.nodes import Leaf
from ckpt.core.tree.value import Tree
from ckpt.edits.names.dependents import (
    refuse_broken_ties,
    refuse_stale_scales,
    refuse_stale_state,
    tied_to,
)
from ckpt.edits.names.near_misses import lookalikes
from ckpt.edits.names.quantized_keys import quantized_weights
from ckpt.edits.names.real_names import real_aliases, refuse_swaps
from ckpt.edits.names.rekey import in_graph, rekeyed
from ckpt.edits.names.rename import key_like
from ckpt.edits.names.roles import slots_of
from ckpt.edits.names.rules import Rules, matched
from ckpt.edits.scratch import Spilled
from ckpt.edits.surgery.graft import STATE_ADVICE, TIE_ADVICE, slices_like, with_variables
from ckpt.edits.surgery.operations import as_dtype_of
from ckpt.edits.view import Resliced
from ckpt.errors import InvalidArgumentError
from ckpt.frameworks.in_memory import InMemory

#: The results of functions are kept in memory up to this size in all, and on disk beyond it.
_KEPT_BYTES = 64 << 20


def overlaid(under: Source, over: Source) -> Source:
    """`with_overlay` as an edit by itself, which has to leave nothing behind."""
    result, keys = with_overlay(under, over)
    refuse_left_behind(under, result, keys, under.infos(), STATE_ADVICE, TIE_ADVICE)
    return result


def with_overlay(under: Source, over: Source) -> tuple[Source, set[str]]:
    """The tensors of both, and the keys that come from `over`."""
    old, has_graph = under.infos(), has_object_graph(under)
    refuse_swaps(over, under)
    over = rekeyed(over, keys_in(under, over))
    new = over.infos()
    shared = [key for key in new if key in old]
    over = Resliced(
        over, {key: new[key].slices or slices_like(old[key], new[key].shape) for key in shared}
    )
    about = replace(
        under.about,
        metadata={**under.about.metadata, **over.about.metadata},
        tree=_tree_of_both(under, over),
        checksummed=under.about.checksummed or over.about.checksummed,
    )
    added = [key for key in new if key not in old and in_graph(key)] if has_graph else []
    return with_variables(Composite.joining(about, [under, over]), added), set(new)


def refuse_left_behind(
    under: Source,
    result: Source,
    keys: Collection[str],
    kept: Collection[str],
    state_advice: str,
    tie_advice: str | None,
) -> None:
    """Raise if a kept tensor depends on the overlaid `keys`. With no `tie_advice`, ties break."""
    old, new = under.infos(), result.infos()
    changed = {key for key in keys if key in old and key in kept}
    others = {key for key in kept if key in old and key not in changed}
    resized = {key for key in changed if new[key].shape != old[key].shape}
    following, behind = slots_of(under, resized, others)
    refuse_stale_state(under, resized, [*following, *behind], state_advice)
    refuse_stale_scales(under, resized, others, "replace those too")
    retyped = {key for key in changed if new[key].dtype != old[key].dtype}
    for key, scales in quantized_weights(under).items() if retyped else ():
        if key in retyped and others.intersection(scales):
            raise InvalidArgumentError(
                f"{under.name}: {key!r} is quantized, and {some(scales)} would scale its new "
                f"{new[key].dtype} values too; first apply them with dequantize=True (--dequantize)"
            )
    if tie_advice:
        refuse_broken_ties(under, tied_to(under, old.keys() - others, changed), tie_advice)


def refuse_misses(under: Source, over: Source) -> None:
    """Raise if `over` replaces nothing, or adds a tensor that may be meant to replace one."""
    old, names = under.infos(), keys_in(under, over)
    advice = "rename the overlay's tensors first, or add them with allow_new=True (--allow-new)"
    if old and old.keys().isdisjoint(names.values()):
        raise InvalidArgumentError(
            f"{over.name} replaces nothing in {under.name}: it has "
            f"{some(names, 2) or 'no tensor'}, not {some(old, 2)}; {advice}"
        )
    added = {name: over.infos()[name] for name, key in names.items() if key not in old}
    left = {key: old[key] for key in sorted(old.keys() - names.values())}
    if miss := next(lookalikes(added, left), None):
        raise InvalidArgumentError(
            f"{over.name} would add {miss[0]!r} to {under.name}, and leave {miss[1]!r} as it is; "
            f"{advice}"
        )


def with_tied(under: Source, over: Source) -> Source:
    """`over`, with its values also under the keys that `under` ties to those it replaces."""
    names = {key: name for name, key in keys_in(under, over).items()}
    homes = {name: (over, name) for name in over.infos()}
    homes |= {key: (over, names[first]) for key, first in tied_to(under, names, names).items()}
    return Composite(over.about, [over], homes)


def keys_in(under: Source, over: Source) -> dict[str, str]:
    """A TF2 key and its short and real names are one tensor, which keeps its key in `under`."""
    old, names, has_graph = under.infos(), aliases(under.infos()), has_object_graph(under)
    real = real_aliases(under)

    def key_for(key: str) -> str:
        short = readable_name(key)
        found = (each for each in (key, names.get(key), short, real.get(short)) if each in old)
        return next(found, None) or (key_like(f"x{VALUE_SUFFIX}", key) if has_graph else key)

    return {key: key_for(key) for key in over.infos() if key != OBJECT_GRAPH_KEY or not has_graph}


def _tree_of_both(under: Source, over: Source) -> Tree:
    ours, theirs = under.about.tree, over.about.tree
    if ours == theirs == Tree():
        return ours
    old, stored = ours.settings(under.name), under.infos()
    new = {leaf.key: leaf for _, leaf in theirs.leaves(over.name)}
    # A setting stays a setting only if its dtype stays. Else 0.5 would be read as the integer 0.
    leaves = {
        key: new.get(key) or Leaf("array", key)
        for key, info in over.infos().items()
        if key not in stored or (key in old and info.dtype != stored[key].dtype)
    }
    if not leaves:
        return ours
    # A new container comes with its own nesting, such as an optimizer's lists and integer keys.
    parents = {key.rpartition("/")[0] for key in stored}
    nested = [
        leaf.key
        for route, leaf in theirs.leaves(over.name)
        if leaf.key in leaves and len(route) > 1 and leaf.key.rpartition("/")[0] not in parents
    ]
    tree = ours.listing(stored)
    tree = tree.merge(theirs.select(nested), under.name) if nested else tree
    return tree.with_leaves(leaves, under.name)


def replaced(source: Source, rules: Rules[Any]) -> Source:
    chosen = {key: value for keys, value in matched(source, rules) for key in keys}
    settings, ties = source.about.tree.settings(source.name), source.ties()
    values: dict[str, Any] = {}
    homes: dict[str, Home] = {}
    given_once: dict[object, Any] = {}
    made_once: dict[object, Home] = {}
    results = _Results(source)
    for key, value in chosen.items():
        alike = id(value), ties.get(key, key)
        if callable(value) and not hasattr(value, "__ckpt_value__"):
            homes[key] = made_once[alike] = made_once.get(alike) or results.add(key, value)
        else:
            value = value if key in settings else _like(source, key, value)
            values[key] = given_once.setdefault(alike, value)
    leaves, tree = flatten(values)
    if leaves.keys() != values.keys():
        odd = some(sorted(values.keys() - leaves.keys()))
        raise InvalidArgumentError(f"{source.name}: give an array or a function for {odd}")
    given = InMemory(leaves, tree)
    homes |= {key: (given, key) for key in values}
    inputs = list(dict.fromkeys(home for home, _ in homes.values()))
    return overlaid(source, Composite(given.about, inputs, homes))


def _like(source: Source, key: str, value: Any) -> Any:
    """Python's numbers and lists have no dtype of their own, so they take the stored one."""
    dtype = source.infos()[key].dtype
    if type(value) not in (bool, int, float, complex, list, tuple):
        return value
    try:
        return as_dtype_of(value, dtype) if dtype.is_numeric else np.array(value)
    except (TypeError, ValueError, OverflowError):
        raise InvalidArgumentError(
            f"{source.name}: {key!r} is {dtype}, which cannot hold {value!r:.60}"
        ) from None


class _Results:
    """What functions make of whole tensors. Each is kept, since a second call may give another."""

    def __init__(self, source: Source) -> None:
        self._source, self._room, self._spilled = source, _KEPT_BYTES, Spilled(source.name)

    def add(self, key: str, function: Callable[[Array], Any]) -> Home:
        result = InMemory({key: _like(self._source, key, function(self._source.load([key])[0]))})
        info, value = result.infos()[key], result.values[key]
        if info.dtype.is_numeric and info.nbytes > max(self._room, 0):
            self._spilled.add(result, key)
            return self._spilled, key
        self._room -= info.nbytes
        if isinstance(value, np.ndarray):  # it may be a buffer that the function uses again
            result.values[key] = value.copy()
        return result, key
