"""`TorchLoads`: the PyTorch objects of one state, each laid out as it would load a checkpoint."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from ckpt.core.tree.containers import Place
from ckpt.core.tree.nodes import Branch, Node, stored_leaves
from ckpt.frameworks.objects.form import Form
from ckpt.frameworks.objects.torch import Rehearsed
from ckpt.frameworks.objects.torch_modules import ModuleForm
from ckpt.frameworks.objects.torch_optimizers import OptimizerForm
from ckpt.frameworks.objects.torch_tensors import SparseForm, SubclassForm
from ckpt.frameworks.torch import identity_of
from ckpt.restoring.pytorch.modules import ModuleLoad
from ckpt.restoring.pytorch.optimizers import OptimizerLoad, is_usual
from ckpt.restoring.records import Records, Weight
from ckpt.restoring.reviving import read_now
from ckpt.restoring.targets import Target, TensorTarget


class TorchLoads:
    def __init__(self, records: Records, like: bool) -> None:
        self._records, self._like = records, like
        self._modules: list[ModuleLoad] = []
        self._weights: dict[Hashable, list[Weight]] = defaultdict(list)
        #: Each small object or composite tensor, with the saved values that it has to accept.
        self._trials: list[tuple[Place, Form, Any, Node]] = []

    def lay_out(self, place: Place, form: Form, content: Any) -> tuple[Form, Any]:
        """The form that will take the restored content, and that content as it is now."""
        records, value, saved = self._records, place.value, self._records.saved(place)
        if isinstance(form, ModuleForm):
            self._modules.append(module := ModuleLoad(place, records, content, self._like))
            return module, module.content(value)
        if isinstance(form, OptimizerForm):
            if isinstance(saved, Branch) and is_usual(content):
                load = OptimizerLoad(form, place, records, content, saved, self._weights)
                if not load.is_left_to_hooks:
                    records.nodes[place], content = load.lay_out()
                    return load, content
        elif isinstance(form, SubclassForm | SparseForm):
            settings = _settings_in(saved)
            self._trials.append((place, form, value, settings))
            if isinstance(form, SubclassForm):  # its settings are only compared
                content = form.inner(value)
                records.pass_over(settings)
        elif saved and not self._like:
            self._trials.append((place, form, value, saved))
        return form, content

    def note_weights(self, targets: list[Target]) -> None:
        """Before any optimizer is laid out: where each parameter is, and what becomes of it."""
        for module in self._modules:
            for parameter, weight in module.weights():
                self._weights[identity_of(parameter)].append(weight)
        known = set(self._weights)
        for target in targets:
            if isinstance(target, TensorTarget) and target.adapter.name == "torch":
                route, matching = target.place.route, self._records.matching
                if (identity := identity_of(target.place.value)) not in known:
                    is_restored = matching.fits(target, matching.key_at(route))
                    self._weights[identity].append(Weight(route, is_restored))

    def try_small_objects(self) -> None:
        nodes = [n if isinstance(f, Rehearsed) else _plain(n) for _, f, _, n in self._trials]
        values = read_now(self._records.matching, nodes)
        for (place, form, value, _), saved in zip(self._trials, values, strict=True):
            if isinstance(form, Rehearsed):
                fault = self._refusal(form, value, saved)
            else:
                fault = _other_setting(form.content(value), saved)
            if fault:
                self._records.refuse(place.route, f"the {type(value).__name__} {fault}")

    def _refusal(self, form: Rehearsed, value: Any, saved: Any) -> str | None:
        own, matching = form.content(value), self._records.matching
        if matching.filters or matching.format == "dcp":
            saved = _over(own, saved)
        if (error := form.refusal(value, saved)) and not form.refusal(value, own):
            return f"refuses what was saved: {error!r}"
        return None


def _over(own: Any, saved: Any) -> Any:
    """What was saved, with the object's own values for the parts that it lacks."""
    if type(own) is type(saved) is dict:
        return own | {name: _over(own.get(name), each) for name, each in saved.items()}
    if type(own) is type(saved) is list:
        return [*map(_over, own, saved), *saved[len(own) :]]
    return saved


def _settings_in(saved: Node | None) -> Branch:
    """The parts of a composite tensor that hold no tensor."""
    parts = saved.children.items() if isinstance(saved, Branch) else ()
    kinds = {
        name: {leaf.kind for leaf in stored_leaves(Branch("list", {0: n}))} for name, n in parts
    }
    return Branch("dict", {name: node for name, node in parts if "array" not in kinds[name]})


def _plain(node: Node) -> Node:
    """Without its types, whose classes a program may have renamed since."""
    if not isinstance(node, Branch):
        return replace(node, types=())
    return Branch(node.kind, {name: _plain(child) for name, child in node.children.items()})


def _other_setting(own: dict[str, Any], saved: dict[str, Any]) -> str | None:
    for name in own.keys() & saved.keys():
        ours, theirs = (list(v) if isinstance(v, tuple) else v for v in (own[name], saved[name]))
        is_numbers = type(ours) is list and all(type(each) is int for each in ours)
        if (is_numbers or type(ours) in (bool, int, float, str)) and ours != theirs:
            return f"has {name} = {ours!r}, and the saved one {theirs!r}"
    return None
