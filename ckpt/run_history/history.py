"""`history`."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from ckpt.core.keys import natural_order, readable_names
from ckpt.core.progress import Progress, reporting_totals, total_bytes
from ckpt.core.selection import Patterns, listed, reusable, select
from ckpt.core.source import Source, TensorInfo, read_through
from ckpt.edits.names.real_names import real_names, select_in
from ckpt.edits.names.roles import Roles, roles_of
from ckpt.errors import (
    AbortedError,
    DataLossError,
    FailedPreconditionError,
    InvalidArgumentError,
    PathNotFoundError,
)
from ckpt.formats.finding.locate import open_source
from ckpt.formats.finding.naming import runs_of
from ckpt.formats.finding.steps import Run, run_in
from ckpt.fs.location import Location
from ckpt.fs.resolving.resolve import PathLike, StorageOptions, resolve
from ckpt.run_history.measure import Measure, measures_of
from ckpt.run_history.metrics import Scores
from ckpt.run_history.records import HistoryStep, Suspect, TensorHistory
from ckpt.run_history.suspects import suspects_in
from ckpt.storage.reading.diagnose import ADVICE

#: What is wrong with one step alone. A run that is still going also deletes and replaces steps.
_STEP_PROBLEMS = (DataLossError, PathNotFoundError, AbortedError, FailedPreconditionError)


@dataclass(frozen=True, eq=False)
class History:
    """What `history` found."""

    path: str
    steps: tuple[HistoryStep, ...]
    #: The best step, and in words what made it so.
    best: int | None
    best_by: str | None
    #: The earliest first.
    suspects: tuple[Suspect, ...]
    tensors: tuple[TensorHistory, ...]
    #: Where most weights never change, as under LoRA, their names. They are then no suspects.
    frozen: tuple[str, ...]

    def to_html(self) -> str:
        """One page that needs no other file. It takes the `report` extra to draw it."""
        from ckpt.run_history.page import page_of

        return page_of(
            self.path, self.steps, self.best, self.best_by, self.suspects, self.tensors, self.frozen
        )


def history(
    run: PathLike | Iterable[PathLike],
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    progress: Progress = False,
    storage_options: StorageOptions = None,
) -> History:
    """Read each step of a run once, and find the tensors that went wrong and since when.

    `run` is a training folder of any tool, or a list of checkpoints. A damaged step is reported
    and passed over. Memory does not grow with the size of the tensors.

    Metrics are those that the manager, Trainer or Orbax stored, the score that Lightning monitors,
    any `name=value` in a file's name, and scalars named like a loss or an accuracy. The best step
    goes by the tool's own rule, or else by the lowest loss. There is none if some step's metrics
    cannot be read, and that step is a suspect.
    """
    name, found = _steps_of(run, storage_options)
    steps, scores = [], Scores()
    with reporting_totals(progress, "reading") as report:
        table = _Table(len(found.steps), include, exclude, report)
        for column, (step, location) in enumerate(found.steps):
            abandoned, metrics, nbytes, problem = step in found.abandoned, None, None, None
            try:
                with closing(open_source(location)) as source:
                    nbytes = total_bytes(source)
                    metrics = scores.of(step, location, source)
                    table.add(column, source, abandoned)
            except _STEP_PROBLEMS as error:
                problem = str(error).removesuffix(ADVICE)
            if metrics is None:
                metrics = scores.of(step, location, None)
            steps.append(HistoryStep(step, str(location), metrics, nbytes, problem, abandoned))
    tensors = table.tensors(name)
    suspects, frozen = suspects_in(steps, tensors)
    suspects = sorted([*suspects, *scores.unreadable.values()], key=lambda suspect: suspect.step)
    best, best_by = scores.best(steps)
    return History(name, tuple(steps), best, best_by, tuple(suspects), tensors, tuple(frozen))


def _steps_of(run: PathLike | Iterable[PathLike], options: StorageOptions) -> tuple[str, Run]:
    if isinstance(run, str | bytes | os.PathLike | Location):
        folder = resolve(run, options)
        if (found := run_in(folder)).steps:
            return str(folder), found
        open_source(folder).close()  # if it is no checkpoint either, this error says why
        raise FailedPreconditionError(
            f"{folder} is one checkpoint; name the folder that holds the numbered steps of a run"
        )
    by_name = {str(each): each for each in (resolve(path, options) for path in run)}
    if not by_name:
        raise InvalidArgumentError("a run needs at least one checkpoint")
    # A shell lists `ckpt-10` before `ckpt-9`, so the numbers in the names come first.
    numbered = next(iter(runs_of(by_name).values()), [])
    order = numbered if len(dict(numbered)) == len(by_name) else list(enumerate(by_name, 1))
    name = f"{order[0][1]} to {order[-1][1]}"
    return name, Run([(step, by_name[path]) for step, path in order])


class _Table:
    """The measures of each tensor at each step. Only the last step's sketches are held."""

    def __init__(
        self,
        steps: int,
        include: Patterns,
        exclude: Patterns,
        report: Callable[[int, int], object] | None,
    ) -> None:
        self._steps, self._report = steps, report
        self._include, self._exclude = reusable(include), listed(exclude)
        self._infos: dict[str, TensorInfo] = {}
        #: For every key of any step, the roles of the latest step that had new keys.
        self._roles: dict[str, Roles] = {}
        self._real_names: dict[str, str] = {}
        #: For each tensor four rows: norms, update ratios, NaNs and infinities.
        self._rows: dict[str, np.ndarray] = {}
        self._last: dict[str, Measure] = {}
        self._last_abandoned: dict[str, Measure] = {}
        self._done = self._total = 0
        self._reporting = threading.Lock()

    def add(self, column: int, source: Source, abandoned: bool) -> None:
        """Nothing is kept of a step that turns out to be damaged."""
        infos = source.infos()
        chosen = set(select_in(source, None, self._exclude))
        if self._include is not None:  # a pattern need not match in every step
            chosen.difference_update(select_in(source, None, self._include))
            self._real_names |= real_names(source)
        keys = [key for key in source.order() if key in chosen and not infos[key].unreadable]
        self._total = self._done + sum(infos[key].nbytes for key in keys) * (self._steps - column)
        measures = self._measured(source, keys)
        before = self._last_abandoned if abandoned and self._last_abandoned else self._last
        for key, now in measures.items():
            if key not in self._rows:
                self._rows[key] = self._blank()
            ratio = now.update_ratio(before.get(key))
            self._rows[key][:, column] = now.norm, ratio, now.nans, now.infs
        if abandoned:
            self._last_abandoned = measures
        else:
            self._last, self._last_abandoned = measures, {}
        self._infos.update((key, infos[key]) for key in chosen)
        if not infos.keys() <= self._roles.keys():
            self._roles |= dict.fromkeys(infos, roles_of(source))

    def tensors(self, where: str) -> tuple[TensorHistory, ...]:
        if self._roles:
            select(self._roles, self._include, None, where, self._real_names.copy)
        names = readable_names(self._roles)
        tensors = []
        for key, info in self._infos.items():
            rows = self._rows[key] if key in self._rows else self._blank()
            counts = np.nan_to_num(rows[2:]).astype(np.int64)
            name, roles = names.get(key, key), self._roles[key]
            measures = *rows[:2], *counts
            tensors.append(
                TensorHistory(
                    key, name, roles.heading(key), info, *measures, _role=roles.by_key[key]
                )
            )
        return tuple(sorted(tensors, key=lambda tensor: natural_order(tensor.name)))

    def _blank(self) -> np.ndarray:
        return np.full((4, self._steps), np.nan)

    def _measured(self, source: Source, keys: list[str]) -> dict[str, Measure]:
        source.check(keys)
        infos = source.infos()
        floats = [key for key in keys if infos[key].dtype.kind in ("float", "complex")]
        others = [key for key in keys if infos[key].dtype.kind not in ("float", "complex")]
        read_through(source, others)
        self._advance(sum(infos[key].nbytes for key in others))
        return measures_of(source, floats, self._advance)

    def _advance(self, count: int) -> None:
        if self._report:
            with self._reporting:
                self._done += count
                self._report(self._done, self._total)
