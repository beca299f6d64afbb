"""The way from a path to a manifest, through folders, state files and archives."""

from __future__ import annotations

import re
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple

from ckpt.core.keys import natural_order, some
from ckpt.errors import (
    AbortedError,
    DataLossError,
    Error,
    FailedPreconditionError,
    PathNotFoundError,
    PermissionDeniedError,
    UnimplementedError,
)
from ckpt.formats import registry
from ckpt.formats.builtin import BUILT_IN, BUNDLE, V1
from ckpt.formats.bundle.file_names import index_file, prefix_of
from ckpt.formats.common.probe import LIST_ENDING, FolderProbe, Probe, is_file
from ckpt.formats.common.rank_names import members_of
from ckpt.formats.driver import Driver
from ckpt.formats.exported import FIRST_GGUF
from ckpt.formats.finding import folders, naming
from ckpt.formats.finding.classify import Meaning, classify
from ckpt.formats.finding.folders import is_prefix
from ckpt.formats.finding.identify import Redirect, identify
from ckpt.formats.finding.parts import Part, Parts, is_step, named_adapters, parts_claimed
from ckpt.formats.finding.pending import marked_steps, unrecorded
from ckpt.formats.origins import open_with
from ckpt.formats.tf_v1 import V1_SHARD
from ckpt.formats.trainers import RANKS
from ckpt.fs.location import Location
from ckpt.storage.options import ReadOptions
from ckpt.storage.versioned_files import VersionedFile
from ckpt.tensorflow.state_file import STATE_FILE, locate, read_state

MOST_HOPS = 16  # folders, state files and archives may form a loop


class Found(NamedTuple):
    driver: Driver
    #: The manifest is open already, so the file that is read is the one that was identified.
    manifest: VersionedFile


