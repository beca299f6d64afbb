"""A history as one page of HTML. It has no script, and all that a file supplies is escaped."""

from __future__ import annotations

import base64
import io
import math
from collections.abc import Callable, Iterator, Sequence
from importlib import resources
from typing import NamedTuple

import numpy as np

from ckpt.core.keys import printable
from ckpt.core.sizes import format_size
from ckpt.errors import UnimplementedError
from ckpt.run_history.digest import findings, metric_names, remarks
from ckpt.run_history.groups import grouped
from ckpt.run_history.heat_maps import Row, columns_of, rows_of
from ckpt.run_history.records import HistoryStep, Suspect, TensorHistory

try:
    import jinja2
    from matplotlib import colormaps, colors, figure, ticker
except ImportError:
    raise UnimplementedError(
        "the HTML page needs ckpt's `report` extra: pip install jinja2 matplotlib"
    ) from None

_MOST_CURVES = 8
_MOST_FINDINGS = 30
_MOST_BARS = 16
_SHADES = 25


class _Cell(NamedTuple):
    #: A class of the style sheet.
    look: str
    hint: str


class _Scale(NamedTuple):
    """Powers of ten, as shades of one of matplotlib's colour maps."""

    name: str
    colour_map: str
    low: int
    high: int

    def look(self, value: float) -> str:
        share = (math.log10(max(value, 1e-300)) - self.low) / (self.high - self.low)
        return f"{self.name}{round(min(max(share, 0), 1) * (_SHADES - 1))}"

    @property
    def shades(self) -> list[str]:
        return list(map(colors.to_hex, colormaps[self.colour_map](np.linspace(0, 1, _SHADES))))

    @property
    def ticks(self) -> list[str]:
        return [f"{10.0**power:g}" for power in range(self.low, self.high + 1)]


_NORMS = _Scale("n", "RdBu_r", -2, 2)
_UPDATES = _Scale("u", "YlOrBr", -4, 1)


def page_of(
    path: str,
    steps: Sequence[HistoryStep],
    best: int | None,
    best_by: str | None,
    suspects: Sequence[Suspect],
    tensors: Sequence[TensorHistory],
    frozen: Sequence[str],
) -> str:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters.update(size=format_size)
    template = resources.files("ckpt.run_history").joinpath("page.html").read_text("utf-8")
    columns, metrics = columns_of(steps, suspects), metric_names(steps, best_by)
    rows = rows_of(tensors, suspects, columns)
    shown = findings(suspects, _MOST_FINDINGS)
    return environment.from_string(template).render(
        path=path,
        all_steps=steps,
        best=best,
        best_by=best_by,
        tensors=tensors,
        frozen=frozen,
        findings=shown,
        more_suspects=len(suspects) - sum(len(each.suspects) for each in shown),
        metrics=metrics,
        curves={name: _curve(steps, best, name) for name in metrics[:_MOST_CURVES]},
        steps=[steps[at].step for at in columns],
        rows=rows,
        maps=[
            (_NORMS, [list(_cells(row, _norm_cell(row))) for row in rows]),
            (_UPDATES, [list(_cells(row, _update_cell(row))) for row in rows]),
        ],
        bars=_bars(tensors),
        remarks=remarks,
    )


def _cells(row: Row, cell: Callable[[int], _Cell]) -> Iterator[_Cell]:
    for at, is_finite in enumerate(row.is_finite):
        if not is_finite:
            yield _Cell("bad", "NaN or infinity")
        else:
            yield _Cell("none", "no data") if math.isnan(row.norms[at]) else cell(at)


def _norm_cell(row: Row) -> Callable[[int], _Cell]:
    first = next((norm for norm in row.norms if norm > 0), 1)
    return lambda at: _Cell(_NORMS.look(row.norms[at] / first), f"{row.norms[at]:.3g}")


def _update_cell(row: Row) -> Callable[[int], _Cell]:
    def cell(at: int) -> _Cell:
        if math.isnan(ratio := row.update_ratios[at]):
            return _Cell("none", "no step before")
        return _Cell(_UPDATES.look(ratio), f"{ratio:.2g}") if ratio else _Cell("still", "no change")

    return cell


def _curve(steps: Sequence[HistoryStep], best: int | None, metric: str) -> str:
    """A picture as a data URL. The metric's name stays out of it, as text on the page."""
    points = {float(s.step): s.metrics[metric] for s in steps if metric in s.metrics}
    drawn = {step: value for step, value in points.items() if abs(value) < 1e100}
    picture = figure.Figure(figsize=(3.8, 2), layout="constrained")
    axes = picture.subplots()
    axes.plot(list(drawn), list(drawn.values()), ".-", color="#2563eb", markersize=4, linewidth=1.2)
    for step in points.keys() - drawn.keys():
        axes.axvline(step, color="#dc2626", linewidth=0.8, linestyle=":")
    if best is not None and best in drawn:
        axes.plot(best, drawn[best], "*", color="#15803d", markersize=12)
    if drawn and 0 < 100 * min(drawn.values()) < max(drawn.values()):
        axes.set_yscale("log")
    axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=8)
    picture.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def _bars(all_tensors: Sequence[TensorHistory]) -> list[tuple[str, str, int]]:
    """The role, label and size of the largest groups."""
    bars = []
    for role in sorted({tensor.role for tensor in all_tensors}):
        tensors = [tensor for tensor in all_tensors if tensor.role == role]
        most = _MOST_BARS if role == "weight" else _MOST_BARS // 4
        for label, members in grouped([tensor.name for tensor in tensors], most):
            bars.append((role, label, sum(tensors[at].info.nbytes for at in members)))
    return sorted(bars, key=lambda bar: -bar[2])
