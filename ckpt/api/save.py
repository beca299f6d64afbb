"""`save`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ckpt.api.checkpoint import Checkpoint, source_of
from ckpt.api.progress import Metered, Progress, reporting, total_bytes
from ckpt.api.save_queue import wait_for
from ckpt.core.metadata import checked_metadata
from ckpt.core.sizes import parse_size
from ckpt.core.source import Source
from ckpt.core.tree import flatten
from ckpt.edits.view import View
from ckpt.errors import InvalidArgumentError
from ckpt.formats.driver import Driver, Feature
from ckpt.formats.registry import for_writing
from ckpt.formats.writing import write_source
from ckpt.frameworks.in_memory import InMemory
from ckpt.fs.location import Location
from ckpt.fs.resolve import PathLike, StorageOptions, resolve
from ckpt.storage.options import SaveOptions


def save(
    path: PathLike,
    tensors: object,
    *,
    format: str | None = None,
    overwrite: bool = True,
    durable: bool = True,
    object_graph: bool = False,
    max_shard_size: int | str | None = None,
    metadata: Mapping[str, str] | None = None,
    progress: Progress = False,
    storage_options: StorageOptions = None,
) -> str:
    """Write a checkpoint, whole or not at all, and return its path.

    `tensors` is an open `Checkpoint`, or nested mappings, lists, tuples and dataclasses of arrays,
    scalars, strings, variables and PyTorch or JAX tensors. The suffix of `path` chooses the format;
    without a known one it is a TensorFlow bundle's prefix. `durable=False` skips the fsyncs, so the
    result survives a killed process but maybe not a power cut. With `object_graph`, a bundle gets
    the keys and the graph that `tf.train.Checkpoint` needs to restore it into objects.
    """
    target = Destination.of(
        path, format, overwrite, durable, max_shard_size, storage_options, object_graph
    )
    wait_for(target.location)  # or an earlier background save could land on top of this one
    return target.write(as_source(tensors, metadata, object_graph), progress)


def as_source(
    tensors: object, metadata: Mapping[str, str] | None = None, object_graph: bool = False
) -> Source:
    """What to write. A checkpoint keeps its own metadata unless other is given."""
    leaves: Mapping[str, object] = {}
    if isinstance(tensors, Checkpoint):
        source = source_of(tensors)
    else:
        leaves, tree = flatten(tensors)
        source = InMemory(leaves, tree)
    if object_graph:
        from ckpt.edits.object_graph import with_object_graph

        source = with_object_graph(source, leaves)
    if metadata is not None:
        source = View(source, replace(source.about, metadata=checked_metadata(metadata)))
    return source


@dataclass(frozen=True)
class Destination:
    """Where and how to write, checked before any tensor is touched."""

    path: str
    location: Location
    format: Driver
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
        object_graph: bool = False,
    ) -> Destination:
        location, typed = resolve(path, storage_options), os.fspath(path)
        shard_size = None if max_shard_size is None else parse_size(max_shard_size)
        options = SaveOptions(overwrite, durable, shard_size)
        driver = for_writing(typed, format)
        if object_graph and not driver.can(Feature.OBJECT_GRAPH):
            raise InvalidArgumentError(
                f"{location}: TensorFlow reads an object graph only from a bundle, "
                f"not {driver.name}; drop object_graph=True, or save to a prefix"
            )
        return cls(typed, location, driver, options)

    def write(self, source: Source, progress: Progress = False) -> str:
        with reporting(progress, "writing", total_bytes(source) if progress else 0) as advance:
            metered = Metered(source, advance) if progress else source
            write_source(metered, self.location, self.format, self.options)
        return self.path
