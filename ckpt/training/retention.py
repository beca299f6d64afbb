"""Which steps stay: small policies, each picking some, combined by union. No I/O."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Step:
    number: int
    saved_at: float
    #: None if they were stored but cannot be read.
    metrics: Mapping[str, float] | None = field(default_factory=dict, compare=False)
    damaged: bool = False


@dataclass(frozen=True)
class Last:
    """The `count` most recently saved, or all. A damaged step takes no good one's place."""

    count: int | None

    def pick(self, steps: Sequence[Step]) -> Sequence[Step]:
        good = [position for position, step in enumerate(steps) if not step.damaged]
        if self.count is None or len(good) < self.count:
            return steps
        return steps[good[-self.count] :]


@dataclass(frozen=True)
class Best:
    """The `count` best by a metric, and any step whose metrics are lost: it may be the best."""

    count: int
    metric: str = "loss"
    higher_is_better: bool = False

    def pick(self, steps: Sequence[Step]) -> Sequence[Step]:
        return self.ranked(steps)[: self.count] + [step for step in steps if step.metrics is None]

    def ranked(self, steps: Sequence[Step]) -> list[Step]:
        """Best first, and of equals the earlier. NaN is no score."""
        scores = {step: (step.metrics or {}).get(self.metric, math.nan) for step in steps}
        scored = [step for step in steps if not step.damaged and not math.isnan(scores[step])]
        return sorted(scored, key=scores.__getitem__, reverse=self.higher_is_better)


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
    """A step that is in neither list is preserved: it leaves retention's care, and stays."""

    kept: list[Step]
    doomed: list[Step]
    last_preserved: float


@dataclass(frozen=True)
class Retention:
    """`last` and `best` keep a step for now. The others preserve for ever what those let go."""

    last: Last
    best: Best | None
    multiples: Multiples
    spaced: Spaced

    def judge(self, steps: Sequence[Step], last_preserved: float) -> Verdict:
        """`steps` are in the order they were saved."""
        kept = {*self.last.pick(steps), *(self.best.pick(steps) if self.best else ())}
        leaving = [step for step in steps if step not in kept]
        spaced = self.spaced.pick(leaving, last_preserved)
        preserved = {*spaced, *self.multiples.pick(leaving)}
        return Verdict(
            [step for step in steps if step in kept],
            [step for step in leaving if step not in preserved],
            spaced[-1].saved_at if spaced else last_preserved,
        )
