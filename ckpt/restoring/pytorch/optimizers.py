"""`OptimizerLoad`: one optimizer, laid out for one checkpoint.

Its state is filled under the saved numbers or names, and is renumbered for `load_state_dict`.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import torch

from ckpt.core.keys import some
from ckpt.core.tree.containers import Place, Route
from ckpt.core.tree.nodes import Branch, Leaf, Node
from ckpt.core.tree.optimizers import GROUPS, STATE, states_of
from ckpt.frameworks.objects.torch_optimizers import OptimizerForm
from ckpt.restoring.pytorch import moments
from ckpt.restoring.pytorch.entries import is_array, is_lazy
from ckpt.restoring.pytorch.groups import Groups
from ckpt.restoring.pytorch.slots import Parameter, pair, parameters_of, slots_of
from ckpt.restoring.records import Records, Weight
from ckpt.restoring.reviving import read_now


def is_usual(state: Any) -> bool:
    """Some optimizers have a state of their own making, and get it as it was saved."""
    return isinstance(state, dict) and isinstance(state.get(STATE), dict) and GROUPS in state


def _children(node: Node | None) -> dict[Any, Node]:
    return node.children if isinstance(node, Branch) else {}


class OptimizerLoad(OptimizerForm):
    def __init__(
        self,
        form: OptimizerForm,
        place: Place,
        records: Records,
        own: dict[str, Any],
        saved: Branch,
        weights: Mapping[Hashable, list[Weight]],
    ) -> None:
        self._route, self._records, self._own, self._saved = place.route, records, own, saved
        self._stepper, elsewhere = form.stepper(place.value), form.elsewhere(place.value)
        matching, whole = records.matching.unfiltered(saved)
        if not isinstance(groups := whole.children.get(GROUPS), Branch):
            raise TypeError(
                "what was saved has no param_groups: it is no optimizer's state, or DCP wrote it "
                "with flatten_optimizer_state_dict"
            )
        self._stored_states = states_of(whole)
        (self._saved_groups,) = read_now(matching, [groups])
        self._slots = slots_of(self._saved_groups, saved)
        self._parameters = parameters_of(place.value, own[GROUPS], records.matching, weights)
        self._pairs = pair(self._parameters, self._slots)
        self._groups = Groups(own[GROUPS], self._saved_groups, self._pairs)
        #: The parameters that get their saved state. The others keep what they have.
        self._restored = {
            parameter: slot
            for parameter, slot in self._pairs.items()
            if not parameter.is_skipped and id(parameter.tensor) not in elsewhere
        }

    @property
    def is_left_to_hooks(self) -> bool:
        """Whether the parameters do not pair up, and the optimizer has hooks that may see to it."""
        hooks = getattr(self._stepper, "_optimizer_load_state_dict_pre_hooks", None)
        return bool(hooks) and len(self._pairs) < len(self._parameters)

    def lay_out(self) -> tuple[Branch, dict[str, Any]]:
        """What is wanted of the saved state, and the optimizer's own in the same order."""
        self._check()
        wanted, state = dict(self._saved.children), self._own_state()
        if isinstance(saved := wanted.get(STATE), Branch):
            wanted[STATE] = self._wanted_state(saved, state)
        if isinstance(saved := wanted.get(GROUPS), Branch):
            wanted[GROUPS] = self._groups.wanted(saved, self._records)
        content = self._own | {STATE: state, GROUPS: self._groups.content()}
        return replace(self._saved, children=wanted), content

    def rebuilt(self, value: Any, content: Any) -> Any:
        filled = {str(name): (name, each) for name, each in content.get(STATE, {}).items()}
        state, own = {}, self._own[STATE]
        for parameter in self._parameters:
            if (slot := self._restored.get(parameter)) is None and parameter.number in own:
                state[parameter.number] = own[parameter.number]
            elif slot and str(slot.id) in filled:
                state[parameter.number] = filled.pop(str(slot.id))[1]
        groups = self._groups.rebuilt(content.get(GROUPS, []))
        return {**content, STATE: state | dict(filled.values()), GROUPS: groups}

    def update(self, value: Any, content: Any) -> None:
        state, matching = self.rebuilt(value, content), self._records.matching
        given = moments.copied(state[STATE])
        value.load_state_dict(state)
        for parameter in self._parameters:
            infos = filter(None, map(matching.info, parameter.keys))
            dtype = str(parameter.tensor.dtype).removeprefix("torch.")
            is_cast = matching.cast and all(info.dtype.name != dtype for info in infos)
            loaded = self._stepper.state.get(parameter.tensor)
            moments.undo_casts(loaded, given.get(parameter.number), parameter.tensor, is_cast)

    def _check(self) -> None:
        route, records = self._route, self._records
        if lacked := moments.lacked_settings(self._stepper, self._saved_groups):
            kind = type(self._stepper).__name__
            raise TypeError(f"it was not saved by {kind}, since it lacks {', '.join(lacked)}")
        extras = [each for name, each in self._own.items() if name not in (STATE, GROUPS)]
        is_ordered = isinstance(self._stepper, torch.optim.LBFGS) or any(
            isinstance(each, dict | list) for each in extras
        )
        if is_ordered and [*map(self._pairs.get, self._parameters)] != self._slots:
            raise TypeError("its state spans its parameters, which are others or in another order")
        self._groups.check((*route, GROUPS), records)
        for parameter in self._parameters:
            if parameter not in self._pairs and not parameter.is_skipped:
                name = next(iter(parameter.keys), parameter.own_name or parameter.number)
                records.misfits[(*route, STATE, str(parameter.number))] = (
                    f"none of the {len(self._slots)} saved parameters is surely {name!r}"
                )

    def _own_state(self) -> dict[Any, Any]:
        """Under the saved numbers. Some optimizers also keep values that are no parameter's."""
        own, numbers = self._own[STATE], {parameter.number for parameter in self._parameters}
        state = {s.id: own[p.number] for p, s in self._restored.items() if p.number in own}
        return state | {name: each for name, each in own.items() if name not in numbers}

    def _wanted_state(self, saved: Branch, state: dict[Any, Any]) -> Branch:
        """Adds room to `state`. What is dropped is unexpected, unless its weight was left out."""
        records, owners = self._records, {slot: each for each, slot in self._pairs.items()}
        slots, wanted = {str(slot.id): slot for slot in self._slots}, replace(saved, children={})
        for name, node in saved.children.items():
            route = (*self._route, STATE, str(name))
            if (slot := slots.get(str(name))) is None:
                if name in state or not self._is_stray(name, node):
                    wanted.children[name] = node
            elif (parameter := owners.get(slot)) and parameter in self._restored:
                wanted.children[name] = node
                state[slot.id] = self._room(parameter, node, route) | state.get(slot.id, {})
                self._refuse_part(name, node, state[slot.id])
            elif parameter and not parameter.is_skipped:  # it is another rank's
                records.pass_over(node)
            elif parameter or slot.key == "" or records.matching.leaves_out(slot.key or slot.id):
                records.pass_over(node, skipped_at=route)
        return wanted

    def _is_stray(self, name: Any, saved: Node) -> bool:
        """Whether an entry that no group lists is laid out and named as a parameter's state is."""
        is_named = any(isinstance(slot.id, str) for slot in self._slots)
        is_dict = isinstance(saved, Branch) and saved.kind == "dict"
        return is_dict and (is_named or str(name).isdigit())

    def _refuse_part(self, name: Any, saved: Node, own: dict[Any, Any]) -> None:
        """An optimizer makes all of a parameter's state or none."""
        listed = (isinstance(saved, Branch) and saved.listed_as) or str(name)
        stored = _children(self._stored_states.get(listed, (name, None))[1])
        if lacked := sorted(map(str, stored.keys() - _children(saved).keys() - own.keys())):
            reason = f"it would lack {some(lacked)}; leave out all of it or none"
            self._records.refuse((*self._route, STATE, str(name)), reason)

    def _room(self, parameter: Parameter, saved: Node, route: Route) -> dict[Any, Any]:
        tensor, matching, room = parameter.tensor, self._records.matching, {}
        if not isinstance(saved, Branch) or not is_array(tensor) or is_lazy(tensor):
            return {}
        for name, node in saved.children.items():
            if name == "step" or not isinstance(node, Leaf) or node.kind != "array":
                continue
            if (info := matching.info(node.key)) is None:
                continue
            shape = moments.wanted_shape(self._stepper, tensor, info.shape)
            if shape is not None and not matching.takes(info, tensor.dtype, shape):
                wanted = f"{str(tensor.dtype).removeprefix('torch.')} {shape}"
                hint = "; pass cast=True" if info.shape == shape else ""
                reason = f"saved {info.dtype} {info.shape}, wanted {wanted}{hint}"
                self._records.refuse((*route, str(name)), reason)
            elif (empty := moments.room_for(tensor, info)) is not None:
                room[name] = empty
        return room
