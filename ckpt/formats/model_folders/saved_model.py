"""A SavedModel's folder.

saved_model.pb        the graph, without which nothing loads
variables/variables   a bundle
assets/               the files that the graph reads
fingerprint.pb        hashes that identify the graph and these very variables
"""

from __future__ import annotations

from contextlib import closing

from ckpt.core.composite import Composite
from ckpt.core.keys import OBJECT_GRAPH_KEY
from ckpt.core.source import Source, has_object_graph
from ckpt.formats.builtin import BUNDLE
from ckpt.formats.bundle.file_names import prefix_of
from ckpt.formats.driver import Driver
from ckpt.formats.exported import SAVED_MODEL_FILES
from ckpt.formats.model_folders.folder import ModelFolder
from ckpt.formats.model_folders.saved_model_graph import graph_beside, refuse_misfits
from ckpt.formats.origins import Origin
from ckpt.frameworks.in_memory import InMemory
from ckpt.fs.location import Location
from ckpt.fs.operations.trees import files_below

_VARIABLES = "variables/variables"
#: The fingerprint is optional, and a copy of it would pass the edited model off as the old.
_FINGERPRINT = "fingerprint.pb"
_PARTS = {*SAVED_MODEL_FILES, _FINGERPRINT, "keras_metadata.pb", "tfhub_module.pb"}


class SavedModel(ModelFolder):
    kind = "a SavedModel"
    formats = (BUNDLE,)
    manifests = (f"{_VARIABLES}.index", "saved_model.pbtxt", "saved_model.pb")
    subfolders = ("variables", "assets", "assets.extra", "debug")

    def __init__(self, graph: Location, weights: Origin) -> None:
        super().__init__(graph.parent, weights)
        self._graph = graph

    @classmethod
    def around(cls, weights: Origin) -> SavedModel | None:
        graph = graph_beside(weights.location)
        return cls(graph, weights) if graph else None

    def weights_name(self, format: Driver) -> str:
        return _VARIABLES

    def companions(self) -> list[str]:
        names = []
        for name, stat in self.folder.scan().items():
            if name.startswith(".") or name in ("variables", _FINGERPRINT):
                continue
            if not stat.is_dir:
                names.append(name)
            elif name in self.subfolders:
                names += files_below(self.folder, name)
        return names

    def is_weights(self, name: str) -> bool:
        return prefix_of(name) == _VARIABLES

    def is_part(self, name: str) -> bool:
        return name in _PARTS or name.partition("/")[0] in self.subfolders[1:]

    def review(self, source: Source) -> None:
        advice = "for the tensors alone, name a file or a prefix in place of the folder"
        with closing(self.weights.reopen()) as stored:
            refuse_misfits(self._graph, stored.infos(), source.infos(), advice, exact=True)

    def as_weights(self, source: Source) -> Source:
        """The source with the old object graph, which must stay as `saved_model.pb` has it."""
        with closing(self.weights.reopen()) as stored:
            if not has_object_graph(stored):
                return source
            graph = InMemory({OBJECT_GRAPH_KEY: stored.load([OBJECT_GRAPH_KEY])[0].item()})
        return Composite.joining(source.about, [source, graph])
