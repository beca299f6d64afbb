"""Which weights a pickled optimizer names, by `param_names` or as DCP's `get_state_dict` does.

The tree notes their keys, which follow a rename. The names themselves are values, and stay.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from typing import Any

from ckpt.core.tree.containers import Place
from ckpt.frameworks.objects.torch_modules import bare_name

#: How many state dicts with one name are weighed, so that the time stays linear in a forged file.
_MOST_MODELS = 16


class ParameterNames:
    def __init__(self) -> None:
        self._optimizers: list[tuple[list[str | None], list[str]]] = []

    def note(self, place: Place) -> None:
        groups = place.value.get("param_groups") if isinstance(place.value, dict) else None
        if place.parent and type(groups) is list:
            listed = list(_names_in(groups))
            names = [bare_name(name) for name in listed if isinstance(name, str)]
            if 0 < len(set(names)) == len(listed):
                place.weights = weights = list[str | None]()
                self._optimizers.append((weights, names))

    def finish(self, keys: Collection[str]) -> None:
        """Of several state dicts that have as many of the names, the first is the model."""
        homes: dict[str, dict[str, str]] = defaultdict(dict)
        for key in keys if self._optimizers else ():
            path, _, name = key.rpartition("/")
            if len(found := homes[bare_name(name)]) < _MOST_MODELS:
                found[path] = key
        for weights, names in self._optimizers:
            for model, _ in Counter(path for name in names for path in homes[name]).most_common(1):
                weights += (homes[name].get(model) for name in names)


def _names_in(groups: list[Any]) -> Iterator[Any]:
    for group in groups:
        names = group.get("param_names", group.get("params")) if isinstance(group, dict) else None
        yield from names if isinstance(names, list) else ()
