"""`CheckpointManager`."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from numbers import Real
from typing import Any, Literal, TypeVar

import numpy as np

from ckpt.api.load import load_tree, read_afresh
from ckpt.api.progress import Progress
from ckpt.api.save import as_source
from ckpt.core.selection import Patterns, reusable
from ckpt.core.sizes import parse_size
from ckpt.core.source import Source, read_through
from ckpt.edits.rekey import selected
from ckpt.edits.rename import Rename
from ckpt.errors import FailedPreconditionError, InvalidArgumentError
from ckpt.fs.location import Location
from ckpt.fs.resolve import PathLike, StorageOptions, resolve
from ckpt.restoration.restore import restore, tell_of_overwritten
from ckpt.storage.options import SaveOptions
from ckpt.tensorflow.object_graph_keys import SAVE_COUNTER
from ckpt.training.retention import Best, Last, Multiples, Retention, Spaced
from ckpt.training.save_async import BackgroundSave
from ckpt.training.step_choice import read_step
from ckpt.training.step_commit import Recorder, check_whole
from ckpt.training.step_folder import Folder, warn
from ckpt.training.step_store import StepStore, step_number, whole_number

_Result = TypeVar("_Result")
_Scores = dict[str, float]


class _Default(str):
    """A setting that the user did not give, so the folder's own comes first."""


_LOSS: Any = _Default("loss")
_MIN: Any = _Default("min")


