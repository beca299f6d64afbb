"""Opening a folder of `torch.distributed.checkpoint`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ckpt.core.collector import collector_paused
from ckpt.core.limits import MAX_HEADER_BYTES
from ckpt.core.source import Source, SourceInfo
from ckpt.core.tree.containers import map_leaves
from ckpt.errors import DataLossError, Error, UnimplementedError
from ckpt.formats.dcp.chunks import ChunkedTensors
from ckpt.formats.dcp.metadata import ZSTD, Entry, read_metadata
from ckpt.formats.dcp.pieces import archive_in, decompressed
from ckpt.formats.torch.source import leaves_of, source_of
from ckpt.formats.torch.storages import StoredTensor, unreadable
from ckpt.formats.torch.unpickle import Unsupported
from ckpt.formats.torch.values import Parts
from ckpt.storage.options import ReadOptions
from ckpt.storage.ranges import Read, examine_heads, reader_in, reader_within
from ckpt.storage.versioned_files import FileSet, VersionedFile

#: For a value that is no tensor: the bytes fetched at once, and the most for its zip's directory.
_VALUE_BYTES = 1 << 20
#: How many positions of all lists together may be empty.
_MOST_GAPS = 1 << 16


class _Chunked:
    """Stands in the nesting for a tensor."""

    __slots__ = ("entry",)

    def __init__(self, entry: Entry) -> None:
        self.entry = entry


@collector_paused()
def open_dcp(manifest: VersionedFile, options: ReadOptions) -> Source:
    name, metadata = str(manifest.location.parent), read_metadata(manifest)
    files, entries = FileSet(manifest, metadata.files), metadata.entries.values()
    values = _read_values(files, [entry for entry in entries if entry.is_value], options.verify)
    faults = [value for value in values.values() if isinstance(value, Error)]
    if faults and not options.salvage:
        raise faults[0]
    placed = [
        (entry.route, values.get(entry) if entry.is_value else _Chunked(entry))
        for entry in entries
        if not isinstance(values.get(entry), Error)
    ]
    leaves, tree = leaves_of(_nested(placed, name), name)
    about = SourceInfo(name, "dcp", tree=tree, faults=faults)
    chunked = {key: leaf.entry for key, leaf in leaves.items() if type(leaf) is _Chunked}
    tensors = ChunkedTensors(about, files, chunked, options.verify)
    tensors.about = about = replace(about, checksummed=options.verify and tensors.has_crcs())
    if len(chunked) == len(leaves):
        return tensors
    return source_of(about, files, leaves, options.verify, beside=tensors)


def _read_values(files: FileSet, entries: list[Entry], verify: bool) -> dict[Entry, Any]:
    """Values that are not tensors are read on opening, since they may hold further keys."""
    entries = sorted(entries, key=lambda entry: entry.piece)

    def value_of(number: int, read: Read) -> Any:
        piece = entries[number].piece
        within = reader_within(read, piece.offset, piece.length)
        try:
            if piece.transforms not in ((), (ZSTD,)):
                raise Unsupported(f"it needs the extensions {piece.transforms}"[:200])
            within(max(0, piece.length - 1), 1)  # before trusting its length
            if not piece.transforms:
                value = archive_in(within, piece.length, verify, _VALUE_BYTES, *piece[:2])
                return _as_listed(value, entries[number])
            data = decompressed(within(0, piece.length), MAX_HEADER_BYTES)
            return map_leaves(archive_in(reader_in(data), len(data), verify, len(data)), _if_plain)
        except Error:
            raise
        except Unsupported as cause:
            return unreadable(str(cause))
        except ValueError as cause:
            key, (file,) = "/".join(map(str, entries[number].route)), files.parts(piece.file)
            problem = f"damaged or cut short: {cause}" if file.exists() else "missing"
            return DataLossError(
                f"cannot read {key!r}: {file} is {problem}; copy it again, or keep the rest with "
                "`ckpt convert --salvage`"
            )

    pieces = [entry.piece for entry in entries]
    if len({piece[:2] for piece in pieces}) < len(pieces):
        raise DataLossError(f"{files.location} is damaged: it gives two values the same bytes")
    heads = [(*piece[:2], min(piece.length, _VALUE_BYTES)) for piece in pieces]
    values = examine_heads(files, heads, value_of)
    files.confirm()
    return dict(zip(entries, values, strict=True))


def _as_listed(value: Any, entry: Entry) -> Any:
    is_listed = type(value) is StoredTensor and value.info == entry.info
    if entry.info and not (is_listed or type(value) is Parts):
        raise ValueError(
            f"it does not hold the {entry.info.dtype} {entry.info.shape} that is listed"
        )
    return value


def _if_plain(leaf: Any) -> Any:
    if type(leaf) is not StoredTensor:
        return leaf
    why = "it lies within a compressed value that is no tensor"
    return unreadable(why, leaf.info.dtype.name, leaf.info.shape)


class _Level(dict[str | int, Any]):
    """A dict or a list that the routes pass through."""


def _nested(placed: Iterable[tuple[tuple[str | int, ...], Any]], name: str) -> Any:
    root, gaps = _Level(), 0
    for route, value in placed:
        level: Any = root
        for step in route[:-1]:
            level = level.setdefault(step, _Level()) if type(level) is _Level else None
        if type(level) is not _Level or route[-1] in level:
            raise UnimplementedError(f"{name} has two values at {'/'.join(map(str, route))!r}")
        level[route[-1]] = value

    def finished(level: Any) -> Any:
        nonlocal gaps
        if type(level) is not _Level:
            return level
        positions = [step for step in level if isinstance(step, int)]
        if len(positions) == len(level) > 0:
            gaps += max(positions) + 1 - len(positions)
            if gaps <= _MOST_GAPS:  # beyond that they are dicts, which give the same keys
                return [finished(level.get(at)) for at in range(max(positions) + 1)]
        return {step: finished(child) for step, child in level.items()}

    return finished(root)
