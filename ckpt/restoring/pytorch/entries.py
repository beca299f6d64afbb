"""`Entries`: a module's state beside what was saved for it, though wrappers change the names."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from ckpt.caching import cached_property
from ckpt.core.source import TensorInfo
from ckpt.core.tree.containers import Place, Route
from ckpt.core.tree.nodes import Branch, Node
from ckpt.frameworks.objects.torch_modules import modules_of, plain_name, without_ddp
from ckpt.frameworks.objects.torch_tensors import tensor_form
from ckpt.restoring.records import Records

EXTRA_STATE = "_extra_state"
_DDP, _COMPILED = "module.", "_orig_mod."


class Entries:
    """Entries go by their plain names, and modules by the prefix of those, such as `body.0.`."""

    def __init__(self, place: Place, records: Records, state: Any) -> None:
        self._route, self._matching = place.route, records.matching
        self.top = without_ddp(place.value)
        self.modules = dict(modules_of(self.top))  # a wrapped module takes its wrapper's place
        self._live: dict[str, str] = {plain_name(name): name for name in state}
        self.own = {name: state[live] for name, live in self._live.items()}
        self.own_versions = getattr(state, "_metadata", {})
        self._branch = records.saved_entries(place) or Branch("dict", {})
        names = {plain_name(str(name)): str(name) for name in self._branch.children}
        was_ddp = names and _DDP not in self.modules and all(n.startswith(_DDP) for n in names)
        self._ddp = _DDP if was_ddp else ""
        #: How the checkpoint spells each name that it has.
        self.saved = {name.removeprefix(self._ddp): spelled for name, spelled in names.items()}

    @cached_property
    def tensors(self) -> dict[str, Any]:
        """The parameters and buffers themselves."""
        return {
            prefix + name: tensor
            for prefix, module in self.modules.items()
            for name, tensor in (*module._parameters.items(), *module._buffers.items())
        }

    def route(self, name: str) -> Route:
        """Where an entry is in the checkpoint, or was before the filters."""
        if name in self.saved or not self._matching.filters:
            return (*self._route, self.saved.get(name, name))
        spellings = name, self.live_name(name), _COMPILED + name, _DDP + name
        routes = [(*self._route, each) for each in spellings]
        return next(filter(self._matching.stored_key_at, routes), routes[0])

    def node(self, name: str) -> Node | None:
        return self._branch.children.get(self.saved.get(name))

    def info(self, name: str) -> TensorInfo | None:
        return self._matching.info(self._matching.key_at(self.route(name)))

    def fits(self, name: str) -> bool:
        """Whether the restore fills an entry as it stands."""
        own: Any = self.own.get(name)
        if not is_array(own):
            return isinstance(self.node(name), Branch)
        return self._matching.takes(self.info(name), own.dtype, None if is_lazy(own) else own.shape)

    def above(self, name: str) -> Iterator[str]:
        """The modules that hold a name, the nearest first."""
        end = len(name)
        while end >= 0:
            end = name.rfind(".", 0, end)
            if name[: end + 1] in self.modules:
                yield name[: end + 1]

    def live_name(self, name: str) -> str:
        if name in self._live:
            return self._live[name]
        owner = next(self.above(name), "")
        return self.live_prefix(owner) + name.removeprefix(owner)

    def live_prefix(self, prefix: str) -> str:
        """Only `torch.compile` leaves its steps in the names of a state dict."""
        live, module = "", self.top
        for step in prefix.split("."):
            while "_orig_mod" in module._modules:
                live, module = live + _COMPILED, module._orig_mod
            if step:
                live, module = f"{live}{step}.", getattr(module, step)
        return live

    @cached_property
    def versions(self) -> dict[str, Any]:
        """The saved ones. A module that keeps its own values must not migrate them as old.

        Most formats have no place for versions. There, only other names show that a state is old.
        """
        saved = {
            _prefix_of(path).removeprefix(self._ddp): facts
            for path, facts in (self._branch.versions or {}).items()
        }
        is_told = saved or self._matching.format == "torch"
        names = self.saved if is_told else self.saved.keys() ^ self.own.keys()
        filled = {prefix for name in names for prefix in self.above(name)}
        filled &= {prefix for name in self.saved for prefix in self.above(name)}
        chosen = {
            path: saved.get(prefix) if (prefix := _prefix_of(path)) in filled else own
            for path, own in self.own_versions.items()
        }
        return {path: facts for path, facts in chosen.items() if facts is not None}


def is_array(entry: Any) -> bool:
    return isinstance(entry, torch.Tensor) and tensor_form(entry) is None


def is_lazy(entry: Any) -> bool:
    return bool(torch.nn.parameter.is_lazy(entry))


def _prefix_of(path: str) -> str:
    return plain_name(f"{path}.") if path else ""