class Search:
    """One search. A `wanted` format is believed unless the file is certainly of another."""

    def __init__(self, wanted: Driver | None = None, as_folder: bool = False) -> None:
        self.wanted, self._as_folder = wanted, as_folder
        #: Why the way went as it did, wherever there was a choice.
        self.reasons: list[str] = []
        #: The folder of the last choice, and the name that was chosen in it.
        self.choice: tuple[Location, str] | None = None
        #: The folder that was found, if its format says that the save has not finished.
        self.unfinished: Location | None = None

    def takes_prefix(self, location: Location) -> bool:
        """Whether a path may be a prefix. Adding `.index` to a bucket would name another bucket."""
        if not location.name or self.wanted not in (None, BUNDLE):
            return False
        if location.root and "/" not in location.path.strip("/"):
            stat = location.find()
            return not (stat and stat.is_dir)
        return True

    def find(self, location: Location) -> Found:
        found = self.reach(location)
        return self.model_of(found) if isinstance(found, Parts) else found

    def model_of(self, parts: Parts) -> Found:
        if parts.model is None:
            raise FailedPreconditionError(
                f"{parts.folder} has no part that is plainly the model; add one of these names "
                f"to the path: {some((part.manifest for part in parts.all), 20)}"
            )
        others = [p.name if parts.format else p.manifest for p in parts.all if p != parts.model]
        if others:
            self.reasons.append(f"not its other parts, {some(others)}")
        return self.part(parts, parts.model)

    def part(self, parts: Parts, part: Part) -> Found:
        location = parts.folder / part.manifest
        if parts.format and part == parts.model:
            return Found(registry.named(parts.format), VersionedFile(location))
        if not (parts.format or part.is_joined or location.exists()):
            raise DataLossError(f"{location} is missing, though the model needs it; copy it too")
        return self.find(location)

    def reach(self, location: Location, hops: int = 0) -> Found | Parts:
        """`find`, which stops at a folder that has parts."""
        if hops > MOST_HOPS:
            raise FailedPreconditionError(f"{location} leads on and on; name the checkpoint itself")
        if self._as_folder and not hops and (stat := location.find()) and stat.is_dir:
            return self._in_folder(self._classified(location), hops + 1)
        is_bundle = self.takes_prefix(location) and is_prefix(location)
        if is_bundle and (hops or not has_foreign_index(location)):
            return bundle_at(location)
        stat = location.find()
        if stat and stat.is_dir:
            return self._in_folder(self._classified(location), hops + 1)
        if stat and any(location.name.endswith(each.member_suffixes) for each in BUILT_IN):
            around = classify(location.parent, [location.name], self.wanted)
            if around.claim:
                return self._as_claimed(around, hops + 1)
        if (name := prefix_of(location.name)) and self.wanted in (None, BUNDLE, V1):
            return self.reach(location.parent / name, hops + 1)
        if stat is None:
            return self._without_a_file(location, hops + 1)
        count = naming.shard_count(location.name)
        is_whole = V1_SHARD.fullmatch(location.name) or FIRST_GGUF.fullmatch(location.name)
        if count > 1 and not is_whole:
            note(f"{location} is one of {count} shards; name its folder for the whole")
        return self._in_file(location, hops + 1)

    def _in_file(self, location: Location, hops: int) -> Found | Parts:
        try:
            file = VersionedFile(location)
        except PathNotFoundError:  # it was there a moment ago
            raise _overtaken(location) from None
        with ExitStack() as unless_found:
            unless_found.callback(file.close)
            found = identify(Probe(file), self.wanted)
            if isinstance(found, Driver):
                unless_found.pop_all()
                return Found(found, file)
        if found is Redirect.STATE_FILE:
            return self._follow(location, hops)
        return self._in_folder(self._classified(_inside(location, found)), hops)

    def _without_a_file(self, location: Location, hops: int) -> Found | Parts:
        """Find a checkpoint whose name is no file's, but stands for several."""
        if is_file(shard_list := location.with_ending(LIST_ENDING)):
            return self._in_file(shard_list, hops)
        if self.wanted and is_prefix(location):
            return bundle_at(location)
        if member := _in_an_archive(location):
            return self.reach(member, hops)
        try:
            listing = location.parent.children()
        except (PathNotFoundError, FailedPreconditionError, UnimplementedError):
            raise PathNotFoundError(f"there is no checkpoint at {location}") from None
        if any(file.name in listing and is_file(file) for file in (location, shard_list)):
            raise _overtaken(location)
        if files := folders.v1_files(location, listing):
            return Found(V1, VersionedFile(files[0]))
        if ranks := members_of(location.name, listing):
            return Found(RANKS, VersionedFile(location.parent / ranks[0]))
        if parts := [name for name in sorted(listing) if prefix_of(name) == location.name]:
            lost = f"{index_file(location)} is missing, and {some(parts)} cannot be read without it"
            if _is_recorded(location, listing) and not is_prefix(location):
                raise DataLossError(f"{lost}; copy it too")
            raise PathNotFoundError(
                f"{lost}; copy it too. If it never existed, the save did not finish"
            )
        others = folders.named_in(listing)
        raise PathNotFoundError(f"there is no checkpoint at {location}{offer(others)}")

    def _classified(self, folder: Location) -> Meaning:
        try:
            listing = folder.children()
        except (UnimplementedError, PermissionDeniedError):  # a web server, or a read-only grant
            if not is_file(folder / STATE_FILE):
                raise
            listing = [STATE_FILE]
        return classify(folder, listing, self.wanted)

    def _in_folder(self, meaning: Meaning, hops: int) -> Found | Parts:
        folder, wanted = meaning.folder, self.wanted
        if wanted and wanted is not meaning.claimant and not _holds_model_in(meaning, wanted):
            if wanted is not BUNDLE and (names := folders.named_in(meaning.names, wanted)):
                return self._choose(meaning, names, hops)
            if exports := folders.exports_in(meaning.names, wanted):
                return self._only_export(folder, exports, hops)
        if meaning.claim:
            return self._as_claimed(meaning, hops)
        try:
            state_file = meaning.state_file()
        except DataLossError as error:
            raise DataLossError(f"{error}{offer(folders.named_in(meaning.names))}") from None
        return self._follow(state_file, hops) if state_file else self._by_names(meaning, hops)

    def _as_claimed(self, meaning: Meaning, hops: int) -> Found | Parts:
        folder, claim = meaning.folder, meaning.claim
        assert claim and meaning.claimant
        if claim.fault:
            raise claim.fault
        if claim.committed is False:
            self.unfinished = folder
        if claim.latest:
            self.reasons.append(f"the latest in {folder.name or folder}")
            self.choice = folder, claim.latest
            return self.reach(folder / claim.latest, hops)
        if claim.manifest and not claim.parts:
            return Found(meaning.claimant, VersionedFile(folder / claim.manifest))
        return parts_claimed(folder, meaning.claimant, claim)

    def _by_names(self, meaning: Meaning, hops: int) -> Found | Parts:
        """A checkpoint or a step. Failing those, an exported model or a lone optimizer's file."""
        bundles = folders.named_in(meaning.names, BUNDLE) if self.wanted is BUNDLE else []
        if not bundles and meaning.parts:
            return meaning.parts
        folder, names = meaning.folder, bundles or meaning.files or meaning.subfolders
        state = sorted(filter(naming.is_training_state, meaning.names))
        prefix = min(filter(None, map(prefix_of, meaning.names)), default=None)
        exports = [] if meaning.files or state or prefix else folders.exports_in(meaning.names)
        if exports and not any(map(meaning.leads_on, names)):
            return self._only_export(folder, exports, hops)
        if steps := _steps_beside_side_files(meaning):
            raise FailedPreconditionError(
                f"{folder} has both files and a trainer's steps; add one of these names to the "
                f"path: {some([steps[-1], *names], 20)}"
            )
        if names:
            if state:
                self.reasons.append(f"not the training state in {some(state)}")
            if meaning.files and (beside := folders.exports_in(meaning.names)):
                self.reasons.append(f"not the exported {some(beside)}")
            if meaning.unfinished:
                self.reasons.append(f"not the unfinished {some(meaning.unfinished)}")
            return self._choose(meaning, names, hops)
        if len(state) == 1:
            return self.reach(folder / state[0], hops)
        if prefix:
            return self.reach(folder / prefix, hops)  # which says what is missing
        held = some(sorted(meaning.listing)) or "nothing"
        lacking = "model" if state else "checkpoint"
        if meaning.unfinished or marked_steps(meaning.listing):
            lacking = "finished checkpoint"
        raise PathNotFoundError(f"there is no {lacking} in {folder}, which holds {held}")

    def _only_export(self, folder: Location, names: list[str], hops: int) -> Found | Parts:
        """Numbered exports are no steps: `layer_1.npy` and `layer_2.npy` are parts of a model."""
        if len(names) > 1:
            raise FailedPreconditionError(
                f"{folder} holds no checkpoint, but several files that ckpt reads; "
                f"add one of these names to the path: {some(names, 20)}"
            )
        return self.reach(folder / names[0], hops)

    def _choose(self, meaning: Meaning, names: list[str], hops: int) -> Found | Parts:
        folder, model = meaning.folder, naming.model_among(names, meaning.listing)
        chosen = model or naming.newest(names)
        for parts in naming.parts_among(names):
            if chosen is None or chosen in parts:
                raise _only_parts(folder, parts)
        if chosen is None:
            if adapters := named_adapters(FolderProbe(folder, meaning.listing), names):
                return adapters
            raise FailedPreconditionError(
                f"{folder} has no state file to say which checkpoint is meant; "
                f"add one of these names to the path: {some(names, 20)}"
            )
        if model and len(names) > 1:
            self.reasons.append(f"not {some(name for name in names if name != model)}")
        elif len(names) > 1:
            _check_that_they_are_steps(meaning, names)
            self.reasons.append(f"the last of {len(names)} in {folder.name or folder}")
            self.choice = folder, chosen
        # A subfolder that was looked into needs no second listing, unless a format is wanted.
        if not self.wanted and hops < MOST_HOPS and (inner := meaning.seen.get(chosen)):
            return self._in_folder(inner, hops + 1)
        return self.reach(folder / chosen, hops)

    def _follow(self, state_file: Location, hops: int) -> Found | Parts:
        folder, latest = state_file.parent, read_state(state_file).latest
        for candidate in locate(folder, latest):
            self.choice = folder, candidate.name
            with suppress(PathNotFoundError):
                found = self.reach(candidate, hops)
                self.reasons.append("the latest in the state file")
                return found
            if _has_remains(candidate):  # never fall through to the original
                break
        if read_state(state_file).latest != latest:  # a writer has retired that step
            raise _overtaken(candidate)
        self.choice = None
        others: list[str] = []
        with suppress(Error):
            others = folders.named_in(classify(folder).names)
        raise DataLossError(
            f"{state_file} names {latest!r} as the latest checkpoint, which is missing; copy it "
            f"too, or add another's name to the path{offer(others)}"
        )


