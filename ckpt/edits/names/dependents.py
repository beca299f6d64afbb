"""What an edit of a tensor must not leave behind: its optimizer state, ties and scales."""

from __future__ import annotations

from collections.abc import Collection

from ckpt.core.keys import some
from ckpt.core.source import Source
from ckpt.edits.names.quantized_keys import quantized_weights
from ckpt.edits.names.roles import slots_of
from ckpt.errors import InvalidArgumentError

#: How to spare some tensors an edit, or give them one of their own.
APART = "edit `c.select(exclude=KEYS)`, and add `| c.select(KEYS)`"


def tied_to(source: Source, named: Collection[str], changed: Collection[str]) -> dict[str, str]:
    """Each key that an edit does not name, though it is tied to one that changes, with that one."""
    ties = source.ties()
    touched = {ties.get(key, key): key for key in named if key in changed}
    left = sorted({*ties, *ties.values()}.difference(named))
    return {key: touched[first] for key in left if (first := ties.get(key, key)) in touched}


def refuse_broken_ties(source: Source, left: dict[str, str], advice: str) -> None:
    """`left` is what `tied_to` gives."""
    if left:
        raise InvalidArgumentError(
            f"{source.name}: the edit changes {some(dict.fromkeys(left.values()))} but not the "
            f"tied {some(left)}, whose old values would undo it in a model that ties them; {advice}"
        )


def refuse_stale_state(
    source: Source, changed: Collection[str], behind: Collection[str], advice: str
) -> None:
    """`behind` is optimizer state that may belong to a changed tensor, and keeps its layout.

    Where state does not say whose it is, the edit has to take as large a share of the state of each
    shape as of the weights. The rest then belongs to the other weights.
    """
    if not behind:
        return
    infos, behind = source.infos(), set(behind)
    state = set(slots_of(source, changed, infos)[1])
    stale = behind - state
    for shape in {infos[key].shape for key in behind}:
        alike = {key for key, info in infos.items() if info.shape == shape}
        slots, weights = alike & state, alike - state
        edited = len(weights.intersection(changed))
        if not (slots and edited) or len(slots - behind) * len(weights) < edited * len(slots):
            stale |= alike & behind
    if stale:
        raise InvalidArgumentError(
            f"{source.name}: the optimizer state or moving average {some(sorted(stale))} cannot "
            f"follow its variable; {advice}"
        )


def refuse_stale_scales(
    source: Source, changed: Collection[str], behind: Collection[str], advice: str
) -> None:
    """`changed` get another layout, and `behind` are the kept keys that the edit does not name."""
    infos, weights = source.infos(), quantized_weights(source) if changed else {}
    scales = [key for codes in weights if codes in changed for key in weights[codes]]
    if stale := [key for key in scales if key in behind and infos[key].size > 1]:
        raise InvalidArgumentError(
            f"{source.name}: the edit moves quantized codes away from their scales "
            f"{some(stale)}; {advice}, or first apply them with dequantize=True (--dequantize)"
        )
