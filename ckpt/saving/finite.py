"""Finding the tensors of a save that hold a NaN or an infinity."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from ckpt.core.computing.casts import is_finite
from ckpt.core.dtypes import Array
from ckpt.core.source import Source, batches, stream
from ckpt.core.tree.role import Role
from ckpt.edits.names.optimizer_keys import containers_above
from ckpt.edits.names.roles import roles_of
from ckpt.fs.abandoning import stop_if_abandoned

_CHECK_BYTES = 1 << 20  # the check's scratch array stays in the cache


class Flaw(NamedTuple):
    """A tensor that is not finite."""

    key: str
    #: Whether it has a NaN or a positive infinity. A mask has only negative ones.
    is_spoiled: bool
    #: Whether it has several values, and every one is spoiled.
    is_lost: bool


def flaws_of(source: Source) -> list[Flaw]:
    return judged(not_finite(source), source)


def judged(flaws: list[Flaw], contents: Source) -> list[Flaw]:
    """Only a model's tensors count as spoiled, and only its weights as lost.

    A live module has said which those are. A plain tensor beside it, such as a list of past losses,
    is then the program's own affair, and a weight of its own is no mask.
    """
    if not flaws:
        return flaws
    known = roles_of(contents)
    roles, recorded = known.by_key, known.recorded
    modules = {containers_above(key)[-1] for key, role in recorded.items() if role is Role.WEIGHT}

    def judge(flaw: Flaw) -> Flaw:
        key, home = flaw.key, containers_above(flaw.key)[-1]
        if recorded.get(key) is Role.WEIGHT:
            return flaw._replace(is_spoiled=True)
        is_beside = key not in recorded and any(
            at != home and at.startswith(home) for at in modules
        )
        if is_beside or roles[key] not in (Role.WEIGHT, Role.BUFFER):
            return Flaw(key, False, False)
        return flaw._replace(is_lost=flaw.is_lost and roles[key] is Role.WEIGHT)

    return list(map(judge, flaws))


def not_finite(source: Source, keys: Iterable[str] | None = None) -> list[Flaw]:
    """Python's own floats are not looked at: a scheduler's best loss so far starts as infinity."""
    infos, settings, flaws = source.infos(), source.about.tree.settings(source.name), []
    keys = [key for key in (source.order() if keys is None else keys) if key not in settings]
    floats = [key for key in keys if infos[key].dtype.kind in ("float", "complex")]
    for batch in batches(infos, floats, _CHECK_BYTES):
        stop_if_abandoned()
        if len(batch) > 1 and _are_finite(source.borrow(batch)):
            continue
        for key, info, chunks in stream(source, batch, _CHECK_BYTES):
            if counts := [_count_spoiled(array) for _, array in chunks if not is_finite(array)]:
                flaws.append(Flaw(key, sum(counts) > 0, sum(counts) == info.size > 1))
    return flaws


def _are_finite(small: list[Array]) -> bool:
    """Small arrays are joined, since a look at each would take longer than saving it."""
    alike = (list(arrays) for _, arrays in groupby(small, attrgetter("dtype")))
    return all(is_finite(np.concatenate(arrays, axis=None)) for arrays in alike)


def _count_spoiled(array: Array) -> int:
    with np.errstate(all="ignore"):
        return array.size - int(np.count_nonzero(np.isfinite(array) | (array == -np.inf)))
