"""What the names in a folder say: which are steps, which are parts, and which is the model.

Nothing here does I/O.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable

from ckpt.formats import registry
from ckpt.formats.common import rank_names

#: The weights of a Hugging Face folder, in the order in which its libraries look for them.
MODEL_FILES = (
    "model.safetensors",
    "pytorch_model.bin",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin",
    "adapter_model.safetensors",
    "adapter_model.bin",
    "tf_model.h5",
    "flax_model.msgpack",
)
CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
#: What follows the stem of a listed shard, as in `model-00001-of-00002.safetensors`.
SHARD_NUMBER = r"-\d+-of-\d+(?:-[0-9a-f]+)?"
_LIGHTNING_LAST = "last.ckpt"

#: What Trainer and Accelerate save beside a model.
_TRAINING_STATE = re.compile(
    r"(optim(izer)?|(lr_)?scheduler|rng_state|random_states|scaler|sampler|training_args)"
    r"([-_]\d+)?\.(pth?|bin|pkl)"
)
#: Lightning's folder for each start of a program.
VERSION = re.compile(r"version_\d+")

_SCORE = r"-*[0-9]+\.[0-9]+(?:e-?[0-9]+)?|(?<==)(?:nan|-?inf)"
_WHOLE_NUMBER = re.compile(r"(?<![0-9])(?<![0-9]\.)([0-9]{1,30})(?!\.?[0-9])")
_LABELLED_STEP = re.compile(r"(?:step|(?<![a-z])iter(?:ation)?)s?[-_=]?([0-9]{1,30})(?!\.?[0-9])")
_EPOCH = re.compile(r"(?<=epoch)[-_=]?[0-9]+")
_STEP_WORD = re.compile(r"step|epoch|iter|ckpt|checkpoint|snapshot", re.IGNORECASE)

_COUNTED = re.compile(r"(?<![0-9])(?<!epoch.)(?<!step.)([0-9]{1,9})-of-([0-9]{1,9})")
_RANK = r"rank|shard|consolidated"
_MAYBE_RANK = r"(?<![a-z])(?:part|partition|worker|host|node|gpu|[tpme]p|layer|expert)"
_PART_NUMBER = re.compile(rf"({_RANK}|{_MAYBE_RANK})[-_.=]?[0-9]+", re.IGNORECASE)
_LATER_RANK = re.compile(r"(mp_rank|tp_rank|pp_rank|consolidated)[_.]0*[1-9][0-9]?(?![0-9])")
KERAS_SHARD = re.compile(r"(.*)_\d{5}\.weights\.h5")


def runs_of(names: Iterable[str]) -> dict[str, list[tuple[int, str]]]:
    """Numbered names, as (step, name) in rising order, under the form that they share."""
    runs = defaultdict(list)
    for name in names:
        found = registry.by_suffix(name)
        bare = name[: -len(found[1])] if found else name
        if numbered := _step_and_form(bare):
            runs[numbered[1] + name[len(bare) :]].append((numbered[0], name))
    return {form: sorted(steps) for form, steps in runs.items()}


def _step_and_form(name: str) -> tuple[int, str] | None:
    """A name's step, and the name less all that varies in a run: step, epoch and scores."""
    labelled = list(_LABELLED_STEP.finditer(name))
    if not (numbers := labelled or list(_WHOLE_NUMBER.finditer(name))):
        return None
    step = numbers[-1]
    form = f"{name[: step.start(1)]}/{re.sub(_SCORE, '/', name[step.end(1) :])}"
    if labelled:
        start, *rest = _EPOCH.split(form)
        form = "/".join([start, *(re.sub(_SCORE, "/", part) for part in rest)])
    return int(step[1]), form


def newest(names: Collection[str]) -> str | None:
    """The only name, or the last step if all are of one run. None if the names do not tell."""
    if len(names) == 1:
        return next(iter(names))
    if _LIGHTNING_LAST in names and all(
        name.endswith(".ckpt") and not name.startswith("last-v") for name in names
    ):
        return _LIGHTNING_LAST
    steps = next(iter(runs_of(names).values()), [])
    return steps[-1][1] if steps and len(dict(steps)) == len(names) else None


def model_among(names: Collection[str], listing: Collection[str]) -> str | None:
    """The file that transformers would load, if this is a folder of its kind."""
    if {CONFIG, ADAPTER_CONFIG}.isdisjoint(listing) and not set(names) <= set(MODEL_FILES):
        return None
    return next((name for name in MODEL_FILES if name in names), None)


def may_be_model(name: str) -> bool:
    return bool(_STEP_WORD.search(name) or re.search(r"model|weight|final|best|last", name, re.I))


def is_training_state(name: str) -> bool:
    return _TRAINING_STATE.fullmatch(name) is not None or rank_names.is_state(name)


def parts_among(names: Collection[str]) -> list[list[str]]:
    """The groups of names that are ranks or shards of one checkpoint, and so none by themselves."""
    groups = defaultdict(list)
    for name in names:
        keras = KERAS_SHARD.fullmatch(name)
        # Keras counts its shards from 0, and its epochs from 1.
        if keras and f"{keras[1]}_00000.weights.h5" in names:
            groups[f"{keras[1]}/"].append(name)
        else:
            groups[_PART_NUMBER.sub(r"\1/", _COUNTED.sub(r"/\2", name))].append(name)
    return [
        group
        for group in groups.values()
        if len(group) > 1 or shard_count(group[0]) > 1 or _LATER_RANK.search(group[0])
    ]


def shard_count(name: str) -> int:
    """The 4 of `model-00001-of-00004.safetensors`, and 0 for a name without such a count."""
    match = _COUNTED.search(name)
    return int(match[2]) if match else 0


def bare_count_from(names: Collection[str]) -> int | None:
    """The first number, if the names count up from 0 or 1 with no word that calls them steps."""
    numbers = [step for steps in runs_of(names).values() for step, _ in steps]
    if len(numbers) < 2 or any(_STEP_WORD.search(n) or VERSION.fullmatch(n) for n in names):
        return None
    return numbers[0] if numbers[0] < 2 and numbers[-1] - numbers[0] < len(numbers) else None
