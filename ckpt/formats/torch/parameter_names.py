"""Which weights a saved optimizer names, by `param_names` or as DCP's `get_state_dict` does.

The tree notes their keys, which follow a rename. The names themselves are values, and stay.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from ckpt.core.source import Source
from ckpt.core.tree.containers import Place
from ckpt.core.tree.nodes import Branch, stored_leaves
from ckpt.core.tree.optimizers import GROUPS, map_optimizers
from ckpt.core.tree.value import Tree
from ckpt.frameworks.objects.torch_modules import bare_name

#: How many state dicts with one name are weighed, so that the time stays linear in a forged file.
_MOST_MODELS = 16
#: The fields of a group that list its parameters.
MEMBERS = ("params", "param_names")


class ParameterNames:
    def __init__(self) -> None:
        self._optimizers: list[tuple[list[str | None], list[str]]] = []

    def note(self, place: Place) -> None:
        groups = place.value.get(GROUPS) if isinstance(place.value, dict) else None
        if place.parent and type(groups) is list:
            place.weights = self._weights_for(groups)

    def noted(self, root: Branch, source: Source) -> Branch:
        """As `note`, for the optimizers of a source whose weights are in another."""

        def with_weights(optimizer: Branch, _: str) -> Branch:
            if any(optimizer.weights):
                return optimizer
            return replace(optimizer, weights=self._weights_for(members_of(optimizer, source)))

        return map_optimizers(root, with_weights)

    def finish(self, keys: Collection[str]) -> None:
        """An optimizer's model is the state dict that has most of its names.

        In a tie it is one that no earlier optimizer has, then one called `model`, then the first.
        """
        homes: dict[str, dict[str, str]] = defaultdict(dict)
        for key in keys if self._optimizers else ():
            path, _, name = key.rpartition("/")
            if len(found := homes[bare_name(name)]) < _MOST_MODELS:
                found[path] = key
        taken: set[str | None] = set()
        for weights, names in self._optimizers:
            counts = Counter(path for name in names for path in homes[name])
            used = {path for name in names for path, key in homes[name].items() if key in taken}
            ranks = {p: (n, p not in used, p.split("/")[-1] == "model") for p, n in counts.items()}
            if ranks:
                model = max(ranks, key=ranks.__getitem__)
                weights += (homes[name].get(model) for name in names)
                taken.update(weights)

    def _weights_for(self, groups: list[Any]) -> list[str | None]:
        """A list that `finish` fills."""
        listed, weights = list(_names_in(groups)), list[str | None]()
        names = [bare_name(name) for name in listed if isinstance(name, str)]
        if 0 < len(set(names)) == len(listed):
            self._optimizers.append((weights, names))
        return weights


def members_of(optimizer: Branch, source: Source) -> list[dict[str, list[Any]]]:
    """Each group's `MEMBERS`, of which a long one is stored as an array."""
    lists, groups = Branch("list", {}), optimizer.children[GROUPS]
    for at, group in groups.children.items() if isinstance(groups, Branch) else ():
        fields = group.children if isinstance(group, Branch) else {}
        lists.children[at] = Branch("dict", {n: fields[n] for n in MEMBERS if n in fields})
    keys = [each.key for each in stored_leaves(lists) if each.key and source.info(each.key)]
    arrays = dict(zip(keys, source.borrow(keys), strict=True))
    return [
        {field: _as_list(value) for field, value in group.items()}
        for group in Tree(lists).unflatten(arrays, source.name)
    ]


def _as_list(value: Any) -> list[Any]:
    items = value.tolist() if hasattr(value, "tolist") else value
    return items if isinstance(items, list) else []


def _names_in(groups: list[Any]) -> Iterator[Any]:
    """A name in `params` counts first, since `param_names` are whatever the program chose."""
    for group in groups:
        if isinstance(group, dict):
            ids, labels = (each if type(each) is list else [] for each in map(group.get, MEMBERS))
            yield from ids if ids and isinstance(ids[0], str) else labels or ids
