"""The safetensors files that DCP's `HuggingFaceStorageWriter` writes on each rank.

A header says where each piece starts. Nothing states the whole shapes or the count of ranks, so
only a model's config can show that the last ranks are missing.
"""

from __future__ import annotations

import operator
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ckpt.core.geometry import Box, whole
from ckpt.core.source import Source, SourceInfo, TensorInfo, shape_fault
from ckpt.core.tiling import cover_fault
from ckpt.errors import DataLossError, FailedPreconditionError
from ckpt.formats.common.json_files import read_json
from ckpt.formats.common.packed_bits import packed_extent
from ckpt.formats.common.probe import is_file
from ckpt.formats.common.rank_names import SHARD
from ckpt.formats.common.shard_sets import examine_shards
from ckpt.formats.safetensors.header import Header, read_header
from ckpt.formats.safetensors.rank_shards import SHARDING, starts_in
from ckpt.fs.location import Location
from ckpt.storage.options import ReadOptions
from ckpt.storage.reading.extent_reader import ExtentSource
from ckpt.storage.reading.extents import Extent
from ckpt.storage.versioned_files import VersionedFile

#: How the names of the tensors that have a row for each token end.
_EMBEDDINGS = ("embed_tokens.weight", "word_embeddings.weight", "wte.weight", "lm_head.weight")


def join_shards(
    name: str, manifest: VersionedFile, shards: Sequence[Location], options: ReadOptions
) -> Source:
    def read(shard: VersionedFile) -> tuple[Header, Mapping[str, Sequence[int]]]:
        header = read_header(shard, options.verify)
        if SHARDING not in header.notes.metadata:
            raise FailedPreconditionError(
                f"{shard.location} does not say how it joins the other ranks' files; give the axes "
                "to `ckpt join`"
            )
        with shard.parsing("a rank's safetensors file"):
            return header, starts_in(header)

    files, found, _ = examine_shards(
        manifest, dict.fromkeys(shards, ()), read, replace(options, salvage=False)
    )
    pieces: dict[str, list[tuple[TensorInfo, Extent]]] = defaultdict(list)
    for number, (header, starts) in enumerate(found):
        for key, info, place in zip(header.keys, header.infos, header.places.tolist(), strict=True):
            box = Box(tuple(starts[key]), info.shape)
            pieces[key].append((info, packed_extent(info.dtype, number, *place)._replace(box=box)))
    infos = {key: _whole_of(name, key, own) for key, own in pieces.items()}
    _refuse_holes(name, shards, [header.keys for header, _ in found])
    _refuse_short(name, shards, infos)
    extents = {key: [one for info, one in own if info.size] for key, own in pieces.items()}
    return ExtentSource(SourceInfo(name, "ranks"), files, infos, extents)


def _whole_of(name: str, key: str, pieces: list[tuple[TensorInfo, Extent]]) -> TensorInfo:
    first = pieces[0][0]
    if len({(info.dtype, len(info.shape)) for info, _ in pieces}) > 1:
        raise DataLossError(f"{name} come from different saves: they disagree about {key!r}")
    boxes = [extent.box for info, extent in pieces if extent.box and info.size]
    ends = [tuple(map(operator.add, *box)) for box in boxes] or [first.shape]
    shape = tuple(map(max, zip(*ends, strict=True)))
    if fault := shape_fault(shape, first.dtype) or cover_fault(boxes, whole(shape)):
        raise _only_part(name, f"in {key!r}, {fault}")
    return TensorInfo(first.dtype, shape, unreadable=first.unreadable)


def _refuse_holes(name: str, shards: Sequence[Location], keys: Sequence[list[str]]) -> None:
    """A rank with nothing for a file writes none, but then others have all the pieces of it."""
    pieces = Counter(key for own in keys for key in own)
    ranks, most, count = set[int](), Counter[int](), 0
    for shard, own in zip(shards, keys, strict=True):
        if numbers := SHARD.fullmatch(shard.name):
            rank, place, count = map(int, numbers.groups())
            ranks.add(rank)
            most[place] = max(most[place], *map(pieces.__getitem__, own), 0)
    if len(ranks) < max(ranks, default=0):
        raise _only_part(name, f"they are of {len(ranks)} ranks, and the last is {max(ranks)}")
    if len(most) < count or (len(shards) < len(ranks) * count and len(set(most.values())) > 1):
        raise _only_part(name, f"they are {len(shards)} files, for {count} from each rank")


def _refuse_short(name: str, shards: Sequence[Location], infos: Mapping[str, TensorInfo]) -> None:
    config = shards[0].parent / "config.json"
    tokens = read_json(config).get("vocab_size") if is_file(config) else None
    rows = {key: sum(info.shape[:1]) for key, info in infos.items() if key.endswith(_EMBEDDINGS)}
    if type(tokens) is int and rows:
        if max(rows.values()) < tokens:
            cause = f"{max(rows, key=rows.__getitem__)!r} lacks some of the config's {tokens} rows"
            raise _only_part(name, cause)
    elif all(shard.name.startswith("shard-00001-") for shard in shards):
        raise _only_part(
            name,
            "they are one rank's. If the job had no other, take `shard-00001-` off their names",
        )


def _only_part(name: str, cause: str) -> DataLossError:
    return DataLossError(f"{name} are only a part of a checkpoint: {cause}")
