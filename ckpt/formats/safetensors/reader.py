"""Reading safetensors: one file, or the shards that a JSON file lists."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple

from ckpt.core.keys import some
from ckpt.core.source import Source, TensorInfo
from ckpt.errors import DataLossError, Error, PathNotFoundError
from ckpt.formats.notes import WithObjectGraph
from ckpt.formats.safetensors.header import Header, read_header, read_shard_list
from ckpt.fs.location import Location
from ckpt.storage.extent_reader import RawSource
from ckpt.storage.read_plan import Job, Piece
from ckpt.storage.snapshot import Snapshot, confirm, each
from ckpt.storage.versioned_files import FilePool, confirm_unchanged


class _Shard(NamedTuple):
    location: Location
    version: str
    header: Header


def open_safetensors(location: Location, *, verify: bool = True, salvage: bool = False) -> Source:
    snapshot = Snapshot(location)
    shard = _Shard(location, snapshot.version, read_header(snapshot))
    return _assemble(snapshot, [shard], [*shard.header.unreadable.values()], salvage)


def open_safetensors_shards(
    location: Location, *, verify: bool = True, salvage: bool = False
) -> Source:
    snapshot = Snapshot(location)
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
    with closing(Snapshot(location)) as snapshot:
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


def _assemble(anchor: Snapshot, shards: list[_Shard], faults: list[Error], salvage: bool) -> Source:
    if faults and not salvage:
        anchor.close()
        raise faults[0]
    source = _Safetensors(anchor, shards)
    source.faults = faults
    notes = [shard.header.notes for shard in shards]
    source.metadata = {name: text for kept in notes for name, text in kept.metadata.items()}
    source.structure = next((kept.structure for kept in notes if kept.structure), None)
    graph = next((kept.object_graph for kept in notes if kept.object_graph is not None), None)
    return source if graph is None else WithObjectGraph(source, graph)


class _Safetensors(RawSource):
    format = "safetensors"

    def __init__(self, anchor: Snapshot, shards: list[_Shard]) -> None:
        super().__init__(FilePool(anchor.file, anchor.version, lambda n: shards[n].location))
        self.name = str(anchor.location)
        self._versions = [shard.version for shard in shards]
        self._infos: dict[str, TensorInfo] = {}
        self._pieces: dict[str, Piece] = {}
        for number, shard in enumerate(shards):
            for key, (info, offset) in shard.header.tensors.items():
                self._infos[key], self._pieces[key] = info, Piece(number, offset, info.nbytes, None)

    def infos(self) -> Mapping[str, TensorInfo]:
        return self._infos

    def pieces(self, key: str) -> Sequence[Piece]:
        return (self._pieces[key],)

    def fetch(self, jobs: Sequence[Job], *args: Any, **options: Any) -> None:
        """Other tools overwrite shards, and even open files; no checksum would show that."""
        try:
            super().fetch(jobs, *args, **options)
        except DataLossError:
            self._confirm(jobs)
            raise
        self._confirm(jobs)

    def _confirm(self, jobs: Sequence[Job]) -> None:
        for number in {job.piece.file for job in jobs}:
            if self.files.pinned or self.files.locate(number) != self.files.anchor:
                with suppress(PathNotFoundError):
                    lease = self.files.lease(number)
                    confirm(lease.file, self._versions[number])
