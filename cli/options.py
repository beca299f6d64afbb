"""Options that several commands share."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

_Command = TypeVar("_Command", bound=Callable[..., Any])

#: Settings whose values are text even when they are all digits.
_TEXTUAL = re.compile(
    r"secret|pass|token|key|credential|signature|user|account|project|name$|(^|_)(id|pin)$", re.I
)


def _storage_value(name: str, text: str) -> object:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    if isinstance(value, int | float) and not isinstance(value, bool):
        return text if _TEXTUAL.search(name) else value
    return value


def _storage_settings(
    context: click.Context, option: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, Any] | None:
    settings = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not name.strip() or not equals:
            raise click.BadParameter("write it as KEY=VALUE")  # not echoed: it may be a secret
        # Python's spelling, which as text would count as true.
        text = {"True": "true", "False": "false", "None": "null"}.get(text, text)
        settings[name.strip()] = _storage_value(name.strip(), text)
    return settings or None


def _storage_option(flag: str, name: str, help: str) -> Callable[[_Command], _Command]:
    return click.option(
        flag, name, multiple=True, metavar="KEY=VALUE", callback=_storage_settings, help=help
    )


def storage_options(command: _Command) -> _Command:
    """Gives `storage_options`: a dict, or None."""
    help = "A setting for the filesystem, such as anon=true. VALUE may be JSON. Repeatable."
    return _storage_option("--storage-option", "storage_options", help)(command)


def dst_storage_options(command: _Command) -> _Command:
    """Gives `dst_storage_options`: a dict, or None."""
    help = "Likewise, for a destination on another store."
    return _storage_option("--dst-storage-option", "dst_storage_options", help)(command)


def json_option(command: _Command) -> _Command:
    """Gives `as_json`."""
    return click.option("--json", "as_json", is_flag=True, help="Report as JSON.")(command)
