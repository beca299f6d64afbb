"""Finding the tensors of a save that hold a NaN or an infinity."""

from __future__ import annotations

from collections.abc import Iterable

from ckpt.core.source import Source, stream
from ckpt.core.statistics import is_finite
from ckpt.fs.abandoning import stop_if_abandoned

_CHECK_BYTES = 1 << 20  # the check's scratch array stays in the cache


def not_finite(source: Source, keys: Iterable[str] | None = None) -> list[str]:
    """Python's own floats are not looked at: a scheduler's best loss so far starts as infinity."""
    infos, settings, bad = source.infos(), source.about.tree.settings(source.name), []
    keys = [key for key in (source.order() if keys is None else keys) if key not in settings]
    floats = [key for key in keys if infos[key].dtype.kind in ("float", "complex")]
    for key, _, chunks in stream(source, floats, _CHECK_BYTES):
        stop_if_abandoned()
        if not all(is_finite(array) for _, array in chunks):
            bad.append(key)
    return bad
