"""`StagedSteps`: steps that are safe on a local disk and wait for their upload.

STAGING_DIR/0123456789abcdef/    a folder for each run, named by a digest of the run's path
    3-700.json                   the third save here, of step 700: {"saved_at": ..., "metrics": ...}
    3-700.index ...              an ordinary bundle, written after that note and deleted before it

No name is written twice, so a step that is saved again never disturbs the upload of its old self.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from ckpt.errors import Error, PathNotFoundError
from ckpt.formats.bundle.file_names import delete_bundle
from ckpt.fs.contract import WriteOptions
from ckpt.fs.location import Location
from ckpt.fs.markers import hold_name
from ckpt.manager.step_folder import INDEX, MALFORMED, Folder, warn

_NOTE = ".json"
_NAME = re.compile(r"([0-9]+)-([0-9]+)\.(?:json|index|data-.*)")


class Staged(NamedTuple):
    #: The serial number rises with each save.
    serial: int
    step: int
    prefix: Location
    saved_at: float
    metrics: dict[str, float]


class StagedSteps:
    def __init__(self, staging_dir: Location, run: Folder, durable: bool) -> None:
        path = str(run.prefix(0)).encode(errors="surrogatepass")  # without credentials
        self.location = staging_dir / hashlib.sha256(path).hexdigest()[:16]
        self._durable = durable

    def listed(self) -> list[Staged]:
        """The steps that are whole, oldest first."""
        staged = []
        for serial, step, prefix in self._begun():
            with suppress(PathNotFoundError):
                modified = prefix.with_ending(INDEX).stat().mtime_ns / 1e9
                staged.append(Staged(serial, step, prefix, *_read_note(prefix, modified)))
        return staged

    @contextmanager
    def adding(self, step: int, saved_at: float, metrics: dict[str, float]) -> Iterator[Staged]:
        """The block writes the bundle."""
        with self.turn("add"):
            begun = self._begun()
            for _, _, prefix in begun:
                if not prefix.with_ending(INDEX).exists():  # its writer was killed
                    self.remove(prefix)
            serial = begun[-1][0] + 1 if begun else 1
            prefix = self.location / f"{serial}-{step}"
            try:
                note = json.dumps({"saved_at": saved_at, "metrics": metrics}).encode()
                prefix.with_ending(_NOTE).write_bytes(note, WriteOptions(durable=self._durable))
                yield Staged(serial, step, prefix, saved_at, metrics)
            except BaseException:
                with suppress(Error):
                    self.remove(prefix)
                raise

    def remove(self, prefix: Location) -> None:
        delete_bundle(prefix, durable=self._durable)
        prefix.with_ending(_NOTE).delete(missing_ok=True)

    @contextmanager
    def turn(self, job: str) -> Iterator[None]:
        """Keeps this machine's other processes from doing the same job meanwhile."""
        self.location.make_dirs(durable=self._durable)
        with ExitStack() as held:
            hold_name(self.location / job, held)
            yield

    def _begun(self) -> list[tuple[int, int, Location]]:
        try:
            matches = filter(None, map(_NAME.fullmatch, self.location.children()))
        except PathNotFoundError:
            return []
        numbers = sorted({(int(match[1]), int(match[2])) for match in matches})
        return [(serial, step, self.location / f"{serial}-{step}") for serial, step in numbers]


def _read_note(prefix: Location, modified: float) -> tuple[float, dict[str, float]]:
    file = prefix.with_ending(_NOTE)
    try:
        note = json.loads(file.read_bytes())
        return float(note["saved_at"]), {k: float(v) for k, v in note["metrics"].items()}
    except (PathNotFoundError, *MALFORMED):
        prefix.with_ending(INDEX).stat()  # raises if the step has just been uploaded
        warn(f"{file} is damaged, so its step has lost its metrics")
        return modified, {}
