"""Adding a step to a folder and deleting old ones, such that a kill at any point is harmless.

1. Lock the step. If it is new, mark it as pending. Write its metrics, then the step.
2. Lock the folder. Mark the steps that retention lets go.
3. Swap the state file. This commits. Remove the new step's marker, and unlock.
4. Lock each marked step that is still not recorded, and delete it: index, data, metrics, marker.

Only the holder of a step's lock records or deletes it, so managers never undo each other's work.
A marked step whose writer is dead is litter, unless it is whole: then anyone may have written it,
and it joins the others in retention's care. An unmarked step may be the user's, and stays.
"""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace

from ckpt.core.geometry import region_of, whole
from ckpt.errors import AbortedError, DataLossError, Error, PathNotFoundError, UnimplementedError
from ckpt.formats.bundle.file_names import delete_bundle, prefix_of
from ckpt.formats.bundle.reader import Bundle
from ckpt.fs.contract import WriteOptions
from ckpt.fs.location import Location
from ckpt.fs.markers import hold_name
from ckpt.storage.commit.temp_files import is_litter
from ckpt.tensorflow.state_file import State, locate, write_state
from ckpt.training.retention import Best, Retention, Step, Verdict
from ckpt.training.step_folder import INDEX, METRICS, PENDING, REPLACING, Folder, Survey, warn

_MARKER = WriteOptions(durable=False)  # empty, so syncing the folder is enough
#: Without locks, a higher step younger than this may be the work of a manager that is ahead.
_RIVAL_SECONDS = 3600


