"""Weights that go among the files of another model, with `like=` or as an overlay."""

from __future__ import annotations

from collections.abc import Iterable

from ckpt.converting.conversion import Conversion
from ckpt.core.source import Source
from ckpt.edits.names.real_names import refuse_swaps
from ckpt.edits.names.rekey import without
from ckpt.edits.names.roles import roles_of
from ckpt.formats.builtin import HDF5, KERAS
from ckpt.formats.finding.joined import Joined
from ckpt.formats.finding.parts import Kind
from ckpt.formats.model_folders.around import whole_model
from ckpt.formats.model_folders.meanings import refuse_other_meanings
from ckpt.saving.destination import Destination
from ckpt.saving.model_destination import ModelDestination

_ADVICE = "to keep the second all the same, give the weights in a file of their own"


def fitted(
    conversion: Conversion, edited: Source, like: Source, target: Destination, cast: object
) -> tuple[Source, Source | None]:
    """What to write, and what that has yet to be compared with."""
    stored = conversion.stored
    is_template = isinstance(target, ModelDestination) and target.intent.as_template
    if is_template and isinstance(like, Joined):
        release = conversion.release(edited, like, cast)
        subfolders = [part.subfolder for part in like.split(release) if part]
        is_component = isinstance(stored, Joined) and stored.bare and len(subfolders) == 1
        below = subfolders[0] if is_component else ""
        # A model's own files were right for its weights, unless an edit has made it another model.
        if _size_of(edited) == _size_of(stored):
            models = whole_model(stored), whole_model(like)
            refuse_other_meanings(*models, _ADVICE, configs=True, below=below)
        conversion.files_left_out = _not_taken(stored, like, below)
        return release, None
    if is_template or target.format is KERAS:
        refuse_other_meanings(whole_model(stored), whole_model(like), _ADVICE, configs=True)
    refuse_swaps(edited, like)
    if target.format not in (HDF5, KERAS):
        return edited, like
    from ckpt.formats.keras.archive import placed_like

    # Keras loads a model without its optimizer.
    spare = roles_of(like).optimizer - edited.infos().keys() if target.format is KERAS else ()
    return placed_like(edited, like, target.location), without(like, spare)


def refuse_foreign(overlays: Iterable[Source], stored: Source, target: Destination) -> None:
    """Raise if the result would keep a vocabulary or labels that an overlay was not trained for."""
    is_own = isinstance(target, ModelDestination) and not target.intent.as_template
    for over in overlays if is_own or target.format is KERAS else ():
        refuse_other_meanings(whole_model(over), whole_model(stored), _ADVICE, configs=False)


def _not_taken(stored: Source, like: Joined, below: str) -> dict[str, str]:
    """The paths of the source's own files that have no namesake in the release."""
    if not isinstance(stored, Joined) or (model := whole_model(stored)) is None:
        return {}
    parts = [p for p in model.parts.all if p not in stored.sources and p.kind is not Kind.STATE]
    names = [name for part in parts for name in model.files_of(part)]
    names += (
        name
        for name in model.carried
        if not (model.is_state(name) or (like.parts.folder / below / name).exists())
    )
    return {str(model.folder / name): "the other files come from the template" for name in names}


def _size_of(source: Source) -> int:
    return sum(info.size for info in source.infos().values())
