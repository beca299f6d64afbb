"""`convert(like=...)`, where the target also lends the result its other files."""

from __future__ import annotations

from ckpt.converting.conversion import Conversion
from ckpt.core.source import Source
from ckpt.edits.names.rekey import without
from ckpt.edits.names.roles import roles_of
from ckpt.formats.builtin import HDF5, KERAS
from ckpt.formats.finding.joined import Joined
from ckpt.formats.model_folders.around import whole_model
from ckpt.formats.model_folders.meanings import refuse_other_meanings
from ckpt.saving.destination import Destination
from ckpt.saving.model_destination import ModelDestination


def fitted(
    conversion: Conversion, edited: Source, like: Source, target: Destination, cast: object
) -> tuple[Source, Source | None]:
    """What to write, and what that has yet to be compared with."""
    is_template = isinstance(target, ModelDestination) and target.intent.as_template
    if is_template or target.format is KERAS:
        _refuse_other_files(conversion.stored, edited, like)
    if is_template and isinstance(like, Joined):
        return conversion.release(edited, like, cast), None
    if target.format not in (HDF5, KERAS):
        return edited, like
    from ckpt.formats.keras.archive import placed_like

    # Keras loads a model without its optimizer.
    spare = roles_of(like).optimizer - edited.infos().keys() if target.format is KERAS else ()
    return placed_like(edited, like, target.location), without(like, spare)


def _refuse_other_files(stored: Source, edited: Source, like: Source) -> None:
    """A model's own files were right for its weights, unless an edit has made it another model."""
    if not isinstance(stored, Joined) or _size_of(edited) == _size_of(stored):
        advice = "to take the second all the same, give only the weights of the source"
        refuse_other_meanings(whole_model(stored), whole_model(like), advice, configs=True)


def _size_of(source: Source) -> int:
    return sum(info.size for info in source.infos().values())
