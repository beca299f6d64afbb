"""Putting moving averages in the place of their weights."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ckpt.core.composite import Composite
from ckpt.core.source import Source, stream
from ckpt.core.tree.role import Role
from ckpt.edits.names.averaged_models import lasting_averages
from ckpt.edits.names.dependents import tied_to
from ckpt.edits.names.rekey import without
from ckpt.edits.names.roles import roles_of
from ckpt.edits.names.rules import refusal
from ckpt.edits.view import View
from ckpt.errors import KeyNotFoundError

_ADVICE = "take the averages with --subtree (subtree=), or with --exclude and --rename"


def with_moving_averages(source: Source) -> tuple[Source, dict[str, str]]:
    """Each weight replaced by its moving average, and the key that each weight now comes from.

    A weight without an average takes that of a weight that it is tied to, or else stays. The
    averages go, except those that a loader expects in their place.
    """
    infos, roles = source.infos(), roles_of(source)
    lasting = lasting_averages(infos, roles.optimizer) | _unnamed_averages(source)
    # A copy under an average's name has the trained weights, if the two were swapped at the save.
    moved = {key: weight for key, weight in roles.averages.items() if lasting.get(weight) != key}
    averages = moved | {key: weight for key, weight in lasting.items() if weight}
    candidates = {*roles.having(Role.MOVING_AVERAGE), *roles.unpaired, *lasting}
    unpaired = candidates - averages.keys() - roles.averages.keys()
    if not averages and not unpaired:
        raise KeyNotFoundError(_none_found(source, roles.optimizer))
    promoted: dict[str, str] = {}
    misfits = dict.fromkeys(unpaired, "no model matches its own, or several do")
    for average, weight in averages.items():
        holder, field, _ = f"/{average}".rpartition("/ema/")
        if weight in promoted:
            misfits[average] = f"{promoted[weight]!r} follows the same weight"
        elif weight in infos and infos[weight].shape != infos[average].shape:
            misfits[average] = f"its shape is not that of {weight!r}"
        elif field and f"{holder}/count"[1:] in infos:
            misfits[average] = "Optax stores it without the correction of its bias"
        promoted[weight] = average
    if (slots := sorted(roles.optimizer.intersection(lasting))) and _are_zeros(source, slots):
        misfits[slots[0]] = "the optimizer has taken no step, so its averages are all zeros"
    if misfits:
        raise refusal(source, "promote", misfits, f"Instead, {_ADVICE}.")
    tied = tied_to(source, [*promoted, *averages], promoted)
    promoted |= {key: promoted[weight] for key, weight in tied.items()}
    apart = View(source)  # so that a weight is not tied to an average that stays
    origins = {key: key for key in infos} | promoted
    homes = {key: (apart if at in lasting else source, at) for key, at in origins.items()}
    homes |= {key: (source, key) for key in lasting}
    return without(Composite(source.about, [source, apart], homes, source), moved), promoted


def _unnamed_averages(source: Source) -> dict[str, str | None]:
    """`Source.unnamed_averages` of the files under any views, by the keys that they have here."""
    keys = {source.stored_as(key): key for key in source.infos()}
    return {
        keys[file, average]: keys.get((file, weight))
        for file in dict.fromkeys(file for file, _ in keys)
        for average, weight in file.unnamed_averages().items()
        if (file, average) in keys
    }


def _are_zeros(source: Source, keys: Sequence[str]) -> bool:
    return not any(array.any() for _, _, chunks in stream(source, keys) for _, array in chunks)


def _none_found(source: Source, optimizer: Collection[str]) -> str:
    if source.about.format != "keras" and any("/vars/" in key for key in optimizer):
        return (
            f"{source.name} does not say whether its optimizer keeps moving averages; "
            "convert a .keras file of the model, which does, or drop --use-ema (use_ema=)"
        )
    return (
        f"{source.name} holds no moving averages that match the weights of one model; "
        f"drop --use-ema (use_ema=), or {_ADVICE}"
    )