@dataclass
class Recorder:
    folder: Folder
    retention: Retention
    durable: bool
    #: The steps that a restore found damaged.
    damaged: set[int]
    #: What the user said of the best step. The folder's rule fills in the rest.
    best_metric: str | None = None
    best_mode: str | None = None
    #: What was last recorded, in case another program replaces the state file.
    _written: State | None = field(default=None, init=False)

    @contextmanager
    def adding(self, step: int, metrics: Mapping[str, float]) -> Iterator[Location]:
        """Give the step's prefix, and record it if the block writes it without raising."""
        prefix = self.folder.prefix(step)
        self.folder.location.make_dirs(durable=self.durable)
        with ExitStack() as held:
            alone = hold_name(prefix, held)
            # A step that is there already is replaced in one go, and is no litter if that fails.
            replaces = prefix.with_ending(INDEX).exists()
            with self._replacing(step, metrics) if replaces else self._new(step, metrics, alone):
                yield prefix
            self.damaged.discard(step)
            doomed, strays = self._commit(step, alone)
        for old in doomed | strays:
            try:
                self._clear(old, doomed=old in doomed)
            except Error as error:
                warn(f"saved step {step}, but left step {old} for a later save to delete: {error}")

    @contextmanager
    def _new(self, step: int, metrics: Mapping[str, float], alone: bool) -> Iterator[None]:
        prefix = self.folder.prefix(step)
        self._marker(step).write_bytes(b"", _MARKER)
        try:
            self._sync()
            self.folder.write_metrics(step, metrics, self.durable)
            yield
        except BaseException:
            with suppress(Error):
                if alone:  # or a later save would take it for a good step
                    prefix.with_ending(INDEX).delete(missing_ok=True)
                if prefix.name not in map(prefix_of, self.folder.location.children()):
                    self._delete_notes(step)
            raise

    @contextmanager
    def _replacing(self, step: int, metrics: Mapping[str, float]) -> Iterator[None]:
        self.folder.announce_metrics(step, metrics, self.durable)
        try:
            yield
        except BaseException:
            with suppress(Error):
                self.folder.settle_metrics(step, self.durable)
            raise
        self.folder.write_metrics(step, metrics, self.durable)
        self._sync()
        self.folder.prefix(step).with_ending(REPLACING).delete(missing_ok=True)

    def best(self) -> Best:
        metric, mode = self.folder.best_rule(self.best_metric, self.best_mode)
        return Best(self.retention.best.count if self.retention.best else 0, metric, mode == "max")

    def scored(self, survey: Survey) -> list[Step]:
        """Every step with its metrics, in retention's care or not."""
        read = self.folder.read_metrics
        return [Step(n, 0, read(n, survey), n in self.damaged) for n in sorted(survey.steps)]

    def _history(self, survey: Survey) -> list[Step]:
        """The steps in retention's care, oldest first."""
        state = survey.state
        if state and not _timed(state):
            if self._written:
                state = self._written
            elif unlisted := sorted(survey.steps.keys() - survey.recorded):
                warn(
                    f"{self.folder.state_file} was replaced by something other than a manager, "
                    f"so retention will never delete the steps {unlisted}"
                )
        steps = []
        for name, saved_at in _timed(state):
            number = self.folder.step_of(name)
            if number is not None and survey.steps.get(number) == self.folder.prefix(number):
                steps.append(self._step(number, saved_at, survey))
        return list({step.number: step for step in steps}.values())

    def _step(self, number: int, saved_at: float, survey: Survey) -> Step:
        metrics = self.folder.read_metrics(number, survey) if self.retention.best else {}
        return Step(number, saved_at, metrics, number in self.damaged)

    def _commit(self, step: int, alone: bool) -> tuple[set[int], set[int]]:
        """Returns the steps that retention let go, and the other marked ones that are litter."""
        with ExitStack() as held:
            with suppress(UnimplementedError):
                held.enter_context(self.folder.location.lock())
            survey = self.folder.survey()
            marked = self.folder.having(PENDING, survey.names) - {step}
            orphans = {old for old in marked - survey.steps.keys() if self._take_over(old, held)}
            found = set(filter(self._is_whole, orphans))
            verdict = self._judge(step, found, survey, alone)
            doomed = {old.number for old in verdict.doomed}

            # Left by a kill; it would condemn a step that is about to be preserved.
            stale = (marked.intersection(survey.steps) | found) - doomed
            for old in stale:
                self._marker(old).delete(missing_ok=True)
            for old in doomed - marked:
                self._marker(old).write_bytes(b"", _MARKER)
            if stale or doomed:
                self._sync()
            self._record(verdict, survey)
            with suppress(Error):  # the next save does it
                self._marker(step).delete()
            for old in self.folder.having(REPLACING, survey.names):
                with suppress(Error):
                    if old in orphans or self._take_over(old, held, REPLACING):
                        self.folder.settle_metrics(old, self.durable)
        return doomed, orphans - found

    def _judge(self, step: int, found: set[int], survey: Survey, alone: bool) -> Verdict:
        """Apply retention to the recorded steps, those `found` unrecorded, and the new one."""
        now = time.time()
        steps = [old for old in self._history(survey) if old.number not in (step, *found)]
        for number in sorted(found):
            place = next((at for at, old in enumerate(steps) if old.number > number), len(steps))
            saved_at = steps[place].saved_at if place < len(steps) else now
            steps.insert(place, self._step(number, saved_at, survey))
        steps.append(self._step(step, now, survey))
        # TensorFlow takes charge only of steps later than this.
        since = min(now - 1, survey.state.last_preserved) if survey.state else now - 1
        retention = replace(self.retention, best=self.retention.best and self.best())
        verdict = retention.judge(steps, since)
        if alone:
            return verdict
        # Two managers that each deleted the other's step would leave none.
        rivals = [
            s for s in verdict.doomed if s.number > step and now - s.saved_at < _RIVAL_SECONDS
        ]
        doomed = [old for old in verdict.doomed if old not in rivals]
        return replace(verdict, kept=rivals + verdict.kept, doomed=doomed)

    def _record(self, verdict: Verdict, survey: Survey) -> None:
        if self.best_metric is not None or self.best_mode is not None:
            rule = self.folder.best_rule(self.best_metric, self.best_mode)
            self.folder.store_rule(rule, self.durable)
        if survey.state_fault:
            spare = self.folder.state_file.with_ending(".unreadable")
            self.folder.state_file.copy(spare)
            warn(f"{survey.state_fault}. It is replaced, and kept as {spare.name}")
        entries = self._entries_of_others(survey)
        entries += [(self.folder.prefix(s.number).name, s.saved_at) for s in verdict.kept]
        names, times = zip(*entries, strict=True)
        state = State(names[-1], names, times, verdict.last_preserved)
        write_state(self.folder.state_file, state, durable=self.durable)
        self._written = state

    def _entries_of_others(self, survey: Survey) -> list[tuple[str, float]]:
        """What managers of other names keep in this folder stays in their care."""
        others = [entry for entry in _timed(survey.state) if self.folder.step_of(entry[0]) is None]
        bare = [(locate(self.folder.location, name)[0].name, saved_at) for name, saved_at in others]
        return [(name, saved_at) for name, saved_at in bare if name + INDEX in survey.names]

    def _take_over(self, step: int, held: ExitStack, sign: str | None = PENDING) -> bool:
        """Lock a step unless its writer is alive. Without locks, its `sign` must be old."""
        prefix = self.folder.prefix(step)
        try:
            locked = hold_name(prefix, held, wait=False)
            return locked or sign is None or is_litter(prefix.with_ending(sign))
        except (AbortedError, PathNotFoundError):
            return False

    def _is_whole(self, step: int) -> bool:
        try:
            check_whole(self.folder.prefix(step))
        except (DataLossError, PathNotFoundError):
            return False
        return True

    def _clear(self, step: int, *, doomed: bool) -> None:
        """Delete a marked step, unless someone is writing it or has recorded it meanwhile."""
        with suppress(PathNotFoundError), ExitStack() as held:
            if not self._take_over(step, held, None if doomed else PENDING):
                return
            survey = self.folder.survey()
            if (
                self._marker(step).name in survey.names
                and survey.state
                and step not in survey.steps
            ):
                delete_bundle(self.folder.prefix(step), durable=self.durable)
                self._delete_notes(step)

    def _delete_notes(self, step: int) -> None:
        self.folder.prefix(step).with_ending(METRICS).delete(missing_ok=True)
        self._sync()
        self._marker(step).delete()

    def _sync(self) -> None:
        """A power cut may keep a later change and lose an earlier one, such as a marker."""
        if self.durable:
            self.folder.location.sync()

    def _marker(self, step: int) -> Location:
        return self.folder.prefix(step).with_ending(PENDING)


def check_whole(prefix: Location) -> None:
    """Raise unless the bundle has all its data files at full size, and no tensor has a gap."""
    with closing(Bundle(prefix)) as bundle:
        bundle.check_sizes(bundle.infos())
        for key, info in bundle.infos().items():
            if info.slices:
                bundle.check_cover(key, region_of(whole(info.shape)))


def _timed(state: State | None) -> Collection[tuple[str, float]]:
    """A state file with no times was not written by a manager, so its steps are the user's."""
    if state is None or len(state.paths) != len(state.timestamps):
        return []
    return list(zip(state.paths, state.timestamps, strict=True))
