"""`diff`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

from ckpt.api.checkpoint import Checkpoint
from ckpt.api.opening import Readable, Reopenable, opened, reopenable
from ckpt.core.composite import Composite
from ckpt.core.computing.differences import gaps_between
from ckpt.core.computing.norms import relative_change
from ckpt.core.keys import OBJECT_GRAPH_KEY, natural_order, readable_names
from ckpt.core.progress import Progress, reporting
from ckpt.core.selection import Patterns, select
from ckpt.core.source import Source, TensorInfo
from ckpt.edits.names.lining_up import lined_up
from ckpt.edits.names.real_names import real_aliases, select_in, warn_of_shared_names
from ckpt.edits.names.real_names import real_names as real_names_in
from ckpt.edits.names.rekey import rekeyed
from ckpt.edits.names.rename import Rename
from ckpt.edits.names.roles import strippable
from ckpt.edits.names.rules import asked_once
from ckpt.errors import InvalidArgumentError
from ckpt.formats.bundle.incremental.sharing import same_bytes
from ckpt.formats.finding.joined import Choice
from ckpt.formats.finding.parts import Kind
from ckpt.formats.model_folders.around import whole_model
from ckpt.formats.model_folders.comparing import (
    differing_files,
    files_to_compare,
    left_aside,
    paired_models,
)
from ckpt.formats.model_folders.folder import ModelFolder
from ckpt.formats.model_folders.hugging_face_config import (
    DTYPE_FIELDS,
    OLD_DTYPE_FIELD,
    SCHEME_FIELDS,
)
from ckpt.formats.model_folders.saved_model import SavedModel
from ckpt.formats.model_folders.saved_model_graph import constants_of, is_variables
from ckpt.fs.resolving.resolve import StorageOptions, options_for, resolve


@dataclass(frozen=True)
class Difference:
    """A tensor that both checkpoints have, and that is not the same in both."""

    key: str
    a: TensorInfo
    b: TensorInfo
    #: How many elements are outside the tolerance; None if they cannot be paired up.
    count: int | None = None
    #: The largest |a - b|, and the largest |a - b| / |b|; None for what is not a number.
    max_abs: float | None = None
    max_rel: float | None = None
    #: The Euclidean norms of a, of b and of a - b, likewise.
    norm_a: float | None = None
    norm_b: float | None = None
    distance: float | None = None

    @property
    def relative_change(self) -> float | None:
        """The distance over the norm of a. Unlike `max_rel`, no value near zero can swell it."""
        return change_of([self]) if self.distance is not None else None


def change_of(differences: Sequence[Difference]) -> float:
    """The relative change of some tensors taken as one. Infinite where a NaN came or went."""
    distance = math.hypot(*(each.distance or 0 for each in differences))
    norm_a = math.hypot(*(each.norm_a or 0 for each in differences))
    norm_b = math.hypot(*(each.norm_b or 0 for each in differences))
    return relative_change(distance, norm_a, norm_b)


@dataclass(frozen=True)
class DiffReport:
    """What `diff` found. The maxima include differences that were within the tolerance."""

    only_in_a: tuple[str, ...]
    only_in_b: tuple[str, ...]
    differences: tuple[Difference, ...]
    #: How many keys both have.
    compared: int
    max_abs: float
    max_rel: float
    #: For the keys above, what their program called TF2 variables.
    real_names: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    #: The other files of two models that are not alike: "differs", "only in A" or "only in B".
    files: Mapping[str, str] = field(default_factory=dict)
    #: The parts, files and constants of a model that had nothing to be compared with.
    not_compared: tuple[str, ...] = ()

    @property
    def equal(self) -> bool:
        return not (self.only_in_a or self.only_in_b or self.differences or self.files)


def diff(
    a: Readable,
    b: Readable,
    *,
    rtol: float = 0,
    atol: float = 0,
    subtree: str | None = None,
    rename: Rename | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
    strip_optimizer: bool = False,
    strip_suffixes: bool = False,
    real_names: bool = False,
    ignore_dtypes: bool = False,
    dequantize: bool = False,
    constants: bool = False,
    parts: bool = False,
    progress: Progress = False,
    storage_options: StorageOptions = None,
    dst_storage_options: StorageOptions = None,
) -> DiffReport:
    """Compare keys, dtypes, shapes and values, across formats and in bounded memory.

    Values agree if `|a - b| <= atol + rtol * |b|`, or both are NaN. Slices, metadata, the object
    graph and the nesting, with its Nones and empty containers, are not compared.
    `dst_storage_options` are for `b`, if that is on another store.
    `dequantize`, `constants` and `parts` are those of `open`.
    `subtree` and then `rename` line a step up with its base. Each is applied to the side, or the
    two, where it pairs the most keys. The filters go by the new names.
    `real_names` pairs TF2 variables by the names that their program gave them.
    Two folders or Keras archives are compared whole: every part, and each other file. The filters
    take a file by its name.
    A tensor that two bundles share is not read. With no tensor to compare, it raises.
    """
    if not (rtol >= 0 and atol >= 0):
        raise InvalidArgumentError(f"rtol and atol must be 0 or more, not {rtol} and {atol}")
    a, b = reopenable(a), reopenable(b)
    b_options = options_for(b, dst_storage_options, a, storage_options)
    wanted, unwanted = asked_once(include), asked_once(exclude)
    sides = (a, storage_options), (b, b_options)
    how = {"dequantize": dequantize, "constants": constants}
    ignored = [*DTYPE_FIELDS * ignore_dtypes, *(*SCHEME_FIELDS, OLD_DTYPE_FIELD) * dequantize]
    with ExitStack() as held:
        left, right = _opened(sides, held, parts=parts or Choice(Kind.COMPONENT), **how)
        models = _model_at(a, left, storage_options), _model_at(b, right, b_options)
        pair = paired_models(*models) if subtree is None and rename is None else None
        not_compared = [] if pair else [*left_aside(left, models[0]), *left_aside(right, models[1])]
        if pair and not parts and any(model.parts.all[1:] for model in pair):
            kinds = Kind.WEIGHTS if strip_optimizer else Kind.ALL
            left, right = _opened(sides, held, parts=Choice(kinds), **how)
        variables = left.infos().keys() | right.infos().keys()
        if pair and isinstance(pair[0], SavedModel) and not (constants or parts):
            left, right = _joined(left, held), _joined(right, held)
        # A graph's many small constants count as compared only if they were asked for, or differ.
        unasked = (left.infos().keys() | right.infos().keys()) - variables
        left, right = whole = lined_up(left, right, subtree, rename)
        names = files_to_compare(pair, left, right, strip_optimizer) if pair else []
        _check_patterns(wanted, left, right, names)
        names = _chosen(names, wanted, unwanted)
        files = differing_files(pair, names, ignored) if pair else {}
        left, right = (
            _narrowed(source, wanted, unwanted, strip_optimizer, strip_suffixes, real_names)
            for source in (left, right)
        )
        ours, theirs = left.infos(), right.infos()
        if not (ours or theirs or names):
            cause = "the filters leave none" if variables else "neither has any"
            raise InvalidArgumentError(
                f"{left.name} and {right.name}: there is no tensor to compare, as {cause}"
            )
        results = _compared(left, right, rtol, atol, progress)
        differing = [
            key
            for key, found in results.items()
            if found.count != 0 or (found.a.dtype != found.b.dtype and not ignore_dtypes)
        ]
        reported = {*differing, *(ours.keys() ^ theirs.keys())}
        named = {**real_names_in(whole[1]), **real_names_in(whole[0])} if reported else {}
    return DiffReport(
        only_in_a=_ordered(ours.keys() - theirs.keys()),
        only_in_b=_ordered(theirs.keys() - ours.keys()),
        differences=tuple(results[key] for key in _ordered(differing)),
        compared=len(results.keys() - unasked.difference(differing)) or len(results),
        max_abs=_largest(found.max_abs for found in results.values()),
        max_rel=_largest(found.max_rel for found in results.values()),
        real_names={key: name for key, name in named.items() if key in reported},
        files=files,
        not_compared=tuple(dict.fromkeys(not_compared)),
    )


def _opened(
    sides: Iterable[tuple[Readable, StorageOptions]], held: ExitStack, **how: Any
) -> list[Source]:
    return [held.enter_context(opened(path, storage_options=its, **how)) for path, its in sides]


def _compared(
    a: Source, b: Source, rtol: float, atol: float, progress: Progress
) -> dict[str, Difference]:
    """Each key that both have, whether it differs or not."""
    ours, theirs = a.infos(), b.infos()
    results = {key: Difference(key, ours[key], theirs[key]) for key in a.order() if key in theirs}
    paired = [key for key in results if _comparable(ours[key], theirs[key])]
    a.check(paired)
    b.check(paired)
    with reporting(progress, "comparing", sum(ours[key].nbytes for key in paired)) as advance:
        same = set(same_bytes(a, b, paired))
        for key in same:
            results[key] = Difference(key, ours[key], theirs[key], count=0)
            advance(ours[key].nbytes)
        unknown = [key for key in paired if key not in same]
        for key, gaps in gaps_between(a, b, unknown, rtol, atol, advance).items():
            results[key] = Difference(key, ours[key], theirs[key], *gaps)
    return results


def _model_at(path: Reopenable, source: Source, options: StorageOptions) -> ModelFolder | None:
    """The whole model, if that was given, and not a view or a SavedModel's variables."""
    if isinstance(path, Checkpoint):
        return whole_model(source)
    return None if is_variables(resolve(path, options)) else whole_model(source, as_opened=True)


