"""What an HDF5 file takes over from the HDF5 file that its tensors come from."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator, Mapping
from typing import TypeVar

from ckpt.core.keys import some
from ckpt.core.source import Source
from ckpt.edits.names.roles import roles_of
from ckpt.formats.hdf5 import keras2_layout
from ckpt.formats.hdf5.attributes import Skeleton
from ckpt.formats.hdf5.keras3_layout import has_keras3_layout
from ckpt.formats.hdf5.reader import Hdf5Source

_File = TypeVar("_File", bound=Hdf5Source)


def file_under(source: Source, kind: type[_File]) -> _File | None:
    """The first file of this kind whose tensors the source has, or replaces."""
    origins = (source.stored_as(key)[0] for key in source.infos())
    return next((each for each in origins if isinstance(each, kind)), None)


def inherited(source: Source, paths: Mapping[str, str]) -> tuple[Skeleton, list[str]]:
    """The groups and attributes for these new paths, and why Keras will not load the result."""
    if (file := file_under(source, Hdf5Source)) is None:
        return Skeleton(), keras2_layout.faults_without_lists(paths)
    origins = {key: source.stored_as(key) for key in paths}
    skeleton = file.skeleton()
    old_keys = {key: old for key, (origin, old) in origins.items() if origin is file}
    moves = {file.path_of(old): paths[key] for key, old in old_keys.items()}
    homes = skeleton.homes(moves)
    lost = keras2_layout.relist(skeleton, homes, moves)
    result = skeleton.moved(moves, homes)
    weights = set(keras2_layout.listed_weights(result))
    changes = {
        key: (file.infos()[old], source.infos()[key])
        for key, old in old_keys.items()
        if paths[key] in weights
    }
    return result, keras2_layout.faults(lost, changes)


def keras3_faults(source: Source, archive: Source | None = None) -> list[str]:
    """Why Keras 3 will not load these tensors into the model whose file they come from.

    Unless they go into its `archive`, they may be those of one layer, taken as a subtree.
    """
    file = archive or file_under(source, Hdf5Source)
    if file is None or not (archive or has_keras3_layout(file)):
        return []
    new = source.infos()
    origins = {key: source.stored_as(key) for key in new}
    model = next(_opened_as(source, file), file)
    parts, old = {model, *model.inputs}, model.infos()
    moves = {was: key for key, (origin, was) in origins.items() if origin in parts}
    scopes = {
        was.removesuffix(key) if was.endswith(f"/{key}") else "" for was, key in moves.items()
    }
    scope = "" if archive or len(scopes) > 1 else scopes.pop()
    kept = {was: key for was, key in moves.items() if was == scope + key}

    # An optimizer may go, but Keras takes all of its variables or none.
    groups, optimizer = set(map(posixpath.dirname, kept)), roles_of(model).optimizer
    gone = {key for key in optimizer if posixpath.dirname(key) not in groups}
    lost = [key for key in old if key.startswith(scope) and key not in kept and key not in gone]
    changes = {key: (old[was], new[key]) for was, key in kept.items()}
    faults = keras2_layout.faults(lost, changes, labelled={"bfloat16"})
    added = (key for key in new if scope + key not in kept)
    if strays := [key for key in added if archive or posixpath.dirname(scope + key) in groups]:
        faults.append(f"it has no place for {some(strays, 3)}")
    return faults


def _opened_as(source: Source, file: Source) -> Iterator[Source]:
    """The stored checkpoint under the views that is this file, or has it as a shard."""
    if source.origin is None:
        for each in source.inputs:
            yield from _opened_as(each, file)
    elif file in (source, *source.inputs):
        yield source
