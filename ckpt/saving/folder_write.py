"""Writing a checkpoint that is a folder.

The format's writer fills an empty draft. Its files then replace those of the old checkpoint, with
the manifest that the format claims last. Every other file in the folder is left alone.
"""

from __future__ import annotations

import posixpath
from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

from ckpt.core.keys import some
from ckpt.errors import (
    DataLossError,
    FailedPreconditionError,
    InvalidArgumentError,
    PathNotFoundError,
    UnimplementedError,
)
from ckpt.formats.common.probe import FolderProbe, Probe
from ckpt.formats.driver import Driver, Match
from ckpt.formats.finding.classify import classify
from ckpt.formats.finding.folders import is_built_in
from ckpt.fs.location import Location
from ckpt.fs.operations.trees import files_below
from ckpt.fs.overlaid import underlying
from ckpt.fs.resolving.resolve import canonical
from ckpt.fs.temp_names import is_draft_folder
from ckpt.storage.commit.by_rename import inherit_permissions
from ckpt.storage.commit.numbered_shards import lies_inside
from ckpt.storage.commit.single_file import taken
from ckpt.storage.commit.swap import Swap
from ckpt.storage.commit.whole_folder import (
    appearing_whole,
    delete_if_empty,
    held_folder,
    new_draft,
)
from ckpt.storage.options import SaveOptions
from ckpt.storage.versioned_files import VersionedFile


class Occupant(NamedTuple):
    """The checkpoint that a write to a folder replaces."""

    #: Its files, manifest first.
    files: list[str]
    #: Whether damage or a killed write has left files that no manifest names.
    has_strays: bool


def occupant_of(folder: Location, format: Driver, overwrite: bool) -> Occupant:
    """Raises if a write would replace or hide anything but a checkpoint of this format."""
    folder.require_no_file()
    try:
        meaning = classify(folder, wanted=format)
    except PathNotFoundError:
        return Occupant([], False)
    folder = meaning.folder  # which counts a write that was killed after its commit
    claim, was_killed = meaning.claim, any(map(is_draft_folder, meaning.listing))
    if not overwrite and meaning.leads_to_checkpoint():
        raise taken(folder)
    if (
        claim is None
        and not is_built_in(meaning.listing)
        and (was_killed or not meaning.contents())
    ):
        return Occupant([], was_killed)
    if claim is None or claim.latest or meaning.claimant is not format:
        raise FailedPreconditionError(
            f"{folder} holds a run, or a checkpoint that is not {format.name}; name another folder"
        )
    if claim.parts and not claim.manifest:
        raise FailedPreconditionError(
            f"{folder} holds the checkpoints {some(sorted(claim.parts))}; add one of these names "
            "to the path, or name another folder"
        )
    if not claim.manifest:
        return Occupant([], True)
    with closing(VersionedFile(folder / claim.manifest)) as manifest:
        try:
            files = [posixpath.relpath(file.path, folder.path) for file in format.files(manifest)]
        except (DataLossError, UnimplementedError, PathNotFoundError):
            is_own = format.detect(Probe(manifest)) is not Match.NO
            return Occupant([claim.manifest] if is_own else [], is_own)
    return Occupant([n for n in (claim.manifest, *files) if lies_inside(folder, n)], was_killed)


def write_folder(
    target: Location, format: Driver, fill: Callable[[Location], None], options: SaveOptions
) -> None:
    with appearing_whole(target, options) as folder, held_folder(folder, options):
        old, has_strays = occupant_of(folder, format, options.overwrite)
        with new_draft(folder) as draft:
            fill(draft)
            claim = format.claim(FolderProbe(draft))
            if not claim or not claim.manifest:
                raise InvalidArgumentError(f"{format.name} finds no manifest in what it wrote")
            in_the_way = [name for name in files_below(draft) if is_in_the_way(folder, name)]
            if (others := sorted({*in_the_way} - {*old})) and not (
                has_strays and options.overwrite
            ):
                raise FailedPreconditionError(
                    f"{folder / others[0]} is no file of a {format.name} checkpoint, and this "
                    "one would replace it; move it, or name another folder"
                )
            manifests = list(dict.fromkeys([*old[:1], claim.manifest]))
            # A mark that says that the folder is whole lies at its top, so that comes last.
            new = sorted(files_below(draft), key=lambda name: -name.count("/"))
            swap = Swap(draft, new, sorted({*old, *in_the_way}), manifests)
            for name in swap.new:  # a private checkpoint stays private
                like = name if name in swap.old else next(iter(old), name)
                inherit_permissions(folder / like, draft / name)
            swap.commit(options.durable)
        swap.finish(options.durable)
        for parent in sorted({posixpath.dirname(name) for name in old} - {""}, reverse=True):
            delete_if_empty(folder / parent)


def real_folder(folder: Location) -> Location:
    """The folder itself, where it is named through a link."""
    return canonical(underlying(folder) / "any").parent


def is_in_the_way(folder: Location, name: str) -> bool:
    """Whether a file has the name. Raises if no file can take its place."""
    (folder / name).parent.require_no_file()
    found = (folder / name).find()
    if (found and found.is_dir) or not lies_inside(folder, name):
        raise FailedPreconditionError(f"{folder / name} is a folder, or lies in a linked one")
    return found is not None
