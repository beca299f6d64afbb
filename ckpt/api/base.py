"""The `base=` argument: which bundle an incremental save builds on."""

from __future__ import annotations

import warnings
from dataclasses import replace

from ckpt.api.checkpoint import Checkpoint
from ckpt.api.destination import Destination
from ckpt.api.load import Readable, opened
from ckpt.core.source import Source
from ckpt.errors import DataLossError, InvalidArgumentError
from ckpt.formats.bundle.reader import Bundle
from ckpt.formats.driver import Feature
from ckpt.fs.location import Location
from ckpt.fs.resolve import StorageOptions, resolve
from ckpt.storage.options import Incremental


def based_on(target: Destination, base: Readable | None, options: StorageOptions) -> Destination:
    """The destination, for a save that shares data with `base`. Waits until that is written."""
    if base is None:
        return target
    target.require(Feature.INCREMENTAL)
    if not isinstance(base, Checkpoint):
        Destination.at_prefix(resolve(base, options)).begin()
    prefix = None
    try:
        with opened(base, storage_options=options) as source:
            prefix = bundle_under(source)
    except DataLossError as error:  # no reason to lose the new checkpoint too
        warnings.warn(f"{target.location} is written in full: {error}", stacklevel=3)
    return sharing(target, Incremental(prefix))


def sharing(target: Destination, incremental: Incremental) -> Destination:
    return replace(target, options=replace(target.options, incremental=incremental))


def bundle_under(source: Source) -> Location:
    """The prefix of the bundle that a source is, or of the first that it is a view of."""
    waiting = [source]
    for each in waiting:
        if isinstance(each, Bundle):
            return each.prefix
        waiting += each.inputs
    raise InvalidArgumentError(
        f"{source.name} is a {source.about.format} checkpoint, and only a bundle can share its "
        "data; drop base= or incremental= (--incremental)"
    )
