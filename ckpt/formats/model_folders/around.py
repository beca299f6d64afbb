"""From an open source to the model's folder that it was read from."""

from __future__ import annotations

from contextlib import suppress

from ckpt.core.source import Source
from ckpt.errors import PermissionDeniedError, UnimplementedError
from ckpt.formats.builtin import KERAS, SAFETENSORS, TORCH
from ckpt.formats.finding.classify import classify
from ckpt.formats.finding.joined import Joined, joined_under
from ckpt.formats.model_folders.folder import ModelFolder
from ckpt.formats.model_folders.hugging_face import HuggingFaceFolder
from ckpt.formats.model_folders.saved_model import SavedModel
from ckpt.formats.model_folders.saved_model_graph import graph_beside
from ckpt.formats.origins import Origin, first_stored, origins_of


def whole_model(source: Source, *, as_opened: bool = False) -> ModelFolder | None:
    """The folder or archive that a source stands for. A file of weights stands only for itself.

    A view stands for nothing, unless it is `as_opened`: with its constants, or dequantized.
    """
    if isinstance(source, Joined):
        is_loaded = any(part.weights for part in source.parts.all)
        return (HuggingFaceFolder if is_loaded else ModelFolder)(source.parts)
    origin = origins_of(source)[-1] if as_opened else source.origin
    if not isinstance(origin, Origin):
        return None
    if origin.format == KERAS.name:
        from ckpt.formats.keras.reader import Archived
        from ckpt.formats.model_folders.keras_archive import KerasArchive

        stored = first_stored(source)
        return KerasArchive(origin.location, stored) if isinstance(stored, Archived) else None
    with suppress(PermissionDeniedError):  # a grant for the variables alone
        return SavedModel(graph) if (graph := graph_beside(origin.location)) else None
    return None


def model_around(view: Source) -> tuple[ModelFolder, Joined] | None:
    """The model of the first checkpoint under a view, with the parts of it that the view reads."""
    stored = joined_under(view) or first_stored(view)
    if isinstance(stored, Joined):
        return (model, stored) if (model := whole_model(stored)) else None
    if not isinstance(origin := stored.origin, Origin):
        return None
    if model := whole_model(stored):
        return model, Joined(model.parts, {model.parts.all[0]: stored}, False, [])
    if origin.format not in (SAFETENSORS.name, TORCH.name):
        return None
    with suppress(PermissionDeniedError, UnimplementedError):  # a store that lists nothing
        parts = classify(origin.location.parent).parts
        for part in parts.all if parts else ():
            if parts and part.weights and part.manifest == origin.location.name:
                alone = Joined(parts._replace(model=part), {part: stored}, False, [])
                return HuggingFaceFolder(parts), alone
    return None
