"""What becomes of each file when a model's folder is written with other tensors."""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import Any

from ckpt.core.keys import some
from ckpt.core.progress import total_bytes
from ckpt.core.source import Source
from ckpt.edits.cast import home_before_casts
from ckpt.edits.names.empty_weights import refuse_ungathered
from ckpt.errors import InvalidArgumentError
from ckpt.formats.driver import Driver
from ckpt.formats.finding.joined import Joined
from ckpt.formats.finding.parts import MODULES, Kind, Part
from ckpt.formats.model_folders.folder import Edit, Placement, WritableFolder
from ckpt.formats.origins import first_stored
from ckpt.fs.location import Location
from ckpt.storage.options import SaveOptions

_STALE, _STATE = "it would still hold the old weights", "training state"


@dataclass(frozen=True)
class Intent:
    """What the caller has said of the folder, beyond the tensors."""

    #: The folder only lends its other files to tensors from elsewhere.
    as_template: bool = False
    #: The keys that an adapter is merged into. No adapter must lie beside them.
    merged: Set[str] = frozenset()
    strips_optimizer: bool = False
    #: The fields to set in the config, so that it fits those keys.
    settings: Mapping[str, Any] = field(default_factory=dict)
    #: The files to take from elsewhere, by name. None stands for one to go without.
    files: Mapping[str, Location | None] = field(default_factory=dict)


