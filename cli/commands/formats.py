"""`ckpt formats`."""

from __future__ import annotations

from typing import Any

import click

from ckpt.formats import registry

from .. import options
from ..display.output import say_json
from ..display.table import say_table


@click.command()
@options.json_option
def command(as_json: bool) -> None:
    """List the formats that can be read and written, with those of installed plugins.

    A file is read by its content, whatever its name. The suffix or --format says what to write.
    """
    rows = [
        {
            "name": driver.name,
            "writable": driver.writer is not None,
            "suffixes": list(driver.writer.suffixes if driver.writer else ()),
            "provider": registry.provider(driver),
            "description": driver.description,
        }
        for driver in registry.drivers()
    ]
    if as_json:
        say_json(rows)
        return
    say_table(["format", "access", "chosen by", "from", ""], list(map(_cells, rows)))


def _cells(row: dict[str, Any]) -> list[str]:
    access = "read, write" if row["writable"] else "read"
    return [row["name"], access, " ".join(row["suffixes"]), row["provider"], row["description"]]
