"""A SavedModel's folder.

saved_model.pb        the graph, without which nothing loads
variables/variables   a bundle
assets/               the files that the graph reads
fingerprint.pb        hashes that identify the graph and these very variables
"""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress

from ckpt.caching import cached_property
from ckpt.core.composite import Composite
from ckpt.core.keys import OBJECT_GRAPH_KEY
from ckpt.core.source import Source, has_object_graph
from ckpt.errors import DataLossError, UnimplementedError
from ckpt.formats.builtin import BUNDLE
from ckpt.formats.bundle.file_names import prefix_of
from ckpt.formats.common.probe import is_file
from ckpt.formats.driver import Driver
from ckpt.formats.exported import SAVED_MODEL_FILES
from ckpt.formats.exported.graph_outline import assets_of, ops_of
from ckpt.formats.finding.parts import Part
from ckpt.formats.model_folders.folder import (
    Edit,
    ModelFolder,
    Placement,
    WritableFolder,
    only_part,
)
from ckpt.formats.model_folders.saved_model_graph import refuse_misfits
from ckpt.frameworks.in_memory import InMemory
from ckpt.fs.location import Location
from ckpt.fs.operations.trees import files_below
from ckpt.storage.options import SaveOptions

_VARIABLES, _GRAPH = "variables/variables", SAVED_MODEL_FILES[0]
#: The fingerprint is optional, and a copy of it would pass the edited model off as the old.
_FINGERPRINT = "fingerprint.pb"
#: The files that describe one graph, and so go with it.
_OF_THE_GRAPH = (*SAVED_MODEL_FILES, "keras_metadata.pb", "tfhub_module.pb")


class SavedModel(WritableFolder):
    kind = "a SavedModel"
    formats = (BUNDLE,)

    def __init__(self, graph: Location) -> None:
        super().__init__(only_part(graph.parent, f"{_VARIABLES}.index"))
        self._graph = graph

    def files_of(self, part: Part) -> list[str]:
        return _files_in(self.folder, [_FINGERPRINT])

    def subfolders(self) -> set[str]:
        return {"variables", "assets", "assets.extra"}

    def is_hidden(self, name: str) -> bool:
        """An asset keeps the name that it had, whatever that begins with."""
        return super().is_hidden(name) and not (name.startswith("assets/") and name in self._assets)

    @cached_property
    def _assets(self) -> set[str]:
        with suppress(DataLossError, UnimplementedError):  # `check` reports that
            return {f"assets/{asset}" for asset in assets_of(self._graph)}
        return set()

    def is_same(self, name: str, other: ModelFolder, ignored: Collection[str]) -> bool:
        """Two exports of one model differ in the numbers in their functions' names."""
        if name.startswith("debug/") or super().is_same(name, other, ignored):
            return True
        return name == _GRAPH and ops_of(self.folder / name) == ops_of(other.folder / name)

    def check(self, name: str) -> bool:
        for asset in assets_of(self._graph) if name == _GRAPH else ():
            if f"assets/{asset}" not in self.carried:
                raise DataLossError(f"{self._graph} reads assets/{asset}, which is missing")
        return name == _GRAPH

    def place(
        self, part: Part, size: int, format: Driver | None, options: SaveOptions, in_place: bool
    ) -> Placement:
        return Placement(_VARIABLES, BUNDLE, options, part.manifest)

    def manifests(self, part: Part) -> list[str]:
        return [part.manifest, *reversed(SAVED_MODEL_FILES)]

    def replaced(self, part: Part, manifest: str, folder: Location) -> list[str]:
        stale = [name for name in _OF_THE_GRAPH if not is_file(self.folder / name)]
        return _files_in(folder, [_FINGERPRINT, *stale])

    def rewritten(self, part: Part, edit: Edit) -> dict[str, None]:
        advice = "for the tensors alone, name a file or a prefix in place of the folder"
        refuse_misfits(self._graph, edit.old.infos(), edit.new.infos(), advice, exact=True)
        return {_FINGERPRINT: None} if is_file(self.folder / _FINGERPRINT) else {}

    def as_weights(self, part: Part, edit: Edit) -> Source:
        """The source with the old object graph, which must stay as `saved_model.pb` has it."""
        if not has_object_graph(edit.old):
            return edit.new
        graph = InMemory({OBJECT_GRAPH_KEY: edit.old.load([OBJECT_GRAPH_KEY])[0].item()})
        return Composite.joining(edit.new.about, [edit.new, graph])


def _files_in(folder: Location, others: list[str]) -> list[str]:
    bundle = [name for name in files_below(folder, "variables") if prefix_of(name) == _VARIABLES]
    return bundle + [name for name in others if is_file(folder / name)]
