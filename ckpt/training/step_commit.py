"""Adding a step to a folder and deleting old ones, such that a kill at any point is harmless.

1. Mark the new step as pending, and hold the marker's lock. Write the step, then its metrics.
2. Mark the steps that retention lets go.
3. Swap the state file. This commits.
4. Remove the new step's marker. Delete each marked step: index, data, metrics, marker.

So the files of a marked step that the state file does not name are the manager's own litter, once
their writer is dead. Nothing else is ever deleted: an unmarked step may be the user's.
"""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from ckpt.errors import AbortedError, Error, PathNotFoundError, UnimplementedError
from ckpt.formats.bundle.file_names import delete_bundle, prefix_of
from ckpt.fs.contract import WriteOptions
from ckpt.fs.location import Location
from ckpt.fs.markers import hold_marker
from ckpt.storage.commit.temp_files import is_litter
from ckpt.tensorflow.state_file import State, locate, write_state
from ckpt.training.retention import Retention, Step
from ckpt.training.step_folder import INDEX, METRICS, PENDING, Folder, Survey, warn

_MARKER = WriteOptions(durable=False)  # empty, so syncing the folder is enough


@dataclass(frozen=True)
class Recorder:
    folder: Folder
    retention: Retention
    durable: bool
    #: The steps that a restore found damaged.
    damaged: set[int]

    @contextmanager
    def adding(self, step: int, metrics: Mapping[str, float]) -> Iterator[Location]:
        """Give the step's prefix, and record it if the block writes it without raising."""
        prefix = self.folder.prefix(step)
        self.folder.location.make_dirs(durable=self.durable)
        with ExitStack() as held:
            # A step that is there already is replaced in one go, and is no litter if that fails.
            if not prefix.with_ending(INDEX).exists() or self._marker(step).exists():
                _claim(self._marker(step), held)
                self._sync()
            try:
                yield prefix
            except BaseException:
                with suppress(Error):
                    if prefix.name not in map(prefix_of, self.folder.location.children()):
                        self._marker(step).delete()
                raise
            self.folder.write_metrics(step, metrics, self.durable)
            self.damaged.discard(step)
            doomed, strays = self._commit(step)
        for old in doomed | strays:
            try:
                self._clear(old, doomed=old in doomed)
            except Error as error:
                warn(f"saved step {step}, but left step {old} for a later save to delete: {error}")

    def scored(self, survey: Survey) -> list[Step]:
        """Every step that has metrics, in retention's care or not."""
        numbers = sorted(self.folder.having(METRICS, survey.names).intersection(survey.steps))
        return [Step(n, 0, self.folder.read_metrics(n), n in self.damaged) for n in numbers]

    def _history(self, survey: Survey) -> list[Step]:
        """The steps in retention's care, oldest first."""
        steps = []
        for name, saved_at in _timed(survey.state):
            number = self.folder.step_of(name)
            if number is not None and survey.steps.get(number) == self.folder.prefix(number):
                steps.append(self._step(number, saved_at, survey))
        return list({step.number: step for step in steps}.values())

    def _step(self, number: int, saved_at: float, survey: Survey) -> Step:
        ranked = self.retention.best and self.folder.prefix(number).name + METRICS in survey.names
        metrics = self.folder.read_metrics(number) if ranked else {}
        return Step(number, saved_at, metrics, number in self.damaged)

    def _commit(self, step: int) -> tuple[set[int], set[int]]:
        """Returns the steps that retention let go, and the other marked ones."""
        with ExitStack() as held:
            with suppress(UnimplementedError):
                held.enter_context(self.folder.location.lock())
            survey, now = self.folder.survey(), time.time()
            steps = [old for old in self._history(survey) if old.number != step]
            steps.append(self._step(step, now, survey))
            # TensorFlow takes charge only of steps later than this.
            since = min(now - 1, survey.state.last_preserved) if survey.state else now - 1
            verdict = self.retention.judge(steps, since)

            marked = self.folder.having(PENDING, survey.names) - {step}
            doomed = {old.number for old in verdict.doomed}
            # Left by a kill; it would condemn a step that is about to be preserved.
            stale = marked.intersection(survey.recorded, survey.steps) - doomed
            for old in stale:
                self._marker(old).delete(missing_ok=True)
            for old in doomed - marked:
                self._marker(old).write_bytes(b"", _MARKER)
            if stale or doomed:
                self._sync()
            if survey.state_fault:
                spare = self.folder.state_file.with_ending(".unreadable")
                self.folder.state_file.copy(spare)
                warn(f"{survey.state_fault}. It is replaced, and kept as {spare.name}")

            entries = self._entries_of_others(survey)
            entries += [(self.folder.prefix(s.number).name, s.saved_at) for s in verdict.kept]
            names, times = zip(*entries, strict=True)
            state = State(names[-1], names, times, verdict.last_preserved)
            write_state(self.folder.state_file, state, durable=self.durable)
        with suppress(Error):  # the next save removes it
            self._marker(step).delete()
        return doomed, marked - doomed - stale

    def _entries_of_others(self, survey: Survey) -> list[tuple[str, float]]:
        """What managers of other names keep in this folder stays in their care."""
        others = [entry for entry in _timed(survey.state) if self.folder.step_of(entry[0]) is None]
        bare = [(locate(self.folder.location, name)[0].name, saved_at) for name, saved_at in others]
        return [(name, saved_at) for name, saved_at in bare if name + INDEX in survey.names]

    def _clear(self, step: int, *, doomed: bool) -> None:
        """Delete a marked step, unless its writer may be alive or has recorded it meanwhile."""
        marker, prefix = self._marker(step), self.folder.prefix(step)
        with suppress(AbortedError, PathNotFoundError), ExitStack() as held:
            try:
                held.enter_context(marker.lock(wait=False))
            except UnimplementedError:
                if not doomed and not is_litter(marker):
                    return
            if not doomed and not _is_abandoned(step, marker, self.folder.survey()):
                return
            delete_bundle(prefix, durable=self.durable)
            prefix.with_ending(METRICS).delete(missing_ok=True)
            self._sync()
            marker.delete()

    def _sync(self) -> None:
        """A power cut may keep a later change and lose an earlier one, such as a marker."""
        if self.durable:
            self.folder.location.sync()

    def _marker(self, step: int) -> Location:
        return self.folder.prefix(step).with_ending(PENDING)


def _is_abandoned(step: int, marker: Location, survey: Survey) -> bool:
    return marker.name in survey.names and survey.state is not None and step not in survey.steps


def _timed(state: State | None) -> Collection[tuple[str, float]]:
    """A state file with no times was not written by a manager, so its steps are the user's."""
    if state is None or len(state.paths) != len(state.timestamps):
        return []
    return list(zip(state.paths, state.timestamps, strict=True))


def _claim(marker: Location, held: ExitStack) -> None:
    """Show that a writer is alive: by a lock, or where there are none by a fresh marker."""
    was_there = False

    def make() -> Location:
        nonlocal was_there
        # Replacing a marker would take it from under the lock of a writer that is alive.
        if not (was_there := marker.exists()):
            marker.write_bytes(b"", _MARKER)
        return marker

    if not hold_marker(make, held) and was_there:
        marker.write_bytes(b"", _MARKER)
