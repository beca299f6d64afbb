"""The `base=` and `incremental=` arguments: which bundle a save shares data with."""

from __future__ import annotations

import warnings

from ckpt.api.checkpoint import Checkpoint
from ckpt.api.opening import Readable, read_afresh, reopenable
from ckpt.core.source import Source
from ckpt.errors import AbortedError, DataLossError, Error, InvalidArgumentError
from ckpt.formats.bundle.incremental.sharing import bundle_under
from ckpt.formats.driver import Feature
from ckpt.fs.location import Location
from ckpt.fs.resolving.resolve import StorageOptions, resolve
from ckpt.saving.destination import Destination
from ckpt.storage.incremental import Incremental


def based_on(target: Destination, base: Readable | None, options: StorageOptions) -> Destination:
    """The destination, for a save that shares data with `base`. Waits until that is written."""
    if base is None:
        return target
    target.require(Feature.INCREMENTAL)
    base = reopenable(base)
    if not isinstance(base, Checkpoint):
        Destination.at_prefix(resolve(base, options)).begin()

    def report(error: Error) -> None:
        if isinstance(error, DataLossError):
            warnings.warn(f"{target.location} is written in full: {error}", stacklevel=2)

    prefix = None
    try:
        prefix = read_afresh(base, _prefix_of, storage_options=options)
    except (DataLossError, AbortedError) as error:  # no reason to lose the new checkpoint too
        report(error)
    return target.sharing(Incremental(prefix, keeps_old_values=True, report=report))


def editing(target: Destination, source: Source) -> Destination:
    """The destination, for an edit of `source` that shares the shards it leaves as they are."""
    target.require(Feature.INCREMENTAL)
    return target.sharing(Incremental(_prefix_of(source), slicing=False))


def _prefix_of(source: Source) -> Location:
    if bundle := bundle_under(source):
        return bundle.prefix
    raise InvalidArgumentError(
        f"{source.name} is a {source.about.format} checkpoint, and only a bundle can share its "
        "data; drop base= or incremental= (--incremental)"
    )
