"""A restore that goes on for as long as the program attaches new variables."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from ckpt.api.checkpoint import Checkpoint
from ckpt.api.restore import restore
from ckpt.compat._module import AnyVariable, Watched, children_of, followed_of, slots_of, watch
from ckpt.compat._object_graph import COUNTER_KEY, graph_of
from ckpt.core.composite import Composite
from ckpt.core.keys import ATTRIBUTES, VALUE_SUFFIX, VARIABLE_VALUE, readable_name, some
from ckpt.core.source import Source, SourceInfo
from ckpt.errors import FailedPreconditionError, InvalidArgumentError
from ckpt.frameworks.live_graph import Beside, Placed, has_more, legacy_slots, stored_key
from ckpt.frameworks.objects import building, tracking
from ckpt.frameworks.objects.tensorflow import FROZEN, KIND, members
from ckpt.frameworks.values import adapter_of
from ckpt.restoring.targets import bullets
from ckpt.tensorflow.object_graph import Attribute, Node, read_graph
from ckpt.tensorflow.object_graph_keys import SAVE_COUNTER, address_of


class LoadStatus:
    """What `Checkpoint.restore` has matched so far. Each assertion returns the status itself."""

    def __init__(self, source: Source | None, tops: Sequence[object]) -> None:
        self._source, self._tops = source, tops
        self._name = source.name if source else "no checkpoint"
        root = _stored_graph(source) if source else Node()
        self._beside = Beside(children_of, followed_of, _slots_among)
        #: The variables that got values, by their identity.
        self._restored: dict[int, object] = {}
        self._unused = _keys_in(root)
        #: Each variable that got no value, with the keys that may be its own by another name.
        self._missed: dict[AnyVariable, set[str]] = {}
        self._is_partial = False
        self._place([Placed(top, root, ()) for top in tops], is_first=True)
        #: The keys of other frameworks' variables that got no value, since those take no guard.
        self._unfilled = {
            key
            for key, each in (self._expected() if source else {}).items()
            if id(each) not in self._restored and not isinstance(each, AnyVariable)
        }
        rest = self._name, self._unused, self._unfilled
        self._warning = weakref.finalize(self, _warn_of_rest, *rest)

    def assert_consumed(self) -> LoadStatus:
        """Every variable was restored, and every stored value was used."""
        self.assert_existing_objects_matched()
        if self._unused:
            raise AssertionError(f"{self._name}: nothing took {_listed(self._unused)}")
        return self

    def assert_existing_objects_matched(self) -> LoadStatus:
        """Every variable that exists now was restored. More may be stored, for later ones."""
        variables = self._catch_up()
        if missed := {key for key, each in variables.items() if id(each) not in self._restored}:
            raise AssertionError(f"{self._name} has no value for {_listed(missed)}")
        return self

    def assert_nontrivial_match(self) -> LoadStatus:
        """Something other than the counter was restored."""
        variables = self._catch_up()
        if self._restored.keys().isdisjoint(map(id, variables.values())):
            raise AssertionError(f"{self._name}: none of the variables matched")
        return self

    def expect_partial(self) -> LoadStatus:
        """Allow variables that got no value, and log nothing of stored values that are unused."""
        self._is_partial = True
        self._warning.detach()
        return self

    def _catch_up(self) -> dict[str, object]:
        """Restore what plain objects have gained. Returns the variables that should have values."""
        if self._source is None:
            raise AssertionError("no checkpoint was given, so nothing was restored")
        self._place(list(self._beside.placed.values()))
        self._missed.clear()  # the assertion says what the program accepts
        self._unfilled.clear()
        return self._expected()

    def _expected(self) -> dict[str, object]:
        """The variables by key, but for the counter and those that TensorFlow never saves."""
        _, variables, tracked = graph_of(self._tops)
        parts = (part for each in tracked for part in members(each.value))
        optional = {id(part.value) for part in parts if part.is_optional and part.is_leaf}
        return {
            key: each
            for key, each in variables.items()
            if key != COUNTER_KEY and id(each) not in optional
        }

    def _place(self, pending: list[Placed], *, is_first: bool = False) -> None:
        """Walk the objects beside their nodes, and restore the variables that are new."""
        self._beside.walk(pending, may_build=is_first)  # later, a model may be only half built
        if self._beside.misfits:
            raise InvalidArgumentError(
                f"{self._name} has the moments of other weights than the "
                f"{type(self._beside.misfits[0]).__name__} trains, or of another optimizer; freeze "
                "the same layers and use the same optimizer, or restore without it"
            )
        self._restore([(each, node) for each, node, _ in pending if tracking.is_variable(each)])
        for holder, node, _ in pending:
            building.settle(holder)
            self._watch(holder, node)
            if self._unused and not self._is_partial:
                self._guard_missed(holder, node)

    def _watch(self, holder: object, node: Node) -> None:
        if isinstance(holder, Watched):
            watch(holder, partial(self._changed, holder, node))
        elif tracking.is_unbuilt(holder):
            if not tracking.optimizer_names(holder) or has_more(node, holder):
                building.stop_waiting(holder)
                building.after_build(holder, partial(self._changed, holder, node))
        elif not tracking.is_variable(holder):
            for name in node.children.keys() - followed_of(holder).keys():
                building.when_attached(holder, name, partial(self._attached, node.children[name]))

    def _guard_missed(self, holder: object, node: Node) -> None:
        """An object that has a name which was not stored, and lacks one that was, may be renamed.

        The restore cannot raise for that, since `expect_partial` is called only on its result.
        """
        holders = self._tops if any(holder is top for top in self._tops) else [holder]
        own = {name: child for each in holders for name, child in children_of(each).items()}
        if not (new := own.keys() - node.children.keys() - {SAVE_COUNTER}):
            return
        left = {name: each for name, each in node.children.items() if name not in own}
        if not (keys := _keys_in(Node(left)) & self._unused - {COUNTER_KEY}):
            return
        for name in new:
            for variable in graph_of([own[name]]).variables.values():
                if id(variable) in self._restored or not isinstance(variable, AnyVariable):
                    continue
                if variable not in self._missed:
                    for part in getattr(variable, "parts", [variable]):
                        part._resource.guard = partial(self._refuse_missed, variable, name)
                self._missed[variable] = keys

    def _refuse_missed(self, variable: AnyVariable, name: str) -> None:
        if not self._is_partial and (keys := self._missed.get(variable, set()) & self._unused):
            raise FailedPreconditionError(
                f"{self._name} has no {name!r}, so {variable!r} was not restored, and nothing took "
                f"{_listed(keys)}; use the stored names, or call restore(path).expect_partial()"
            )

    def _changed(self, holder: object, node: Node) -> None:
        self._place([Placed(holder, node, ())])

    def _attached(self, node: Node, child: object) -> None:
        self._changed(child, node)

    def _restore(self, found: list[tuple[object, Node]]) -> None:
        wanted = {
            id(variable): (variable, key)
            for variable, node in found
            if id(variable) not in self._restored and (key := stored_key(node))
        }
        if not wanted or (source := self._source) is None:
            return
        # Two variables may want one stored value, so the later ones get it under other names.
        into, homes = dict[str, object](), {}
        for variable, key in wanted.values():
            name = readable_name(key)
            into[name := f"{name} ({len(into)})" if name in into else name] = variable
            if source.info(key):
                homes[name] = source, key
        _fill(Composite(SourceInfo(source.name, source.about.format), [source], homes), into)
        self._restored.update((identity, each) for identity, (each, _) in wanted.items())
        self._unused.difference_update(key for _, key in wanted.values())


def _slots_among(
    holder: object, placed: Mapping[int, Placed]
) -> Iterator[tuple[Placed, str, object]]:
    yield from legacy_slots(holder, placed)
    for variable, name, slot in slots_of(holder):
        if owner := placed.get(id(variable)):
            yield owner, name, slot


def _fill(source: Source, variables: dict[str, object]) -> None:
    """A Python number is 32 bits wide in TensorFlow and 64 in ckpt, so widths may differ."""
    misfits = []
    for name, variable in variables.items():
        adapter, info = adapter_of(variable), source.info(name)
        dtype, shape = adapter.describe(variable)
        if info is None:
            misfits.append(f"{name}: its value is not in the checkpoint")
            continue
        shapes = shape, (adapter.slice_of(variable) or [shape])[0]
        is_exact = dtype.kind == "int" or np.can_cast(info.dtype.dtype, dtype.dtype)
        if info.shape not in shapes or info.dtype.kind != dtype.kind or not is_exact:
            misfits.append(f"{name}: saved {info.dtype} {info.shape}, wanted {dtype} {shape}")
    if misfits:
        raise InvalidArgumentError(
            f"{source.name} does not fit these variables:{bullets(misfits)}\n"
            "Make them with the saved dtypes and shapes, or keep them out of the Checkpoint."
        )
    restore(Checkpoint(source), variables, cast=True)


def _stored_graph(source: Source) -> Node:
    """The graph, with the keys that it does not name at the routes that they spell.

    `ckpt.save` writes no graph unless it is asked to, and none names what TensorFlow cannot take.
    """
    graph = read_graph(source)
    root, named = graph or Node(), _keys_in(graph or Node())
    for key, info in source.infos().items():
        if (FROZEN in key or KIND in key) and not info.size:
            continue
        if graph is None:
            route = tuple((readable_name(key) if ATTRIBUTES in key else key).split("/"))
        elif key.endswith(VALUE_SUFFIX) and key not in named and (address := address_of(key)):
            route = address.route
        else:
            continue
        if not (node := root.grow(route)[-1]).attributes:
            node.attributes.append(Attribute(VARIABLE_VALUE, key, key))
    return root


def _keys_in(top: Node) -> set[str]:
    return {
        attribute.checkpoint_key
        for node in top.reachable()
        for attribute in node.attributes
        if attribute.name != "OBJECT_CONFIG_JSON"
    }


def _listed(keys: set[str]) -> str:
    return some(sorted(map(readable_name, keys)))


def _warn_of_rest(name: str, unused: set[str], unfilled: set[str]) -> None:
    for keys, text in (unused - {COUNTER_KEY}, "nothing took"), (unfilled, "it has no value for"):
        if keys:
            logging.getLogger("ckpt").warning(
                "%s: %s %s; call expect_partial() if that is meant", name, text, _listed(keys)
            )
