"""`Replay`: takes a run's data to where it was, and notices if that gives other batches.

Data keeps its place in ways that no checkpoint can hold, so a resume reads it again. The model and
the callbacks do not run then, and they may have drawn from the same generators as the data. So a
run keeps a journal, with a line each time that a pass over its data begins or ends:

    ["training", {"numpy": "..."}]      the generators that have moved since the last such line
    ["training batch", "9f86d081"]      a digest of the pass's first batch
"""

from __future__ import annotations

import gzip
import hashlib
import io
import json
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import keras
import numpy as np

from ckpt.integrations.keras import generators
from ckpt.integrations.keras.internals import Data, Execution, Fit


class Replay:
    def __init__(self, fit: Fit) -> None:
        self._fit, self._first_epoch = fit, fit.first_epoch
        self._journal = bytearray()
        #: The generators as the journal's lines so far have them.
        self._generators: dict[str, str] = {}
        #: The lines that are still to be replayed. None once the run goes on.
        self._lines: Iterator[Any] | None = None
        #: The data that is followed, and the names of that which gave other batches.
        self._data: dict[str, Data] = {}
        self._differing: set[str] = set()
        #: The generators that the data has drawn from in the replay, and all as they were last set.
        self._drawn: set[str] = set()
        self._as_set: dict[str, str] = {}
        self._is_skipping = False
        self._follow("training", fit.data)

    def state_dict(self) -> dict[str, Any]:
        journal = np.frombuffer(bytes(self._journal), np.uint8)
        return {"first_epoch": self._first_epoch, "journal": journal}

    def follow_validation(self) -> None:
        if "validation" not in self._data and (data := self._fit.validation()):
            self._follow("validation", data)

    def skip_to(self, epoch: int, saved: Mapping[str, Any]) -> None:
        """Read what the run read before this epoch. Call `finish` once all has been read."""
        self._first_epoch, self._journal = saved["first_epoch"], bytearray(saved["journal"])
        self._lines = map(json.loads, gzip.GzipFile(fileobj=io.BytesIO(self._journal)))
        self._is_skipping = True
        for each in range(self._first_epoch, epoch):
            self._fit.data.read_pass()
            if validation := self._fit.begin_validation(each):
                self.follow_validation()
                validation.read_pass()
        self._is_skipping = False

    def finish(self, saved: Mapping[str, Any], *, is_in_epoch: bool) -> None:
        """Set the generators to these saved ones, and keep the journal again."""
        if self._lines and (line := next(self._lines, None)):
            self._differ(line[0].split()[0])
        if is_in_epoch:
            self._note_draws()
        generators.set_generators(self._settable(saved, is_in_epoch))
        self._lines, self._generators = None, {}

    def _follow(self, name: str, data: Data) -> None:
        self._data[name] = data
        data.pass_through(partial(self._pass, name))
        if not data.is_arrays:
            data.before_turns(partial(self._turn, name))

    def _pass(self, name: str, executions: Iterator[Execution]) -> Iterator[Execution]:
        data = self._data[name]
        for first, last, iterator in executions:
            if not first:
                iterator = data.showing_first(iterator, partial(self._check, name))
            elif self._is_skipping and (data.is_arrays or name in self._differing):
                iterator = data.stand_in(first) or iterator  # to read it would gain nothing
            yield first, last, iterator

    def _turn(self, name: str, is_beginning: bool) -> None:
        if self._lines is None:
            now, before = generators.generators_as_text(), self._generators
            self._write(name, {key: each for key, each in now.items() if each != before.get(key)})
            self._generators = now
            return
        if not is_beginning:
            self._note_draws()
        self._generators |= self._read(name, name) or {}
        generators.set_generators_from_text(self._settable(self._generators, False))
        self._as_set = generators.generators_as_text()

    def _note_draws(self) -> None:
        now = generators.generators_as_text()
        self._drawn |= {key for key, each in self._as_set.items() if each != now[key]}
        self._drawn -= {keras.backend.backend()}  # on PyTorch, Keras itself draws for each pass

    def _settable(self, states: Mapping[str, Any], is_in_epoch: bool) -> dict[str, Any]:
        """A thread that reads ahead is never as far as it was, so it keeps its generators."""
        is_ahead = any(
            each.reads_ahead and (each.stops_short or (is_in_epoch and each is self._fit.data))
            for each in self._data.values()
        )
        return {key: each for key, each in states.items() if not (is_ahead and key in self._drawn)}

    def _check(self, name: str, batch: Any) -> None:
        if self._lines is None:
            self._write(f"{name} batch", _digest(batch))
        elif self._read(name, f"{name} batch") != _digest(batch):
            self._differ(name)

    def _write(self, event: str, content: Any) -> None:
        self._journal += gzip.compress(f"{json.dumps([event, content])}\n".encode(), 1, mtime=0)

    def _read(self, name: str, event: str) -> Any:
        assert self._lines is not None
        found, content = next(self._lines, (None, None))
        if found == event:
            return content
        self._differ(found.split()[0] if found and found.startswith("validation") else name)
        self._lines = iter(())
        return None

    def _differ(self, name: str) -> None:
        if name not in self._differing:
            self._differing.add(name)
            warnings.warn(
                f"the {name} data is not what this run had read, so the run goes on with other "
                "batches than if it had never stopped; for the same, seed the data and start it "
                "from its beginning",
                stacklevel=1,
            )


def _digest(batch: Any) -> str:
    digest = hashlib.sha256()
    for part in keras.tree.flatten(batch):
        # Keras makes no array of some parts, such as those that are spread over replicas.
        with suppress(TypeError, ValueError, RuntimeError):
            array = np.asarray(keras.ops.convert_to_numpy(part))
            if not array.dtype.hasobject:
                digest.update(array.tobytes())
            else:
                digest.update(b"".join(each for each in array.flat if isinstance(each, bytes)))
    return digest.hexdigest()[:16]
