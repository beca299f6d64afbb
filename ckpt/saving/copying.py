"""The files that a checkpoint's name stands for, and copying them so that it appears whole.

The formats and NumPy load only where they are needed, so that `ckpt fs` starts quickly.
"""

from __future__ import annotations

import warnings
from contextlib import suppress

from ckpt import errors
from ckpt.formats.bundle.file_names import index_file, prefix_of
from ckpt.fs.contract import Stat
from ckpt.fs.location import Location
from ckpt.fs.operations import checks
from ckpt.fs.temp_names import marker_of


def is_bare_prefix(place: Location) -> bool:
    return not place.exists() and index_file(place).exists()


def parts_of(place: Location) -> list[Location]:
    """The files of a name that stands for listed shards, with the list last, or for V1 shards."""
    if place.exists():
        return []
    from ckpt.formats.common.probe import LIST_ENDING, is_file
    from ckpt.formats.finding.folders import v1_files
    from ckpt.formats.finding.locate import files_of

    if is_file(listing := place.with_ending(LIST_ENDING)):
        return files_of(listing)
    with suppress(errors.NotFoundError, errors.FailedPreconditionError, errors.UnimplementedError):
        files = v1_files(place, place.parent.children())
        return [file for file in files if file.name.startswith(f"{place.name}-")]
    return []


def below(folder: Location, recursive: bool) -> dict[str, Stat]:
    entries = folder.scan()
    for name, found in list(entries.items()) if recursive else []:
        if found.is_dir and not (folder / name).is_link():
            entries |= {f"{name}/{rest}": stat for rest, stat in below(folder / name, True).items()}
    return entries


def refuse_taken(targets: list[Location], force: bool) -> None:
    for target in [] if force else targets:
        if target.exists():
            raise errors.AlreadyExistsError(f"{target} already exists; add -f to replace it")


def copy_file(old: Location, new: Location, force: bool) -> None:
    checks.transfer(old, new, overwrite=force)
    old.copy(new)


def copy_checkpoint(old: Location, new: Location, force: bool) -> None:
    from ckpt.formats.bundle.merge import copy_bundle
    from ckpt.saving.destination import Destination
    from ckpt.storage.options import SaveOptions

    checks.transfer(index_file(old), index_file(new), overwrite=force)
    Destination.at_prefix(new, SaveOptions(overwrite=force)).begin()
    if (graph := old.with_ending(".meta")).exists():
        graph.copy(new.with_ending(".meta"))
    copy_bundle(old, new, overwrite=force)


def copy_parts(old: Location, parts: list[Location], new: Location) -> None:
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
        copy_file(part, target, force=False)


def copy_folder(old: Location, new: Location, force: bool) -> None:
    """Checkpoints go before the other files, among which is the state file that names them."""
    if old.same_store(new) and (new.path + "/").startswith(old.path.rstrip("/") + "/"):
        raise errors.InvalidArgumentError(f"cannot copy {old} into itself")
    entries = below(old, recursive=True)
    files = sorted(name for name, found in entries.items() if not found.is_dir)
    files = [name for name in files if not marker_of((old / name).name)]
    refuse_taken([new / name for name in files], force)
    new.make_dirs()
    for name in sorted(name for name, found in entries.items() if found.is_dir):
        if (old / name).is_link():
            warnings.warn(f"{old / name} is a link to a folder, and was not followed", stacklevel=2)
        else:
            (new / name).make_dirs()
    with_data = {prefix_of(name) for name in files if ".data-" in name}
    prefixes = {name[: -len(".index")] for name in files if name.endswith(".index")} & with_data
    for prefix in sorted(prefixes):
        copy_checkpoint(old / prefix, new / prefix, force)
    for name in files:
        if prefix_of(name) not in prefixes:
            copy_file(old / name, new / name, force)
