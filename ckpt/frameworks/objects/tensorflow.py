"""The form for TensorFlow's modules, and for Keras's models, layers, metrics and optimizers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ckpt.core.dtypes import from_numpy
from ckpt.core.source import TensorInfo
from ckpt.core.tree.containers import Place, Route, walk
from ckpt.core.tree.role import KnownRoles, Role
from ckpt.errors import InvalidArgumentError
from ckpt.frameworks.objects import building, tracking
from ckpt.frameworks.objects.form import Form, Stateful
from ckpt.frameworks.tensorflow import is_a
from ckpt.frameworks.values import adapter_of

#: The role of all that is in an object of these classes.
_ROLES = {
    Role.COUNTER: ("keras.SeedGenerator", "tensorflow.Generator"),
    Role.SETTING: ("keras.Metric", "tf_keras.Metric", "ckpt.Learned"),
}
#: Moments go by position, so an optimizer has an empty tensor here for each weight that has none.
FROZEN = "_frozen"
#: It has another here under the name of its class, since other classes have moments of one shape.
KIND = "_kind"


class Member(NamedTuple):
    """An object or a variable, by the shortest route to it."""

    route: Route
    value: Any
    #: The objects on that route, the outermost first.
    holders: tuple[Any, ...]

    @property
    def is_leaf(self) -> bool:
        return tracking.is_leaf(self.value) or is_a(self.value, "torch.Tensor")

    @property
    def is_optional(self) -> bool:
        """Whether it is in a part of the top that TensorFlow never saves, and that is no weight."""
        return any(is_a(each, *tracking.OPTIONAL) for each in (*self.holders, self.value)[1:])


def members(top: object) -> list[Member]:
    """An object and all that it holds, each once, breadth first. Raises TypeError."""
    top = tracking.unwrapped(top)
    found, seen = [Member((), top, ())], {id(top)}
    for route, holder, holders in found:
        if tracking.is_tracked(holder):
            if tracking.saves_itself(holder):
                raise TypeError(
                    f"only TensorFlow can save the state of a {type(holder).__name__}; keep "
                    f"{repr('/'.join(route)) if route else 'it'} out of the state"
                )
            tracking.prepare(holder)
            holders += (holder,)
        for name, child in tracking.own_children(holder).items():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(Member((*route, name), child, holders))
    return found


def require_built(value: Any) -> None:
    """Raises TypeError for a model that would be saved or restored as nothing."""
    if is_a(value, tracking.LAYER, "tf_keras.Layer"):
        if value.built or value.weights:
            return
        kinds = () if is_a(value, tracking.MODEL) else ("ckpt.Learned",)
        if not any(is_a(each.value, *kinds) for each in members(value)):
            raise TypeError(
                f"the {type(value).__name__} is not built, so it has no weights yet; "
                "call it on a batch first"
            )
    elif not (tracking.optimizer_names(value) or any(each.is_leaf for each in members(value))):
        raise TypeError(
            f"the {type(value).__name__} has no variables; call it first if that makes them, "
            "or keep it out of the state"
        )


class _Tracked(Stateful):
    """The content is the object's own variables, in nested dicts, which a restore assigns."""

    takes_saved = False

    def content(self, value: Any) -> dict[str, Any]:
        for _, optimizer, _ in _optimizers(members(value)):
            if building.is_unordered(optimizer):
                raise TypeError(
                    f"the {type(optimizer).__name__} has its slots from TensorFlow's checkpoint, "
                    "and only its first step tells their order; take a step first, or save it "
                    "with ckpt.compat.train.Checkpoint"
                )
        return self.held(value)

    def held(self, value: Any) -> dict[str, Any]:
        require_built(value)
        found = members(value)
        leaves = {each.route: each.value for each in found if each.is_leaf}
        return nested(leaves | {route: np.zeros(0, bool) for route in _marks(found)})

    def roles(self, value: Any) -> KnownRoles:
        found = members(value)
        roles = {each.route: _role(each) for each in found if each.is_leaf}
        roles |= dict.fromkeys(_marks(found), Role.OPTIMIZER_STATE)
        return nested({route: role for route, role in roles.items() if role})

    def with_room(self, value: Any, content: Any, saved: Iterable[tuple[Route, TensorInfo]]) -> Any:
        """An optimizer gains its moments. What TensorFlow does not save is not asked of it."""
        if not (infos := dict(saved)):
            return content
        for route, optimizer, _ in _optimizers(before := members(value)):
            _require_kind(route, optimizer, _below(infos, (*route, KIND)))
        for route, holder, _ in before:
            if optimizer := building.unbuilt_optimizer(holder):
                own = {each.route for each in members(optimizer)}
                if any(KIND not in at for at in _below(infos, (*route, "optimizer")).keys() - own):
                    building.build_optimizer(holder)
        found = members(value)
        leaves = {each.route: each.value for each in found if each.is_leaf}
        optional = {each.route for each in found if each.is_optional}
        if optional.isdisjoint(infos):
            leaves = {route: leaf for route, leaf in leaves.items() if route not in optional}
        for route, optimizer, name in _optimizers(found):
            if own_infos := _below(infos, route):
                leaves |= {
                    (*route, *at): np.zeros(0, bool) for at in own_infos if at[:1] == (KIND,)
                }
                _mark_frozen(leaves, route, optimizer, own_infos)
                _add_waiting(leaves, (*route, name), optimizer, _below(own_infos, (name,)))
        return nested(leaves)

    def update(self, value: Any, content: Any) -> None:
        """The variables are assigned already. Those that are still to be made wait for that."""
        found = members(value)
        leaves = {each.route: each.value for each in walk(Place(content)) if each.is_leaf}
        for route, optimizer, name in _optimizers(found):
            listed = _below(leaves, (*route, name))
            room = {int(at): leaf for (at,), leaf in listed.items() if is_a(leaf, "ckpt.Waiting")}
            if room and not tracking.is_unbuilt(optimizer):  # its model has built it meanwhile
                _hand_over(optimizer, room)
            elif room:
                then = partial(_hand_over, optimizer, room)
                building.wait_for_build(optimizer, list(room.values()), then)
            else:
                building.stop_waiting(optimizer)
        for each in found:
            building.settle(each.value)