class CheckpointManager:
    """Numbered steps in one folder, laid out as by TensorFlow's manager.

    A step stays while it is one of the last `max_to_keep` saved (None keeps all) or of the
    `keep_best` best by `best_metric`. `keep_every_n_steps` and `keep_every_n_hours` keep steps for
    good. Steps are called `name-N`; the other arguments are those of `ckpt.save`. Only saving
    changes the folder, so any number of processes may read it.

    Where they are not given, `best_metric` and `best_mode` are those that the folder was saved with
    last. A run whose latest step has an object graph keeps it, even without `object_graph`.
    """

    def __init__(
        self,
        directory: PathLike,
        max_to_keep: int | None = 5,
        *,
        keep_every_n_steps: int | None = None,
        keep_every_n_hours: float | None = None,
        keep_best: int = 0,
        best_metric: str = _LOSS,
        best_mode: Literal["min", "max"] = _MIN,
        name: str = "ckpt",
        object_graph: bool = False,
        durable: bool = True,
        max_shard_size: int | str | None = None,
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
            Multiples(_count("keep_every_n_steps", keep_every_n_steps)),
            Spaced(hours),
        )
        shard_size = None if max_shard_size is None else parse_size(max_shard_size)
        options = SaveOptions(durable=durable, max_shard_size=shard_size)
        folder = Folder(resolve(directory, storage_options), name)
        self._store = StepStore(folder, options, object_graph, damaged=set())
        self._recorder = Recorder(
            folder, retention, durable, self._store.damaged, _given(best_metric), _given(best_mode)
        )
        self._saving: BackgroundSave | None = None
        #: The (thread, step) of each write under way.
        self._writers: set[tuple[int, int]] = set()

    def __repr__(self) -> str:
        return f"<CheckpointManager {self._store.folder.location}>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_saving": None, "_writers": set()}  # saves stay with their process

    def __enter__(self) -> CheckpointManager:
        return self

    def __exit__(self, *exception: object) -> None:
        self.wait()

    @property
    def steps(self) -> list[int]:
        """The steps in the folder now, in rising order."""
        return sorted(self._store.settled().survey().steps)

    @property
    def latest(self) -> int | None:
        """The step that `restore` tries first: the last saved, whatever its number."""
        return next(iter(self._store.settled().survey().newest_first), None)

    @property
    def best(self) -> int | None:
        """The step in the folder with the best `best_metric`, if any has it."""
        steps = self._recorder.scored(self._store.settled().survey())
        ranked = self._recorder.best().ranked(steps)
        return ranked[0].number if ranked else None

    def metrics(self, step: int) -> dict[str, float]:
        """The metrics that a step was saved with."""
        step = step_number(step)
        folder = self._store.settled()
        return read_step(folder, step, lambda _: folder.read_metrics(step) or {})

    def path(self, step: int) -> str:
        """Where a step is or would be written, for `ckpt.open` and the like."""
        return self._store.destination(step).path

    def save(
        self,
        step: int,
        tensors: object,
        *,
        metrics: Mapping[str, float] | None = None,
        metadata: Mapping[str, str] | None = None,
        progress: Progress = False,
    ) -> str:
        """Write a step, make it the latest, apply retention, and return the step's path."""
        _, source, write = self._prepare(step, tensors, metrics, metadata, progress)
        return write(source)

    def save_async(
        self,
        step: int,
        tensors: object,
        *,
        metrics: Mapping[str, float] | None = None,
        metadata: Mapping[str, str] | None = None,
        progress: Progress = False,
    ) -> Future[str]:
        """`save`, behind the caller. It first waits for the last, so copies never pile up."""
        self._saving = BackgroundSave(*self._prepare(step, tensors, metrics, metadata, progress))
        self._store.submit(step, self._saving.run)
        return self._saving

    def wait(self) -> None:
        """Wait for the background save, and raise its error unless its future has given it."""
        self._store.settled()
        saving, self._saving = self._saving, None
        if saving and saving.done() and not saving.heard and not saving.cancelled():
            saving.result()

    @contextmanager
    def writing(self, step: int, *, metrics: Mapping[str, float] | None = None) -> Iterator[str]:
        """Give the path of a step for something else to write, such as many workers.

        The step is recorded, and retention applied, if the block commits a bundle at that path and
        ends without an error. Until then readers do not see it, and clean-up leaves it alone.
        """
        step, scores = self._ready(step, metrics)
        with self._adding(step, scores) as prefix:
            yield prefix.url
            check_whole(prefix)  # no good step may be deleted for a bad one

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

        By default that is the newest step that verifies: a damaged one is passed with a warning.
        """
        wanted, unwanted = reusable(include), reusable(exclude)
        overwritten: list[str] = []

        def read(prefix: Location) -> None:
            # A whole restore overwrites all that a damaged step left in `into`. Others may not.
            if step is None and (not strict or wanted or unwanted):
                read_afresh(prefix, lambda source: read_through(selected(source, wanted, unwanted)))
            try:
                restore(
                    prefix,
                    into,
                    include=wanted,
                    exclude=unwanted,
                    rename=rename,
                    strict=strict,
                    cast=cast,
                    progress=progress,
                )
            except BaseException as error:
                overwritten.extend(getattr(error, "overwritten", ()))
                raise

        try:
            found = self._store.read(step, read)
        except BaseException as error:  # it must answer for every step that was tried
            names = list(dict.fromkeys(overwritten))
            if getattr(error, "overwritten", None) != tuple(names):
                tell_of_overwritten(error, names)
            raise
        return None if found is None else found[0]

    def load_tree(
        self, step: int | None = None, *, progress: Progress = False
    ) -> tuple[int, Any] | None:
        """As `restore`, but gives the step's number and its `ckpt.load_tree`."""
        found = self._store.read(step, lambda prefix: load_tree(prefix, progress=progress))
        if found and self._store.writes_graph and isinstance(tree := found[1], dict):
            counter = tree.get(SAVE_COUNTER)
            if isinstance(counter, np.ndarray) and np.array_equal(counter, found[0]):
                del tree[SAVE_COUNTER]  # the manager's own: saved again, it would be stale
        return found

    def _ready(self, step: int, metrics: Mapping[str, float] | None) -> tuple[int, _Scores]:
        """A save's arguments, checked, once the last save has ended."""
        step, scores = step_number(step), self._checked(metrics)
        if (threading.get_ident(), step) in self._writers:  # it would wait for its own lock
            raise FailedPreconditionError(
                f"{self._store.folder.location}: this thread is already writing step {step}; "
                "a signal handler should set a flag, and leave the saving to the training loop"
            )
        self.wait()
        return step, scores

    @contextmanager
    def _adding(self, step: int, scores: _Scores) -> Iterator[Location]:
        self._writers.add(writer := (threading.get_ident(), step))
        try:
            with self._recorder.adding(step, scores) as prefix:
                yield prefix
        finally:
            self._writers.discard(writer)

    def _prepare(
        self,
        step: int,
        tensors: object,
        metrics: Mapping[str, float] | None,
        metadata: Mapping[str, str] | None,
        progress: Progress,
    ) -> tuple[Location, Source, Callable[[Source], str]]:
        step, scores = self._ready(step, metrics)
        target = self._store.destination(step)

        def write(source: Source) -> str:
            with self._adding(step, scores):
                return target.write(source, progress)

        return target.location, self._source(step, tensors, metadata), write

    def _source(self, step: int, tensors: object, metadata: Mapping[str, str] | None) -> Source:
        if not self._store.writes_graph:
            return as_source(tensors, metadata)
        counted = tensors
        if isinstance(tensors, dict) and SAVE_COUNTER not in tensors:
            counted = {**tensors, SAVE_COUNTER: np.int64(step)}  # TensorFlow numbers on from it
        try:
            return as_source(counted, metadata, object_graph=True)
        except InvalidArgumentError as error:
            if self._store.object_graph:
                raise
            source = as_source(tensors, metadata)
            warn(f"step {step} gets no object graph, unlike the steps before it: {error}")
            return source

    def _checked(self, metrics: Mapping[str, float] | None) -> _Scores:
        try:
            scores = {str.__str__(name): float(value) for name, value in (metrics or {}).items()}
        except (TypeError, ValueError, AttributeError, RuntimeError):
            raise InvalidArgumentError(
                f"metrics map names to numbers, unlike {metrics!r}"
            ) from None
        ranks = scores and self._recorder.retention.best
        if ranks and (metric := self._recorder.best().metric) not in scores:
            raise InvalidArgumentError(
                f"the best steps are kept by {metric!r}, which is not among the metrics "
                f"{sorted(scores)}; add it, or set best_metric"
            )
        return scores


def store_of(manager: CheckpointManager) -> StepStore:
    return manager._store


def _given(setting: str) -> str | None:
    return None if isinstance(setting, _Default) else setting


def _count(name: str, value: int | None) -> int | None:
    return None if value is None else whole_number(name, value, 1)
