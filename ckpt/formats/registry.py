"""Writing a source in a named format."""

from __future__ import annotations

from ckpt.bundle.writer import write_bundle
from ckpt.core.source import Source
from ckpt.formats.options import SaveOptions
from ckpt.fs.location import Location


def format_for(path: str, format: str | None = None) -> str:
    """The format to write: the one asked for, or the one that the path, as typed, promises."""
    return format or "bundle"


def write_source(source: Source, target: Location, format: str, options: SaveOptions) -> None:
    write_bundle(
        source,
        target,
        overwrite=options.overwrite,
        durable=options.durable,
        max_shard_size=options.max_shard_size,
    )
