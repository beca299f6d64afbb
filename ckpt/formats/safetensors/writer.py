"""Writing safetensors, as one file or as shards."""

from __future__ import annotations

import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

from ckpt.core.dtypes import bytes_of
from ckpt.core.keys import OBJECT_GRAPH_KEY
from ckpt.core.source import (
    CHUNK_BYTES,
    OF_PYTORCH,
    Chunk,
    Source,
    batches,
    has_object_graph,
    stream,
)
from ckpt.edits.metered import Metered
from ckpt.edits.scratch import scratch_file
from ckpt.errors import AbortedError, InvalidArgumentError
from ckpt.formats.common.notes import (
    BLANK_CRC,
    Notes,
    noted_values,
    stand_ins,
    tensor_keys,
    text_settings,
)
from ckpt.formats.common.packed_bits import NARROW, pack
from ckpt.formats.common.probe import LIST_ENDING
from ckpt.formats.common.shard_sets import encode_shard_list
from ckpt.formats.origins import origins_of
from ckpt.formats.safetensors.commit import SafetensorsLayout
from ckpt.formats.safetensors.header import (
    METADATA,
    NOTES,
    code_of,
    encode_header,
    ends_inside_a_byte,
    following,
    stored_size,
    with_crcs,
)
from ckpt.fs.backends.local import LOCAL
from ckpt.fs.location import Location, NewFile
from ckpt.storage.block_sums import BLOCK_BYTES, BlockSummer, Sink, copier_for
from ckpt.storage.commit.begin import commit_single
from ckpt.storage.commit.numbered_shards import commit_shards
from ckpt.storage.options import SaveOptions

_MAX_GRAPH_BYTES = 32 << 20  # it shares the header, whose size is limited
_TINY_BYTES = 16 << 10  # copying an array this small is quicker than making a view of it


class _File(NamedTuple):
    """One file, ready to be written."""

    names: list[str]
    data_size: int
    file_size: int
    header: bytes
    #: Takes the header, and gives it back as it was written.
    write: Callable[[bytes, NewFile], bytes]


def unsupported(source: Source) -> dict[str, str]:
    ragged = {
        key: f"the format packs {info.dtype}, and its {info.size} values end inside a byte"
        for key, info in source.infos().items()
        if ends_inside_a_byte(info)
    }
    texts = set(text_settings(source))
    return ragged | {
        key: f"the format has no dtype {info.dtype}"
        for key, info in source.infos().items()
        if code_of(info.dtype) is None
        and key not in texts
        and not (
            key == OBJECT_GRAPH_KEY and has_object_graph(source) and info.nbytes <= _MAX_GRAPH_BYTES
        )
    }


def write_safetensors(source: Source, target: Location, options: SaveOptions) -> None:
    """Shards are written if the tensors need several, or if the target names their list."""
    wants_list = target.name.lower().endswith(LIST_ENDING)
    if wants_list:
        target = target.parent / target.name[: -len(LIST_ENDING)]
    keys = tensor_keys(source)
    if wants_list and not keys:
        raise InvalidArgumentError(f"there are no tensors to shard; write {target} instead")
    names = stand_ins(keys, _is_name)
    groups = list(batches(source.infos(), keys, options.max_shard_size or sys.maxsize))
    later = Notes(block_bytes=0 if options.block_checksums is False else BLOCK_BYTES)
    first = replace(noted_values(source), block_bytes=later.block_bytes)
    # Without checksums, no reader could tell whether a tie still holds.
    prepare = partial(_prepare, source, names, source.ties() if later.block_bytes else {})
    layout = SafetensorsLayout(target)
    if len(groups) <= 1 and not wants_list:
        single = prepare(keys, first)
        with commit_single(layout, options, single.file_size) as file:
            single.write(single.header, file)
        return
    shards = []
    for number, group in enumerate(groups, 1):
        notes = replace(first if number == 1 else later, shard_of=target.name)
        if notes.block_bytes:
            notes.shard, notes.follows = (number, len(groups)), BLANK_CRC * (number > 1)
        shards.append(prepare(group, notes))
    written = b""

    def write(shard: _File, file: NewFile) -> None:
        nonlocal written
        written = shard.write(following(shard.header, written), file)

    writes = [(shard.file_size, partial(write, shard)) for shard in shards]
    commit_shards(layout, writes, partial(_shard_list, shards), options)


def _shard_list(shards: list[_File], file_names: list[str]) -> bytes:
    named = zip(shards, file_names, strict=True)
    files = {name: file_name for shard, file_name in named for name in shard.names}
    return encode_shard_list(files, sum(shard.data_size for shard in shards))


