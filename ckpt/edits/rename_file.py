"""Rename maps: JSON, or two columns as people type them and spreadsheets save them."""

from __future__ import annotations

import codecs
import csv
import io
import json
import re
import warnings
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from ckpt.core.keys import aliases, missing_key, some
from ckpt.core.limits import MAX_HEADER_BYTES
from ckpt.errors import InvalidArgumentError
from ckpt.fs.location import Location

_DELIMITERS = ",;\t|"
#: What people type between the names, other than a delimiter.
_GAPS = [r"\s*(?:[-=]>|=|\u2192)\s*", r":\s+", r"\s+"]
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_OLD_WORDS = {"old", "from", "source", "src", "original", "before", "current", "input", "tf"}
_NEW_WORDS = {"new", "to", "target", "destination", "dst", "dest", "after", "renamed", "output"}
_CODE_FENCE = re.compile(r"^```\w*[ \r]*$", re.M)
#: A string, which is kept, or a comment or a trailing comma, which JSON does not allow.
_JSON_LENIENCIES = re.compile(r'("(?:\\.|[^"\\\n])*")|(?://|#)[^\r\n]*|,(?=\s*[}\]])')
_FORMS = 'write {"old": "new", ...} as JSON, or one "old,new" on each line'


class _Row(NamedTuple):
    place: str
    cells: list[str]


def read_rename_map(file: Location, keys: Collection[str]) -> dict[str, str]:
    """Old names to new ones. The checkpoint's `keys` tell names from titles and separators."""
    if file.stat().size > MAX_HEADER_BYTES:
        raise InvalidArgumentError(f"{file} is too large for a rename map; {_FORMS}")
    names = {*keys, *aliases(keys)}
    text = _CODE_FENCE.sub("", _decoded(file.read_bytes(), file))
    strict = _JSON_LENIENCIES.sub(lambda found: found[1] or "", text)
    is_json = re.match(r"\s*(\{|\[\s*[\[{\]\"])", strict)
    rows = _json_rows(strict, file) if is_json else _table_rows(text, names, file)
    mapping: dict[str, str] = {}
    for place, (old, new) in rows:
        if old not in names:
            swapped = f" (but it has {new!r}: the old name comes first)" if new in names else ""
            problem = f"{file}, {place}: the checkpoint has no tensor {old!r}{swapped}"
            raise missing_key(problem, old, keys)
        if not new:
            raise InvalidArgumentError(
                f"{file}, {place}: {old!r} has no new name; give one, or remove the entry"
            )
        if mapping.setdefault(old, new) != new:
            raise InvalidArgumentError(
                f"{file}, {place}: {old!r} is renamed to both {mapping[old]!r} and {new!r}"
            )
    if not mapping and not is_json:
        raise InvalidArgumentError(f"{file} names no tensor; {_FORMS}")
    return mapping


def _decoded(data: bytes, file: Location) -> str:
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InvalidArgumentError(f"{file} is a spreadsheet or an archive; save it as CSV")
    encodings = [name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark)][:1]
    if not encodings and b"\0" in data[:2]:
        encodings = ["utf-16-le" if data[0] else "utf-16-be"]
    for encoding in encodings or ["utf-8", "cp1252"]:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.lstrip("\ufeff").rstrip("\x1a")
    raise InvalidArgumentError(f"{file} is not text in a known encoding; save it as UTF-8")


def _json_rows(text: str, file: Location) -> list[_Row]:
    try:
        # Objects stay tuples of pairs, so that a name given twice is seen.
        entries = json.loads(text, object_pairs_hook=tuple)
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"{file} is not valid JSON ({error}); {_FORMS}") from None
    rows = []
    for number, entry in enumerate(entries, 1):
        pair = _from_record(entry) if isinstance(entries, list) else entry
        if not isinstance(pair, list | tuple) or [type(name) for name in pair] != [str, str]:
            raise InvalidArgumentError(f"{file}, entry {number}: expected two names; {_FORMS}")
        rows.append(_Row(f"entry {number}", list(pair)))
    return rows


def _from_record(entry: Any) -> Any:
    """The pair in `{"old": "a", "new": "b"}` or `{"a": "b"}`."""
    if not isinstance(entry, tuple):
        return entry
    if len(entry) == 1:
        return entry[0]
    columns = _named_columns([name for name, _ in entry])
    return columns and [entry[at][1] for at in columns]