def _steps_beside_side_files(meaning: Meaning) -> list[str]:
    """The steps in a folder whose own files, such as `stats.npz`, may well be no model."""
    steps = sorted(filter(is_step, meaning.names), key=natural_order)
    if not steps or not meaning.files or any(map(naming.may_be_model, meaning.files)):
        return []
    return steps if steps[-1] in meaning.subfolders and meaning.leads_on(steps[-1]) else []


def _inside(archive: Location, kind: Redirect) -> Location:
    from ckpt.fs.resolving.resolve import inside_archive

    return inside_archive(archive, "zip" if kind is Redirect.ZIP else "tar")


def _in_an_archive(location: Location) -> Location | None:
    """What a path such as `models.zip/a/best.pt` names."""
    if found := re.fullmatch(r".*\.(zip|tar|tgz|tar\.\w+|nemo)/(.+)", location.path, re.IGNORECASE):
        archive = location
        for _ in found[2].split("/"):
            archive = archive.parent
        if is_file(archive):
            kind = Redirect.ZIP if found[1].lower() == "zip" else Redirect.TAR
            return _inside(archive, kind) / found[2]
    return None


def _holds_model_in(meaning: Meaning, format: Driver) -> bool:
    """Whether the weights that the folder's library would load have this format."""
    model = meaning.parts.model if meaning.parts and not meaning.claim else None
    return model is not None and f".{format.name}" in model.manifest


