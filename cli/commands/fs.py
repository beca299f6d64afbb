"""`ckpt fs`: list, copy and delete files on any storage."""

from __future__ import annotations

from datetime import datetime, timezone
from typing import Any

import click

import ckpt
from ckpt.fs.resolving.plugins import provider
from ckpt.saving import copying

from .. import options
from ..display.output import say_all, say_json

_recursive = click.option(
    "-r", "--recursive", is_flag=True, help="Include all that a folder holds."
)


@click.group()
def command() -> None:
    """List, copy and delete files on any storage. Names are literal, never patterns."""


@command.command()
@options.json_option
@options.storage_options
def schemes(as_json: bool, storage_options: object) -> None:
    """List the URL schemes, and who serves each."""
    served = {scheme: provider(scheme) for scheme in ckpt.fs.schemes()}
    if as_json:
        say_json([{"scheme": scheme, "provider": name} for scheme, name in served.items()])
    else:
        width = max(map(len, served))
        say_all(f"{scheme:{width}}  {name}" for scheme, name in served.items())


@command.command()
@click.argument("path", default=".")
@click.option("-l", "--long", is_flag=True, help="Show sizes, and times in UTC.")
@_recursive
@options.json_option
@options.storage_options
def ls(path: str, long: bool, recursive: bool, as_json: bool, storage_options: Any) -> None:
    """List a folder, a file, or the files of a checkpoint prefix."""
    entries = copying.listing(path, recursive, storage_options)
    rows = [_row(name, entries[name]) for name in sorted(entries)]
    if as_json:
        say_json(rows)
    else:
        say_all(_line(row, long) for row in rows)


@command.command()
@click.argument("source")
@click.argument("target")
@_recursive
@click.option("-f", "--force", is_flag=True, help="Replace what is at the target.")
@options.storage_options
@options.dst_storage_options
def cp(source: str, target: str, **settings: Any) -> None:
    """Copy a file, a checkpoint prefix or a folder.

    A checkpoint appears whole or not at all. A file or a checkpoint goes inside a TARGET that is a
    folder or ends with a slash. What a folder holds always goes directly into TARGET.
    """
    copying.copy(source, target, **settings)


@command.command()
@click.argument("paths", nargs=-1, required=True)
@_recursive
@click.option("-f", "--force", is_flag=True, help="Accept a path that does not exist.")
@options.storage_options
def rm(paths: tuple[str, ...], **settings: Any) -> None:
    """Delete files, checkpoint prefixes (index first) or folders."""
    for path in paths:
        copying.delete(path, **settings)


def _row(name: str, found: ckpt.fs.Stat) -> dict[str, Any]:
    moment = datetime.fromtimestamp(found.mtime_ns // 10**9, timezone.utc)
    return {
        "name": name,
        "is_dir": found.is_dir,
        "size": None if found.is_dir else found.size,
        "modified": f"{moment:%Y-%m-%dT%H:%M:%SZ}" if found.mtime_ns else None,
    }


def _line(row: dict[str, Any], long: bool) -> str:
    name = row["name"] + "/" * row["is_dir"]
    size = "-" if row["is_dir"] else row["size"]
    return f"{size:>13}  {row['modified'] or '-':20}  {name}" if long else str(name)
