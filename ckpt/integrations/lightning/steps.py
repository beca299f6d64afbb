"""`StepReader`: a manager's steps, for a Lightning strategy to load."""

from __future__ import annotations

import os
from typing import Any

from ckpt.api.load_tree import load_tree
from ckpt.core.group import Group
from ckpt.integrations.lightning.packages import CheckpointIO
from ckpt.manager.manager import CheckpointManager
from ckpt.manager.step_folder import INDEX


class StepReader(CheckpointIO):  # type: ignore[misc]
    """All that is not a step is left to the plugin that the trainer had."""

    def __init__(self, manager: CheckpointManager, files: Any) -> None:
        self._manager = manager
        self._files: Any = files._files if isinstance(files, StepReader) else files
        self._found: dict[str, Any] = {}

    def find_latest(self, ranks: Group) -> str | None:
        """The path of the newest step that is not damaged, which the first rank reads to know."""

        def read(_: object) -> str | None:
            if ranks.size > 1:
                self._manager.wait()  # the others cannot read a step that is only staged
            if (found := self._manager.load_tree(native=True)) is None:
                return None
            self._found = {(path := self._manager.path(found[0])): found[1]}
            return path

        return ranks.agree(lambda: None, read)

    def load_checkpoint(self, path: Any, *arguments: Any, **settings: Any) -> Any:
        if (name := os.fspath(path)) in self._found:
            return self._found.pop(name)
        number = name.rpartition("-")[2]
        if number.isdecimal() and name == self._manager.path(int(number)):
            found = self._manager.load_tree(int(number), native=True)
            assert found is not None
            return found[1]
        if os.path.isfile(name + INDEX):  # a step of another run
            return load_tree(name, native=True)
        return self._files.load_checkpoint(path, *arguments, **settings)

    def save_checkpoint(self, *arguments: Any, **settings: Any) -> None:
        self._files.save_checkpoint(*arguments, **settings)

    def remove_checkpoint(self, path: Any) -> None:
        self._files.remove_checkpoint(path)

    def teardown(self) -> None:
        self._files.teardown()
