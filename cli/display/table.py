"""Columns of text. Not rich's tables: those take seconds for 10,000 rows, and cut or fold keys."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterator, Sequence

import ckpt
from ckpt.core.keys import printable

from .output import say_all, terminal_width

_GAP = "  "
#: In a pipe, one enormous name should not pad every other row.
_WIDEST_PADDING = 120
_MOST_STEPS = 12


def say_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """A title that starts with `>` aligns right. Columns with no content are left out."""
    if rows:
        say_all(_lines(header, rows, terminal_width()))


def shape_text(shape: Sequence[int]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def type_text(info: ckpt.TensorInfo) -> str:
    return f"{info.dtype} {shape_text(info.shape)}"


def steps_text(steps: Sequence[int]) -> str:
    shown = [*steps[:3], "...", *steps[-6:]] if len(steps) > _MOST_STEPS else steps
    return ", ".join(map(str, shown))


def number_text(value: float | None) -> str:
    if value is None:
        return "-"
    is_whole = isinstance(value, int) or abs(value) >= 999
    return f"{value:.0f}" if is_whole and abs(value) < 10**8 else f"{value:.3g}"


def _lines(header: Sequence[str], rows: Sequence[Sequence[str]], room: int | None) -> Iterator[str]:
    """A name too long for the terminal gets a line of its own, so that it can be copied whole."""
    shown = [at for at in range(1, len(header)) if any(row[at] for row in rows)]
    rows = [[printable(title.removeprefix(">")) for title in header], *rows]
    sizes = {at: max(len(row[at]) for row in rows) for at in shown}
    names = [printable(row[0]) for row in rows]
    widths = list(map(_width, names))
    limit = _WIDEST_PADDING if room is None else room - sum(len(_GAP) + n for n in sizes.values())
    padding = max((width for width in widths if width <= limit), default=0)
    for name, width, row in zip(names, widths, rows, strict=True):
        cells = [
            row[at].rjust(size) if header[at].startswith(">") else row[at].ljust(size)
            for at, size in sizes.items()
        ]
        if room is not None and width > padding:
            yield name
            name, width = "", 0
        if name or any(row[1:]):
            yield _GAP.join([name + " " * (padding - width), *cells]).rstrip()


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    spacing = (char for char in text if not unicodedata.combining(char))
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in spacing)
