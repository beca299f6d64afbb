"""How `ckpt inspect` shows a summary."""

from __future__ import annotations

import math
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from ckpt import Summary, TensorInfo
from ckpt.api.inspect import TensorSummary
from ckpt.core.keys import natural_order, printable, readable_name, some
from ckpt.core.sizes import format_size

from .output import count, info_json, say, say_wrapped, terminal_width
from .ranking import Ranking, Score
from .table import number_text, say_table, shape_text, steps_text, type_text
from .tree import tree_rows

_ROLES = {"weight": "weights", "optimizer": "optimizer state", "moving average": "moving averages"}
_LONGEST_NOTE = 200


def as_json(summary: Summary, shown: Sequence[TensorSummary]) -> dict[str, Any]:
    tensors = [
        {"key": tensor.key, "name": tensor.name, **info_json(tensor.info), "role": tensor.role}
        | {"slices": [box._asdict() for box in tensor.info.slices]}
        | ({"stats": asdict(tensor.stats)} if tensor.stats else {})
        | ({"tied_to": tensor.tied_to} if tensor.tied_to else {})
        | ({"real_name": tensor.real_name} if tensor.real_name else {})
        for tensor in shown
    ]
    return {
        "path": summary.path,
        "format": summary.format,
        "metadata": summary.metadata,
        "steps": summary.steps,
        "abandoned": summary.abandoned,
        "faults": summary.faults,
        "nbytes": summary.nbytes,
        "nbytes_by_role": summary.nbytes_by_role,
        "shared_bytes": summary.shared_bytes,
        "dead_bytes": summary.dead_bytes,
        "tensors": tensors,
    }


def show_heading(summary: Summary) -> None:
    say(f"{summary.path} ({summary.format})")
    if summary.steps:
        say_wrapped(f"{count(len(summary.steps), 'step')}: {steps_text(summary.steps)}")
    if summary.abandoned:
        say_wrapped(f"not on the way to the latest: {steps_text(summary.abandoned)}")
    for name, text in summary.metadata.items():
        say_wrapped(f"{name}: {text[:_LONGEST_NOTE]}{'...' * (len(text) > _LONGEST_NOTE)}")
    say("")


def show_tensors(tensors: Sequence[TensorSummary], slices: bool) -> None:
    rows, names = [], {tensor.key: tensor.name for tensor in tensors}
    for tensor in tensors:
        info = tensor.info
        shape, size = shape_text(info.shape), format_size(info.nbytes)
        count_of_slices, mark = str(len(info.slices) or ""), "unreadable" * bool(info.unreadable)
        if tensor.tied_to and not mark:
            mark = f"tied to {names.get(tensor.tied_to, tensor.tied_to)}"
        real = _real_name_cell(tensor)
        rows.append([tensor.name, info.dtype.name, shape, size, count_of_slices, real, mark])
        for box in info.slices if slices else ():
            nbytes = TensorInfo(info.dtype, box.shape).nbytes
            size = format_size(nbytes) if info.dtype.is_numeric else ""
            rows.append([f"  {box}", "", shape_text(box.shape), size, "", "", ""])
    say_table(["key", "dtype", "shape", ">size", ">slices", "real name", ""], rows)


def _real_name_cell(tensor: TensorSummary) -> str:
    """Beside `net/dense/kernel`, the real name `dense/kernel` is not worth a column."""
    real = tensor.real_name or ""
    is_shown = real == tensor.name or f"/{readable_name(tensor.key)}".endswith(f"/{real}")
    return "" if is_shown else printable(real)


def by_real_names(summary: Summary) -> Summary:
    """The summary with each tensor under its real name, unless several would then share a name."""
    uses = Counter(name for each in summary.tensors for name in (each.name, each.real_name))
    tensors = [
        replace(each, name=each.real_name) if each.real_name and uses[each.real_name] == 1 else each
        for each in summary.tensors
    ]
    return replace(summary, tensors=tuple(sorted(tensors, key=lambda t: natural_order(t.name))))


