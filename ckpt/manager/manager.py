"""`CheckpointManager`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from numbers import Real
from typing import Any, Literal, NamedTuple, overload

import numpy as np

from ckpt.api.load_tree import tree_reader
from ckpt.api.opening import read_afresh
from ckpt.api.restore import restore_from
from ckpt.api.save import group_of
from ckpt.core.group import Group
from ckpt.core.progress import Progress
from ckpt.core.selection import Patterns, reusable
from ckpt.core.sizes import parse_size
from ckpt.core.source import Source
from ckpt.edits.names.rekey import selected
from ckpt.edits.names.rename import Rename
from ckpt.errors import InvalidArgumentError, KeyNotFoundError
from ckpt.fs.location import Location
from ckpt.fs.resolving.resolve import PathLike, StorageOptions, resolve
from ckpt.manager.lineage import Lineage
from ckpt.manager.recorded_steps import RecordedSteps
from ckpt.manager.retention import Best, Finite, Last, Multiples, Retention, Spaced, is_bad
from ckpt.manager.step_choice import latest_step, read_step
from ckpt.manager.step_commit import Recorder
from ckpt.manager.step_folder import Folder
from ckpt.manager.step_metrics import Metrics, add_metrics, as_numbers, without_marks
from ckpt.manager.step_reader import read_with, verify_own_share
from ckpt.manager.step_saver import StepRequest, StepSaver
from ckpt.manager.step_store import StepStore, step_number, whole_number
from ckpt.manager.uploader import Uploader
from ckpt.restoring.restore import Restoring
from ckpt.saving.background import IfBusy
from ckpt.storage.options import SaveOptions
from ckpt.tensorflow.object_graph_keys import SAVE_COUNTER


class StepsNow(NamedTuple):
    """A manager's steps at one moment."""

    #: The steps in the folder, as `CheckpointManager` gives them.
    latest: int | None
    steps: list[int]
    #: The step that this manager is writing in the background.
    saving: int | None
    #: The steps that are safe in `staging_dir` and wait for their upload, oldest first.
    staged: list[int]


class _Default(str):
    """A setting that the user did not give, so the folder's own comes first."""


class DefaultCount(int):
    """A count that the user did not give, so a trainer's own comes first."""


_FIVE = DefaultCount(5)
_LOSS: Any = _Default("loss")
_MIN: Any = _Default("min")


