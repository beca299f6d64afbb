"""Reading safetensors: one file, or the shards that a JSON file lists."""

from __future__ import annotations

from contextlib import closing
from typing import NamedTuple

from ckpt.core.keys import some
from ckpt.core.source import Source, SourceInfo
from ckpt.core.tree import Tree
from ckpt.errors import DataLossError, Error, PathNotFoundError
from ckpt.formats.notes import with_noted_graph
from ckpt.formats.safetensors.header import Header, read_header, read_shard_list
from ckpt.fs.location import Location
from ckpt.storage.extent_reader import ExtentSource
from ckpt.storage.extents import Extent
from ckpt.storage.options import ReadOptions
from ckpt.storage.threads import each
from ckpt.storage.versioned_files import FileSet, VersionedFile, confirm_unchanged


class _Shard(NamedTuple):
    location: Location
    version: str
    header: Header


def open_safetensors(snapshot: VersionedFile, options: ReadOptions) -> Source:
    location, salvage = snapshot.location, options.salvage
    shard = _Shard(location, snapshot.version, read_header(snapshot))
    return _assemble(snapshot, [shard], [*shard.header.unreadable.values()], salvage)


def open_safetensors_shards(snapshot: VersionedFile, options: ReadOptions) -> Source:
    location, salvage = snapshot.location, options.salvage
    listed: dict[str, list[str]] = {}
    for name, file in read_shard_list(snapshot).items():
        listed.setdefault(file, []).append(name)

    def examine(file: str) -> tuple[_Shard | None, list[Error]]:
        try:
            return _listed_part(location.parent / file, listed[file])
        except PathNotFoundError:
            return None, [
                DataLossError(
                    f"{location.parent / file} is missing, with {some(listed[file])}; put it back "
                    f"beside {location.name}, or keep the rest with `ckpt convert --salvage`"
                )
            ]
        except DataLossError as fault:
            return None, [fault]

    results = each(examine, sorted(listed), location)
    confirm_unchanged(location, snapshot.version)  # or the shards may be another save's
    shards = [shard for shard, _ in results if shard]
    return _assemble(snapshot, shards, [f for _, faults in results for f in faults], salvage)


def _listed_part(location: Location, names: list[str]) -> tuple[_Shard, list[Error]]:
    """A shard, with just the tensors that the list looks for in it."""
    with closing(VersionedFile(location)) as snapshot:
        header = read_header(snapshot)
    keys = {header.notes.keys.get(name, name) for name in names}
    faults = [fault for key, fault in header.unreadable.items() if key in keys]
    if absent := keys - header.tensors.keys() - header.unreadable.keys():
        faults.append(
            DataLossError(
                f"{location} lacks {some(sorted(absent))}, which the list of shards puts in it; "
                "the files may come from different saves"
            )
        )
    tensors = {key: tensor for key, tensor in header.tensors.items() if key in keys}
    return _Shard(location, snapshot.version, header._replace(tensors=tensors)), faults


def _assemble(
    anchor: VersionedFile, shards: list[_Shard], faults: list[Error], salvage: bool
) -> Source:
    if faults and not salvage:
        anchor.close()
        raise faults[0]
    notes = [shard.header.notes for shard in shards]
    metadata = {name: text for kept in notes for name, text in kept.metadata.items()}
    tree = Tree.from_json(next((kept.structure for kept in notes if kept.structure), None))
    about = SourceInfo(str(anchor.location), "safetensors", metadata, tree, faults=faults)
    graph = next((kept.object_graph for kept in notes if kept.object_graph is not None), None)
    files = FileSet(anchor, [s.location for s in shards], [s.version for s in shards])
    infos, extents = {}, {}
    for number, shard in enumerate(shards):
        for key, (info, offset) in shard.header.tensors.items():
            infos[key], extents[key] = info, [Extent(number, offset, info.nbytes)]
    return with_noted_graph(ExtentSource(about, files, infos, extents), graph)
