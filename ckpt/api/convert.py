"""`convert`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Executor
from typing import Any

from ckpt.api.conversion_plan import ConversionPlan, PlannedTensor, left_out
from ckpt.api.destination import Destination, options_for, refuse_if_emptied
from ckpt.api.load import Readable, opened
from ckpt.api.progress import Progress, reporting, total_bytes
from ckpt.api.verify import Fault, faults_in, listing_faults
from ckpt.core.keys import OBJECT_GRAPH_KEY, some
from ckpt.core.selection import Patterns
from ckpt.core.source import Source
from ckpt.edits.cast import cast as with_cast
from ckpt.edits.partition import Partitioning, partitioned, unpartitioned, warn_of_unjoinable
from ckpt.edits.rekey import rekeyed, with_moving_averages, without
from ckpt.edits.rename import Rename, Renaming
from ckpt.edits.rename_file import read_rename_map
from ckpt.edits.rules import Rules
from ckpt.edits.transpose import transposed
from ckpt.errors import DataLossError
from ckpt.formats.driver import Feature
from ckpt.fs.resolve import PathLike, StorageOptions, resolve

_NO_GRAPH = (
    "the object graph is left out, as TensorFlow's needs keys that end in /.ATTRIBUTES/...: "
    "tf.train.load_checkpoint reads the result, but tf.train.Checkpoint.restore will not"
)


def convert(
    src: Readable,
    dst: PathLike,
    *,
    format: str | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
    strip_optimizer: bool = False,
    use_ema: bool = False,
    rename: Rename | None = None,
    rename_map: PathLike | None = None,
    strip_suffixes: bool = False,
    cast: Any = None,
    allow_overflow: bool = False,
    transpose: Rules[Sequence[int]] | None = None,
    partition: Rules[Partitioning] | None = None,
    unpartition: bool = False,
    max_shard_size: int | str | None = None,
    skip_unsupported: bool = False,
    salvage: bool = False,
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

    `dst` appears whole or not at all, and with `overwrite` it may be `src`. `rename`, `cast`,
    `transpose` and `partition` take what the `Checkpoint` methods of those names take, and
    `rename_map` a JSON or CSV file. `salvage` leaves out what cannot be read, and warns.
    `on_plan` is given the `ConversionPlan` before writing begins; with `dry_run` it never does.
    With `executor`, its workers read the tensors and write the shards of a bundle.
    """
    target = Destination.of(
        dst,
        options_for(dst, dst_storage_options, src, storage_options),
        format=format,
        overwrite=overwrite,
        durable=durable,
        max_shard_size=max_shard_size,
        strict=True,
    )
    if executor is not None:
        target.require(Feature.MANY_WRITERS)
    if partition:
        target.require(Feature.SLICES)
    target.begin()
    strip_optimizer = strip_optimizer and not target.format.can(Feature.READS_OPTIMIZER)
    keeps_graph = target.format.can(Feature.OBJECT_GRAPH)

    with opened(src, salvage=salvage, storage_options=storage_options) as stored:
        source, averages = with_moving_averages(stored) if use_ema else (stored, {})
        dropped = left_out(source, include, exclude, strip_optimizer)
        unlisted = listing_faults(stored, only_losses=True)
        faults = _tensor_faults(source, dropped, progress) if salvage else []
        lost = {str(fault.key): fault.message for fault in faults}
        gone = dropped.keys() | lost.keys()

        renaming = Renaming(source, [key for key in source.infos() if key not in gone], keeps_graph)
        if rename_map is not None:
            map_options = options_for(rename_map, None, src, storage_options)
            renaming.apply(read_rename_map(resolve(rename_map, map_options), source.infos()))
        renaming.finish(rename, strip_suffixes)
        names = renaming.names

        edited = unpartitioned(source) if unpartition else source
        edited = edited if cast is None else with_cast(edited, cast, allow_overflow, names)
        turned = transposed(edited, transpose or {}, names)
        edited = partitioned(turned, partition or {}, names)
        renamed = rekeyed(edited, names, salvaged=bool(unlisted))
        result, misfits = target.fit(renamed, skip_unsupported)

        unwritten = {**misfits, **target.ignores(result)}
        tensors = []
        for key, name in names.items():
            if name in unwritten or name not in result.infos():
                dropped[key] = unwritten.get(name, "it cannot describe the new names")
                continue
            if key in averages and key in stored.infos():
                dropped[key] = "replaced by its moving average"
            origin = averages.get(key, key), source.infos()[key]
            tensors.append(
                PlannedTensor(name, result.infos()[name], *origin, key in turned.changed)
            )
        plan = ConversionPlan(
            source=stored.name,
            destination=str(target.location),
            format=target.format.name,
            tensors=tuple(tensors),
            dropped=dropped,
            lost=lost,
            unlisted=tuple(map(str, unlisted)),
            source_bytes=total_bytes(stored),
            _faults=(*faults, *listing_faults(stored)),
        )
        _report_losses(plan)
        refuse_if_emptied(stored, result)
        if target.format.can(Feature.SLICES):
            warn_of_unjoinable(source, without(edited, gone))
        if keeps_graph and names.get(OBJECT_GRAPH_KEY) and OBJECT_GRAPH_KEY in dropped:
            warnings.warn(_NO_GRAPH, stacklevel=2)
        if on_plan:
            on_plan(plan)
        if executor is not None and not dry_run:
            from ckpt.api.executor import write_with

            return write_with(executor, result, target, progress)
        return target.path if dry_run else target.write(result, progress)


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
