"""From whatever path a user gives to the checkpoint that it means."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Iterable
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple

from ckpt.core.keys import some
from ckpt.core.source import Source
from ckpt.errors import (
    AbortedError,
    DataLossError,
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    PathNotFoundError,
    PermissionDeniedError,
    UnimplementedError,
)
from ckpt.formats import folders, naming, registry
from ckpt.formats.builtin import BUNDLE, V1
from ckpt.formats.bundle.file_names import index_file, prefix_of
from ckpt.formats.dcp import SHARD_ENDING
from ckpt.formats.driver import Driver
from ckpt.formats.folders import SAVED_MODEL_FILES, is_file, is_prefix
from ckpt.formats.identify import Redirect, identify
from ckpt.formats.models import FIRST_GGUF, GRAPH
from ckpt.formats.origins import open_with
from ckpt.formats.probe import LIST_ENDING, Probe
from ckpt.formats.unsupported import ORBAX, ORBAX_FILES
from ckpt.fs.location import Location
from ckpt.storage.options import ReadOptions
from ckpt.storage.versioned_files import VersionedFile
from ckpt.tensorflow.state_file import STATE_FILE, locate, read_state

#: What trying a path as a prefix may raise when it is none. `_find` tells those from real failures.
_NOT_A_PREFIX = (
    PathNotFoundError,
    FailedPreconditionError,
    InvalidArgumentError,
    PermissionDeniedError,
)
_MOST_HOPS = 16  # through folders, state files and archives, which may form a loop
_ATTEMPTS = 3


class _Found(NamedTuple):
    driver: Driver
    #: Already open, so that the file which is read is the one that was identified.
    manifest: VersionedFile


class Run(NamedTuple):
    """The numbered checkpoints of a training folder."""

    #: By rising step.
    steps: list[tuple[int, Location]]
    #: The steps that do not lead to the latest, as after a rollback. Only a state file tells.
    abandoned: frozenset[int] = frozenset()


def open_source(
    location: Location,
    *,
    verify: bool = True,
    salvage: bool = False,
    format: str | None = None,
    as_folder: bool = False,
    dequantize: bool = False,
) -> Source:
    """Open a checkpoint of any format. `salvage` skips damaged parts, listing them in `faults`.

    With `as_folder`, a folder comes before a bundle of the same name.
    """
    options = ReadOptions(verify, salvage, dequantize)
    search = _Search(None if format is None else registry.named(format), as_folder)
    if not as_folder and search.takes_prefix(location):  # the usual case, in the fewest requests
        try:
            source = open_with(*_bundle_at(location), options)
        except _NOT_A_PREFIX:
            pass
        except DataLossError:
            if not _has_foreign_index(location):
                raise
        else:
            _warn_if_hiding(location)
            return source
    for _ in range(_ATTEMPTS - 1):  # a writer may retire or replace what is being looked at
        with suppress(PathNotFoundError, AbortedError):
            return search.open(location, options)
    return search.open(location, options)


def names_a_folder(path: object) -> bool:
    """Whether a path, as typed, ends in a slash. A `Location` no longer shows it."""
    if not isinstance(path, str | bytes | os.PathLike):
        return False
    return os.fsdecode(path).endswith(("/", "/.", os.sep))


def files_of(location: Location) -> list[Location]:
    """The files of the checkpoint that a path means, with its manifest last."""
    driver, manifest = _Search().find(location)
    with closing(manifest):
        return [*driver.files(manifest), manifest.location]


def steps_in(folder: Location) -> list[tuple[int, Location]]:
    """The numbered checkpoints of a training folder, oldest first. Anything else has none."""
    return run_in(folder).steps


def run_in(folder: Location, hops: int = 0) -> Run:
    if hops > _MOST_HOPS or not (stat := folder.find()) or not stat.is_dir:
        return Run([])
    listing = folder.children()
    if folders.manifest_in(listing) or SAVED_MODEL_FILES.intersection(listing):
        return Run([])
    files = folders.checkpoints_in(folder, listing)
    names = files if _runs_among(files) else folders.subfolders(folder)
    if names and all(map(naming.VERSION.fullmatch, names)):
        names = names[-1:]
    elif runs := _runs_among(names):
        return _one_run(folder, runs, listing)
    return run_in(folder / names[0], hops + 1) if len(names) == 1 and not files else Run([])


def _runs_among(names: list[str]) -> dict[str, list[tuple[int, str]]]:
    parts = {name for group in naming.parts_among(names) for name in group}
    return naming.runs_of(name for name in names if name not in parts)


def _one_run(folder: Location, runs: dict[str, list[tuple[int, str]]], listing: list[str]) -> Run:
    saved: list[str] = []
    if STATE_FILE in listing:
        with suppress(DataLossError, FailedPreconditionError, PathNotFoundError):
            state = read_state(folder / STATE_FILE)
            saved = [locate(folder, name)[0].name for name in (*state.paths, state.latest)]
    if len(runs) > 1:  # what the folder means tells which run is meant
        with closing(_Search(as_folder=True).find(folder).manifest) as manifest:
            name = manifest.location.name
        meant = naming.runs_of([prefix_of(name) or name])
        runs = {form: steps for form, steps in runs.items() if form in meant}
    if not runs:
        return Run([])
    ((form, steps),) = runs.items()
    order = [step for name in saved for step, _ in naming.runs_of([name]).get(form, ())]
    return Run([(step, folder / name) for step, name in steps], _abandoned(dict(steps), order))


def _abandoned(steps: Iterable[int], order: list[int]) -> frozenset[int]:
    """The steps above the latest, and those after which a lower one was saved."""
    found = {step for step in steps if order and step > order[-1]}
    lowest_since = math.inf
    for step in reversed(order):
        if step > lowest_since:
            found.add(step)
        lowest_since = min(lowest_since, step)
    return frozenset(found.intersection(steps))


class _Search:
    """The way from a path to a manifest. With `wanted`, the file's content is not asked."""

    def __init__(self, wanted: Driver | None = None, as_folder: bool = False) -> None:
        self._wanted, self._as_folder = wanted, as_folder
        #: Why the way went as it did, wherever there was a choice.
        self._reasons: list[str] = []
        #: The folder of the last choice, and the name that was chosen in it.
        self._choice: tuple[Location, str] | None = None

    def open(self, location: Location, options: ReadOptions) -> Source:
        self._reasons, self._choice = [], None
        try:
            source = open_with(*self._find_wanted(location), options)
        except DataLossError as error:
            if others := self._passed_over():
                raise DataLossError(f"{error}{_offer(others, 'also has')}") from None
            raise
        if self._reasons:
            _note(f"{location} means {source.name}: {'; '.join(self._reasons)}")
        return source

    def _find_wanted(self, location: Location) -> _Found:
        driver, manifest = found = self.find(location)
        if self._wanted and driver is not self._wanted:
            manifest.close()
            raise InvalidArgumentError(
                f"{manifest.location} has the format {driver.name}, not {self._wanted.name}; "
                "drop format="
            )
        return found

    def _passed_over(self) -> list[str]:
        """The other steps, for when the chosen one is damaged."""
        if self._choice:
            folder, chosen = self._choice
            with suppress(Error):
                return [step.name for _, step in steps_in(folder) if step.name != chosen]
        return []

    def takes_prefix(self, location: Location) -> bool:
        """False where adding `.index` would ask for another bucket or host."""
        if not location.name or self._wanted not in (None, BUNDLE):
            return False
        if location.root and "/" not in location.path.strip("/"):
            stat = location.find()
            return not (stat and stat.is_dir)
        return True

    def find(self, location: Location, hops: int = 0) -> _Found:
        if hops > _MOST_HOPS:
            raise FailedPreconditionError(f"{location} leads on and on; name the checkpoint itself")
        if self._as_folder and not hops and (stat := location.find()) and stat.is_dir:
            return self._in_folder(location, hops + 1)
        is_bundle = self.takes_prefix(location) and is_prefix(location)
        if is_bundle and (hops or not _has_foreign_index(location)):
            return _bundle_at(location)
        stat = location.find()
        if stat and stat.is_dir:
            return self._in_folder(location, hops + 1)
        if stat and location.name in SAVED_MODEL_FILES:
            return _in_saved_model(location.parent, self._wanted)
        if stat and location.name.endswith(SHARD_ENDING):
            return self._in_folder(location.parent, hops + 1)
        if (name := prefix_of(location.name)) and self._wanted in (None, BUNDLE, V1):
            return self.find(location.parent / name, hops + 1)
        if stat is None:
            return self._without_a_file(location, hops + 1)
        count = naming.shard_count(location.name)
        is_whole = folders.V1_SHARD.fullmatch(location.name) or FIRST_GGUF.fullmatch(location.name)
        if count > 1 and not is_whole:
            _note(f"{location} is one of {count} shards; name its folder for the whole")
        return self._in_file(location, hops + 1)

    def _in_file(self, location: Location, hops: int) -> _Found:
        with ExitStack() as unless_found:
            file = unless_found.enter_context(closing(VersionedFile(location)))
            found = identify(Probe(file), self._wanted)
            if isinstance(found, Driver):
                unless_found.pop_all()
                return _Found(found, file)
        if found is Redirect.STATE_FILE:
            return self._follow(location, hops)
        from ckpt.fs.resolve import inside_archive

        inside = inside_archive(location, "zip" if found is Redirect.ZIP else "tar")
        return self._in_folder(inside, hops)

    def _without_a_file(self, location: Location, hops: int) -> _Found:
        """A name that stands for several files, or for nothing."""
        if is_file(shard_list := location.with_ending(LIST_ENDING)):
            return self._in_file(shard_list, hops)
        if self._wanted and is_prefix(location):
            return _bundle_at(location)
        try:
            listing = location.parent.children()
        except (PathNotFoundError, FailedPreconditionError, UnimplementedError):
            raise PathNotFoundError(f"there is no checkpoint at {location}") from None
        if files := folders.v1_files(location, listing):
            return _Found(V1, VersionedFile(files[0]))
        if parts := [name for name in sorted(listing) if prefix_of(name) == location.name]:
            raise PathNotFoundError(
                f"{index_file(location)} is missing, and {some(parts)} cannot be read without it; "
                "copy it too. If it never existed, the save did not finish"
            )
        others = folders.named_in(listing)
        raise PathNotFoundError(f"there is no checkpoint at {location}{_offer(others)}")

    def _in_folder(self, folder: Location, hops: int) -> _Found:
        try:
            listing = folder.children()
        except (UnimplementedError, PermissionDeniedError):  # a web server, or a read-only grant
            if not is_file(folder / STATE_FILE):
                raise
            listing = [STATE_FILE]
        if self._wanted not in (None, BUNDLE) and (
            names := folders.named_in(listing, self._wanted)
        ):
            return self._choose(folder, names, listing, hops)
        if self._wanted and (exports := folders.exports_in(listing, self._wanted)):
            return self._only_export(folder, exports, hops)
        if whole := folders.manifest_in(listing):
            return _Found(whole[0], VersionedFile(folder / whole[1]))
        if folders.has_dcp_shards(listing):
            raise _dcp_without_metadata(folder)
        if ORBAX_FILES.intersection(listing):
            raise UnimplementedError(f"{folder} is {ORBAX}")
        for name in (STATE_FILE, f"{STATE_FILE}.txt"):
            if name in listing and is_file(folder / name) and _is_state(folder / name, listing):
                return self._follow(folder / name, hops)
        if SAVED_MODEL_FILES.intersection(listing):
            return _in_saved_model(folder, self._wanted)
        state = sorted(filter(naming.is_training_state, listing))
        files = folders.checkpoints_in(folder, listing)
        names = files or folders.subfolders(folder)
        remains = files or state or any(map(prefix_of, listing))
        exports = [] if remains else folders.exports_in(listing)
        if exports and not any(folders.leads_to_checkpoint(folder / name) for name in names):
            return self._only_export(folder, exports, hops)
        if names:
            if state:
                self._reasons.append(f"not the training state in {some(state)}")
            return self._choose(folder, names, listing, hops)
        if len(state) == 1:
            return self.find(folder / state[0], hops)
        if prefix := min(filter(None, map(prefix_of, listing)), default=None):
            return self.find(folder / prefix, hops)  # which says what is missing
        held = some(sorted(listing)) or "nothing"
        lacking = "model" if state else "checkpoint"
        raise PathNotFoundError(f"there is no {lacking} in {folder}, which holds {held}")

    def _only_export(self, folder: Location, names: list[str], hops: int) -> _Found:
        """Numbered ones are no steps: `layer_1.npy` and `layer_2.npy` are parts of a model."""
        if len(names) > 1:
            raise FailedPreconditionError(
                f"{folder} holds no checkpoint, but several files that ckpt reads; "
                f"add one of these names to the path: {some(names, 20)}"
            )
        return self.find(folder / names[0], hops)

    def _choose(self, folder: Location, names: list[str], listing: list[str], hops: int) -> _Found:
        model = naming.model_among(names, listing)
        chosen = model or naming.newest(names)
        for parts in naming.parts_among(names):
            if chosen is None or chosen in parts:
                raise _only_parts(folder, parts)
        if chosen is None:
            raise FailedPreconditionError(
                f"{folder} has no state file to say which checkpoint is meant; "
                f"add one of these names to the path: {some(names, 20)}"
            )
        if model and len(names) > 1:
            self._reasons.append(f"not {some(name for name in names if name != model)}")
        elif len(names) > 1:
            _check_that_they_are_steps(folder, names)
            self._reasons.append(f"the last of {len(names)} in {folder.name or folder}")
            self._choice = folder, chosen
        return self.find(folder / chosen, hops)

    def _follow(self, state_file: Location, hops: int) -> _Found:
        folder, latest = state_file.parent, read_state(state_file).latest
        half_copied = False
        for candidate in locate(folder, latest):
            self._choice = folder, candidate.name
            with suppress(PathNotFoundError):
                found = self.find(candidate, hops)
                self._reasons.append("the latest in the state file")
                return found
            if half_copied := _has_remains(candidate):  # never fall through to the original
                break
        others: list[str] = []
        with suppress(Error):
            others = folders.named_in(folder.children())
        problem = f"{state_file} names {latest!r} as the latest checkpoint, which is missing"
        # Published folders often keep one step and the state file of all. A writer changes it.
        if len(others) == 1 and not half_copied and read_state(state_file).latest == latest:
            _warn(f"{problem}; opening {others[0]!r}, the only one in the folder")
            return self._choose(folder, others, [], hops)
        raise PathNotFoundError(f"{problem}{_offer(others)}")


