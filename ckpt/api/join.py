"""`join`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import ExitStack

from ckpt.api import load
from ckpt.api.checkpoint import Checkpoint, source_of
from ckpt.api.opening import Readable, is_readable
from ckpt.core.keys import natural_order
from ckpt.core.selection import Patterns
from ckpt.edits.names.rules import Rules, asked_once
from ckpt.edits.surgery.ranks import Cut, joined_ranks
from ckpt.errors import InvalidArgumentError
from ckpt.fs.resolving.resolve import StorageOptions


def join(
    ranks: Iterable[Readable],
    axes: Rules[Cut],
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    storage_options: StorageOptions = None,
) -> Checkpoint:
    """The checkpoints of tensor-parallel ranks, in rank order, as a lazy view of the whole model.

    `axes` maps patterns to the axis that their tensors are cut along. For a fused tensor, such as
    query, key and value, give `(axis, 3)`: each rank then holds its share of each in turn. A tensor
    without an axis must be the same on all ranks, which is checked as it is read. The axis None
    takes the first rank's value unchecked.
    """
    paths = [] if is_readable(ranks) else list(ranks)
    if len(paths) < 2:
        raise InvalidArgumentError("give a list of two or more checkpoints, one for each rank")
    # A sorted listing has `rank_10` before `rank_2`, which nobody means.
    if all(isinstance(path, str | os.PathLike) for path in paths) and paths == sorted(
        paths, key=str
    ):
        paths.sort(key=lambda path: natural_order(str(path)))
    include, exclude = asked_once(include), asked_once(exclude)
    with ExitStack() as on_failure:
        sources = []
        for path in paths:
            rank = load.open(
                path, include=include, exclude=exclude, storage_options=storage_options
            )
            if not isinstance(path, Checkpoint):
                on_failure.enter_context(rank)
            sources.append(source_of(rank))
        whole = Checkpoint(joined_ranks(sources, axes))
        on_failure.pop_all()
    return whole
