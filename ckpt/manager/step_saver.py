"""`StepSaver`: a manager's saves, blocking or not, straight to its folder or through staging."""

from __future__ import annotations

import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, TypeVar

import numpy as np

from ckpt.api.checkpoint import as_source
from ckpt.core.progress import Progress
from ckpt.core.source import Source
from ckpt.errors import FailedPreconditionError, InvalidArgumentError
from ckpt.formats.bundle.reader import Bundle
from ckpt.fs.location import Location
from ckpt.manager.step_commit import Recorder, check_whole
from ckpt.manager.step_folder import Folder, warn
from ckpt.manager.step_metrics import Metrics, Scores, marked, scores_to_save, warn_if_bad
from ckpt.manager.step_store import StepStore, step_number
from ckpt.manager.uploader import Uploader
from ckpt.saving.background import BackgroundSave, IfBusy, SaveSlot
from ckpt.tensorflow.object_graph_keys import SAVE_COUNTER, variable_key

_Result = TypeVar("_Result")
_COUNTER_KEYS = SAVE_COUNTER, variable_key((SAVE_COUNTER,))
_Metadata = Mapping[str, str] | None


class StepSaver:
    def __init__(self, store: StepStore, recorder: Recorder, staging_dir: Location | None) -> None:
        self._store, self._recorder, self._recorded_steps = store, recorder, recorder.recorded_steps
        self.checks_tensors = bool(self._recorded_steps.retention.finite.count)
        self.slot = SaveSlot()
        self.step_in_slot: int | None = None
        self._uploader: Uploader | None = None
        if staging_dir:
            self._uploader = Uploader(staging_dir, store, self._recorded_steps, self._record)
        #: The (thread, step) of each write under way.
        self._writers: set[tuple[int, int]] = set()

    @property
    def stages(self) -> bool:
        return self._uploader is not None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_writers": set()}

    def save(
        self,
        step: int,
        tensors: object,
        metrics: Metrics | None,
        metadata: _Metadata,
        progress: Progress,
        if_busy: IfBusy,
    ) -> None:
        source, write = self._prepare(step, tensors, metrics, metadata, progress, if_busy)
        try:
            if self._uploader:
                self._uploader.wait_for_staging()
                self._uploader.upload(step, write(source))
            else:
                self._store.settled()
                write(source)
        except (KeyboardInterrupt, SystemExit) as interrupt:
            # If it came just as a `with` block began or ended, its frames still hold the step's
            # lock, and a last save from the caller's `except` block would be refused.
            traceback.clear_frames(interrupt.__traceback__)
            raise

    def save_async(
        self,
        step: int,
        tensors: object,
        metrics: Metrics | None,
        metadata: _Metadata,
        progress: Progress,
        if_busy: IfBusy,
    ) -> BackgroundSave | None:
        if self.slot.skips(if_busy):
            return None
        source, write = self._prepare(step, tensors, metrics, metadata, progress, if_busy)
        submit = self._uploader.submit if self._uploader else partial(self._store.submit, step)
        self.step_in_slot = step
        saving = self.slot.start(self._store.folder.prefix(step), source, write, submit)
        return self._uploader.upload(step, saving) if self._uploader else saving

    @contextmanager
    def writing(self, step: int, metrics: Metrics | None) -> Iterator[Location]:
        scores, folder = self.checked(step, metrics), self._store.folder
        self.slot.make_way("wait")
        self.wait()
        with self.adding(step, scores):
            yield folder.prefix(step)
            check_whole(folder.prefix(step))  # no good step may be deleted for a bad one
            if self.checks_tensors:
                with closing(Bundle(folder.prefix(step))) as bundle:
                    scores.update(marked(scores, step, bundle))
                folder.write_metrics(step, scores, self._recorder.durable)

    def wait(self) -> None:
        if self._uploader:
            self._uploader.wait_for_staging()
            self._uploader.drain()
        self._store.settled()
        self.slot.raise_unheard()

    def wait_for(self, step: int) -> None:
        """Wait only if this step is on its way to the folder."""
        saving, staged = self.under_way()
        if step == saving or step in staged:
            self.settled()

    def settled(self) -> Folder:
        """The folder, once the background saves and uploads have ended."""
        if self._uploader:
            self._uploader.resume()
        return self._store.settled()

    def under_way(self) -> tuple[int | None, list[int]]:
        """The step that is being written in the background, and those that are staged."""
        last = self.slot.last
        saving = self.step_in_slot if last and last.in_flight else None
        staged = self._uploader.staged.listed() if self._uploader else []
        return saving, [each.step for each in staged]

    def read(
        self, step: int | None, read: Callable[[Location], _Result]
    ) -> tuple[int, _Result] | None:
        """As `StepStore.read`, but a step that is staged is read from there, with no wait."""
        folder, step = self._store.folder, None if step is None else step_number(step)
        warns = self.checks_tensors and step is None
        if self._uploader and (staged := self._uploader.read(step, read)):
            self._uploader.resume()
            if warns:
                warn_if_bad(folder, staged[0].step, staged[0].metrics)
            return staged[0].step, staged[1]
        if self._uploader and step is None:
            self._uploader.drain()  # or an older step could pass for the newest
        if (found := self._store.read(step, read)) and warns:
            warn_if_bad(folder, found[0], folder.read_metrics(found[0]))
        return found

    def _prepare(
        self,
        step: int,
        tensors: object,
        metrics: Metrics | None,
        metadata: _Metadata,
        progress: Progress,
        if_busy: IfBusy,
    ) -> tuple[Source, Callable[[Source], str]]:
        """A bad call is refused before it can cost the save in flight."""
        scores, source = self.checked(step, metrics), self._source(step, tensors, metadata)
        self.slot.make_way(if_busy)
        uploader = self._uploader
        replacing = uploader is not None and uploader.make_way(if_busy == "replace")

        def write(values: Source) -> str:
            notes = marked(scores, step, values) if self.checks_tensors else scores
            if uploader is None:
                return self._record(step, values, notes, progress=progress)
            with self._noting_writer(step):
                return uploader.stage(step, values, notes, progress, replacing)

        return source, write

    def _record(
        self,
        step: int,
        source: Source,
        scores: Scores,
        saved_at: float | None = None,
        progress: Progress = False,
    ) -> str:
        """Write a step to the manager's folder, and record it."""
        with (
            self.adding(step, scores, saved_at) as tidy,
            self._store.saving(step, tidy=tidy) as target,
        ):
            return target.write(source, progress)

    @contextmanager
    def adding(self, step: int, scores: Scores, saved_at: float | None = None) -> Iterator[bool]:
        with self._noting_writer(step), self._recorder.adding(step, scores, saved_at) as tidy:
            yield tidy

    @contextmanager
    def _noting_writer(self, step: int) -> Iterator[None]:
        self._writers.add(writer := (threading.get_ident(), step))
        try:
            yield
        finally:
            self._writers.discard(writer)

    def checked(self, step: int, metrics: Metrics | None) -> Scores:
        if (threading.get_ident(), step) in self._writers:  # it would wait for its own lock
            raise FailedPreconditionError(
                f"{self._store.folder.location}: this thread is already writing step {step}; "
                "a signal handler should set a flag, and leave the saving to the training loop"
            )
        return scores_to_save(metrics, self._recorded_steps)

    def _source(self, step: int, tensors: object, metadata: _Metadata) -> Source:
        if not self._store.writes_graph:
            return as_source(tensors, metadata)
        counted = tensors
        if isinstance(tensors, dict) and tensors.keys().isdisjoint(_COUNTER_KEYS):
            counted = {**tensors, SAVE_COUNTER: np.int64(step)}  # TensorFlow numbers on from it
        try:
            return as_source(counted, metadata, object_graph=True)
        except InvalidArgumentError as error:
            if self._store.object_graph:
                raise
            source = as_source(tensors, metadata)
            warn(f"step {step} gets no object graph, unlike the steps before it: {error}")
            return source
