"""A plugin's `Format` as a `Driver`, which trusts nothing that the plugin returns."""

from __future__ import annotations

from functools import partial

from ckpt.core.dtypes import BY_NAME
from ckpt.errors import InvalidArgumentError
from ckpt.formats.driver import Driver, Feature, FormatWriter
from ckpt.formats.plugins import reading, writing
from ckpt.formats.plugins.interface import Format


def driver_for(format: Format) -> Driver:
    numeric = [name for name, dtype in BY_NAME.items() if dtype.is_numeric]
    dtypes = frozenset(numeric if format.dtypes is None else format.dtypes)
    if unknown := dtypes - BY_NAME.keys():
        raise InvalidArgumentError(
            f"{format.name} lists {min(unknown)!r}, which is not one of the dtypes: "
            f"{', '.join(BY_NAME)}"
        )
    writer = FormatWriter(
        partial(writing.write, format),
        tuple(format.suffixes),
        partial(writing.rejects, dtypes),
        features=Feature.FOLDER if format.write_folder else Feature.NONE,
    )
    return Driver(
        format.name,
        format.description,
        partial(reading.detect, format),
        partial(reading.open_source, format),
        partial(reading.other_files, format),
        suffixes=tuple(format.suffixes),
        claim=partial(reading.claim, format),
        writer=writer if format.write or format.write_folder else None,
    )
