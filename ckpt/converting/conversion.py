"""`Conversion`: which tensors `convert` takes and what it calls them, with the reasons."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence

from ckpt.converting.plan import ORPHANED, ConversionPlan, PlannedTensor, left_out
from ckpt.core.keys import readable_name, some
from ckpt.core.progress import Progress, reporting, total_bytes
from ckpt.core.selection import Pattern, Patterns, Selector
from ckpt.core.source import Source
from ckpt.edits.cast import reached_by
from ckpt.edits.names.real_names import real_aliases
from ckpt.edits.names.rekey import rekeyed
from ckpt.edits.names.rename import Rename, Renaming
from ckpt.edits.names.rename_file import read_rename_map
from ckpt.edits.names.subtree import subtree_of
from ckpt.edits.promote import with_moving_averages
from ckpt.edits.surgery.overlay import with_overlay
from ckpt.errors import InvalidArgumentError
from ckpt.formats.finding.joined import Joined
from ckpt.fs.location import Location
from ckpt.saving.destination import Destination
from ckpt.saving.folder_edit import Intent
from ckpt.storage.reading.faults import Fault, faults_in, listing_faults


class Conversion:
    """The methods are steps, taken in the order in which they stand. Some may be skipped."""

    def __init__(self, stored: Source) -> None:
        self.stored = stored
        #: What the filters and the other edits act on.
        self.source = stored
        #: The new name of each key that is kept, and the reason for each that is dropped.
        self.names: dict[str, str] = {}
        self._dropped: dict[str, str] = {}
        #: The stored key behind each key that has another name in a subtree.
        self._stored_keys: dict[str, str] = {}
        #: By stored key: what is outside the subtree, and the average that replaces a weight.
        self._outside: dict[str, str] = {}
        self._averages: dict[str, str] = {}
        #: What the merged adapters ask of a folder.
        self.intent = Intent()
        self.overlaid: set[str] = set()
        self._faults: list[Fault] = []
        #: In a release, the key that each new name comes from.
        self._released: dict[str, str] | None = None
        #: In a release, the source's own files that it goes without, each with the reason.
        self.files_left_out: dict[str, str] = {}

    def use_moving_averages(self) -> None:
        self.source, self._averages = with_moving_averages(self.source)

    def descend(self, subtree: str, exclude: Sequence[Pattern]) -> None:
        whole = self.source
        self.source, new_keys = subtree_of(whole, subtree)
        below = self.source.infos()
        # A pattern that matches nothing is no error, so this slip would be silent.
        old, new = Selector(new_keys), Selector(below)
        for pattern in exclude:
            if old.matches(pattern) and not new.matches(pattern):
                raise InvalidArgumentError(
                    f"{whole.name}: with a subtree, patterns go by the names below {subtree!r}, "
                    f"such as {some(below, 2)}; {pattern!r} fits only the whole names"
                )
        self._outside = {key: "outside the subtree" for key in whole.infos() if key not in new_keys}
        self._stored_keys = {new: old for old, new in new_keys.items()}

    def overlay(self, over: Source) -> None:
        self.source, keys = with_overlay(self.source, over)
        self.overlaid |= keys

    def merge(self, adapter: Source) -> None:
        from ckpt.converting.adapter import merge_adapter

        self.source, self.intent = merge_adapter(self.source, adapter, self.intent, self.overlaid)

    def filter(self, include: Patterns, exclude: Patterns, strip_optimizer: bool) -> None:
        self._dropped = left_out(self.source, include, exclude, strip_optimizer)

    def salvage(self, progress: Progress) -> None:
        keys = [key for key in self.source.order() if key not in self._dropped]
        total = sum(self.source.infos()[key].nbytes for key in keys)
        with reporting(progress, "checking", total) as advance:
            self._faults = faults_in(self.source, keys, advance=advance)

    def name(
        self,
        rename: Rename | None,
        map_file: Location | None,
        *,
        real_names: bool,
        strip_suffixes: bool,
        keeps_graph: bool,
    ) -> None:
        keys = self.source.infos()
        orphaned = {key for key, why in self._dropped.items() if why == ORPHANED}
        gone = (self._dropped.keys() - orphaned) | self._lost().keys()
        renaming = Renaming(self.source, [key for key in keys if key not in gone], keeps_graph)
        if real_names:
            renaming.use_real_names()
        if map_file is not None:
            renaming.edit(read_rename_map(map_file, [*keys, *real_aliases(self.source)]))
        renaming.finish(rename, strip_suffixes or (real_names and not keeps_graph))
        self.names = renaming.names
        for key in orphaned:
            if _is_slot_name(key, self.names[key]):
                del self.names[key]
            else:  # renamed to stand by itself, as when an average is to replace its weight
                del self._dropped[key]

    def renamed(self, edited: Source) -> Source:
        """`edited` is a view of `source` with the same keys."""
        return rekeyed(edited, self.names, salvaged=bool(self._unlisted()))

    def release(self, renamed: Source, template: Joined, cast: object) -> Source:
        """What a model's folder would store of the renamed tensors."""
        from ckpt.converting.components import refuse_trained_base, released

        fitted = released(renamed, template, reached_by(self.source, cast, self.names))
        refuse_trained_base(self.stored, renamed, fitted)
        keys = {name: key for key, name in self.names.items()}
        self._released = {new: keys[name] for new, name in fitted.origins.items()}
        self._dropped |= {keys[name]: why for name, why in fitted.dropped.items()}
        return fitted.source

    def plan(
        self,
        target: Destination,
        result: Source,
        unwritten: Mapping[str, str],
        transposed: Collection[str],
    ) -> ConversionPlan:
        """`unwritten` has the new names that the target leaves out, with the reasons."""
        tensors, dropped = [], dict(self._dropped)
        keys = self._released or {name: key for key, name in self.names.items()}
        for name in result.infos().keys() - keys if self._released else ():  # the folder's own
            info = result.infos()[name]
            tensors.append(PlannedTensor(name, info, name, info, overlaid=True))
        for name, key in keys.items():
            if name in unwritten or name not in result.infos():
                dropped[key] = unwritten.get(name, "it cannot describe the new names")
                continue
            stored_key = self._stored_keys.get(key, key)
            if stored_key in self._averages and stored_key in self.stored.infos():
                dropped[key] = "replaced by its moving average"
            origin = self._averages.get(stored_key, stored_key), self.source.infos()[key]
            changes = key in transposed, key in self.overlaid, key in self.intent.merged
            tensors.append(PlannedTensor(name, result.infos()[name], *origin, *changes))
        dropped = {self._stored_keys.get(key, key): why for key, why in dropped.items()}
        return ConversionPlan(
            source=self.stored.name,
            destination=str(target.location),
            format=target.format.name,
            tensors=tuple(tensors),
            dropped=self._outside | dropped,
            lost=self._lost(),
            unlisted=self._unlisted(),
            source_bytes=total_bytes(self.stored),
            files_left_out={**self.files_left_out, **target.left_out(result)},
            _faults=(*self._faults, *listing_faults(self.stored)),
        )

    def _lost(self) -> dict[str, str]:
        return {str(fault.key): fault.message for fault in self._faults}

    def _unlisted(self) -> tuple[str, ...]:
        return tuple(map(str, listing_faults(self.stored, only_losses=True)))


def _is_slot_name(key: str, name: str) -> bool:
    old, new = (re.split("/|_slot_", readable_name(each))[-1] for each in (key, name))
    return old == new
