"""`convert`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from typing import Any, Literal

from ckpt.api.checkpoint import Checkpoint, as_source, source_of
from ckpt.api.incremental import editing
from ckpt.api.opening import Readable, Reopenable, is_readable, opened, reopenable
from ckpt.converting.conversion import Conversion
from ckpt.converting.like import check_like
from ckpt.converting.metadata import refuse_partial_removal, with_metadata
from ckpt.converting.moved_weights import refuse_stale_moments
from ckpt.converting.plan import ConversionPlan
from ckpt.core.keys import OBJECT_GRAPH_KEY, some
from ckpt.core.metadata import checked_metadata
from ckpt.core.progress import Progress
from ckpt.core.selection import Patterns
from ckpt.core.source import Source, has_object_graph
from ckpt.edits.cast import cast as with_cast
from ckpt.edits.names.empty_weights import refuse_ungathered
from ckpt.edits.names.near_misses import refuse_missed_excludes
from ckpt.edits.names.rekey import without
from ckpt.edits.names.rename import Rename
from ckpt.edits.names.rules import Rules, asked_once
from ckpt.edits.partition import (
    Partitioning,
    partitioned,
    unjoinable,
    unpartitioned,
    warn_of_unjoinable,
)
from ckpt.edits.surgery.overlay import refuse_left_behind, refuse_misses, with_tied
from ckpt.edits.transpose import transposed
from ckpt.errors import DataLossError, InvalidArgumentError
from ckpt.formats.bundle.file_names import index_file
from ckpt.formats.driver import Feature
from ckpt.formats.finding.joined import Choice
from ckpt.formats.finding.locate import names_a_folder
from ckpt.formats.finding.parts import Kind
from ckpt.formats.finding.search import note
from ckpt.formats.model_folders.around import whole_model
from ckpt.formats.model_folders.folder import WritableFolder
from ckpt.formats.model_folders.saved_model_graph import constants_beside, is_variables
from ckpt.formats.origins import origins_of
from ckpt.fs.resolving.resolve import (
    PathLike,
    StorageOptions,
    Writable,
    canonical,
    options_for,
    resolve,
)
from ckpt.saving.destination import Destination, place_of, refuse_if_emptied
from ckpt.saving.folder_edit import Intent
from ckpt.saving.model_destination import ModelDestination, destination_for

_COMPONENTS = Choice(Kind.COMPONENT)
_NO_GRAPH = (
    "the new names cost the object graph, which needs keys that end in /.ATTRIBUTES/..., so "
    "tf.train.Checkpoint would restore nothing; rename by the short names, or pass "
    "strip_suffixes=True (--strip-suffixes) if only tf.train.load_checkpoint is to read the result"
)
_STATE_ADVICE = "overlay it too, or leave it out with strip_optimizer (--strip-optimizer)"
_TIE_ADVICE = "change both with ties='keep' (--ties keep), or only one with ties='break'"


def convert(
    src: Readable,
    dst: Writable,
    *,
    format: str | None = None,
    subtree: str | None = None,
    overlay: Readable | Sequence[Readable] | None = None,
    lora: Readable | Sequence[Readable] | None = None,
    allow_new: bool = False,
    ties: Literal["keep", "break"] | None = None,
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
    metadata: Mapping[str, str | None] | None = None,
    like: object = None,
    max_shard_size: int | str | None = None,
    block_checksums: bool | None = None,
    incremental: bool = False,
    skip_unsupported: bool = False,
    salvage: bool = False,
    dequantize: bool = False,
    constants: bool = False,
    parts: bool = False,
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
    With a trailing slash it is a folder like the source's, with all its parts and files: a
    SavedModel, Hugging Face's, or one of a format of folders, which `format` may also name.
    `subtree` makes that part of the tree the top, and the other edits go by the names in it.
    `rename`, `cast`, `transpose` and `partition` take what the `Checkpoint` methods of those names
    take, and `rename_map` a JSON or CSV file. `metadata` is added to the source's own, and an
    entry that is None is removed. `lora` is a PEFT adapter's folder, or several, to merge in.
    `real_names` stores TF2 variables under the names that their program gave them.
    `overlay` is a checkpoint, or several, whose tensors first replace or join the source's.
    It is refused if its names seem to miss, unless `allow_new` or `like` says that they are meant.
    Where it has only one of some tied keys, `ties` says whether to "keep" or "break" the tie.
    `like` is a checkpoint or a state whose names, shapes and dtypes the result must have. If it
    and `dst` are folders, the tensors are fitted to that model or adapter, whose files go along.
    `salvage` leaves out what cannot be read. A warning and the plan's `lost` name that.
    `dequantize`, `constants` and `parts` are those of `open`.
    With `incremental`, a bundle verifies and shares the data files of `src` in which the edits drop
    and change nothing, and only the others are written.
    `on_plan` is given the `ConversionPlan` before writing begins; with `dry_run` it never does.
    With `executor`, its workers read the tensors and write the shards of a bundle.
    """
    dst_options = options_for(dst, dst_storage_options, src, storage_options)
    new_metadata = checked_metadata(metadata, removals=True)
    include, exclude = asked_once(include), asked_once(exclude) or []
    if ties not in (None, "keep", "break"):
        raise InvalidArgumentError(f"ties= must be 'keep' or 'break', not {ties!r}")
    if (ties or allow_new) and not _paths(overlay):
        raise InvalidArgumentError("ties= (--ties) and allow_new= (--allow-new) need an overlay")
    src = reopenable(src)
    destination = destination_for(
        dst,
        dst_options,
        format=format,
        overwrite=overwrite,
        durable=durable,
        max_shard_size=max_shard_size,
        block_checksums=block_checksums,
        strict=True,
        dry_run=dry_run,
        in_place=_is_in_place(src, storage_options, dst, dst_options),
    )
    components = _COMPONENTS if names_a_folder(dst) else False
    opening = opened(
        src,
        salvage=salvage,
        dequantize=dequantize,
        constants=constants,
        parts=parts or components,
        storage_options=storage_options,
    )
    with opening as stored, ExitStack() as held:

        def other(path: Readable, **how: Any) -> Source:
            options = options_for(path, None, src, storage_options)
            return held.enter_context(opened(path, storage_options=options, **how))

        conversion = Conversion(stored)
        if use_ema:
            conversion.use_moving_averages()
        if subtree is not None:
            conversion.descend(subtree, exclude)
        base = conversion.source
        overlays = [other(path, parts=components) for path in _paths(overlay)]
        for over in overlays:
            if not allow_new and like is None:
                refuse_misses(conversion.source, over)
            conversion.overlay(with_tied(conversion.source, over) if ties == "keep" else over)
        for path in _paths(lora):
            conversion.merge(other(path, parts=Choice(Kind.COMPONENT | Kind.ADAPTER)))
        intent = replace(conversion.intent, strips_optimizer=strip_optimizer)
        if (intent.settings or intent.files) and not names_a_folder(dst):
            needs = some([*intent.settings, *intent.files])
            note(f"the adapter also changes {needs}; for those, end the destination with a slash")

        pattern = template = None
        if like is not None:
            pattern = held.enter_context(_pattern(like, options_for(like, None, dst, dst_options)))
            if names_a_folder(dst) and isinstance(whole_model(pattern), WritableFolder):
                template, intent = pattern, Intent(as_template=True, merged=intent.merged)
        target = destination(template or stored, intent)
        _require_features(target, executor, incremental, bool(partition))
        keeps_graph = target.format.can(Feature.OBJECT_GRAPH)
        target = editing(target, stored) if incremental else target

        if overlays:
            from ckpt.converting.template import refuse_foreign

            refuse_foreign(overlays, stored, target)
        source = conversion.source
        needs_optimizer = target.format.can(Feature.READS_OPTIMIZER) and has_object_graph(source)
        conversion.filter(include, exclude, strip_optimizer and not needs_optimizer)
        if salvage:
            conversion.salvage(progress)
        map_file = None
        if rename_map is not None:
            map_file = resolve(rename_map, options_for(rename_map, None, src, storage_options))
        conversion.name(
            rename,
            map_file,
            real_names=real_names,
            strip_suffixes=strip_suffixes,
            keeps_graph=keeps_graph,
        )
        names = conversion.names
        refuse_missed_excludes(source, exclude, names)
        if overlaid := conversion.overlaid:
            tie_advice = None if ties else _TIE_ADVICE
            refuse_left_behind(base, source, overlaid, names, _STATE_ADVICE, tie_advice)

        edited = unpartitioned(source) if unpartition else source
        edited = edited if cast is None else with_cast(edited, cast, allow_overflow, names)
        turned = transposed(edited, transpose or {}, names)
        edited = partitioned(turned, partition or {}, names)
        renamed = conversion.renamed(edited)
        if pattern is not None:
            from ckpt.converting.template import fitted

            renamed, pattern = fitted(conversion, renamed, pattern, target, cast)
        if names_a_folder(dst) and template is None:
            refuse_partial_removal(stored, new_metadata)
        result, misfits = target.fit(with_metadata(renamed, new_metadata), skip_unsupported)

        unwritten = {**misfits, **target.ignores(result)}
        plan = conversion.plan(target, result, unwritten, turned.changed)
        if isinstance(target, ModelDestination) and not (strip_optimizer or template):
            refuse_stale_moments(target.stored, result, plan.files_left_out)
        _report_losses(plan)
        has_graph = names_a_folder(dst) or is_variables(target.location)
        if not (has_graph or constants or parts) and (kept_out := constants_beside(stored)):
            note(f"{stored.name}: not converted: {some(kept_out)}; --constants takes them too")
        refuse_if_emptied(stored, result)
        refuse_ungathered(result)
        if target.format.can(Feature.SLICES):
            left_out = source.infos().keys() - names
            _check_slices(source, without(edited, left_out), bool(partition) or target.deliberate)
        graph = names.get(OBJECT_GRAPH_KEY)
        loses_graph = keeps_graph and graph and (graph in unwritten or graph not in result.infos())
        if loses_graph and not (strip_suffixes or target.deliberate):
            raise InvalidArgumentError(f"{stored.name}: {_NO_GRAPH}")
        if on_plan:
            on_plan(plan)
        if pattern is not None:
            check_like(without(result, unwritten), pattern)
        if dry_run:
            target.review(result)
            return target.path
        if executor is not None:
            from ckpt.saving.executor import write_with

            return write_with(executor, result, target, progress)
        return target.write(result, progress)


