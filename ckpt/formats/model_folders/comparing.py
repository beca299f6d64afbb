"""The files of two models, beside their tensors."""

from __future__ import annotations

from collections.abc import Collection

from ckpt.core.source import Source
from ckpt.formats.finding.joined import Joined
from ckpt.formats.model_folders.folder import ModelFolder
from ckpt.formats.model_folders.saved_model_graph import constants_beside

Pair = tuple[ModelFolder, ModelFolder]


def paired_models(a: ModelFolder | None, b: ModelFolder | None) -> Pair | None:
    """Models of different kinds have only their weights in common."""
    return (a, b) if a and b and type(a) is type(b) else None


def left_aside(source: Source, model: ModelFolder | None) -> list[str]:
    """What a comparison of this source's tensors does not see of its model."""
    is_seen = source.infos().__contains__
    constants = [key for key in constants_beside(source) if not is_seen(key)]
    if model is None:
        return constants
    opened = source.sources if isinstance(source, Joined) else model.parts.all
    parts = [part.name for part in model.parts.all if part not in opened]
    return [*parts, *constants, *(name for name in model.carried if not is_seen(name))]


def files_to_compare(pair: Pair, a: Source, b: Source, strip_optimizer: bool) -> list[str]:
    """The carried files of either, less those that are among the tensors, as assets are."""
    names = {
        name
        for model in pair
        for name in model.carried
        if not (strip_optimizer and model.is_state(name))
    }
    return sorted(names - a.infos().keys() - b.infos().keys())


def differing_files(pair: Pair, names: list[str], ignored: Collection[str]) -> dict[str, str]:
    a, b = pair
    found = {}
    for name in names:
        if name not in a.carried or name not in b.carried:
            found[name] = "only in A" if name in a.carried else "only in B"
        elif not a.is_same(name, b, ignored):
            found[name] = "differs"
    return found
