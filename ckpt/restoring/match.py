"""Pairing the leaves of a tree with a checkpoint's tensors. Reads no values, changes nothing."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ckpt.caching import cached_property
from ckpt.core.dtypes import BY_NAME, Array, DType
from ckpt.core.geometry import Box
from ckpt.core.keys import OBJECT_GRAPH_KEY, printable, readable_names
from ckpt.core.selection import Patterns, Sieve, select
from ckpt.core.source import Source, TensorInfo
from ckpt.core.tree.containers import Place, Route
from ckpt.core.tree.nodes import NUMPY, Branch, leaves_of
from ckpt.edits.names.rekey import rekeyed
from ckpt.edits.names.rename import Rename, Renaming
from ckpt.restoring.find import Finder
from ckpt.restoring.second_names import SecondName, second_names
from ckpt.restoring.targets import WHOLE, BulkTarget, SavedTarget, Target, TensorTarget, bullets
from ckpt.tensorflow.object_graph_keys import SAVE_COUNTER, variable_key

#: What TensorFlow stores for itself, and a tree need not hold.
_BOOKKEEPING = (OBJECT_GRAPH_KEY, variable_key((SAVE_COUNTER,)))
_KERAS_CONFIG = "/.ATTRIBUTES/OBJECT_CONFIG_JSON"
_IRREPLACEABLE = (
    "in an immutable tree cannot be replaced; use load_tree(like=), or put the tree in a dict"
)


@dataclass(frozen=True)
class RestoreReport:
    """What a restore did, by the names in the tree. Printing it lists what did not fit."""

    restored: tuple[str, ...]
    #: In the tree, and not in the checkpoint.
    missing: tuple[str, ...]
    #: In the checkpoint, and not in the tree.
    unexpected: tuple[str, ...]
    #: In both, with how they differ.
    mismatched: Mapping[str, str]
    #: In the tree, and left alone because of `include` or `exclude`.
    skipped: tuple[str, ...]

    @property
    def ok(self) -> bool:
        """Whether nothing is missing, unexpected or mismatched."""
        return not (self.missing or self.unexpected or self.mismatched)

    def __str__(self) -> str:
        counts = f"{len(self.restored)} restored, {len(self.skipped)} skipped"
        return counts + problems(self)


def problems(report: RestoreReport) -> str:
    groups = {
        "missing from the checkpoint": list(report.missing),
        "unexpected in the checkpoint": list(report.unexpected),
        "mismatched": [f"{name}: {how}" for name, how in report.mismatched.items()],
    }
    return "".join(
        f"\n{len(lines)} {title}:{bullets(list(map(printable, lines)))}"
        for title, lines in groups.items()
        if lines
    )


class Match(NamedTuple):
    target: Target
    #: As stored, before any rename. None where None was saved, which no tensor stores.
    key: str | None
    #: What to read of it. None is the whole tensor.
    boxes: Sequence[Box | None] = WHOLE
    #: For a Python value: the name of the type that was saved, if that is known.
    kind: str | None = None
    #: For a `SavedTarget`: the stored key behind each key of its node.
    keys: Mapping[str, str] | None = None


class Matching:
    def __init__(
        self,
        source: Source,
        include: Patterns,
        exclude: Patterns,
        rename: Rename | None,
        cast: bool,
    ) -> None:
        self.where, self.cast, self.includes = source.name, cast, include is not None
        self.filters = include is not None or exclude is not None
        self._stored, self._include, self._exclude = source, include, exclude
        self._included, self._excluded = Sieve(include), Sieve(exclude)
        self._renamed = rename is not None
        self.format = source.about.format
        #: The stored tensors, unless a filter or a rename stands between them and the tree.
        self.unedited = None if self.filters or self._renamed else source.infos()
        # The graph is followed whatever is included, unless it is excluded.
        graph = select(source.infos().keys() & {OBJECT_GRAPH_KEY}, None, exclude)
        self._filters_graph = self.filters and bool(graph)
        if self._filters_graph:  # a pattern may match only a second name, which `pair` finds out
            kept = self._passing(source.infos(), self.includes)
        else:
            kept = select(source.infos(), include, exclude, source.name)
        self._second_names: dict[Route, SecondName] = {}
        renaming = Renaming(source, kept)
        if rename is not None:
            renaming.apply(rename)
        self._new_keys = renaming.names
        #: The stored key behind each key that the filters and the rename give.
        self._origins = {new: old for old, new in renaming.names.items()}
        self._by_old_name = self._by_name = Finder(source, bool(graph))
        self._source = source
        if rename is not None:
            self._source = rekeyed(source, renaming.names | {key: key for key in graph})
            self._by_name = Finder(self._source, bool(graph))

    @cached_property
    def root(self) -> Branch | None:
        """The saved tree, after the filters and the rename."""
        tree = self._stored.about.tree
        return (tree.rename(self._new_keys) if self.filters or self._renamed else tree).root(
            self.where
        )

    def notes_types(self) -> bool:
        leaves = leaves_of(self.root) if self.root else ()
        return any(leaf.types not in ((), (NUMPY,)) for _, leaf in leaves)

    @property
    def keys(self) -> Collection[str]:
        """After the filters and the rename."""
        return self._origins.keys()

    def key_at(self, route: Route) -> str | None:
        return key if (key := self._by_name.key_at(route)) in self._origins else None

    def stored_key_at(self, route: Route) -> str | None:
        """The stored key behind a route, even if the filters remove it."""
        return self._origins.get(self.key_at(route) or "") or self._by_old_name.key_at(route)

    def excludes(self, names: Collection[str]) -> bool:
        return bool(self._excluded.matches(names))

    def leaves_out(self, name: object) -> bool:
        """Whether the filters remove a tensor with this key, or with this as its last step."""
        return name in self._removed

    @cached_property
    def _removed(self) -> set[str]:
        keys = self._stored.infos().keys() - self._new_keys.keys()
        return {name for key in keys for name in (key, key.rpartition("/")[2])}

    def read(self, keys: Sequence[str]) -> dict[str, Array]:
        """The tensors behind keys in `root`."""
        known = [key for key in dict.fromkeys(keys) if key in self._origins]
        arrays = self._stored.load([self._origins[key] for key in known]) if known else []
        return dict(zip(known, arrays, strict=True))

    def unfiltered(self, branch: Branch) -> tuple[Matching, Branch]:
        """The stored node behind a branch in `root`, with a matching that reads all of it."""
        inner, key = next(((at, v.key) for at, v in leaves_of(branch) if v.key), ((), None))
        if not (self.filters and key):
            return self, branch
        whole = Matching(self._stored, None, None, None, self.cast)
        assert whole.root is not None
        node: Any = whole.root
        stored = next(at for at, leaf in leaves_of(node) if leaf.key == self._origins[key])
        for step in stored[: -len(inner)]:
            node = next(child for name, child in node.children.items() if str(name) == step)
        return whole, node

    def takes(self, info: TensorInfo | None, dtype: object, shape: Sequence[int] | None) -> bool:
        """Whether a stored tensor would fill one of PyTorch's, of any shape if that is None."""
        if info is None or (shape is not None and info.shape != tuple(shape)):
            return False
        wanted = BY_NAME.get(str(dtype).removeprefix("torch."), info.dtype)
        return info.dtype is wanted or self.casts(info.dtype, wanted)

    def casts(self, stored: DType, wanted: DType) -> bool:
        return self.cast and _castable(stored, wanted)

    def info(self, key: str | None) -> TensorInfo | None:
        """The stored tensor behind a key in `root`."""
        return self._stored.infos()[self._origins[key]] if key in self._origins else None

    def fits(self, target: TensorTarget, key: str | None) -> bool:
        info = self.info(key)
        return info is not None and isinstance(_match(target, "", info, None, self.cast), Match)

    def pair(
        self, targets: list[Target], can_replace: Callable[[Place], bool], others: Collection[str]
    ) -> tuple[list[Match], RestoreReport]:
        """The keys in `others` are not unexpected, being other ranks' own, say."""
        if self._filters_graph:
            self._second_names = self._find_second_names([each.place.route for each in targets])
        matches, absent, mismatched = [], [], {}
        used: set[str | None] = {key for key in others if key in self._origins}
        for target in targets:
            if (match := self._pair(target, used)) is None:
                if target.place.value is not None or isinstance(target, SavedTarget):
                    absent.append(target)
            elif isinstance(match, str):
                mismatched[target.name] = match
            elif (replaced := _replaced(target)) and not can_replace(target.place):
                mismatched[target.name] = f"{replaced} {_IRREPLACEABLE}"
            else:
                matches.append(match)

        filled = {match.target.identity for match in matches} if absent else set()
        twins = [target for target in absent if target.identity in filled]
        absent = [target for target in absent if target.identity not in filled]
        skipped = self._left_out(absent)
        if self.filters:
            nones = [each.target for each in matches if each.key is None and each.keys is None]
            unsaved = self._left_out(nones)
            matches = [match for match in matches if match.target not in unsaved]
            skipped |= unsaved
        restored = {*twins, *(match.target for match in matches)}
        return matches, RestoreReport(
            restored=tuple(name for each in targets if each in restored for name in each.names()),
            missing=tuple(target.name for target in absent if target not in skipped),
            unexpected=self._unexpected(used),
            mismatched=mismatched,
            skipped=tuple(target.name for target in targets if target in skipped),
        )

    def _pair(self, target: Target, used: set[str | None]) -> Match | str | None:
        """The match, or how the two differ, or None if nothing was saved for the target."""
        if isinstance(target, BulkTarget):
            used.update(target.keys)
            return Match(target, None, keys={})
        if isinstance(target, SavedTarget):
            named = [key for _, key in target.leaves() if key is not None]
            keys = {key: self._origins[key] for key in named if key in self._origins}
            used.update(keys)
            return Match(target, None, keys=keys) if keys or not named else None
        is_tensor = isinstance(target, TensorTarget)
        if self._second_names and (second := self._second_names.get(target.place.route)):
            if second.key in self._new_keys:
                used.add(self._new_keys[second.key])
            if second.doubt or not second.passes:
                return second.doubt
            stored: str | None = second.key
        elif (key := self._by_name.key_at(target.place.route)) in self._origins:
            used.add(key)
            stored = self._origins[key]
        else:
            stored = None
        if stored is not None:
            # A counter starts as a Python number, and is an array after the first jitted step.
            takes_settings = not isinstance(target, TensorTarget) or (
                target.adapter.immutable and not target.shape
            )
            kind = self._kinds.get(stored) if takes_settings else None
            info = self._stored.infos()[stored]
            return _match(target, stored, info, kind, self.cast or kind is not None)
        if not is_tensor and target.place.value is not None and target.name in self._nones:
            return Match(target, None)
        return None

    def _find_second_names(self, routes: list[Route]) -> dict[Route, SecondName]:
        """A route that a rename gives to another tensor is no second name."""
        keys = {
            route: key
            for route in routes
            if (key := self._by_old_name.key_at(route))
            and self._origins.get(self._by_name.key_at(route) or "", key) == key
        }
        return second_names(self._stored, keys, self._include, self._exclude)

    @cached_property
    def _kinds(self) -> dict[str, str]:
        return self._stored.about.tree.settings(self.where)

    @cached_property
    def _nones(self) -> set[str]:
        """The names under which None was saved. In a rename it follows the tensors beside it."""
        sources = {self._stored, self._source}
        leaves = (leaf for each in sources for leaf in each.about.tree.leaves(each.name))
        return {"/".join(route) for route, leaf in leaves if leaf.key is None}

    def filtered_out(self, routes: list[Route]) -> set[Route]:
        """The routes whose tensor the filters removed, or would have removed if it were there."""
        if not self.filters:
            return set()
        names = list(map("/".join, routes))
        # `include` speaks of stored names, so it says nothing of a name that a rename may give.
        passing = set(self._passing(names, self.includes and not self._renamed))
        return {
            route
            for route, name in zip(routes, names, strict=True)
            if name not in passing
            or route in self._second_names
            or ((key := self._by_old_name.key_at(route)) and key not in self._new_keys)
        }

    def _passing(self, names: Collection[str], includes: bool) -> list[str]:
        """As `select`, but a pattern of `include` need not match."""
        chosen = self._included.matches(names) if includes else set(names)
        chosen -= self._excluded.matches(names)
        return [name for name in names if name in chosen]

    def _left_out(self, targets: list[Target]) -> set[Target]:
        routes = self.filtered_out([target.place.route for target in targets])
        return {target for target in targets if target.place.route in routes}

    def _unexpected(self, used: Collection[str | None]) -> tuple[str, ...]:
        if len(used) == len(self._origins):
            return ()
        unused = [
            key
            for key, old in self._origins.items()
            if key not in used and old not in _BOOKKEEPING and not old.endswith(_KERAS_CONFIG)
        ]
        readable = readable_names(self._origins) if unused else {}
        return tuple(sorted(readable.get(key, key) for key in unused))