class CheckpointManager:
    """Numbered steps in one folder, laid out as by TensorFlow's manager.

    A step stays while it is one of the last `max_to_keep` saved (None keeps all), of the
    `keep_best` best by `best_metric`, or of the last `keep_finite` with no NaN or infinity.
    `keep_every_n_steps` and `keep_every_n_hours` keep steps for good. With `staging_dir`, a step is
    written there first and uploaded behind the caller, if need be by the next manager after a
    restart. Steps are called `name-N`; the other arguments are those of `ckpt.save`. Any number of
    processes may read the folder.

    With `incremental`, a step shares with the one before it whatever has not changed, and is still
    a whole bundle. Each step verifies a part of what it shares, and is written in full if that is
    damaged. Every `full_every`th step shares nothing, which limits the reach of damage.

    Where they are not given, `best_metric` and `best_mode` are those that the folder was saved with
    last. A run whose latest step has an object graph keeps it, even without `object_graph`.

    A step with a NaN or an infinity in its weights is still saved, but ranks last for `keep_best`
    and never pushes out the last step without. `keep_finite` goes by every tensor, but by no
    Python float, since a scheduler's best loss starts as infinity. A step that was found damaged
    does not count towards `max_to_keep` or `keep_best`.

    A staged step is dropped only if retention would delete it anyway. Several runs may share a
    `staging_dir`, even if they have the same path.

    Where there are file locks, several managers may save to one folder, even the same steps.

    A state that is split among JAX's processes makes each call one by all of them. PyTorch's ranks
    call `ckpt.distributed.torch`. Several processes cannot save with `staging_dir`,
    `max_shard_size` or an object graph, and are refused.
    """

    #: Set only in the twin that `with_group` makes.
    _group: Group | None = None

    def __init__(
        self,
        directory: PathLike,
        max_to_keep: int | None = _FIVE,
        *,
        keep_every_n_steps: int | None = None,
        keep_every_n_hours: float | None = None,
        keep_best: int = 0,
        best_metric: str = _LOSS,
        best_mode: Literal["min", "max"] = _MIN,
        keep_finite: int = 0,
        staging_dir: PathLike | None = None,
        incremental: bool = False,
        full_every: int | None = None,
        name: str = "ckpt",
        object_graph: bool = False,
        durable: bool = True,
        max_shard_size: int | str | None = None,
        block_checksums: bool | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        if not isinstance(name, str) or not name or set(name) & set("/\\\0"):
            raise InvalidArgumentError(f"name must be the start of a file name, not {name!r}")
        if best_mode not in ("min", "max"):
            raise InvalidArgumentError(f"best_mode must be 'min' or 'max', not {best_mode!r}")
        hours = keep_every_n_hours
        if hours is not None and not (isinstance(hours, Real) and hours > 0):
            raise InvalidArgumentError(f"keep_every_n_hours must be over 0 or None, not {hours!r}")
        keep_best = whole_number("keep_best", keep_best, 0)
        retention = Retention(
            Last(_count("max_to_keep", max_to_keep)),
            Best(keep_best) if keep_best else None,
            Finite(whole_number("keep_finite", keep_finite, 0)),
            Multiples(_count("keep_every_n_steps", keep_every_n_steps)),
            Spaced(hours),
        )
        shard_size = None if max_shard_size is None else parse_size(max_shard_size)
        options = SaveOptions(True, durable, shard_size, block_checksums)
        folder = Folder(resolve(directory, storage_options), name)
        if full_every is not None and not incremental:
            raise InvalidArgumentError(
                "every step is full already; full_every needs incremental=True"
            )
        full_every = _count("full_every", full_every)
        lineage = Lineage(folder, full_every, retention.last.count) if incremental else None
        recorded = RecordedSteps(folder, retention, set(), _given(best_metric), _given(best_mode))
        recorder = Recorder(folder, recorded, durable)
        store = StepStore(folder, options, recorder, object_graph, lineage)
        uploader = None if staging_dir is None else Uploader(resolve(staging_dir), store)
        self._store, self._recorded_steps, self._saver = store, recorded, StepSaver(store, uploader)
        self._max_to_keep = max_to_keep

    def __repr__(self) -> str:
        return f"<CheckpointManager {self._store.folder.location}>"

    def __enter__(self) -> CheckpointManager:
        return self

    def __exit__(self, *exception: object) -> None:
        self._saver.slot.release()
        self.wait()

    @property
    def steps(self) -> list[int]:
        """The steps in the folder now, in rising order."""
        return sorted(self._saver.settled().survey().steps)

    @property
    def latest(self) -> int | None:
        """The step that was saved last, whatever its number."""
        folder = self._saver.settled()
        return latest_step(folder, folder.survey())

    @property
    def best(self) -> int | None:
        """The step in the folder with the best `best_metric`, if any has it."""
        steps = self._recorded_steps.scored(self._saver.settled().survey())
        ranked = self._recorded_steps.best().ranked(steps)
        return ranked[0].number if ranked else None

    @property
    def bad_steps(self) -> list[int]:
        """The steps with NaN or infinity in a metric or a weight, or that `keep_finite` faults."""
        steps = self._recorded_steps.scored(self._saver.settled().survey())
        return [step.number for step in steps if is_bad(step.metrics or {})]

    def peek(self) -> StepsNow:
        """`latest` and `steps` without waiting for the background save, and what is on its way."""
        saving, staged = self._saver.under_way()  # first, so that a step in transit is seen
        survey = self._store.folder.survey()
        return StepsNow(
            latest_step(self._store.folder, survey), sorted(survey.steps), saving, staged
        )

    def metrics(self, step: int) -> dict[str, float]:
        """The metrics that a step was saved with, and those added since."""
        step = step_number(step)
        folder = self._saver.settled()
        return without_marks(read_step(folder, step, lambda _: folder.metrics_of(step)))

    def add_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        """Add to a step's metrics or change them, from any process. Retention then goes by them.

        A step that was saved with None for `best_metric` stays until that metric arrives.
        """
        step, scores = step_number(step), as_numbers(metrics)
        self._saver.wait_for(step)
        add_metrics(self._store.folder, step, scores, self._store.options.durable)

    def path(self, step: int) -> str:
        """Where a step is or would be written, for `ckpt.open` and the like."""
        return self._store.destination(step).path

    def save(
        self,
        step: int,
        tensors: object,
        *,
        metrics: Metrics | None = None,
        metadata: Mapping[str, str] | None = None,
        progress: Progress = False,
        if_busy: Literal["wait", "replace"] = "wait",
    ) -> str:
        """Write a step, make it the latest, apply retention, and return the step's path.

        With `staging_dir` it returns once the step is safe there, and the rest follows behind.
        """
        group = self._group or group_of(tensors)
        request = StepRequest(group, step, tensors, metrics, metadata, progress, if_busy)
        return self._saver.save(request)

    @overload
    def save_async(
        self,
        step: int,
        tensors: object,
        *,
        metrics: Metrics | None = ...,
        metadata: Mapping[str, str] | None = ...,
        progress: Progress = ...,
        if_busy: Literal["wait", "replace"] = ...,
    ) -> Future[str]: ...

    @overload
    def save_async(
        self,
        step: int,
        tensors: object,
        *,
        metrics: Metrics | None = ...,
        metadata: Mapping[str, str] | None = ...,
        progress: Progress = ...,
        if_busy: IfBusy,
    ) -> Future[str] | None: ...

    def save_async(
        self,
        step: int,
        tensors: object,
        *,
        metrics: Metrics | None = None,
        metadata: Mapping[str, str] | None = None,
        progress: Progress = False,
        if_busy: IfBusy = "wait",
    ) -> Future[str] | None:
        """`save`, behind the caller. The future is done when the step is in the folder.

        One save is in flight at a time. If there is one, `if_busy` says whether to "wait" for it,
        to "skip" this one and return None, or to "replace" it. A step that `keep_best` or
        `keep_every_n_steps` will keep is waited for, and never replaced.
        """
        group = self._group or group_of(tensors)
        request = StepRequest(group, step, tensors, metrics, metadata, progress, if_busy)
        return self._saver.save_async(request)

    def wait(self) -> None:
        """Wait for the background save, and raise its error unless its future has given it.

        With `staging_dir`, also see every staged step into the folder, or raise why that fails.
        """
        self._saver.wait()

    @contextmanager
    def writing(self, step: int, *, metrics: Metrics | None = None) -> Iterator[str]:
        """Give the path of a step for something else to write, such as many workers.

        The step is recorded, and retention applied, if the block commits a bundle at that path and
        ends without an error. Until then readers do not see it, and clean-up leaves it alone.

        Use it in one process only. The block's own writer decides how the step is written, and it
        goes straight to the folder, after any that are staged. If the step exists, what the block
        commits replaces it before it can be checked.
        """
        with self._saver.writing(step_number(step), metrics) as prefix:
            yield prefix.url

    def restore(
        self,
        into: object,
        step: int | None = None,
        *,
        include: Patterns = None,
        exclude: Patterns = None,
        rename: Rename | None = None,
        strict: bool = True,
        cast: bool = False,
        progress: Progress = False,
    ) -> int | None:
        """`ckpt.restore` a step and return its number, or None if there is no step at all.

        By default that is the newest step that verifies and whose weights have not gone NaN. Any
        other is passed with a warning.

        With `strict=False` or filters a step is verified first, and so read twice, because an
        earlier one might not overwrite all that a damaged one left. A step that does not fit is an
        error, and no older one is tried. So is a folder that holds only other checkpoints.
        """
        group, filters = self._group or group_of(into), (reusable(include), reusable(exclude))
        restoring = Restoring(group, into, *filters, rename, strict, cast, progress)

        def verify_share(source: Source) -> None:
            with suppress(KeyNotFoundError):  # only the restore knows a variable's second name
                source = selected(source, *filters)
            verify_own_share(group, source)

        def read(prefix: Location) -> None:
            # A whole restore overwrites all that a damaged step left in `into`. Others may not.
            if step is None and (not strict or any(filters)):
                group.together(partial(read_afresh, prefix, verify_share))
            restore_from(prefix, restoring)

        with restoring.naming_overwritten():
            found = read_with(group, self._saver, step, read)
        return None if found is None else found[0]

    def load_tree(
        self,
        step: int | None = None,
        *,
        like: object = None,
        native: bool = False,
        include: Patterns = None,
        exclude: Patterns = None,
        rename: Rename | None = None,
        cast: Any = False,
        mmap: bool = False,
        progress: Progress = False,
    ) -> tuple[int, Any] | None:
        """As `restore`, but gives the step's number and its `ckpt.load_tree`."""
        group = self._group or group_of(like)
        read = tree_reader(group, like, native, include, exclude, rename, cast, progress, mmap)
        found = read_with(group, self._saver, step, read)
        if found and like is None and self._store.writes_graph and isinstance(found[1], dict):
            counter = (tree := found[1]).get(SAVE_COUNTER)
            if isinstance(counter, np.ndarray | np.generic) and np.array_equal(counter, found[0]):
                del tree[SAVE_COUNTER]  # the manager's own: saved again, it would be stale
        return found


def with_group(manager: CheckpointManager, group: Group) -> CheckpointManager:
    """A twin of the manager, with the same steps and saves, whose calls all ranks make together."""
    twin = object.__new__(CheckpointManager)
    vars(twin).update(vars(manager), _group=group)
    return twin


def _given(setting: str) -> str | None:
    return None if isinstance(setting, _Default) else setting


def _count(name: str, value: int | None) -> int | None:
    return None if value is None else whole_number(name, value, 1)
