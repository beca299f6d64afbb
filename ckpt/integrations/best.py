"""`BestScores`: whether a score earns its step a save."""

from __future__ import annotations

from collections.abc import Mapping

from ckpt.manager.for_trainers import best_steps
from ckpt.manager.manager import CheckpointManager
from ckpt.manager.retention import Step


class BestScores:
    """The folder is read once, so that training does not wait for storage."""

    def __init__(self, manager: CheckpointManager) -> None:
        self._rule, self._steps = best_steps(manager)

    def would_keep(self, step: int, metrics: Mapping[str, float]) -> bool:
        """A step that is saved again replaces itself, and so must beat its own score too."""
        best = self._rule.ranked([*self._steps, new := Step(step, 0, metrics)])[: self._rule.count]
        return next((each for each in best if each.number == step), None) is new

    def note(self, step: int, metrics: Mapping[str, float]) -> None:
        others = [each for each in self._steps if each.number != step]
        self._steps = self._rule.ranked([*others, Step(step, 0, metrics)])[: self._rule.count]
