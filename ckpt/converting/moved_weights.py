"""Weights that take one another's names, in a folder whose optimizer is a file of its own."""

from __future__ import annotations

from collections.abc import Collection
from fnmatch import fnmatchcase

from ckpt.core.keys import some
from ckpt.core.source import Source
from ckpt.errors import InvalidArgumentError
from ckpt.formats.finding.joined import Joined
from ckpt.formats.finding.parts import Kind


def refuse_stale_moments(stored: Joined, result: Source, files_left_out: Collection[str]) -> None:
    """Raise if an optimizer would stay as it is, and so give a weight another's state."""
    staying = [
        part
        for part in stored.parts.all
        if part.kind is Kind.STATE
        and "optim" in part.name
        and not any(fnmatchcase(name, f"{part.manifest}*") for name in files_left_out)
    ]
    old = stored.infos()
    names = {stored.stored_as(key): key for key in old} if staying else {}
    kept = (key for key in result.infos() if names and key in old)
    moved = [key for key in kept if names.get(result.stored_as(key), key) != key]
    state = tuple(stored.start_of(part) for part in stored.sources if part.kind is Kind.STATE)
    weights = [key for key in moved if not key.startswith(state)]
    for part in staying if weights else ():
        if part not in stored.sources or not any(k.startswith(f"{part.name}/") for k in moved):
            raise InvalidArgumentError(
                f"{stored.name}: {some(sorted(weights), 3)} would get the values of other weights, "
                f"but keep their own state in {part.manifest}; leave that out with "
                "strip_optimizer=True (--strip-optimizer), or rename the weights when you restore"
            )
