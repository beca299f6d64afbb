"""`StepSaver`: a manager's saves by any group, blocking or not, staged or not."""

from __future__ import annotations

import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from ckpt.api.checkpoint import as_source
from ckpt.api.save import values_of
from ckpt.core.group import Group
from ckpt.core.keys import OBJECT_GRAPH_KEY
from ckpt.core.progress import Progress
from ckpt.core.source import Source
from ckpt.errors import FailedPreconditionError, InvalidArgumentError
from ckpt.formats.bundle.reader import Bundle
from ckpt.fs.location import Location
from ckpt.manager.retention import Step, has_bad_score
from ckpt.manager.step_commit import check_whole
from ckpt.manager.step_folder import Folder
from ckpt.manager.step_metrics import Metrics, Scores, scores_to_save, with_flaws
from ckpt.manager.step_store import StepStore, step_number
from ckpt.manager.uploader import Uploader
from ckpt.saving.background import BackgroundSave, IfBusy, SaveSlot
from ckpt.saving.destination import Destination
from ckpt.saving.finite import Flaw, flaws_of, judged, not_finite
from ckpt.saving.save import Save, refuse_for_ranks
from ckpt.storage.incremental import Incremental
from ckpt.tensorflow.object_graph_keys import SAVE_COUNTER, variable_key

_COUNTER_KEYS = SAVE_COUNTER, variable_key((SAVE_COUNTER,))
_OWN_KEYS = OBJECT_GRAPH_KEY, *_COUNTER_KEYS


class StepRequest(NamedTuple):
    """The arguments of one save, not yet checked. The first rank's metrics and metadata count."""

    group: Group
    step: int
    tensors: object
    metrics: Metrics | None
    metadata: Mapping[str, str] | None
    progress: Progress
    if_busy: IfBusy


class StepSaver:
    def __init__(self, store: StepStore, uploader: Uploader | None) -> None:
        self.store, self.uploader = store, uploader
        self.keeps_finite = bool(store.recorder.recorded_steps.retention.finite.count)
        self.slot = SaveSlot()
        self._step_in_slot: Step | None = None
        self._last_time = 0.0
        #: The (thread, step) of each write under way.
        self._writers: set[tuple[int, int]] = set()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_writers": set()}

    def save(self, request: StepRequest) -> str:
        def prepare() -> _StepSave:
            if request.if_busy not in ("wait", "replace"):
                raise InvalidArgumentError(
                    f"if_busy of a blocking save is 'wait' or 'replace', not {request.if_busy!r}"
                )
            return _StepSave(self, request)

        def make_way(spare_last: bool) -> None:
            self.slot.make_way(request.if_busy, spare_last)
            save.make_way()
            if self.uploader:
                self.uploader.wait_for_staging()
            else:
                self.store.settled()

        save = request.group.together(prepare)  # a bad call must not cost the save in flight
        request.group.together(partial(make_way, save.spares_last(request.group)))
        try:
            save.write(request.group)
            if self.uploader:
                self.uploader.upload(save.step)
        except (KeyboardInterrupt, SystemExit) as interrupt:
            # If the interrupt came just as a `with` block began or ended, its frames still hold the
            # step's lock, and a last save from the caller's `except` block would be refused.
            traceback.clear_frames(interrupt.__traceback__)
            raise
        return save.target.path

    def save_async(self, request: StepRequest) -> BackgroundSave | None:
        prepared = cache(partial(_StepSave, self, request))
        if (saving := self.slot.start(request.group, prepared, request.if_busy)) is None:
            return None
        self._step_in_slot = step = prepared().step
        return self.uploader.upload(step, saving) if self.uploader else saving

    @contextmanager
    def writing(self, step: int, metrics: Metrics | None) -> Iterator[Location]:
        scores, folder = self.scores(step, metrics), self.store.folder
        self.slot.make_way("wait")
        self.wait()
        with self.noting_writer(step), self.store.recorder.adding(step, scores):
            yield folder.prefix(step)
            check_whole(folder.prefix(step))  # no good step may be deleted for a bad one
            if self.keeps_finite or has_bad_score(scores):  # it takes a read
                with closing(Bundle(folder.prefix(step))) as bundle:
                    scores.update(with_flaws(scores, step, flaws_of(bundle), self.keeps_finite))
                folder.write_metrics(step, scores, self.store.options.durable)

    def wait(self) -> None:
        if self.uploader:
            self.uploader.drain()
        self.store.settled()
        self.slot.raise_unheard()

    def wait_for(self, step: int) -> None:
        """Wait only if this step is on its way to the folder."""
        saving, staged = self.under_way()
        if step == saving or step in staged:
            self.settled()

    def settled(self) -> Folder:
        """The folder, once the background saves and uploads have ended."""
        if self.uploader:
            self.uploader.resume()
        return self.store.settled()

    def under_way(self) -> tuple[int | None, list[int]]:
        """The step that is being written in the background, and those that are staged."""
        saving, staged = self.in_flight(), self.uploader.staged.listed() if self.uploader else []
        return saving and saving.number, [each.step.number for each in staged]

    def in_flight(self) -> Step | None:
        last = self.slot.last
        return self._step_in_slot if last and last.in_flight else None

    def now(self) -> float:
        """A time that orders this manager's saves, even if the clock is set back."""
        self._last_time = max(time.time(), self._last_time + 1e-6)
        return self._last_time

    @contextmanager
    def noting_writer(self, step: int) -> Iterator[None]:
        self._writers.add(writer := (threading.get_ident(), step))
        try:
            yield
        finally:
            self._writers.discard(writer)

    def scores(self, step: int, metrics: Metrics | None) -> Scores:
        if (threading.get_ident(), step) in self._writers:  # it would wait for its own lock
            raise FailedPreconditionError(
                f"{self.store.folder.location}: this thread is already writing step {step}; "
                "a signal handler should set a flag, and leave the saving to the training loop"
            )
        return scores_to_save(metrics, self.store.recorder.recorded_steps)


