"""The parts of a model's folder: the checkpoints in it that its library loads, each by name."""

from __future__ import annotations

import enum
import posixpath
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from ckpt.errors import DataLossError, FailedPreconditionError, PathNotFoundError
from ckpt.formats.common.json_files import read_json
from ckpt.formats.common.probe import FolderProbe
from ckpt.formats.driver import Driver, FolderClaim
from ckpt.formats.finding.naming import ADAPTER_CONFIG, CONFIG, is_training_state
from ckpt.formats.finding.rank_parts import MODEL, has_verl_names, joined_parts, zero_parts
from ckpt.formats.finding.weight_names import ADAPTER, DIFFUSION, Weights, weights_among
from ckpt.fs.location import Location
from ckpt.storage.inner_names import require_inside

PIPELINE, MODULES = "model_index.json", "modules.json"
TRAINER_STATE = "trainer_state.json"
#: The field with which a config names the file of its weights.
OWN_WEIGHTS = "transformers_weights"

ACCELERATE = "random_states_0.pkl"
_SIGNS = {CONFIG, ADAPTER_CONFIG, PIPELINE, MODULES, TRAINER_STATE, ACCELERATE}
#: A subfolder of sentence-transformers, such as `2_Dense` or a router's `query_1_Dense`.
_MODULE = re.compile(r"(\w+_)?\d+_[A-Z]\w*")
_STEP = re.compile(r"(checkpoint|step|epoch)[-_]\d+")
_NAMES = {DIFFUSION: "model", ADAPTER: "adapter"}


class Kind(enum.Flag):
    NONE = 0
    #: The model, or one of those that make it up.
    COMPONENT = enum.auto()
    #: Other weights for a component, such as those in half precision.
    VARIANT = enum.auto()
    ADAPTER = enum.auto()
    #: What a trainer needs in order to resume.
    STATE = enum.auto()
    WEIGHTS = COMPONENT | VARIANT | ADAPTER
    ALL = WEIGHTS | STATE


class Part(NamedTuple):
    name: str
    kind: Kind
    #: The path that opens it, from the model's folder.
    manifest: str
    #: What Hugging Face's libraries take it for.
    weights: Weights | None = None
    #: Whether it is joined from the files of ranks, so that its path is no one file's.
    is_joined: bool = False

    @property
    def subfolder(self) -> str:
        return posixpath.dirname(self.manifest)


class Parts(NamedTuple):
    folder: Location
    all: Sequence[Part]
    #: The part that is plainly the model, if one is.
    model: Part | None
    #: The subfolders that have a model's config, and have lost its weights.
    hollow: Sequence[str] = ()
    #: The format that claims the folder. None for one of Hugging Face's libraries.
    format: str | None = None


def parts_in(folder: FolderProbe) -> Parts | None:
    """The parts of a folder of Hugging Face's libraries, or of verl. None for any other folder."""
    if _SIGNS.isdisjoint(folder.names) and not has_verl_names(folder.names):
        return None
    own = _weights_in(folder, "")
    parts, hollow = list(own), []
    for name in _subfolders(folder, own):
        with suppress(PathNotFoundError, FailedPreconditionError):
            below = folder.below(name)
            parts += (found := _weights_in(below, name))
            hollow += [name] * (not found and _needs_weights(below))
    parts = _with_lone_ones_promoted(parts)
    parts += _of_ranks(folder, has_weights=bool(parts))
    if all(part.kind is Kind.STATE for part in parts):
        return None
    state = (name for name in sorted(folder.names) if is_training_state(name))
    parts += [Part(name.partition(".")[0], Kind.STATE, name) for name in state]
    components = [part for part in parts if part.kind is Kind.COMPONENT]
    likely = [part for part in components if part.is_joined or not part.subfolder] or components
    is_plain = len(likely) == 1 and not (hollow and likely[0].subfolder)
    return Parts(folder.location, _uniquely_named(parts), likely[0] if is_plain else None, hollow)


def named_adapters(folder: FolderProbe, subfolders: list[str]) -> Parts | None:
    """PEFT saves nothing at the top for a model whose adapters all have names of their own."""
    if not all((folder.location / name / ADAPTER_CONFIG).exists() for name in subfolders):
        return None
    parts = [part for name in subfolders for part in _weights_in(folder.below(name), name)]
    return Parts(folder.location, _with_lone_ones_promoted(parts), None)


def parts_claimed(folder: Location, driver: Driver, claim: FolderClaim) -> Parts:
    model = Part("model", Kind.COMPONENT, claim.manifest) if claim.manifest else None
    kind = Kind.STATE if model else Kind.COMPONENT
    others = [Part(name, kind, path) for name, path in claim.parts.items()]
    return Parts(folder, _uniquely_named([*filter(None, [model]), *others]), model, (), driver.name)


