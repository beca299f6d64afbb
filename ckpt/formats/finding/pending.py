"""Which of a manager's steps count, for the manager and for every other reader.

A manager marks a step before it writes or deletes it, and commits by swapping the state file. So
a marked step counts only if the state file names it.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from ckpt.fs.location import Location
from ckpt.tensorflow.state_file import State, locate

PENDING = ".pending"

_STEP = re.compile(r".*-[0-9]+", re.DOTALL)


def marked_steps(listing: Iterable[str]) -> set[str]:
    stems = (name.removesuffix(PENDING) for name in listing if name.endswith(PENDING))
    return set(filter(_STEP.fullmatch, stems))


def unrecorded(folder: Location, marked: set[str], state: State | None) -> set[str]:
    """The marked steps that do not count."""
    endings, named = tuple(marked), (*state.paths, state.latest) if state else ()
    return marked - {locate(folder, name)[0].name for name in named if name.endswith(endings)}