def _overtaken(location: Location) -> Error:
    """A race must not read as "there is no checkpoint", on which a program may start afresh."""
    return AbortedError(f"{location} was replaced or deleted while it was being opened; try again")


def bundle_at(prefix: Location) -> Found:
    return Found(BUNDLE, VersionedFile(index_file(prefix)))


def has_foreign_index(location: Location) -> bool:
    """Whether a file has another program's index beside it, as `emb.npz` has `emb.npz.index`."""
    with suppress(Error):
        return is_file(location) and not folders.is_bundle(location)
    return False


def _check_that_they_are_steps(meaning: Meaning, names: list[str]) -> None:
    """`w_0.pt` and `w_1.pt` may be steps, shards or ranks.

    Only shards differ in their keys, and ranks count from 0. A folder that a format claims is a
    whole checkpoint.
    """
    folder, first = meaning.folder, naming.bare_count_from(names)
    if first is None or ((last := meaning.seen.get(names[-1])) and last.claim):
        return
    keys = []
    with suppress(Error):
        for name in names[-2:]:
            found = Search().find(folder / name)
            with closing(open_with(*found, ReadOptions(verify=False))) as source:
                keys.append(set(source.infos()))
    if len(keys) == 2 and all(keys) and keys[0].isdisjoint(keys[1]):
        raise _only_parts(folder, names)
    if first == 0:
        raise FailedPreconditionError(
            f"{folder} holds {some(names)}, which may be steps, or ranks that each have a part of "
            "the model; add the name that is meant to the path"
        )


def _only_parts(folder: Location, parts: list[str]) -> Error:
    count = naming.shard_count(parts[0])
    if len(parts) < count:
        return DataLossError(
            f"{folder} has only {len(parts)} of {count} shards, {some(parts)}; "
            f"copy the others too, with their list (*{LIST_ENDING})"
        )
    if count or naming.KERAS_SHARD.fullmatch(parts[0]):
        return FailedPreconditionError(
            f"{folder} has the shards {some(parts)}, but not the JSON file that lists them; "
            "copy it too"
        )
    return FailedPreconditionError(
        f"{folder} holds a model in ranks or shards, {some(parts)}, and nothing says how they "
        "join; give the axes to `ckpt join`, or join them with the program that wrote them"
    )


def _is_recorded(prefix: Location, listing: list[str]) -> bool:
    """Whether the state file beside a prefix names it, so that its save did finish."""
    state = classify(prefix.parent, listing).state if STATE_FILE in listing else None
    return not unrecorded(prefix.parent, {prefix.name}, state)


def _has_remains(prefix: Location) -> bool:
    try:
        return prefix.name in map(prefix_of, prefix.parent.children())
    except (PathNotFoundError, FailedPreconditionError, UnimplementedError):
        return False


def offer(names: list[str], has: str = "has") -> str:
    return f"; the folder {has} {some(names[::-1], 10)}" if names else ""


def note(message: str) -> None:
    """Log a choice that is sound, but that a user should be able to see. The commands print it."""
    import logging

    logging.getLogger("ckpt").info("%s", message)
