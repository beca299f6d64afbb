"""The steps of a training folder, whichever tool wrote it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextlib import closing
from typing import NamedTuple

from ckpt.errors import DataLossError, UnimplementedError
from ckpt.formats.bundle.file_names import prefix_of
from ckpt.formats.finding import naming
from ckpt.formats.finding.classify import Meaning, classify
from ckpt.formats.finding.search import MOST_HOPS, Search
from ckpt.fs.location import Location
from ckpt.tensorflow.state_file import locate, read_state


class Run(NamedTuple):
    """The numbered checkpoints of a training folder."""

    #: The steps and their paths, by rising step.
    steps: list[tuple[int, Location]]
    #: The steps that do not lead to the latest, as after a rollback. Only a state file tells.
    abandoned: frozenset[int] = frozenset()
    #: Why that is not known, if the state file cannot be read.
    fault: DataLossError | None = None


def steps_in(folder: Location) -> list[tuple[int, Location]]:
    """The numbered checkpoints of a training folder, oldest first. Anything else has none."""
    return run_in(folder).steps


def run_in(folder: Location) -> Run:
    """The steps in the folder, or in the only subfolder that leads to checkpoints."""
    stat = folder.find()
    return _run_of(classify(folder), 0) if stat and stat.is_dir else Run([])


def _run_of(meaning: Meaning | None, hops: int) -> Run:
    if meaning is None or hops > MOST_HOPS or (meaning.claim and not meaning.claim.latest):
        return Run([])
    files = [] if meaning.claim else meaning.files
    is_run = _runs_among(files) and not (meaning.parts and not meaning.parts.model)
    own = {part.subfolder for part in meaning.parts.all} if meaning.parts else ()
    names = files if is_run else [name for name in meaning.subfolders if name not in own]
    if names and all(map(naming.VERSION.fullmatch, names)):
        names = names[-1:]
    elif runs := _runs_among(names):
        return _one_run(meaning, runs, are_folders=names is not files)
    return _run_of(meaning.below(names[0]), hops + 1) if len(names) == 1 and not files else Run([])


def _runs_among(names: list[str]) -> dict[str, list[tuple[int, str]]]:
    parts = {name for group in naming.parts_among(names) for name in group}
    return naming.runs_of(name for name in names if name not in parts)


def _one_run(meaning: Meaning, runs: dict[str, list[tuple[int, str]]], are_folders: bool) -> Run:
    folder, latest = meaning.folder, meaning.claim.latest if meaning.claim else None
    saved = [latest] if latest else []
    if state := meaning.state:
        saved = [locate(folder, name)[0].name for name in (*state.paths, state.latest)]
    if len(runs) > 1:  # what the folder means tells which run is meant
        meant = naming.runs_of([latest or _name_meant_by(folder)])
        runs = {form: steps for form, steps in runs.items() if form in meant}
    if not runs:
        return Run([])
    ((form, steps),) = runs.items()
    # A look into each step costs a request, so it is taken only where the format marks its commits.
    if are_folders and meaning.is_committed(steps[-1][1]):
        steps = [(step, name) for step, name in steps if meaning.is_committed(name) is not False]
    order = [step for name in saved for step, _ in naming.runs_of([name]).get(form, ())]
    places = [(step, folder / name) for step, name in steps]
    return Run(places, _abandoned(dict(steps), order), None if saved else _state_fault(meaning))


def _state_fault(meaning: Meaning) -> DataLossError | None:
    try:
        if file := meaning.state_file():
            read_state(file)
    except DataLossError as fault:
        return fault
    except UnimplementedError:  # another tool's file of that name
        pass
    return None


def _name_meant_by(folder: Location) -> str:
    with closing(Search(as_folder=True).find(folder).manifest) as manifest:
        return prefix_of(manifest.location.name) or manifest.location.name


def _abandoned(steps: Iterable[int], order: list[int]) -> frozenset[int]:
    """The steps above the latest, and those after which a lower one was saved."""
    found = {step for step in steps if order and step > order[-1]}
    lowest_since = math.inf
    for step in reversed(order):
        if step > lowest_since:
            found.add(step)
        lowest_since = min(lowest_since, step)
    return frozenset(found.intersection(steps))
