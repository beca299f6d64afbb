"""Choosing the step to read."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from ckpt.core.keys import some
from ckpt.errors import AbortedError, DataLossError, Error, PathNotFoundError
from ckpt.formats.finding.classify import classify
from ckpt.formats.finding.naming import runs_of
from ckpt.fs.location import Location
from ckpt.manager.step_folder import INDEX, PENDING, Folder, Survey, warn

_Result = TypeVar("_Result")


def read_step(folder: Folder, step: int, read: Callable[[Location], _Result]) -> _Result:
    steps = folder.survey().steps
    if step not in steps:
        near = sorted(sorted(steps, key=lambda other: abs(other - step))[:5])
        hint = f"the nearest are {near}" if near else "it has none at all"
        raise PathNotFoundError(f"{folder.location} has no step {step}; {hint}")
    return read(steps[step])


def read_newest(
    folder: Folder, read: Callable[[Location], _Result], damaged: set[int]
) -> tuple[int, _Result] | None:
    """Read the newest step that can be, and add those passed over to `damaged`.

    Only damage leads to an older step: an outage or a refusal says nothing about this one.
    """
    survey = folder.survey()
    if survey.steps and (problem := _state_problem(folder, survey)):
        warn(f"{problem}. Going by the steps in the folder, step {survey.newest_first[0]} is used")
    faults: dict[int, Exception] = {}
    while (step := next((s for s in survey.newest_first if s not in faults), None)) is not None:
        try:
            return step, read(survey.steps[step])
        except (DataLossError, PathNotFoundError, AbortedError) as error:
            before, survey = survey, folder.survey()
            was_deleted = step not in survey.steps or isinstance(error, PathNotFoundError)
            if was_deleted and survey.state != before.state:
                continue  # by retention, so there is a newer one, or it was saved again since
            if isinstance(error, AbortedError):
                raise
            faults[step] = error
            damaged.add(step)
            if others := [other for other in survey.newest_first if other not in faults]:
                # The error's further lines advise another restore, which is about to happen.
                cause = str(error).partition("\n")[0]
                warn(f"step {step} is damaged, so step {others[0]} is used: {cause}")
    if faults:
        causes = "".join(f"\n  step {step}: {error}" for step, error in faults.items())
        raise DataLossError(
            f"every step in {folder.location} is damaged; `ckpt verify` shows what survives, and "
            f"a new folder starts afresh:{causes}"
        )
    if problem := _state_problem(folder, survey):
        raise DataLossError(
            f"{problem}. The folder has no other step; to start afresh, delete that file"
        )
    if written := folder.having(INDEX, survey.names):
        prefix = folder.prefix(max(written))
        warn(
            f"{prefix} was written but never recorded, so the run starts from nothing; if its "
            f"writer has ended, delete {prefix.name}{PENDING} to resume from it"
        )
    elif theirs := _other_checkpoints(folder, survey):
        warn(
            f"{folder.location} has no step named like {folder.name_of(5)!r}, so the run starts "
            f"from nothing, but it has {some(theirs)}; to resume from one, set the manager's name "
            "or use ckpt.restore"
        )
    return None


def _other_checkpoints(folder: Folder, survey: Survey) -> list[str]:
    """What another tool, or a manager of another name, has saved here: its steps, if it has any."""
    with suppress(Error):
        names = classify(folder.location, survey.names).contents() if survey.names else []
        return [name for run in runs_of(names).values() for _, name in reversed(run)] or names
    return []


def _state_problem(folder: Folder, survey: Survey) -> str | None:
    if survey.state_fault:
        return str(survey.state_fault)
    if survey.recorded and survey.recorded[-1] not in survey.steps:
        return f"step {survey.recorded[-1]}, the latest in {folder.state_file}, has no index file"
    if survey.state and not survey.steps:
        return f"{folder.state_file} names {survey.state.latest!r}, which is no numbered step"
    return None
