"""`save`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass

from ckpt.api.checkpoint import Checkpoint, source_of
from ckpt.api.progress import Metered, Progress, reporting, total_bytes
from ckpt.core.in_memory import InMemory
from ckpt.core.metadata import checked_metadata
from ckpt.core.sizes import parse_size
from ckpt.core.source import Source
from ckpt.edits.view import View
from ckpt.formats.options import SaveOptions
from ckpt.formats.registry import format_for, write_source
from ckpt.fs.location import Location
from ckpt.fs.registry import PathLike, StorageOptions, resolve


def save(
    path: PathLike,
    tensors: object,
    *,
    format: str | None = None,
    overwrite: bool = True,
    durable: bool = True,
    max_shard_size: int | str | None = None,
    metadata: Mapping[str, str] | None = None,
    progress: Progress = False,
    storage_options: StorageOptions = None,
) -> str:
    """Write a checkpoint, whole or not at all, and return its path.

    `tensors` is an open `Checkpoint`, or nested mappings, lists, tuples and dataclasses of arrays,
    scalars, strings, variables and PyTorch or JAX tensors. The suffix of `path` chooses the format;
    without a known one it is a TensorFlow bundle's prefix. `durable=False` skips the fsyncs, so the
    result survives a killed process but maybe not a power cut.
    """
    target = Destination.of(path, format, overwrite, durable, max_shard_size, storage_options)
    return target.write(as_source(tensors, metadata), progress)


def as_source(tensors: object, metadata: Mapping[str, str] | None = None) -> Source:
    """What to write. A checkpoint keeps its own metadata unless other is given."""
    source = source_of(tensors) if isinstance(tensors, Checkpoint) else InMemory.of(tensors)
    if metadata is not None:
        source = View(source)
        source.metadata = checked_metadata(metadata)
    return source


@dataclass(frozen=True)
class Destination:
    """Where and how to write, checked before any tensor is touched."""

    path: str
    location: Location
    format: str
    options: SaveOptions

    @classmethod
    def of(
        cls,
        path: PathLike,
        format: str | None = None,
        overwrite: bool = True,
        durable: bool = True,
        max_shard_size: int | str | None = None,
        storage_options: StorageOptions = None,
    ) -> Destination:
        location, typed = resolve(path, storage_options), os.fspath(path)
        shard_size = None if max_shard_size is None else parse_size(max_shard_size)
        options = SaveOptions(overwrite, durable, shard_size)
        return cls(typed, location, format_for(typed, format), options)

    def write(self, source: Source, progress: Progress = False) -> str:
        with reporting(progress, "writing", total_bytes(source) if progress else 0) as advance:
            metered = Metered(source, advance) if progress else source
            write_source(metered, self.location, self.format, self.options)
        return self.path
