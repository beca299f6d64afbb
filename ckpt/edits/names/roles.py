"""`roles_of`: the one answer to what each tensor is for.

What was recorded at the save comes first, then the structure of the checkpoint, and names last.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from ckpt.core.keys import ATTRIBUTES, readable_name, some
from ckpt.core.source import Source, TensorInfo
from ckpt.core.tree.nodes import Leaf, stored_leaves
from ckpt.core.tree.role import Role
from ckpt.edits.names.averaged_models import averaged_copies
from ckpt.edits.names.model_keys import is_buffer
from ckpt.edits.names.optimizer_keys import (
    MOMENT,
    containers_above,
    followers,
    keras_optimizers,
    moving_averages,
    optimizer_state,
    schedules,
)
from ckpt.edits.names.quantized_keys import quantized_parts
from ckpt.errors import DataLossError, InvalidArgumentError

_COUNTER = re.compile(
    r"(?:^|[/._])(?:steps?|epochs?|iter|iterations?|count|counter"
    r"|num_batches_tracked|num_updates|n_averaged)(?::0|/value)?$"
)
_SETTING = re.compile(
    r"(?:^|[/._])(?:lr|learning_rate|eps|epsilon|decay|loss|loss_scale|score)(?::0|/value)?$"
)
_OPTIMIZER_SETTINGS = re.compile(r"(?:^|[/.])(?:param_groups|hyperparams|ns_coeffs)(?:[/.]|$)")
_IN_MODEL = re.compile(r"(?:^|/)(?:model|state_dict|model_state_dict|params|vars|\w*_variables)/")


@dataclass(frozen=True)
class Roles:
    by_key: Mapping[str, Role]
    #: All that optimizers hold, with their own counters and settings.
    optimizer: set[str]
    #: The moving averages whose weight is known, each with that weight's key.
    averages: Mapping[str, str]
    #: The roles that live objects gave at the save.
    recorded: Mapping[str, Role]
    #: What is named like an averaged copy, and matches no model or several.
    unpaired: Collection[str]

    def having(self, *roles: Role) -> set[str]:
        return {key for key, role in self.by_key.items() if role in roles}

    def heading(self, key: str) -> str:
        """Which of a report's four groups a tensor is in."""
        if key in self.optimizer:
            return "optimizer"
        if self.by_key[key] in (Role.COUNTER, Role.SETTING):
            return "bookkeeping"
        return "moving average" if self.by_key[key] is Role.MOVING_AVERAGE else "weight"


def roles_of(source: Source) -> Roles:
    """The role of every key. No values are read, and a damaged tree counts as none."""
    infos, leaves = source.infos(), _leaves(source)
    recorded = {leaf.key: leaf.role for leaf in leaves if leaf.key is not None and leaf.role}
    unknown = [key for key in infos if key not in recorded]
    named_averages = moving_averages(unknown)

    roles = {key: recorded.get(key, Role.WEIGHT) for key in infos}
    roles |= {key: Role.BUFFER for key in unknown if is_buffer(key, infos[key])}
    roles |= dict.fromkeys(schedules(unknown), Role.SETTING)
    roles |= dict.fromkeys(optimizer_state(unknown), Role.OPTIMIZER_STATE)
    roles |= dict.fromkeys(keras_optimizers(infos), Role.OPTIMIZER_STATE)
    roles |= dict.fromkeys(named_averages, Role.MOVING_AVERAGE)
    optimizer = {key for key, role in roles.items() if role is Role.OPTIMIZER_STATE}

    values = {leaf.key for leaf in leaves if leaf.key is not None and leaf.kind != "array"}
    for key in values | _bookkeeping(infos, roles, recorded):
        is_count = _COUNTER.search(readable_name(key))
        roles[key] = Role.COUNTER if is_count else Role.SETTING
    roles |= dict.fromkeys(quantized_parts(source) - optimizer, Role.QUANTIZED)
    copies, unpaired = averaged_copies(source, roles, [leaf.key for leaf in leaves if leaf.key])
    roles |= {
        key: Role.MOVING_AVERAGE for key in copies if roles[key] in (Role.WEIGHT, Role.BUFFER)
    }
    return Roles(roles, optimizer, copies | named_averages, recorded, unpaired)


