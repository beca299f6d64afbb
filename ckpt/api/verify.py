"""`verify`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

from ckpt.api.checkpoint import Checkpoint
from ckpt.api.opening import Readable, opened, reopenable, run_at
from ckpt.core.progress import Progress, reporting, total_bytes
from ckpt.core.selection import Patterns
from ckpt.core.source import Advance, Source, unobserved
from ckpt.edits.names.empty_weights import empty_weights
from ckpt.edits.names.rekey import selected
from ckpt.errors import (
    DataLossError,
    Error,
    FailedPreconditionError,
    PermissionDeniedError,
    UnimplementedError,
)
from ckpt.formats.finding.joined import Choice
from ckpt.formats.finding.parts import Kind
from ckpt.formats.finding.steps import steps_in
from ckpt.formats.model_folders.around import whole_model
from ckpt.formats.model_folders.folder import BROKEN_LINK, ModelFolder
from ckpt.formats.model_folders.saved_model_graph import expected_variables, graph_of, misfits
from ckpt.fs.backends.lent_files import is_file_object, name_of
from ckpt.fs.redact import redact_url
from ckpt.fs.resolving.resolve import PathLike, StorageOptions, resolve
from ckpt.storage.reading.diagnose import ADVICE
from ckpt.storage.reading.faults import Fault, as_damage, faults_in, listing_faults


@dataclass(frozen=True)
class VerifyReport:
    """What `verify` found."""

    path: str
    #: None if the checkpoint is too damaged to open.
    format: str | None
    tensors: int
    nbytes: int
    #: False where some data has no checksum or was not checked, so a flipped bit can go unseen.
    checksummed: bool
    faults: tuple[Fault, ...]
    #: The tensors, or the graph, that ckpt cannot decode: known neither as damaged nor as intact.
    unchecked: tuple[Fault, ...] = ()
    #: How many tensors `include` and `exclude` left out.
    left_out: int = 0
    #: If the path is a training folder, all its steps. Only the one at `path` was checked.
    steps: tuple[int, ...] = ()
    #: For a folder with several parts, their names.
    parts: tuple[str, ...] = ()
    #: The model's other files in which nothing could show damage, such as a README.
    unread: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return not self.faults


def verify(
    path: Readable,
    *,
    format: str | None = None,
    finite: bool = False,
    include: Patterns = None,
    exclude: Patterns = None,
    executor: Executor | None = None,
    progress: Progress = False,
    storage_options: StorageOptions = None,
) -> VerifyReport:
    """Read every tensor and report all damage: checksums, sizes and the cover of slices.

    A folder means all its parts, with its configs and any other checkpoints in it. A SavedModel's
    variables are checked against its graph.
    With `finite`, NaN and infinity are faults too, except in Python values such as a best loss
    that starts out infinite. Damage is reported, not raised. A file that is over one of
    ckpt's limits raises `ResourceExhaustedError`.
    With `executor`, its workers do the reading. `format` is that of `open`.
    """
    try:
        path = reopenable(path)
        how = {"format": format, "parts": Choice(Kind.ALL), "storage_options": storage_options}
        with opened(path, salvage=True, **how) as whole:
            source = selected(whole, include, exclude)
            total = total_bytes(source)
            with reporting(progress, "verifying", total) as advance:
                found = listing_faults(whole) + _all_faults(source, finite, executor, advance)
            found = _without_settings(found, whole) + _graph_faults(whole, source)
            found += empty_weights(source)
            model = (
                whole_model(whole) if source is whole and not isinstance(path, Checkpoint) else None
            )
            in_files, unread = _faults_in_files(model, finite, progress) if model else ([], [])
            told = {fault.message for fault in found}
            found += [fault for fault in in_files if fault.message not in told]
            parts = model.parts.all if model else ()
            unchecked = tuple(fault for fault in found if fault.kind == "unreadable")
            return VerifyReport(
                source.name,
                source.about.format,
                len(source.infos()),
                total,
                source.about.checksummed and all(fault.key is None for fault in unchecked),
                tuple(fault for fault in found if fault.kind != "unreadable"),
                unchecked,
                left_out=len(whole.infos().keys() - source.infos().keys()),
                steps=tuple(step for step, _ in run_at(path, source.name, storage_options).steps),
                parts=tuple(part.name for part in parts) if len(parts) > 1 else (),
                unread=tuple(unread),
            )
    except DataLossError as error:
        if isinstance(path, Checkpoint):
            raise
        is_lent = is_file_object(path, "read")
        name = name_of(path) if is_lent else str(resolve(cast(PathLike, path), storage_options))
        return VerifyReport(name, None, 0, 0, False, (as_damage(None, error),))


def verify_each(
    paths: Sequence[PathLike], all_steps: bool, storage_options: StorageOptions, **settings: Any
) -> Iterator[VerifyReport]:
    """A report for each path, or with `all_steps` for each step of a training folder.

    Among several checkpoints, one that is absent or out of reach is a fault and stops no other.
    """
    for path in paths:
        steps = steps_in(resolve(path, storage_options)) if all_steps else []
        checkpoints: list[Readable] = [step for _, step in steps]
        for each in checkpoints or [path]:
            try:
                yield verify(each, storage_options=storage_options, **settings)
            except Error as error:
                if len(paths) == 1 and not all_steps:
                    raise
                fault = Fault(None, str(error), "unreadable")
                yield VerifyReport(redact_url(str(each)), None, 0, 0, False, (fault,))


def by_cause(faults: Iterable[Fault]) -> Iterator[tuple[str, list[str]]]:
    """One message for each cause, such as a missing shard, with the further keys that it costs."""
    alike: dict[str | Fault, list[Fault]] = defaultdict(list)
    for fault in faults:
        alike[fault._shared_cause or fault].append(fault)
    for first, *others in alike.values():
        yield first.message, [fault.key for fault in others if fault.key is not None]


def _faults_in_files(
    model: ModelFolder, finite: bool, progress: Progress
) -> tuple[list[Fault], list[str]]:
    """The faults in a model's carried files, and the files that nothing can check."""
    broken = [name for name, why in model.outside.items() if why == BROKEN_LINK]
    faults = [
        Fault(None, f"{model.folder / name} is a link to nothing")
        for name in broken
        if model.is_needed(name)
    ]
    unread = []
    for name in model.carried:
        try:
            if model.holds_tensors(name):
                report = verify(model.folder / name, finite=finite, progress=progress)
                faults += [replace(fault, key=None) for fault in report.faults]
            elif not model.check(name):
                unread.append(name)
        except DataLossError as error:
            faults.append(as_damage(None, error))
        except (UnimplementedError, PermissionDeniedError, FailedPreconditionError):
            unread.append(name)
    return faults, unread


