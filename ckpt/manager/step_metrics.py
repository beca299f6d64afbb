"""A step's metrics: what a user may give, the marks that ckpt adds, and adding to them later."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

from ckpt.core.keys import some
from ckpt.errors import AbortedError, AlreadyExistsError, InvalidArgumentError
from ckpt.fs.abandoning import is_abandoned
from ckpt.fs.contract import WriteOptions
from ckpt.fs.markers import hold_name
from ckpt.manager.recorded_steps import RecordedSteps
from ckpt.manager.retention import BAD_TENSORS, MARKS, NEEDS_STEP, SCORE_DUE
from ckpt.manager.step_choice import marks_of, read_step
from ckpt.manager.step_folder import INDEX, METRICS, Folder
from ckpt.saving.finite import Flaw
from ckpt.storage.commit.base import locked

#: Metrics as a user gives them. None stands for a value that `add_metrics` will bring.
Metrics = Mapping[str, float | None]
Scores = dict[str, float]

_ATTEMPTS = 20


def as_numbers(metrics: Mapping[str, Any] | None) -> Scores:
    try:
        scores = {str.__str__(name): float(value) for name, value in (metrics or {}).items()}
    except (TypeError, ValueError, AttributeError, RuntimeError):
        raise InvalidArgumentError(f"metrics map names to numbers, unlike {metrics!r}") from None
    if taken := scores.keys() & MARKS:
        raise InvalidArgumentError(f"the metric {taken.pop()!r} is ckpt's own; choose another name")
    return scores


def scores_to_save(metrics: Metrics | None, recorded_steps: RecordedSteps) -> Scores:
    if not isinstance(metrics, Mapping):
        metrics = as_numbers(metrics)
    if needed := (metrics := dict(metrics)).pop(NEEDS_STEP, None):
        return scores_to_save(metrics, recorded_steps) | {NEEDS_STEP: float(needed)}
    scores = as_numbers({name: value for name, value in metrics.items() if value is not None})
    if metrics and recorded_steps.retention.best:
        metric = recorded_steps.known_best().metric
        if metric not in metrics and (metric := recorded_steps.best().metric) not in metrics:
            raise InvalidArgumentError(
                f"the best steps are kept by {metric!r}, which is not among the metrics "
                f"{sorted(scores)}; add it, as None if it comes later, or set best_metric"
            )
        if metric not in scores:
            scores[SCORE_DUE] = 1.0
    return scores


def without_marks(scores: Scores) -> Scores:
    return {name: value for name, value in scores.items() if name not in MARKS}


def with_flaws(scores: Scores, step: int, flaws: list[Flaw], keeps_finite: bool) -> Scores:
    """The scores, with the marks for the tensors that are not finite."""
    bad = list(dict.fromkeys(flaw.key for flaw in flaws if flaw.is_spoiled or keeps_finite))
    if bad and not is_abandoned():
        logging.getLogger("ckpt").warning("step %d has NaN or infinity in %s", step, some(bad))
    return scores | marks_of(flaws) | ({BAD_TENSORS: float(len(bad))} if keeps_finite else {})


def add_metrics(folder: Folder, step: int, scores: Scores, durable: bool) -> None:
    prefix = folder.prefix(step)
    with ExitStack() as held:
        read_step(folder, step, lambda _: None)  # before any lock is made in a mistyped folder
        # Locks are taken in a save's order. Retention then sees these scores or has finished.
        hold_name(prefix, held)
        held.enter_context(locked(folder.location))
        read_step(folder, step, lambda _: None)
        folder.settle_metrics(step, durable)
        for _ in range(_ATTEMPTS - 1):
            with suppress(AbortedError, AlreadyExistsError):
                _merge(folder, step, scores, durable)
                break
        else:
            _merge(folder, step, scores, durable)
        if not prefix.with_ending(INDEX).exists():  # without locks, it may have gone meanwhile
            prefix.with_ending(METRICS).delete(missing_ok=True)
            read_step(folder, step, lambda _: None)


def _merge(folder: Folder, step: int, scores: Scores, durable: bool) -> None:
    """On an object store the write raises if another process has added metrics meanwhile."""
    file = folder.prefix(step).with_ending(METRICS)
    found, options = file.find(), WriteOptions(durable=durable)
    stored = folder.metrics_of(step)
    if file.fs.capabilities.conditional_writes:
        options = WriteOptions(None, durable, found is None, found.version if found else None)
    file.write_bytes(json.dumps(stored | scores).encode(), options)