def show_stats(tensors: Sequence[TensorSummary]) -> None:
    on_terminal = terminal_width() is not None
    figures = [">min", ">max", ">mean", ">std", ">zeros", ">NaNs", ">infs", ">norm"]
    rows = []
    for tensor in tensors:
        cells, stats = [""] * 9, tensor.stats
        if stats:
            numbers = stats.min, stats.max, stats.mean, stats.std, stats.zeros, stats.nans
            bars = _bars(stats.histogram) if on_terminal and tensor.info.size > 1 else ""
            cells = [
                *map(number_text, numbers),
                str(stats.infs or ""),
                number_text(stats.norm),
                bars,
            ]
        if on_terminal:  # where there is no room for two more columns
            rows.append([f"{tensor.name}  {type_text(tensor.info)}", "", "", *cells])
        else:
            dtype, shape = tensor.info.dtype.name, shape_text(tensor.info.shape)
            rows.append([tensor.name, dtype, shape, *cells])
    say_table(["key", "dtype", "shape", *figures, ""], rows)


def _bars(counts: Sequence[int]) -> str:
    levels = " ▁▂▃▄▅▆▇█" if _has_unicode() else " .:-=+*#@"
    return "".join(levels[-(-(len(levels) - 1) * count // max(counts))] for count in counts)


def _has_unicode() -> bool:
    return (sys.stdout.encoding or "").lower().startswith("utf")


def show_tree(
    tensors: Sequence[TensorSummary], depth: int | None, ranking: Ranking[TensorSummary]
) -> None:
    total, rows = _size(tensors) or 1, []
    has_stats = any(tensor.stats for tensor in tensors)
    for label, members in tree_rows({tensor.name: tensor for tensor in tensors}, depth, ranking):
        info, size = members[0].info, _size(members)
        if len(members) == 1:
            row = [label, info.dtype.name, shape_text(info.shape), format_size(size), "", "", ""]
        else:
            totals = str(len(members)), f"{_numbers(members):,}", f"{size / total:.0%}"
            row = [label, "", "", format_size(size), *totals]
        norm = number_text(_norm(members)) if has_stats else ""
        rows.append([*row, norm, str(_not_finite(members) or "")])
    header = ["key", "dtype", "shape", ">size", ">tensors", ">numbers", ">share"]
    say_table([*header, ">norm", ">not finite"], rows)


def _size(tensors: Sequence[TensorSummary]) -> int:
    return sum(tensor.info.nbytes for tensor in tensors)


def _numbers(tensors: Sequence[TensorSummary]) -> int:
    return sum(tensor.info.size for tensor in tensors if tensor.info.dtype.is_numeric)


def _norm(tensors: Sequence[TensorSummary]) -> float:
    return math.hypot(*(tensor.stats.norm for tensor in tensors if tensor.stats))


def _largest(tensors: Sequence[TensorSummary]) -> float:
    ends = (end for each in tensors if each.stats for end in (each.stats.min, each.stats.max))
    return max((abs(end or 0) for end in ends), default=0)


def _not_finite(tensors: Sequence[TensorSummary]) -> int:
    return sum(tensor.stats.nans + tensor.stats.infs for tensor in tensors if tensor.stats)


#: What `--sort` takes. All scores but the size need the statistics.
SCORES: dict[str, Score[TensorSummary]] = {
    "size": _size,
    "norm": _norm,
    "max": _largest,
    "nans": _not_finite,
}


def show_totals(summary: Summary) -> None:
    totals = count(len(summary.tensors), "tensor"), count(_numbers(summary.tensors), "number")
    say(*[""] * bool(summary.tensors), f"{', '.join(totals)}, {format_size(summary.nbytes)}")
    sizes = {_ROLES[role]: n for role, n in summary.nbytes_by_role.items() if role in _ROLES and n}
    if sizes.keys() - {"weights"}:
        total = sum(sizes.values())
        shares = (f"{role} {format_size(n)} ({n / total:.0%})" for role, n in sizes.items())
        say_wrapped(", ".join(shares))
    if summary.shared_bytes:
        shared, dead = format_size(summary.shared_bytes), format_size(summary.dead_bytes)
        left_over = f"; {dead} of the data files is no longer used" * bool(summary.dead_bytes)
        say_wrapped(f"{shared} is shared with the checkpoint that it was saved on{left_over}")
    by_cause = defaultdict(list)
    for tensor in summary.tensors:
        if tensor.info.unreadable:
            by_cause[tensor.info.unreadable].append(tensor.name)
    for cause, names in by_cause.items():
        say_wrapped(f"ckpt cannot read {some(names)}: {cause}")
