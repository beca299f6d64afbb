"""Choosing the step to read."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing, suppress
from typing import TypeVar

from ckpt.core.keys import some
from ckpt.errors import (
    AbortedError,
    DataLossError,
    Error,
    FailedPreconditionError,
    PathNotFoundError,
)
from ckpt.formats.bundle.reader import Bundle
from ckpt.formats.finding.classify import classify
from ckpt.formats.finding.naming import runs_of
from ckpt.fs.location import Location
from ckpt.manager.retention import (
    LOST_WEIGHTS,
    SPOILED_WEIGHTS,
    Step,
    has_bad_score,
    is_bad,
    undiverged,
)
from ckpt.manager.step_folder import INDEX, PENDING, Folder, Survey, warn
from ckpt.saving.finite import Flaw, flaws_of

_Result = TypeVar("_Result")


def read_step(folder: Folder, step: int, read: Callable[[Location], _Result]) -> _Result:
    if folder.plainly_has(step):
        return read(folder.prefix(step))
    steps = folder.survey().steps
    if step not in steps:
        near = sorted(sorted(steps, key=lambda other: abs(other - step))[:5])
        hint = f"the nearest are {near}" if near else "it has none at all"
        raise PathNotFoundError(f"{folder.location} has no step {step}; {hint}")
    return read(steps[step])


def read_newest(
    folder: Folder, read: Callable[[Location], _Result], damaged: set[int]
) -> tuple[int, _Result] | None:
    """Read the newest step that can be and has not diverged. Those that cannot join `damaged`.

    An outage or a refusal never leads to an older step, since it says nothing about this one.
    """
    survey = folder.survey()
    if (latest := latest_step(folder, survey)) is not None and (
        problem := _state_problem(folder, survey)
    ):
        warn(f"{problem}. Going by the steps in the folder, step {latest} is used")
    faults: dict[int, Exception] = {}
    while left := [step for step in survey.newest_first if step not in faults]:
        step = _last_undiverged(folder, survey, left)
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
        raise FailedPreconditionError(
            f"{folder.location} has no step named like {folder.name_of(5)!r}, but it has "
            f"{some(theirs)}. To resume from one, set the manager's name or use ckpt.restore; to "
            "start afresh, use a new folder, or restore only if the manager's latest is not None"
        )
    return None


def latest_step(folder: Folder, survey: Survey) -> int | None:
    """With a broken state file it is the highest, unless that file seems to mean another."""
    latest = next(iter(survey.newest_first), None)
    if survey.state_fault and latest is not None:
        named = folder.first_step_named()
        if named != latest and named in survey.steps:
            raise DataLossError(
                f"{survey.state_fault}. Mend it to resume from step {named}, or delete it to "
                f"resume from step {latest}"
            )
    return latest


def marks_of(flaws: list[Flaw]) -> dict[str, float]:
    """Each of several ranks may find a flaw in the same tensor."""
    spoiled = {flaw.key for flaw in flaws if flaw.is_spoiled}
    lost = {flaw.key for flaw in flaws if flaw.is_lost}
    counts = {SPOILED_WEIGHTS: float(len(spoiled)), LOST_WEIGHTS: float(len(lost))}
    return {mark: count for mark, count in counts.items() if count}


def _last_undiverged(folder: Folder, survey: Survey, newest_first: list[int]) -> int:
    newest = _marked(folder, survey, newest_first[0])
    if not newest.mark(SPOILED_WEIGHTS):
        return newest.number
    steps = [*(_marked(folder, survey, old) for old in newest_first[:0:-1]), newest]
    chosen = (undiverged(steps) or steps)[-1]
    what = f"step {newest.number} of {folder.location} has NaN or infinity in its weights"
    if chosen.mark(LOST_WEIGHTS) and has_bad_score(chosen.metrics or {}):
        raise FailedPreconditionError(
            f"{what} and its metrics, and no earlier step is better; start afresh in a new folder, "
            f"or pass step={newest.number} to restore it as it is"
        )
    if chosen is not newest:
        warn(f"{what}, so step {chosen.number} is used; pass step={newest.number} to have that one")
    elif finite := [
        s.number for s in steps if s.mark(SPOILED_WEIGHTS) < chosen.mark(SPOILED_WEIGHTS)
    ]:
        warn(f"{what}, but the run went on with finite metrics; step {finite[-1]} is from before")
    return chosen.number


def _marked(folder: Folder, survey: Survey, step: int) -> Step:
    """A step is read if its marks are damaged, or it is bad and has none, as in 0.2."""
    stored = folder.read_metrics(step, survey)
    metrics = stored or {}
    if stored is None or (is_bad(metrics) and SPOILED_WEIGHTS not in metrics):
        gone = DataLossError, PathNotFoundError, AbortedError  # the restore will tell of it
        with suppress(*gone), closing(Bundle(survey.steps[step])) as bundle:
            metrics |= marks_of(flaws_of(bundle))
    return Step(step, 0, metrics)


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
