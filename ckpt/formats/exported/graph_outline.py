"""What a SavedModel's graph does and reads, apart from the names that each export makes anew.

MetaGraphDef { 2: GraphDef, 6: AssetFileDef { 2: file name } }
AttrValue { 1: list { 3: integers }, 3: integer, 4: float, 5: boolean, 6: dtype }
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import closing, contextmanager

from ckpt.formats.exported.listing import Listing
from ckpt.formats.exported.wire import Field, whole_file
from ckpt.fs.location import Location
from ckpt.storage.options import ReadOptions
from ckpt.storage.pages import Pages
from ckpt.storage.versioned_files import VersionedFile

#: The attributes in text that steer an op. The others are mostly names.
_STEERING_TEXT = {"padding", "data_format", "equation", "mode", "pattern", "rewrite"}


@contextmanager
def meta_graphs(graph_file: Location) -> Iterator[list[Field]]:
    with (
        closing(VersionedFile(graph_file)) as file,
        Listing(file, "graph", "a SavedModel", ReadOptions()).parsing(),
    ):
        yield list(whole_file(Pages.of_file(file)).fields(2))


def assets_of(graph_file: Location) -> list[str]:
    with meta_graphs(graph_file) as found:
        return [asset.text_of(2) for each in found for asset in each.fields(6)]


def ops_of(graph_file: Location) -> Counter[Hashable]:
    """How often the graph has each op, with its settings and the ops that feed it."""
    counts = Counter[Hashable]()
    with meta_graphs(graph_file) as found:
        for graph in (graph for each in found for graph in each.fields(2)):
            functions = (function for library in graph.fields(2) for function in library.fields(1))
            for nodes in [graph.fields(1), *(function.fields(3) for function in functions)]:
                counts.update(_described(list(nodes)))
    return counts


def _described(nodes: list[Field]) -> Iterator[Hashable]:
    ops = {node.text_of(1): node.text_of(2) for node in nodes}
    for node in nodes:
        fed_by = (ops.get(name.text().partition(":")[0]) for name in node.fields(3))
        yield node.text_of(2), tuple(fed_by), frozenset(_settings(node))


def _settings(node: Field) -> Iterator[tuple[str, bytes]]:
    for attribute in node.fields(5):
        name, value = attribute.text_of(1), attribute.first(2)
        if value and not name.startswith("_"):
            lists = (numbers for each in value.fields(1) for numbers in each.fields(3))
            plain = value.fields(3, 4, 5, 6, *[2] * (name in _STEERING_TEXT))
            yield name, b"".join(field.data() for field in (*lists, *plain))
