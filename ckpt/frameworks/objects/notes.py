"""`Notes`: what a trainer's callback keeps beside the model."""

from __future__ import annotations

from typing import Any

from ckpt.core.tree.role import KnownRoles, Role
from ckpt.frameworks.objects.form import Stateful


class Notes:
    """As an object, it is restored with whatever shape it had."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values

    def state_dict(self) -> dict[str, Any]:
        return self.values

    def load_state_dict(self, values: dict[str, Any]) -> None:
        self.values = values


class NotesForm(Stateful):
    """Nothing in it passes for a weight, not even a copy of one."""

    def roles(self, value: Any) -> KnownRoles:
        return Role.SETTING
