"""`average`."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from typing import cast

from ckpt.api.checkpoint import Checkpoint
from ckpt.api.opening import Readable, Reopenable, is_readable, opened, reopenable
from ckpt.converting.plan import left_out
from ckpt.core.keys import some
from ckpt.core.progress import Progress
from ckpt.core.selection import Patterns, listed, reusable
from ckpt.core.source import Source
from ckpt.edits.average import averaged
from ckpt.edits.names.empty_weights import refuse_ungathered
from ckpt.edits.names.rekey import without
from ckpt.errors import FailedPreconditionError, InvalidArgumentError
from ckpt.formats.finding.joined import MODEL, Choice, Joined
from ckpt.formats.finding.locate import names_a_folder
from ckpt.formats.finding.naming import runs_of
from ckpt.formats.finding.parts import Kind
from ckpt.formats.finding.search import note
from ckpt.formats.finding.steps import run_in
from ckpt.formats.model_folders.around import model_around
from ckpt.formats.model_folders.meanings import refuse_other_meanings
from ckpt.fs.resolving.resolve import StorageOptions, Writable, options_for, resolve
from ckpt.saving.destination import refuse_if_emptied, unreadable_in
from ckpt.saving.folder_edit import Intent
from ckpt.saving.model_destination import destination_for

_STEP = "global_step"
_SAME_FILE = "a mean of their weights would fit neither. If it would, give both the same file"


def average(
    srcs: Readable | Iterable[Readable],
    dst: Writable,
    *,
    last: int | None = None,
    weights: Sequence[float] | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
    strip_optimizer: bool = False,
    format: str | None = None,
    skip_unsupported: bool = False,
    max_shard_size: int | str | None = None,
    overwrite: bool = False,
    durable: bool = True,
    on_sources: Callable[[list[str]], object] | None = None,
    progress: Progress = False,
    storage_options: StorageOptions = None,
    dst_storage_options: StorageOptions = None,
) -> str:
    """Write the mean of checkpoints, or of the `last` steps of one training folder; return `dst`.

    Floats are summed in higher precision and keep their dtype. Counters, settings and all else come
    from the newest: the one with the highest `global_step`, or the highest number in its name, or
    else the last given. Quantized weights, matrices of integers and the indices of sparse tensors
    must be the same in all.
    With a trailing slash, `dst` is a folder like the newest, with the mean of each part's weights.
    `last` passes over the steps that a rollback abandoned, where a state file shows them.
    `weights` say how much each counts, in the order given, or with `last` oldest first. They are
    divided by their sum.
    `on_sources` is told the paths that will be averaged, newest last.
    """
    paths = list(map(reopenable, [srcs] if is_readable(srcs) else cast(Iterable[Readable], srcs)))
    if not paths:
        raise InvalidArgumentError("there is nothing to average: give at least one checkpoint")
    dst_options = options_for(dst, dst_storage_options, paths[0], storage_options)
    destination = destination_for(
        dst,
        dst_options,
        format=format,
        overwrite=overwrite,
        durable=durable,
        max_shard_size=max_shard_size,
        strict=True,
    )
    parts = Choice(Kind.WEIGHTS) if names_a_folder(dst) else MODEL
    include, exclude = reusable(include), listed(exclude)
    with ExitStack() as held:
        chosen = paths if last is None else _last_steps(paths, last, storage_options)
        sources = [
            held.enter_context(opened(path, parts=parts, storage_options=storage_options))
            for path in chosen
        ]
        shares = _shares(weights, len(sources))
        order = _newest_last(sources) if last is None else range(len(sources))
        sources, shares = [sources[at] for at in order], [shares[at] for at in order]
        models = [found[0] for found in map(model_around, sources) if found]
        for older, newer in itertools.pairwise(models):
            refuse_other_meanings(older, newer, _SAME_FILE, configs=False)
        target = destination(sources[-1], Intent(strips_optimizer=strip_optimizer))
        unshared = _in_unshared_variants(sources)
        views = [
            without(each, unshared.union(left_out(each, include, exclude, strip_optimizer)))
            for each in sources
        ]
        unreadable = {key: why for view in views for key, why in unreadable_in(view).items()}
        if not skip_unsupported:
            target.refuse(unreadable, {})
        views = [without(view, unreadable) for view in views]
        mean, _ = target.fit(averaged(views, shares), skip_unsupported)
        refuse_if_emptied(sources[-1], mean)
        refuse_ungathered(mean)
        if files := target.left_out(mean):
            note(f"left out {some(files)}")
        if on_sources:
            on_sources([source.name for source in sources])
        return target.write(mean, progress)


def _last_steps(
    paths: Sequence[Reopenable], last: int, storage_options: StorageOptions
) -> list[Readable]:
    if len(paths) > 1 or isinstance(paths[0], Checkpoint) or last < 1:
        raise InvalidArgumentError("`last` takes a count of 1 or more, and one training folder")
    folder = resolve(paths[0], storage_options)
    folder.stat()  # raises if it is missing, which `run_in` would report as having no steps
    run = run_in(folder)
    if run.fault:
        raise run.fault
    steps = [(step, path) for step, path in run.steps if step not in run.abandoned]
    if len(steps) < last:
        found = ", ".join(str(step) for step, _ in steps) or "none"
        if run.abandoned:
            found += f" (a rollback abandoned {', '.join(map(str, sorted(run.abandoned)))})"
        raise FailedPreconditionError(
            f"{folder} does not hold {last} numbered steps to average; its steps are: {found}"
        )
    return [step for _, step in steps[-last:]]


def _in_unshared_variants(sources: Sequence[Source]) -> set[str]:
    """The keys of the variants that only some of the folders have."""
    folders = [each for each in sources if isinstance(each, Joined)]
    counts = Counter(part.name for each in folders for part in each.sources)
    return {
        each.start_of(part) + key
        for each in folders
        for part, source in each.sources.items()
        if part.kind is Kind.VARIANT and counts[part.name] < len(sources)
        for key in source.infos()
    }


def _shares(weights: Sequence[float] | None, count: int) -> list[float]:
    with suppress(TypeError, ValueError):
        shares = [1.0] * count if weights is None else list(map(float, weights))
        if len(shares) == count and math.isfinite(sum(shares)) and sum(shares) != 0:
            return shares
    raise InvalidArgumentError(
        f"weights must be {count} numbers, one for each checkpoint, whose sum is not 0: {weights!r}"
    )


def _newest_last(sources: list[Source]) -> Sequence[int]:
    """A shell lists `ckpt-10` before `ckpt-9`, so the order given is trusted least."""
    steps: list[int] = []
    infos = [source.info(_STEP) for source in sources]
    run = next(iter(runs_of(source.name for source in sources).values()), [])
    if all(info and info.dtype.kind == "int" and not info.shape for info in infos):
        steps = [int(source.borrow([_STEP])[0]) for source in sources]
    elif len(run) == len(sources):
        numbers = {name: step for step, name in run}
        steps = [numbers[source.name] for source in sources]
    return sorted(range(len(sources)), key=steps.__getitem__) if steps else range(len(sources))
