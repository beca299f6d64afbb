"""What a reader should see first of a history, on a terminal or a page. No I/O."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ckpt.core.keys import natural_order
from ckpt.run_history.groups import grouped
from ckpt.run_history.records import HistoryStep, Suspect

_KINDS = {"nan": "NaN", "metric": "bad metric"}


class Finding(NamedTuple):
    """Suspects of one kind at one step."""

    step: int
    kind: str
    suspects: list[Suspect]

    @property
    def label(self) -> str:
        """The suspects' names, grouped to fit a line."""
        names = [suspect.name or "" for suspect in self.suspects]
        return ", ".join(group.label for group in grouped(names, 2 if len(names) == 2 else 1))


def findings(suspects: Sequence[Suspect], most: int) -> list[Finding]:
    """The findings, earliest first. Each kind gets its turn, or a NaN would fill the list."""
    alike = defaultdict(list)
    for suspect in suspects:
        alike[suspect.step, suspect.kind].append(suspect)
    seen: Counter[str] = Counter()
    turns = {}
    for step, kind in alike:
        turns[step, kind] = seen[kind]
        seen[kind] += 1
    chosen = set(sorted(alike, key=turns.__getitem__)[:most])
    return [
        Finding(step, _KINDS.get(kind, kind), found)
        for (step, kind), found in alike.items()
        if (step, kind) in chosen
    ]


def metric_names(steps: Sequence[HistoryStep], best_by: str | None) -> list[str]:
    """The metric that ranks the steps, then the losses, then the rest."""
    names = {name for step in steps for name in step.metrics}
    ranking = (best_by or "").partition(" ")[2]
    return sorted(
        names, key=lambda name: (name != ranking, "loss" not in name, natural_order(name))
    )


def remarks(step: HistoryStep, best: int | None, best_by: str | None) -> str:
    words = {
        f"best ({best_by})": step.step == best,
        "damaged, passed over": step.problem,
        "abandoned by a rollback": step.abandoned,
    }
    return ", ".join(word for word, holds in words.items() if holds)
