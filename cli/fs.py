"""`ckpt fs`: list, copy and delete files on any storage."""

from __future__ import annotations

import os
from datetime import datetime, timezone
from typing import Any

import click

from ckpt import errors, fs
from ckpt.formats.bundle.file_names import delete_bundle, index_file, prefix_of
from ckpt.fs.operations import checks
from ckpt.fs.resolving.plugins import provider
from ckpt.fs.resolving.resolve import StorageOptions, resolve, resolve_pair
from ckpt.saving import copying
from ckpt.tensorflow.state_file import STATE_FILE

from . import options
from .output import say_all, say_json

_recursive = click.option(
    "-r", "--recursive", is_flag=True, help="Include all that a folder holds."
)


@click.group()
def command() -> None:
    """List, copy and delete files on any storage. Names are literal, never patterns."""


@command.command()
@options.json_option
@options.storage_options
def schemes(as_json: bool, storage_options: StorageOptions) -> None:
    """List the URL schemes, and who serves each."""
    served = {scheme: provider(scheme) for scheme in fs.schemes()}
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
def ls(
    path: str, long: bool, recursive: bool, as_json: bool, storage_options: StorageOptions
) -> None:
    """List a folder, a file, or the files of a checkpoint prefix."""
    place = resolve(path, storage_options)
    if copying.is_bare_prefix(place):
        listed = place.parent.scan()
        entries = {name: listed[name] for name in listed if prefix_of(name) == place.name}
    elif parts := copying.parts_of(place):
        entries = {part.name: found for part in parts if (found := part.find())}
    elif (found := checks.existing(place)).is_dir:
        entries = copying.below(place, recursive)
    else:
        entries = {place.name: found}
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
def cp(
    source: str,
    target: str,
    recursive: bool,
    force: bool,
    storage_options: StorageOptions,
    dst_storage_options: StorageOptions,
) -> None:
    """Copy a file, a checkpoint prefix or a folder.

    A checkpoint appears whole or not at all. A file or a checkpoint goes inside a TARGET that is a
    folder or ends with a slash. What a folder holds always goes directly into TARGET.
    """
    old, new = resolve_pair(source, target, storage_options, dst_storage_options)
    prefix = copying.is_bare_prefix(old)
    parts = [] if prefix else copying.parts_of(old)
    if not prefix and not parts and checks.existing(old).is_dir:
        if not recursive:
            raise errors.FailedPreconditionError(f"{old} is a folder; add -r to copy all it holds")
        copying.copy_folder(old, new, force)
        return
    if target.endswith(("/", os.sep)) or (new.find() or fs.Stat()).is_dir:
        new /= old.name
    if parts:
        copying.copy_parts(old, parts, new)
        return
    if prefix and prefix_of(new.name):
        raise errors.InvalidArgumentError(f"{new} names one file of a bundle; give just the prefix")
    # A prefix hides a file of its name, except for a training folder's state file.
    hidden = [] if prefix and new.name == STATE_FILE else [new]
    copying.refuse_taken([index_file(new)] * prefix + hidden, force)
    new.parent.make_dirs()
    (copying.copy_checkpoint if prefix else copying.copy_file)(old, new, force)


@command.command()
@click.argument("paths", nargs=-1, required=True)
@_recursive
@click.option("-f", "--force", is_flag=True, help="Accept a path that does not exist.")
@options.storage_options
def rm(
    paths: tuple[str, ...], recursive: bool, force: bool, storage_options: StorageOptions
) -> None:
    """Delete files, checkpoint prefixes (index first) or folders."""
    for path in paths:
        place = resolve(path, storage_options)
        if copying.is_bare_prefix(place):
            delete_bundle(place)
            if (graph := place.with_ending(".meta")).exists():
                graph.delete()
        elif parts := copying.parts_of(place):
            for part in reversed(parts):
                part.delete(missing_ok=True)
        elif place.is_link():
            place.delete()
        elif force and not place.exists():
            continue
        elif not checks.existing(place).is_dir:
            place.delete()
        elif recursive and place.parent != place:
            fs.delete_tree(path, storage_options=storage_options)
        else:
            advice = "name the folders inside it" if recursive else "add -r to delete all it holds"
            raise errors.FailedPreconditionError(f"{place} is a folder; {advice}")


def _row(name: str, found: fs.Stat) -> dict[str, Any]:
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
