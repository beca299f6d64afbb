"""Reading safetensors: one file, or the shards that a JSON file lists."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain, compress

import numpy as np

from ckpt.caching import cached_property
from ckpt.core.keys import some
from ckpt.core.source import Source, SourceInfo
from ckpt.core.tree.value import Tree
from ckpt.errors import DataLossError, Error
from ckpt.formats.common.notes import believed_ties, with_noted_values
from ckpt.formats.common.packed_bits import NARROW, packed_extent
from ckpt.formats.common.shard_sets import examine_shards, homes_of, listed_shards
from ckpt.formats.safetensors.header import Header, read_header
from ckpt.formats.safetensors.rank_shards import refuse_shard
from ckpt.fs.location import Location
from ckpt.storage.block_sums import unpack_crcs
from ckpt.storage.options import ReadOptions
from ckpt.storage.reading.checksums import CRC32C, Checksum
from ckpt.storage.reading.diagnose import ADVICE
from ckpt.storage.reading.extent_reader import ExtentSource
from ckpt.storage.reading.extents import Columns, Extent
from ckpt.storage.versioned_files import FileSet, VersionedFile

_MATCHES_NOTHING = Checksum(CRC32C, (-1,))
#: For the checksums of ckpt 0.2, which are not bound to the header that it wrote.
_UNBOUND_HINT = (
    ". Another tool may have changed the tensor and copied ckpt's checksums along with the "
    "metadata: if so, read it with verify=False"
)


def open_safetensors(file: VersionedFile, options: ReadOptions) -> Source:
    refuse_shard(header := read_header(file, options.verify), file.location)
    return _assemble(FileSet(file), [header], [], options)


def open_safetensors_shards(listing: VersionedFile, options: ReadOptions) -> Source:
    listed = listed_shards(listing)

    files, headers, faults = examine_shards(
        listing, listed, lambda shard: read_header(shard, options.verify), options
    )
    places = [files.parts(number)[0] for number in range(len(headers))]
    held = dict(zip(places, headers, strict=True))
    keys = dict(listed)
    for place, header in held.items():
        keys[place] = [header.notes.keys.get(name, name) for name in listed[place]]
        if absent := set(keys[place]).difference(header.keys):
            faults.append(
                DataLossError(
                    f"{place} lacks {some(sorted(absent))}, which the list of "
                    "shards puts in it; the files may come from different saves"
                )
            )
    if misfit := _two_saves(places, headers) or (not faults and _unlisted(headers)):
        faults.append(
            DataLossError(
                f"{listing.location}: {misfit}; copy the list and all its shards again, or read "
                "them as they are with verify=False"
            )
        )
    if faults and not options.salvage:
        raise faults[0]
    tensors = {place: header.keys for place, header in held.items()}
    homes, misfits = homes_of(listing.location, keys, tensors, options)
    kept = [_part(each, [homes[key] == at for key in each.keys]) for at, each in held.items()]
    return _assemble(files, kept, faults + misfits, options)


def _two_saves(places: Sequence[Location], headers: Sequence[Header]) -> str | None:
    """A shard that another tool has rewritten has no seal, and so fits any other."""
    seals = defaultdict(set)
    for header in headers:
        if header.seal and header.notes.shard:
            seals[header.notes.shard[0]].add(header.seal)
    for place, header in zip(places, headers, strict=True):
        before = header.seal and header.notes.shard and seals.get(header.notes.shard[0] - 1)
        if before and header.notes.follows not in before:
            return f"{place.name} and the shard before it come from different saves"
    return None


def _unlisted(headers: Sequence[Header]) -> str | None:
    """What the list has lost, if all its shards are as ckpt wrote them."""
    counts = [header.notes.shard[1] for header in headers if header.seal and header.notes.shard]
    if len(headers) == len(counts) < max(counts, default=0):
        return f"it names only {len(counts)} of the {max(counts)} shards that were saved"
    return None


def _part(header: Header, chosen: Sequence[bool]) -> Header:
    kept = np.array(chosen, bool)
    keys, infos = list(compress(header.keys, kept)), list(compress(header.infos, kept))
    crcs = header.crcs and list(compress(header.crcs, kept))
    return header._replace(keys=keys, infos=infos, places=header.places[kept], crcs=crcs)


def _assemble(
    files: FileSet, headers: list[Header], faults: list[Error], options: ReadOptions
) -> Source:
    for number, header in enumerate(headers):
        if header.trailing:
            fault = DataLossError(
                f"{files.parts(number)[0]} has {header.trailing} bytes after its last tensor, "
                f"which the format does not allow{ADVICE}"
            )
            fault._loses_nothing = True
            if not options.salvage:
                raise fault
            faults.append(fault)
    notes = [header.notes for header in headers]
    metadata = {name: text for kept in notes for name, text in kept.metadata.items()}
    tree = Tree.from_json(next((kept.structure for kept in notes if kept.structure), None))
    checked = bool(headers) and all(map(_is_checksummed, headers))
    about = SourceInfo(str(files.location), "safetensors", metadata, tree, checked, faults)
    kind = _Checksummed if any(header.crcs for header in headers) else _Safetensors
    return with_noted_values(kind(about, files, headers), notes)


def _is_checksummed(header: Header) -> bool:
    return header.crcs is not None and all(compress(header.crcs, header.places[:, 1].tolist()))


class _Safetensors(ExtentSource):
    """Keeps the extents in columns, as the headers have them."""

    def __init__(self, about: SourceInfo, files: FileSet, headers: Sequence[Header]) -> None:
        self._keys = list(chain.from_iterable(header.keys for header in headers))
        infos = list(chain.from_iterable(header.infos for header in headers))
        super().__init__(about, files, dict(zip(self._keys, infos, strict=True)))
        self._rows = np.zeros((len(infos), 4), np.int64)
        self._rows[:, 0] = np.repeat(range(len(headers)), [len(each.keys) for each in headers])
        self._rows[:, 1:3] = np.concatenate([self._rows[:0, 1:3], *(h.places for h in headers)])
        self._not_plain = np.array(
            [bool(info.unreadable) or info.dtype.name in NARROW for info in infos], bool
        )

    def extents(self, key: str) -> Sequence[Extent]:
        file, offset, size, _ = self._rows[self._row_of[key]].tolist()
        return [packed_extent(self._infos[key].dtype, file, offset, size)]

    def columns(self, keys: Sequence[str]) -> Columns:
        every = keys == self._keys
        picked = np.arange(len(keys)) if every else [self._row_of[key] for key in keys]
        rows = self._rows[picked]
        rows[self._not_plain[picked], 2] = -1
        return Columns(rows)

    @cached_property
    def _row_of(self) -> dict[str, int]:
        return dict(zip(self._keys, range(len(self._keys)), strict=True))


class _Checksummed(_Safetensors):
    """A checkpoint whose notes hold block checksums."""

    def __init__(self, about: SourceInfo, files: FileSet, headers: Sequence[Header]) -> None:
        if any(header.notes.checksums for header in headers):
            self.mismatch_hint = _UNBOUND_HINT
        super().__init__(about, files, headers)
        self._block_bytes = [header.notes.block_bytes for header in headers]
        self._crcs = list(chain.from_iterable(h.crcs or [b""] * len(h.keys) for h in headers))
        self._rows[:, 3] = [int.from_bytes(each[:4], "little") for each in self._crcs]
        self._not_plain |= np.array([len(each) != 4 for each in self._crcs], bool)
        noted = {key: to for each in headers if each.seal for key, to in each.notes.ties.items()}
        self._ties = believed_ties(self, noted, lambda key: self._crcs[self._row_of[key]])

    def ties(self) -> Mapping[str, str]:
        return self._ties

    def extents(self, key: str) -> Sequence[Extent]:
        file, offset, size, _ = self._rows[row := self._row_of[key]].tolist()
        checksum = None
        if crcs := unpack_crcs(self._crcs[row]):
            fits = len(crcs) == -(-size // self._block_bytes[file])
            checksum = Checksum(CRC32C, crcs, self._block_bytes[file]) if fits else _MATCHES_NOTHING
        return [packed_extent(self._infos[key].dtype, file, offset, size, checksum)]

    def columns(self, keys: Sequence[str]) -> Columns:
        return super().columns(keys)._replace(algorithm=CRC32C)