def is_step(subfolder: str) -> bool:
    """Whether a trainer made the subfolder for another checkpoint than the one around it."""
    return _STEP.fullmatch(subfolder) is not None


def _weights_in(folder: FolderProbe, subfolder: str) -> list[Part]:
    found = weights_among(folder.names)
    if ACCELERATE not in folder.names:  # elsewhere, `model_1` is a step
        found = {each: name for each, name in found.items() if not each.stem[-1].isdigit()}
    if named := _config_of(folder).get(OWN_WEIGHTS):
        try:
            found[Weights("model")] = require_inside(named)
        except ValueError as error:
            raise DataLossError(f"{folder.location / CONFIG}: {OWN_WEIGHTS} {error}") from None
    parts = []
    for weights, manifest in found.items():
        kind = Kind.ADAPTER if weights.stem == ADAPTER else Kind.COMPONENT
        name = _NAMES.get(weights.stem, weights.stem)
        if subfolder:
            is_only = len({each.stem for each in found}) == 1
            name = subfolder if name == "model" or is_only else f"{subfolder}.{name}"
        if weights.variant:
            name, kind = f"{name}.{weights.variant}", Kind.VARIANT
        parts.append(Part(name, kind, posixpath.join(subfolder, manifest), weights))
    return parts


def _of_ranks(folder: FolderProbe, *, has_weights: bool) -> list[Part]:
    """Beside weights that a library loads, the ranks' own copy of the model is only carried."""
    paths = joined_parts(folder) | zero_parts(folder, has_weights=has_weights)
    parts = []
    for name, path in paths.items():
        if not name.startswith(MODEL):
            parts.append(Part(name, Kind.STATE, path, is_joined=True))
        elif not has_weights:
            # With a config, the folder is written as one that its library loads.
            weights = Weights(MODEL) if name == MODEL and CONFIG in folder.names else None
            parts.append(Part(name, Kind.COMPONENT, path, weights, is_joined=True))
    return sorted(parts, key=lambda part: part.kind is Kind.STATE)


def _subfolders(folder: FolderProbe, own: list[Part]) -> list[str]:
    """The subfolders that the library may load from. Any other holds another model, or none."""
    if PIPELINE in folder.names:
        with suppress(DataLossError):
            return sorted(
                set(folder.subfolders).intersection(read_json(folder.location / PIPELINE))
            )
    if not own and not {PIPELINE, MODULES, ACCELERATE}.isdisjoint(folder.names):
        return [name for name in folder.subfolders if name[0] != "." and not is_step(name)]
    if MODULES in folder.names:
        return list(filter(_MODULE.fullmatch, folder.subfolders))
    named = (name for name in (folder.subfolders if ADAPTER_CONFIG in folder.names else ()))
    return [n for n in named if not is_step(n) and (folder.location / n / ADAPTER_CONFIG).exists()]


def _with_lone_ones_promoted(parts: list[Part]) -> list[Part]:
    """Variants without plain weights are the model, and so is an adapter without its base."""

    def owner(part: Part) -> tuple[str, str]:
        return part.subfolder, part.weights.stem if part.weights else ""

    plain = {owner(part) for part in parts if part.kind is not Kind.VARIANT}
    siblings = Counter(map(owner, parts))
    with_base = {subfolder for subfolder, stem in siblings if stem != ADAPTER}
    promoted = []
    for part in parts:
        if part.kind is Kind.VARIANT:
            is_lone = owner(part) not in plain
            if is_lone and siblings[owner(part)] == 1:
                part = part._replace(name=part.name.rpartition(".")[0])
        else:
            is_further = part.subfolder and ("", ADAPTER) in siblings
            is_lone = part.subfolder not in with_base and not is_further
        promoted.append(part._replace(kind=Kind.COMPONENT) if is_lone else part)
    return promoted


def _uniquely_named(parts: list[Part]) -> list[Part]:
    taken: set[str] = set()
    for at, part in enumerate(parts):
        if part.name in taken:
            parts[at] = part._replace(name=part.manifest.replace("/", "."))
        taken.add(parts[at].name)
    return parts


def _needs_weights(folder: FolderProbe) -> bool:
    """Whether a config is a PyTorch model's, in a folder without weights for another framework."""
    is_model = not {"_class_name", "architectures", "out_features"}.isdisjoint(_config_of(folder))
    return is_model and not any(
        name.endswith((".onnx", ".msgpack", ".h5")) for name in folder.names
    )


def _config_of(folder: FolderProbe) -> Mapping[str, object]:
    """A damaged config must not keep anyone from the weights. `verify` reports it."""
    with suppress(DataLossError, PathNotFoundError, FailedPreconditionError):
        return read_json(folder.location / CONFIG) if CONFIG in folder.names else {}
    return {}