def _chosen(names: list[str], include: Patterns, exclude: Patterns) -> list[str]:
    unwanted = set() if include is None else set(select(names, None, include))
    return [name for name in select(names, None, exclude) if name not in unwanted]


def _joined(variables: Source, held: ExitStack) -> Source:
    graph = constants_of(variables)
    assert graph is not None
    held.enter_context(closing(graph))
    return Composite.joining(variables.about, [graph, variables])


def _check_patterns(include: Patterns, a: Source, b: Source, files: list[str]) -> None:
    """Each pattern of `include` has to match on one side, at least."""
    if include is None:
        return
    keys = dict.fromkeys([*a.infos(), *b.infos(), *files])
    # One key may have another real name on each side.
    real = {name: name for source in (a, b) for name in real_names_in(source).values()}
    select(keys, include, None, f"{a.name} and {b.name}", real.copy)


def _narrowed(
    source: Source,
    include: Patterns,
    exclude: Patterns,
    no_optimizer: bool,
    no_suffixes: bool,
    real: bool,
) -> Source:
    keys = source.infos()
    kept = set(select_in(source, None, exclude)) - {OBJECT_GRAPH_KEY}
    if include is not None:
        kept.difference_update(select_in(source, None, include))
    if no_optimizer:
        kept -= strippable(source)
    names = readable_names(keys) if no_suffixes or real else {}
    if real:
        names |= {key: name for name, key in real_aliases(source).items()}
        warn_of_shared_names(source, kept)
    return rekeyed(source, {key: names.get(key, key) for key in keys if key in kept})


def _ordered(keys: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(keys, key=natural_order))


def _largest(values: Iterable[float | None]) -> float:
    return max((value for value in values if value is not None), default=0.0)


def _comparable(a: TensorInfo, b: TensorInfo) -> bool:
    return a.shape == b.shape and a.dtype.is_numeric == b.dtype.is_numeric