def _bundle_at(prefix: Location) -> _Found:
    return _Found(BUNDLE, VersionedFile(index_file(prefix)))


def _has_foreign_index(location: Location) -> bool:
    """Such as a search index, `emb.npz.index`, beside the checkpoint `emb.npz`."""
    with suppress(Error):
        return is_file(location) and not folders.is_bundle(location)
    return False


def _warn_if_hiding(prefix: Location) -> None:
    """Only on a local disk: elsewhere the look would cost every open two more requests."""
    with suppress(Error):
        if prefix.root or prefix.name == STATE_FILE or not (stat := prefix.find()):
            return
        if not stat.is_dir:
            _warn(f"{prefix} means the bundle {index_file(prefix)}, not the file of that name")
        elif folders.leads_to_checkpoint(prefix):
            _warn(f"{prefix} means the bundle {index_file(prefix)}; for the folder write {prefix}/")


def _check_that_they_are_steps(folder: Location, names: list[str]) -> None:
    """`w_0.pt` and `w_1.pt` may be steps, shards or ranks. Only shards differ in their keys."""
    first = naming.bare_count_from(names)
    if first is None or not is_file(folder / names[-1]):
        return
    keys = []
    with suppress(Error):
        for name in names[-2:]:
            with closing(open_source(folder / name, verify=False)) as source:
                keys.append(set(source.infos()))
    if len(keys) == 2 and all(keys) and keys[0].isdisjoint(keys[1]):
        raise _only_parts(folder, names)
    if first == 0:
        _warn(
            f"{folder}: taking {some(names)} for steps, and opening only the last. If they are "
            "ranks, that is a part of the model. Name the file to say that it is meant"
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
            "copy it too, or name a shard to open just that one"
        )
    return FailedPreconditionError(
        f"{folder} holds a model in ranks or shards, {some(parts)}, and nothing says how they "
        "join; join them with the program that wrote them, or name one to open just that part"
    )


