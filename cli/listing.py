"""How `ckpt inspect` shows a summary."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from ckpt.api.inspect import Summary, TensorSummary
from ckpt.core.keys import some
from ckpt.core.limits import MAX_NESTING
from ckpt.core.sizes import format_size
from ckpt.core.source import TensorInfo

from .output import count, say, say_wrapped, terminal_width
from .table import number_text, say_table, shape_text, type_text

_ROLES = {"weight": "weights", "optimizer": "optimizer state", "moving average": "moving averages"}
_MOST_STEPS = 12
_LONGEST_NOTE = 200

#: Tensors with the parts of their names that a tree has still to show.
_Branch = list[tuple[list[str], TensorInfo]]


def info_json(info: TensorInfo) -> dict[str, Any]:
    fields = {"dtype": info.dtype.name, "shape": info.shape, "nbytes": info.nbytes}
    return fields | ({"unreadable": info.unreadable} if info.unreadable else {})


def as_json(summary: Summary) -> dict[str, Any]:
    tensors = [
        {"key": tensor.key, "name": tensor.name, **info_json(tensor.info), "role": tensor.role}
        | {"slices": [box._asdict() for box in tensor.info.slices]}
        | ({"stats": asdict(tensor.stats)} if tensor.stats else {})
        for tensor in summary.tensors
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
        "tensors": tensors,
    }


def steps_text(steps: Sequence[int]) -> str:
    shown = [*steps[:3], "...", *steps[-6:]] if len(steps) > _MOST_STEPS else steps
    return ", ".join(map(str, shown))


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
    rows = []
    for tensor in tensors:
        info = tensor.info
        shape, size = shape_text(info.shape), format_size(info.nbytes)
        count_of_slices, mark = str(len(info.slices) or ""), "unreadable" * bool(info.unreadable)
        rows.append([tensor.name, info.dtype.name, shape, size, count_of_slices, mark])
        for box in info.slices if slices else ():
            nbytes = TensorInfo(info.dtype, box.shape).nbytes
            size = format_size(nbytes) if info.dtype.is_numeric else ""
            rows.append([f"  {box}", "", shape_text(box.shape), size, "", ""])
    say_table(["key", "dtype", "shape", ">size", ">slices", ""], rows)


def show_stats(tensors: Sequence[TensorSummary]) -> None:
    on_terminal = terminal_width() is not None
    header = ["key", "dtype", "shape", ">min", ">max", ">mean", ">std", ">zeros", ">NaNs", ">infs"]
    rows = []
    for tensor in tensors:
        cells, stats = [""] * 8, tensor.stats
        if stats:
            numbers = stats.min, stats.max, stats.mean, stats.std, stats.zeros, stats.nans
            bars = _bars(stats.histogram) if on_terminal and tensor.info.size > 1 else ""
            cells = [*map(number_text, numbers), str(stats.infs or ""), bars]
        if on_terminal:  # where there is no room for two more columns
            rows.append([f"{tensor.name}  {type_text(tensor.info)}", "", "", *cells])
        else:
            dtype, shape = tensor.info.dtype.name, shape_text(tensor.info.shape)
            rows.append([tensor.name, dtype, shape, *cells])
    say_table([*header, ""], rows)


def _bars(counts: Sequence[int]) -> str:
    levels = " ▁▂▃▄▅▆▇█" if _has_unicode() else " .:-=+*#@"
    return "".join(levels[-(-(len(levels) - 1) * count // max(counts))] for count in counts)


def _has_unicode() -> bool:
    return (sys.stdout.encoding or "").lower().startswith("utf")


def show_tree(tensors: Sequence[TensorSummary], depth: int | None) -> None:
    names = [tensor.name for tensor in tensors]
    separator = "." if sum("." in n for n in names) > 2 * sum("/" in n for n in names) else "/"
    branch = [(tensor.name.split(separator, MAX_NESTING), tensor.info) for tensor in tensors]
    rows = list(_tree_rows(branch, separator, "", depth or MAX_NESTING + 1))
    say_table(["key", "dtype", "shape", ">size", ">tensors"], rows)


def _tree_rows(branch: _Branch, separator: str, indent: str, depth: int) -> Iterator[list[str]]:
    # A name can be a tensor and a group at once, as with `w` and `w/Adam`.
    groups: dict[tuple[str, bool], _Branch] = defaultdict(list)
    for parts, info in branch:
        groups[parts[0], len(parts) > 1].append((parts[1:], info))
    for (name, _), members in groups.items():
        size = format_size(sum(info.nbytes for _, info in members))
        if len(members) == 1:
            parts, info = members[0]
            label = indent + separator.join([name, *parts])
            yield [label, info.dtype.name, shape_text(info.shape), size, ""]
            continue
        while all(len(parts) > 1 and parts[0] == members[0][0][0] for parts, _ in members):
            name += separator + members[0][0][0]
            members = [(parts[1:], info) for parts, info in members]
        yield [indent + name + separator, "", "", size, str(len(members))]
        if depth > 1:
            yield from _tree_rows(members, separator, indent + "  ", depth - 1)


def show_totals(summary: Summary) -> None:
    numbers = sum(tensor.info.size for tensor in summary.tensors if tensor.info.dtype.is_numeric)
    totals = count(len(summary.tensors), "tensor"), count(numbers, "number")
    say(*[""] * bool(summary.tensors), f"{', '.join(totals)}, {format_size(summary.nbytes)}")
    sizes = {_ROLES[role]: n for role, n in summary.nbytes_by_role.items() if role in _ROLES and n}
    if sizes.keys() - {"weights"}:
        total = sum(sizes.values())
        shares = (f"{role} {format_size(n)} ({n / total:.0%})" for role, n in sizes.items())
        say_wrapped(", ".join(shares))
    by_cause = defaultdict(list)
    for tensor in summary.tensors:
        if tensor.info.unreadable:
            by_cause[tensor.info.unreadable].append(tensor.name)
    for cause, names in by_cause.items():
        say_wrapped(f"ckpt cannot read {some(names)}: {cause}")