def _replaced(target: Target) -> str | None:
    """What to call a leaf that a restore takes out of its container."""
    if isinstance(target, TensorTarget):
        return "an immutable array" if target.adapter.immutable else None
    return None if isinstance(target, BulkTarget) else "a Python value"


def _match(target: Target, key: str, info: TensorInfo, kind: str | None, cast: bool) -> Match | str:
    """The match, or else how the two differ."""
    if not isinstance(target, TensorTarget):
        leaf = target.place.value
        if info.shape and leaf is not None:
            return f"saved {info.dtype} {info.shape}, wanted one {type(leaf).__name__}"
        return Match(target, key, kind=kind)
    boxes = target.boxes_in(info.shape)
    if boxes is not None and (info.dtype is target.dtype or _alike(info.dtype, target)):
        return Match(target, key, boxes)
    castable = boxes is not None and _castable(info.dtype, target.dtype)
    if boxes is not None and castable and cast:
        return Match(target, key, boxes)
    hint = "; pass cast=True" if castable else ""
    return f"saved {info.dtype} {info.shape}, wanted {target.dtype} {target.shape}{hint}"


def _alike(stored: DType, target: TensorTarget) -> bool:
    """An array of objects takes strings or variants, but a leaf that is rebuilt knows which."""
    if stored.is_numeric or target.sinks:
        return stored.dtype == target.dtype.dtype
    return stored == target.dtype


def _castable(old: DType, new: DType) -> bool:
    return bool(old.itemsize and new.itemsize) and (old.kind != "complex" or new.kind == "complex")
