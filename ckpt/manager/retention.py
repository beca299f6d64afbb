"""Which steps stay: small policies, each picking some, combined by union. No I/O."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

# Marks are stored among a step's metrics, so that they change with it.
#: How many of its tensors hold a NaN or an infinity, under `keep_finite`.
BAD_TENSORS = "ckpt.bad_tensors"
#: How many of its model's tensors hold some such values, and how many weights hold nothing else.
SPOILED_WEIGHTS, LOST_WEIGHTS = "ckpt.spoiled_weights", "ckpt.lost_weights"
#: Its `best_metric` is still to come.
SCORE_DUE = "ckpt.score_due"
#: The number of an earlier step that a run which goes on from this one will read.
NEEDS_STEP = "ckpt.needs_step"
MARKS = (BAD_TENSORS, SPOILED_WEIGHTS, LOST_WEIGHTS, SCORE_DUE, NEEDS_STEP)


def is_bad(metrics: Mapping[str, float]) -> bool:
    return has_bad_tensors(metrics) or has_bad_score(metrics)


def has_bad_tensors(metrics: Mapping[str, float]) -> bool:
    return bool(metrics.get(BAD_TENSORS) or metrics.get(SPOILED_WEIGHTS))


def has_bad_score(metrics: Mapping[str, float]) -> bool:
    return not all(map(math.isfinite, metrics.values()))


class Step(NamedTuple):
    number: int
    saved_at: float
    #: None if the metrics were stored but cannot be read.
    metrics: Mapping[str, float] | None
    damaged: bool = False

    def mark(self, name: str) -> float:
        return (self.metrics or {}).get(name, 0)


def undiverged(steps: Sequence[Step]) -> list[Step]:
    """The steps, given oldest first, that a run can carry on from.

    A NaN that every step has is the program's own. So is a new one in part of a tensor, such as a
    list of past losses, once a later step has it too and has metrics that are all finite.
    """
    steps = [step for step in steps if not step.damaged]
    spoiled = [step.mark(SPOILED_WEIGHTS) for step in steps]
    fewest = min(spoiled, default=0)
    fewest_lost = min((step.mark(LOST_WEIGHTS) for step in steps), default=0)
    return [
        step
        for step, now, before in zip(steps, spoiled, [*spoiled[:1], *spoiled], strict=False)
        if step.mark(LOST_WEIGHTS) == fewest_lost
        and (now == fewest or (now <= before and _scores_well(step.metrics or {})))
    ]


def _scores_well(metrics: Mapping[str, float]) -> bool:
    return bool(metrics.keys() - MARKS) and not has_bad_score(metrics)


def _way_back(steps: Sequence[Step]) -> list[Step]:
    """The last step known to have finite weights, and the one that a resume would take."""
    steps = [step for step in steps if not step.damaged and step.metrics is not None]
    clean = [step for step in steps if not step.mark(SPOILED_WEIGHTS)][-1:]
    resumed = undiverged(steps)[-1:]
    if clean and resumed != clean:  # only the step before shows that the NaN is not new
        return [*clean, *resumed, steps[steps.index(resumed[0]) - 1]]
    return resumed


@dataclass(frozen=True)
class Last:
    """The `count` most recently saved, or all. A damaged step takes no good one's place."""

    count: int | None

    def start(self, steps: Sequence[Step]) -> int:
        """The position of the first step that this policy keeps."""
        if self.count is None:
            return 0
        good = [position for position, step in enumerate(steps) if not step.damaged]
        return good[-self.count] if len(good) >= self.count else 0


