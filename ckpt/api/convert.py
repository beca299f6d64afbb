"""`convert`."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from ckpt.api.base import editing, warn_of_dead_bytes
from ckpt.api.conversion_plan import ORPHANED, ConversionPlan, PlannedTensor, left_out
from ckpt.api.destination import Destination, is_in_place, refuse_if_emptied
from ckpt.api.like import check_like
from ckpt.api.load import Readable, opened
from ckpt.api.progress import Progress, reporting, total_bytes
from ckpt.api.verify import Fault, faults_in, listing_faults
from ckpt.core.keys import OBJECT_GRAPH_KEY, readable_name, some
from ckpt.core.metadata import checked_metadata
from ckpt.core.selection import Pattern, Patterns, listed, select
from ckpt.core.source import Source, has_object_graph
from ckpt.edits.cast import cast as with_cast
from ckpt.edits.partition import Partitioning, partitioned, unpartitioned, warn_of_unjoinable
from ckpt.edits.real_names import real_aliases
from ckpt.edits.rekey import rekeyed, with_moving_averages, without
from ckpt.edits.rename import Rename, Renaming
from ckpt.edits.rename_file import read_rename_map
from ckpt.edits.rules import Rules
from ckpt.edits.subtree import subtree_of
from ckpt.edits.surgery.overlay import with_overlay
from ckpt.edits.transpose import transposed
from ckpt.edits.view import View
from ckpt.errors import DataLossError, InvalidArgumentError
from ckpt.formats.driver import Feature
from ckpt.formats.locate import names_a_folder
from ckpt.formats.models.saved_model import is_variables, warn_of_constants
from ckpt.fs.resolve import PathLike, StorageOptions, options_for, resolve

_NO_GRAPH = (
    "the object graph is left out, as TensorFlow's needs keys that end in /.ATTRIBUTES/...: "
    "tf.train.load_checkpoint reads the result, but tf.train.Checkpoint.restore will not"
)


def convert(
    src: Readable,
    dst: PathLike,
    *,
    format: str | None = None,
    subtree: str | None = None,
    overlay: Readable | Sequence[Readable] | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
    strip_optimizer: bool = False,
    use_ema: bool = False,
    rename: Rename | None = None,
    rename_map: PathLike | None = None,
    strip_suffixes: bool = False,
    real_names: bool = False,
    cast: Any = None,
    allow_overflow: bool = False,
    transpose: Rules[Sequence[int]] | None = None,
    partition: Rules[Partitioning] | None = None,
    unpartition: bool = False,
    metadata: Mapping[str, str] | None = None,
    like: object = None,
    max_shard_size: int | str | None = None,
    block_checksums: bool | None = None,
    incremental: bool = False,
    skip_unsupported: bool = False,
    salvage: bool = False,
    dequantize: bool = False,
    constants: bool = False,
    overwrite: bool = False,
    durable: bool = True,
    dry_run: bool = False,
    on_plan: Callable[[ConversionPlan], object] | None = None,
    executor: Executor | None = None,
    progress: Progress = False,
    storage_options: StorageOptions = None,
    dst_storage_options: StorageOptions = None,
) -> str:
    """Write `src` to `dst` in any format, with edits, in bounded memory; return `dst`.

    `dst` appears whole or not at all, and with `overwrite` it may be `src`, which keeps its format.
    With a trailing slash it is a folder like the source's: a SavedModel, or Hugging Face's.
    `subtree` makes that part of the tree the top, and the other edits go by the names in it.
    `rename`, `cast`, `transpose` and `partition` take what the `Checkpoint` methods of those names
    take, and `rename_map` a JSON or CSV file. `metadata` is added to the source's own.
    `real_names` stores TF2 variables under the names that their program gave them.
    `overlay` is a checkpoint, or several, whose tensors first replace or join the source's.
    `like` is a checkpoint or a state whose names, shapes and dtypes the result must have.
    `salvage` leaves out what cannot be read, and warns.
    `dequantize` and `constants` are those of `open`.
    With `incremental`, a bundle shares the data files of `src`, and only what the edits change is
    written. The bytes of tensors that were dropped or replaced then stay in those files.
    `on_plan` is given the `ConversionPlan` before writing begins; with `dry_run` it never does.
    With `executor`, its workers read the tensors and write the shards of a bundle.
    """
    dst_options = options_for(dst, dst_storage_options, src, storage_options)
    added_metadata, exclude = checked_metadata(metadata), listed(exclude)
    opening = opened(
        src,
        salvage=salvage,
        dequantize=dequantize,
        constants=constants,
        storage_options=storage_options,
    )
    with (
        _both_ends(
            opening,
            dst,
            dst_options,
            format=format,
            overwrite=overwrite,
            durable=durable,
            max_shard_size=max_shard_size,
            block_checksums=block_checksums,
            strict=True,
            in_place=is_in_place(src, storage_options, dst, dst_options),
        ) as (stored, target),
        ExitStack() as overlays,
    ):
        if executor is not None:
            target.require(Feature.MANY_WRITERS)
            if incremental:
                raise InvalidArgumentError(
                    f"{target.location}: an incremental edit leaves workers little to write; "
                    "drop executor= (--scheduler) or incremental= (--incremental)"
                )
        if partition:
            target.require(Feature.SLICES)
        keeps_graph = target.format.can(Feature.OBJECT_GRAPH)
        target = editing(target, stored) if incremental else target
        source, averages = with_moving_averages(stored) if use_ema else (stored, {})
        source, stored_keys, outside = _top(source, subtree, exclude)
        overlaid = set()
        for path in _paths(overlay):
            options = options_for(path, None, src, storage_options)
            over = overlays.enter_context(opened(path, storage_options=options))
            source, keys = with_overlay(source, over)
            overlaid |= keys
            stored_keys = {key: key for key in keys} | stored_keys
        if target.format.can(Feature.READS_OPTIMIZER) and has_object_graph(source):
            strip_optimizer = False
        dropped = left_out(source, include, exclude, strip_optimizer)
        unlisted = listing_faults(stored, only_losses=True)
        faults = _tensor_faults(source, dropped, progress) if salvage else []
        lost = {str(fault.key): fault.message for fault in faults}
        orphaned = {key for key, why in dropped.items() if why == ORPHANED}
        gone = (dropped.keys() - orphaned) | lost.keys()

        renaming = Renaming(source, [key for key in source.infos() if key not in gone], keeps_graph)
        if real_names:
            renaming.use_real_names()
        if rename_map is not None:
            map_options = options_for(rename_map, None, src, storage_options)
            known = [*source.infos(), *real_aliases(source)]
            renaming.edit(read_rename_map(resolve(rename_map, map_options), known))
        renaming.finish(rename, strip_suffixes or (real_names and not keeps_graph))
        names = renaming.names
        for key in orphaned:
            if _is_slot_name(key, names[key]):
                del names[key]
            else:  # renamed to stand by itself, as when an average is to replace its weight
                del dropped[key]

        edited = unpartitioned(source) if unpartition else source
        edited = edited if cast is None else with_cast(edited, cast, allow_overflow, names)
        turned = transposed(edited, transpose or {}, names)
        edited = partitioned(turned, partition or {}, names)
        renamed = rekeyed(edited, names, salvaged=bool(unlisted))
        about = replace(renamed.about, metadata={**renamed.about.metadata, **added_metadata})
        result, misfits = target.fit(View(renamed, about), skip_unsupported)

        unwritten = {**misfits, **target.ignores(result)}
        tensors = []
        for key, name in names.items():
            if name in unwritten or name not in result.infos():
                dropped[key] = unwritten.get(name, "it cannot describe the new names")
                continue
            stored_key = stored_keys[key]
            if stored_key in averages and stored_key in stored.infos():
                dropped[key] = "replaced by its moving average"
            origin = averages.get(stored_key, stored_key), source.infos()[key]
            tensors.append(
                PlannedTensor(
                    name, result.infos()[name], *origin, key in turned.changed, key in overlaid
                )
            )
        plan = ConversionPlan(
            source=stored.name,
            destination=str(target.location),
            format=target.format.name,
            tensors=tuple(tensors),
            dropped=outside | {stored_keys[key]: why for key, why in dropped.items()},
            lost=lost,
            unlisted=tuple(map(str, unlisted)),
            source_bytes=total_bytes(stored),
            _faults=(*faults, *listing_faults(stored)),
        )
        _report_losses(plan)
        if not is_variables(target.location):  # or they stay in the graph beside it
            warn_of_constants(stored, "not converted")
        refuse_if_emptied(stored, result)
        if target.format.can(Feature.SLICES):
            warn_of_unjoinable(source, without(edited, source.infos().keys() - names))
        if keeps_graph and names.get(OBJECT_GRAPH_KEY) and OBJECT_GRAPH_KEY in dropped:
            warnings.warn(_NO_GRAPH, stacklevel=2)
        if on_plan:
            on_plan(plan)
        if like is not None:
            like_options = options_for(like, None, dst, dst_options)
            check_like(without(result, unwritten), like, like_options)
        if executor is None and not dry_run:
            path = target.write(result, progress)
            if incremental:
                warn_of_dead_bytes(target.location)
            return path
        target.review(result)
        if executor is None or dry_run:
            return target.path
        from ckpt.api.executor import write_with

        return write_with(executor, result, target, progress)


@contextmanager
def _both_ends(
    opening: AbstractContextManager[Source], dst: PathLike, options: StorageOptions, **settings: Any
) -> Iterator[tuple[Source, Destination]]:
    """The destination is checked first, unless it is a folder: the source tells what that holds."""
    target: Destination | None = None
    if not names_a_folder(dst):
        target = Destination.of(dst, options, **settings)
        target.begin()
    with opening as stored:
        if target is None:
            from ckpt.api.model_destination import ModelDestination

            target = ModelDestination.like(stored, dst, options, **settings)
            target.begin()
        yield stored, target


def _paths(given: Any) -> Sequence[Readable]:
    return given if isinstance(given, list | tuple) else [] if given is None else [given]


def _top(
    source: Source, subtree: str | None, exclude: Sequence[Pattern]
) -> tuple[Source, dict[str, str], dict[str, str]]:
    """What the edits act on, the stored key behind each of its keys, and those left out."""
    if subtree is None:
        return source, {key: key for key in source.infos()}, {}
    view, new_keys = subtree_of(source, subtree)
    for pattern in exclude:  # one that matches nothing is no error, so this slip would be silent
        fits_old, fits_new = (
            len(select(keys, None, pattern)) < len(keys) for keys in (new_keys, view.infos())
        )
        if fits_old and not fits_new:
            raise InvalidArgumentError(
                f"{source.name}: with a subtree, patterns go by the names below {subtree!r}, "
                f"such as {some(view.infos(), 2)}; {pattern!r} fits only the whole names"
            )
    outside = {key: "outside the subtree" for key in source.infos() if key not in new_keys}
    return view, {new: old for old, new in new_keys.items()}, outside


def _is_slot_name(key: str, name: str) -> bool:
    old, new = (re.split("/|_slot_", readable_name(each))[-1] for each in (key, name))
    return old == new


def _tensor_faults(source: Source, skipped: Collection[str], progress: Progress) -> list[Fault]:
    keys = [key for key in source.order() if key not in skipped]
    total = sum(source.infos()[key].nbytes for key in keys)
    with reporting(progress, "checking", total) as advance:
        return faults_in(source, keys, advance=advance)


def _report_losses(plan: ConversionPlan) -> None:
    losses = [f"lost {some(plan.lost)}"] if plan.lost else []
    if plan.unlisted:
        losses.append("may have lost tensors that its damaged listing no longer names")
    if losses and not plan.tensors:
        raise DataLossError(f"{plan.source}: no tensor is intact; `ckpt verify` lists the damage")
    if losses:
        warnings.warn(f"{plan.source}: the salvage {' and '.join(losses)}", stacklevel=3)
