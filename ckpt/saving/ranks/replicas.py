"""Noticing that what several ranks hold under one name is not the same."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import xxhash

from ckpt.core.geometry import Box, region_of, runs, whole
from ckpt.core.keys import some
from ckpt.frameworks.tensor import Value, borrow, info_of
from ckpt.saving.ranks.assign_writers import Holding

#: Hashing all of every replica would cost each rank more than writing its share does.
_SAMPLED_ELEMENTS = 16_384
#: Batch normalization's statistics differ after every step, and DDP goes on with the first rank's.
_EXPECTED_TO_DIFFER = ("running_mean", "running_var")


def fingerprint(value: Value, *, in_full: bool) -> int:
    info = info_of(value)
    if not info.size:
        return 0
    box = whole(info.shape) if in_full else next(iter(runs(info.shape, _SAMPLED_ELEMENTS)))
    array = borrow(value, region_of(box))
    data = array.tobytes() if info.dtype.is_numeric else ascii(array.tolist()).encode()
    return xxhash.xxh3_64_intdigest(data)


def unequal_replicas(holdings: Sequence[Holding]) -> list[str]:
    firsts: dict[tuple[str, Box], int] = {}
    unequal = {
        key: None
        for holding in holdings
        for (key, box), digest in holding.fingerprints.items()
        if firsts.setdefault((key, box), digest) != digest
    }
    return list(unequal)


def warn_of_unequal(keys: list[str], where: str) -> None:
    if keys := [key for key in keys if not key.endswith(_EXPECTED_TO_DIFFER)]:
        # The folder and not the step, so that Python shows it once for a run.
        warnings.warn(
            f"{where}: the ranks differ in {some(keys)}, and only the first one's is saved; "
            "wrap it in ckpt.distributed.PerRank to save every rank's",
            RuntimeWarning,
            stacklevel=2,
        )
