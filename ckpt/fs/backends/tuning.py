"""The options of the backends that read over HTTP."""

from __future__ import annotations

from typing import Any

from ckpt.errors import InvalidArgumentError
from ckpt.fs.contract import Capabilities, FileSystem


class Tuned(FileSystem):
    option_help = {  # noqa: RUF012
        "concurrency": "How many reads are in flight at once",
        "read_bytes": "The size of one read",
    }
    concurrency = 16
    read_bytes = 8 << 20

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.option_help and isinstance(value, int) and value < 1:
            raise InvalidArgumentError(f"the option {name} must be at least 1")
        super().__setattr__(name, value)

    @property
    def capabilities(self) -> Capabilities:  # type: ignore[override]
        return Capabilities(
            thread_safe=True, concurrency=self.concurrency, read_bytes=self.read_bytes
        )