def tracked_form(value: object) -> Form | None:
    """A class with a `state_dict` of the program's own making goes by that."""
    kind = type(value)
    is_own = hasattr(kind, "load_state_dict") and not is_a(value, "torch.Module")
    return _Tracked() if tracking.is_tracked(value) and not is_own else None


def nested(leaves: Mapping[Route, Any]) -> dict[str, Any]:
    top: dict[str, Any] = {}
    for (*above, name), leaf in leaves.items():
        branch = top
        for step in above:
            branch = branch.setdefault(step, {})
        branch[name] = leaf
    return top


def _below(by_route: Mapping[Route, Any], top: Route) -> dict[Route, Any]:
    return {route[len(top) :]: each for route, each in by_route.items() if route[: len(top)] == top}


def _optimizers(found: list[Member]) -> Iterator[tuple[Route, Any, str]]:
    """Each optimizer, with the name of its list of variables."""
    for route, holder, _ in found:
        if names := tracking.optimizer_names(holder):
            yield route, holder, names.listed


def _marks(found: list[Member]) -> Iterator[Route]:
    """The routes of the empty tensors that say what each optimizer's moments are."""
    for route, optimizer, _ in _optimizers(found):
        yield (*route, KIND, tracking.optimizer_kind(optimizer))
        trained = set(map(id, tracking.trained_by(optimizer)))
        for each in found if trained else ():
            is_frozen = not getattr(each.value, "trainable", True) and id(each.value) not in trained
            if is_frozen and each.is_leaf and _role(each) is Role.WEIGHT:
                yield (*route, FROZEN, *each.route)


def _require_kind(route: Route, optimizer: Any, saved: Iterable[Route]) -> None:
    for kind in map("/".join, saved):
        if kind != tracking.optimizer_kind(optimizer):
            raise TypeError(
                f"the optimizer was {kind} and is {type(optimizer).__name__}, whose state means "
                f"other things; use the same kind, or leave {'/'.join(route) or 'it'} out"
            )


def _mark_frozen(
    leaves: dict[Route, Any], route: Route, optimizer: Any, saved: Mapping[Route, TensorInfo]
) -> None:
    trained = set(map(id, tracking.trained_by(optimizer)))
    for weight in _below(saved, (FROZEN,)):
        if id(leaves.get(weight)) in trained:
            raise TypeError(
                f"{'/'.join(weight)!r} was frozen, so the saved moments are for other weights; "
                f"freeze the same layers, or leave {'/'.join(route)!r} out"
            )
        leaves[(*route, FROZEN, *weight)] = np.zeros(0, bool)


def _add_waiting(
    leaves: dict[Route, Any], listed: Route, optimizer: Any, saved: Mapping[Route, TensorInfo]
) -> None:
    """Lengthen the list of an optimizer that is not built, in place of what waited so far."""
    at = len(tracking.listed_variables(optimizer))
    for old in range(at, at + len(tracking.waiting(optimizer))):
        del leaves[(*listed, str(old))]
    while tracking.is_unbuilt(optimizer) and (info := saved.get((str(at),))):
        leaves[(*listed, str(at))] = np.zeros(info.shape, info.dtype.dtype).view(tracking.Waiting)
        at += 1


def _role(leaf: Member) -> Role | None:
    if any(map(tracking.optimizer_names, leaf.holders)):
        return Role.OPTIMIZER_STATE
    for role, kinds in _ROLES.items():
        if any(is_a(each, *kinds) for each in (*leaf.holders, leaf.value)):
            return role
    if not is_a(leaf.value, "tensorflow.Variable", "keras.Variable"):
        return Role.BUFFER if type(leaf.value).__name__ == "Tensor" else None
    return Role.BUFFER if tracking.is_buffer(leaf.value, leaf.holders[-1]) else Role.WEIGHT


def _hand_over(optimizer: Any, room: Mapping[int, tracking.Waiting]) -> None:
    """Give an optimizer that has just made its variables the values that waited for them."""
    variables = tracking.listed_variables(optimizer)[min(room) :]
    adapters = list(map(adapter_of, variables))
    made = [adapter.describe(each) for adapter, each in zip(adapters, variables, strict=True)]
    if made != [(from_numpy(array.dtype), array.shape) for array in room.values()]:
        raise InvalidArgumentError(
            f"the {type(optimizer).__name__} was restored with moments for other variables than it "
            "is given now; train the same weights in the same order, or use a new optimizer"
        )
    building.stop_waiting(optimizer)
    for adapter, variable, array in zip(adapters, variables, room.values(), strict=True):
        adapter.rebuild(variable, [np.asarray(array)])
