"""`ModuleLoad`: one module, laid out for one checkpoint.

Most entries are filled where they lie, and `load_state_dict` then finds nothing to copy. These are
read aside instead:

- An entry that a load hook will see. The hook may move or transpose it, and must not overwrite
  what it has yet to read.
- An entry that has no memory so far, being lazy or on the meta device.
- An entry that does not fit by name or shape, if the rehearsal shows that a hook takes it.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

import torch

from ckpt.core.tree.containers import Place
from ckpt.core.tree.module_versions import with_versions
from ckpt.core.tree.nodes import NONE
from ckpt.frameworks.objects.torch_modules import ModuleForm, UnknownShape, parameters_of
from ckpt.frameworks.objects.torch_tensors import SubclassForm, tensor_form
from ckpt.frameworks.torch import identity_of, is_dtensor
from ckpt.restoring.pytorch import meta
from ckpt.restoring.pytorch.entries import EXTRA_STATE, Entries, is_array, is_lazy
from ckpt.restoring.pytorch.rehearsal import Rehearsal
from ckpt.restoring.records import Records, Weight
from ckpt.restoring.reviving import read_now

_WRITE_ONLY = (
    "the module saves this value but never loads it, and its own differs; build it as before, "
    "from the same weights"
)


class ModuleLoad(ModuleForm):
    def __init__(self, place: Place, records: Records, state: Any, like: bool) -> None:
        self._records, self._entries = records, (entries := Entries(place, records, state))
        self._rehearsal = rehearsal = Rehearsal(entries, records)
        #: The tensor that is filled in place of an entry's own. Tied entries have the same.
        self._rooms = {} if like else self._make_rooms()
        names = [name for name in entries.own if name not in rehearsal.supplied]
        self._names = [*names, *sorted(rehearsal.taken - entries.own.keys())]
        #: The entries that have no memory and get none, being absent from the checkpoint.
        self._void = {name for name in names if self._is_void(name, like)}
        if not like:
            self._compare_write_only()
        if any(entries.own[name].is_meta for name in self._rooms):
            records.misfits |= {entries.route(name): meta.UNHELD for name in meta.unheld(entries)}

    def content(self, value: Any) -> dict[str, Any]:
        """Under the checkpoint's names."""
        return {self._entries.route(name)[-1]: self._laid_out(name) for name in self._names}

    def rebuilt(self, value: Any, content: dict[str, Any]) -> dict[str, Any]:
        entries, state = self._entries, {}
        for name, entry in zip(self._names, content.values(), strict=True):
            if name not in self._rehearsal.write_only:
                is_kept = name in self._void or isinstance(entry, UnknownShape)
                state[entries.live_name(name)] = entries.own.get(name) if is_kept else entry
        return with_versions(state, entries.versions)

    def update(self, value: Any, content: dict[str, Any]) -> None:
        for name, room in self._rooms.items():
            if (tensor := self._entries.tensors.get(name)) is not None and tensor.is_meta:
                meta.materialize(tensor, room)
        self._entries.top.load_state_dict(self.rebuilt(value, content))

    def weights(self) -> Iterator[tuple[Any, Weight]]:
        """Each parameter under each of its names, with what the restore does to it."""
        entries, rehearsal = self._entries, self._rehearsal
        for name, parameter in parameters_of(entries.top):
            # One that `state_dict()` splits or renames goes with the module as a whole.
            is_filled = entries.fits(name) if name in entries.own else bool(entries.saved)
            if name not in rehearsal.supplied:  # only the hook knows under what name it was saved
                yield parameter, Weight(entries.route(name), is_filled or name in rehearsal.taken)

    def _laid_out(self, name: str) -> Any:
        own: Any = self._entries.own.get(name)
        if name in self._rehearsal.taken or name.endswith(EXTRA_STATE) or not torch.is_tensor(own):
            return UnknownShape(own)
        if name not in self._void:
            return self._rooms.get(name, own)
        if is_lazy(own):
            return None if self._entries.node(name) == NONE else torch.empty(0, device="cpu")
        return torch.empty(own.shape, dtype=own.dtype, device="cpu")  # only to be reported

    def _is_void(self, name: str, like: bool) -> bool:
        own = self._entries.own[name]
        if not is_array(own) or name in self._rooms or name in self._rehearsal.taken:
            return False
        return is_lazy(own) or (own.is_meta and not like)

    def _make_rooms(self) -> dict[str, Any]:
        entries, rooms = self._entries, dict[Hashable, Any]()
        arrays = {name: own for name, own in entries.own.items() if is_array(own)}
        for name, own in arrays.items():
            needs_room = name in self._rehearsal.hooked or own.is_meta or is_lazy(own)
            if needs_room and rooms.get(identity := self._identity(name)) is None:
                rooms[identity] = self._room(name, own)
        found = ((name, rooms.get(self._identity(name))) for name in (arrays if rooms else ()))
        return {name: room for name, room in found if room is not None} | {
            name: meta.empty_subclass(own)
            for name, own in entries.own.items()
            if name not in arrays and torch.is_tensor(own) and own.is_meta
            if isinstance(tensor_form(own), SubclassForm)
        }

    def _room(self, name: str, own: Any) -> Any:
        if is_lazy(own):
            info = self._entries.info(name)
            return info and torch.empty(info.shape, dtype=own.dtype, device="cpu")
        if own.is_meta:
            by_hook = name in self._rehearsal.taken or name in self._rehearsal.supplied
            make = torch.zeros_like if by_hook else torch.empty_like
            is_filled = by_hook or self._entries.fits(name)
            return make(own, device=meta.device_for(own)) if is_filled else None
        if name in self._rehearsal.write_only:
            return None
        return own.clone() if is_dtensor(own) else own.to("cpu", copy=True)

    def _identity(self, name: str) -> Hashable:
        own = self._entries.own[name]
        return id(self._entries.tensors.get(name, own)) if own.is_meta else identity_of(own)

    def _compare_write_only(self) -> None:
        """One that is a view of the module's memory is filled there. Any other has to be equal."""
        entries = self._entries
        nodes = {name: node for name in self._rehearsal.write_only if (node := entries.node(name))}
        again = entries.top.state_dict() if nodes else {}
        names = [n for n in nodes if not _share_memory(entries.own[n], again[entries.live_name(n)])]
        values = read_now(self._records.matching, [nodes[name] for name in names])
        for name, saved in zip(names, values, strict=True):
            if not _are_equal(saved, entries.own[name]):
                self._records.refuse(entries.route(name), _WRITE_ONLY)


def _share_memory(one: Any, other: Any) -> bool:
    return torch.is_tensor(one) and identity_of(one) == identity_of(other)


def _are_equal(saved: Any, own: Any) -> bool:
    if torch.is_tensor(saved) and torch.is_tensor(own):
        return bool(torch.equal(saved, own.cpu()))
    return repr(saved) == repr(own)
