"""Which saved parameter group gives each of a live optimizer's groups its settings."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any

from ckpt.core.tree.containers import Route
from ckpt.core.tree.nodes import Branch
from ckpt.restoring.pytorch.slots import Parameter, Slot
from ckpt.restoring.records import Records

Group = dict[str, Any]
#: What a group says of its members. The live optimizer keeps its own.
_MEMBERS = ("params", "param_names")


class Groups:
    def __init__(self, own: list[Group], saved: list[Group], pairs: dict[Parameter, Slot]) -> None:
        self._own, self._saved = own, saved
        links = {(parameter.group, slot.group) for parameter, slot in pairs.items()}
        ours, theirs = Counter(own for own, _ in links), Counter(at for _, at in links)
        self._sources = {own: at for own, at in links if ours[own] == theirs[at] == 1}
        self._regrouped = ours.keys() - self._sources.keys()
        unlinked = set(range(min(len(own), len(saved)))).difference(ours, theirs)
        self._sources |= {at: at for at in unlinked}

    def check(self, route: Route, records: Records) -> None:
        for own in self._regrouped:
            records.misfits[(*route, str(own))] = (
                "its parameters were grouped otherwise, so no saved settings are its own"
            )
        rates = {at: repr(group.get("initial_lr")) for at, group in enumerate(self._saved)}
        if any(rates.get(own, "None") != rates[at] for own, at in self._sources.items()):
            records.refuse(route, "they are in another order, which a scheduler's state goes by")

    def content(self) -> list[Group]:
        """The groups' own settings, in the saved order."""
        own = {at: self._own[own] for own, at in self._sources.items()}
        groups = (own.get(at, {}) for at in range(len(self._saved)))
        return [{name: v for name, v in group.items() if name not in _MEMBERS} for group in groups]

    def wanted(self, saved: Branch, records: Records) -> Branch:
        """Only the saved settings that a group takes."""
        groups = replace(saved, children={})
        for at, group in saved.children.items():
            groups.children[at] = kept = Branch("dict", {})
            for name, node in group.children.items() if isinstance(group, Branch) else ():
                if at in self._sources.values() and name not in _MEMBERS:
                    kept.children[name] = node
                else:
                    records.pass_over(node)
        return groups

    def rebuilt(self, content: list[Group]) -> list[Group]:
        groups = [dict(group) for group in self._own]
        for own, at in self._sources.items():
            if at < len(content) and content[at]:
                groups[own] = content[at] | {n: v for n, v in groups[own].items() if n in _MEMBERS}
        return groups