def _dcp_without_metadata(folder: Location) -> Error:
    return DataLossError(
        f"{folder} is a folder of torch.distributed.checkpoint without its hidden file .metadata; "
        "copy that too. If it never existed, the save did not finish"
    )


def _is_state(location: Location, listing: list[str]) -> bool:
    try:
        with closing(VersionedFile(location)) as file:
            return identify(Probe(file)) is Redirect.STATE_FILE
    except DataLossError as error:
        raise DataLossError(f"{error}{_offer(folders.named_in(listing))}") from None


def _in_saved_model(folder: Location, wanted: Driver | None = None) -> _Found:
    """Its variables. Its constants only if they are wanted, or if it is frozen."""
    prefix, graph = folder / "variables" / "variables", folder / "saved_model.pb"
    if wanted is not GRAPH and is_file(index_file(prefix)):
        return _bundle_at(prefix)
    from ckpt.formats.models.tf_graph import is_frozen

    if is_file(graph) and (wanted is GRAPH or is_frozen(graph)):
        return _Found(GRAPH, VersionedFile(graph))
    raise PathNotFoundError(
        f"{folder} is a SavedModel without {graph if wanted is GRAPH else index_file(prefix)}; "
        "copy all of its folder"
    )


def _has_remains(prefix: Location) -> bool:
    try:
        return prefix.name in map(prefix_of, prefix.parent.children())
    except (PathNotFoundError, FailedPreconditionError, UnimplementedError):
        return False


def _offer(names: list[str], has: str = "has") -> str:
    return f"; the folder {has} {some(names[::-1], 10)}" if names else ""


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _note(message: str) -> None:
    """For a choice that is sound, but that a user should be able to see. The commands print it."""
    import logging

    logging.getLogger("ckpt").info("%s", message)