def _is_in_place(
    src: Reopenable, src_options: StorageOptions, dst: Writable, dst_options: StorageOptions
) -> bool:
    """Whether a destination is its own source. An open checkpoint is known by its manifest."""
    place = canonical(place_of(dst, dst_options))
    if not isinstance(src, Checkpoint):
        return canonical(resolve(src, src_options)) == place
    manifests = {canonical(origin.location) for origin in origins_of(source_of(src))}
    return not manifests.isdisjoint([place, index_file(place)])


def _pattern(like: object, storage_options: StorageOptions) -> AbstractContextManager[Source]:
    if is_readable(like):
        return opened(like, parts=_COMPONENTS, storage_options=storage_options)
    return nullcontext(as_source(like))


def _paths(given: Any) -> Sequence[Readable]:
    return given if isinstance(given, list | tuple) else [] if given is None else [given]


def _require_features(
    target: Destination, executor: Executor | None, incremental: bool, slices: bool
) -> None:
    if executor is not None:
        target.require(Feature.MANY_WRITERS)
        if incremental:
            raise InvalidArgumentError(
                f"{target.location}: an incremental edit leaves workers little to write; "
                "drop executor= (--scheduler) or incremental= (--incremental)"
            )
    if slices:
        target.require(Feature.SLICES)


def _check_slices(before: Source, after: Source, are_meant: bool) -> None:
    if are_meant:
        warn_of_unjoinable(before, after)
    elif limit := unjoinable(before, after):
        raise InvalidArgumentError(
            f"{before.name}: {limit}; store them whole with unpartition=True (--unpartition), or "
            "keep the slices with format='bundle' (--format bundle)"
        )


def _report_losses(plan: ConversionPlan) -> None:
    losses = [f"lost {some(plan.lost)}"] if plan.lost else []
    if plan.unlisted:
        losses.append("may have lost tensors that its damaged listing no longer names")
    if losses and not plan.tensors:
        raise DataLossError(f"{plan.source}: no tensor is intact; `ckpt verify` lists the damage")
    if losses:
        warnings.warn(f"{plan.source}: the salvage {' and '.join(losses)}", stacklevel=3)
