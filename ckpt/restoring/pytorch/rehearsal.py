"""`Rehearsal`: what a module's own loading code will make of a checkpoint, before anything changes.

Hooks rename, resize, supply and refuse entries, and only running them tells which. So they run on a
twin first, if the names or shapes differ, or if the module's class has loading code of its own.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ckpt.core.tree.nodes import Leaf
from ckpt.frameworks.objects.torch_modules import modules_of, plain_name
from ckpt.restoring.pytorch.entries import EXTRA_STATE, Entries, is_array, is_lazy
from ckpt.restoring.pytorch.twins import SMALL, blank, load_twin
from ckpt.restoring.records import Records
from ckpt.restoring.reviving import read_now

#: The hooks of FSDP2 and of activation checkpointing see only to their own wrapping.
_NEUTRAL = ("torch.distributed.fsdp._fully_shard", "torch.distributed.algorithms")
#: The missing and the unexpected names, or else the error.
_Outcome = tuple[set[str], set[str]] | Exception


class Rehearsal:
    def __init__(self, entries: Entries, records: Records) -> None:
        self._entries, self._records = entries, records
        #: The saved entries that only a hook can take, and the absent ones that it supplies.
        self.taken, self.supplied = set[str](), set[str]()
        made_up = entries.own.keys() - entries.tensors.keys()
        self._made_up = {name for name in made_up if not name.endswith(EXTRA_STATE)}
        hooked = self._outermost(_has_hooks).values()
        #: The entries that a hook will see beside saved values.
        self.hooked = {n for names in hooked if any(map(entries.saved.get, names)) for n in names}
        #: The entries that `state_dict()` gives and `load_state_dict` refuses, as a 4-bit layer's.
        self.write_only = self._made_up.difference(*hooked)
        for prefix, names in self._outermost(lambda m: _has_hooks(m) or _may_refuse(m)).items():
            self._rehearse(prefix, names)

    def _outermost(self, is_wanted: Callable[[Any], bool]) -> dict[str, list[str]]:
        """The outermost such modules, each with all the names below it."""
        entries = self._entries
        if _overrides(entries.top, "load_state_dict"):
            return {"": [*entries.own | entries.saved]}
        wanted = {prefix for prefix, module in modules_of(entries.top) if is_wanted(module)}
        groups: dict[str, list[str]] = {}
        for name in entries.own | entries.saved if wanted else ():
            if prefixes := [prefix for prefix in entries.above(name) if prefix in wanted]:
                groups.setdefault(prefixes[-1], []).append(name)
        return groups

    def _rehearse(self, prefix: str, names: list[str]) -> None:
        entries, made_up = self._entries, self._made_up.intersection(names)
        saved = [name for name in names if name in entries.saved]
        routes = {name: entries.route(name) for name in names if name not in entries.saved}
        left_out = self._records.matching.filtered_out([*routes.values()])
        absent = {name for name, route in routes.items() if route not in left_out}
        added = {name for name in saved if name not in entries.own}
        resized = set(filter(self._is_resized, saved))
        may_refuse = any(map(_may_refuse, entries.modules[prefix].modules()))
        if not (made_up or (saved and (absent or added or resized or may_refuse))):
            return
        own = {name: self._blanked(name) for name in names if name in entries.own}
        if not saved:  # it keeps its values, and is given no more of them than it needs
            needed = {name: each for name, each in own.items() if name not in made_up}
            if self._try(prefix, needed, entries.own_versions) == (set(), set()):
                self.write_only |= made_up
            return
        state = {name: own[name] for name in own if name not in absent} | self._stand_ins(saved)
        outcome = self._try(prefix, state, entries.versions)
        if isinstance(outcome, Exception) and resized:  # these may be all that is wrong
            state, resized = state | {name: own[name] for name in resized}, set()
            outcome = self._try(prefix, state, entries.versions)
        if not isinstance(outcome, Exception):
            missing, unexpected = outcome
            self.write_only |= made_up & unexpected
            self.supplied |= absent - missing - made_up
            self.taken |= {n for n in (added - unexpected) | resized if self._suits(n, own)}
        # A twin that refuses even the module's own state proves nothing.
        elif may_refuse and isinstance(self._try(prefix, own, entries.own_versions), tuple):
            kind = type(entries.modules[prefix]).__name__
            self._records.refuse(entries.route(prefix[:-1]), f"the {kind} refuses it: {outcome!r}")

    def _is_resized(self, name: str) -> bool:
        own: Any = self._entries.own.get(name)
        info = self._entries.info(name)
        return bool(_is_sized(name, own) and info and info.shape != own.shape)

    def _suits(self, name: str, own: dict[str, Any]) -> bool:
        """A hook would round a weight to the module's dtype, whatever `cast` says."""
        if (info := self._entries.info(name)) is None or info.dtype.kind != "float":
            return True
        floats = {
            each.dtype for each in own.values() if is_array(each) and each.is_floating_point()
        }
        takes = self._records.matching.takes
        return not floats or info.size <= 1 or any(takes(info, dtype, None) for dtype in floats)

    def _blanked(self, name: str) -> Any:
        own = self._entries.own[name]
        is_large = _is_sized(name, own) and own.numel() > SMALL
        return blank(own.shape, own.dtype) if is_large else own

    def _stand_ins(self, names: list[str]) -> dict[str, Any]:
        entries, state, small = self._entries, {}, {}
        for name in names:
            node, info = entries.node(name), entries.info(name)
            is_extra = name.endswith(EXTRA_STATE)
            if info and info.size > SMALL and not is_extra:
                state[name] = blank(info.shape, getattr(torch, info.dtype.name, None))
            elif node and (
                is_extra or name not in entries.tensors or (type(node) is Leaf and info)
            ):
                small[name] = node
        values = read_now(self._records.matching, [*small.values()])
        return state | dict(zip(small, values, strict=True))

    def _try(self, prefix: str, state: dict[str, Any], versions: dict[str, Any]) -> _Outcome:
        entries, start = self._entries, self._entries.live_prefix(prefix)
        named = {entries.live_name(name).removeprefix(start): each for name, each in state.items()}
        below = ((f"{path}." if path else "", facts) for path, facts in versions.items())
        inner = {p.removeprefix(start)[:-1]: facts for p, facts in below if p.startswith(start)}
        try:
            missing, unexpected = load_twin(entries.modules[prefix], named, inner)
        except Exception as error:  # the program's own code may raise anything
            return error
        return {prefix + plain_name(n) for n in missing}, {
            prefix + plain_name(n) for n in unexpected
        }


def _is_sized(name: str, own: Any) -> bool:
    return is_array(own) and not is_lazy(own) and not name.endswith(EXTRA_STATE)


def _has_hooks(module: Any) -> bool:
    hooks = module._load_state_dict_pre_hooks | module._load_state_dict_post_hooks
    homes = (getattr(getattr(hook, "hook", hook), "__module__", "") for hook in hooks.values())
    return _overrides(module, "_load_from_state_dict") or any(
        not home.startswith(_NEUTRAL) for home in homes
    )


def _may_refuse(module: Any) -> bool:
    """Whether a module's class may refuse a state that fits by name and shape."""
    methods = type(module)._load_from_state_dict, type(module).set_extra_state
    return not all(method.__module__.startswith("torch.") for method in methods)


def _overrides(module: Any, name: str) -> bool:
    return getattr(type(module), name) is not getattr(torch.nn.Module, name)
