"""One rank's part in a restore."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ckpt.api.load import Readable, opened
from ckpt.fs.location import Location
from ckpt.fs.resolve import StorageOptions
from ckpt.restoration.match import RestoreReport
from ckpt.restoration.restore import Restoring


class RankRestoring:
    def __init__(self, *arguments: Any) -> None:
        *others, self._verify, progress = arguments
        self._restoring = Restoring(*others, progress)  # type: ignore[call-arg]

    def run(
        self, locate: Callable[[], Readable | Location], storage_options: StorageOptions = None
    ) -> RestoreReport:
        with self._restoring.naming_overwritten():
            return self._restoring.run(
                lambda: opened(locate(), verify=self._verify, storage_options=storage_options), 4
            )
