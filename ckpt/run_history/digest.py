"""What a reader should see first of a history, on a terminal or a page. No I/O."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import NamedTuple

from ckpt.core.keys import natural_order
from ckpt.run_history.report import History, HistoryStep, Suspect

_KINDS = {"nan": "NaN", "metric": "bad metric"}


class Finding(NamedTuple):
    """Suspects of one kind at one step."""

    step: int
    kind: str
    suspects: list[Suspect]


def findings(history: History, most: int) -> list[Finding]:
    """Earliest first. A NaN spreads and fills any list, so each kind gets its turn."""
    alike = defaultdict(list)
    for suspect in history.suspects:
        alike[suspect.step, suspect.kind].append(suspect)
    seen: Counter[str] = Counter()
    turns = {}
    for step, kind in alike:
        turns[step, kind] = seen[kind]
        seen[kind] += 1
    chosen = set(sorted(alike, key=turns.__getitem__)[:most])
    return [
        Finding(step, _KINDS.get(kind, kind), suspects)
        for (step, kind), suspects in alike.items()
        if (step, kind) in chosen
    ]


def metric_names(history: History) -> list[str]:
    """The one that ranks the steps, then the losses, then the rest."""
    names = {name for step in history.steps for name in step.metrics}
    ranking = (history.best_by or "").partition(" ")[2]
    return sorted(
        names, key=lambda name: (name != ranking, "loss" not in name, natural_order(name))
    )


def remarks(history: History, step: HistoryStep) -> str:
    words = {
        f"best ({history.best_by})": step.step == history.best,
        "damaged, passed over": step.problem,
        "abandoned by a rollback": step.abandoned,
    }
    return ", ".join(word for word, holds in words.items() if holds)