@dataclass(frozen=True)
class Best:
    """The `count` best by a metric, and any step whose score is lost or due: it may be the best.

    A trainer may hold another step to be its best, so the one that the latest needs stays too.
    """

    count: int
    metric: str = "loss"
    higher_is_better: bool = False

    def pick(self, steps: Sequence[Step]) -> Sequence[Step]:
        unknown = [
            step
            for step in steps
            if step.metrics is None
            or (SCORE_DUE in step.metrics and self.metric not in step.metrics)
        ]
        needed = [step for step in steps if step.number == (steps[-1].mark(NEEDS_STEP) or None)]
        picked = self.ranked(steps)[: self.count] + unknown + needed
        # A NaN in part of a tensor may be harmless, so such a step stays too if it scores best.
        if any(step.mark(SPOILED_WEIGHTS) for step in steps):
            usable = [step for step in steps if not step.mark(BAD_TENSORS)]
            picked += self.ranked(usable, by_score_alone=True)[: self.count]
        return picked

    def ranked(self, steps: Sequence[Step], *, by_score_alone: bool = False) -> list[Step]:
        """The steps, best first and then by age. NaN is no score, and bad tensors come last."""
        sign = -1 if self.higher_is_better else 1
        scored = [
            (not by_score_alone and has_bad_tensors(step.metrics), sign * score, position)
            for position, step in enumerate(steps)
            if step.metrics and not step.damaged
            if not math.isnan(score := step.metrics.get(self.metric, math.nan))
        ]
        return [steps[position] for _, _, position in sorted(scored)]


@dataclass(frozen=True)
class Finite:
    """The last `count` steps that are not bad. An unchecked step stays, but does not count."""

    count: int

    def pick(self, steps: Sequence[Step]) -> Sequence[Step]:
        picked, missing = [], self.count
        for step in reversed(steps):
            if not missing:
                break
            if not step.damaged and not is_bad(step.metrics or {}):
                picked.append(step)
                missing -= BAD_TENSORS in (step.metrics or {})
        return picked


@dataclass(frozen=True)
class Multiples:
    """Every step whose number is a multiple of `period`."""

    period: int | None

    def pick(self, steps: Sequence[Step]) -> Sequence[Step]:
        return [step for step in steps if self.period and step.number % self.period == 0]


@dataclass(frozen=True)
class Spaced:
    """A step for each `hours` that pass after the time `since`."""

    hours: float | None

    def pick(self, steps: Sequence[Step], since: float) -> Sequence[Step]:
        picked = []
        for step in steps:
            if self.hours and not step.damaged and step.saved_at - since >= self.hours * 3600:
                picked.append(step)
                since = step.saved_at
        return picked


@dataclass(frozen=True)
class Verdict:
    """A step that is not kept or doomed is preserved: it leaves retention's care, and stays."""

    kept: list[Step]
    doomed: list[Step]
    last_preserved: float
    #: The steps that were picked for their metrics, and so may have displaced a doomed one.
    picked: Sequence[Step] = ()


@dataclass(frozen=True)
class Retention:
    """`last`, `best` and `finite` keep a step for now; the other two policies keep it for good.

    Whatever they say, steps with spoiled weights never push out the last one without.
    """

    last: Last
    best: Best | None
    finite: Finite
    multiples: Multiples
    spaced: Spaced

    def needs_metrics(self, spoiled: bool) -> bool:
        """`spoiled` says whether the latest step may have spoiled weights."""
        return self.last.count is not None and bool(self.best or self.finite.count or spoiled)

    def singles_out(self, step: Step, steps: Sequence[Step]) -> bool:
        """Whether one of the steps is kept for its own sake, so that no other can stand for it."""
        return step in [*self.multiples.pick(steps), *(self.best.pick(steps) if self.best else ())]

    def judge(self, steps: list[Step], last_preserved: float) -> Verdict:
        """`steps` are in the order they were saved."""
        if not (start := self.last.start(steps)):
            return Verdict(steps, [], last_preserved)
        picked = [*self.finite.pick(steps), *(self.best.pick(steps) if self.best else ())]
        picked += _way_back(steps) if steps[-1].mark(SPOILED_WEIGHTS) else []
        held = {step.number for step in picked} | {s.number for s in steps if s.metrics is None}
        leaving = [step for step in steps[:start] if step.number not in held]
        spaced = self.spaced.pick(leaving, last_preserved)
        preserved = {step.number for step in (*spaced, *self.multiples.pick(leaving))}
        return Verdict(
            [step for step in steps[:start] if step.number in held] + steps[start:],
            [step for step in leaving if step.number not in preserved],
            spaced[-1].saved_at if spaced else last_preserved,
            picked,
        )
