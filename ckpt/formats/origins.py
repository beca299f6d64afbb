"""Where each open source came from, so that another process can open the very same files."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass, replace

from ckpt.core.source import Source
from ckpt.errors import AbortedError, Error
from ckpt.formats.driver import Driver
from ckpt.fs.location import Location
from ckpt.storage.options import ReadOptions
from ckpt.storage.versioned_files import VersionedFile


@dataclass(frozen=True)
class Origin:
    format: str
    options: ReadOptions
    #: The manifest, which every save replaces, and its version and size when it was opened.
    location: Location
    version: str
    size: int

    def confirm(self) -> None:
        stat = self.location.find()
        if stat is None:
            raise AbortedError(
                f"{self.location} was deleted since it was opened, or this process does not see "
                "that storage; all workers need the same folder or bucket"
            )
        if (stat.version, stat.size) != (self.version, self.size):
            raise self._replaced()

    def reopen(self, driver: Driver) -> Source:
        """Raises `AbortedError` if the checkpoint has been replaced since."""
        try:
            manifest = VersionedFile(self.location)
        except Error:
            self.confirm()
            raise
        if (manifest.version, manifest.size) != (self.version, self.size):
            manifest.close()
            raise self._replaced()
        return open_with(driver, manifest, self.options)

    def _replaced(self) -> AbortedError:
        return AbortedError(f"{self.location} was replaced since it was opened; open it again")


def open_with(driver: Driver, manifest: VersionedFile, options: ReadOptions) -> Source:
    """Open a source that knows its origin. A failure closes the manifest."""
    with ExitStack() as on_failure:
        on_failure.callback(manifest.close)
        source = driver.open(manifest, options)
        on_failure.pop_all()
    if not options.verify:
        source.about = replace(source.about, checksummed=False)
    source.origin = Origin(driver.name, options, manifest.location, manifest.version, manifest.size)
    return source


def first_stored(view: Source) -> Source:
    """The checkpoint that a view begins with, and that any others were laid over."""
    while view.inputs and view.origin is None:
        view = view.inputs[0]
    return view


def origins_of(source: Source) -> list[Origin]:
    """The origins of the stored checkpoints under any views."""
    if isinstance(source.origin, Origin):
        return [source.origin]
    return [origin for each in source.inputs for origin in origins_of(each)]


def folder_of(view: Source) -> Location | None:
    """The folder of the first stored checkpoint under a view."""
    return next((origin.location.parent for origin in origins_of(view)), None)
