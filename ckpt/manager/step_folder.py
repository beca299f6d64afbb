"""A manager's folder, and which steps it holds.

checkpoint         TensorFlow's state file: the latest step, and those in retention's care
ckpt-7.index ...   a step: an ordinary bundle
ckpt-7.metrics     its metrics and ckpt's own marks, if it has any: a JSON object of numbers
ckpt-8.pending     empty; while it is there, step 8 counts only if the state file names it
ckpt-7.replacing   while step 7 is saved again: its new metrics, and a digest of its old index
ckpt.best          what makes a step the best, unless that is the lowest loss

A run is known by the time when it began. That is the state file's `last_preserved_timestamp`, and
once that has moved on, a comment in the file's last line.
"""

from __future__ import annotations

import hashlib
import json
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from ckpt.core.text import decode_text
from ckpt.errors import DataLossError, PathNotFoundError
from ckpt.formats.finding.pending import PENDING as PENDING
from ckpt.formats.finding.pending import marked_steps, unrecorded
from ckpt.fs.contract import WriteOptions
from ckpt.fs.location import Location
from ckpt.tensorflow.state_file import (
    MAX_STATE_BYTES,
    STATE_FILE,
    State,
    encode_state,
    locate,
    parse_state,
)

INDEX, METRICS, REPLACING = ".index", ".metrics", ".replacing"

_NUMBERED = re.compile(r".*-([0-9]{1,30})", re.DOTALL)
_BEGAN = re.compile(rb"# the run began at ([0-9]{1,20}\.[0-9]{1,20})\r?\n\Z")
_MAX_METRICS_BYTES = 1 << 20
MALFORMED = (ValueError, TypeError, AttributeError, KeyError, OverflowError, RecursionError)


class BestRule(NamedTuple):
    metric: str = "loss"
    mode: str = "min"


class Prefixes(Mapping[int, Location]):
    """The prefix of each step, made when it is asked for, as a folder may have very many."""

    def __init__(self, folder: Folder, here: set[int], elsewhere: dict[int, Location]) -> None:
        """`here` are the steps that lie where the manager would write them."""
        self._folder, self.here, self._elsewhere = folder, here, elsewhere

    def __getitem__(self, step: int) -> Location:
        return self._folder.prefix(step) if step in self.here else self._elsewhere[step]

    def __contains__(self, step: object) -> bool:
        return step in self.here or step in self._elsewhere

    def __iter__(self) -> Iterator[int]:
        return iter([*self.here, *self._elsewhere])

    def __len__(self) -> int:
        return len(self.here) + len(self._elsewhere)


@dataclass(frozen=True)
class Survey:
    """The folder at one moment."""

    names: frozenset[str]
    state: State | None
    #: Why there is no state, if there is a state file.
    state_fault: DataLossError | None
    #: The prefix of each step that has an index.
    steps: Prefixes
    #: The steps that the state file names, there or not, with the latest last.
    recorded: list[int]
    #: The steps that have a marker, and those that have a note of their replacement.
    pending: set[int]
    replacing: set[int]

    @property
    def newest_first(self) -> list[int]:
        """The latest step, those before it, then any left by a run that had got further."""
        ordered = sorted(self.steps, reverse=True)
        if not self.recorded:
            return ordered
        return sorted(ordered, key=lambda step: step > self.recorded[-1])


