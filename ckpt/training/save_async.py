"""`save_async`."""

from __future__ import annotations

import logging
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import Future

from ckpt.api.destination import Destination
from ckpt.api.progress import Progress
from ckpt.api.save import as_source
from ckpt.core.source import Source
from ckpt.fs.location import Location
from ckpt.fs.resolve import PathLike, StorageOptions
from ckpt.training.capture import capture


def save_async(
    path: PathLike,
    tensors: object,
    *,
    format: str | None = None,
    overwrite: bool = True,
    durable: bool = True,
    object_graph: bool = False,
    max_shard_size: int | str | None = None,
    block_checksums: bool | None = None,
    metadata: Mapping[str, str] | None = None,
    progress: Progress = False,
    storage_options: StorageOptions = None,
) -> Future[str]:
    """`save` the values as they are now, and return while they are being written.

    Variables cost no copy; other tensors are copied once. An open `Checkpoint` is read during the
    write, so it must stay open. Saves to one path land in call order, and the interpreter's exit
    waits for them. A failure is raised by the future, and logged in case nobody asks it.
    """
    target = Destination.of(
        path,
        storage_options,
        format=format,
        overwrite=overwrite,
        durable=durable,
        max_shard_size=max_shard_size,
        object_graph=object_graph,
        block_checksums=block_checksums,
    )
    source = as_source(tensors, metadata, object_graph=object_graph)
    saving = BackgroundSave(target.location, source, lambda held: target.write(held, progress))
    target.submit(saving.run)
    return saving


class BackgroundSave(Future[str]):
    """Captures the source at once, and lets go of it before anyone hears that the write ended."""

    def __init__(self, target: Location, source: Source, write: Callable[[Source], str]) -> None:
        super().__init__()
        self._target, self._write = target, write
        self._held = [capture(source)]
        #: Whether the outcome has reached a caller.
        self.heard = False

    def run(self) -> None:
        if not self.set_running_or_notify_cancel():
            self._held.clear()
            return
        try:
            path = self._write(self._held.pop())
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)
            logging.getLogger("ckpt").error("background save to %s failed: %s", self._target, error)
            self.set_exception(error)
        else:
            self.set_result(path)

    def result(self, timeout: float | None = None) -> str:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.heard = True
        return error
