"""Replacing a file on storage whose rename refuses a name that is taken.

    1. rename  name   ->  .name.ckpt-aside
    2. rename  draft  ->  name
    3. delete  .name.ckpt-aside

While `name` is missing, the file that was set aside stands in for it. So ckpt finds the old file or
the new one wherever a writer stops. Other programs find none between the first two steps.
"""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from ckpt.errors import FailedPreconditionError
from ckpt.fs.contract import NOT_RENAMED, Stat
from ckpt.fs.temp_names import marker_of

T = TypeVar("T")

_ASIDE = re.compile(r"\.(.+)\.ckpt-aside", re.S)
_LONGEST_NAME = 255


def _aside_of(path: str) -> str | None:
    """The name that a file is set aside under. None for drafts, and for the longest names."""
    folder, name = posixpath.split(path)
    aside = f".{name}.ckpt-aside"
    if not name or marker_of(name) or len(os.fsencode(aside)) > _LONGEST_NAME:
        return None
    return posixpath.join(folder, aside)


def on_current(action: Callable[[str], T], path: str) -> T:
    """`action(path)`, or the same on the file that stands in for it."""
    if aside := _aside_of(path):
        for candidate in (path, aside):
            with suppress(FileNotFoundError):
                return action(candidate)
    return action(path)  # a writer may have finished between those two looks


def shown(names: Iterable[str]) -> list[str]:
    """A listing in which the files that were set aside have their own names."""
    return list({match[1] if (match := _ASIDE.fullmatch(name)) else name for name in names})


@dataclass(frozen=True)
class SetAside:
    """A rename that replaces, made from the storage's own calls."""

    stat: Callable[[str], Stat]
    #: Renames onto a free name. Onto another it may replace, raise, or silently do nothing.
    move: Callable[[str, str], object]
    remove: Callable[[str], object]

    def rename(self, source: str, target: str) -> None:
        """Rename a file, in the three steps above if the target exists."""
        self.settle(source)
        self.settle(target)
        if not self.exists(target):
            self._checked_move(source, target)
            return
        aside = _aside_of(target)
        if aside is None or self.stat(target).is_dir:
            raise FailedPreconditionError(f"this storage cannot replace {target}; delete it first")
        self.stat(source)
        try:
            self._checked_move(target, aside)
            self._checked_move(source, target)
        finally:
            with suppress(Exception):  # on failure, the next change to the name settles it
                self.settle(target)

    def settle(self, path: str) -> None:
        """Finish or undo a replacement of `path` that stopped part of the way."""
        aside = _aside_of(path)
        if aside and self.exists(aside):
            if self.exists(path):
                self.remove(aside)
            else:
                self._checked_move(aside, path)

    def exists(self, path: str) -> bool:
        with suppress(FileNotFoundError):
            self.stat(path)
            return True
        return False

    def _checked_move(self, source: str, target: str) -> None:
        self.move(source, target)
        if self.exists(source):
            raise FailedPreconditionError(NOT_RENAMED)