class _StepSave(Save):
    """A save that records its step, or that stages the step for the uploader to record."""

    checks_tensors = True

    def __init__(self, saver: StepSaver, request: StepRequest) -> None:
        group, step, tensors, metrics, metadata, progress, if_busy = request
        self._saver, number = saver, step_number(step)
        self._scores = {} if group.rank else saver.scores(number, metrics)
        self.step = Step(number, saver.now(), self._scores)
        self._is_urgent = if_busy == "replace"
        target, graph = saver.store.destination(step), not group.rank and saver.store.writes_graph
        refuse_for_ranks(group, target, graph, staging=saver.uploader is not None)
        values = self._with_graph(request) if graph else values_of(group, tensors, metadata)
        super().__init__(target, values, progress)
        if group.size == 1 and all(key in _OWN_KEYS for key in self.source.infos()):
            raise InvalidArgumentError(
                f"step {number} would hold nothing, and push out the steps that do; pass the state"
            )

    def write(self, group: Group) -> str:
        """An incremental step checks only what has changed, or it would take twice as long."""
        saver, store, source = self._saver, self._saver.store, self.source
        if group.size > 1 or saver.uploader or not (lineage := store.lineage):
            return super().write(group)
        step, scores, flaws = self.step.number, dict(self._scores), list[Flaw]()

        def check(unchanged: Set[str]) -> None:
            unchanged = unchanged if lineage.flaws is not None else set()
            flaws.extend(flaw for flaw in lineage.flaws or () if flaw.key in unchanged)
            flaws.extend(
                not_finite(source, [key for key in source.order() if key not in unchanged])
            )
            scores.update(with_flaws(scores, step, judged(flaws, source), saver.keeps_finite))
            if len(scores) > len(self._scores):
                store.recorder.amend(step, scores)

        with saver.noting_writer(step), store.saving(step, scores) as target:
            wanted = replace(target.options.incremental or Incremental(), on_compared=check)
            path = target.sharing(wanted).write(source, self._progress)
        lineage.flaws = flaws
        return path

    def spares_last(self, group: Group) -> bool:
        recorded_steps = self._saver.store.recorder.recorded_steps
        if not (recorded_steps.retention.best or recorded_steps.retention.multiples.period):
            return False

        def first_rank_spares() -> bool:
            last = None if group.rank else self._saver.in_flight()
            return last is not None and recorded_steps.would_single_out(last, self.step)

        return group.agree(first_rank_spares, any)

    def make_way(self) -> None:
        if uploader := self._saver.uploader:
            self._is_urgent |= uploader.is_behind_a_preemption

    def submit(self, job: Callable[[], None]) -> None:
        if uploader := self._saver.uploader:
            uploader.submit(job)
        else:
            self._saver.store.submit(self.step.number, job)

    @contextmanager
    def writing(self, flaws: list[Flaw]) -> Iterator[Destination]:
        saver, step = self._saver, self.step.number
        scores = with_flaws(self._scores, step, flaws, saver.keeps_finite)
        if saver.uploader:
            block = saver.uploader.staging(self.step._replace(metrics=scores), self._is_urgent)
        else:
            block = saver.store.saving(step, scores)
        with saver.noting_writer(step), block as target:
            yield target

    def _with_graph(self, request: StepRequest) -> Source:
        counted = tensors = request.tensors
        if isinstance(tensors, dict) and tensors.keys().isdisjoint(_COUNTER_KEYS):
            counted = {**tensors, SAVE_COUNTER: np.int64(self.step.number)}  # TensorFlow counts on
        try:
            return as_source(counted, request.metadata, True, request.group)
        except InvalidArgumentError as error:
            if self._saver.store.object_graph:
                raise
            as_source(tensors, request.metadata, False, request.group)  # it may be wrong anyway
            raise InvalidArgumentError(
                f"{self._saver.store.folder.location}: TensorFlow could not resume from step "
                f"{self.step.number}, which can have no object graph like the steps before it; "
                f"save to a new folder, or mend the state: {error}"
            ) from None
