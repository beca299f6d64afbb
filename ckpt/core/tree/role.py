"""`Role`: what a tensor is for. `edits/names/roles.py` decides it where the tree has no record."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import Any


class Role(str, enum.Enum):
    """The values are stored in files."""

    WEIGHT = "w"
    BUFFER = "b"
    MOVING_AVERAGE = "a"
    #: As a record, this marks all that an optimizer holds, with its counters and settings.
    OPTIMIZER_STATE = "o"
    COUNTER = "c"
    SETTING = "s"
    QUANTIZED = "q"


#: What a live object knows of its content: one role for all of it, or the same for each name.
KnownRoles = Role | Mapping[Any, Any] | None