def _without_settings(faults: list[Fault], source: Source) -> list[Fault]:
    """A setting need not be finite."""
    if any(fault.kind == "not finite" for fault in faults):
        with suppress(DataLossError):
            settings = source.about.tree.settings(source.name)
            return [f for f in faults if f.kind != "not finite" or f.key not in settings]
    return faults


def _graph_faults(whole: Source, chosen: Source) -> list[Fault]:
    graph = None
    with suppress(PermissionDeniedError):  # a grant for the variables alone
        graph = graph_of(whole) if whole.origin else None
    if graph is None:
        return []
    try:
        reasons = misfits(expected_variables(graph), whole.infos())
    except DataLossError as error:
        return [Fault(None, str(error).removesuffix(ADVICE), "graph")]
    except (UnimplementedError, PermissionDeniedError) as error:
        problem = f"the variables are not checked against the graph: {error}"
        return [Fault(None, problem, "unreadable")]
    # A filter asks only about what it lets through. A damaged listing has been reported.
    only_listed = chosen is not whole or whole.about.faults
    return [
        Fault(key, f"{whole.name} does not fit {graph}: {key!r} {why}", "graph")
        for key, why in reasons.items()
        if key in chosen.infos() or not only_listed
    ]


def _all_faults(
    source: Source, finite: bool, executor: Executor | None, advance: Advance
) -> list[Fault]:
    """The faults that reading finds, less those that the listing has already."""
    known = set(listing_faults(source))
    if executor is None:
        found = _faults_met(source, source.order(), finite, advance)
    else:
        from ckpt.saving.executor import map_keys

        tasks = map_keys(executor, partial(_faults_met, finite=finite), source, advance)
        found = [fault for faults in tasks for fault in faults]
    return [fault for fault in dict.fromkeys(found) if fault not in known]


def _faults_met(
    source: Source, keys: Sequence[str], finite: bool, advance: Advance = unobserved
) -> list[Fault]:
    """Reading may add to the listing's faults, as when a file has bytes after its end."""
    return faults_in(source, keys, finite, advance) + listing_faults(source)