class Folder:
    def __init__(self, location: Location, name: str) -> None:
        self.location = location
        self.state_file = location / STATE_FILE
        self._rule_file = location / f"{name}.best"
        self._name = name
        self._own = re.compile(re.escape(name) + r"-(0|[1-9][0-9]{0,29})")
        # The state file as it was last seen, and the steps that it names: slow to work out.
        self._seen: tuple[bytes, State] | None = None
        self._numbered: tuple[State, list[int | None]] | None = None

    def name_of(self, step: int) -> str:
        return f"{self._name}-{step}"

    def prefix(self, step: int) -> Location:
        """A step's place. Every write and delete starts here, so no name in a file steers one."""
        return self.location / self.name_of(step)

    def step_of(self, named: str) -> int | None:
        """The step of this manager that a name in the state file stands for."""
        match = self._own.fullmatch(named) or self._own.fullmatch(
            locate(self.location, named)[0].name
        )
        return int(match[1]) if match else None

    def steps_of(self, state: State) -> list[int | None]:
        """`step_of` each of the state's paths."""
        numbered = self._numbered
        if numbered is None or numbered[0] is not state:
            numbered = self._numbered = (
                state,
                self._bare_steps(state) or [*map(self.step_of, state.paths)],
            )
        return numbered[1]

    def _bare_steps(self, state: State) -> list[int | None]:
        """A fast path for `steps_of`. Empty unless every path is spelled as this manager does."""
        found = self._numbers_in(state.paths, "")
        return [*found] if len(found) == len(state.paths) else []

    def _numbers_in(self, names: Iterable[str], ending: str) -> list[int]:
        pattern = rf"\0{self._own.pattern}{re.escape(ending)}(?=\0)"  # no name holds a NUL
        return [*map(int, re.findall(pattern, "\0".join(["", *names, ""])))]

    def read_state(self) -> tuple[State | None, DataLossError | None]:
        """The state, or else its fault. The state is the same object until the file changes."""
        try:
            data, seen = self.state_file.read_bytes(MAX_STATE_BYTES + 1), self._seen
            if seen is None or seen[0] != data:
                seen = self._seen = data, parse_state(_BEGAN.sub(b"", data), str(self.state_file))
        except PathNotFoundError:
            return None, None
        except DataLossError as error:
            return None, error
        return seen[1], None

    def began(self, state: State | None) -> float | None:
        """When the run began, going by the state that was just read, if a manager wrote that."""
        if state is None or self._seen is None:
            return None
        comment = _BEGAN.search(self._seen[0][-100:])
        return float(comment[1]) if comment else state.last_preserved or None

    def write_state(self, state: State, began: float, durable: bool) -> None:
        data = encode_state(state)
        if began != state.last_preserved:
            data += f"# the run began at {began!r}\n".encode()
        self.state_file.write_bytes(data, WriteOptions(durable=durable))
        self._seen = data, state

    def first_step_named(self) -> int | None:
        """The step that a state file which does not parse seems to name as the latest."""
        text = decode_text(self.state_file.read_bytes(MAX_STATE_BYTES), "replace")
        match = re.search(re.escape(self._name) + r"-([0-9]{1,30})", text)
        return int(match[1]) if match else None

    def is_recorded(self, step: int, state: State) -> bool:
        return not unrecorded(self.location, {self.name_of(step)}, state)

    def having(self, ending: str, names: Iterable[str]) -> set[int]:
        return set(self._numbers_in(names, ending))

    def plainly_has(self, step: int) -> bool:
        """Whether `survey` is sure to find the step in its own place. It needs no listing."""
        state, prefix = self.read_state()[0], self.prefix(step)
        named = "".join([*state.paths, state.latest]) if state else ""
        if "/" in named or "\\" in named:
            return False
        return prefix.with_ending(INDEX).exists() and not prefix.with_ending(PENDING).exists()

    def survey(self) -> Survey:
        """The folder now. A failure of the storage is raised, never taken for an empty folder."""
        survey = self._survey()
        while survey.recorded and survey.recorded[-1] not in survey.steps:
            # A save may have come between reading the state and the listing.
            before, survey = survey, self._survey()
            if survey.state == before.state:
                break
        return survey

    def _survey(self) -> Survey:
        (state, fault), names = self.read_state(), frozenset[str]()
        try:
            names = frozenset(self.location.children())
        except PathNotFoundError:
            if state or fault:
                raise
        notes = [name for name in names if name.endswith((PENDING, REPLACING))]
        indexed, pending = self.having(INDEX, names), self.having(PENDING, notes)
        here = indexed - self.having("", unrecorded(self.location, marked_steps(notes), state))
        elsewhere: dict[int, Location] = {}
        named = [*state.paths, state.latest] if state else []
        steps = [*self.steps_of(state), self.step_of(state.latest)] if state else []
        # As TensorFlow's does, a manager with no steps yet starts from those of another name.
        own_only = here or any(step is not None for step in steps)
        recorded = []
        for name, step in zip(named, steps, strict=True):
            if step in indexed and "/" not in name and "\\" not in name:  # the fast path
                recorded.append(step)
            elif step is None and own_only:
                continue
            elif match := _NUMBERED.fullmatch(locate(self.location, name)[0].name):
                recorded.append(step := int(match[1]))
                prefix = self._find(name, names, is_latest=name == named[-1])
                if prefix == self.prefix(step):
                    here.add(step)
                elif prefix:
                    here.discard(step)
                    elsewhere[step] = prefix
        prefixes = Prefixes(self, here, {n: at for n, at in elsewhere.items() if n not in here})
        replacing = self.having(REPLACING, notes)
        return Survey(names, state, fault, prefixes, recorded, pending, replacing)

    def _find(self, named: str, names: frozenset[str], *, is_latest: bool) -> Location | None:
        candidates, inside = locate(self.location, named), (self.location / "").path
        if not is_latest:  # only the latest is worth leaving the folder for
            candidates = [each for each in candidates if each.path.startswith(inside)]
        return next((prefix for prefix in candidates if self._has_index(prefix, names)), None)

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

    def announce_metrics(self, step: int, metrics: Mapping[str, float], durable: bool) -> None:
        """Give a step the metrics that it will have from the moment its index is swapped."""
        self.settle_metrics(step, durable)
        note = json.dumps({"old_index": self._digest(step), "metrics": metrics})
        file = self.prefix(step).with_ending(REPLACING)
        file.write_bytes(note.encode(), WriteOptions(durable=durable))

    def settle_metrics(self, step: int, durable: bool) -> None:
        """End a replacement, however far it got."""
        if (note := self.prefix(step).with_ending(REPLACING)).exists():
            if (metrics := self._announced(step)) is not None:
                self.write_metrics(step, metrics, durable)
                if durable:
                    self.location.sync()
            note.delete(missing_ok=True)

    def read_metrics(self, step: int, survey: Survey | None = None) -> dict[str, float] | None:
        """A step's metrics: empty if it has none, and None if they are damaged.

        With a survey, files that it does not list are not asked for.
        """
        location = self.prefix(step).with_ending(METRICS)
        may_be_announced = survey is None or self.prefix(step).name + REPLACING in survey.names
        if may_be_announced and (announced := self._announced(step)) is not None:
            return announced
        if not may_be_announced and survey and location.name not in survey.names:
            return {}
        try:
            return _numbers(json.loads(location.read_bytes(_MAX_METRICS_BYTES)))
        except PathNotFoundError:
            return {}
        except MALFORMED:
            return None

    def metrics_of(self, step: int, survey: Survey | None = None) -> dict[str, float]:
        """`read_metrics`, for a caller whose answer would be wrong without them."""
        if (metrics := self.read_metrics(step, survey)) is None:
            raise DataLossError(f"{self.damaged_metrics(step)}; mend it or delete it")
        return metrics

    def damaged_metrics(self, step: int) -> str:
        return f"{self.prefix(step).with_ending(METRICS)} is not a JSON object of numbers"

    def _announced(self, step: int) -> dict[str, float] | None:
        """The metrics of a replacement whose index is in place."""
        file = self.prefix(step).with_ending(REPLACING)
        with suppress(PathNotFoundError, *MALFORMED):
            note = json.loads(file.read_bytes(_MAX_METRICS_BYTES))
            if note["old_index"] != self._digest(step):
                return _numbers(note["metrics"])
        return None

    def _digest(self, step: int) -> str | None:
        try:
            return hashlib.sha256(self.prefix(step).with_ending(INDEX).read_bytes()).hexdigest()
        except PathNotFoundError:
            return None

    def best_rule(self, metric: str | None = None, mode: str | None = None) -> BestRule:
        """The rule for the best step. The folder's own fills in whatever is not given."""
        if metric is not None and mode is not None:
            return BestRule(metric, mode)
        stored = self._stored_rule()
        if stored is None:
            raise DataLossError(
                f'{self._rule_file} should be like {{"metric": "loss", "mode": "min"}}; '
                "mend it, or give both best_metric and best_mode"
            )
        rule = stored if metric in (None, stored.metric) else BestRule(str(metric))
        return BestRule(rule.metric, mode or rule.mode)

    def store_rule(self, rule: BestRule, durable: bool) -> None:
        if rule != self._stored_rule():
            text = json.dumps(rule._asdict())
            self._rule_file.write_bytes(text.encode(), WriteOptions(durable=durable))

    def _stored_rule(self) -> BestRule | None:
        """The rule in the folder's file, or None if that is damaged."""
        try:
            rule = BestRule(**json.loads(self._rule_file.read_bytes(_MAX_METRICS_BYTES)))
        except PathNotFoundError:
            return BestRule()
        except MALFORMED:
            return None
        return rule if isinstance(rule.metric, str) and rule.mode in ("min", "max") else None


def _numbers(parsed: Mapping[str, float]) -> dict[str, float]:
    return {name: float(value) for name, value in parsed.items()}


def warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