def _named_columns(titles: list[str]) -> tuple[int, int] | None:
    """Where the old and the new name are, if these titles say so."""
    if any("/" in title for title in titles):
        return None
    words = [set(re.findall(r"[A-Z]?[a-z]+|[A-Z]+", title)) for title in titles]
    words = [{word.lower() for word in each} for each in words]
    old = [at for at, each in enumerate(words) if each & _OLD_WORDS]
    new = [at for at, each in enumerate(words) if each & _NEW_WORDS]
    return (old[0], new[0]) if len(old) == len(new) == 1 and old != new else None


def _table_rows(text: str, names: set[str], file: Location) -> list[_Row]:
    try:
        readings = [list(_cells(text, delimiter, names)) for delimiter in _DELIMITERS]
    except csv.Error as error:
        raise InvalidArgumentError(f"{file} is not valid CSV ({error}); {_FORMS}") from None
    lines = list(enumerate(map(str.strip, text.splitlines()), 1))
    readings += [[_Row(f"line {n}", re.split(gap, line)) for n, line in lines] for gap in _GAPS]
    rows = max(readings, key=lambda rows: _likeness(rows, names))
    rows = [row for row in rows if any(row.cells) and not _is_comment(row, names)]

    start = next((at for at, row in enumerate(rows) if names.intersection(row.cells)), None)
    start = next(
        (at + 1 for at, row in enumerate(rows[:start]) if _named_columns(row.cells)), start
    )
    above, rows = rows[: start or 0], rows[start or 0 :]
    # Titles and a header may come first. But a row that looks like a tensor's is a mistyped one.
    mistyped = [row for row in above if _looks_like_data(row, names)]
    header = next((row for row in reversed(above) if row not in mistyped), _Row("", []))
    titles = header.cells
    rows = mistyped + [row for row in rows if row.cells != titles]
    used = sorted({at for row in rows for at, cell in enumerate(row.cells) if cell})
    columns = _named_columns(titles)
    if columns is None and sum(map(bool, titles)) > 1:
        warnings.warn(f"{file}, {header.place}: taking {some(titles)} for a header", stacklevel=4)
    if columns is None and len(used) == 3 and all(row.cells[0].isdigit() for row in rows):
        used = used[1:]  # row numbers, as pandas writes them
    return [_Row(row.place, _pair(row, columns, used, file)) for row in rows]


def _pair(row: _Row, columns: tuple[int, int] | None, used: list[int], file: Location) -> list[str]:
    old, new = columns or (used[0], used[1] if len(used) > 1 else used[0] + 1)
    cells = row.cells + [""] * (max(old, new) + 1 - len(row.cells))
    if columns is None and any(cell and not cell.startswith("#") for cell in cells[new + 1 :]):
        raise InvalidArgumentError(
            f"{file}, {row.place}: more than two columns; put a header 'old,new,...' above them, "
            "or quote a name that holds the separator"
        )
    return [cells[old], cells[new]]


def _cells(text: str, delimiter: str, names: set[str]) -> Iterator[_Row]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        tidied = [cell if cell in names else _tidied(cell) for cell in cells]
        if any("\n" in cell and cell not in names for cell in tidied) and names & set(tidied):
            raise csv.Error(f"a quote is not closed before line {reader.line_num}")
        yield _Row(f"line {reader.line_num}", tidied)


def _tidied(cell: str) -> str:
    """Without the padding, invisible marks and typed quotes that come with pasted text."""
    cell = re.sub(r"^[\s\ufeff\u200b]+|[\s\ufeff\u200b]+$", "", cell)
    quoted = re.fullmatch("'(.*)'|\u2018(.*)\u2019|\u201c(.*)\u201d|=\"(.*)\"", cell)
    return quoted[quoted.lastindex or 0] if quoted else cell


def _likeness(rows: Iterable[_Row], names: set[str]) -> tuple[int, int]:
    several = [row.cells for row in rows if len(row.cells) > 1]
    return sum(not names.isdisjoint(cells) for cells in several), bool(several)


def _is_comment(row: _Row, names: set[str]) -> bool:
    return row.cells[0].startswith(("#", "//", "sep=")) and row.cells[0] not in names


def _looks_like_data(row: _Row, names: set[str]) -> bool:
    import difflib

    cells = list(filter(None, row.cells))
    if len(cells) < 2 or _named_columns(row.cells):
        return False
    has_path = re.fullmatch(r"\S*[^\W\d]\S*/\S+", cells[0])
    return bool(has_path or difflib.get_close_matches(cells[0], names, 1, 0.75))
