"""What already lies at a destination, and what a write would do to it."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from contextlib import closing, suppress

from ckpt.core.keys import some
from ckpt.core.source import Source, TensorInfo
from ckpt.errors import (
    DataLossError,
    FailedPreconditionError,
    InvalidArgumentError,
    PathNotFoundError,
    UnimplementedError,
)
from ckpt.formats import registry
from ckpt.formats.builtin import BUNDLE, KERAS, TORCH
from ckpt.formats.bundle.file_names import index_file, prefix_of
from ckpt.formats.common.notes import tensor_keys
from ckpt.formats.common.probe import LIST_ENDING, Probe, is_file
from ckpt.formats.common.shard_sets import read_weight_map
from ckpt.formats.driver import Driver, Feature
from ckpt.formats.finding import folders, naming
from ckpt.formats.finding.classify import classify
from ckpt.formats.finding.folders import is_prefix
from ckpt.formats.finding.identify import identify
from ckpt.formats.finding.locate import open_source
from ckpt.formats.model_folders.saved_model_graph import graph_beside, refuse_misfits
from ckpt.formats.origins import Origin, origins_of
from ckpt.fs.backends.lent_files import LentFile
from ckpt.fs.backends.local import LOCAL
from ckpt.fs.location import Location
from ckpt.fs.resolving.resolve import archives_around, canonical
from ckpt.saving.folder_write import real_folder
from ckpt.storage.versioned_files import VersionedFile
from ckpt.tensorflow.state_file import STATE_FILE

_SHARD_NUMBER = re.compile(rf"{naming.SHARD_NUMBER}(?=\.\w+$)")


def format_to_keep(place: Location, in_place: bool, as_folder: bool) -> Driver | None:
    """The format of the checkpoint that has this very name, if ckpt can write its like.

    An edit in place is refused if it cannot, as the file's own library would never see the edit.
    """
    if not as_folder and folders.is_bundle(place):
        return BUNDLE if in_place else None
    if (stat := place.find()) and stat.is_dir:
        owner = classify(place).claimant
        return owner if owner and owner.can(Feature.FOLDER) else None
    if as_folder or not stat or not stat.size or place.name == STATE_FILE or prefix_of(place.name):
        return None
    with suppress(DataLossError, UnimplementedError), closing(VersionedFile(place)) as file:
        found = identify(Probe(file))
        if not isinstance(found, Driver):
            kind = "only leads to a checkpoint"
        elif found.writer is None:
            kind = f"is a {found.name} file, which ckpt cannot write"
        elif found in (TORCH, KERAS) and found.files(file):
            kind = f"lists {found.name} shards, which ckpt cannot write"
        elif found is KERAS and not place.name.endswith(".keras"):
            kind = "is a Keras archive, which Keras loads only if its name ends in .keras"
        elif found.can(Feature.FOLDER):
            kind = f"is one file of a {found.name} folder"
        else:
            return found
        if in_place:
            raise InvalidArgumentError(
                f"cannot edit {place} in place: it {kind}; give the result another name"
            )
    return None


def refuse_own_source(place: Location, source: Source) -> None:
    """A file object is written where it lies, so an edit of it would destroy what it reads."""
    is_lent = isinstance(place.fs, LentFile)
    if is_lent and any(_replaces(place, origin.location) for origin in origins_of(source)):
        raise InvalidArgumentError(
            f"{place} is being read, and a file object cannot be edited in place; "
            "write to another, or give a path"
        )


def _replaces(place: Location, read: Location) -> bool:
    """Whether a write to `place` replaces what is read, which may be a link to it."""
    ours, theirs = place.fs, read.fs
    if isinstance(ours, LentFile) and isinstance(theirs, LentFile) and ours.file is theirs.file:
        return True
    place, read = canonical(place), canonical(read)
    return place == read or (
        read.fs is LOCAL and place == Location(LOCAL, os.path.realpath(read.path))
    )


def refuse_lessening(place: Location, source: Source) -> None:
    """A checkpoint is not replaced by an edit of itself that lacks what its reader simplified."""
    if not isinstance(origin := source.origin, Origin):
        for each in source.inputs:
            refuse_lessening(place, each)
    elif (lost := source.about.simplified) and _is_in_place(place, origin):
        raise InvalidArgumentError(
            f"cannot edit {place} in place: ckpt reads only plain values, and cannot write back "
            f"{some(sorted(lost))}; give the result another name"
        )


def _is_in_place(place: Location, origin: Origin) -> bool:
    if registry.named(origin.format).can(Feature.FOLDER):
        return real_folder(place) == real_folder(origin.location.parent)
    return _replaces(place, origin.location)


def refuse_unpacking_archive(place: Location, format: Driver, source: Source) -> None:
    """An archive is not replaced by a member or by just its weights, whatever `format` says."""
    for origin in origins_of(source):
        if any(_replaces(place, archive) for archive in archives_around(origin.location)):
            raise InvalidArgumentError(
                f"cannot edit {place} in place: it is an archive, which would be replaced by its "
                f"member {origin.location.name}; give the result another name"
            )
    archives = (each.location for each in origins_of(source) if each.format == KERAS.name)
    if format is not KERAS and any(_replaces(place, each) for each in archives):
        raise InvalidArgumentError(
            f"cannot edit {place} in place as {format.name}, which holds only its weights; "
            "drop format= (--format), or give the result another name"
        )


def refuse_part_of_bundle(place: Location) -> None:
    if (name := prefix_of(place.name)) and folders.is_bundle(prefix := place.parent / name):
        raise InvalidArgumentError(
            f"{place} is one file of the bundle {prefix}; name that to replace it, "
            "or choose another name"
        )


def refuse_hiding(prefix: Location, *, deliberate: bool) -> None:
    """Refuse a bundle under the name of a file or folder, whose readers would see no change.

    An empty file only reserves its name. A folder without checkpoints may lie beside a bundle
    that is `deliberate`, or that is there already.
    """
    if not (found := prefix.find()):
        return
    if not found.is_dir:
        # TensorFlow's users often call a prefix "checkpoint", beside the state file of that name.
        if found.size and prefix.name != STATE_FILE:
            raise FailedPreconditionError(
                f"the file {prefix} would keep its old content, as a bundle goes beside it, to "
                f"{index_file(prefix)}. Choose another name or delete the file; to replace it, "
                "give a format of one file with format= (--format)"
            )
        return
    is_occupied = classify(prefix).leads_to_checkpoint()
    if is_occupied or not (deliberate or is_prefix(prefix)):
        or_beside = "" if is_occupied else ", or pass format='bundle' (--format bundle)"
        raise FailedPreconditionError(
            f"{prefix} is a folder, which would stay as it is, as a bundle goes beside it; "
            f"add a name, such as {prefix / 'model.ckpt'}{or_beside}"
        )


def refuse_hiding_shards(prefix: Location) -> None:
    if is_file(listing := prefix.with_ending(LIST_ENDING)):
        raise FailedPreconditionError(
            f"{listing} and its shards would keep their old content, as a bundle goes beside them; "
            "choose another name, or replace them with format='safetensors' (--format safetensors)"
        )


def refuse_breaking_saved_model(prefix: Location, source: Source) -> None:
    """A SavedModel's graph asks for each variable by key, dtype and shape."""
    if prefix.name != "variables" or (graph := graph_beside(canonical(prefix))) is None:
        return
    old: Mapping[str, TensorInfo] = {}
    with (
        suppress(PathNotFoundError, DataLossError),  # lost variables may be replaced
        closing(open_source(prefix, verify=False)) as stored,
    ):
        old = stored.infos()
    advice = f"write the result elsewhere, or first move {graph.name} away"
    refuse_misfits(graph, old, source.infos(), advice)


def refuse_breaking_shard_list(shard: Location, source: Source) -> None:
    """One shard of several may be replaced only by the tensors that their list expects in it."""
    whole = _SHARD_NUMBER.sub("", shard.name)
    if whole == shard.name or not is_file(listing := shard.parent / (whole + LIST_ENDING)):
        return
    with suppress(DataLossError), closing(VersionedFile(listing)) as file:
        listed = read_weight_map(file).get(shard.name)
        if listed and (differing := set(listed).symmetric_difference(tensor_keys(source))):
            raise InvalidArgumentError(
                f"{shard} would no longer fit the list {listing.name}, in "
                f"{some(sorted(differing))}; edit {shard.parent / whole} as a whole"
            )
