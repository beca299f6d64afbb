"""The steps of a training folder, whichever tool wrote it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextlib import closing, suppress
from typing import NamedTuple

from ckpt.errors import (
    DataLossError,
    FailedPreconditionError,
    PathNotFoundError,
)
from ckpt.formats.bundle.file_names import prefix_of
from ckpt.formats.exported import SAVED_MODEL_FILES
from ckpt.formats.finding import folders, naming
from ckpt.formats.finding.search import MOST_HOPS, Search
from ckpt.fs.location import Location
from ckpt.tensorflow.state_file import STATE_FILE, locate, read_state


class Run(NamedTuple):
    """The numbered checkpoints of a training folder."""

    #: By rising step.
    steps: list[tuple[int, Location]]
    #: The steps that do not lead to the latest, as after a rollback. Only a state file tells.
    abandoned: frozenset[int] = frozenset()


def steps_in(folder: Location) -> list[tuple[int, Location]]:
    """The numbered checkpoints of a training folder, oldest first. Anything else has none."""
    return run_in(folder).steps


def run_in(folder: Location, hops: int = 0) -> Run:
    """The steps in the folder, or in the only subfolder that leads to checkpoints."""
    if hops > MOST_HOPS or not (stat := folder.find()) or not stat.is_dir:
        return Run([])
    listing = folder.children()
    if folders.manifest_in(listing) or any(name in listing for name in SAVED_MODEL_FILES):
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
        with closing(Search(as_folder=True).find(folder).manifest) as manifest:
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
