"""Saving a source as a bundle: in full, or on top of a base."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from itertools import accumulate, chain, pairwise

from ckpt.core.collector import collector_paused
from ckpt.core.limits import MAX_TIED_KEYS
from ckpt.core.source import CHUNK_BYTES, Infos, Source, TensorInfo, batches, stream
from ckpt.formats.bundle.incremental.base import Base, open_base
from ckpt.formats.bundle.incremental.compaction import choose_shards, must_purge
from ckpt.formats.bundle.incremental.inheritance import Inheritance, NotShared, boxes_of, remainder
from ckpt.formats.bundle.incremental.recheck import are_sound
from ckpt.formats.bundle.incremental.unchanged import Unchanged, find_unchanged
from ckpt.formats.bundle.shard_writer import Packer, planned_sizes
from ckpt.formats.bundle.side_by_side import dealt
from ckpt.formats.bundle.slice_writer import slice_infos
from ckpt.formats.bundle.sums import Summing
from ckpt.formats.bundle.writer import BundleWriter, stored_form
from ckpt.fs.location import Location
from ckpt.storage.block_sums import SummedCopier
from ckpt.storage.commit.base import can_rename
from ckpt.storage.options import SaveOptions
from ckpt.threads import Crew, cores

#: An incremental save cuts a tensor of over twice this size, so that a local change costs a slice.
_SLICE_BYTES = 4 << 20
_MOST_SLICES = 1 << 14
_LEAST_BATCH_BYTES = 4 << 20


def write_bundle(source: Source, target: Location, options: SaveOptions) -> None:
    infos, ties = source.infos(), tied_keys(source)
    keys = [key for key in source.order() if key not in ties] if ties else source.order()
    if (wanted := options.incremental) is None:
        return _write(source, [keys], infos, ties, target, options)
    with open_base(wanted, target.parent) as base:
        forms = {key: incremental_form(infos[key], infos[key].nbytes, options) for key in keys}
        found = find_unchanged(source, forms, {}, base, Summing.of(options)) if base else []
        changed = remainder(forms, {}, boxes_of(found)) if wanted.trusted else forms
        wanted.on_compared(forms.keys() - changed.keys())
        if base:
            with suppress(NotShared):
                return _write_changes(source, forms, ties, target, options, base, found)
    return _write(source, [keys], forms, ties, target, options)


def tied_keys(source: Source) -> dict[str, str]:
    """The ties that a bundle stores: of tensors that are sliced alike, up to a reader's limit."""
    infos, kept, counts = source.infos(), {}, Counter[str]()
    for key, first in source.ties().items():
        if infos[key] == infos[first] and counts[first] + 1 < MAX_TIED_KEYS:
            kept[key] = first
            counts[first] += 1
    return kept


def incremental_form(info: TensorInfo, full_bytes: int, options: SaveOptions) -> TensorInfo:
    """The slices to store of a tensor, or of one process's part of a tensor of `full_bytes`."""
    limit = options.max_shard_size
    if options.incremental and options.incremental.slicing and info.nbytes > 2 * _SLICE_BYTES:
        size = max(_SLICE_BYTES, full_bytes // _MOST_SLICES)
        limit = min(size, limit or size)
    return stored_form(info, limit)


def _write_changes(
    source: Source,
    forms: Mapping[str, TensorInfo],
    ties: Mapping[str, str],
    target: Location,
    options: SaveOptions,
    base: Base,
    found: list[Unchanged],
) -> None:
    purging, limit = must_purge(base, source.infos()), options.max_shard_size
    _, sizes = _plan([list(forms)], forms, limit)
    shards = choose_shards(found, base, purging, sum(sizes), len(sizes), limit)
    is_sound = are_sound(chain.from_iterable(shards.values()), base)
    inheritance = Inheritance(base, shards if is_sound else {})
    left = remainder(forms, {}, inheritance.boxes())
    # What has not changed gets shards of its own, so that the next purge can keep them.
    changed = remainder(left, {}, boxes_of(found)) if purging else left
    groups = [[key for key in left if key not in changed], list(changed)]
    _write(source, groups, left, ties, target, options, inheritance)


def _plan(
    groups: list[list[str]], forms: Infos, max_shard_size: int | None
) -> tuple[list[list[str]], list[int]]:
    """The groups, with the large ones dealt out if no size is asked for, and each shard's size."""
    packer, runs = Packer(max_shard_size), []
    for keys in filter(None, groups):
        infos = map(forms.__getitem__, keys)
        if max_shard_size is None:
            sizes = planned_sizes(infos)
            for first, stop in pairwise(accumulate(dealt(sizes), initial=0)):
                runs.append(keys[first:stop])
                packer.place(sum(sizes[first:stop]))
                packer.end_group()
            continue
        for info in infos:
            form = stored_form(info, max_shard_size)
            for size in planned_sizes(slice_infos(form) or [form]):
                packer.place(size)
        runs.append(keys)
        packer.end_group()
    return runs, packer.sizes


def _write(
    source: Source,
    groups: list[list[str]],
    forms: Infos,
    ties: Mapping[str, str],
    target: Location,
    options: SaveOptions,
    inheritance: Inheritance | None = None,
) -> None:
    """No two `groups` of keys share a shard."""
    runs, sizes = _plan(groups, forms, options.max_shard_size)
    private, crew = source.is_private(), Crew()
    with collector_paused():
        structure = source.about.tree.to_json()

    def fill(writer: BundleWriter, keys: list[str], max_bytes: int) -> None:
        for batch in crew.taking(batches(forms, keys, max_bytes)):
            if len(batch) > 1:
                writer.add_many(batch, list(map(forms.__getitem__, batch)), source.borrow(batch))
                continue
            for key, _, chunks in stream(source, batch, max_bytes):
                writer.add(key, forms[key], crew.taking(chunks))
        writer.end_shard()

    with BundleWriter(
        target,
        overwrite=options.overwrite,
        durable=options.durable,
        tidy=options.tidy,
        max_shard_size=options.max_shard_size,
        planned=[] if inheritance and not runs else sizes,
        summing=Summing.of(options),
        inheritance=inheritance,
        metadata=source.about.metadata,
        structure=structure,
        copier=SummedCopier(private),
    ) as writer:
        # An upload already sends its parts at once, and each more would hold as many in memory.
        is_disk = can_rename(target) and target.fs.capabilities.thread_safe
        if is_disk and len(sizes) == len(runs) > sum(map(bool, groups)):
            copiers = [SummedCopier(private, crew.has_spare_core) for _ in runs]
            writers = writer.split(sizes, copiers)
            share = max(CHUNK_BYTES // min(len(runs), cores()), _LEAST_BATCH_BYTES)
            largest_first = sorted(range(len(runs)), key=sizes.__getitem__, reverse=True)
            crew.run([partial(fill, writers[at], runs[at], share) for at in largest_first], cores())
            for each in writers:
                each.commit()
        else:
            for keys in runs:
                fill(writer, keys, CHUNK_BYTES)
        writer.tie(ties)
