"""What a SavedModel holds beside its variables, which are all that its path means by itself."""

from __future__ import annotations

import warnings
from contextlib import closing
from dataclasses import replace

from ckpt.core.composite import Composite
from ckpt.core.keys import some
from ckpt.core.source import Source, TensorInfo
from ckpt.errors import Error, UnimplementedError
from ckpt.formats.folders import SAVED_MODEL_FILES, is_file
from ckpt.formats.models import GRAPH
from ckpt.formats.origins import open_with, origins_of
from ckpt.fs.location import Location
from ckpt.storage.options import ReadOptions
from ckpt.storage.versioned_files import VersionedFile

#: A list of integers that is no longer than this is a shape, or a list of axes.
_LONGEST_SHAPE = 8


def with_constants(source: Source) -> Source:
    """A SavedModel's variables, with its constants and assets added. Any other source as it is."""
    if (graph_file := _graph_beside(source)) is None:
        return source
    graph = _open(graph_file, origins_of(source)[0].options)
    source.infos()  # which may find faults
    faults = [*source.about.faults, *graph.about.faults]
    about = replace(source.about, checksummed=False, faults=faults)
    return Composite.joining(about, [graph, source])


def warn_of_constants(source: Source, fate: str) -> None:
    """For a job that takes only the variables. `fate` finishes "the constants are ..."."""
    graph_file = None
    try:
        if (graph_file := _graph_beside(source)) is None:
            return
        with closing(_open(graph_file, ReadOptions())) as graph:
            keys = [key for key, info in graph.infos().items() if _may_be_data(info)]
    except Error as error:
        if graph_file:
            warnings.warn(f"any constants are {fate}, only the variables: {error}", stacklevel=3)
        return
    if keys:
        warnings.warn(
            f"{graph_file.parent} also has constants or tables that are {fate}: {some(keys)}; "
            "take them in with --constants (constants=True)",
            stacklevel=3,
        )


def is_variables(prefix: Location) -> bool:
    """Whether a bundle has the name that it would have in a SavedModel."""
    return prefix.name.removesuffix(".index") == prefix.parent.name == "variables"


def _graph_beside(source: Source) -> Location | None:
    origins = origins_of(source)
    if len(origins) != 1 or not is_variables(origins[0].location):
        return None
    files = (origins[0].location.parent.parent / name for name in sorted(SAVED_MODEL_FILES))
    return next(filter(is_file, files), None)


def _open(graph_file: Location, options: ReadOptions) -> Source:
    if graph_file.name.endswith(".pbtxt"):
        raise UnimplementedError(f"{graph_file} is a graph as text, which ckpt does not read")
    return open_with(GRAPH, VersionedFile(graph_file), options)


def _may_be_data(info: TensorInfo) -> bool:
    """Every graph has axes, shapes, switches and messages, which are not worth a warning."""
    if info.dtype.name == "int32":
        return info.size > _LONGEST_SHAPE
    return info.size > (0 if info.dtype.kind in ("float", "complex") else 1)
