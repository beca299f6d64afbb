"""`ckpt fs`: list, copy and delete files on any storage."""

from __future__ import annotations

import os
from contextlib import closing, suppress
from datetime import datetime, timezone
from typing import Any

import click

from ckpt import errors, fs
from ckpt.bundle.files import delete_bundle, index_file, prefix_of
from ckpt.bundle.state import STATE_FILE
from ckpt.fs import checks
from ckpt.fs.location import Location
from ckpt.fs.names import marker_of
from ckpt.fs.plugins import provider
from ckpt.fs.registry import StorageOptions, resolve, resolve_pair

from . import options
from .output import say_all, say_json, warn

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
    if _is_prefix(place):
        listed = place.parent.scan()
        entries = {name: listed[name] for name in listed if prefix_of(name) == place.name}
    elif parts := _parts_of(place):
        entries = {part.name: found for part in parts if (found := part.find())}
    elif (found := checks.existing(place)).is_dir:
        entries = _below(place, recursive)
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
    prefix, parts = _is_prefix(old), _parts_of(old)
    if not prefix and not parts and checks.existing(old).is_dir:
        if not recursive:
            raise errors.FailedPreconditionError(f"{old} is a folder; add -r to copy all it holds")
        _copy_folder(old, new, force)
        return
    if target.endswith(("/", os.sep)) or (new.find() or fs.Stat()).is_dir:
        new /= old.name
    if parts and not prefix:
        _copy_parts(old, parts, new)
        return
    if prefix and prefix_of(new.name):
        raise errors.InvalidArgumentError(f"{new} names one file of a bundle; give just the prefix")
    # A prefix hides a file of its name, except for a training folder's state file.
    hidden = [] if prefix and new.name == STATE_FILE else [new]
    _refuse_taken([index_file(new)] * prefix + hidden, force)
    new.parent.make_dirs()
    (_copy_checkpoint if prefix else _copy_file)(old, new, force)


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
        if _is_prefix(place):
            delete_bundle(place)
            if (graph := place.with_ending(".meta")).exists():
                graph.delete()
        elif parts := _parts_of(place):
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


def _is_prefix(place: Location) -> bool:
    return not place.exists() and index_file(place).exists()


def _parts_of(place: Location) -> list[Location]:
    """The files of a name that stands for listed shards, with the list last, or for V1 shards."""
    from ckpt.formats.folders import is_file, v1_files
    from ckpt.formats.safetensors_header import read_shard_list
    from ckpt.formats.snapshot import Snapshot

    if place.exists():
        return []
    if is_file(listing := place.with_ending(".index.json")):
        with closing(Snapshot(listing)) as snapshot:
            names = sorted(set(read_shard_list(snapshot).values()))
        return [*(place.parent / name for name in names), listing]
    with suppress(errors.NotFoundError, errors.FailedPreconditionError, errors.UnimplementedError):
        files = v1_files(place, place.parent.children())
        return [file for file in files if file.name.startswith(f"{place.name}-")]
    return []


def _below(folder: Location, recursive: bool) -> dict[str, fs.Stat]:
    entries = folder.scan()
    for name, found in list(entries.items()) if recursive else []:
        if found.is_dir and not (folder / name).is_link():
            entries |= {
                f"{name}/{rest}": stat for rest, stat in _below(folder / name, True).items()
            }
    return entries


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


def _refuse_taken(targets: list[Location], force: bool) -> None:
    for target in [] if force else targets:
        if target.exists():
            raise errors.AlreadyExistsError(f"{target} already exists; add -f to replace it")


def _copy_file(old: Location, new: Location, force: bool) -> None:
    checks.transfer(old, new, overwrite=force)
    old.copy(new)


def _copy_checkpoint(old: Location, new: Location, force: bool) -> None:
    from ckpt.bundle.merge import copy_bundle

    checks.transfer(index_file(old), index_file(new), overwrite=force)
    if (graph := old.with_ending(".meta")).exists():
        graph.copy(new.with_ending(".meta"))
    copy_bundle(old, new, overwrite=force)


def _copy_parts(old: Location, parts: list[Location], new: Location) -> None:
    """Only to free names: shards that are replaced one by one could be read as a mixture."""
    targets = [new.parent / part.name for part in parts]
    moves = new.name != old.name or any(part.parent != old.parent for part in parts)
    if moves or any(map(Location.exists, [new, *targets])):
        raise errors.FailedPreconditionError(
            f"the shards of {old} can be copied only under their own names, to a folder that "
            "lacks them; use `ckpt convert` to rename or replace the checkpoint"
        )
    for part in parts:
        checks.existing_file(part)
    new.parent.make_dirs()
    for part, target in zip(parts, targets, strict=True):
        _copy_file(part, target, force=False)


def _copy_folder(old: Location, new: Location, force: bool) -> None:
    """Checkpoints go before the other files, among which is the state file that names them."""
    if old.same_store(new) and (new.path + "/").startswith(old.path.rstrip("/") + "/"):
        raise errors.InvalidArgumentError(f"cannot copy {old} into itself")
    entries = _below(old, recursive=True)
    files = sorted(name for name, found in entries.items() if not found.is_dir)
    files = [name for name in files if not marker_of((old / name).name)]
    _refuse_taken([new / name for name in files], force)
    new.make_dirs()
    for name in sorted(name for name, found in entries.items() if found.is_dir):
        if (old / name).is_link():
            warn(f"{old / name} is a link to a folder, and was not followed")
        else:
            (new / name).make_dirs()
    with_data = {prefix_of(name) for name in files if ".data-" in name}
    prefixes = {name[: -len(".index")] for name in files if name.endswith(".index")} & with_data
    for prefix in sorted(prefixes):
        _copy_checkpoint(old / prefix, new / prefix, force)
    for name in files:
        if prefix_of(name) not in prefixes:
            _copy_file(old / name, new / name, force)
