"""A manager's folder, and which steps it holds.

checkpoint         TensorFlow's state file: the latest step, and those in retention's care
ckpt-7.index ...   a step: an ordinary bundle
ckpt-7.metrics     its metrics, if it has any: a JSON object of numbers
ckpt-8.pending     empty; while it is there, step 8 counts only if the state file names it
"""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass

from ckpt.errors import DataLossError, PathNotFoundError
from ckpt.fs.contract import WriteOptions
from ckpt.fs.location import Location
from ckpt.tensorflow.state_file import STATE_FILE, State, locate, read_state

INDEX, METRICS, PENDING = ".index", ".metrics", ".pending"

_NUMBERED = re.compile(r".*-([0-9]{1,30})", re.DOTALL)
_MAX_METRICS_BYTES = 1 << 20


@dataclass(frozen=True)
class Survey:
    """The folder at one moment."""

    names: frozenset[str]
    state: State | None
    #: Why there is no state, if there is a state file.
    state_fault: DataLossError | None
    #: The prefix of each step that has an index.
    steps: Mapping[int, Location]
    #: The steps that the state file names, there or not, with the latest last.
    recorded: list[int]

    @property
    def newest_first(self) -> list[int]:
        """The latest, those before it, then any left over from a run that had got further."""
        ordered = sorted(self.steps, reverse=True)
        if not self.recorded:
            return ordered
        return sorted(ordered, key=lambda step: step > self.recorded[-1])


class Folder:
    def __init__(self, location: Location, name: str) -> None:
        self.location = location
        self.state_file = location / STATE_FILE
        self._name = name
        self._own = re.compile(re.escape(name) + r"-(0|[1-9][0-9]*)")

    def prefix(self, step: int) -> Location:
        """Every write and delete starts here, so no name from a file can steer one."""
        return self.location / f"{self._name}-{step}"

    def step_of(self, named: str) -> int | None:
        """The step of this manager that a name in the state file stands for."""
        match = self._own.fullmatch(locate(self.location, named)[0].name)
        return int(match[1]) if match else None

    def having(self, ending: str, names: frozenset[str]) -> set[int]:
        stems = (name.removesuffix(ending) for name in names if name.endswith(ending))
        return {int(match[1]) for match in map(self._own.fullmatch, stems) if match}

    def strangers(self, names: frozenset[str]) -> list[str]:
        """The finished, numbered bundles that are not named as this manager's steps are."""
        stems = (name.removesuffix(INDEX) for name in names if name.endswith(INDEX))
        numbered = (stem for stem in stems if _NUMBERED.fullmatch(stem))
        return sorted(s for s in numbered if self.step_of(s) is None and s + PENDING not in names)

    def survey(self) -> Survey:
        """Any failure of the storage is raised: it must never pass for an empty folder."""
        survey = self._survey()
        while survey.recorded and survey.recorded[-1] not in survey.steps:
            # A save may have come between reading the state and the listing.
            before, survey = survey, self._survey()
            if survey.state == before.state:
                break
        return survey

    def _survey(self) -> Survey:
        state, fault, names = None, None, frozenset[str]()
        try:
            state = read_state(self.state_file)
        except PathNotFoundError:
            pass
        except DataLossError as error:
            fault = error
        try:
            names = frozenset(self.location.children())
        except PathNotFoundError:
            if state or fault:
                raise
        present = self.having(INDEX, names) - self.having(PENDING, names)
        steps = {step: self.prefix(step) for step in present}
        named = [*state.paths, state.latest] if state else []
        own = [name for name in named if self.step_of(name) is not None]
        recorded, inside = [], (self.location / "").path
        # As TensorFlow's does, a manager with no steps yet starts from those of another name.
        for name in own if own or steps else named:
            candidates = locate(self.location, name)
            if match := _NUMBERED.fullmatch(candidates[0].name):
                recorded.append(int(match[1]))
                if name != named[-1]:  # only the latest is worth leaving the folder for
                    candidates = [each for each in candidates if each.path.startswith(inside)]
                found = (prefix for prefix in candidates if self._has_index(prefix, names))
                if prefix := next(found, None):
                    steps[recorded[-1]] = prefix
        return Survey(names, state, fault, steps, recorded)

    def _has_index(self, prefix: Location, names: frozenset[str]) -> bool:
        if prefix.parent.path == self.location.path:
            return prefix.name + INDEX in names
        return prefix.with_ending(INDEX).exists()

    def write_metrics(self, step: int, metrics: Mapping[str, float], durable: bool) -> None:
        file = self.prefix(step).with_ending(METRICS)
        if metrics:
            file.write_bytes(json.dumps(metrics).encode(), WriteOptions(durable=durable))
        elif file.exists():
            file.delete(missing_ok=True)

    def read_metrics(self, step: int) -> dict[str, float] | None:
        """Empty if the step has none; None, with a warning, if they are damaged."""
        location = self.prefix(step).with_ending(METRICS)
        try:
            data = location.read_bytes(_MAX_METRICS_BYTES)
        except PathNotFoundError:
            return {}
        try:
            return {name: float(value) for name, value in json.loads(data).items()}
        except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
            warn(f"{location} is not a JSON object of numbers; its step stays until it is mended")
            return None


def warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
