"""`Uploader`: a step goes to the staging folder first, and from there to the manager's.

A staged step is deleted only once it is recorded there, or a later one has made it needless. So
whatever a kill or an outage leaves is uploaded by the next save, or by the next manager.
"""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from ckpt.core.source import read_through
from ckpt.errors import AbortedError, DataLossError, Error, PathNotFoundError
from ckpt.formats.bundle.reader import Bundle
from ckpt.fs.abandoning import stop_if_abandoned
from ckpt.fs.location import Location
from ckpt.manager.retention import Step
from ckpt.manager.staged_steps import Staged, StagedSteps
from ckpt.manager.step_folder import INDEX, warn
from ckpt.manager.step_metrics import Scores
from ckpt.manager.step_store import StepStore
from ckpt.saving import save_queue
from ckpt.saving.background import BackgroundSave
from ckpt.saving.destination import Destination
from ckpt.signals import HeldSignals

_Result = TypeVar("_Result")


class Uploader:
    def __init__(self, staging_dir: Location, store: StepStore) -> None:
        self._store, self._recorded_steps = store, store.recorder.recorded_steps
        self.staged = StagedSteps(staging_dir, store.folder, store.options.durable)
        self._uploads: list[_Upload] = []
        #: When each step that this manager staged, and has not uploaded, was saved.
        self._own: set[float] = set()
        self._resumed = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_uploads": []}  # they stay with their process

    def submit(self, job: Callable[[], None]) -> None:
        """Run a write to the staging folder in the background, without waiting for any upload."""
        Destination.at_prefix(self.staged.location).submit(job)

    def wait_for_staging(self) -> None:
        save_queue.wait_for(self.staged.location)

    def make_way(self, replacing: bool) -> bool:
        """Whether the next step replaces those that are staged. If so, their uploads stop."""
        uploads = [upload for upload in self._uploads if upload.in_flight]
        replacing = replacing or any(upload.is_stale for upload in uploads)
        for upload in uploads if replacing else ():
            upload.abandon()
        return replacing

    @contextmanager
    def staging(self, step: int, scores: Scores, replacing: bool) -> Iterator[Destination]:
        """Give a destination in the staging folder to a block that writes the step."""
        self._own.add(saved_at := time.time())
        with self.staged.adding(step, saved_at, scores) as new:
            yield Destination.at_prefix(new.prefix, self._store.options)
        with suppress(Error):  # a step that is not removed only costs a needless upload
            older = [each for each in self.staged.listed() if each.serial < new.serial]
            for each in older if replacing else self._needless(older, new):
                for upload in self._uploads:
                    if upload.staged_path == each.prefix.url:
                        upload.abandon()
                self._remove(each)

    def upload(self, step: int, staging: BackgroundSave | str) -> BackgroundSave:
        """Upload, behind the caller, a step that is staged or is being staged."""
        upload = _Upload(self._store.folder.prefix(step), staging, partial(self._finish, step))
        with HeldSignals():
            self._store.submit(step, upload.run)
            self._uploads = [*(each for each in self._uploads if each.in_flight), upload]
            self._resumed = True
        return upload

    def resume(self) -> None:
        """Start to upload the steps that an earlier process left staged, once."""
        if not self._resumed:
            self._resumed = True
            if left := self.staged.listed():
                self.upload(left[-1].step, left[-1].prefix.url)

    def drain(self) -> None:
        """Upload in this thread whatever the background has failed to, or raise why it cannot."""
        self.wait_for_staging()
        self._resumed = True
        self._store.settled()
        if left := self.staged.listed():
            self._upload_up_to(left[-1].serial)

    def read(
        self, step: int | None, read: Callable[[Location], _Result]
    ) -> tuple[Staged, _Result] | None:
        """Read the given step, or else the newest, if it is staged and sound."""
        self.wait_for_staging()
        for each in reversed(self.staged.listed()):
            if step in (None, each.step) and not self._is_outdated(each):
                try:
                    return each, read(each.prefix)
                except (DataLossError, PathNotFoundError, AbortedError):
                    break  # the upload has taken it, or will tell of the damage
        return None

    def _finish(self, step: int, staged_path: str) -> str:
        name = os.path.basename(staged_path)
        if name in self._upload_up_to(int(name.partition("-")[0])):
            raise DataLossError(f"{self.staged.location / name} was damaged before its upload")
        return self._store.folder.prefix(step).url

    def _upload_up_to(self, serial: int) -> list[str]:
        """Upload in the order of saving. Returns the names of the steps that were damaged."""
        damaged = []
        with self.staged.turn("upload"):
            while (each := next(iter(self.staged.listed()), None)) and each.serial <= serial:
                stop_if_abandoned()
                if self._is_outdated(each):
                    logging.getLogger("ckpt").info("the run is past the staged step %d", each.step)
                elif not self._send(each):
                    damaged.append(each.prefix.name)
                self._remove(each)
        return damaged

    def _send(self, each: Staged) -> bool:
        """False if the step is damaged. It is verified as it is sent, and so evicts no other."""
        try:
            saving = self._store.saving(each.step, each.metrics, each.saved_at)
            with closing(Bundle(each.prefix)) as bundle, saving as target:
                target.write(bundle)
        except (DataLossError, PathNotFoundError, AbortedError):
            stop_if_abandoned()
            if not each.prefix.with_ending(INDEX).exists():
                return True  # a later save has made it needless
            if (damage := _damage_of(each.prefix)) is None:
                raise
            warn(f"step {each.step} was damaged in the staging folder, and is dropped: {damage}")
            return False
        return True

    def _remove(self, each: Staged) -> None:
        self.staged.remove(each.prefix)
        self._own.discard(each.saved_at)

    def _needless(self, older: list[Staged], new: Staged) -> list[Staged]:
        """The staged steps that retention would delete, but for the oldest: it may be under way."""
        if len(older) < 2:
            return []
        steps = [Step(each.step, each.saved_at, each.metrics) for each in (*older, new)]
        retention = self._recorded_steps.retention
        retention = replace(retention, best=retention.best and self._recorded_steps.known_best())
        doomed = {step.saved_at for step in retention.judge(steps, 0).doomed}
        return [each for each in older[1:] if each.saved_at in doomed]

    def _is_outdated(self, each: Staged) -> bool:
        """Whether a leftover was uploaded after all, or the run has gone past it elsewhere."""
        folder = self._store.folder
        if each.saved_at in self._own or not (state := folder.read_state()[0]):
            return False
        recorded = zip(folder.steps_of(state), state.timestamps, strict=False)
        return any(
            step is not None and step >= each.step and then >= each.saved_at
            for step, then in recorded
        )


class _Upload(BackgroundSave):
    """An upload's future, which also answers for the write to the staging folder before it."""

    def __init__(
        self, target: Location, staging: BackgroundSave | str, finish: Callable[[str], str]
    ) -> None:
        super().__init__(
            target, lambda: finish(staging if isinstance(staging, str) else staging.outcome())
        )
        self._staging = staging

    @property
    def staged_path(self) -> str | None:
        """None until the step is in the staging folder."""
        if isinstance(self._staging, str):
            return self._staging
        return self._staging.path

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        if isinstance(self._staging, BackgroundSave):
            self._staging.heard = True
        return error


def _damage_of(prefix: Location) -> Error | None:
    try:
        with closing(Bundle(prefix)) as bundle:
            read_through(bundle)
    except (DataLossError, PathNotFoundError) as error:
        return error
    return None
