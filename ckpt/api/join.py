"""`join`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace

from ckpt.api import load
from ckpt.api.checkpoint import Checkpoint, source_of
from ckpt.api.opening import Readable, is_readable
from ckpt.core.keys import natural_order
from ckpt.core.selection import Patterns
from ckpt.core.source import Source
from ckpt.edits.names.rekey import selected
from ckpt.edits.names.rules import Rules, asked_once
from ckpt.edits.surgery.ranks import Cut, joined_ranks
from ckpt.errors import InvalidArgumentError
from ckpt.formats.finding.rank_parts import states_its_cut
from ckpt.formats.origins import open_with
from ckpt.formats.trainers import RANKS
from ckpt.fs.location import Location
from ckpt.fs.resolving.resolve import StorageOptions, resolve
from ckpt.storage.options import ReadOptions
from ckpt.storage.versioned_files import VersionedFile


def join(
    ranks: Iterable[Readable],
    axes: Rules[Cut] = (),
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    storage_options: StorageOptions = None,
) -> Checkpoint:
    """The checkpoints of tensor-parallel ranks, in rank order, as a lazy view of the whole model.

    `axes` maps patterns to the axis that their tensors are cut along. For a fused tensor, such as
    query, key and value, give `(axis, 3)`: each rank then holds its share of each in turn. A tensor
    without an axis must be the same on all ranks, which is checked as it is read. The axis None
    takes the first rank's value unchecked. Files that state their own cut need no axes.
    """
    paths = [] if is_readable(ranks) else list(ranks)
    if len(paths) < 2:
        raise InvalidArgumentError("give a list of two or more checkpoints, one for each rank")
    are_paths = all(isinstance(path, str | os.PathLike) for path in paths)
    # A sorted listing has `rank_10` before `rank_2`, which nobody means.
    if are_paths and paths == sorted(paths, key=str):
        paths.sort(key=lambda path: natural_order(str(path)))
    include, exclude = asked_once(include), asked_once(exclude)
    files = [resolve(p, storage_options) for p in paths if isinstance(p, str | os.PathLike)]
    if are_paths and not axes and states_its_cut(files[0]):
        return Checkpoint(selected(_as_stated(files), include, exclude))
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


def _as_stated(files: list[Location]) -> Source:
    from ckpt.formats.trainers.ranks import join_files

    of_these = replace(RANKS, open=lambda manifest, options: join_files(manifest, files, options))
    return open_with(of_these, VersionedFile(files[0]), ReadOptions())
