"""`merge`."""

from __future__ import annotations

import os
from collections.abc import Iterable

from ckpt.core.progress import Progress, reporting_totals
from ckpt.errors import InvalidArgumentError
from ckpt.formats.bundle.merge import merge_bundles
from ckpt.fs.resolving.resolve import PathLike, StorageOptions, resolve
from ckpt.saving.destination import Destination


def merge(
    part_prefixes: Iterable[PathLike],
    prefix: PathLike,
    *,
    format: str | None = None,
    overwrite: bool = True,
    durable: bool = True,
    progress: Progress = False,
    storage_options: StorageOptions = None,
) -> str:
    """Join bundles into one, and delete them once it is committed. Returns `prefix`.

    Their slices must fit together without gaps or overlaps. Data files are relinked where the
    storage can, and else copied.
    """
    if isinstance(part_prefixes, str | os.PathLike):
        raise InvalidArgumentError(f"merge takes a list of prefixes, not just {part_prefixes!r}")
    parts = [resolve(part, storage_options) for part in part_prefixes]
    target = Destination.of_bundle(
        prefix, storage_options, format=format, overwrite=overwrite, durable=durable
    )
    place = target.begin()
    with reporting_totals(progress, "merging") as report:
        merge_bundles(parts, place, target.options, target.admit_written, progress=report)
    return target.path
