"""A history's weights as two tables of layers by steps, small enough to take in. No I/O."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ckpt.core.dtypes import Array
from ckpt.run_history.digest import findings
from ckpt.run_history.groups import grouped
from ckpt.run_history.records import HistoryStep, Suspect, TensorHistory
from ckpt.run_history.suspects import is_trained

_MOST_ROWS = 48
_MOST_SUSPECTS = 12
_MOST_COLUMNS = 120


class Row(NamedTuple):
    """Tensors taken as one, with an entry for each column. NaN stands for no data."""

    label: str
    tensors: int
    is_suspect: bool
    norms: Array
    update_ratios: Array
    is_finite: Array


def columns_of(steps: Sequence[HistoryStep], suspects: Sequence[Suspect]) -> list[int]:
    """The positions of the steps that are drawn: evenly spread, with each that starts a finding."""
    count = len(steps)
    spread = np.linspace(0, count - 1, min(count, _MOST_COLUMNS)).round().astype(int).tolist()
    starts = {finding.step for finding in findings(suspects, _MOST_SUSPECTS)}
    return sorted({*spread, *(at for at, step in enumerate(steps) if step.step in starts)})


def rows_of(
    tensors: Sequence[TensorHistory], suspects: Sequence[Suspect], columns: list[int]
) -> list[Row]:
    """The first suspects each have a row, since a group would hide them."""
    by_name = {tensor.name: tensor for tensor in tensors}
    alike = [finding.suspects for finding in findings(suspects, _MOST_SUSPECTS)]
    in_turn = (each[turn] for turn in range(_MOST_SUSPECTS) for each in alike if turn < len(each))
    names = [suspect.name for suspect in in_turn if suspect.name and suspect.name in by_name]
    first = list(dict.fromkeys(names))[:_MOST_SUSPECTS]
    weights = list(filter(is_trained, tensors))
    groups = grouped([tensor.name for tensor in weights], _MOST_ROWS)
    return [_row(name, [by_name[name]], columns, True) for name in first] + [
        _row(label, [weights[at] for at in members], columns, False) for label, members in groups
    ]


def _row(label: str, tensors: Sequence[TensorHistory], columns: list[int], suspect: bool) -> Row:
    norms = np.array([tensor.norms for tensor in tensors])
    ratios = np.array([tensor.update_ratios for tensor in tensors])
    with np.errstate(all="ignore"):
        # A ratio is over the norm at the last step that was measured, or else over its own.
        measured = np.where(np.isnan(norms), 0, np.arange(norms.shape[1]))
        last = np.take_along_axis(norms, np.maximum.accumulate(measured, axis=1), axis=1)
        before = np.roll(last, 1, axis=1)
        before = np.where(np.isnan(ratios), np.nan, np.where(before > 0, before, norms))
        moved = _together(ratios * before)
        ratio = np.where(moved == 0, 0, moved / _together(before))
    bad = sum(tensor.nans + tensor.infs for tensor in tensors)
    is_finite = np.equal(bad, 0)[columns]
    return Row(label, len(tensors), suspect, _together(norms)[columns], ratio[columns], is_finite)


def _together(norms: Array) -> Array:
    """For each step, the norm of all the tensors that it has."""
    is_absent = np.isnan(norms)
    return np.where(is_absent.all(axis=0), np.nan, np.hypot.reduce(np.where(is_absent, 0, norms)))