def _is_from_pytorch(source: Source) -> bool:
    return source.about.format in OF_PYTORCH or source.about.tree.is_state_dict()


def _is_name(key: str) -> bool:
    return key != METADATA and key.encode(errors="ignore").decode() == key


def _prepare(
    source: Source, names: Mapping[str, str], ties: Mapping[str, str], keys: list[str], notes: Notes
) -> _File:
    infos = source.infos()
    # Padding is not allowed, so tensors that would misalign the next go last, the widest first.
    widest = max((infos[key].dtype.itemsize for key in keys), default=1)
    ragged = [key for key in keys if stored_size(infos[key]) % widest]
    keys = [key for key in keys if not stored_size(infos[key]) % widest]
    keys += sorted(ragged, key=lambda key: -infos[key].dtype.itemsize)

    metadata = dict(source.about.metadata)
    if _is_from_pytorch(source):
        metadata.setdefault("format", "pt")  # some loaders refuse metadata that lacks it
    notes = replace(
        notes,
        metadata={NOTES: metadata.pop(NOTES)} if NOTES in metadata else {},
        keys={names[key]: key for key in keys if key in names},
        dtypes={key: str(infos[key].dtype) for key in keys if infos[key].dtype.kind == "quantized"},
        ties={key: ties[key] for key in keys if key in ties},
    )
    tensors = {names.get(key, key): infos[key] for key in keys}
    header = encode_header(tensors, metadata, notes)
    write = partial(_write_summed if notes.block_bytes else _write_plain, source, keys)
    data_size = sum(map(stored_size, tensors.values()))
    return _File(list(tensors), data_size, len(header) + data_size, header, write)


def _write_plain(source: Source, keys: list[str], header: bytes, file: NewFile) -> bytes:
    file.write(header)
    for chunks in _as_stored(source, keys):
        for _, array in chunks:
            file.write(array.tobytes() if array.nbytes < _TINY_BYTES else bytes_of(array))
    return header


def _write_summed(source: Source, keys: list[str], header: bytes, file: NewFile) -> bytes:
    """The checksums are known last, and the header that holds them comes first."""
    if file.seekable:
        file.write(header)
        header = with_crcs(header, [*chain(*_copy_data(source, keys, file.write))])
        file.write_at(0, header)
    elif _is_worth_a_spool(source, keys):
        with scratch_file(source, "checksumming", file.location.name) as spool:
            header = with_crcs(header, [*chain(*_copy_data(source, keys, spool.write))])
            file.write(header)
            spool.seek(0)
            shutil.copyfileobj(spool, file, CHUNK_BYTES)
    else:
        unmetered = source.inner if isinstance(source, Metered) else source
        foreseen = list(map(_crcs_of, _as_stored(unmetered, keys)))
        file.write(header := with_crcs(header, [*chain(*foreseen)]))
        written = _copy_data(source, keys, file.write)
        for key, first, second in zip(keys, foreseen, written, strict=True):
            if first != second:
                raise AbortedError(
                    f"{file.location} was not saved: {key!r} changed between its checksums and "
                    "its writing; leave it alone during the save, or use save_async"
                )
    return header


def _is_worth_a_spool(source: Source, keys: list[str]) -> bool:
    """Whether a second pass would compute or download the values again, and a copy has room."""
    is_computed = any(source.home(key)[0].inputs for key in keys)
    if is_computed or any(origin.location.fs is not LOCAL for origin in origins_of(source)):
        size = sum(source.infos()[key].nbytes for key in keys)
        with suppress(OSError):
            return 2 * size < shutil.disk_usage(tempfile.gettempdir()).free
    return False


def _copy_data(source: Source, keys: list[str], write: Sink) -> Iterator[list[int]]:
    """Write each tensor, and give the checksums of the very bytes that were written."""
    copier = copier_for(source)
    for chunks in _as_stored(source, keys):
        summer = BlockSummer()
        for _, array in chunks:
            copier.copy(array, summer.update, write)
        yield summer.crcs


def _crcs_of(chunks: Iterable[Chunk]) -> list[int]:
    summer = BlockSummer()
    for _, array in chunks:
        summer.update(bytes_of(array))
    return summer.crcs


def _as_stored(source: Source, keys: list[str]) -> Iterator[Iterable[Chunk]]:
    """Each tensor's chunks, with the narrow types packed."""
    for _, info, chunks in stream(source, keys):
        if bits := NARROW.get(info.dtype.name):
            chunks = (((), packed) for packed in pack((array for _, array in chunks), bits))
        yield chunks
