"""What a SavedModel holds beside its variables, which are all that its path means by itself."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import replace

from ckpt.core.composite import Composite
from ckpt.core.source import Source, TensorInfo
from ckpt.errors import (
    DataLossError,
    InvalidArgumentError,
    PermissionDeniedError,
    UnimplementedError,
)
from ckpt.formats.common.probe import is_file
from ckpt.formats.exported import GRAPH, SAVED_MODEL_FILES
from ckpt.formats.exported.restore_op import Expected, expected_by
from ckpt.formats.origins import open_with, origins_of
from ckpt.fs.location import Location
from ckpt.storage.options import ReadOptions
from ckpt.storage.versioned_files import VersionedFile

#: A list of integers that is no longer than this is a shape, or a list of axes.
_LONGEST_SHAPE = 8
_MOST_LINES = 20


def with_constants(source: Source) -> Source:
    """A SavedModel's variables, with its constants and assets added. Any other source as it is."""
    if (graph := constants_of(source)) is None:
        return source
    source.infos()  # which may find faults
    faults = [*source.about.faults, *graph.about.faults]
    about = replace(source.about, checksummed=False, faults=faults)
    return Composite.joining(about, [graph, source])


def constants_of(source: Source) -> Source | None:
    """The constants and assets of a SavedModel whose variables these are. Close it."""
    graph_file = graph_of(source)
    return _open(graph_file, origins_of(source)[0].options) if graph_file else None


def constants_beside(source: Source) -> list[str]:
    """The constants and tables, if any, that a job leaves out if it takes only these variables."""
    try:
        if (graph := constants_of(source)) is None:
            return []
        with closing(graph):
            return [key for key, info in graph.infos().items() if _may_be_data(info)]
    except (DataLossError, UnimplementedError):
        return ["any constants of its graph, which cannot be read"]
    except PermissionDeniedError:  # a grant for the variables alone
        return []


def is_variables(prefix: Location) -> bool:
    """Whether a bundle has the name that it would have in a SavedModel."""
    return prefix.name.removesuffix(".index") == prefix.parent.name == "variables"


def graph_beside(variables: Location) -> Location | None:
    """The graph of the SavedModel, if any, whose variables have this prefix or index."""
    if not is_variables(variables):
        return None
    files = (variables.parent.parent / name for name in SAVED_MODEL_FILES)
    return next(filter(is_file, files), None)


def graph_of(source: Source) -> Location | None:
    """`graph_beside`, for a source that reads one stored checkpoint and no other."""
    manifests = {origin.location for origin in origins_of(source)}
    return graph_beside(manifests.pop()) if len(manifests) == 1 else None


def expected_variables(graph_file: Location) -> dict[str, Expected]:
    return expected_by(_binary(graph_file))


def misfits(expected: Mapping[str, Expected], infos: Mapping[str, TensorInfo]) -> dict[str, str]:
    """The keys that TensorFlow would fail to restore, each with the reason."""
    found = {}
    for key, wanted in sorted(expected.items()):
        if (info := infos.get(key)) is None:
            found[key] = "is missing"
        elif info.dtype != wanted.dtype:
            found[key] = f"has the dtype {info.dtype}, where the graph has {wanted.dtype}"
        elif not wanted.takes(info.shape):
            found[key] = f"has the shape {info.shape}, where the graph has {wanted.shape}"
    return found


def refuse_misfits(
    graph_file: Location,
    old: Mapping[str, TensorInfo],
    new: Mapping[str, TensorInfo],
    advice: str,
    *,
    exact: bool = False,
) -> None:
    """Refuse variables that do not fit the graph, or `old`. With `exact`, none may be added."""
    expected: dict[str, Expected] = {}
    with suppress(UnimplementedError, DataLossError):
        expected = expected_variables(graph_file)
    for key, info in old.items():
        if not (wanted := expected.get(key, Expected(info.dtype))).is_declared:
            expected[key] = wanted._replace(shape=info.shape)
    reasons = misfits(expected, new)
    if exact:
        reasons |= dict.fromkeys(sorted(new.keys() - expected), "is no variable of the graph")
    if reasons:
        lines = [f"{key!r} {why}" for key, why in reasons.items()]
        more = [f"and {len(lines) - _MOST_LINES} more"] * (len(lines) > _MOST_LINES)
        listed = "".join(f"\n  {line}" for line in lines[:_MOST_LINES] + more)
        raise InvalidArgumentError(
            f"TensorFlow could no longer load the SavedModel {graph_file.parent} with all of this "
            f"edit:{listed}\nNothing was written. Its graph stays as it is, so only values can "
            f"change; {advice}"
        )


def _open(graph_file: Location, options: ReadOptions) -> Source:
    return open_with(GRAPH, VersionedFile(_binary(graph_file)), options)


def _binary(graph_file: Location) -> Location:
    if graph_file.name.endswith(".pbtxt"):
        raise UnimplementedError(f"{graph_file} is a graph as text, which ckpt does not read")
    return graph_file


def _may_be_data(info: TensorInfo) -> bool:
    """Every graph has axes, shapes, switches and messages, which are not worth a word."""
    if info.dtype.name == "int32":
        return info.size > _LONGEST_SHAPE
    return info.size > (0 if info.dtype.kind in ("float", "complex") else 1)
