"""What the shell offers for keys, formats and dtypes."""

from __future__ import annotations

import warnings
from collections.abc import Iterable

import click

import ckpt

#: The arguments that name the checkpoint which a command reads.
_SOURCES = ("path", "file_name", "src", "a", "srcs", "run")


def keys(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    from ckpt.core.keys import natural_order, printable, readable_names

    # While an option lacks its value, click leaves the arguments unassigned.
    given = next(filter(None, [*map(context.params.get, _SOURCES), context.args]), None)
    if not given:
        return []
    path = given if isinstance(given, str) else given[0]
    format = None if _writes(context) else context.params.get("format")
    options = context.params.get("storage_options")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # warnings would land in the line being typed
            with ckpt.open(path, format=format, storage_options=options) as opened:
                stored = list(opened)
    except ckpt.Error:
        return []
    names = readable_names(stored)
    shown = (printable(names.get(key, key)) for key in stored)
    return sorted(_starting(shown, typed), key=natural_order)


def formats(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    from ckpt.formats.registry import drivers

    usable = (driver for driver in drivers() if driver.writer or not _writes(context))
    return _starting((driver.name for driver in usable), typed)


def float_dtypes(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    """The float types that complete `[GLOB=]DTYPE`."""
    from ckpt.core.dtypes import BY_NAME

    glob = typed[: typed.rfind("=") + 1]
    return _starting((glob + name for name, each in BY_NAME.items() if each.kind == "float"), typed)


def _writes(context: click.Context) -> bool:
    """Whether the command has a destination, whose format is then what `--format` names."""
    return any(parameter.name == "dst" for parameter in context.command.params)


def _starting(words: Iterable[str], typed: str) -> list[str]:
    return [word for word in words if word.startswith(typed)]