def strippable(source: Source) -> set[str]:
    """What `strip_optimizer` drops. Where that is every weight, the roles must be mistaken."""
    roles = roles_of(source)
    if roles.optimizer and not roles.having(Role.WEIGHT, Role.MOVING_AVERAGE, Role.QUANTIZED):
        raise InvalidArgumentError(
            f"{source.name}: strip_optimizer= (--strip-optimizer) would leave no weight, as it "
            f"takes {some(sorted(roles.optimizer), 3)} for an optimizer's; name what is to go with "
            "exclude= (--exclude) instead"
        )
    return roles.optimizer


def slots_of(
    source: Source, variables: Collection[str], among: Iterable[str]
) -> tuple[dict[str, str], list[str]]:
    """For an edit of these variables' shapes: the slots that can have it too, with their variable.

    Moving averages count as slots. Also gives the state that may need the edit, but has another
    shape or does not say whose it is.
    """
    if not variables:
        return {}, []
    infos, roles = source.infos(), roles_of(source)
    owners, state = {**followers(infos), **roles.averages}, roles.optimizer
    unedited = set(among := list(among))
    if alone := [key for key in variables if roles.averages.get(key) in unedited]:
        raise InvalidArgumentError(
            f"{source.name}: the moving average {some(sorted(alone))} follows the edits of its "
            "weight, so one of its own would come twice or set them apart; edit only the weight"
        )
    shapes = {infos[key].shape for key in variables if key not in state} - {()}
    following, behind = {}, []
    for key in among:
        owner, shape = owners.get(key, ""), infos[key].shape
        if owner in variables and shape == infos[owner].shape:
            following[key] = owner
        elif (owner in variables and shape) or (not owner and key in state and shape in shapes):
            behind.append(key)
    return following, behind


def _leaves(source: Source) -> list[Leaf]:
    with suppress(DataLossError):
        if root := source.about.tree.root(source.name):
            infos = source.infos()
            return [leaf for leaf in stored_leaves(root) if leaf.key in infos]
    return []


def _bookkeeping(
    infos: Mapping[str, TensorInfo], roles: Mapping[str, Role], recorded: Mapping[str, Role]
) -> set[str]:
    """The tensors that count steps or steer the training."""
    state = [key for key, role in roles.items() if role is Role.OPTIMIZER_STATE]
    found = set(filter(_OPTIMIZER_SETTINGS.search, state))
    found |= {key for key, info in infos.items() if not (info.shape or info.dtype.is_numeric)}
    single = [key for key, info in infos.items() if info.size == 1 and key not in found]
    slots = followers(infos) if single else {}
    trained = {*slots, *slots.values()}
    doubtful = []
    for key in single:
        role, info, name = roles[key], infos[key], readable_name(key)
        if key in trained or recorded.get(key) in (Role.WEIGHT, Role.MOVING_AVERAGE):
            continue
        is_named = _COUNTER.search(name) or _SETTING.search(name)
        is_statistic = is_buffer(key, info)
        if role is Role.OPTIMIZER_STATE:
            if (is_named or not info.shape) and not MOMENT.search(name):
                found.add(key)
        elif is_named or info.dtype.kind == "int" or (role is Role.BUFFER and not is_statistic):
            found.add(key)
        # A TF2 model may hold its own optimizer, so only the lack of a slot tells there.
        elif role is Role.WEIGHT and (slots or ATTRIBUTES not in key):
            doubtful.append(key)
    if doubtful:
        weights = [key for key in infos if roles[key] is Role.WEIGHT and infos[key].size > 1]
        found |= _beside_models(doubtful, weights, [*state, *recorded])
    return found


def _beside_models(scalars: list[str], weights: list[str], known: list[str]) -> set[str]:
    """The scalars that lie in a training state but in none of its models.

    A training state is a container of an optimizer, of a saved object or of a `model`, which holds
    no larger weight directly.
    """
    above = [containers_above(readable_name(key)) for key in weights]
    models = (match.string[: match.end() - 1] for match in map(_IN_MODEL.search, weights) if match)
    states = {each for key in {*known, *models} for each in containers_above(readable_name(key))}
    states -= {containers[-1] for containers in above}
    with_weights = set[str]().union(*above)

    def nearest(key: str) -> str | None:
        containers = reversed(containers_above(readable_name(key)))
        return next(filter(with_weights.__contains__, containers), None)

    return {key for key in scalars if nearest(key) in states and not _IN_MODEL.search(key)}