class FolderEdit:
    """Every file of `model` ends up in one of the attributes, or in place stays as it is."""

    def __init__(
        self,
        model: WritableFolder,
        stored: Joined,
        source: Source,
        intent: Intent,
        format: Driver | None,
        options: SaveOptions,
        in_place: bool,
    ) -> None:
        """`source` is an edit of `stored`. Naming a `format` vouches for any names and shapes."""
        self._model, self._intent = model, intent
        reformats = format or options.max_shard_size or options.block_checksums is not None
        #: The subfolders whose component gets other values.
        self._changed: set[str] = set()
        #: The parts to write, and those to copy.
        self.written: dict[Part, Edit] = {}
        self.places: dict[Part, Placement] = {}
        self.copied: list[Part] = []
        #: The carried files: those that change, and those to copy, each with its place.
        self.rewritten: dict[str, bytes] = {}
        self.carried = {name: file for name, file in intent.files.items() if file}
        #: In place, the files that go. Elsewhere, those that are not taken along. With the reasons.
        self.left_out = {
            name: "the adapter has a tokenizer of its own"
            for name, file in intent.files.items()
            if not file and (model.folder / name).exists()
        }

        pieces = _pieces(stored, source)
        for part, new in pieces.items():
            is_ranks_state = part.is_joined and part.kind is Kind.STATE
            if self._is_superseded(part) or (is_ranks_state and intent.strips_optimizer):
                continue
            old = first_stored(stored.sources[part])
            is_due = part.kind is Kind.COMPONENT and (
                reformats or part.is_joined or part == stored.bare
            )
            if is_due or not _is_same(new, old):
                start, keys = stored.start_of(part), {*new.infos(), *old.infos()}
                merged = {key for key in keys if start + key in intent.merged}
                meant = keys if format or intent.as_template else merged
                self._write(part, Edit(new, old, meant, intent.settings if merged else {}))
                self.places[part] = place = model.place(
                    part, total_bytes(new), format, options, in_place
                )
                for name in () if in_place else model.rivals(part, place.manifest):
                    self.left_out[name] = "weights that its library does not load"
        absent = {part for part, old in stored.sources.items() if old.infos()} - pieces.keys()
        self._sort_out_parts(stored, set() if intent.as_template else absent, in_place)
        if intent.strips_optimizer and not intent.as_template:  # or the only values would go
            for piece in pieces.values():
                refuse_ungathered(piece)
        if not in_place:
            self._sort_out_files()
        self.left_out = {
            name: why for name, why in self.left_out.items() if name not in self.carried
        }

    def stale(self) -> list[str]:
        """The variants and the copies that hold other values than the written parts."""
        model = self._model
        variants = [part for part in model.parts.all if part not in self.written]
        files = [name for part in variants if self._is_stale(part) for name in model.files_of(part)]
        return files + list(filter(model.is_copy, model.carried if self._changed else ()))

    def _write(self, part: Part, edit: Edit) -> None:
        self.written[part] = edit
        if part.kind is Kind.COMPONENT and (self._intent.as_template or _changes_values(edit)):
            self._changed.add(part.subfolder)
        for name, content in self._model.rewritten(part, edit).items():
            if content is None:
                self.left_out[name] = "it describes the old weights"
            else:
                self.rewritten[name] = content

    def _is_superseded(self, part: Part) -> bool:
        return MODULES in self._intent.files and bool(part.subfolder)

    def _is_stale(self, part: Part) -> bool:
        return part.kind is Kind.VARIANT and part.subfolder in self._changed

    def _sort_out_parts(self, stored: Joined, excluded: set[Part], in_place: bool) -> None:
        model, intent = self._model, self._intent
        # A variant or an adapter that is named by itself is all that is asked for.
        is_alone = stored.bare is not None and stored.bare != model.parts.model
        reasons = {}
        for part in (part for part in model.parts.all if part not in self.written):
            if part in excluded and part.kind is Kind.COMPONENT:
                raise InvalidArgumentError(
                    f"{model.folder} would not load without its part {part.name!r}; keep it, or "
                    "name the folder of one part as the source"
                )
            reason = "not selected" if part in excluded else None
            if self._is_superseded(part):
                reason = "the adapter has modules of its own"
            elif in_place and part.is_joined:
                if reason or (intent.strips_optimizer and part.name.startswith("optim")):
                    raise InvalidArgumentError(
                        f"{model.folder / part.manifest} is the files of ranks, which may hold the "
                        "only full weights; delete them yourself, or name another folder"
                    )
            elif reason and part.is_joined and not self._drops_state():
                raise InvalidArgumentError(
                    f"{model.folder / part.manifest} lies in the files of ranks, which go along "
                    "whole or not at all; leave them out with strip_optimizer (--strip-optimizer)"
                )
            elif in_place:
                is_stripped = intent.strips_optimizer and part.name.startswith("optim")
                reason = _STATE if is_stripped and part.kind is Kind.STATE else reason
            elif is_alone and (part.kind is not Kind.COMPONENT or not part.subfolder):
                reason = "another part than the one that was named"
            else:
                reason = reason or self._reason_against(part)
            if reason:
                reasons[part] = reason
            elif not in_place:
                self.copied.append(part)
        in_use = {model.config_name(part) for part in model.parts.all if part not in reasons}
        for part, reason in reasons.items():
            config = {model.config_name(part)}.intersection(model.carried) - in_use
            self.left_out |= dict.fromkeys([*model.files_of(part), *config], reason)

    def _reason_against(self, part: Part) -> str | None:
        intent = self._intent
        if part.kind is Kind.STATE:
            return _STATE if self._drops_state() else None
        if part.kind is Kind.ADAPTER and (intent.as_template or intent.merged):
            return "an adapter for the old weights"
        return _STALE if self._is_stale(part) else None

    def _sort_out_files(self) -> None:
        model, drops_state = self._model, self._drops_state()
        for name in model.carried:
            if model.is_state(name) and drops_state:
                self.left_out[name] = _STATE
            elif self._changed and model.is_copy(name):
                self.left_out[name] = _STALE
            elif name not in self.left_out and name not in self.rewritten:
                self.carried.setdefault(name, model.folder / name)
        self.left_out |= model.outside

    def _drops_state(self) -> bool:
        """An optimizer's state is of no use for other tensors than it was kept for."""
        intent = self._intent
        if intent.strips_optimizer or intent.as_template or intent.merged:
            return True
        return any(_shapes(edit.new) != _shapes(edit.old) for edit in self.written.values())


def _pieces(stored: Joined, source: Source) -> dict[Part, Source]:
    pieces = stored.split(source)
    if strays := pieces.get(None):
        names = some(stored.start_of(part) for part in stored.sources)
        raise InvalidArgumentError(
            f"{stored.name}: {some(sorted(strays.infos()), 3)} would be in none of its parts, "
            f"whose keys begin with {names}; for one part alone, name its folder as the source"
        )
    return {part: piece for part, piece in pieces.items() if part}


def _is_same(new: Source, old: Source) -> bool:
    is_alike = new.infos() == old.infos() and new.about.metadata == old.about.metadata
    return is_alike and all(new.home(key) == old.home(key) for key in old.infos())


def _changes_values(edit: Edit) -> bool:
    """Whether the edit makes another model of it, which a cast does not."""
    new, old = edit.new, edit.old
    if new.infos().keys() != old.infos().keys():
        return True
    return any(home_before_casts(new, key) != old.home(key) for key in old.infos())


def _shapes(source: Source) -> dict[str, tuple[int, ...]]:
    return {key: info.shape for key, info in source.infos().items()}
