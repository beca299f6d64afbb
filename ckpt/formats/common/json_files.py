"""The small JSON files that lie beside weights, such as a model's config."""

from __future__ import annotations

from typing import Any

from ckpt.core.limits import MAX_HEADER_BYTES
from ckpt.core.parsing import parse_json
from ckpt.core.text import decode_text
from ckpt.errors import DataLossError
from ckpt.fs.location import Location


def read_json(file: Location, kind: type = dict) -> Any:
    try:
        value = parse_json(decode_text(file.read_bytes(MAX_HEADER_BYTES)))
    except ValueError as error:
        raise DataLossError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(value, kind):
        raise DataLossError(f"{file} does not hold a JSON {'list' if kind is list else 'object'}")
    return value
