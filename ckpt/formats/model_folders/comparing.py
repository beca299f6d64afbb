"""The files of two models, beside their tensors."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from posixpath import basename

from ckpt.core.keys import some
from ckpt.core.source import Source
from ckpt.errors import FailedPreconditionError
from ckpt.formats.common.json_files import read_json
from ckpt.formats.finding.joined import Joined
from ckpt.formats.finding.parts import ADAPTER_CONFIG
from ckpt.formats.model_folders.around import model_around
from ckpt.formats.model_folders.folder import ModelFolder
from ckpt.formats.model_folders.hugging_face import VOCABULARIES
from ckpt.formats.model_folders.saved_model_graph import constants_beside

Pair = tuple[ModelFolder, ModelFolder]

_SCALING = "lora_alpha", "alpha_pattern", "use_rslora"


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


def refuse_other_meanings(sources: Sequence[Source]) -> None:
    """For a mean, an embedding's rows must be the same tokens, and an adapter's scale the same."""
    models = [found[0] for found in map(model_around, sources) if found]
    for pair in filter(None, map(paired_models, models, models[1:])):
        shared = set(pair[0].carried).intersection(pair[1].carried)
        names = [n for n in shared if n.startswith("assets/") or basename(n) in VOCABULARIES]
        if differing := differing_files(pair, sorted(names), ("padding", "truncation")):
            raise FailedPreconditionError(
                f"{pair[0].folder} and {pair[1].folder} differ in {some(differing)}, so their "
                "tokens may not line up; if they do, give both the same file"
            )
        for name in (name for name in sorted(shared) if basename(name) == ADAPTER_CONFIG):
            ours, theirs = (read_json(model.folder / name) for model in pair)
            if fields := [f for f in _SCALING if (ours.get(f) or None) != (theirs.get(f) or None)]:
                raise FailedPreconditionError(
                    f"{pair[0].folder / name} and {pair[1].folder / name} differ in {some(fields)}; "
                    "merge each adapter with lora= (--lora), and average the results"
                )


def differing_files(pair: Pair, names: list[str], ignored: Collection[str]) -> dict[str, str]:
    a, b = pair
    ours, theirs, found = set(a.carried), set(b.carried), {}
    for name in names:
        if name not in ours or name not in theirs:
            found[name] = "only in A" if name in ours else "only in B"
        elif not a.is_same(name, b, ignored):
            found[name] = "differs"
    return found
