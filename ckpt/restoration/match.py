"""Pairing the leaves of a tree with a checkpoint's tensors. Reads no values, changes nothing."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ckpt.caching import cached_property
from ckpt.core.dtypes import DType
from ckpt.core.geometry import Box
from ckpt.core.keys import OBJECT_GRAPH_KEY, printable, readable_names
from ckpt.core.selection import Patterns, select
from ckpt.core.source import Source, TensorInfo
from ckpt.edits.rekey import rekeyed
from ckpt.edits.rename import Rename, Renaming
from ckpt.restoration.find import Finder
from ckpt.restoration.targets import WHOLE, Target, TensorTarget, bullets
from ckpt.tensorflow.object_graph_keys import SAVE_COUNTER, variable_key

#: What TensorFlow stores for itself, and a tree need not hold.
_BOOKKEEPING = (OBJECT_GRAPH_KEY, variable_key((SAVE_COUNTER,)))
_KERAS_CONFIG = "/.ATTRIBUTES/OBJECT_CONFIG_JSON"
_IRREPLACEABLE = "a Python value in an immutable tree cannot be replaced; use load_tree"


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


class Matching:
    def __init__(
        self, source: Source, include: Patterns, exclude: Patterns, rename: Rename | None
    ) -> None:
        self._stored, self._include, self._exclude = source, include, exclude
        self._renamed = rename is not None
        kept = select(source.infos(), include, exclude, source.name)
        # The graph is followed whatever is included, unless it is excluded.
        graph = select(source.infos().keys() & {OBJECT_GRAPH_KEY}, None, exclude)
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

    def pair(self, targets: list[Target], cast: bool) -> tuple[list[Match], RestoreReport]:
        has_values = not all(isinstance(target, TensorTarget) for target in targets)
        kinds = self._stored.about.tree.settings(self._stored.name) if has_values else {}
        infos = self._stored.infos()
        matches, absent, mismatched, used = [], [], {}, set()
        for target in targets:
            key = self._by_name.key_at(target.place.route)
            if key in self._origins:
                used.add(key)
                stored = self._origins[key]
                match = _match(target, stored, infos[stored], kinds.get(stored), cast)
            elif target.place.value is None:
                continue
            elif not isinstance(target, TensorTarget) and target.name in self._nones:
                match = Match(target, None) if target.place.replaceable else _IRREPLACEABLE
            else:
                absent.append(target)
                continue
            if isinstance(match, Match):
                matches.append(match)
            else:
                mismatched[target.name] = match

        filled = {match.target.identity for match in matches} if absent else set()
        twins = [target for target in absent if target.identity in filled]
        absent = [target for target in absent if target.identity not in filled]
        skipped = self._filtered_out(absent)
        if self._include is not None or self._exclude is not None:
            unsaved = self._filtered_out([match.target for match in matches if not match.key])
            matches = [match for match in matches if match.target not in unsaved]
            skipped |= unsaved
        restored = {*twins, *(match.target for match in matches)}
        return matches, RestoreReport(
            restored=tuple(target.name for target in targets if target in restored),
            missing=tuple(target.name for target in absent if target not in skipped),
            unexpected=self._unexpected(used),
            mismatched=mismatched,
            skipped=tuple(target.name for target in targets if target in skipped),
        )

    @cached_property
    def _nones(self) -> set[str]:
        """The names under which None was saved. In a rename it follows the tensors beside it."""
        sources = {self._stored, self._source}
        leaves = (leaf for each in sources for leaf in each.about.tree.leaves(each.name))
        return {"/".join(route) for route, leaf in leaves if leaf.key is None}

    def _filtered_out(self, targets: list[Target]) -> set[Target]:
        """Those whose tensor the filters removed, or would have removed if it were there."""
        if self._include is None and self._exclude is None:
            return set()
        names = [target.name for target in targets]
        passing = set(select(names, None, self._exclude))
        # `include` speaks of stored names, so it says nothing of a name that a rename may give.
        if self._include is not None and not self._renamed:
            passing -= set(select(names, None, self._include))
        return {
            target
            for target in targets
            if target.name not in passing
            or ((key := self._by_old_name.key_at(target.place.route)) and key not in self._new_keys)
        }

    def _unexpected(self, used: Collection[str | None]) -> tuple[str, ...]:
        unused = [
            key
            for key, old in self._origins.items()
            if key not in used and old not in _BOOKKEEPING and not old.endswith(_KERAS_CONFIG)
        ]
        readable = readable_names(self._origins) if unused else {}
        return tuple(sorted(readable.get(key, key) for key in unused))


def _match(target: Target, key: str, info: TensorInfo, kind: str | None, cast: bool) -> Match | str:
    """The match, or else how the two differ."""
    if not isinstance(target, TensorTarget):
        leaf = target.place.value
        if not target.place.replaceable:
            return _IRREPLACEABLE
        if info.shape and leaf is not None:
            return f"saved {info.dtype} {info.shape}, wanted one {type(leaf).__name__}"
        return Match(target, key, kind=kind)
    if target.adapter.immutable and not target.place.replaceable:
        return "an immutable array in an immutable tree cannot be replaced; use load_tree"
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
